"""`gate`."""

import signal
from argparse import Namespace

from truestep.bench.gate.run import Request, run
from truestep.bench.gate.sources.asv.source import AsvSource
from truestep.reports import console, gate
from truestep.verify.core import outputs
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.results import Verdict


def execute(options: Namespace) -> Verdict:
    if options.calibrate and options.head is not None:
        raise CannotRun("--calibrate compares a revision with itself. Give one, or none.")
    if not options.calibrate and options.base is None:
        raise CannotRun("Give the BASE to compare with, as in `truestep gate main`.")
    base, head = (None, options.base) if options.calibrate else (options.base, options.head)
    source = AsvSource(options.config, options.threshold, options.environment)
    out, name = options.out.absolute(), "calibration" if options.calibrate else "gate"
    as_json = (options.json or out / f"{name}.json").absolute()
    as_markdown = (options.markdown or out / f"{name}.md").absolute()
    outputs.check_writable(as_json, as_markdown, out / "asv" / "benchmarks.json")
    request = Request(
        base, head, out, [as_json, as_markdown], options.bench, options.budget, options.skip_check
    )

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # A cancelled job cleans up too.
    try:
        outcome, export = run(source, request, console.progress)
    finally:
        signal.signal(signal.SIGTERM, before)

    gate.show(outcome)
    outputs.write(as_json, gate.as_json(outcome))
    outputs.write(as_markdown, gate.markdown(outcome))
    for path, text in export.files():
        outputs.write(path, text)
    if outcome.measurement.interrupted:
        raise KeyboardInterrupt
    return outcome.verdict
