"""The command line. It imports torch only once the arguments are known to be well formed."""

import argparse
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from truestep import __version__

COULD_NOT_RUN = 2
_STATUS = {"pass": 0, "fault": 1, "untested": 3}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    options = _parser().parse_args(arguments)
    try:
        from truestep import commands
        from truestep.impl.errors import KernelUnavailable
        from truestep.verify.errors import CannotRun

        try:
            return _STATUS[commands.execute(options)]
        except (CannotRun, KernelUnavailable) as error:
            print(f"truestep: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("truestep: interrupted", file=sys.stderr)
    except Exception:  # Python's own status, 1, would say that an optimizer has been shown to be wrong.
        traceback.print_exc()
    return COULD_NOT_RUN


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="truestep",
        description="Tells whether a PyTorch optimizer's step is right, and whether it is still fast.",
        epilog="Exit status: 0 shown good, 1 shown bad, 2 could not run, 3 ran but could not decide.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"truestep {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    run = command("run", "Verify and time everything built in, and write one report.")
    verify = command("verify", "Check every back end against the oracle, the loop and torch.optim.")
    bench = command("bench", "Time the back ends beside torch.optim's. A wrong one gets no time.")
    run.set_defaults(targets=[], thorough=False)

    for each in (verify, bench):
        each.add_argument(
            "targets", nargs="*", metavar="TARGET", help="such as truestep.impl.optim:AdamW (default: all)"
        )
    for each in (run, verify, bench):
        add = each.add_argument
        add("--device", default="cpu", metavar="D", help="cpu (default), cuda or cuda:N")
        add("--seed", type=_whole(0, 2**63 - 1), default=0, metavar="N", help="for all inputs (default: 0)")
        add("--out", type=Path, default=Path("truestep-out"), metavar="DIR", help="default: truestep-out")
        add("--json", type=Path, metavar="FILE", help="where to write the result file (default: in DIR)")
    for each in (run, verify):
        each.add_argument("--jobs", type=_whole(1, 256), metavar="N", help="worker processes for the checks")
    for each in (run, bench):
        each.add_argument(
            "--workload", action="append", metavar="W", help="resnet50, gpt2 or many-small (default: all)"
        )
    verify.add_argument("--thorough", action="store_true", help="draw twenty times as many examples")
    bench.add_argument(
        "--dtype",
        action="append",
        choices=["float32", "float64", "float16", "bfloat16"],
        help="default: float32",
    )
    bench.add_argument(
        "--threads", action="append", type=_whole(1, 4096), metavar="N", help="default: 1, and torch's number"
    )
    bench.epilog = "--workload, --dtype and --threads may each be given more than once."
    return parser


def _whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse
