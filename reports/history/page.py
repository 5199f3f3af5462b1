"""The history page and the CSV file. The page is one file, and draws only the series that are in view."""

import io
import itertools
import json
import math
from collections.abc import Sequence
from csv import writer
from typing import Any

import numpy as np
import pandas as pd

from truestep.impl import spreadsheets
from truestep.reports import text
from truestep.reports.history.series import Series
from truestep.reports.history.shifts import LEAST_CHANGE, Shift
from truestep.reports.history.summary import Summary

_TONES = {"worse": "fault", "better": "pass", "unknown": "untested"}


def render(table: pd.DataFrame, series: Sequence[Series], summary: Summary) -> str:
    runs = table.groupby(["commit", "date"], observed=True, dropna=False, sort=False).ngroup()
    described = table.loc[runs.drop_duplicates().sort_values().index, ["commit", "date", "message"]]
    formers = {each.setting: each.former_settings for each in series}
    data = {
        "renamed": {old: new for new, own in formers.items() for old in own if old not in formers},
        "runs": [
            [commit[:12], "" if pd.isna(date) else f"{date:%Y-%m-%d %H:%M}", message]
            for commit, date, message in described.itertuples(index=False)
        ],
        "series": [_described(each, runs.to_numpy()) for each in series],
    }
    settings = sorted(formers)
    template = text.template("history/page.html.jinja")
    return template.render(headline=summary.headline, summary=summary, settings=settings, data=data)


def _described(series: Series, runs: Any) -> dict[str, Any]:
    rows = series.rows
    points = {
        "run": runs[rows.index].tolist(),
        **{name: _rounded(rows[name].to_numpy()) for name in ("value", "low", "high")},
        "failed": np.flatnonzero(rows["status"] == "failed").tolist(),
        "levels": [[x.first, x.last, *_rounded([x.value])] for x in series.levels],
        "shifts": [_shift(series, x) for x in series.shifts],
        "edits": series.edits,
        "changes": list(series.environment_changes.items()),
    }
    ratio, latest = math.prod(x.ratio or 1 for x in series.shifts), series.latest
    ratio = ratio if 0 < ratio < math.inf else 1
    return {
        "name": series.benchmark,
        "setting": series.setting,
        "unit": series.unit,
        "value": _rounded([latest["value"]])[0],
        "latest": text.quantity(latest["value"], series.unit) or latest["verdict"] or latest["status"],
        "higher": series.better == "higher",
        "worsening": 1 / ratio if series.better == "higher" else ratio,
        "tone": _TONES[series.effect(ratio > 1)] if abs(ratio - 1) > LEAST_CHANGE / 2 else "",
        "change": text.change(ratio) if series.shifts else "",
        "worse": series.has("worse"),
        "better": series.has("better"),
        "problem": series.problem,
        "current": series.current,
        "points": json.dumps(points, separators=(",", ":")),  # Parsed when it is drawn.
    }


def _shift(series: Series, shift: Shift) -> dict[str, Any]:
    return {
        "from": shift.start,
        "to": shift.end,
        "ramp": _rounded([shift.before, shift.after]) if shift.gradual else None,
        "sharp": shift.results == 1,
        "tone": _TONES[series.effect(shift.rises)],
        "change": text.change(shift.ratio) or ("A rise" if shift.rises else "A fall"),
        "circumstances": series.circumstances(shift),
    }


def _rounded(values: Any) -> list[float | None]:
    return [float(f"{x:.4g}") if abs(x) < 1e300 else None for x in np.asarray(values, dtype=float).tolist()]


def csv(table: pd.DataFrame) -> str:
    """Each distinct value is formatted once, which takes a fraction of the time of `DataFrame.to_csv`."""

    def cell(value: Any) -> str:
        if isinstance(value, str):
            return spreadsheets.cell(value)
        return f"{value:%Y-%m-%dT%H:%M:%SZ}" if isinstance(value, pd.Timestamp) else repr(float(value))

    def column(name: str) -> list[str]:
        codes, values = pd.factorize(table[name])
        return list(np.array([*map(cell, values), ""], dtype=object)[codes])  # What is missing has code -1.

    out = io.StringIO()
    writer(out).writerows(itertools.chain([table.columns], zip(*map(column, table.columns), strict=True)))
    return out.getvalue()
