"""Bounds for whole expressions, which hold in whatever order or form an implementation evaluates them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from truestep.verify.bounds.bounded import (
    Bounded,
    Operand,
    _least,
    _lift,
    _model,
    _or_infinite,
    _over,
    _rounded,
    _sent,
    _sign_floor,
    _times,
    _together,
)
from truestep.verify.bounds.precision import (
    _OWN_UNDERFLOW,
    _OWN_UNIT,
    Precision,
    _nearest,
    spacing,
)


@np.errstate(all="ignore")
def filled(shape: tuple[int, ...], value: float, precision: Precision) -> Bounded:
    """A tensor filled with `value`. It may reach a half type directly or through float32."""
    number = np.asarray(value, dtype=np.float64)
    direct = _nearest(number, precision._storage)
    staged = _nearest(_nearest(number, precision._register), precision._storage)
    error = abs(direct - staged) if abs(staged) <= precision._storage.largest else math.inf
    return Bounded(np.full(shape, staged), np.full(shape, error), precision)


def spread(number: Bounded, shape: tuple[int, ...], precision: Precision) -> Bounded:
    """One number in every element, in the compute type. Unlike `filled`, it is not yet rounded to storage."""
    sent = number if number.precision == precision else _sent(number, precision)
    return Bounded(
        np.full(shape, sent.value),
        np.full(shape, sent.error),
        precision,
        unrounded=np.full(shape, number._unrounded if number.precision else number.error),
    )


@np.errstate(all="ignore")
def power(base: Operand, exponent: Operand) -> Bounded:
    """`base ** exponent` on the host. The subject's `pow` and this one are each good to one ulp."""
    base, exponent = _lift(base), _lift(exponent)
    value = base.value**exponent.value
    error = 4 * _OWN_UNIT * np.abs(value) + _OWN_UNDERFLOW
    if base.error or exponent.error:
        # The operands' errors move the result's logarithm, exponent * log(base), by `drift` at most.
        log = Bounded(np.log(base.value), -np.log1p(-base.error / base.value))
        _, drift = _times(exponent.value, exponent.error, log)
        error = error + np.expm1(drift) * (np.abs(value) + error)
    return Bounded(value, _or_infinite(error))


@np.errstate(all="ignore")
def product(*factors: Operand, over: Sequence[Operand] = ()) -> Bounded:
    """The product of `factors` divided by each of `over`, taken in any order.

    Scalars may be folded together on the host, and a division may be a multiplication by the reciprocal.
    """
    terms = _together(*factors, *over)
    model = _model(terms[0])
    # A tensor's reciprocal is one more operation. A scalar's is rounded in place of the scalar.
    operations = len(terms) - 1 + sum(_lift(each).precision is not None for each in over)

    # `gain`, the product of the terms that exceed 1, bounds every partial product. So it bounds both what can
    # overflow and how much the remaining terms can magnify an underflow.
    value, error = terms[0].value, terms[0].error
    gain = np.maximum(np.abs(value) + error, 1.0)
    for factor in terms[1 : len(factors)]:
        value, error = _times(value, error, factor)
        gain = gain * np.maximum(np.abs(factor.value) + factor.error, 1.0)
    for divisor in terms[len(factors) :]:
        least = _least(divisor)
        value, error = _over(value, error, divisor, least)
        gain = gain / np.minimum(least, 1.0)

    growth = _compound(model._unit, operations)
    size = np.abs(value)
    gain = gain * (1 + growth)
    error = error + _compound(_OWN_UNIT, len(terms) - 1) * size
    error = error + growth * (size + error) + operations * model._underflow * gain
    error = np.where(gain <= model._largest, _or_infinite(error), math.inf)
    return Bounded(value, error, terms[0].precision, floor=_sign_floor(*terms))


@np.errstate(all="ignore")
def average(old: Bounded, new: Bounded, decay: Operand, *, square: bool = False) -> Bounded:
    """`decay * old + (1 - decay) * x` for a decay in [0, 1], where x is `new` or its square.

    With w = 1 - decay, this covers the weighted sum, `old + w * (x - old)`, and, from w = 1/2 up as in
    torch's lerp, `x - (1 - w) * (x - old)`. The forms are bounded together because each uses an operand
    twice, and operator by operator its error would be counted twice.
    """
    model = _model(old)
    x = new * new if square else new
    _, keep, weight = _together(old, decay, 1 - _lift(decay))
    kept, added = keep.value * old.value, weight.value * x.value
    most_keep, most_weight = np.abs(keep.value) + keep.error, np.abs(weight.value) + weight.error

    # The weighted sum rounds each scalar and each product.
    summed = (keep.error + model._unit * most_keep) * (np.abs(old.value) + old.error)
    summed = summed + (weight.error + model._unit * most_weight) * (np.abs(x.value) + x.error)
    # A lerp rounds the weight, the difference and their product. In the second branch 1 - w is exact
    # (Sterbenz) and no larger than the rounded w, so the same terms bound it.
    span = np.abs(x.value - old.value) + x.error + old.error
    lerped = (weight.error + _compound(model._unit, 2) * most_weight) * span

    error = np.maximum(summed, lerped) + np.abs(keep.value) * old.error + np.abs(weight.value) * x.error
    error = error + _OWN_UNIT * (np.abs(kept) + np.abs(added)) + 2 * model._underflow
    judged = span <= model._largest
    if square:
        # (w * new) * new rounds as often as w * (new * new), but `new` magnifies an underflow of w * new.
        error = error + model._underflow * (1 + model._unit) * (np.abs(new.value) + new.error)
        judged = judged & (old.value >= 0)
    error = np.where(judged, error, math.inf)
    return _rounded(kept + added, error, old.precision, floor=0.0 if square else -math.inf)


