"""The back end of `torch._foreach_*` calls, each on a whole list of tensors."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.impl.compiler import eager
from truestep.impl.compiler.graph import Node
from truestep.impl.optim.backends.base import Lists, Scalars
from truestep.impl.optim.backends.foreach_schedule import Call
from truestep.impl.optim.backends.loop import Loop, piece_size
from truestep.impl.tensors import COMPUTE_DTYPE, CPU, pieces, real

# Half precision is stepped on float32 copies. On a CPU they have the size of the loop's pieces. On a GPU they
# have this many elements: enough to hide the launches, without doubling a large model's memory.
WIDENED_GPU = 1 << 24
# On a CPU a foreach call costs the same for each tensor. So those of up to this size are joined.
PACKED = 1 << 12
_PACK_SIZE = 64

_Entry = Sequence[Tensor]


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
        if COMPUTE_DTYPE[stored] == stored:
            self._run(lists, rows, scalars.which)
            return
        apart, packed = [], defaultdict(list)
        for row, entry in zip(scalars.which, zip(*lists.values(), strict=True), strict=True):
            if self._on_cpu and (shape := entry[0].shape) and shape.numel() <= PACKED:
                packed[row, shape[1:]].append(entry)
            else:
                apart.append((row, entry))
        for (row, _), entries in packed.items():
            for start in range(0, len(entries), _PACK_SIZE):
                self._run_packed(entries[start : start + _PACK_SIZE], rows[row])
        self._run_widened(apart, rows)

    def _run(self, lists: Lists, rows: Sequence[Sequence[float]], which: Sequence[int]) -> None:
        # A term is one number where all tensors agree on it, and otherwise a list.
        merged: Sequence[Any] = rows[0]
        if len(rows) > 1:
            merged = [x[0] if len(set(x)) == 1 else [x[i] for i in which] for x in zip(*rows, strict=True)]
        terms = dict(zip(self.scalars, merged, strict=True))
        places = dict(lists)
        for call in self.calls:
            operands = [places[name] for name in call.operands]
            if call.each is not None:
                places[call.result] = _each(call.each, operands, terms, lists["param"][0])
            elif call.scalar is None:
                places[call.result] = _call(call, operands, None)
            else:
                places[call.result] = _call(call, operands, self._argument(call, terms[call.scalar]))
            del operands
            for name in call.frees:
                del places[name]

    def _argument(self, call: Call, scalar: Any) -> Any:
        """On a CPU torch would wrap a number in a tensor and convert that, for each tensor of the list."""
        alone = len(call.operands) == 1 and not isinstance(scalar, list)
        if self._on_cpu and alone and call.op in ("add", "mul", "div"):
            return torch.scalar_tensor(scalar, dtype=self.compute_dtype, device=CPU)
        return scalar

    def _run_packed(self, entries: Sequence[_Entry], scalars: Sequence[float]) -> None:
        columns = dict(zip(self.program.columns, zip(*entries, strict=True), strict=True))
        with torch._C._DisableAutocast():  # Its `cat` refuses the half precision that is not its own.
            wide = {name: [torch.cat(column).float()] for name, column in columns.items()}
        self._run(wide, [scalars], [0])
        sizes = [tensor.shape[0] for tensor in columns["param"]]
        for name in self.program.outputs:
            column = columns[name]
            torch._foreach_copy_(column, wide[name][0].to(column[0].dtype).split_with_sizes(sizes))

    def _run_widened(self, entries: Sequence[tuple[int, _Entry]], rows: Sequence[Sequence[float]]) -> None:
        wide: dict[str, list[Tensor]] = {}
        last_layout = None
        limit = piece_size(len(self.program.columns) + 1, torch.float32) if self._on_cpu else WIDENED_GPU
        for which, portion in _portions(entries, limit):
            columns = dict(zip(self.program.columns, zip(*portion, strict=True), strict=True))
            layout = [(tensor.shape, tensor.stride()) for tensor in columns["param"]]
            if layout != last_layout:  # The pieces of one tensor can use the same copies.
                wide.clear()
                for name, column in columns.items():
                    wide[name] = [torch.empty_like(tensor, dtype=torch.float32) for tensor in column]
                last_layout = layout
            for name, column in columns.items():
                torch._foreach_copy_(wide[name], column)
            self._run(wide, rows, which)
            for name in self.program.outputs:
                torch._foreach_copy_(columns[name], wide[name])


def _call(call: Call, operands: list[Sequence[Tensor]], scalar: Any) -> Sequence[Tensor]:
    function = getattr(torch, f"_foreach_{call.op}{'_' * call.in_place}")
    if scalar is None:
        result = function(*operands)
    elif call.op == "add" and isinstance(scalar, Tensor):  # Without alpha, torch would read it as a number.
        result = function(*operands, scalar, alpha=1)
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


def _portions(entries: Sequence[tuple[int, _Entry]], limit: int) -> Iterator[tuple[list[int], list[_Entry]]]:
    """The entries in parts of at most `limit` elements, each with its tensors' scalar rows."""
    rows: list[int] = []
    portion: list[_Entry] = []
    size = 0
    for row, entry in entries:
        for piece in pieces(entry, limit):
            if size + piece[0].numel() > limit and portion:
                yield rows, portion
                rows, portion, size = [], [], 0
            rows.append(row)
            portion.append(piece)
            size += piece[0].numel()
    if portion:
        yield rows, portion
