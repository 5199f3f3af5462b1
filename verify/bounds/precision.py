"""The number formats, and what one operation in each can lose."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float64]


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


# What one float64 operation of this package can lose. Underflow costs half a subnormal in the subject's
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


def spacing(values: Array, dtype: str) -> Array:
    """The gap between the numbers of `dtype` around each value. At a power of two it is the wider gap."""
    return _ulp(np.abs(np.asarray(values, dtype=np.float64)), Precision(dtype)._storage)


def _ulp(size: Array, form: _Format) -> Array:
    _, exponent = np.frexp(np.maximum(size, form.normal))
    ulp: Array = np.ldexp(form.unit, exponent)
    return ulp


def _nearest(value: Array, form: _Format) -> Array:
    ulp = _ulp(np.abs(value), form)
    return np.rint(value / ulp) * ulp
