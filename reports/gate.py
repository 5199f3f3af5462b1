"""The gate's outcome for the terminal, as Markdown for a pull request, and as JSON."""

import dataclasses
import json
import math
import re
import statistics
from collections import Counter
from typing import Any

from truestep.bench.gate import pairs
from truestep.bench.gate.cases import Case
from truestep.bench.gate.outcome import CaseOutcome, CaseVerdict, Outcome
from truestep.bench.gate.revisions import SIDES, Revision, Side
from truestep.reports import console, text

FORMAT = 1
_COLUMNS = ("verdict", "case", "base", "head", "change", "interval", "threshold", "CPU", "faults", "pairs")
_QUIET = (CaseVerdict.PASS.label, CaseVerdict.SKIPPED.label)
_MOST_ROWS, _MOST_REASONS = 150, 30
"""In Markdown. A comment on a pull request holds 65,536 characters."""


def show(outcome: Outcome) -> None:
    out = console.output()
    if outcome.check and outcome.check.verdict != "pass":
        for line in outcome.check.output.splitlines():
            out.print(text.printable(line), soft_wrap=True)
    if outcome.measurement.cases:
        columns, rows = _table(outcome)
        rows = [list(map(text.printable, row)) for row in reversed(rows)]  # The worst last, where the eye is.
        console.print_table(out, text.printable(_title(outcome)), columns, rows, _COLUMNS[:2])
    for line in [*_reasons(outcome), *outcome.notes]:
        out.print(text.printable(line), soft_wrap=True)
    out.print(headline(outcome), style=f"bold {console.COLOURS[outcome.verdict]}", soft_wrap=True)


def markdown(outcome: Outcome) -> str:
    lines = [f"## truestep gate: {headline(outcome)}", "", text.markdown(_title(outcome)), ""]
    if outcome.check and outcome.check.verdict != "pass":
        fence = "`" * (3 + max(map(len, re.findall("`+", outcome.check.output)), default=0))
        lines += [fence, outcome.check.output, fence, ""]
    columns, rows = _table(outcome)
    if loud := [row for row in rows[:_MOST_ROWS] if row[0] not in _QUIET]:
        lines += [*text.markdown_table(columns, loud), ""]
    if quiet := [row for row in rows[:_MOST_ROWS] if row[0] in _QUIET]:
        summary = f"<details><summary>{text.counted(len(quiet), 'case')} passed or skipped</summary>"
        lines += [summary, "", *text.markdown_table(columns, quiet), "", "</details>", ""]
    reasons = _reasons(outcome)
    if len(rows) > _MOST_ROWS or len(reasons) > _MOST_REASONS:
        reasons = [*reasons[:_MOST_REASONS], "The JSON file has the rest."]
    lines += [f"- {text.markdown(x)}" for x in [*reasons, *outcome.notes]]
    return "\n".join(lines).rstrip() + "\n"


def as_json(outcome: Outcome) -> str:
    """docs/gate.md describes it."""
    builds, measured = outcome.builds, outcome.measurement
    found = {
        "format": FORMAT,
        "command": "gate",
        "verdict": outcome.verdict,
        "date": outcome.date,
        "machine": builds.machine,
        "environment": builds.environment,
        "base": builds.revisions.base,
        "head": builds.revisions.head,
        "check": outcome.check,
        "notes": outcome.notes,
        "budget": outcome.budget,
        "interrupted": measured.interrupted,
        "seconds": outcome.seconds,
        "cases": list(map(_case_json, measured.cases)),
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


def _case_json(found: CaseOutcome) -> dict[str, Any]:
    case = found.case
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
        subject = f": {revision.subject[:60]}" if revision.subject else ""
        return f"{revision.name} ({revision.commit[:8]}{subject})"

    return f"{named(outcome.builds.revisions.head)} against {named(outcome.builds.revisions.base)}"


def _worst_first(outcome: Outcome) -> list[CaseOutcome]:
    order = list(CaseVerdict)
    return sorted(outcome.measurement.cases, key=lambda x: (order.index(x.verdict), -(x.ratio or 0)))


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
        "" if found.low is None else f"{text.change(found.low)} to {text.change(found.high)}",
        f"{100 * case.threshold:g}%",
        cpu,
        faults,
        str(len(case.pairs) or ""),
    ]


def _reasons(outcome: Outcome) -> list[str]:
    lines = []
    for found in outcome.measurement.cases:
        if found.reason and found.verdict is not CaseVerdict.SKIPPED:
            lines.append(f"{found.case.name}: {found.reason}.")
        elif found.verdict is CaseVerdict.UNDECIDED and found.resolution is not None:
            reached = f"±{100 * found.resolution:,.1f}%"
            lines.append(f"{found.case.name}: measuring ended at a resolution of {reached}.")
    return lines
