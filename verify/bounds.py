"""Running error bounds: the one place where rounding tolerances are derived.

A `Bounded` follows a formula in float64 and carries the furthest that a correct implementation, working in a
given `Precision`, can land from that value. The model is the standard one with gradual underflow (Higham,
Accuracy and Stability of Numerical Algorithms, chapters 2 and 3): an operation returns
`exact * (1 + d) + h`, where `|d|` is at most the unit roundoff and `|h|` at most half the smallest subnormal.

- Intermediates are charged the relative error, not half an ulp, because another evaluation order scales them
  into other binades. Only `Bounded.stored` looks at the grid of representable numbers.
- A fused multiply-add leaves a rounding out, so it is always covered.
- The value's own float64 rounding is charged too, which doubles the bounds of a float64 subject. The rounding
  of the bound itself, a few parts in 10**15, is not.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = NDArray[np.float64]
Operand: TypeAlias = "Bounded | float"

LIMIT = 2.0
"""A subject fails where its `share` of the bound is above this."""

DIFFERENCE_STEP = 2.0**-20
"""The step h of the central differences that judge derivatives, in float64 and on values near 1."""

DIFFERENCE_ERROR = DIFFERENCE_STEP**2 * 1e4 / 6 + 1e3 * 2.0**-53 / DIFFERENCE_STEP
"""How far such a difference can be from the derivative: h**2 / 6 times a third derivative of up to 1e4, plus
a hundred roundings of values up to 10, divided by h."""

REORDERING_ERROR = 2.0**-53 * 1e3
"""How far two float64 runs of a short program can part when they add the same terms in another order, as
a share of the largest value in it: a hundred roundings, each magnified up to ten times."""


class _Format(NamedTuple):
    unit: float  # unit roundoff: half an ulp of 1
    normal: float  # smallest normal number
    largest: float


_FORMATS = {
    "float64": _Format(2.0**-53, 2.0**-1022, (2 - 2.0**-52) * 2.0**1023),
    "float32": _Format(2.0**-24, 2.0**-126, (2 - 2.0**-23) * 2.0**127),
    "float16": _Format(2.0**-11, 2.0**-14, (2 - 2.0**-10) * 2.0**15),
    "bfloat16": _Format(2.0**-8, 2.0**-126, (2 - 2.0**-7) * 2.0**127),
}

# What one float64 operation of this module can lose. Underflow costs half a subnormal in the subject's
# result, in the value, and in each of at most four products that make up the bound.
_OWN_UNIT = _FORMATS["float64"].unit
_OWN_UNDERFLOW = 3 * math.ulp(0.0)


@dataclass(frozen=True)
class Precision:
    """How a subject rounds.

    With "once", half-precision tensors are computed in float32 and each output is rounded to nearest when it
    is stored. With "each", any operation and any scalar may be rounded to the storage type. The two are the
    same for float32 and float64.
    """

    dtype: str
    rounding: Literal["once", "each"] = "once"

    def __post_init__(self) -> None:
        if self.dtype not in _FORMATS:
            raise ValueError(f"dtype must be one of {', '.join(_FORMATS)}, not {self.dtype!r}")
        if self.rounding not in ("once", "each"):
            raise ValueError(f"rounding must be 'once' or 'each', not {self.rounding!r}")

    @cached_property
    def _storage(self) -> _Format:
        return _FORMATS[self.dtype]

    @cached_property
    def _register(self) -> _Format:
        """The type in which the hardware does the arithmetic."""
        return _FORMATS["float64" if self.dtype == "float64" else "float32"]

    @cached_property
    def _rounds_twice(self) -> bool:
        return self.rounding == "each" and self._storage != self._register

    @cached_property
    def _unit(self) -> float:
        """The largest relative error of one operation."""
        unit = self._register.unit
        return unit + self._storage.unit * (1 + unit) if self._rounds_twice else unit

    @cached_property
    def _underflow(self) -> float:
        """The largest absolute error of one operation with a subnormal result."""
        formats = (self._register, self._storage) if self._rounds_twice else (self._register,)
        return sum(each.unit * each.normal for each in formats) + _OWN_UNDERFLOW

    @cached_property
    def _largest(self) -> float:
        return (self._storage if self._rounds_twice else self._register).largest


_HOST = Precision("float64")


class Bounded:
    """Float64 values, and how far from each a correct implementation can be.

    An infinite error means that the element cannot be judged. A `precision` of None marks a scalar-only term:
    it is computed on the host in float64, and rounded to the compute type when it meets a tensor.
    """

    __slots__ = ("_floor", "_unrounded", "error", "precision", "value")
    __array_ufunc__ = None  # numpy scalars defer to the reflected operators

    def __init__(
        self,
        value: ArrayLike,
        error: ArrayLike,
        precision: Precision | None = None,
        *,
        floor: float = -math.inf,
        unrounded: Array | None = None,
    ) -> None:
        self.value: Array = np.asarray(value, dtype=np.float64)
        self.error: Array = np.asarray(error, dtype=np.float64)
        self.precision = precision
        # No computed element is below this. A symmetric error cannot say that sqrt(v) + eps is at least eps.
        self._floor = floor
        # The error before the last operation rounded its result, which `stored` charges more exactly.
        self._unrounded = self.error if unrounded is None else unrounded

    def __repr__(self) -> str:
        return f"Bounded({self.value!r}, {self.error!r}, {self.precision!r})"

    def __getitem__(self, key: Any) -> Bounded:
        value, error, unrounded = (
            np.broadcast_to(each, self.value.shape)[key] for each in (self.value, self.error, self._unrounded)
        )
        return Bounded(value, error, self.precision, floor=self._floor, unrounded=unrounded)

    def __neg__(self) -> Bounded:
        return Bounded(-self.value, self.error, self.precision, unrounded=self._unrounded)

    def __abs__(self) -> Bounded:
        return Bounded(np.abs(self.value), self.error, self.precision, floor=0.0, unrounded=self._unrounded)

    @np.errstate(all="ignore")
    def __add__(self, other: Operand) -> Bounded:
        a, b = _together(self, other)
        # A sum in the subnormal range is exact, so there is no underflow term.
        floor = (a._floor + b._floor) * (1 - _model(a)._unit) if min(a._floor, b._floor) >= 0 else -math.inf
        return _rounded(a.value + b.value, a.error + b.error, a.precision, floor=floor)

    __radd__ = __add__

    def __sub__(self, other: Operand) -> Bounded:
        return self + -other

    def __rsub__(self, other: float) -> Bounded:
        return -self + other

    @np.errstate(all="ignore")
    def __mul__(self, other: Operand) -> Bounded:
        a, b = _together(self, other)
        value, error = _times(a.value, a.error, b)
        return _rounded(value, error + _model(a)._underflow, a.precision, floor=_sign_floor(a, b))

    __rmul__ = __mul__

    @np.errstate(all="ignore")
    def __truediv__(self, other: Operand) -> Bounded:
        a, b = _together(self, other)
        value, error = _over(a.value, a.error, b, _least(b))
        return _rounded(value, error + _model(a)._underflow, a.precision, floor=_sign_floor(a, b))

    def __rtruediv__(self, other: float) -> Bounded:
        return scalar(other) / self

    @np.errstate(all="ignore")
    def sqrt(self) -> Bounded:
        """The root, good to one ulp, of a quantity never computed negative, such as a sum of squares."""
        model = _model(self)
        floor = max(self._floor, 0.0)
        value = np.sqrt(self.value)
        lowest = np.sqrt(np.maximum(self.value - self.error, floor))
        # |sqrt(x) - sqrt(y)| is |x - y| / (sqrt(x) + sqrt(y)), and also at most sqrt(|x - y|).
        error = np.fmin(self.error / (value + lowest), np.sqrt(self.error))
        # One ulp is two units: this one and that of an ordinary rounding. A root never underflows.
        error = error + model._register.unit * (value + error)
        floor = math.sqrt(floor) * (1 - model._unit - model._register.unit)
        return _rounded(value, error, self.precision, floor=floor)

    @np.errstate(all="ignore")
    def maximum(self, other: Operand) -> Bounded:
        """The larger of each pair. The error of the smaller counts only where it reaches past the larger."""
        a, b = _together(self, other)
        value = np.maximum(a.value, b.value)
        gap_a, gap_b = value - a.value, value - b.value
        error = _or_infinite(np.maximum(a.error - gap_a, b.error - gap_b))
        # Rounding is monotonic, so it commutes with the maximum.
        unrounded = np.maximum(a._unrounded - gap_a, b._unrounded - gap_b)
        return Bounded(value, error, a.precision, floor=max(a._floor, b._floor), unrounded=unrounded)

    def minimum(self, other: Operand) -> Bounded:
        """The smaller of each pair."""
        return -(-self).maximum(-other)

    @np.errstate(all="ignore")
    def stored(self) -> Bounded:
        """The same value, with the bound that holds once it is rounded to nearest in the storage type."""
        model = _model(self)
        error = self._unrounded
        size = np.abs(self.value)
        if model._storage != model._register:
            error = error + model._register.unit * (size + error)
        reach = size + error
        ulp = _ulp(reach, model._storage)
        # Rounding to nearest moves a number by half an ulp at most, and no further than to any representable
        # number, such as the one next to the value. Half an ulp alone would pass truncation, which is always
        # within a whole ulp and so under LIMIT.
        to_grid = np.abs(np.rint(size / ulp) * ulp - size)
        error = error + np.minimum(ulp / 2, to_grid + error)
        judged = (reach <= model._storage.largest) & (self.error < math.inf)
        return Bounded(self.value, np.where(judged, error, math.inf), self.precision)


def exact(values: ArrayLike, precision: Precision) -> Bounded:
    """A tensor's stored values."""
    return Bounded(values, np.where(np.isfinite(values), 0.0, math.inf), precision)


