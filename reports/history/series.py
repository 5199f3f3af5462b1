"""Cuts the table into series, and says what has changed in each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from truestep.reports import text
from truestep.reports.history import places, shifts
from truestep.reports.history.shifts import Level, Shift

Effect: TypeAlias = Literal["worse", "better", "unknown"]

RETIRED = pd.Timedelta(days=90)
"""A series that its machine has gone on without for so long is no longer run."""


@dataclass(frozen=True)
class Series:
    benchmark: str
    setting: str
    """The machine and the environment, in words."""
    former_settings: Sequence[str]
    unit: str
    better: str
    """As `Result.better`."""
    rows: pd.DataFrame
    """In order of date."""
    levels: Sequence[Level]
    shifts: Sequence[Shift]
    edits: Sequence[int]
    """Where the benchmark's own version changes. Nothing is compared across that."""
    environment_changes: Mapping[int, str]
    """What is new, by the position of the first result that has it."""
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
        return self.rows.iloc[shift.start], self.rows.iloc[shift.end]

    def effect(self, rises: bool) -> Effect:
        """Where the direction is unknown, a rise is a regression as in asv, and a fall is not judged."""
        if rises != (self.better == "higher"):
            return "worse"
        return "better" if self.better else "unknown"

    def has(self, effect: Effect) -> bool:
        return any(x.holds and self.effect(x.rises) == effect for x in self.shifts)

    def circumstances(self, shift: Shift) -> str:
        """What else there is to know of it. It is empty, or starts with its punctuation."""
        said = ""
        if shift.results > 1:
            said = f", {'gradually over' if shift.gradual else 'somewhere within'} {shift.results:,} results"
        changes = [what for at, what in self.environment_changes.items() if shift.start < at <= shift.end]
        if changes:
            more = f", and {len(changes) - 2:,} more" if changes[2:] else ""
            when = "meanwhile" if shift.results > 1 else "there too"
            said += f"; the environment changed {when}: {', '.join(changes[:2])}{more}"
        alike = [x for x in self.shifts if x.holds and x.rises == shift.rises]
        if len(alike) > 1 and shift is alike[-1] and (total := replace(shift, before=alike[0].before).ratio):
            said += f"; {text.change(total)} in {len(alike)} shifts since {label(self.range_of(alike[0])[0])}"
        return said


def label(row: Any) -> str:
    return str(
        row["commit"][:8] or ("an undated run" if pd.isna(row["date"]) else f"{row['date']:%Y-%m-%d %H:%M}")
    )


def split(table: pd.DataFrame) -> list[Series]:
    settings = places.settings(table)
    ends = table.groupby("machine", observed=True)["date"].max().to_dict()
    hosts = [{x.machine for x in setting.places} for setting in settings]
    pool = set().union(*(x for x in hosts if len(x) > 1))  # It goes on when one of its processors is retired.
    found = []
    for setting, own in zip(settings, hosts, strict=True):
        end = pd.Series([ends[x] for x in (pool if own & pool else own)]).max()
        rows = table.iloc[setting.positions].sort_values(["date", "measured", "file"], kind="stable")
        found += [_series(x, setting, end) for _, x in rows.groupby(["benchmark", "unit"], observed=True)]
    return sorted(found, key=lambda x: (x.benchmark, x.setting, x.unit))


def _series(rows: pd.DataFrame, setting: places.Setting, end: pd.Timestamp) -> Series:
    values, versions, latest = rows["value"].to_numpy(), _versions(rows), rows.iloc[-1]
    levels, moved, jump = [], [], None
    for positions in versions:
        if len(usable := positions[np.isfinite(values[positions])]):
            own_levels, own_shifts = shifts.find(values, usable)
            levels += own_levels
            moved += own_shifts
            if usable[-1] == len(rows) - 1 and shifts.stands_out(values[-1], levels[-1]):
                jump = values[-1] / levels[-1].value
    return Series(
        benchmark=latest["benchmark"],
        setting=setting.name,
        former_settings=setting.former_names,
        unit=latest["unit"],
        better=latest["better"],
        rows=rows,
        levels=levels,
        shifts=moved,
        edits=[int(positions[0]) for positions in versions[1:]],
        environment_changes=places.changes(rows),
        jump=jump,
        current=not latest["date"] < end - RETIRED,
    )


def _versions(rows: pd.DataFrame) -> list[NDArray[np.intp]]:
    """The positions of each version's results. One with no version goes with its neighbours."""
    codes = rows["version"].cat.codes.where(rows["version"] != "").ffill().bfill().fillna(0)
    return [np.flatnonzero(codes == code) for code in codes.unique()]
