"""The results of `run`, `verify`, `bench`, `converge` and `changes` in the terminal."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from truestep.reports import text
from truestep.reports.console import COLOURS, output, print_table
from truestep.reports.run import checks, convergence, coverage, findings, summary, timings
from truestep.reports.run.tables import WORD_COLUMNS, Results, Table, grouped


def show(results: Results, *, brief: bool) -> None:
    """Print the results. `brief` leaves out traits, and all timings but those of the fused kernels."""
    console = output()
    shown, notes = [], []
    if not brief and (lines := findings.likenesses(results.get("subjects", []))):
        _print_lines(console, [*lines, ""], "bold")
    if results.get("checks"):
        _print_table(console, checks.by_backend(results["checks"]))
    if subjects := results.get("subjects"):
        for cause in reversed(findings.causes(subjects)):  # Faults last, where the eye is.
            if cause.label == "fault" or not brief:
                _print_cause(console, cause)
        shown.append(findings.overview("Verdicts", subjects))
        notes += [*results.get("stale", []), *coverage.notes(subjects), *findings.caveats(subjects)]
    if peers := results.get("peers"):
        shown.append(findings.overview("torch.optim, for comparison", peers))
        notes.append("torch.optim's faults are in the report, and do not count toward the verdict.")
    timed = timings.of_optimizers(results)
    cases = grouped(timed, lambda row: row["case"]).values()
    shown += timings.fused_tables(timed) if brief else map(timings.case_table, cases)
    notes += [*timings.untimed(timed), *timings.cold_start(results)]
    for table, lines in timings.of_components(results):
        shown.append(table)
        notes += lines
    for entry in results.get("convergence", []):
        if entry["runs"]:
            shown.append(convergence.table(entry))
        notes += [f"{convergence.name(entry)}: {line}" for line in convergence.notes(entry)]

    for table in shown:
        _print_table(console, table)
    _print_lines(console, [*notes, summary.machine(results)])
    _print_lines(console, [f"{summary.headline(results)}."], f"bold {COLOURS[results['verdict']]}")
    if not brief:
        _print_lines(console, timings.fastest(timed))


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
    kind = Text(cause.label.upper(), style=f"bold {COLOURS.get(cause.label, '')}")
    console.print(kind + text.printable(f" {cause.name}  {cause.who}"), soft_wrap=True)
    values = [f"  {label + ':':<12}{value}" for label, value in findings.details(cause.finding)]
    _print_lines(console, [f"  {cause.finding['summary']}", *values, ""])


def _print_lines(console: Console, lines: Iterable[str], style: str = "") -> None:
    for line in lines:
        console.print("\n".join(map(text.printable, line.split("\n"))), style=style, soft_wrap=True)


def _print_table(console: Console, table: Table) -> None:
    rows = [list(map(text.printable, row)) for row in table.rows]
    print_table(console, text.printable(table.title), table.columns, rows, WORD_COLUMNS)
