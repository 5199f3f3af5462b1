"""`report`."""

import sys
from argparse import Namespace

from truestep.reports import console, files, text
from truestep.reports.history import page, series, summary, table
from truestep.verify.errors import CannotRun
from truestep.verify.probe.findings import Verdict


def execute(options: Namespace) -> Verdict:
    """A report judges nothing, so one that is written is a pass."""
    with console.progress("read") as progress:
        reading = table.read(options.paths, progress)
    for file, why in reading.skipped:
        print(text.printable(f"truestep: skipped {file}: {why}"), file=sys.stderr)
    if reading.table.empty:
        raise CannotRun(f"No results were found in {', '.join(map(str, options.paths))}.")
    index, markdown, csv = (options.out / name for name in ("index.html", "summary.md", "results.csv"))
    files.check_writable(index, markdown, csv)
    found = series.split(reading.table)
    told = summary.summarise(reading, found)
    files.write(csv, page.csv(reading.table))
    files.write(markdown, summary.markdown(told))
    files.write(index, page.render(reading.table, found, told))
    print(f"{told.extent}\n{told.headline}.\nReport: {index}")
    return "pass"
