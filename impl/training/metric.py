"""One logged name: its settings, its columns, and what it has been given in this epoch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from truestep.impl.spreadsheets import cell
from truestep.impl.training.aggregates import Aggregate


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

    def column(self, kind: str) -> str:
        return f"{self.name}_{kind}" if self.settings.on_step and self.settings.on_epoch else self.name

    def columns(self) -> set[tuple[str, str]]:
        kinds = ["step"] * self.settings.on_step + ["epoch"] * self.settings.on_epoch
        return {(kind, cell(self.column(kind))) for kind in kinds}

    def part(self, kind: str) -> Aggregate | None:
        """This rank's share of the value in a step's row or an epoch's."""
        if kind == "epoch" or self.last is None:
            return self.aggregate if kind == "epoch" else None
        (alone := Aggregate(self.settings.reduce_fx)).add(self.last, 1)
        return alone

    def check_compatible(self, others: Iterable["Metric"]) -> None:
        """Raise unless it can be logged with those."""
        name, settings = self.name, self.settings
        if not (settings.on_step or settings.on_epoch):
            raise ValueError(f"{name!r} would go nowhere, with both on_step and on_epoch off.")
        if settings.on_step and not self.in_step:
            raise ValueError(f"{name!r} is logged between steps, so it cannot have on_step=True.")
        if name in ("", "epoch", "step") or not name.isprintable():
            raise ValueError(f"A name must be printable, and not empty, 'epoch' or 'step', as {name!r} is.")
        for other in (x for x in others if x.phase == self.phase):
            if (other.name, other.in_step) == (name, self.in_step):
                key, was, now = next(
                    x for x in zip(Settings._fields, other.settings, settings, strict=True) if x[1] != x[2]
                )
                raise ValueError(
                    f"{name!r} was logged with {key}={was!r}, and now with {now!r}. Use another name."
                )
            if shared := other.columns() & self.columns():
                raise ValueError(f"{name!r} needs the column {min(shared)[1]!r}, which {other.name!r} fills.")
