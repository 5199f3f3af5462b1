"""The HTML report: one file, with no script and nothing to fetch."""

import statistics
from typing import Any

import pandas as pd

from truestep.reports import text
from truestep.reports.run import components, convergence, findings, tables
from truestep.verify.bounds import LIMIT

_PROPERTY_HEADINGS = {"loop": "against the loop", "torch.optim": "against torch.optim"}


def render(results: tables.Results) -> str:
    verdict = tables.verdict(results)
    return text.template("run/page.html.jinja").render(
        verdict=verdict,
        headline=tables.headline(results),
        machine=tables.machine(results),
        subjects=_findings(results.get("subjects", [])),
        peers=_findings(results.get("peers", [])),
        stale=results.get("stale", []),
        correctness=_correctness(results) if "checks" in results else None,
        speed=_speed(results) if "timings" in results else None,
        parts=list(components.sections(results)),
        convergence={
            "title": convergence.TITLE,
            "entries": list(map(_trained, results.get("convergence", []))),
        },
        environment=results["environment"],
        limit=LIMIT,
    )


def _trained(entry: convergence.Entry) -> dict[str, Any]:
    shown = {"title": convergence.title(entry), "notes": convergence.notes(entry)}
    return {**entry, **shown, "table": convergence.table(entry), "charts": convergence.charts(entry)}


def _findings(subjects: list[dict[str, Any]]) -> dict[str, Any] | None:
    if not subjects:
        return None
    causes = findings.causes(subjects)
    return {
        "table": findings.overview(subjects).to_dict("split"),
        "faults": [cause for cause in causes if cause.label == "fault"],
        "others": [cause for cause in causes if cause.label != "fault"],
        "caveats": findings.caveats(subjects),
    }


def _correctness(results: tables.Results) -> dict[str, Any]:
    checks = tables.checks(results)
    by_oracle = checks["property"] == "oracle"
    checks["column"] = checks["dtype"].where(by_oracle, checks["property"].replace(_PROPERTY_HEADINGS))
    merged = tables.cells(checks, ["optimizer", "path", "column"]).reset_index()
    others = checks.loc[~by_oracle, "column"].unique()
    rows: dict[str, dict[str, dict[str, Any]]] = {}
    for cell in merged.to_dict("records"):
        rows.setdefault(cell["optimizer"], {}).setdefault(cell["path"], {})[cell["column"]] = cell
    return {
        "rows": rows,
        "dtypes": list(checks.loc[by_oracle, "column"].unique()),
        "others": sorted(others, key=lambda column: column not in _PROPERTY_HEADINGS.values()),
        "interpreted": bool(checks["interpreted"].any()),
        "passed": int((checks["verdict"] == "pass").sum()),
        "count": len(checks),
        "totals": checks[["examples", "discarded", "moved", "judged", "unjudged"]].sum().to_dict(),
        "worst": checks["worst_share"].fillna(0).max(),
    }


def _speed(results: tables.Results) -> dict[str, Any]:
    timings = tables.timings(results)
    cases = []
    for case, rows in timings.groupby(tables.CASE, sort=False):
        speedups = rows.loc[tables.is_fused(rows), "speedup"].dropna()
        cases.append(
            {
                "title": tables.case_title(*case),
                "speedup": statistics.geometric_mean(speedups) if len(speedups) else None,
                "charts": [_chart(str(name), own) for name, own in rows.groupby("optimizer", sort=False)],
                "table": tables.shown(rows).to_dict("split"),
            }
        )
    return {
        "cases": cases,
        "fastest": tables.fastest(results),
        "untimed": tables.untimed(results),
        "cold_start": tables.cold_start(results),
    }


def _chart(optimizer: str, rows: pd.DataFrame) -> dict[str, Any]:
    """Bars of time, quickest first, with lengths as shares of the longest."""
    rows = rows.sort_values("seconds")
    longest = rows["seconds_high"].max()
    limit = (rows["seconds"] * rows["share_of_limit"]).max() / longest
    bars = rows.assign(
        length=rows["seconds"] / longest,
        low=rows["seconds_low"] / longest,
        high=rows["seconds_high"] / longest,
        label=[
            tables.NO_TIME.get(verdict) or tables.duration(seconds)
            for verdict, seconds in zip(rows["verdict"], rows["seconds"], strict=True)
        ],
    )
    return {
        "optimizer": optimizer,
        "limit": None if pd.isna(limit) else limit,
        "bars": bars.to_dict("records"),
    }
