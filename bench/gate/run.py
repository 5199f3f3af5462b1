"""One run of the gate: build, discover, check, measure."""

import datetime
import functools
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from truestep.bench.gate import builds, calibration, cases, revisions, settings
from truestep.bench.gate.link import Worker
from truestep.bench.gate.outcome import Outcome
from truestep.bench.gate.rounds import Rounds
from truestep.bench.gate.sources import Export, Source
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.progress import Progress

_SECONDS_A_CASE, _LEAST_SECONDS = 15, 180


@dataclass(frozen=True)
class Request:
    base: str | None
    """None calibrates: the head is compared with itself, again and again."""
    head: str | None
    """None is the working tree."""
    out: Path
    outputs: Sequence[Path] = ()
    """Other files that will be written, which are no part of the working tree."""
    bench: Sequence[str] = ()
    budget: float | None = None
    skip_check: bool = False


def run(
    source: Source, request: Request, stage: Callable[[str], AbstractContextManager[Progress]]
) -> tuple[Outcome, Export]:
    """`stage` shows the progress of a named stage. No result file is written."""
    try:
        with revisions.outside_hooks(), builds.locked(source.settings):
            return _run(source, request, stage)
    except OSError as error:  # Such as a full disk under the temporary folders.
        raise CannotRun(f"The gate cannot go on: {error}") from None


def _run(
    source: Source, request: Request, stage: Callable[[str], AbstractContextManager[Progress]]
) -> tuple[Outcome, Export]:
    calibrating = request.base is None
    with stage("build") as progress:
        built = source.build(request.base, request.head, [request.out, *request.outputs], progress)
    date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    chosen = cases.select(source.discover(), source.settings, list(map(settings.pattern, request.bench)))

    check = None
    if source.settings.check and not (request.skip_check or calibrating):
        with stage("check") as progress:
            progress(" ".join(source.settings.check), 0, 1)
            check = builds.check(built.pythons["head"], source.settings.check)
        if check.verdict == "fault":
            chosen = []

    start = functools.partial(Worker, built.pythons, source.calls, source.settings.suite)
    rounds = Rounds(start, source.settings, built.revisions)
    budget, began = request.budget or max(_LEAST_SECONDS, _SECONDS_A_CASE * len(chosen)), time.monotonic()
    with stage("measure") as progress:
        if calibrating:
            measured = calibration.calibrate(rounds, chosen, budget, progress)
        else:
            measured = rounds.run(chosen, budget, progress)
    seconds = time.monotonic() - began

    notes, export = list(built.notes), Export()
    if built.revisions.base.commit == built.revisions.head.commit:
        notes.insert(0, "The base and the head are the same commit.")
    if measured.interrupted:
        notes.append("The run was interrupted.")
    elif chosen and not calibrating:
        export = source.export(chosen, request.out, whole_suite=not request.bench)
    return Outcome(built, check, measured, date, budget, seconds, [*notes, *export.notes]), export
