"""Reads what users hand to `log`: the value, the reduction and the batch."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.impl.training.aggregates import REDUCTIONS

_FUNCTIONS = {torch.mean: "mean", torch.sum: "sum", torch.max: "max", torch.min: "min"}
_SPELLINGS: dict[Any, str] = {**{x: x for x in REDUCTIONS}, "avg": "mean", **_FUNCTIONS}
_SPELLINGS |= {sum: "sum", max: "max", min: "min"}


def scalar(name: str, value: Any) -> float | Tensor:
    """A value on a device stays there, as a copy without a graph, since reading it would wait."""
    if isinstance(value, Tensor):
        if value.numel() == 1 and not value.is_complex():
            return float(value.item()) if value.is_cpu else value.detach().clone()
        what = f"a {value.dtype} tensor of shape {list(value.shape)}"
    elif isinstance(value, np.ndarray | np.bool_):
        if value.size == 1 and value.dtype.kind in "biuf":
            return float(value.item())
        what = f"a {value.dtype} array of shape {list(value.shape)}"
    elif isinstance(value, numbers.Real):
        return float(value)
    else:
        what = f"the {type(value).__name__} {value!r:.40}"
    raise ValueError(f"{name!r} must be logged as one real number, and not as {what}.")


def reduction(name: str, given: Any) -> str:
    try:
        return _SPELLINGS[given.lower() if isinstance(given, str) else given]
    except (KeyError, TypeError):
        raise ValueError(
            f"The reduce_fx of {name!r} must be one of {', '.join(REDUCTIONS)}, not {given!r:.60}."
        ) from None


def batch_size(batch: Any) -> int | None:
    """The first dimension of the first tensor or array in it."""
    if isinstance(batch, Tensor | np.ndarray):
        return batch.shape[0] if batch.ndim else 1
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    elif dataclasses.is_dataclass(batch):
        batch = [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    sizes = map(batch_size, batch if isinstance(batch, list | tuple) else ())
    return next((size for size in sizes if size is not None), None)
