"""The reference back end: the rule as it is written, one tensor at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from truestep.impl.compiler import eager
from truestep.impl.compiler.graph import Node
from truestep.impl.compiler.tracing import Program
from truestep.impl.optim.backends.base import Backend, Lists, Scalars
from truestep.impl.optim.tensors import COMPUTE_DTYPE, pieces, real

# Temporaries of this many elements stay in a CPU's cache, and come back from the allocator already mapped.
CPU_PIECE = 1 << 17


def run(
    program: Program,
    inputs: Mapping[str, Tensor],
    scalars: Any,
    operations: Mapping[str, Callable[..., Any]] = eager.OPERATIONS,
) -> dict[str, Tensor]:
    """Evaluate the program on real tensors, out of place."""
    values: dict[Node, Any] = dict(zip(program.scalars, scalars, strict=True))
    dtype, device = inputs["param"].dtype, inputs["param"].device
    for node in program.nodes:
        if node.op == "input":
            values[node] = inputs[str(node.name)]
        else:
            values[node] = eager.compute(
                node.op, [values[arg] for arg in node.args], dtype, device, operations
            )
            for dead in program.dead_after[node]:
                del values[dead]
    return {name: values[node] for name, node in program.outputs.items()}


class Loop(Backend):
    def prepare(self, lists: Lists, scalars: Scalars) -> Callable[[], None]:
        def step() -> None:
            for row, *tensors in zip(scalars.which.tolist(), *lists.values(), strict=True):
                tensors = [real(tensor) for tensor in tensors]
                limit = CPU_PIECE * torch.get_num_threads() if tensors[0].is_cpu else tensors[0].numel()
                for piece in pieces(tensors, limit):
                    self._step(dict(zip(lists, piece, strict=True)), scalars.rows[row])

        return step

    def _step(self, tensors: Mapping[str, Tensor], scalars: Any) -> None:
        dtype = COMPUTE_DTYPE[tensors["param"].dtype]
        inputs = tensors
        if dtype != tensors["param"].dtype:
            inputs = {name: tensor.to(dtype) for name, tensor in tensors.items()}
        new = run(self.program, inputs, scalars)
        for name, node in self.program.outputs.items():
            if node.op == "input":  # Passed through unchanged: another output may be about to replace it.
                new[name] = new[name].clone()
        for name, value in new.items():
            tensors[name].copy_(value)
