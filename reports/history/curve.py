"""Fits flat and sloped pieces to a series. It only proposes: `shifts` decides what is a change.

Values are scaled so that 0.01 is about 1%.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Values: TypeAlias = NDArray[np.float64]

LEAST_RESULTS = 3
"""In a flat piece, and so on either side of a step."""
LEAST_NOISE = 0.002
"""Assumed even of exact values, so that a fit does not follow every byte."""
_LEAST_SLOPED = 5
_WINDOW = 1000
"""Results that are partitioned at once. The time grows with the square of their number."""


@dataclass(frozen=True)
class Piece:
    start: int
    stop: int
    fitted: Values
    slope: float
    squares: float
    """The sum of its squared residuals."""

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def parameters(self) -> int:
        return 2 if self.slope else 1


@dataclass(frozen=True)
class Curve:
    pieces: Sequence[Piece]
    cleaned: Values
    """The values, with outliers pulled in."""
    inflation: float
    """The factor by which autocorrelation raises the variance of a mean."""


def fit(values: Values) -> Curve:
    differences = np.diff(values)
    # The upper quartile ignores steps and rare spikes, but not a second mode. Normal noise gives 1.63.
    spread = np.quantile(np.abs(differences - np.median(differences)), 0.75)
    noise = max(float(spread) / 1.63, LEAST_NOISE)
    cleaned = _without_outliers(values, 2.5 * noise)
    price = 4 + 2 * math.log(len(values))  # Of one more piece, in variances. A slope costs half as much.
    starts = [
        int(window[start])
        for window in np.array_split(np.arange(len(values)), -(-len(values) // _WINDOW))
        for start in _partition(cleaned[window], price * noise**2)
    ]
    pieces = [_piece(cleaned, *ends, price) for ends in itertools.pairwise([*starts, len(values)])]
    while True:  # Too many pieces hide the autocorrelation, so it is measured again after each merging.
        inflation = _inflation(cleaned, pieces)
        merged = _merged(cleaned, pieces, price * inflation)
        if len(merged) == len(pieces):
            return Curve(merged, cleaned, inflation)
        pieces = merged


def _without_outliers(values: Values, reach: float) -> Values:
    """A running median of five keeps steps, slopes and levels of three results. Its ends follow the trend."""
    middle = np.median(sliding_window_view(values, 5), axis=1)
    first, last = np.median(np.diff(values[:6])), np.median(np.diff(values[-6:]))
    ends = [middle[0] - 2 * first, middle[0] - first], [middle[-1] + last, middle[-1] + 2 * last]
    middle = np.concatenate([ends[0], middle, ends[1]])
    return np.clip(values, middle - reach, middle + reach)


def _partition(values: Values, price: float) -> list[int]:
    """Where pieces start, for the least sum of squared residuals and prices. By dynamic programming."""
    values, places = values - values.mean(), np.arange(len(values) + 1)
    sums, moments = (np.concatenate([[0], np.cumsum(x)]) for x in (values, values * places[:-1]))
    sizes = places[:0:-1].astype(float)
    per_mean, halves = 1 / sizes, (sizes - 1) / 2
    per_slope = np.where(sizes >= _LEAST_SLOPED, 12 / np.maximum(sizes**3 - sizes, 1), 0)
    gains, previous = np.full(len(places), -np.inf), np.zeros(len(places), dtype=int)
    gains[0] = 0
    for stop in range(LEAST_RESULTS, len(places)):
        starts, own = slice(stop - LEAST_RESULTS + 1), slice(-stop, 1 - LEAST_RESULTS)
        total = sums[stop] - sums[starts]
        tilt = moments[stop] - moments[starts] - total * (places[starts] + halves[own])
        gain = gains[starts] + total**2 * per_mean[own] + np.maximum(tilt**2 * per_slope[own] - price / 2, 0)
        previous[stop] = gain.argmax()
        gains[stop] = gain[previous[stop]] - price
    found = [int(previous[-1])]
    while found[-1]:
        found.append(int(previous[found[-1]]))
    return found[::-1]


def _piece(values: Values, start: int, stop: int, price: float) -> Piece:
    """Sloped only if that pays its price."""
    own, places = values[start:stop], np.arange(stop - start) - (stop - start - 1) / 2
    mean = own.mean()
    centred, width = own - mean, float(places @ places)
    squares, slope = float(centred @ centred), float(centred @ places) / width
    gain = slope**2 * width
    if len(own) < _LEAST_SLOPED or gain < price / 2 * max((squares - gain) / (len(own) - 2), LEAST_NOISE**2):
        slope = gain = 0
    return Piece(start, stop, mean + slope * places, slope, max(squares - gain, 0))


def variance(pieces: Sequence[Piece]) -> float:
    return max(sum(x.squares for x in pieces) / sum(x.size - x.parameters for x in pieces), LEAST_NOISE**2)


def _merged(values: Values, pieces: Sequence[Piece], price: float) -> list[Piece]:
    """Joins neighbours that do not pay their price in their own noise, which may exceed the series'."""

    def join(left: Piece, right: Piece) -> tuple[float, Piece]:
        both = _piece(values, left.start, right.stop, price)
        gain = (both.squares - left.squares - right.squares) / variance([left, right])
        return gain - price * (1 + left.parameters + right.parameters - both.parameters) / 2, both

    found = [_piece(values, x.start, x.stop, price) for x in pieces]
    joins = list(itertools.starmap(join, itertools.pairwise(found)))
    while joins and joins[at := min(range(len(joins)), key=lambda i: joins[i][0])][0] < 0:
        found[at : at + 2] = [joins.pop(at)[1]]
        for i in {at - 1, at} & {*range(len(joins))}:
            joins[i] = join(found[i], found[i + 1])
    return found


def _inflation(values: Values, pieces: Sequence[Piece]) -> float:
    residuals = values - np.concatenate([x.fitted for x in pieces])
    correlation = residuals[1:] @ residuals[:-1] / (residuals @ residuals + len(values) * LEAST_NOISE**2)
    correlation += min(sum(x.parameters + 1 for x in pieces) / len(values), 0.2)  # What fitting has taken.
    correlation = min(max(correlation, 0), 0.7)
    return float((1 + correlation) / (1 - correlation))


def extent(curve: Curve, left: Piece, right: Piece) -> tuple[int, int, bool]:
    """The last result before a jump, the first after it, and whether a ramp fits clearly better than a step.

    For a step, the two are as far apart as the ends of any ramp that fits about as well.
    """
    places = np.arange(left.start, right.stop)
    rise = right.fitted[0] - left.fitted[-1]
    values = curve.cleaned[places] - np.concatenate([left.fitted, right.fitted - rise])
    offsets = np.unique(np.geomspace(1, max(left.size, right.size), 14).round().astype(int))
    starts, ends = right.start - offsets[offsets <= left.size], left.stop - 1 + offsets[offsets <= right.size]
    starts, ends = (x.ravel() for x in np.meshgrid(starts, ends))
    shapes = np.clip((places - starts[:, None]) / (ends - starts)[:, None], 0, 1)
    shapes -= shapes.mean(axis=1, keepdims=True)
    gains = (shapes @ values) ** 2 / (shapes**2).sum(axis=1)
    advantages = (gains - gains[0]) / variance([left, right])  # Over the step, which comes first.
    if advantages[best := advantages.argmax()] > 6:
        return int(starts[best]), int(ends[best]), True
    return int(starts[advantages > -1].min()), int(ends[advantages > -1].max()), False
