"""The command line. It imports torch only once the arguments are known to be well formed."""

import argparse
import contextlib
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from truestep import __version__
from truestep.reports import streams

COULD_NOT_RUN = 2
_OUT: dict[str, Any] = {
    "type": Path,
    "default": Path("truestep-out"),
    "metavar": "DIR",
    "help": "default: truestep-out",
}
_STATUS = {"pass": 0, "fault": 1, "untested": 3}


@streams.lossy("stdout")
@streams.lossy("stderr")
def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    options = _parser().parse_args(arguments)
    try:
        from truestep import commands
        from truestep.impl.errors import KernelUnavailable
        from truestep.verify.core.errors import CannotRun, is_full_disk

        try:
            return _STATUS[commands.execute(options)]
        except (CannotRun, KernelUnavailable) as error:
            print(f"truestep: {error}", file=sys.stderr)
        except OSError as error:
            if not is_full_disk(error):
                raise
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
    verify = command("verify", "Look for faults in any optimizer. This runs the target's code.")
    bench = command(
        "bench", "Time any optimizer's back ends. A wrong one gets no time. This runs the target's code."
    )
    converge = command(
        "converge",
        "Train a model with each back end, and say whether the losses diverge. This runs the target's code.",
    )
    record = command("record", "Record how optimizers step, before an upgrade.")
    changes = command("changes", "Say which optimizers step differently than in a record, and by how much.")
    selftest = command("selftest", "Run the verifier on optimizers with planted bugs, and on sound ones.")
    replay = command("replay", "Replay results that were recorded from other projects against the built-ins.")
    replay.add_argument("files", nargs="+", type=Path, metavar="FILE", help="a recordings file")
    run.add_argument(
        "--all-torch",
        action="store_true",
        help="verify all of torch.optim's counterparts in full (default: AdamW and SGD, one case in five)",
    )
    run.set_defaults(embedding=[])
    run.set_defaults(targets=[], thorough=False, shard=(1, 1), set=[], factory=None, against=None, spec=None)
    run.set_defaults(require_coverage=0.0)
    run.set_defaults(quick=True, baseline=None, accept=None, junit=None, markdown=None, compile=False)
    for each in (record, changes, selftest):
        each.set_defaults(device="cpu")

    anyones = "module:Class, path/to/file.py:Class, or a module for all its optimizers"
    for each in (verify, bench, converge):
        each.add_argument(
            "targets", nargs="*", metavar="TARGET", help=f"{anyones} (default: the built-in ones)"
        )
    record.add_argument("targets", nargs="+", metavar="TARGET", help=anyones)
    changes.add_argument("file", type=Path, metavar="FILE", help="what `truestep record` wrote")
    for each in (run, verify, bench, converge, replay):
        each.add_argument("--device", default="cpu", metavar="D", help="cpu (default), cuda or cuda:N")
    for each in (run, verify, bench, converge, selftest):
        each.add_argument(
            "--seed", type=_whole(0, 2**62), default=0, metavar="N", help="for all inputs (default: 0)"
        )
    for each in (run, verify, bench, converge, record):
        each.add_argument("--out", **_OUT)
    for each in (run, verify, bench, converge, record, changes, selftest, replay):
        each.add_argument("--json", type=Path, metavar="FILE", help="where to write the result file")
    for each in (run, verify, record, changes, selftest):
        add = each.add_argument
        add(
            "--jobs", type=_whole(1, 256), metavar="N", help="worker processes (default: one a core, up to 4)"
        )
        add(
            "--timeout",
            type=_whole(1, 10**6),
            default=60,
            metavar="SECONDS",
            help="for one experiment (default: 60)",
        )
        add("--memory", type=_whole(1, 10**4), default=4, metavar="GIB", help="for one subject (default: 4)")
    for each in (verify, selftest):
        each.add_argument(
            "--shard", type=_shard, default=(1, 1), metavar="I/N", help="take the I-th of N shards, from 1"
        )
    for each in (verify, record, bench, converge):
        each.add_argument(
            "--set",
            action="append",
            default=[],
            metavar="K=V",
            help="fix a constructor argument, or with group.K a key in every parameter group; repeatable",
        )
        each.add_argument(
            "--factory",
            metavar="TARGET",
            help="a function (cls, params, **options) that builds the optimizer",
        )
    for each in (verify, converge):
        each.add_argument("--against", metavar="TARGET", help="compare with this optimizer")
    converge.add_argument(
        "--steps", type=_whole(20, 10**5), metavar="N", help="a multiple of 10 (default: 100)"
    )
    converge.add_argument(
        "--formats",
        action="store_true",
        help="compare each storage format with float32 (default target: AdamW)",
    )
    converge.add_argument("--threads", type=_whole(1, 4096), default=1, metavar="N", help="default: 1")
    add = verify.add_argument
    add(
        "--embedding",
        action="append",
        default=[],
        metavar="TARGET",
        help="check this class as table-batched embeddings, or FBGEMM's with `fbgemm`; repeatable",
    )
    add("--spec", metavar="NAME", help="compare with an oracle, such as adamw, lion or sgd")
    add(
        "--require-coverage",
        type=_percentage,
        default=0.0,
        metavar="PCT",
        help="an optimizer is untested, and does not pass, if less of its step's lines ran",
    )
    add("--baseline", type=Path, metavar="FILE", help="accepted faults, which do not fail the run")
    add("--accept", metavar="REASON", help="add the faults that are found to the baseline")
    add("--junit", type=Path, metavar="FILE", help="default: DIR/verify.xml")
    add("--markdown", type=Path, metavar="FILE", help="default: DIR/verify.md")
    for each in (run, bench):
        each.add_argument(
            "--workload",
            action="append",
            metavar="W",
            help="resnet50, gpt2, many-small (default: those three), a .safetensors file or module:factory",
        )
    add = verify.add_mutually_exclusive_group().add_argument
    add("--thorough", action="store_true", help="try all pairs, and draw twenty times as many cases")
    add("--quick", action="store_true", help="try one case in five")
    bench.add_argument(
        "--dtype",
        action="append",
        choices=["float32", "float64", "float16", "bfloat16"],
        help="default: float32",
    )
    bench.add_argument(
        "--threads", action="append", type=_whole(1, 4096), metavar="N", help="default: 1, and torch's number"
    )
    bench.add_argument("--compile", action="store_true", help="add the step under torch.compile")
    add = bench.add_mutually_exclusive_group().add_argument
    add("--situations", action="store_true", help="time a trainer's usual cases beside torch")
    add(
        "--packages",
        action="store_true",
        help="time the storage formats, clipping and newer classes beside bitsandbytes, torchao and others",
    )
    bench.epilog = "--workload, --dtype and --threads may each be given more than once."
    gate = "Say whether HEAD's asv or pytest benchmarks are slower than BASE's. This runs their code."
    bisect = "Find the first commit after GOOD whose benchmarks are slower. This runs their code."
    _gate(command("gate", gate), command("bisect", bisect))
    add = command("report", "Report on asv, pytest-benchmark and truestep result files.").add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="a result file, or a folder to search")
    add("--out", **_OUT)
    return parser


