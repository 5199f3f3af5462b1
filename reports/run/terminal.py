"""The results of `run`, `verify`, `bench`, `converge` and `changes` in the terminal."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from rich.console import Console
from rich.text import Text

from truestep.reports.console import COLOURS, output, print_table
from truestep.reports.run import components, convergence, findings, tables
from truestep.verify.bounds import LIMIT

_LEFT: tuple[str, ...] = (
    "optimizer",
    "path",
    "workload",
    "over torch's",
    "target",
    "verdict",
    "paths",
    "evidence",
)
_LEFT += ("case", "contender", "over", "curve")


def show(results: tables.Results, *, brief: bool) -> None:
    """Print the results. `brief` leaves out traits, and all timings but those of the fused kernels."""
    console = output()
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
    for section in components.sections(results):
        _print(console, section.title, section.table)
        notes += section.notes
    for entry in results.get("convergence", []):
        if entry["runs"]:
            _print(console, convergence.title(entry), convergence.table(entry))
        notes += [f"{entry['target']}: {line}" for line in convergence.notes(entry)]
    for line in filter(None, [*notes, tables.machine(results)]):
        console.print(line, soft_wrap=True)
    verdict = tables.verdict(results)
    console.print(f"{tables.headline(results)}.", style=f"bold {COLOURS[verdict]}")
    for line in tables.fastest(results) if "timings" in results and not brief else []:
        console.print(line, soft_wrap=True)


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
    label = Text(cause.label.upper(), style=f"bold {COLOURS.get(cause.label, '')}")
    console.print(label + f" {cause.name}  {cause.who}", soft_wrap=True)
    for line in [cause.finding["summary"], *(f"{key + ':':<12}{value}" for key, value in cause.details)]:
        console.print(f"  {line}", soft_wrap=True)
    console.print()


def _print(console: Console, title: str, frame: pd.DataFrame) -> None:
    print_table(console, title, list(frame.columns), frame.fillna("").itertuples(index=False), _LEFT)
