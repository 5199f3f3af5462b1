"""The storage formats, written from docs/storage-formats.md: which tensor takes which, and how to read it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from truestep.verify.bounds import Array, Bounded, formats, stored_as

Bytes: TypeAlias = NDArray[np.uint8]


@dataclass(frozen=True)
class Format:
    """How one tensor is stored."""

    dtype: str
    encoding: Literal["nearest", "stochastic", "compensated", "blocks"] = "nearest"

    def stored(self, x: Bounded) -> Bounded:
        """`x`, with the bound that holds once it has been encoded and decoded."""
        if self.encoding == "blocks":
            return formats.in_blocks(x)
        if self.encoding == "compensated":
            return formats.compensated(x, self.dtype)
        if self.encoding == "nearest" and x.precision and x.precision.dtype == self.dtype:
            return x.stored()
        return stored_as(x, self.dtype, stochastic=self.encoding == "stochastic")


def of_param(dtype: str, options: Mapping[str, Any]) -> Format:
    rounding = options.get("rounding", "nearest") if dtype in ("float16", "bfloat16") else "nearest"
    return Format(dtype, "compensated" if rounding == "kahan" else rounding)  # type: ignore[arg-type]


def of_state(dtype: str, options: Mapping[str, Any]) -> Format:
    """The format of the state tensors of a parameter of `dtype`."""
    return {
        None: Format(dtype)
        if of_param(dtype, options).encoding == "nearest"
        else Format("bfloat16", "stochastic"),
        "float32": Format("float32"),
        "bfloat16": Format("bfloat16", "stochastic"),
        "8bit": Format("uint8", "blocks"),
    }[options.get("state_format")]


@np.errstate(all="ignore")
def decode_compensated(param: Array, compensation: Bytes, dtype: str) -> Array:
    """What a rule sees of a parameter: its sum with the compensation, in float32."""
    units = np.ascontiguousarray(compensation).reshape(-1).view("<i2").reshape(param.shape)
    total: Array = param + units * formats.compensation_unit(param, dtype)
    return total.astype(np.float32).astype(np.float64)


@np.errstate(all="ignore")
def decode_blocks(codes: Bytes, scales: Bytes) -> Array:
    """The value of each code, in row-major order."""
    if scales.size != 2 * math.ceil(codes.size / formats.BLOCK):
        raise ValueError(f"{codes.size} codes cannot have {scales.size} bytes of scales")
    code = codes.reshape(-1).astype(np.uint32)
    exponent, flags = scales.reshape(-1, 2).astype(np.uint32)[np.arange(code.size) // formats.BLOCK].T
    shift, signed, special = flags & 31, (flags & 32) > 0, (flags & 64) > 0
    largest = np.where(signed, 127, 255).astype(np.uint32)
    k, offset = code & largest, exponent << 23
    size = (offset + (k << shift)).view(np.float32) - offset.view(np.float32)
    size = np.where(
        special & (k == largest), math.nan, np.where(special & (k == largest - 1), math.inf, size)
    )
    return np.where(signed & (code > 127), -size, size).astype(np.float64)
