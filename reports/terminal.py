"""Tables and progress for the terminal."""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from truestep.reports import findings, tables
from truestep.verify.bounds import LIMIT
from truestep.verify.progress import Progress, silent

_COLOURS = {"pass": "green", "fault": "red", "untested": "yellow"}
_CELL_COLOURS = {**_COLOURS, "FAULT": "bold red", "wrong result": "red", "unchecked": "yellow"}
_LEFT = ("optimizer", "path", "workload", "over torch's", "target", "verdict", "paths", "evidence")


@contextlib.contextmanager
def progress(stage: str) -> Iterator[Progress]:
    """A bar on standard error if that is a terminal, and otherwise silence."""
    if not sys.stderr.isatty():
        yield silent
        return
    what = bars.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
    columns = (
        bars.TextColumn(stage),
        bars.BarColumn(20),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
    )
    # Redrawn only when told, since a thread that redraws it would disturb the timings.
    with bars.Progress(
        *columns, what, console=Console(stderr=True), transient=True, auto_refresh=False
    ) as bar:
        task = bar.add_task("")
        yield lambda what, done, total: bar.update(
            task, description=what, completed=done, total=total, refresh=True
        )


def show(results: tables.Results, *, brief: bool) -> None:
    """Print the results. `brief` leaves out traits, and all timings but those of the fused kernels."""
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)
    notes = []
    if "checks" in results:
        merged = tables.cells(tables.checks(results), ["path", "optimizer"]).reset_index()
        matrix = merged.pivot_table("text", "path", "optimizer", aggfunc="first", sort=False)
        _print(
            console, f"Worst error as a share of its bound (over {LIMIT:g} is a fault)", matrix.reset_index()
        )
    if subjects := results.get("subjects"):
        for cause in reversed(findings.causes(subjects)):  # Faults last, where the eye is.
            if cause.label == "fault" or not brief:
                _print_cause(console, cause)
        _print(console, "Verdicts", findings.overview([*subjects, *results.get("peers", [])]))
        notes += [*results.get("stale", []), *findings.caveats(subjects)]
    if results.get("peers"):
        notes.append("torch.optim's faults are in the report, and do not count toward the verdict.")
    if "timings" in results:
        timings = tables.timings(results)
        if brief:
            for (dtype, threads), rows in timings[tables.is_fused(timings)].groupby(
                tables.CASE[1:], sort=False
            ):
                text = tables.shown(rows).drop(columns=["path", "GB/s", "calls"])
                text.insert(0, "workload", rows["workload"])
                _print(
                    console, tables.case_title(f"truestep {rows['backend'].iloc[0]}", dtype, threads), text
                )
        else:
            for case, rows in timings.groupby(tables.CASE, sort=False):
                _print(console, tables.case_title(*case), tables.shown(rows))
        notes += [*tables.untimed(results), tables.cold_start(results)]
    for line in [*notes, tables.machine(results)]:
        console.print(line, soft_wrap=True)
    verdict = tables.verdict(results)
    console.print(f"{tables.headline(results)}.", style=f"bold {_COLOURS[verdict]}")


def show_changes(rows: Sequence[Mapping[str, Any]]) -> None:
    """Print what `truestep changes` found."""
    for row in rows:
        if row["verdict"] != "same":
            print(f"{row['verdict']:<14}{row['target']}")
        for change in row["changes"]:
            share = "" if change["share"] is None else f": by {100 * change['share']:.3g}% of the update"
            print(f"{'':<16}{change['what']}{share}")
    counts = Counter(row["verdict"] for row in rows)
    print(", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items())) + ".")


def _print_cause(console: Console, cause: findings.Cause) -> None:
    label = Text(cause.label.upper(), style=f"bold {_COLOURS.get(cause.label, '')}")
    console.print(label + f" {cause.name}  {cause.who}", soft_wrap=True)
    for line in [cause.finding["summary"], *(f"{key + ':':<12}{value}" for key, value in cause.details)]:
        console.print(f"  {line}", soft_wrap=True)
    console.print()


def _print(console: Console, title: str, frame: pd.DataFrame) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in frame.columns:
        table.add_column(name, justify="left" if name in _LEFT else "right", overflow="fold")
    for row in frame.fillna("").itertuples(index=False):
        table.add_row(*(Text(cell, style=_CELL_COLOURS.get(cell, "")) for cell in row))
    console.print(title, style="bold")
    console.print(table)
    console.print()
