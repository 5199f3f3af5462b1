"""The back end of `torch._foreach_*` calls, each on a whole list of tensors."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.impl.optim.backends.base import Backend, Lists, Scalars
from truestep.impl.optim.backends.foreach_schedule import Call, schedule
from truestep.impl.optim.graph import Program
from truestep.impl.optim.tensors import COMPUTE_DTYPE, pieces, real

# Half precision is stepped on float32 copies, this many elements at a time: few enough to stay in a
# CPU's cache, and on a GPU enough to hide the launches without doubling a large model's memory.
WIDENED_CPU = 1 << 18
WIDENED_GPU = 1 << 24


class Foreach(Backend):
    def __init__(self, program: Program, lists: Lists) -> None:
        super().__init__(program, lists)
        self.calls = schedule(program)
        self.scalars = [call.scalar for call in self.calls if call.scalar is not None]

    def prepare(self, lists: Lists, scalars: Scalars) -> Callable[[], None]:
        if lists["param"][0].is_complex():
            lists = {name: [real(tensor) for tensor in column] for name, column in lists.items()}
        stored = lists["param"][0].dtype
        step = self._run if COMPUTE_DTYPE[stored] == stored else self._run_widened
        return lambda: step(lists, scalars.rows, scalars.which.tolist())

    def _run(self, lists: Lists, rows: Sequence[Sequence[float]], which: Sequence[int]) -> None:
        # A term is one number where all tensors agree on it, and otherwise a list.
        terms = (
            values[0] if len(set(values)) == 1 else [values[row] for row in which]
            for values in zip(*rows, strict=True)
        )
        places = dict(lists)
        for call in self.calls:
            scalar = None if call.scalar is None else next(terms)
            places[call.result] = _call(call, [places[name] for name in call.operands], scalar)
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
