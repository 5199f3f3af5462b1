"""What all commands print with. Text goes through as it is, and is never markup."""

import contextlib
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Sequence

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from truestep.verify.core.progress import Progress

LOG_INTERVAL_SECONDS = 10.0
COLOURS = {"pass": "green", "fault": "red", "untested": "yellow"}
_CELL_COLOURS = {
    **COLOURS,
    **dict.fromkeys(("FAULT", "slower"), "bold red"),
    **dict.fromkeys(("wrong result", "failed"), "red"),
    **dict.fromkeys(("unchecked", "undecided", "gone"), "yellow"),
    "faster": "green",
}


def output() -> Console:
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)


def print_table(
    console: Console, title: str, columns: Sequence[str], rows: Iterable[Sequence[str]], left: Collection[str]
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in columns:
        table.add_column(name, justify="left" if name in left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell, style=_CELL_COLOURS.get(cell, "")) for cell in row))
    console.print(title, style="bold")
    console.print(table)
    console.print()


@contextlib.contextmanager
def progress(stage: str) -> Iterator[Progress]:
    """A bar on standard error if that is a terminal, and otherwise a line now and then, as for a CI log."""
    if not sys.stderr.isatty():
        yield _log_lines(stage)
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


def _log_lines(stage: str) -> Progress:
    started = shown = time.monotonic()

    def show(what: str, done: int, total: int) -> None:
        nonlocal shown
        if (now := time.monotonic()) - shown >= LOG_INTERVAL_SECONDS:
            shown = now
            print(f"{stage}: {done}/{total} after {now - started:.0f} s  {what}", file=sys.stderr, flush=True)

    return show
