"""`gate`: build, discover, check, measure."""

import datetime
import functools
import signal
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from truestep.bench.gate import builds, calibration, cases, revisions
from truestep.bench.gate.link import Worker
from truestep.bench.gate.outcome import Outcome
from truestep.bench.gate.rounds import Rounds
from truestep.bench.gate.sources import Export, Source
from truestep.bench.gate.sources.asv.source import AsvSource
from truestep.reports import console, gate
from truestep.verify.core import outputs
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.results import Verdict

_SECONDS_A_CASE, _LEAST_SECONDS = 15, 180


@revisions.outside_hooks()
def execute(options: Namespace) -> Verdict:
    if options.calibrate and options.head is not None:
        raise CannotRun("--calibrate compares a revision with itself. Give one, or none.")
    if not options.calibrate and options.base is None:
        raise CannotRun("Give the BASE to compare with, as in `truestep gate main`.")
    source = AsvSource(options.config, options.threshold, options.environment)
    out, name = options.out.absolute(), "calibration" if options.calibrate else "gate"
    as_json = (options.json or out / f"{name}.json").absolute()
    as_markdown = (options.markdown or out / f"{name}.md").absolute()
    outputs.check_writable(as_json, as_markdown, out / "asv" / "benchmarks.json")

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # A cancelled job cleans up too.
    try:
        with builds.locked(source.settings):
            outcome, export = _run(source, options, out, [as_json, as_markdown])
    except OSError as error:  # Such as a full disk under the temporary folders.
        raise CannotRun(f"The gate cannot go on: {error}") from None
    finally:
        signal.signal(signal.SIGTERM, before)

    try:  # A full disk does not lose the results, and neither does a closed pipe.
        gate.show(outcome)
    finally:
        outputs.write(as_json, gate.as_json(outcome))
        outputs.write(as_markdown, gate.markdown(outcome))
        for path, text in export.files():
            outputs.write(path, text)
    if outcome.measurement.interrupted:
        raise KeyboardInterrupt
    return outcome.verdict


def _run(source: Source, options: Namespace, out: Path, reports: Sequence[Path]) -> tuple[Outcome, Export]:
    """No result file is written. `out` and the `reports` are no part of the working tree."""
    settings = source.settings
    base, head = (None, options.base) if options.calibrate else (options.base, options.head)
    with console.progress("build") as progress:
        built = source.build(base, head, [out, *reports], progress)
    date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    chosen = cases.select(source.discover(), settings, options.bench)

    check = None
    if settings.check and not (options.skip_check or options.calibrate):
        with console.progress("check") as progress:
            progress(" ".join(settings.check), 0, 1)
            check = builds.check(built.pythons["head"], settings.check)
        if check.verdict == "fault":
            chosen = []

    start = functools.partial(Worker, built.pythons, source.calls, settings.suite)
    rounds = Rounds(start, settings, built.revisions)
    budget, began = options.budget or max(_LEAST_SECONDS, _SECONDS_A_CASE * len(chosen)), time.monotonic()
    with console.progress("measure") as progress:
        if options.calibrate:
            measured = calibration.calibrate(rounds, chosen, budget, progress)
        else:
            measured = rounds.run(chosen, budget, progress)
    seconds = time.monotonic() - began

    notes, export = list(built.notes), Export()
    if built.revisions.base.commit == built.revisions.head.commit:
        notes.insert(0, "The base and the head are the same commit.")
    if measured.interrupted:
        notes.append("The run was interrupted.")
    elif chosen and not options.calibrate:
        export = source.export(chosen, out, whole_suite=not options.bench)
    return Outcome(built, check, measured, date, budget, seconds, [*notes, *export.notes]), export