def scalar(value: float) -> Bounded:
    """An option, held on the host in float64."""
    return Bounded(value, 0.0 if math.isfinite(value) else math.inf)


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
def average(old: Bounded, new: Bounded, decay: float, *, square: bool = False) -> Bounded:
    """`decay * old + (1 - decay) * x` for a decay in [0, 1], where x is `new` or its square.

    With w = 1 - decay, this covers the weighted sum, `old + w * (x - old)`, and, from w = 1/2 up as in
    torch's lerp, `x - (1 - w) * (x - old)`. The forms are bounded together because each uses an operand
    twice, and operator by operator its error would be counted twice.
    """
    model = _model(old)
    x = new * new if square else new
    _, keep, weight = _together(old, decay, 1 - scalar(decay))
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


def spacing(values: Array, dtype: str) -> Array:
    """The gap between the numbers of `dtype` around each value. At a power of two it is the wider gap."""
    return _ulp(np.abs(np.asarray(values, dtype=np.float64)), Precision(dtype)._storage)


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
    """The sign of `a * b` for stored values. Underflow may turn it to zero, but nothing reverses it."""
    value = np.sign(a.value) * np.sign(b.value)
    vanishes = np.abs(a.value * b.value) <= _model(a)._underflow
    error = np.where(vanishes, np.abs(value), 0.0)
    return Bounded(value, np.where((a.error == 0) & (b.error == 0), error, math.inf), a.precision)


