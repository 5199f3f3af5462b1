"""A rule's operations as ordinary torch calls, on tensors and numbers."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.impl.compiler.graph import COMPARISONS, ROUNDINGS, UNARY_FUNCTIONS, Node
from truestep.impl.compiler.program import Program


def _bound(with_tensor: Callable[..., Tensor], with_number: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def bound(a: Any, b: Any) -> Tensor:
        if not isinstance(a, Tensor):
            a, b = b, a
        return with_tensor(a, b) if isinstance(b, Tensor) else with_number(a, b)

    return bound


def _on_tensors(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def with_numbers(a: Any, b: Any) -> Tensor:
        like = a if isinstance(a, Tensor) else b
        return function(*(x if isinstance(x, Tensor) else like.new_full((), x) for x in (a, b)))

    return with_numbers


OPERATIONS: Mapping[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "mod", "neg", "pow", *COMPARISONS)},
    **{op: getattr(torch, op) for op in ("abs", "sign", "sqrt", *UNARY_FUNCTIONS, *ROUNDINGS)},
    "atan2": _on_tensors(torch.atan2),
    "copysign": _on_tensors(torch.copysign),
    "floordiv": _on_tensors(functools.partial(torch.div, rounding_mode="floor")),
    "div": operator.truediv,
    "maximum": _bound(torch.maximum, torch.clamp_min),
    "minimum": _bound(torch.minimum, torch.clamp_max),
    "sum_over_row": lambda x: x.sum(1, keepdim=True),
    "mean_over_row": lambda x: x.mean(1, keepdim=True),
    "sum": lambda x: x.double().sum(),
    "sum_of_squares": lambda x: x.double().square().sum(),
    "amax": lambda x: x.double().amax() if x.numel() else x.double().sum() - math.inf,
    "numel": lambda x: torch.full((), x.numel(), dtype=torch.float64, device=x.device),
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


def run(
    program: Program,
    inputs: Mapping[str, Tensor],
    scalars: Any,
    operations: Mapping[str, Callable[..., Any]] = OPERATIONS,
) -> dict[str, Tensor]:
    """Evaluate the program on real tensors, out of place."""
    values: dict[Node, Any] = dict(zip(program.scalars, scalars, strict=True))
    like = next(iter(inputs.values()))
    dtype, device = like.dtype, like.device
    for node in program.nodes:
        if node.op == "input":
            values[node] = inputs[str(node.name)]
        else:
            values[node] = compute(node.op, [values[arg] for arg in node.args], dtype, device, operations)
            for dead in program.dead_after[node]:
                del values[dead]
    return {name: values[node] for name, node in program.outputs.items()}
