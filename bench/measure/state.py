"""The tensors that an optimizer keeps between steps, and their size."""

from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def bytes_per_parameter(optimizer: Optimizer) -> float | None:
    """With the optimizers that it wraps. Shared memory counts once, and parameters and gradients never."""
    owners = [optimizer, *(x for x in vars(optimizer).values() if isinstance(x, Optimizer))]
    groups = [group for owner in owners for group in getattr(owner, "param_groups", [])]
    params = {param for group in groups for param in group["params"]}
    kept = _storages([[getattr(x, "state", {}) for x in owners], groups])
    for address in _storages([params, [param.grad for param in params]]):
        kept.pop(address, None)
    elements = sum(param.numel() for param in params)
    return sum(kept.values()) / elements if elements else None


def dense_tensors(value: Any, seen: set[int] | None = None) -> Iterator[Tensor]:
    """Those inside containers, objects, sparse tensors and tensor subclasses."""
    seen = set() if seen is None else seen
    if id(value) in seen:
        return
    inside: Any = ()
    if isinstance(value, Tensor):
        if hasattr(value, "__tensor_flatten__"):
            inside = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
        elif value.is_sparse:
            yield from (value._indices(), value._values())
        elif value.layout == torch.strided:
            yield value
    elif isinstance(value, Mapping):
        inside = value.values()
    elif isinstance(value, list | tuple | set):
        inside = value
    elif not isinstance(value, type | ModuleType | Optimizer):
        inside = getattr(value, "__dict__", {}).values()
    seen.add(id(value))
    for each in inside:
        yield from dense_tensors(each, seen)


def _storages(value: Any) -> dict[tuple[torch.device, int], int]:
    storages = (tensor.untyped_storage() for tensor in dense_tensors(value))
    return {(storage.device, storage.data_ptr()): storage.nbytes() for storage in storages}
