"""The loop under autograd, through any number of steps."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from truestep.impl.compiler import eager
from truestep.impl.errors import StepRefused
from truestep.impl.optim.backends.base import Backend, Lists, Scalars
from truestep.impl.optim.step.sharding import whole
from truestep.impl.tensors import real


def _sqrt(x: Tensor) -> Tensor:
    """A square root whose derivatives at zero are zero.

    A second moment is zero only where every gradient was, and there the root's slope is multiplied by
    zero. Autograd would make that NaN.
    """
    zero = x == 0
    return torch.where(zero, 0, torch.where(zero, 1, x).sqrt())


def _pow(x: Tensor | float, y: Tensor | float) -> Tensor:
    """The same for any other root."""
    if not isinstance(x, Tensor):
        return torch.pow(x, torch.as_tensor(y))
    steep = (x == 0) & (y > 0) & (y < 1)
    return torch.where(steep, 0, torch.where(steep, 1, x) ** y)


OPERATIONS: Mapping[str, Callable[..., Any]] = {**eager.OPERATIONS, "sqrt": _sqrt, "pow": _pow}


class Differentiable(Backend):
    mixes_dtypes = True
    follows_autograd = True

    def prepare(self, lists: Lists) -> Lists:
        for name in self.program.outputs:
            for tensor in lists[name]:
                base = tensor if tensor._base is None else tensor._base
                if base.is_leaf and base.requires_grad:
                    raise StepRefused(
                        f"differentiable=True updates {name!r} in place, which autograd forbids for a leaf "
                        "tensor that requires grad. Give the optimizer a .clone() of it."
                    )
        return lists

    def step(self, lists: Lists, scalars: Scalars) -> None:
        for row, *entry in zip(scalars.which, *lists.values(), strict=True):
            tensors = dict(zip(lists, entry, strict=True))
            # Autograd saves copies: the originals are overwritten by this step or the next backward.
            inputs = {
                name: real(tensor).to(self.compute_dtype, copy=True) for name, tensor in tensors.items()
            }
            for name, value in eager.run(self.program, inputs, scalars.rows[row], OPERATIONS).items():
                real(tensors[name]).copy_(value)

    def reduce(self, lists: Lists, scalars: Scalars) -> Tensor:
        columns = []
        for row, *entry in zip(scalars.which, *lists.values(), strict=True):
            inputs = {
                name: real(x).to(self.compute_dtype, copy=True) for name, x in zip(lists, entry, strict=True)
            }
            values = eager.run(self.program, inputs, scalars.rows[row], OPERATIONS)
            columns.append(
                torch.stack([whole(OPERATIONS[op](values[x])) for x, op in self.program.totals.items()])
            )
        return torch.stack(columns, dim=1)