@np.errstate(all="ignore")
def summed(terms: Bounded, lengths: NDArray[np.int64] | None = None) -> Bounded:
    """Sums in any order: of consecutive runs of `lengths` along the first axis, or else of the last axis.

    If each term was divided by the number of terms, the bound also covers dividing the sum instead.
    """
    model = _model(terms)
    parts = (terms.value, np.abs(terms.value), np.broadcast_to(terms.error, terms.value.shape))
    if lengths is None:
        count = np.asarray(terms.value.shape[-1])
        value, mass, error = (part.sum(axis=-1) for part in parts)
    else:
        count = lengths.reshape(-1, *[1] * (terms.value.ndim - 1))
        value, mass, error = totals = np.zeros((3, len(lengths), *terms.value.shape[1:]))
        occupied = np.flatnonzero(lengths)
        for total, part in zip(totals, parts, strict=True):
            total[occupied] = np.add.reduceat(part, (np.cumsum(lengths) - lengths)[occupied])

    # Whatever the order, a partial sum lies between the sum of the negative terms and that of the positive
    # ones, so each addition rounds at most `reach` plus the roundings before it. None underflows.
    reach = (mass + np.abs(value)) / 2 + error
    additions = np.maximum(count - 1, 0)
    error = error + np.expm1(additions * (math.log1p(model._unit) + _OWN_UNIT)) * reach
    judged = (reach + error) * count <= model._largest
    return Bounded(value, np.where(judged, error, math.inf), terms.precision, floor=_sign_floor(terms))


@np.errstate(all="ignore")
def stored_as(x: Bounded, dtype: str, *, stochastic: bool = False) -> Bounded:
    """`x` once it is stored in `dtype`, whatever type computed it.

    It is rounded to nearest or, with `stochastic`, to the representable number on either side.
    """
    target = Precision(dtype)
    if not stochastic:
        unrounded = x._unrounded if target._register == _model(x)._register else x.error
        return Bounded(x.value, x.error, target, unrounded=unrounded).stored()
    size = np.abs(x.value)
    low, high = size - x.error, size + x.error
    below, above = spacing(low, dtype), spacing(high, dtype)
    error = np.maximum(size - np.floor(low / below) * below, np.ceil(high / above) * above - size)
    return Bounded(x.value, np.where(high <= target._storage.largest, error, math.inf), target)


@np.errstate(all="ignore")
def either(first: Bounded, *others: Bounded) -> Bounded:
    """A bound that holds whichever of these forms of one expression is evaluated."""
    error, unrounded, floor = first.error, first._unrounded, first._floor
    for other in others:
        gap = np.abs(other.value - first.value)
        error = np.maximum(error, other.error + gap)
        unrounded = np.maximum(unrounded, other._unrounded + gap)
        floor = min(floor, other._floor)
    return Bounded(first.value, _or_infinite(error), first.precision, floor=floor, unrounded=unrounded)


@np.errstate(all="ignore")
def by_sign(argument: Bounded, *, negative: Bounded, zero: Bounded, positive: Bounded) -> Bounded:
    """The branch that the sign of `argument` selects, for each element.

    Where the argument's error reaches another sign, the bound reaches that sign's branch too.
    """
    at, doubt = argument.value, argument.error
    value = np.where(at < 0, negative.value, np.where(at > 0, positive.value, zero.value))
    error = unrounded = np.where(np.isfinite(at) & np.isfinite(doubt), 0.0, math.inf)
    for branch, reached in ((negative, at < doubt), (zero, np.abs(at) <= doubt), (positive, at > -doubt)):
        gap = np.abs(branch.value - value)
        error = np.maximum(error, np.where(reached, branch.error + gap, 0.0))
        unrounded = np.maximum(unrounded, np.where(reached, branch._unrounded + gap, 0.0))
    return Bounded(value, _or_infinite(error), zero.precision, unrounded=unrounded)


@np.errstate(all="ignore")
def sign_of_product(a: Bounded, b: Bounded) -> Bounded:
    """The sign of `a * b` where both signs are certain. Underflow may make it zero, but not reverse it."""
    value = np.sign(a.value) * np.sign(b.value)
    vanishes = _least(a) * _least(b) <= _model(a)._underflow
    error = np.where(vanishes, np.abs(value), 0.0)
    first, second = ((x.error == 0) | (x.error < np.abs(x.value)) for x in (a, b))
    return Bounded(value, np.where(first & second, error, math.inf), a.precision)


def _compound(unit: float, operations: int) -> float:
    """(1 + unit) ** operations - 1, which float64 cannot form directly when `unit` is its own."""
    return math.expm1(operations * math.log1p(unit))
