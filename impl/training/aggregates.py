"""Exact reductions of floats, which no order of the values, split between ranks or resume can change."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

REDUCTIONS = ("mean", "sum", "max", "min")
_SCALE = 1074
"""Every finite float is a whole number of 2**-1074."""


@dataclass(slots=True)
class Aggregate:
    reduction: str
    total: int = 0
    weight: int = 0
    extreme: float | None = None
    """The greatest or least value. For a mean or a sum, the sum of the values that are not finite."""

    def add(self, value: float, weight: int) -> None:
        """A value of no weight, such as the loss of an empty batch, is left out."""
        if not weight:
            return
        self.weight += weight
        if self.reduction in ("mean", "sum") and math.isfinite(value):
            numerator, denominator = value.as_integer_ratio()
            self.total += numerator * weight << _SCALE + 1 - denominator.bit_length()
        else:
            self._add_extreme(value)

    def value(self) -> float:
        if self.extreme is not None:
            return self.extreme
        if not self.weight:
            return math.nan
        try:
            return self.total / ((self.weight if self.reduction == "mean" else 1) << _SCALE)
        except OverflowError:
            return math.inf if self.total > 0 else -math.inf

    def saved(self) -> list[Any]:
        return [self.reduction, hex(self.total), self.weight, self.extreme]

    @classmethod
    def loaded(cls, saved: Iterable[Any]) -> "Aggregate":
        reduction, total, weight, extreme = saved
        return cls(reduction, int(total, 16), int(weight), None if extreme is None else float(extreme))

    def _add_extreme(self, value: float) -> None:
        if self.extreme is None or math.isnan(value):
            self.extreme = value
        elif self.reduction in ("mean", "sum"):
            self.extreme += value
        else:  # Python keeps the first unless the second beats it, so a NaN stays.
            self.extreme = (max if self.reduction == "max" else min)(self.extreme, value)


def merged(parts: list[Aggregate]) -> Aggregate:
    whole = Aggregate(parts[0].reduction, sum(x.total for x in parts), sum(x.weight for x in parts))
    for part in parts:
        if part.extreme is not None:
            whole._add_extreme(part.extreme)
    return whole
