"""The command line, and the order of the stages."""

import argparse
import pkgutil
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

STAGES = {
    "kernels": "gpu_check.correctness:kernels",
    "capture": "gpu_check.correctness:capture",
    "speed": "gpu_check.timings:speed",
    "embedding": "gpu_check.timings:embedding",
    "converge": "gpu_check.timings:converge",
    "rest": "gpu_check.correctness:rest",
}
"""The most telling first. Each names the function that lists its checks."""

_STATUS = {"pass": 0, "fault": 1, "untested": 3}
_COULD_NOT_RUN = 2
_SECONDS_TO_STOP = 20
"""Of a stage's limit, for ending its processes and writing its file."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns an exit status, as `truestep` does."""
    options = _parser().parse_args(arguments)
    started = time.monotonic()
    from truestep.verify.core.errors import CannotRun

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _STATUS[_run(options, started)]
    except CannotRun as error:
        print(f"gpu-check: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("gpu-check: interrupted", file=sys.stderr)
    except Exception:  # Python's own status, 1, would say that a fault was found.
        traceback.print_exc()
    finally:
        signal.signal(signal.SIGTERM, before)
    return _COULD_NOT_RUN


def _run(options: argparse.Namespace, started: float) -> str:
    from gpu_check import summary
    from gpu_check.stage import Stage
    from truestep.bench.measure import environment
    from truestep.verify.core.devices import usable_device
    from truestep.verify.core.results import overall

    device = usable_device(options.device)
    setting = environment.describe(device, options.seed)
    print(summary.heading(setting), flush=True)
    stages: list[Stage] = []
    for name in options.stages or STAGES:
        checks = list(pkgutil.resolve_name(STAGES[name])(device, options.seed))
        stage = Stage(name, checks, setting, options.out, options.only)
        if not any(earlier.interrupted for earlier in stages):
            stage.run(options.jobs, started, options.seconds - _SECONDS_TO_STOP, summary.show_progress)
        stages.append(stage)
        started = time.monotonic()
    verdict = overall(row.verdict for stage in stages for row in stage.counted)
    print(summary.of(stages, verdict, device), flush=True)
    return verdict


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpu-check",
        description="Checks and times truestep on a GPU. With --device cpu it is a rehearsal.",
        epilog="Exit status: 0 shown good, 1 shown bad, 2 could not run, 3 something is untested.",
    )
    add = parser.add_argument
    add("stages", nargs="*", type=_stage, metavar="STAGE", help=f"{', '.join(STAGES)} (default: all)")
    add("--device", default="cuda", metavar="D", help="cuda (default), cuda:N or cpu")
    add("--out", type=Path, default=Path("truestep-out/gpu"), metavar="DIR", help="default: %(default)s")
    add("--seconds", type=_at_least(_SECONDS_TO_STOP), default=480, metavar="N", help="a stage's limit")
    add("--jobs", type=_at_least(1), metavar="N", help="worker processes (default: one a core, up to 8)")
    add("--only", type=_pattern, default="", metavar="PATTERN", help="run the checks whose names match")
    add("--seed", type=_at_least(0), default=0, metavar="N", help="for all inputs (default: 0)")
    return parser


def _stage(text: str) -> str:
    if text not in STAGES:
        raise argparse.ArgumentTypeError(f"there is no stage {text!r}. Choose from {', '.join(STAGES)}")
    return text


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.isdecimal() and least <= int(text) <= 10**6):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to a million")
        return int(text)

    return parse
