"""The back end of `torch._foreach_*` calls, each on a whole list of tensors."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.impl.compiler import eager
from truestep.impl.compiler.graph import Node
from truestep.impl.optim.backends.base import Lists, Scalars
from truestep.impl.optim.backends.foreach_schedule import Call
from truestep.impl.optim.backends.loop import Loop
from truestep.impl.tensors import COMPUTE_DTYPE, pieces, real

# Half precision is stepped on float32 copies, this many elements at a time: few enough to stay in a
# CPU's cache, and on a GPU enough to hide the launches without doubling a large model's memory.
WIDENED_CPU = 1 << 18
WIDENED_GPU = 1 << 24


class Foreach(Loop):
    mixes_dtypes = False

    def step(self, lists: Lists, scalars: Scalars) -> None:
        rows = scalars.rows
        if isinstance(rows, Tensor):  # No foreach call takes a scalar on the device for each tensor.
            super().step(lists, scalars)
            return
        if lists["param"][0].is_complex():
            lists = {name: [real(tensor) for tensor in column] for name, column in lists.items()}
        stored = lists["param"][0].dtype
        run = self._run if COMPUTE_DTYPE[stored] == stored else self._run_widened
        run(lists, rows, scalars.which)

    def _run(self, lists: Lists, rows: Sequence[Sequence[float]], which: Sequence[int]) -> None:
        # A term is one number where all tensors agree on it, and otherwise a list.
        terms = {
            node: values[0] if len(set(values)) == 1 else [values[row] for row in which]
            for node, values in zip(self.scalars, zip(*rows, strict=True), strict=True)
        }
        places = dict(lists)
        for call in self.calls:
            operands = [places[name] for name in call.operands]
            if call.each is None:
                places[call.result] = _call(
                    call, operands, None if call.scalar is None else terms[call.scalar]
                )
            else:
                places[call.result] = _each(call.each, operands, terms, lists["param"][0])
            del operands
            for name in call.frees:
                del places[name]

    def _run_widened(self, lists: Lists, rows: Sequence[Sequence[float]], which: Sequence[int]) -> None:
        for portion, portion_rows in _portions(lists, which):
            wide = {}
            for name, column in portion.items():
                wide[name] = [torch.empty_like(tensor, dtype=torch.float32) for tensor in column]
                torch._foreach_copy_(wide[name], list(column))
            self._run(wide, rows, portion_rows)
            for name in self.program.outputs:
                torch._foreach_copy_(list(portion[name]), wide[name])


def _call(call: Call, operands: list[Sequence[Tensor]], scalar: Any) -> Sequence[Tensor]:
    function = getattr(torch, f"_foreach_{call.op}{'_' * call.in_place}")
    if scalar is None:
        result = function(*operands)
    elif call.op != "add" or len(operands) == 1:
        result = function(*operands, scalar)
    elif isinstance(scalar, list):  # alpha takes one number only.
        result = function(operands[0], torch._foreach_mul(list(operands[1]), scalar))
    else:
        result = function(*operands, alpha=scalar)
    return operands[0] if call.in_place else result


def _each(
    node: Node, operands: list[Sequence[Tensor]], terms: Mapping[Node, Any], like: Tensor
) -> Sequence[Tensor]:
    """An operation that has no foreach call, tensor by tensor."""
    tensors, count = iter(operands), len(operands[0])
    args = [next(tensors) if arg.is_tensor else terms[arg] for arg in node.args]
    columns = [[arg] * count if isinstance(arg, float | int) else arg for arg in args]
    return [eager.compute(node.op, row, like.dtype, like.device) for row in zip(*columns, strict=True)]


def _portions(lists: Lists, which: Sequence[int]) -> Iterator[tuple[Lists, Sequence[int]]]:
    """The lists in parts of bounded size, each with its tensors' scalar rows."""
    limit = WIDENED_CPU if lists["param"][0].is_cpu else WIDENED_GPU
    entries: list[Sequence[Tensor]] = []
    rows: list[int] = []
    size = 0
    for row, *tensors in zip(which, *lists.values(), strict=True):
        for piece in pieces(tensors, limit):
            if size + piece[0].numel() > limit and entries:
                yield dict(zip(lists, zip(*entries, strict=True), strict=True)), rows
                entries, rows, size = [], [], 0
            entries.append(piece)
            rows.append(row)
            size += piece[0].numel()
    yield dict(zip(lists, zip(*entries, strict=True), strict=True)), rows
