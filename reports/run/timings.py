"""The timings of optimizers and of the other components, as tables and sentences."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from truestep.reports import text
from truestep.reports.run.tables import Results, Row, Table, grouped, table

_NO_TIME = {"fault": "wrong result", "untested": "unchecked"}
_COMPONENTS = {
    "embedding": "Embeddings: forward, backward and update of 8 tables of 200,000 rows, for 2,048 bags of 20",
    "static": "Programs: forward and backward, compared with eager autograd",
    "training": "Metric tracking: a training run whose steps only log three values",
}
_SIDE_BY_SIDE = {
    "options": "AdamW's storage formats and clipping",
    "classes": "Newer optimizers beside their usual packages",
}


def of_optimizers(results: Results) -> list[Row]:
    """The "timings", with the keys that a component's have: `case` and `contender`."""
    given = results.get("timings", [])
    namesakes = grouped(given, lambda row: row["optimizer"])
    shared = {name for name, own in namesakes.items() if len({row["target"] for row in own}) > 1}
    return [
        {
            **row,
            "optimizer": row["target"] if row["optimizer"] in shared else row["optimizer"],
            "case": f"{row['workload']}, {setting(row)}",
            "contender": f"{row['library']} {row['backend']}",
        }
        for row in given
    ]


def setting(row: Row) -> str:
    return f"{row['dtype']}, {text.counted(row['threads'], 'thread')}"


def comparison(row: Row) -> str:
    """What the contenders that were timed side by side have in common."""
    return f"{row['optimizer']} on {row['case']}"


