"""The gate's outcome for the terminal, as Markdown for a pull request, and as JSON."""

import dataclasses
import json
import math
import re
import statistics
import textwrap
from collections import Counter, defaultdict
from typing import Any

from rich.console import Console

from truestep.bench.gate import pairs
from truestep.bench.gate.cases import Case
from truestep.bench.gate.causes import Cause, Function
from truestep.bench.gate.outcome import CaseOutcome, CaseVerdict, Outcome
from truestep.bench.gate.revisions import SIDES, Revision, Side
from truestep.reports import console, text

FORMAT = 1
_COLUMNS = ("verdict", "case", "base", "head", "change", "interval", "threshold", "CPU", "faults", "pairs")
_QUIET = (CaseVerdict.PASS.label, CaseVerdict.SKIPPED.label)
_MOST_CHARACTERS = 60_000
"""In Markdown. A comment on a pull request holds 65,536, and a workflow may add a few of its own."""
_NAMED_FUNCTIONS = 3


def show(outcome: Outcome) -> None:
    out = console.output()
    if outcome.check and outcome.check.verdict != "pass":
        _quote(out, outcome.check.output)
    for title, printed in _evidence(outcome):
        out.print(text.printable(title), soft_wrap=True)
        _quote(out, printed)
    show_cases(out, outcome)
    for line in [*_reasons(outcome), *outcome.notes]:
        out.print(text.printable(line), soft_wrap=True)
    out.print(headline(outcome), style=f"bold {console.COLOURS[outcome.verdict]}", soft_wrap=True)


def show_cases(out: Console, outcome: Outcome) -> None:
    if outcome.measurement.cases:
        columns, rows = _table(outcome)
        rows = [list(map(text.printable, row)) for row in reversed(rows)]  # The worst last, where the eye is.
        console.print_table(out, text.printable(_title(outcome)), columns, rows, _COLUMNS[:2])
    for name, lines in reversed(_causes(outcome)):
        for line in [f"{name} spends the added time in:", *(f"  {x}" for x in lines)]:
            out.print(text.printable(line), soft_wrap=True)


def _quote(out: Console, printed: str) -> None:
    for line in printed.splitlines():
        out.print(f"  | {text.printable(line)}", soft_wrap=True)


def markdown(outcome: Outcome) -> str:
    """As much as fits a comment, of which the worst comes first."""
    share = 1.0
    while len((page := _markdown(outcome, share)).encode()) > _MOST_CHARACTERS and share > 0.001:
        share /= 2
    return page


def _markdown(outcome: Outcome, share: float) -> str:
    lines = [f"## truestep gate: {headline(outcome)}", "", *markdown_cases(outcome, share)]
    if outcome.check and outcome.check.verdict != "pass":
        lines += _fenced(outcome.check.output, share)
    evidence, reasons = _evidence(outcome), _reasons(outcome)
    for title, printed in evidence[: int(10 * share) + 1]:
        lines += [text.markdown(text.clipped(title, 300)), "", *_fenced(printed, share)]
    listed = [*reasons[: int(30 * share) + 1], *outcome.notes[: int(30 * share) + 1]]
    if share < 1 or len(outcome.measurement.cases) > 150 or len(reasons) > 30 or len(evidence) > 10:
        listed.append("The JSON file has the rest.")
    lines += [f"- {text.markdown(text.clipped(x, 1000))}" for x in listed]
    return "\n".join(lines).rstrip() + "\n"


def markdown_cases(outcome: Outcome, share: float = 0.5) -> list[str]:
    """The tables, and the causes. `share` scales how many there may be."""
    lines = [text.markdown(text.clipped(_title(outcome), 500)), ""]
    columns, rows = _table(outcome)
    rows = [[text.clipped(cell, 200) for cell in row] for row in rows[: int(150 * share) + 1]]
    if loud := [row for row in rows if row[0] not in _QUIET]:
        lines += [*text.markdown_table(columns, loud), ""]
    for name, functions in _causes(outcome)[: int(20 * share) + 1]:
        lines += [f"{text.markdown(text.clipped(name, 200))} spends the added time in:", ""]
        lines += [*(f"- {text.code(text.clipped(x, 300))}" for x in functions), ""]
    if quiet := [row for row in rows if row[0] in _QUIET]:
        summary = f"<details><summary>{text.counted(len(quiet), 'case')} passed or skipped</summary>"
        lines += [summary, "", *text.markdown_table(columns, quiet), "", "</details>", ""]
    return lines


