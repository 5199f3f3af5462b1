"""The HTML report: one file with nothing to fetch, which needs its script only to copy a reproducer."""

from collections.abc import Sequence
from typing import Any

from truestep.reports import text
from truestep.reports.run import answers, checks, convergence, coverage, findings, summary, tables, timings
from truestep.reports.run.tables import Results, Row, grouped
from truestep.verify.bounds import LIMIT


def render(results: Results) -> str:
    peers_faults = summary.peers_faults(results)
    in_torch = all(target.startswith("torch") for fault in peers_faults for target in fault.targets)
    return text.template("run/page.html.jinja").render(
        results=results,
        headline=summary.headline(results),
        peers_faults=peers_faults,
        peers_name="torch" if in_torch else "the other contenders",
        answers=list(answers.answers(results)),
        matrix=_matrix(results["checks"]) if results.get("checks") else None,
        speed=_speed(results) if results.get("timings") else None,
        components=list(timings.of_components(results)),
        summary=summary,
        findings=findings,
        coverage=coverage,
        convergence=convergence,
        word_columns=tables.WORD_COLUMNS,
    )


def _matrix(rows: Sequence[Row]) -> dict[str, Any]:
    optimizers = grouped(rows, lambda row: row["optimizer"])
    return {
        "limit": LIMIT,
        "totals": checks.cell(rows).counts,
        "on_the_cpu": checks.on_the_cpu(rows),
        "backends": list(grouped(rows, checks.backend)),
        "brief": {name: checks.cells(own, checks.backend) for name, own in optimizers.items()},
        "dtypes": list(grouped([row for row in rows if row["property"] == "oracle"], checks.heading)),
        "others": sorted(grouped([row for row in rows if row["property"] != "oracle"], checks.heading)),
        "full": {
            name: {key: checks.cells(x, checks.heading) for key, x in grouped(own, checks.backend).items()}
            for name, own in optimizers.items()
        },
    }


def _speed(results: Results) -> dict[str, Any]:
    rows = timings.of_optimizers(results)
    speedups = [
        {"optimizer": name, "state B/param": timings.state_size(own[0])}
        | {row["case"]: _speedup(row) for row in own}
        for name, own in grouped(timings.fused(rows), lambda row: row["optimizer"]).items()
    ]
    return {
        "speedups": tables.table("Speed-up of the fused kernels over torch's fastest back end", speedups),
        "cases": [
            (timings.case_table(own), [_chart(x) for x in grouped(own, timings.comparison).values()])
            for own in grouped(rows, lambda row: row["case"]).values()
        ],
        "fastest": list(timings.fastest(rows)),
        "untimed": timings.untimed(rows),
        "cold_start": timings.cold_start(results),
    }


def _speedup(row: Row) -> str:
    if row["verdict"] != "pass":
        return timings.duration(row)
    return f"{row['speedup']:.2f}×" if row["speedup"] else "–"


def _chart(rows: Sequence[Row]) -> dict[str, Any]:
    """Bars of time, of which `longest` fills the width. `least` is the time at the streaming limit."""
    timed = [row for row in rows if row["seconds"]]
    least = (x["seconds"] * x["bytes_per_second"] / x["limit_bytes_per_second"] for x in timed)
    return {
        "optimizer": rows[0]["optimizer"],
        "longest": max((row["seconds_high"] for row in timed), default=None),
        "least": max(least, default=None),
        "bars": [
            {**row, "label": timings.duration(row), "state": timings.state_size(row)}
            for row in timings.fastest_first(rows)
        ],
    }
