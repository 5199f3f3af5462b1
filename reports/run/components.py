"""The timings of the parts that are not dense optimizers, as tables of text."""

import itertools
import statistics
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from truestep.reports import text
from truestep.reports.run import tables

_TITLES = {
    "embedding": "Embeddings: forward, backward and update of 8 tables of 200,000 rows, for 2,048 bags of 20",
    "static": "Programs: forward and backward, beside eager autograd",
    "training": "Tracking: a training run whose steps only log three values",
}


class Section(NamedTuple):
    title: str
    table: pd.DataFrame
    notes: list[str]


def sections(results: tables.Results) -> Iterator[Section]:
    rows = results.get("part_timings", [])
    for part in dict.fromkeys(row["part"] for row in rows):
        own = [row for row in rows if row["part"] == part]
        table = pd.DataFrame(map(_shown, own))
        yield Section(_TITLES[part], table.loc[:, (table != "").any()], _notes(own))


def _shown(row: Mapping[str, Any]) -> dict[str, str]:
    seconds, rate, extra = row["seconds"], row["bytes_per_second"], row["peak_extra_bytes"]
    if not (time := tables.NO_TIME.get(row["verdict"])):
        spread = (row["seconds_high"] - row["seconds_low"]) / 2 / seconds
        time = f"{text.quantity(seconds, 'seconds')} ±{spread:.0%}"
    return {
        "case": row["case"],
        "threads": str(row["threads"]),
        "contender": row["contender"],
        "time": time,
        "speed-up": f"{row['speedup']:.2f}×" if row["speedup"] else "",
        "over": row["baseline"] or "",
        "GB/s": f"{rate / 1e9:.1f}" if rate else "",
        "of limit": f"{rate / row['limit_bytes_per_second']:.0%}" if rate else "",
        "extra MB": f"{extra / 1e6:.1f}" if extra else "",
    }


def _notes(rows: list[Mapping[str, Any]]) -> list[str]:
    notes = [f"No time for {x['contender']} on {x['case']}: {x['reason']}." for x in rows if x["reason"]]
    timed = [row for row in rows if row["seconds"]]
    baselines = {(row["threads"], row["baseline"]) for row in timed}
    # A rival that is the fastest anywhere is compared everywhere, or a mean would leave cases out.
    rivals = [row for row in timed if (row["threads"], row["contender"]) in baselines]
    groups: dict[tuple[str, int, str], list[float]] = {}
    for row, rival in itertools.product(timed, rivals):
        if row["counts"] and (row["case"], row["threads"]) == (rival["case"], rival["threads"]):
            key = (row["contender"], row["threads"], rival["contender"])
            groups.setdefault(key, []).append(rival["seconds"] / row["seconds"])
    for (contender, threads, baseline), speedups in groups.items():
        if len(speedups) > 2:
            mean = statistics.geometric_mean(speedups)
            notes.append(
                f"On {text.counted(threads, 'thread')}, {contender} is {mean:.2f}× as fast as {baseline} in "
                f"the geometric mean of {len(speedups)} cases, and {min(speedups):.2f}× at least."
            )
    return notes