def _fenced(printed: str, share: float) -> list[str]:
    printed = text.clipped(printed, int(8000 * share) + 500)
    fence = "`" * (3 + max(map(len, re.findall("`+", printed)), default=0))
    return [fence, printed, fence, ""]


def as_json(outcome: Outcome) -> str:
    """docs/gate.md describes it."""
    builds, measured = outcome.builds, outcome.measurement
    found = {
        "format": FORMAT,
        "command": "gate",
        "verdict": outcome.verdict,
        "date": outcome.date,
        "machine": builds.machine,
        "environment": builds.environments[0].name,
        "base": builds.revisions.base,
        "head": builds.revisions.head,
        "check": outcome.check,
        "notes": outcome.notes,
        "budget": outcome.budget,
        "interrupted": measured.interrupted,
        "seconds": outcome.seconds,
        "cases": list(map(case_json, measured.cases)),
    }
    if measured.calibration:
        found["calibration"] = measured.calibration
    return json.dumps(found, indent=1, allow_nan=False, default=dataclasses.asdict) + "\n"


def headline(outcome: Outcome) -> str:
    if outcome.check and outcome.check.verdict == "fault":
        return "The head fails its correctness check, so it was not timed."
    if found := outcome.measurement.calibration:
        return (
            f"On identical code, {found.red} of {text.counted(found.runs, 'run')} turned red "
            f"({text.counted(found.false_alarms, 'false alarm')}), {found.passed} passed "
            f"and {found.undecided} ended undecided."
        )
    counts = Counter(x.verdict.label for x in _worst_first(outcome))
    opening = {"pass": "No slowdown", "fault": "Regression", "untested": "Not decided"}[outcome.verdict]
    return f"{opening}: {', '.join(f'{count} {label}' for label, count in counts.items())}."


def case_json(found: CaseOutcome) -> dict[str, Any]:
    case, cause, slower = found.case, found.cause or Cause([], []), found.verdict is CaseVerdict.SLOWER
    return {
        "name": case.name,
        "verdict": found.verdict.stored,
        "ratio": found.ratio,
        "low": found.low,
        "high": found.high,
        "resolution": found.resolution,
        "threshold": case.threshold,
        "presence": case.presence,
        "reason": found.reason,
        "broken_by_head": found.verdict is CaseVerdict.BROKEN_BY_HEAD,
        "failed_on": case.failed_on,
        "failures": {
            side: {"traceback": case.failures[side].traceback, "output": case.failures[side].output}
            for side in case.failed_on
        },
        "profile": cause.grown if slower else None,
        "changed_functions": cause.changed if slower else None,
        "higher_is_better": case.higher_is_better,
        "environment": case.environment,
        "pairs": len(case.pairs),
        "unit": case.unit,
        "version": next((x.version for x in case.benchmarks.values()), None),
        **{side: _medians(case, side) for side in SIDES},
    }


def _medians(case: Case, side: Side) -> dict[str, Any] | None:
    readings = [pair[side] for pair in case.pairs if math.isfinite(pair[side].value)]
    if not readings:
        return None
    names = [field.name for field in dataclasses.fields(pairs.Reading)]
    medians = {name: statistics.median(getattr(x, name) for x in readings) for name in names}
    return {**medians, "samples": [x.value for x in readings]}


