"""The gate's result for the terminal, and as Markdown for a pull request."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeAlias

from truestep.reports import console, text

Result: TypeAlias = Mapping[str, Any]
"""The contents of gate.json, or of one of its cases: see docs/gate.md."""

_ORDER = ("slower", "failed", "gone", "undecided", "faster", "new", "pass", "skipped")
_COLUMNS = ("verdict", "case", "base", "head", "change", "interval", "threshold", "CPU", "faults", "pairs")
_MOST_ROWS, _MOST_REASONS = 150, 30
"""In Markdown. A comment on a pull request holds 65,536 characters."""


def show(result: Result) -> None:
    out = console.output()
    if result["check"] and result["check"]["verdict"] != "pass":
        for line in result["check"]["output"].splitlines():
            out.print(text.printable(line), soft_wrap=True)
    if result["cases"]:
        columns, rows = _table(result)
        rows = [list(map(text.printable, row)) for row in reversed(rows)]  # The worst last, where the eye is.
        console.print_table(out, text.printable(_title(result)), columns, rows, _COLUMNS[:2])
    for line in [*_reasons(result), *result["notes"]]:
        out.print(text.printable(line), soft_wrap=True)
    out.print(headline(result), style=f"bold {console.COLOURS[result['verdict']]}", soft_wrap=True)


def markdown(result: Result) -> str:
    lines = [f"## truestep gate: {headline(result)}", "", text.markdown(_title(result)), ""]
    if result["check"] and result["check"]["verdict"] != "pass":
        output = result["check"]["output"]
        fence = "`" * (3 + max(map(len, re.findall("`+", output)), default=0))
        lines += [fence, output, fence, ""]
    columns, rows = _table(result)
    quiet = [row for row in rows[:_MOST_ROWS] if row[0] in ("pass", "skipped")]
    if loud := [row for row in rows[:_MOST_ROWS] if row not in quiet]:
        lines += [*text.markdown_table(columns, loud), ""]
    if quiet:
        summary = f"<details><summary>{text.counted(len(quiet), 'case')} passed or skipped</summary>"
        lines += [summary, "", *text.markdown_table(columns, quiet), "", "</details>", ""]
    reasons = _reasons(result)
    more = ["The JSON file has the rest."] * (len(rows) > _MOST_ROWS or len(reasons) > _MOST_REASONS)
    lines += [f"- {text.markdown(x)}" for x in [*reasons[:_MOST_REASONS], *more, *result["notes"]]]
    return "\n".join(lines).rstrip() + "\n"


def headline(result: Result) -> str:
    if result["check"] and result["check"]["verdict"] == "fault":
        return "The head fails its correctness check, so it was not timed."
    if found := result.get("calibration"):
        return (
            f"On identical code, {found['red']} of {text.counted(found['runs'], 'run')} turned red "
            f"({text.counted(found['false_alarms'], 'false alarm')}), {found['passed']} passed "
            f"and {found['undecided']} ended undecided."
        )
    counts = Counter(map(_label, result["cases"]))
    opening = {"pass": "No slowdown", "fault": "Regression", "untested": "Not decided"}[result["verdict"]]
    return f"{opening}: {', '.join(f'{counts[x]} {x}' for x in _ORDER if counts[x])}."


def _title(result: Result) -> str:
    def named(revision: Result) -> str:
        subject = f": {revision['subject'][:60]}" * bool(revision["subject"])
        return f"{revision['name']} ({revision['commit'][:8]}{subject})"

    return f"{named(result['head'])} against {named(result['base'])}"


def _label(case: Result) -> str:
    special = {"neither": "skipped", "gone": "gone", "new": "new" if case["reason"] else None}
    label = special.get(case["presence"]) if case["verdict"] == "undecided" else None
    return str(label or case["verdict"])


def _table(result: Result) -> tuple[list[str], list[list[str]]]:
    smallest = result.get("calibration", {}).get("smallest_slowdown")
    rows = []
    for case in sorted(result["cases"], key=lambda x: (_ORDER.index(_label(x)), -(x["ratio"] or 0))):
        base, head = case["base"], case["head"]
        timed = base and head and case["unit"] == "seconds"
        row = [
            _label(case),
            case["name"] + " (new)" * (case["presence"] == "new" != _label(case)),
            *(text.quantity(side and side["value"], case["unit"]) for side in (base, head)),
            text.change(case["ratio"]),
            f"{text.change(case['low'])} to {text.change(case['high'])}" * (case["low"] is not None),
            f"{100 * case['threshold']:g}%",
            text.change(head["cpu_seconds"] / base["cpu_seconds"]) if timed and base["cpu_seconds"] else "",
            f"{head['page_faults'] - base['page_faults']:+z.0f}" if timed else "",
            str(case["pairs"] or ""),
        ]
        if smallest is not None:
            row.append(f"{100 * share:g}%" if (share := smallest[case["name"]]) else "none")
        rows.append(row)
    return [*_COLUMNS, *["smallest slowdown seen"] * (smallest is not None)], rows


def _reasons(result: Result) -> list[str]:
    lines = []
    for case in result["cases"]:
        if case["reason"] and case["presence"] != "neither":
            lines.append(f"{case['name']}: {case['reason']}.")
        elif case["verdict"] == "undecided" and case["resolution"] is not None:
            reached = f"±{100 * case['resolution']:,.1f}%"
            lines.append(f"{case['name']}: measuring ended at a resolution of {reached}.")
    return lines
