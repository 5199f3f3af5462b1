"""Finds where a series changes and stays changed, in a step or gradually."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import special

from truestep.reports.history import curve
from truestep.reports.history.curve import LEAST_RESULTS, Values

LEAST_CHANGE = 0.05
_LEAST_GAP = math.log1p(LEAST_CHANGE) - 1e-9
_LEAST_EXCURSION = 6
"""Results in a level that ends where it began. Fewer are taken for outliers."""
_CHANCE = 1e-4
"""Of a change's size by Student's t. It is small, since the change's place is chosen to make it large."""
_CHANCE_OF_ORDER = 1e-3
"""Of how well it sorts the results into low and high. This test assumes no shape of the noise."""


@dataclass(frozen=True)
class Level:
    """A stretch between shifts."""

    first: int
    last: int
    size: int
    value: float
    scatter: float
    """The mean distance of its results from that."""


@dataclass(frozen=True)
class Shift:
    start: int
    """The last result at the old value."""
    end: int
    """The first at the new one."""
    before: float
    after: float
    gradual: bool
    """If not, it is a step, or the noise hides what it is."""
    results: int = 1
    """How many come after `start`, up to `end`."""
    holds: bool = True
    """Whether nothing later has undone it."""

    @property
    def rises(self) -> bool:
        return self.after > self.before

    @property
    def ratio(self) -> float | None:
        return self.after / self.before if min(self.before, self.after) > 0 else None


def find(values: Values, positions: NDArray[np.intp]) -> tuple[list[Level], list[Shift]]:
    """Among the values at `positions`, which are finite."""
    own = values[positions]
    found = _Search(own).shifts() if len(own) >= 2 * LEAST_RESULTS and own.min() < own.max() else []
    while True:
        levels = _levels(own, found)
        brief = {at for at in range(1, len(found)) if _is_excursion(own, found[at - 1], found[at])}
        lasting = [
            x
            for at, x in enumerate(found)
            if _separates(x, levels[at], levels[at + 1]) and not {at, at + 1} & brief
        ]
        if len(lasting) == len(found):
            break
        found = lasting
    found = [replace(x, results=x.end - x.start, holds=_holds(x, found[at:])) for at, x in enumerate(found)]
    places = positions.tolist()
    return (
        [replace(x, first=places[x.first], last=places[x.last]) for x in levels],
        [replace(x, start=places[x.start], end=places[x.end]) for x in found],
    )


def _levels(values: Values, found: Sequence[Shift]) -> list[Level]:
    """One more than there are shifts. The end of a gradual shift may be all that there is of one."""
    levels = []
    for earlier, later in itertools.pairwise([None, *found, None]):
        first, last = earlier.end if earlier else 0, later.start if later else len(values) - 1
        own = values[first : last + 1]
        middle = float(np.median(own))
        if len(own) < LEAST_RESULTS:
            middle = earlier.after if earlier else later.before if later else middle
        levels.append(Level(first, last, len(own), middle, float(np.abs(own - middle).mean())))
    return levels


