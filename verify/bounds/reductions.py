"""Bounds for sums over a tensor, and for the numbers that are worked out from them."""

from __future__ import annotations

import math

import numpy as np

from truestep.verify.bounds.bounded import Bounded, Operand, _lift, _model, _or_infinite, _sent, _times
from truestep.verify.bounds.formulas import either, summed
from truestep.verify.bounds.precision import _OWN_UNIT, Precision, _nearest

_SINGLE, _BFLOAT16 = Precision("float32"), Precision("bfloat16")


def exact_where(x: Bounded, where: np.typing.NDArray[np.bool_]) -> Bounded:
    """`x`, with no error in the elements that no rounding can touch, such as products of zero."""
    where = where & np.isfinite(x.error)
    error, unrounded = (np.where(where, 0.0, each) for each in (x.error, x._unrounded))
    return Bounded(x.value, error, x.precision, floor=x._floor, unrounded=unrounded)


def is_zero(x: Bounded) -> np.typing.NDArray[np.bool_]:
    """The elements that every implementation computes as zero."""
    return np.asarray((x.value == 0) & (x.error == 0))


def squares(x: Bounded) -> Bounded:
    return exact_where(abs(x) * abs(x), is_zero(x))


def total(terms: Bounded) -> Bounded:
    """The sum of all elements, accumulated in float64 in any order. It is a host scalar."""
    error = np.broadcast_to(terms.error, terms.value.shape)
    return summed(Bounded(terms.value.ravel(), error.ravel(), floor=terms._floor))


def mean(terms: Bounded) -> Bounded:
    """The `total` over the number of elements, which is a scalar like any other."""
    return total(terms) / maybe_rounded(terms.value.size, _model(terms))


def maybe_rounded(number: Operand, precision: Precision) -> Bounded:
    """A host scalar that may have passed through the compute type before float64 arithmetic takes it."""
    sent = _sent(_lift(number), precision)
    return Bounded(sent.value, sent.error, floor=sent._floor)


def mean_square(x: Bounded, axis: int | None = None) -> Bounded:
    """Summed in the hardware's type in any order, or else taken as a norm and squared. An axis is kept."""
    terms, model = squares(x), _model(x)
    value, error = (
        each.ravel() if axis is None else np.moveaxis(each, axis, -1) for each in (terms.value, terms.error)
    )
    sums = summed(Bounded(value, error, model if model.dtype == "float64" else _SINGLE, floor=0.0))
    value, error = (each if axis is None else np.expand_dims(each, axis) for each in (sums.value, sums.error))
    sums, count = (
        Bounded(value, error, model, floor=0.0),
        x.value.size if axis is None else x.value.shape[axis],
    )
    # Multiplying by 1 charges the rounding of the sum to a half type.
    return either(sums * 1.0 / count, squares(sums.sqrt()) / count, squares(sums.sqrt() / math.sqrt(count)))


@np.errstate(all="ignore")
def in_bfloat16(x: Bounded) -> Bounded:
    """The bfloat16 number nearest to `x`, as an operand of float32 arithmetic.

    Rounding is monotonic, so the result lies between the roundings of the bound's two ends. Mostly those are
    one number, and then no error is left at all.
    """
    reach = x.error + _OWN_UNIT * np.abs(x.value)
    low, value, high = (
        _nearest(_nearest(x.value + shift, _SINGLE._storage), _BFLOAT16._storage)
        for shift in (-reach, 0.0, reach)
    )
    error = _or_infinite(np.maximum(high - value, value - low))
    return Bounded(
        value, np.where(np.abs(value) + error <= _BFLOAT16._storage.largest, error, math.inf), _SINGLE
    )


@np.errstate(all="ignore")
def matrix_product(a: Bounded, b: Bounded) -> Bounded:
    """`a @ b` of bfloat16 matrices, accumulated in float32 in any order, and not yet rounded.

    Products of such numbers are exact. The instructions for them flush subnormal operands and results.
    """
    left, right = a[:, None, :], transposed(b)[None, :, :]
    value, error = _times(left.value, left.error, right)
    size = np.abs(left.value) + left.error + np.abs(right.value) + right.error
    return summed(Bounded(value, error + _SINGLE._storage.normal * (2 + size), _SINGLE))


def transposed(x: Bounded) -> Bounded:
    return Bounded(x.value.T, np.broadcast_to(x.error, x.value.shape).T, x.precision)
