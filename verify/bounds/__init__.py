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

import numpy as np
from numpy.typing import ArrayLike

from truestep.verify.bounds.bounded import (
    Bounded,
    Operand,
    _or_infinite,
    exact,
    scalar,
)
from truestep.verify.bounds.formulas import (
    average,
    by_sign,
    either,
    filled,
    power,
    product,
    sign_of_product,
    spread,
    stored_as,
    summed,
)
from truestep.verify.bounds.precision import (
    Array,
    Precision,
    spacing,
)

__all__ = [
    "DIFFERENCE_ERROR",
    "DIFFERENCE_STEP",
    "LIMIT",
    "REORDERING_ERROR",
    "Array",
    "Bounded",
    "Operand",
    "Precision",
    "average",
    "by_sign",
    "either",
    "exact",
    "filled",
    "power",
    "product",
    "scalar",
    "share",
    "sign_of_product",
    "spacing",
    "spread",
    "stored_as",
    "summed",
]

LIMIT = 2.0
"""A subject fails where its `share` of the bound is above this."""

DIFFERENCE_STEP = 2.0**-20
"""The step h of the central differences that judge derivatives, in float64 and on values near 1."""

DIFFERENCE_ERROR = DIFFERENCE_STEP**2 * 1e4 / 6 + 1e3 * 2.0**-53 / DIFFERENCE_STEP
"""How far such a difference can be from the derivative: h**2 / 6 times a third derivative of up to 1e4, plus
a hundred roundings of values up to 10, divided by h."""

REORDERING_ERROR = 2.0**-53 * 1e3
"""How far two float64 runs of a short program can differ when they add the same terms in another order, as
a share of the largest value in it: a hundred roundings, each magnified up to ten times."""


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
