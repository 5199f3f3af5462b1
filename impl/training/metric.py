"""One logged name: its settings, its columns, and what it has been given in this epoch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from truestep.impl.spreadsheets import cell
from truestep.impl.training.aggregates import Aggregate, merged

_LONGEST_NAME = 100_000
"""The csv module reads no field of more than 131,072 characters."""


class Settings(NamedTuple):
    on_step: bool
    on_epoch: bool
    reduce_fx: str
    prog_bar: bool
    sync_dist: bool


@dataclass(slots=True)
class Metric:
    phase: str
    in_step: bool
    name: str
    settings: Settings
    last: float | None = None
    aggregate: Aggregate | None = None
    """Both are of the epoch in progress."""
    last_weight: int = 1
    last_step: int = 0
    """Under sync_dist, the weight of `last` and the step of the epoch that logged it."""

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        Metric.__init__(self, **state[1])

    def saved(self) -> list[Any]:
        given = [self.last, self.aggregate and self.aggregate.saved(), self.last_weight, self.last_step]
        return [self.phase, self.in_step, self.name, list(self.settings), *given]

    @classmethod
    def loaded(cls, saved: Iterable[Any]) -> "Metric":
        """Format 1 ends with the aggregate."""
        phase, in_step, name, settings, last, sums, *rest = saved
        aggregate = sums and Aggregate.loaded(sums)
        return cls(phase, in_step, str.__str__(name), Settings(*settings), last, aggregate, *map(int, rest))

    def column(self, kind: str) -> str:
        return f"{self.name}_{kind}" if self.settings.on_step and self.settings.on_epoch else self.name

    def columns(self) -> list[tuple[str, str, str]]:
        """No two metrics may share one: its phase, its kind of row, and its header."""
        kinds = ["epoch"] * self.settings.on_epoch + ["step"] * self.settings.on_step
        return [(self.phase, kind, cell(self.column(kind))) for kind in kinds]

    def has_value(self, kind: str) -> bool:
        return (self.aggregate if kind == "epoch" else self.last) is not None

    def check(self, earlier: "Metric | None", filled: Mapping[tuple[str, str, str], "Metric"]) -> None:
        """Raise unless it can be logged after `earlier`, of the same name, and beside the filled columns."""
        name, settings = self.name, self.settings
        if not (settings.on_step or settings.on_epoch):
            raise ValueError(f"{name!r} would go nowhere, with both on_step and on_epoch off.")
        if settings.on_step and not self.in_step:
            raise ValueError(f"{name!r} is logged between steps, so it cannot have on_step=True.")
        if len(name) > _LONGEST_NAME:
            raise ValueError(f"A name has at most {_LONGEST_NAME:,} characters, unlike {name!r:.40}...")
        if name in ("", "epoch", "step") or not name.isprintable():
            raise ValueError(f"A name must be printable, and not empty, 'epoch' or 'step', as {name!r} is.")
        if earlier:
            key, was, now = _difference(earlier.settings, settings)
            raise ValueError(
                f"{name!r} was logged with {key}={was!r}, and now with {now!r}. Use another name."
            )
        for column in self.columns():
            other = filled.get(column, self)  # An interrupted `log` may have entered this one's already.
            if (other.name, other.in_step) != (name, self.in_step):
                raise ValueError(f"{name!r} needs the column {column[2]!r}, which {other.name!r} fills.")


def value_of(metrics: list[Metric], kind: str) -> float:
    """For a step's row or an epoch's, from one metric on each rank that has logged it."""
    if kind == "epoch":
        return merged([x.aggregate for x in metrics if x.aggregate]).value()
    newest = max(x.last_step for x in metrics)
    latest = [(x.last, x.last_weight) for x in metrics if x.last_step == newest and x.last is not None]
    whole = Aggregate(metrics[0].settings.reduce_fx)
    for value, weight in latest:
        whole.add(value, weight)
    return whole.value() if whole.weight else latest[0][0]


def synced(ranks: Iterable[Iterable[Metric]], kind: str) -> list[list[Metric]]:
    """The metrics that some rank logs with sync_dist, each with its like on the other ranks."""
    by_name: dict[tuple[str, bool], list[Metric]] = {}
    for metrics in ranks:
        for metric in metrics:
            by_name.setdefault((metric.name, metric.in_step), []).append(metric)
    by_column: dict[str, list[Metric]] = {}
    for same in by_name.values():
        _check_alike(same)
        for metric in (x for x in same if x.has_value(kind)):
            by_column.setdefault(metric.column(kind), []).append(metric)
    found = [same for same in by_column.values() if any(x.settings.sync_dist for x in same)]
    for same in found:
        _check_alike(same)
    return found


def _check_alike(metrics: list[Metric]) -> None:
    first, *others = (x.settings._replace(prog_bar=False) for x in metrics)
    for other in others:
        if other != first and (first.sync_dist or other.sync_dist):
            key, one, another = _difference(first, other)
            raise ValueError(
                f"One rank logs {metrics[0].name!r} with {key}={one!r}, and another with {another!r}. "
                "With sync_dist, all must log it alike."
            )


def _difference(first: Settings, second: Settings) -> tuple[str, Any, Any]:
    return next(x for x in zip(Settings._fields, first, second, strict=True) if x[1] != x[2])