@np.errstate(all="ignore")
def share(seen: ArrayLike, expected: Bounded) -> Array:
    """How much of the bound each element uses: `|seen - value| / error`.

    It is 0 where the two are equal, inf where `seen` is not finite or differs from an exact value, and NaN
    where the element cannot be judged.
    """
    seen = np.asarray(seen, dtype=np.float64)
    if seen.shape != expected.value.shape:
        raise ValueError(f"expected shape {expected.value.shape}, not {seen.shape}")
    distance = np.abs(seen - expected.value)
    used = np.where(distance == 0, 0.0, _or_infinite(distance / expected.error))
    return np.where(np.isfinite(expected.error) & np.isfinite(expected.value), used, math.nan)


def _model(x: Bounded) -> Precision:
    return x.precision or _HOST


def _lift(x: Operand) -> Bounded:
    return x if isinstance(x, Bounded) else scalar(x)


def _together(*operands: Operand) -> list[Bounded]:
    """The operands in one precision: host scalars are rounded if any operand is a tensor."""
    terms = [_lift(each) for each in operands]
    precisions = {term.precision for term in terms if term.precision is not None}
    if not precisions:
        return terms
    if len(precisions) > 1:
        raise ValueError(f"operands have different precisions: {precisions}")
    (precision,) = precisions
    return [term if term.precision else _sent(term, precision) for term in terms]


def _sent(host: Bounded, precision: Precision) -> Bounded:
    """A host scalar in the compute type. In float64 the charge pays for taking its reciprocal instead."""
    value, error = float(host.value), float(host.error)
    reach = abs(value) + error
    if not reach <= precision._largest:
        return Bounded(value, math.inf, precision)
    error += min(precision._unit * reach + precision._underflow, reach)  # zero is never further than `reach`
    floor = value - error
    return Bounded(value, error, precision, floor=floor if floor >= 0 else -math.inf)


def _rounded(value: Array, error: Array, precision: Precision | None, *, floor: float) -> Bounded:
    """The result of an operation that, done exactly, would be within `error`."""
    model = precision or _HOST
    size = np.abs(value)
    unrounded = error + _OWN_UNIT * size
    reach = size + unrounded
    error = np.where(reach <= model._largest, unrounded + model._unit * reach, math.inf)
    return Bounded(value, error, precision, floor=floor, unrounded=unrounded)


def _times(value: Array, error: Array, factor: Bounded) -> tuple[Array, Array]:
    return value * factor.value, np.abs(value) * factor.error + error * (np.abs(factor.value) + factor.error)


def _over(value: Array, error: Array, divisor: Bounded, least: Array) -> tuple[Array, Array]:
    # a'/b' - a/b = ((a' - a) + (a/b) * (b - b')) / b'
    quotient = value / divisor.value
    return quotient, error / least + np.abs(quotient) * (divisor.error / least)


def _least(x: Bounded) -> Array:
    """The smallest magnitude that x can be computed to have."""
    return np.maximum(np.abs(x.value) - x.error, max(0.0, x._floor))


def _sign_floor(*terms: Bounded) -> float:
    return 0.0 if all(term._floor >= 0 for term in terms) else -math.inf


def _compound(unit: float, operations: int) -> float:
    """(1 + unit) ** operations - 1, which float64 cannot form directly when `unit` is its own."""
    return math.expm1(operations * math.log1p(unit))


def _or_infinite(error: Array) -> Array:
    """NaN, from inf - inf or 0 * inf, becomes inf."""
    return np.fmin(error, math.inf)


def _ulp(size: Array, form: _Format) -> Array:
    _, exponent = np.frexp(np.maximum(size, form.normal))
    ulp: Array = np.ldexp(form.unit, exponent)
    return ulp


def _nearest(value: Array, form: _Format) -> Array:
    ulp = _ulp(np.abs(value), form)
    return np.rint(value / ulp) * ulp
