"""What changed, and whether anything is wrong: the top of the page, and summary.md."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from truestep.reports import text
from truestep.reports.history.curve import LEAST_RESULTS
from truestep.reports.history.series import Effect, Series, label
from truestep.reports.history.shifts import Shift
from truestep.reports.history.table import Reading

_MOST_LINES = 30
_MOST_IN_TERMINAL = 10


@dataclass(frozen=True)
class Line:
    series: Series
    what: str
    circumstances: str = ""


@dataclass(frozen=True)
class Event:
    """The shifts of one direction that share a range of commits, on one machine and environment."""

    commits: str
    about: str
    lines: Sequence[Line]


@dataclass(frozen=True)
class Summary:
    headline: str
    tone: str
    extent: str
    problems: Sequence[Line]
    worse: Sequence[Event]
    better: Sequence[Event]
    unknown: Sequence[Event]
    """Falls in values whose direction is unknown."""
    recent: Sequence[Line]
    skipped: Sequence[tuple[str, str]]


def summarise(reading: Reading, series: Sequence[Series]) -> Summary:
    problems = [Line(each, what) for each in series if (what := each.problem)]
    slowed = sum(each.has("worse") for each in series)
    wrong = []
    if problems:
        wrong.append(f"{text.counted(len(problems), 'problem')} in the latest results")
    if slowed:
        wrong.append(f"a regression in {slowed:,} of {len(series):,} series")
    if wrong:
        headline, tone = ", and ".join(wrong), "fault"
    elif any(x.size >= 2 * LEAST_RESULTS or each.shifts for each in series for x in each.levels):
        headline, tone = "nothing fails, and no regression was found", "pass"
    else:
        headline, tone = "nothing fails, but there are too few runs to look for regressions", "untested"
    jumps = sorted((x for x in series if x.jump and x.current), key=lambda x: -(x.jump or 0))
    return Summary(
        headline[0].upper() + headline[1:],
        tone,
        _extent(reading, series),
        problems,
        _events(series, "worse"),
        _events(series, "better"),
        _events(series, "unknown"),
        [Line(each, f"{text.change(each.jump)} at {label(each.latest)}") for each in jumps],
        reading.skipped,
    )


def _extent(reading: Reading, series: Sequence[Series]) -> str:
    table = reading.table
    first, last = table["date"].min(), table["date"].max()
    days = [] if pd.isna(first) else dict.fromkeys(f"{x:%Y-%m-%d}" for x in (first, last))
    counts = {
        "result": len(table),
        "benchmark": table["benchmark"].nunique(),
        "commit": len(set(table["commit"].unique()) - {""}),
        "environment": len({each.setting for each in series}),
        "file": reading.files,
    }
    said = [text.counted(count, noun) for noun, count in counts.items() if count]
    return " · ".join(filter(None, [*said, " to ".join(days)]))


def _events(series: Sequence[Series], effect: Effect) -> list[Event]:
    """Those that no later shift has undone, the latest first."""
    shared: dict[tuple[str, str, str, str, str], list[tuple[Series, Shift]]] = defaultdict(list)
    for each in series:
        for shift in (x for x in each.shifts if each.effect(x.rises) == effect and x.holds):
            old, new = each.range_of(shift)
            day = "" if pd.isna(new["date"]) else f"{new['date']:%Y-%m-%d}"
            message = new["message"] if shift.results == 1 else ""  # Else no one commit is to blame.
            shared[day, label(old), label(new), each.setting, message].append((each, shift))
    events = []
    for (day, old, new, setting, message), found in sorted(shared.items(), reverse=True):
        found.sort(key=lambda x: -abs(math.log(x[1].ratio or 1)))
        lines = [Line(each, _in_words(each, shift), each.circumstances(shift)) for each, shift in found]
        events.append(Event(f"{old}..{new}", " · ".join(filter(None, [day, setting, message])), lines))
    return events


def _in_words(series: Series, shift: Shift) -> str:
    old, new = (text.quantity(x, series.unit) for x in (shift.before, shift.after))
    return f"{text.change(shift.ratio)} ({old} to {new})".lstrip()


def terminal(summary: Summary) -> str:
    found = [
        f"  {x.series.benchmark}: {x.what} in {event.commits}{x.circumstances} [{x.series.setting}]"
        for event in summary.worse
        for x in event.lines
    ]
    more = [f"  and {len(found) - _MOST_IN_TERMINAL:,} earlier"] if found[_MOST_IN_TERMINAL:] else []
    lines = [summary.extent, f"{summary.headline}.", *found[:_MOST_IN_TERMINAL], *more]
    return "\n".join(map(text.printable, lines))


def markdown(summary: Summary) -> str:
    lines = [f"# {summary.headline}", "", text.markdown(summary.extent)]

    def section(title: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        if rows:
            lines.extend(["", f"## {title}", "", *text.markdown_table(columns, rows[:_MOST_LINES])])
        if len(rows) > _MOST_LINES:
            lines.extend(["", f"{len(rows) - _MOST_LINES:,} more are in index.html."])

    def plain(found: Sequence[Line]) -> list[list[str]]:
        return [[x.series.benchmark, x.what, x.series.setting] for x in found]

    section("Problems in the latest results", ["benchmark", "what", "where"], plain(summary.problems))
    for title, events in (
        ("Regressions", summary.worse),
        ("Improvements", summary.better),
        ("Falls that may be better or worse", summary.unknown),
    ):
        rows = [
            [x.series.benchmark, x.what + x.circumstances, event.commits, event.about]
            for event in events
            for x in event.lines
        ]
        section(title, ["benchmark", "change", "commits", "where"], rows)
    section("Changes too recent to confirm", ["benchmark", "change", "where"], plain(summary.recent))
    section("Files that were skipped", ["file", "why"], summary.skipped)
    return "\n".join(lines) + "\n"