def _title(outcome: Outcome) -> str:
    def named(revision: Revision) -> str:
        subject = f": {textwrap.shorten(revision.subject, 60, placeholder='…')}" if revision.subject else ""
        if revision.commit.startswith(revision.name):
            return f"{revision.commit[:8]} ({subject[2:]})"
        return f"{revision.name} ({revision.commit[:8]}{subject})"

    return f"{named(outcome.builds.revisions.head)} against {named(outcome.builds.revisions.base)}"


def _worst_first(outcome: Outcome) -> list[CaseOutcome]:
    order = list(CaseVerdict)
    return sorted(
        outcome.measurement.cases, key=lambda x: (order.index(x.verdict), -abs(math.log(x.ratio or 1)))
    )


def _table(outcome: Outcome) -> tuple[list[str], list[list[str]]]:
    cases = _worst_first(outcome)
    if not (calibration := outcome.measurement.calibration):
        return list(_COLUMNS), list(map(_row, cases))
    smallest = {name: f"{100 * x:g}%" if x else "none" for name, x in calibration.smallest_slowdown.items()}
    return [*_COLUMNS, "smallest slowdown seen"], [[*_row(x), smallest[x.case.name]] for x in cases]


def _row(found: CaseOutcome) -> list[str]:
    case, cpu, faults = found.case, "", ""
    base, head = (_medians(case, side) for side in SIDES)
    if base and head and case.unit == "seconds":
        cpu = text.change(head["cpu_seconds"] / base["cpu_seconds"]) if base["cpu_seconds"] else ""
        faults = f"{head['page_faults'] - base['page_faults']:+z.0f}"
    return [
        found.verdict.label,
        f"{case.name} (new)"
        if case.presence == "new" and found.verdict is not CaseVerdict.NEW
        else case.name,
        *(text.quantity(side["value"] if side else None, case.unit) for side in (base, head)),
        text.change(found.ratio),
        _interval(found.low, found.high) if found.low and found.high else "",
        f"{100 * case.threshold:g}%",
        cpu,
        faults,
        str(len(case.pairs) or ""),
    ]


def _interval(low: float, high: float) -> str:
    return f"{low:.3g}× to {high:.3g}×" if high >= 2 else f"{text.change(low)} to {text.change(high)}"


def _reasons(outcome: Outcome) -> list[str]:
    """Cases that have the same one share a line."""
    names = defaultdict(list)
    for found in _worst_first(outcome):
        if found.reason and found.verdict is not CaseVerdict.SKIPPED:
            names[found.reason].append(found.case.name)
    return [f"{_and_others(each)}: {reason}." for reason, each in names.items()]


def _and_others(names: list[str]) -> str:
    return " and ".join(names) if len(names) < 3 else f"{names[0]} and {len(names) - 1} others"


def _evidence(outcome: Outcome) -> list[tuple[str, str]]:
    """Each different traceback and output of the cases that fail, after a title. The head's is preferred."""
    names = defaultdict(list)
    for case in (
        x.case for x in _worst_first(outcome) if x.case.failed_on and x.verdict is not CaseVerdict.NEW
    ):
        failure = case.failures[case.failed_on[-1]]
        if printed := "\n".join(filter(None, (failure.output, failure.traceback))):
            names[failure.side, printed].append(case.name)
    return [(f"{_and_others(each)}, on the {side}:", printed) for (side, printed), each in names.items()]


def _causes(outcome: Outcome) -> list[tuple[str, list[str]]]:
    def line(function: Function, note: str) -> str:
        added = text.quantity(function.added_seconds, "seconds")
        return f"+{added}  {function.qualified_name}  {function.file}:{function.line}{note}"

    found = []
    for each in _worst_first(outcome):
        if each.cause and each.cause.grown:
            grown = each.cause.grown[:_NAMED_FUNCTIONS]
            changed = {(x.file, x.line): x for x in each.cause.changed}
            lines = [line(x, "  (changed)" * bool(changed.pop((x.file, x.line), None))) for x in grown]
            lines += [
                line(x, "  (changed; with what it calls)") for x in list(changed.values())[:_NAMED_FUNCTIONS]
            ]
            found.append((each.case.name, lines))
    return found
