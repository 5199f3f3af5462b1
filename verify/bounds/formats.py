"""What the storage formats of docs/storage-formats.md can lose. `stored_as` has stochastic rounding."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from truestep.verify.bounds.bounded import Bounded, _model
from truestep.verify.bounds.precision import Array, Precision, spacing

BLOCK = 64
LEAST_COMPENSATED = {"float16": 2.0**-14, "bfloat16": 2.0**-100}
"""Below this magnitude, the unit of a compensation shrinks no further."""

_SINGLE = Precision("float32")._storage
_CODINGS = (
    # Whether a value is negative, the least and the greatest spread, the reach and the shift.
    (False, 0, 0, 0, 16),
    (False, 1, 2, 2, 17),
    (False, 3, 6, 6, 18),
    (False, 7, 14, 14, 19),
    (False, 15, math.inf, 30, 20),
    (True, 0, 6, 0, 17),
    (True, 7, 7, 2, 18),
    (True, 8, 10, 6, 19),
    (True, 11, math.inf, 14, 20),
)


def compensation_unit(param: Array, dtype: str) -> Array:
    return spacing(np.maximum(np.abs(param), LEAST_COMPENSATED[dtype]), dtype) * 2.0**-16


@np.errstate(all="ignore")
def compensated(x: Bounded, dtype: str) -> Bounded:
    """A parameter plus its compensation. Truncation, or saturation at a tie, loses one unit at most."""
    high = np.abs(x.value) + x.error
    rounded_up = high + spacing(high, dtype) / 2  # The unit is that of the rounded parameter.
    error = x.error + compensation_unit(rounded_up, dtype)
    return Bounded(x.value, np.where(high <= Precision(dtype)._storage.largest, error, math.inf), x.precision)


@np.errstate(all="ignore")
def in_blocks(x: Bounded) -> Bounded:
    """A whole tensor in 8 bits: each element goes to one of the two codes around it.

    The codes follow from the block's exact values, and never from the scale that the subject stored. Where
    their errors leave the block's coding open, the coarsest one counts.
    """
    value, error = _as_float32(x)
    high, worst = np.abs(value) + error, np.zeros_like(value)
    for possible, offset, shift in _codings(value, error, x._floor >= 0):
        gap = _gap(high + offset, shift)
        # Adding the offset and taking it off again are each rounded in float32.
        worst = np.maximum(worst, np.where(possible, gap + 2 * _SINGLE.unit * (high + offset + gap), 0.0))
    judged = np.all(high + worst < 2.0**126, axis=1, keepdims=True)
    return Bounded(x.value, _unblocked(np.where(judged, error + worst, math.inf), x), x.precision)


@np.errstate(all="ignore")
def codes_around(x: Bounded) -> tuple[Array, Array, Array]:
    """The code below each magnitude, the gap to the next one, and the error before one of them is chosen.

    The error is infinite where a block's coding is open, and for the positive values that are rounded up so
    that they do not vanish.
    """
    value, error = _as_float32(x)
    below, gaps, doubt = np.zeros((3, *value.shape))
    choices = np.zeros((len(value), 1))
    for possible, offset, shift in _codings(value, error, x._floor >= 0):
        lifted = np.abs(value) + offset
        gap = _gap(lifted, shift)
        below = np.where(possible, np.floor(lifted / gap) * gap - offset, below)
        gaps = np.where(possible, gap, gaps)
        doubt = np.where(possible, error + 2 * _SINGLE.unit * (lifted + gap), doubt)
        choices += possible
    low, high = (_exponent((np.abs(value) + shift).max(axis=1, keepdims=True)) for shift in (-error, error))
    known = (choices == 1) & (low == high) & ((below > 0) | np.any(value < 0, axis=1, keepdims=True))
    return _unblocked(below, x), _unblocked(gaps, x), _unblocked(np.where(known, doubt, math.inf), x)


@np.errstate(all="ignore")
def kept_positive(x: Bounded) -> NDArray[np.bool_]:
    """The elements that 8 bits must not store as zero: the positive ones of a block with no negative one."""
    value, error = _as_float32(x)
    unsigned = np.all(value >= error, axis=1, keepdims=True) | (x._floor >= 0)
    return _unblocked(np.where(unsigned & (value > error), 1.0, 0.0), x) > 0


def _as_float32(x: Bounded) -> tuple[Array, Array]:
    """The values and errors that the encoder is given, with a row for each block. Zeros fill the last."""
    error = np.broadcast_to(x.error, x.value.shape)
    if _model(x).dtype == "float64":
        error = error + _SINGLE.unit * (np.abs(x.value) + error + _SINGLE.normal)
    value, error = (
        np.pad(each.ravel(), (0, -each.size % BLOCK)).reshape(-1, BLOCK) for each in (x.value, error)
    )
    return value, error


def _unblocked(blocks: Array, like: Bounded) -> Array:
    return blocks.ravel()[: like.value.size].reshape(like.value.shape)


def _codings(
    value: Array, error: Array, never_negative: bool
) -> Iterator[tuple[NDArray[np.bool_], Array, int]]:
    """Each row of the format's table: which blocks can take it, their largest offset `c`, and its shift."""
    low, high = np.maximum(np.abs(value) - error, 0.0), np.abs(value) + error
    top = _exponent(high.max(axis=1, keepdims=True))
    # An element that may be zero may also be the smallest that is not, or else not count.
    least = np.where(high > 0, low, math.inf).min(axis=1, keepdims=True)
    surely = np.where(low > 0, high, math.inf).min(axis=1, keepdims=True)
    widest = np.maximum(top - np.where(least < _SINGLE.normal, -149, _exponent(least)), 0)
    narrowest = np.maximum(_exponent(low.max(axis=1, keepdims=True)) - _exponent(surely), 0)
    can_be = {
        True: np.any(value < error, axis=1, keepdims=True) & (not never_negative),
        False: np.all(value >= -error, axis=1, keepdims=True),
    }
    for signed, first, last, reach, shift in _CODINGS:
        possible = can_be[signed] & (widest >= first) & (narrowest <= last)
        yield possible, 2.0 ** np.maximum(top - reach, -126), shift


def _exponent(size: Array) -> Array:
    """float32's exponent of each magnitude. Subnormal numbers have that of the smallest normal one."""
    return np.where(np.isfinite(size), np.frexp(np.maximum(size, _SINGLE.normal))[1] - 1.0, 1024.0)


def _gap(lifted: Array, shift: int) -> Array:
    gap: Array = spacing(lifted, "float32") * 2.0**shift
    return gap
