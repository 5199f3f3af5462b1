"""A rule's operations as ordinary torch calls, on tensors and numbers."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.impl.compiler.graph import COMPARISONS


def _bound(with_tensor: Callable[..., Tensor], with_number: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def bound(a: Any, b: Any) -> Tensor:
        if not isinstance(a, Tensor):
            a, b = b, a
        return with_tensor(a, b) if isinstance(b, Tensor) else with_number(a, b)

    return bound


OPERATIONS: Mapping[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "pow", *COMPARISONS)},
    **{op: getattr(torch, op) for op in ("abs", "sign", "sqrt", "exp", "log", "tanh")},
    "div": operator.truediv,
    "maximum": _bound(torch.maximum, torch.clamp_min),
    "minimum": _bound(torch.minimum, torch.clamp_max),
}


def compute(
    op: str,
    args: Sequence[Any],
    dtype: torch.dtype,
    device: torch.device,
    operations: Mapping[str, Callable[..., Any]] = OPERATIONS,
) -> Any:
    """`dtype` and `device` are the arithmetic's, which a choice between two numbers could not tell."""
    if op != "where":
        return operations[op](*args)
    test, a, b = (x if isinstance(x, Tensor) else torch.full((), x, dtype=dtype, device=device) for x in args)
    return torch.where(test.bool(), a, b)
