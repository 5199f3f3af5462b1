"""Values that carry an error bound through arithmetic, one operation at a time."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from truestep.verify.bounds.precision import (
    _HOST,
    _OWN_UNIT,
    Array,
    Precision,
    _ulp,
)

Operand: TypeAlias = "Bounded | float"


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

    def ravel(self) -> Bounded:
        return self[np.ones(self.value.shape, dtype=bool)]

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


def _or_infinite(error: Array) -> Array:
    """NaN, from inf - inf or 0 * inf, becomes inf."""
    return np.fmin(error, math.inf)
