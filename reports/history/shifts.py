"""Finds where a series changes its level and stays changed."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from asv.step_detect import detect_steps
from numpy.typing import NDArray

LEAST_CHANGE = 0.05
LEAST_RESULTS = 3
"""On either side of a shift."""
_CLEAR = 5
"""Standard errors between two levels. It is high, since a shift's place is chosen to make it large."""
_WINDOW = 1000
"""Results given to asv at once. Its time grows faster than their number."""


@dataclass(frozen=True)
class Level:
    positions: NDArray[np.intp]
    value: float
    scatter: float
    """The mean distance of its results from that."""

    @property
    def first(self) -> int:
        return int(self.positions[0])

    @property
    def last(self) -> int:
        return int(self.positions[-1])


def levels(values: NDArray[np.float64], positions: NDArray[np.intp]) -> list[Level]:
    """asv proposes the steps. Those that are brief, small or lost in the scatter are dropped."""

    def level(own: NDArray[np.intp]) -> Level:
        middle = float(np.median(values[own]))
        return Level(own, middle, float(np.abs(values[own] - middle).mean()))

    if len(positions) < 2 * LEAST_RESULTS:
        return [level(positions)]
    proposed = []
    for window in np.array_split(positions, -(-len(positions) // _WINDOW)):
        own = values[window]
        # In logarithms, large values' scatter does not drown the steps among small ones.
        scaled = np.log(own) - np.log(own.min()) + 1 if own.min() > 0 else own / (np.abs(own).max() or 1)
        proposed += [level(window[left:right]) for left, right, *_ in detect_steps(scaled.tolist())]
    found = [x for x in proposed if len(x.positions) >= LEAST_RESULTS] or [level(positions)]
    strengths = list(itertools.starmap(_strength, itertools.pairwise(found)))
    while strengths and min(strengths) < 1:
        at = strengths.index(min(strengths))
        found[at : at + 2] = [level(np.concatenate([found[at].positions, found[at + 1].positions]))]
        del strengths[at]
        for i in {at - 1, at} & {*range(len(strengths))}:
            strengths[i] = _strength(found[i], found[i + 1])
    return found


def _strength(one: Level, other: Level) -> float:
    """1 or more if the two differ enough."""
    counts = len(one.positions), len(other.positions)
    smaller, gap = min(abs(one.value), abs(other.value)), abs(other.value - one.value)
    scatter = (one.scatter * counts[0] + other.scatter * counts[1]) / (sum(counts) - 2)
    error = 1.57 * scatter * (1 / counts[0] + 1 / counts[1]) ** 0.5  # Of a median, from a mean distance.
    needed = max(LEAST_CHANGE * smaller * (1 - 1e-9), scatter, _CLEAR * error)
    return gap / needed if needed else float(gap > 0)


def still_holds(found: Sequence[Level], at: int) -> bool:
    """Whether every level from `at` on lies on the same side of the one before it."""
    before = found[at - 1].value
    sign = np.sign(found[at].value - before)
    return all(sign * (x.value - before) > LEAST_CHANGE / 2 * abs(before) for x in found[at:])


def stands_out(value: float, level: Level) -> bool:
    """Whether a result that is too recent to be a level lies far outside the last one."""
    reach = max(2 * LEAST_CHANGE * abs(level.value), 8 * level.scatter)
    return len(level.positions) >= 5 and level.value > 0 and abs(value - level.value) > reach