def _is_excursion(values: Values, away: Shift, back: Shift) -> bool:
    """Whether the series comes back at once, or never quite left, as when a pool has a few faster hosts."""
    depth = away.after - away.before
    if abs(back.after - away.before) > abs(depth) / 3:
        return False
    if not (away.gradual or back.gradual) and back.start - away.end + 1 < _LEAST_EXCURSION:
        return True
    own = values[(away.start + away.end + 1) // 2 : (back.start + back.end) // 2 + 1]
    return bool(((own - away.before) / depth < 0.25).mean() > 0.2)


def _separates(shift: Shift, old: Level, new: Level) -> bool:
    """False for the way back from a dip or a bump that was itself not confirmed."""
    return (new.value - old.value) / (shift.after - shift.before) > 0.5


def _holds(shift: Shift, since: Sequence[Shift]) -> bool:
    sign = 1 if shift.rises else -1
    return all(sign * (x.after - shift.before) > LEAST_CHANGE / 2 * abs(shift.before) for x in since)


def stands_out(value: float, level: Level) -> bool:
    """Whether a result that is too recent to be a level lies far outside the last one."""
    reach = max(2 * LEAST_CHANGE * abs(level.value), 8 * level.scatter)
    return level.size >= 5 and level.value > 0 and abs(value - level.value) > reach


class _Search:
    """Reads the shifts off a fitted curve, and keeps those that the results confirm."""

    def __init__(self, values: Values) -> None:
        self._values = values
        # In logarithms, large values' scatter does not drown the changes among small ones.
        self._unit = None if values.min() > 0 else float(np.median(np.abs(values[values != 0])))
        self._scaled = np.log(values) if self._unit is None else np.clip(values / self._unit, -1e6, 1e6)
        self._curve = curve.fit(self._scaled)
        pieces = self._curve.pieces
        self._fitted = np.concatenate([x.fitted for x in pieces])
        self._piece_at = np.repeat(np.arange(len(pieces)), [x.size for x in pieces])

    def shifts(self) -> list[Shift]:
        steps = dict(self._steps())
        found = []
        for first, stop in itertools.pairwise([0, *steps, len(self._values)]):
            swings = sorted(_swings(self._fitted[first:stop]))
            found += [steps.get(first), *(self._confirmed(first + a, first + b) for a, b in swings)]
        return _joined(filter(None, found))

    def _steps(self) -> Iterator[tuple[int, Shift]]:
        """The abrupt jumps, by where their new piece starts. The others become ramps in the curve."""
        for left, right in itertools.pairwise(self._curve.pieces):
            jump = right.fitted[0] - left.fitted[-1]
            slope = max(0, *(x.slope * np.sign(jump) for x in (left, right)))
            if abs(jump) < max(_LEAST_GAP / 2, 3 * slope):
                continue
            start, end, spread_out = curve.extent(self._curve, left, right)
            if spread_out:
                share = np.linspace(0, 1, end - start + 1) - (np.arange(start, end + 1) >= right.start)
                self._fitted[start : end + 1] += jump * share
            elif shift := self._confirmed(right.start - 1, right.start):
                # An outlier beside a step can move it, so each end has to lie on its own side.
                beyond = (self._scaled - left.fitted[-1]) / jump > 0.5
                while beyond[start] and start > left.start:
                    start -= 1
                while not beyond[end] and end < right.stop - 1:
                    end += 1
                yield right.start, replace(shift, start=start, end=end)

    def _confirmed(self, start: int, end: int) -> Shift | None:
        pieces = self._curve.pieces[self._piece_at[start] : self._piece_at[end] + 1]
        window = slice(pieces[0].start, pieces[-1].stop)
        values, fitted = self._scaled[window], self._fitted[window]
        rise = self._fitted[end] - self._fitted[start]
        before, after = self._value_at(start), self._value_at(end)
        if (after - before) * np.sign(rise) <= LEAST_CHANGE * (1 - 1e-9) * min(abs(before), abs(after)):
            return None
        if abs(rise) <= np.median(np.abs(values - fitted)) * 1.5:
            return None
        # The variance of the rise: of a line's whole length, or of the facing ends of two pieces.
        weights = [(4 if x.slope else 1) / x.size for x in (pieces[0], pieces[-1])]
        weight = 12 / len(values) if len(pieces) == 1 else sum(weights)
        # Some dozens of results cannot show a mild autocorrelation, so it is assumed.
        inflation = max(self._curve.inflation, min(len(values) / 6, 3))
        error = math.sqrt(curve.variance(pieces) * inflation * weight)
        freedom = len(values) - sum(x.parameters for x in pieces)
        if special.stdtr(freedom, -abs(rise) / error) > _CHANCE:
            return None
        middle = self._fitted[start] + rise / 2
        expected, high = self._fitted > middle, self._scaled > middle
        # The order is that of these pieces, or of all the results until the curve crosses the middle again.
        crossings = np.concatenate([[0], np.flatnonzero(np.diff(expected)) + 1, [len(expected)]])
        wide = slice(crossings[crossings <= start].max(), crossings[crossings > end].min())
        if not any(_sorted_by(expected[own], high[own]) for own in (window, wide)):
            return None
        return Shift(start, end, before, after, gradual=end - start > 2)

    def _value_at(self, position: int) -> float:
        piece = self._curve.pieces[self._piece_at[position]]
        own = slice(piece.start, piece.stop)
        if piece.slope and self._unit is None:
            # The piece grows by a fixed share a result. If a fixed amount fits better, its ends are truer.
            cleaned, places = np.exp(self._curve.cleaned[own] - piece.fitted[0]), np.arange(piece.size)
            line = np.polyval(np.polyfit(places, cleaned, 1, w=1 / cleaned), places)
            if line.min() > 0 and (np.log(line / cleaned) ** 2).sum() < piece.squares:
                return float(line[position - piece.start] * np.exp(piece.fitted[0]))
        elif not piece.slope:
            level = self._values[own][self._fitted[own] == self._fitted[position]]
            if len(level) >= LEAST_RESULTS:
                return float(np.median(level))
        fitted = self._fitted[position]
        return float(np.exp(fitted) if self._unit is None else fitted * self._unit)


def _joined(found: Iterable[Shift]) -> list[Shift]:
    """Neighbours of one direction are one gradual shift, unless one is a sharp step. No two overlap."""
    joined: list[Shift] = []
    for shift in found:
        if not joined or shift.start >= joined[-1].end + LEAST_RESULTS:
            joined.append(shift)
            continue
        last = joined[-1]
        if last.rises == shift.rises and min(x.end - x.start for x in (last, shift)) > 2:
            joined[-1] = Shift(last.start, max(last.end, shift.end), last.before, shift.after, gradual=True)
        else:
            border = min(last.end, max(shift.start, last.start + 1))
            joined[-1] = replace(last, end=border)
            joined.append(replace(shift, start=max(shift.start, border), end=max(shift.end, border + 1)))
    return joined


def _swings(fitted: Values) -> Iterator[tuple[int, int]]:
    """Each trough and the next peak, or peak and trough. A turn of under 5% does not end a swing."""
    values = fitted.tolist()
    for sign in (1, -1):
        start = end = 0
        for at, value in enumerate(values):
            if sign * (values[end] - values[start]) >= _LEAST_GAP:
                if sign * (values[end] - value) >= _LEAST_GAP:
                    yield _trimmed(sign * fitted, start, end)
                    start = end = at
            elif sign * value <= sign * values[start]:
                start = end = at
            if sign * value > sign * values[end]:
                end = at
        if sign * (values[end] - values[start]) >= _LEAST_GAP:
            yield _trimmed(sign * fitted, start, end)


def _trimmed(rising: Values, start: int, end: int) -> tuple[int, int]:
    """Without the long stretches at its ends that add next to nothing to it."""
    own = rising[start : end + 1]
    # How far it is ahead of a quarter of its mean pace is least where it sets off, and most where it arrives.
    lead = own - np.linspace(0, (own[-1] - own[0]) / 4, len(own))
    first, last = int(lead.argmin()), int(lead.argmax())
    return (start + first, start + last) if first < last else (start, end)


def _sorted_by(expected: NDArray[np.bool_], high: NDArray[np.bool_]) -> bool:
    """Whether results are high just where expected, or nearly enough for Fisher's exact test."""
    size, places, highs = len(high), int(expected.sum()), int(high.sum())
    hits = range(int((expected & high).sum()), min(places, highs) + 1)
    ways = sum(math.comb(places, x) * math.comb(size - places, highs - x) for x in hits)
    return bool((expected == high).all()) or ways / math.comb(size, highs) < _CHANCE_OF_ORDER
