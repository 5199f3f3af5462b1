"""Reads a parameter and its state as the values that a rule sees, with the oracle's own decoders."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.verify import oracle
from truestep.verify.bounds import Array
from truestep.verify.bounds.formats import BLOCK
from truestep.verify.core.errors import Violation
from truestep.verify.core.evidence import flat, real_name
from truestep.verify.oracle import storage
from truestep.verify.oracle.matrices import FACTORS

_COMPENSATION = "param_compensation"


@dataclass(frozen=True)
class Snapshot:
    """A parameter and its state."""

    values: Mapping[str, Array]
    count: float | None
    encoded: Mapping[str, bytes]
    """The state's tensors of bytes, from which some of the values were decoded."""

    def equals(self, other: "Snapshot") -> bool:
        return self.difference(other) is None

    def difference(self, other: "Snapshot") -> str | None:
        """The first key in which they differ."""
        if self.count != other.count:
            return "step"
        for key in sorted({*self.values, *other.values}):
            if not np.array_equal(self.values.get(key, [[]]), other.values.get(key, [[]]), equal_nan=True):
                return key
        keys = sorted({*self.encoded, *other.encoded})
        return next((key for key in keys if self.encoded.get(key) != other.encoded.get(key)), None)


def real_shape(param: Tensor) -> tuple[int, ...]:
    return (*param.shape, 2) if param.is_complex() else tuple(param.shape)


def take(param: Tensor, held: Mapping[str, Any], options: Mapping[str, Any]) -> Snapshot:
    """Raises a Violation unless the state is in the formats that the options ask for."""
    state, shape, dtype = dict(held), real_shape(param), real_name(param.dtype)
    count = float(state.pop("step")) if "step" in state else None
    numbers = {key: float(state.pop(key)) for key in oracle.SCALAR_STATE if key in state}
    values, encoded, form = {"param": flat(param)}, {}, storage.of_state(dtype, options)

    def read_bytes(key: str, shape: tuple[int, ...]) -> storage.Bytes:
        array: storage.Bytes = _checked(key, state.pop(key, None), shape, torch.uint8).cpu().numpy()
        encoded[key] = array.tobytes()
        return array

    if _COMPENSATION in state and storage.of_param(dtype, options).encoding == "compensated":
        compensation = read_bytes(_COMPENSATION, (*shape, 2))
        values["param"] = storage.decode_compensated(values["param"], compensation, dtype)
    if form.encoding == "blocks":
        for key in [key.removesuffix("_codes") for key in state if key.endswith("_codes")]:
            codes, scales = read_bytes(f"{key}_codes", shape), read_bytes(f"{key}_scales", _scales(shape))
            values[key] = storage.decode_blocks(codes, scales)
    for key, value in state.items():
        own, wanted = list(param.shape), getattr(torch, form.dtype)
        if key in FACTORS:
            own[FACTORS[key]] = 1
        if param.is_complex() and wanted.is_floating_point:
            wanted = wanted.to_complex()
        values[key] = flat(_checked(key, value, tuple(own), wanted))
    return Snapshot(
        values | {key: np.full(math.prod(shape), x) for key, x in numbers.items()}, count, encoded
    )


def _checked(key: str, value: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if not isinstance(value, Tensor) or (value.shape, value.dtype) != (shape, dtype):
        raise Violation(f"the state {key!r} is not a tensor of shape {shape} and dtype {dtype}")
    return value


def _scales(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) > 1 and (row := math.prod(shape[1:])) % BLOCK == 0:
        return shape[0], row // BLOCK, 2
    return math.ceil(math.prod(shape) / BLOCK), 2
