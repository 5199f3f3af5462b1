"""The simplest back end: the rule as it is written, one tensor at a time."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from truestep.impl.compiler import eager
from truestep.impl.compiler.tracing import Program
from truestep.impl.optim.backends.base import Backend, Lists, Scalars
from truestep.impl.tensors import pieces, real

# Temporaries of this many elements stay in a CPU's cache, and come back from the allocator already mapped.
CPU_PIECE = 1 << 17


class Loop(Backend):
    mixes_dtypes = True

    def __init__(self, program: Program, lists: Lists) -> None:
        super().__init__(program, lists)
        self._widens = any(column[0].dtype.to_real() != self.compute_dtype for column in lists.values())

    def step(self, lists: Lists, scalars: Scalars) -> None:
        for row, *tensors in zip(scalars.which.tolist(), *lists.values(), strict=True):
            tensors = [real(tensor) for tensor in tensors]
            limit = CPU_PIECE * torch.get_num_threads() if tensors[0].is_cpu else tensors[0].numel()
            for piece in pieces(tensors, limit):
                self._step(dict(zip(lists, piece, strict=True)), scalars.rows[row], scalars.skip)

    def _step(self, tensors: Mapping[str, Tensor], scalars: Any, skip: Tensor | None) -> None:
        inputs = tensors
        if self._widens:
            inputs = {name: tensor.to(self.compute_dtype) for name, tensor in tensors.items()}
        new = eager.run(self.program, inputs, scalars)
        for name, node in self.program.outputs.items():
            if node.op == "input":  # Passed through unchanged: another output may be about to replace it.
                new[name] = new[name].clone()
        if skip is not None:
            new = {name: torch.where(skip, inputs[name], value) for name, value in new.items()}
        for name, value in new.items():
            tensors[name].copy_(value)