def _gate(gate: argparse.ArgumentParser, bisect: argparse.ArgumentParser) -> None:
    gate.add_argument("base", nargs="?", metavar="BASE", help="the revision to compare with")
    gate.add_argument(
        "head", nargs="?", metavar="HEAD", help="the revision to judge (default: the working tree)"
    )
    bisect.add_argument("good", metavar="GOOD", help="a revision from before the slowdown")
    bisect.add_argument("bad", metavar="BAD", help="a later one that is slower")
    for name, add in (("gate", gate.add_argument), ("bisect", bisect.add_argument)):
        add(
            "--bench",
            action="append",
            default=[],
            metavar="PATTERN",
            help="only cases that match; repeatable",
        )
        add(
            "--threshold",
            action="append",
            default=[],
            metavar="[PATTERN=]PCT",
            help="the slowdown that counts, for all cases or for those that match; repeatable (default: 5)",
        )
        budget = "for measuring one comparison (default: 15 a case, at least 180)"
        add("--budget", type=_seconds, metavar="SECONDS", help=budget)
        add("--environment", metavar="SPEC", help="as in asv, such as existing or virtualenv:3.12")
        add(
            "--config",
            type=Path,
            metavar="FILE",
            help="default: the repository's asv.conf.json, or else pytest's",
        )
        add("--out", **_OUT)
        add("--json", type=Path, metavar="FILE", help=f"default: DIR/{name}.json")
        add("--markdown", type=Path, metavar="FILE", help=f"default: DIR/{name}.md")
    gate.add_argument("--skip-check", action="store_true", help="do not run the configured correctness check")
    add = gate.add_mutually_exclusive_group().add_argument
    add("--calibrate", action="store_true", help="measure false alarms and resolution, on one revision")
    add(
        "--list",
        action="store_true",
        help="build the head, print the names of its cases, and measure nothing",
    )


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 10**6:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0, up to a million")


def _percentage(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (share := float(text.removesuffix("%"))) <= 100 and not 0 < share < 1:
            return share
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage from 1 to 100, such as 90")


def _whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse


def _shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (text.isascii() and index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N, such as 2/4")
    return int(index), int(count)
