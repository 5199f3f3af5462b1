"""`report`."""

import sys
from argparse import Namespace

from truestep.reports import console, text
from truestep.reports.history import page, series, summary, table
from truestep.verify.core import outputs
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.results import Verdict


def execute(options: Namespace) -> Verdict:
    """A report judges nothing, so one that is written is a pass."""
    with console.progress("read") as progress:
        reading = table.read(options.paths, progress)
    for file, why in reading.skipped:
        print(text.printable(f"truestep: skipped {file}: {why}"), file=sys.stderr)
    if reading.table.empty:
        raise CannotRun(f"No results were found in {', '.join(map(str, options.paths))}.")
    index, markdown, csv = (options.out / name for name in ("index.html", "summary.md", "results.csv"))
    outputs.check_writable(index, markdown, csv)
    found = series.split(reading.table)
    told = summary.summarise(reading, found)
    outputs.write(csv, page.csv(reading.table))
    outputs.write(markdown, summary.markdown(told))
    outputs.write(index, page.render(reading.table, found, told))
    print(f"{summary.terminal(told)}\nReport: {index}")
    return "pass"