def fastest_first(rows: Sequence[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row["seconds"] or float("inf"))


def clearly_fastest(rows: Sequence[Row]) -> Row | None:
    """The fastest of a comparison with a time, unless its quartiles overlap with those of the next."""
    best, *others = fastest_first(rows)
    close = others and others[0]["seconds"] and others[0]["seconds_low"] <= best["seconds_high"]
    return None if close else best


def fused(rows: Sequence[Row]) -> list[Row]:
    """Those of truestep's fused kernels."""
    return [row for row in rows if row["library"] == "truestep" and row["backend"].startswith("fused")]


def duration(row: Row) -> str:
    """Or why it has none."""
    if _is_absent(row):
        return "absent"
    return _NO_TIME.get(row["verdict"]) or text.quantity(row["seconds"], "seconds")


def state_size(row: Row) -> str:
    """Bytes of state for each parameter. Files of release 0.1 have none."""
    size = row.get("state_bytes_per_parameter")
    return "" if size is None else f"{size:.2f}"


def figures(row: Row) -> dict[str, str]:
    """The cells of one contender, be it an optimizer or a component."""
    seconds, rate, extra = row["seconds"], row["bytes_per_second"], row["peak_extra_bytes"]
    spread = f" ±{(row['seconds_high'] - row['seconds_low']) / 2 / seconds:.0%}" if seconds else ""
    return {
        "contender": row["contender"],
        "time": duration(row) + spread,
        "state B/param": state_size(row),
        "speed-up": f"{row['speedup']:.2f}×" if row["speedup"] else "",
        "over": row["baseline"] or "",
        "GB/s": f"{rate / 1e9:.1f}" if rate else "",
        "of limit": f"{rate / row['limit_bytes_per_second']:.0%}" if rate else "",
        "extra MB": "" if extra is None else f"{extra / 1e6:.1f}",
        "foreach calls": str(row["foreach_calls"] or ""),
    }


def case_table(rows: Sequence[Row]) -> Table:
    """Every contender of one case."""
    return table(rows[0]["case"], ({"optimizer": row["optimizer"], **figures(row)} for row in rows))


def fused_tables(rows: Sequence[Row]) -> Iterator[Table]:
    """The fused kernels alone, with a table for each dtype and number of threads."""
    for title, own in grouped(fused(rows), lambda row: f"{row['contender']}, {setting(row)}").items():
        cells = ({"workload": row["workload"], "optimizer": row["optimizer"], **figures(row)} for row in own)
        yield table(title, cells, ("contender", "GB/s"))


def mean_speedups(rows: Sequence[Row]) -> dict[str, float]:
    """Of the fused kernels in each case: the geometric mean over the optimizers that torch was timed on."""
    key = "case" if len(set(map(setting, rows))) > 1 else "workload"
    means = {}
    for case, own in grouped([row for row in fused(rows) if row["speedup"]], lambda row: row[key]).items():
        name = f"{case}, {text.counted(len(own), 'optimizer')}"
        means[name] = statistics.geometric_mean(row["speedup"] for row in own)
    return means


def untimed(rows: Sequence[Row]) -> list[str]:
    """A line for each optimizer's back end that got no time, with the reason."""
    refused = grouped(
        [row for row in rows if row["verdict"] != "pass"],
        lambda row: f"{row['library']}'s {row['backend']} {row['optimizer']} in {row['dtype']}",
    )
    return [f"No time for {who}: {own[0]['reason']}." for who, own in refused.items()]


def fastest(rows: Sequence[Row]) -> Iterator[str]:
    """A line for each comparison, which names its fastest correct back end."""
    for opening, own in grouped(rows, comparison).items():
        best, *others = fastest_first(own)
        if not best["seconds"]:
            yield f"{opening}: no back end was shown to be correct."
            continue
        lead = ""
        if others and (second := others[0])["seconds"]:
            lead = f", {second['seconds'] / best['seconds']:.2f}× as fast as {second['contender']}"
            if not clearly_fastest(own):
                lead = f", but {second['contender']} is too close to tell apart"
        yield f"{opening}: the fastest correct back end is {best['contender']} at {duration(best)}{lead}."


def cold_start(results: Results) -> list[str]:
    times = [f"{name} {seconds:.2f} s" for name, seconds in results.get("cold_start_seconds", {}).items()]
    line = f"The first fused step, with no compiled kernel in the cache: {', '.join(times)}."
    return [line] if times else []


def of_components(results: Results) -> Iterator[tuple[Table, list[str]]]:
    """A table for each component, and the sentences that go with it."""
    for name, rows in grouped(results.get("part_timings", []), lambda row: row["part"]).items():
        if name in _SIDE_BY_SIDE:
            for (workload, threads), own in grouped(rows, lambda x: (x["workload"], x["threads"])).items():
                title = f"{_SIDE_BY_SIDE[name]}, on {workload} and {text.counted(threads, 'thread')}"
                yield table(title, _side_by_side(own)), _notes_on_packages(own)
            continue
        cells = ({"case": row["case"], "threads": str(row["threads"]), **figures(row)} for row in rows)
        refused = [
            f"No time for {x['contender']} on {x['case']}: {x['reason']}." for x in rows if x["reason"]
        ]
        if name == "optim":
            yield _situations(rows), refused
            continue
        yield table(_COMPONENTS[name], cells), [*refused, *_means([row for row in rows if row["seconds"]])]


def _is_absent(row: Row) -> bool:
    return "version" in row and row["version"] is None


def _side_by_side(rows: Sequence[Row]) -> Iterator[dict[str, str]]:
    for subject, own in grouped(rows, lambda row: row["subject"]).items():
        plain = own[0]["seconds"] if own[0]["part"] == "options" else None
        for row in own:
            relative = f"{row['seconds'] / plain:.2f}×" if plain and row["seconds"] else ""
            first = {"case": subject, "contender": "", "time": "", "of plain": relative}
            yield first | figures(row)


def _notes_on_packages(rows: Sequence[Row]) -> list[str]:
    absent = dict.fromkeys(f"{x['reason']}." for x in rows if _is_absent(x))
    refused = [x for x in rows if x["reason"] and not _is_absent(x)]
    return [*absent, *(f"No time for {x['contender']} on {x['case']}: {x['reason']}." for x in refused)]


def _situations(rows: Sequence[Row]) -> Table:
    """A line for each situation, and a column for each optimizer."""
    lines = []
    for (situation, threads), own in grouped(rows, lambda row: (row["situation"], row["threads"])).items():
        cells = {row["optimizer"]: _beside_torch(row) for row in own if row["counts"]}
        lines.append({"case": situation, "threads": str(threads), **cells})
    return table("Situations: truestep's time for a step, and torch's time over it", lines)


def _beside_torch(row: Row) -> str:
    if not row["speedup"]:
        return duration(row)
    peer = "" if row["baseline"] == "torch" else f" {row['baseline']}"
    return f"{duration(row)}, {row['speedup']:.2f}×{peer}"


def _means(timed: Sequence[Row]) -> Iterator[str]:
    # A peer that is the fastest anywhere is compared everywhere, or a mean would leave cases out.
    ever_fastest = {(row["threads"], row["baseline"]) for row in timed}
    peers = [row for row in timed if (row["threads"], row["contender"]) in ever_fastest]
    groups = defaultdict(list)
    for row, peer in itertools.product(timed, peers):
        if row["counts"] and (row["case"], row["threads"]) == (peer["case"], peer["threads"]):
            groups[row["contender"], row["threads"], peer["contender"]].append(
                peer["seconds"] / row["seconds"]
            )
    for (contender, threads, name), speedups in groups.items():
        if len(speedups) > 2:
            mean = statistics.geometric_mean(speedups)
            yield (
                f"On {text.counted(threads, 'thread')}, {contender} is {mean:.2f}× as fast as {name} in "
                f"the geometric mean of {len(speedups)} cases, and {min(speedups):.2f}× at least."
            )
