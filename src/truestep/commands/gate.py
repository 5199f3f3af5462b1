"""`gate` and `bisect`."""

import contextlib
import dataclasses
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from truestep.bench.gate import bisection, builds, comparison, revisions
from truestep.bench.gate.sources import Export, Source
from truestep.bench.gate.sources.choice import choose
from truestep.reports import bisect as bisect_report
from truestep.reports import console, gate, text
from truestep.verify.core import outputs
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.results import Verdict


@revisions.outside_hooks()
def execute(options: Namespace) -> Verdict:
    if options.calibrate and options.head is not None:
        raise CannotRun("--calibrate compares a revision with itself. Give one, or none.")
    if not (options.calibrate or options.list) and options.base is None:
        raise CannotRun("Give the BASE to compare with, as in `truestep gate main`.")
    source = _source(options)
    out = options.out.absolute()
    if options.list:
        return _list(source, options, out)
    as_json, as_markdown = _reports(options, "calibration" if options.calibrate else "gate")
    base, head = (None, options.base) if options.calibrate else (options.base, options.head)
    checked = not (options.skip_check or options.calibrate)
    request = comparison.Request(options.bench, options.budget, checked, options.calibrate)
    with _running(source):
        source.resolve(base, head, [out, as_json, as_markdown])
        outcome, export = comparison.compare(source, request, console.progress), Export()
        chosen = [x.case for x in outcome.measurement.cases]
        if chosen and not (options.calibrate or outcome.measurement.interrupted):
            export = source.export(chosen, out, whole_suite=not options.bench)
    outcome = dataclasses.replace(outcome, notes=[*outcome.notes, *export.notes])

    try:  # A full disk does not lose the results, and neither does a closed pipe.
        gate.show(outcome)
    finally:
        outputs.write(as_json, gate.as_json(outcome))
        outputs.write(as_markdown, gate.markdown(outcome))
        for path, content in export.files():
            outputs.write(path, content)
    if outcome.measurement.interrupted:
        raise KeyboardInterrupt
    return outcome.verdict


@revisions.outside_hooks()
def bisect(options: Namespace) -> Verdict:
    source = _source(options)
    as_json, as_markdown = _reports(options, "bisect")
    with _running(source):
        search = bisection.Search(
            source, options.bench, options.budget, console.progress, bisect_report.show_step
        )
        found = search.run(options.good, options.bad)
    try:
        bisect_report.show(found)
    finally:
        outputs.write(as_json, bisect_report.as_json(found))
        outputs.write(as_markdown, bisect_report.markdown(found))
    if found.interrupted:
        raise KeyboardInterrupt
    return found.verdict


def _source(options: Namespace) -> Source:
    source = choose(options.config, options.threshold, options.environment)
    for warning in source.check_patterns([*options.bench, *(x for x, _ in source.settings.thresholds if x)]):
        print(f"truestep: {warning}", file=sys.stderr)
    return source


def _reports(options: Namespace, name: str) -> tuple[Path, Path]:
    out = options.out.absolute()
    is_new = not out.exists()
    as_json = (options.json or out / f"{name}.json").absolute()
    as_markdown = (options.markdown or out / f"{name}.md").absolute()
    outputs.check_writable(
        as_json, as_markdown, *([out / "asv" / "benchmarks.json"] if name == "gate" else [])
    )
    if is_new and out.is_dir() and out.name == "truestep-out":  # So that `git status` stays as it was.
        outputs.write(out / ".gitignore", "*\n")
    return as_json, as_markdown


def _list(source: Source, options: Namespace, out: Path) -> Verdict:
    """Only the head is built."""
    with _running(source):
        source.resolve(None, options.head, [out])
        _, chosen, _ = comparison.find(source, options.bench, console.progress, ["head"])
    for case in chosen:
        if failure := case.failures.get("head"):
            print(text.printable(f"truestep: {case.name} {failure}"), file=sys.stderr)
        elif "head" in case.benchmarks:
            print(text.printable(case.name))
    return "pass"


@contextlib.contextmanager
def _running(source: Source) -> Iterator[None]:
    """A job that is cancelled, or whose terminal closes, ends as on Ctrl-C."""
    numbers = [x for x in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(x) is not signal.SIG_IGN]
    before = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        with builds.locked(source.settings):
            yield
    except OSError as error:  # Such as a full disk under the temporary folders.
        raise CannotRun(f"The gate cannot go on: {error}") from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
