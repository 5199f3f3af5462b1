"""Cuts the table into series, and says what has changed in each."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from truestep.reports.history import shifts
from truestep.reports.history.table import SERIES

RETIRED = pd.Timedelta(days=90)
"""A series that its machine has gone on without for so long is no longer run."""


@dataclass(frozen=True)
class Shift:
    before: shifts.Level
    after: shifts.Level
    holds: bool
    """Whether no later shift has undone it."""

    @property
    def ratio(self) -> float | None:
        return self.after.value / self.before.value if min(self.before.value, self.after.value) > 0 else None

    @property
    def worse(self) -> bool:
        return self.after.value > self.before.value


@dataclass(frozen=True)
class Series:
    benchmark: str
    setting: str
    """The machine and the environment, in words."""
    unit: str
    rows: pd.DataFrame
    """In order of date."""
    levels: Sequence[shifts.Level]
    shifts: Sequence[Shift]
    edits: Sequence[int]
    """Where the benchmark's own version changes. Nothing is compared across that."""
    jump: float | None
    """The last result over the last level, if it stands out."""
    current: bool
    """Whether it is still run."""

    @property
    def key(self) -> str:
        """Its name in a URL, which stays the same when the report is written again with more results."""
        return "|".join([self.benchmark, self.setting, self.unit])

    @property
    def latest(self) -> Any:
        return self.rows.iloc[-1]

    @property
    def problem(self) -> str | None:
        """What is wrong in the latest run. One that left it untested clears nothing."""
        tested = np.flatnonzero(self.rows["verdict"] != "untested")
        latest = self.rows.iloc[tested[-1] if len(tested) else -1]
        worked = np.flatnonzero(self.rows["status"] == "ok")
        if not self.current or (latest["status"] != "failed" and latest["verdict"] != "slower"):
            return None
        if latest["verdict"]:
            return f"{latest['verdict']}: {latest['note']}".rstrip(": ")
        if not len(worked):
            return "fails in every run"
        return f"fails since {label(self.rows.iloc[worked[-1] + 1])}"

    def range_of(self, shift: Shift) -> tuple[Any, Any]:
        """The last row of the old level and the first of the new."""
        return self.rows.iloc[shift.before.last], self.rows.iloc[shift.after.first]


def label(row: Any) -> str:
    return str(
        row["commit"][:8] or ("an undated run" if pd.isna(row["date"]) else f"{row['date']:%Y-%m-%d %H:%M}")
    )


def split(table: pd.DataFrame) -> list[Series]:
    ends = table.groupby("machine", observed=True)["date"].max().to_dict()
    names = _names(list(table.groupby(SERIES[1:-1], observed=True).indices))
    found = []
    for key, rows in table.groupby(SERIES, observed=True):
        benchmark, *_, unit = map(str, key)
        place = key[1:-1]
        values, versions = rows["value"].to_numpy(), _versions(rows)
        levels, moved, jump = [], [], None
        for positions in versions:
            if len(usable := positions[np.isfinite(values[positions])]):
                own = shifts.levels(values, usable)
                pairs = enumerate(itertools.pairwise(own), 1)
                moved += [Shift(old, new, shifts.still_holds(own, at)) for at, (old, new) in pairs]
                levels += own
                if usable[-1] == len(rows) - 1 and shifts.stands_out(values[-1], own[-1]):
                    jump = values[-1] / own[-1].value
        edits = [int(positions[0]) for positions in versions[1:]]
        current = not rows["date"].iloc[-1] < ends[place[1]] - RETIRED
        found.append(Series(benchmark, names[place], unit, rows, levels, moved, edits, jump, current))
    return found


def _versions(rows: pd.DataFrame) -> list[NDArray[np.intp]]:
    """The positions of each version's results. One with no version goes with its neighbours."""
    codes = rows["version"].cat.codes.where(rows["version"] != "").ffill().bfill().fillna(0)
    return [np.flatnonzero(codes == code) for code in codes.unique()]


def _names(places: Sequence[Any]) -> dict[Any, str]:
    """The source and the hardware are named only where they tell two apart."""
    alike: dict[Any, list[Any]] = defaultdict(list)
    for place in places:
        alike[place[1], place[3]].append(place)

    def parts(place: Any) -> Iterator[str]:
        others = alike[place[1], place[3]]
        yield from (place[1], place[3])
        yield from (place[i] for i in (0, 2) if len({other[i] for other in others}) > 1)

    return {place: " · ".join(filter(None, parts(place))) for place in places}
