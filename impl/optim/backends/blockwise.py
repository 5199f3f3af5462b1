"""The loop and foreach for what torch has no calls for: encoded tensors, and sums in a fixed order.

Tensors are laid out as matrices with a row for each block. The graph is evaluated as it is written, one
rounded operation at a time, so a result depends on no layout or thread count and has the kernels' bits.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._nn import flatten_dense_tensors, unflatten_dense_tensors

from truestep.impl.compiler import eager, elementary_code, encodings
from truestep.impl.compiler.encodings import BLOCK
from truestep.impl.compiler.program import COMPENSATION, Program
from truestep.impl.optim.backends.base import Backend, Description, Lists, Scalars, totals_by_tensor
from truestep.impl.runtime import uploads
from truestep.impl.tensors import CPU, real

# The blocks that are worked on at once: for each thread of a CPU, and on a GPU.
_CPU_BLOCKS = 1 << 10
_GPU_BLOCKS = 1 << 16


def _sqrt(x: Tensor) -> Tensor:
    """torch's float32 root on a CPU may be a unit off."""
    return x.double().sqrt_().float() if x.is_cpu and x.dtype == torch.float32 else x.sqrt()


EXACT_OPERATIONS = {**eager.OPERATIONS, **elementary_code.IN_TORCH, "sqrt": _sqrt}


class _Span(NamedTuple):
    """Some blocks of one tensor."""

    tensor: int
    """Its index in the lists."""
    start: int | None
    """Its first block in the tensor, or None if it is all of that."""
    blocks: int
    first_block: int
    """The number of the first in the whole parameter, of which the tensor may be a shard."""
    length: int
    """In reals."""
    row: int
    """Of the scalars."""


class Blockwise(Backend):
    """Joins small tensors, so that the number of calls does not grow with theirs."""

    mixes_dtypes = True

    def __init__(self, program: Program, entries: Sequence[Description]) -> None:
        super().__init__(program, entries)
        self._entries, self._device = entries, entries[0].device
        self._blocks = [-(-entry.length // BLOCK) for entry in entries]
        self._dtypes = dict(zip(program.columns, (x.to_real() for x in entries[0].dtypes), strict=True))
        self._widths = dict.fromkeys(program.columns, BLOCK) | {COMPENSATION: 2 * BLOCK}
        """How many of a column's elements a block has."""
        self._widths |= {program.parts[key][1]: 2 for key, x in program.encodings.items() if x == "8bit"}
        self._inputs = [str(node.name) for node in program.nodes if node.op == "input"]
        spans = sum(2 + entry.length // (BLOCK * _GPU_BLOCKS) for entry in entries)
        uploads.reserve(self, self._device, spans * (128 + 8 * len(self.scalars)))

    def step(self, lists: Lists, scalars: Scalars) -> None:
        columns = self._columns(lists, lists, scalars)
        for pack in self._packs(columns, scalars, self._order(scalars)):
            new: dict[str, Tensor] = {}
            for key, values in self._evaluate(pack).items():
                new |= dict(zip(self.program.parts[key], self._encode(key, values, pack), strict=True))
            for name, stored in new.items():
                pack.write(name, stored, scalars.skip)
        for i in self._cut(scalars):
            for name in self.program.written:
                if not (tensor := real(lists[name][i])).is_contiguous():
                    tensor.copy_(columns[name][i].view(tensor.shape))

    def reduce(self, lists: Lists, scalars: Scalars) -> Tensor:
        read = [name for key in self._inputs for name in self.program.parts[key]]
        order = self._order(scalars)
        partials = [torch.empty((len(self.program.totals), 0), dtype=torch.float64, device=self._device)]
        for pack in self._packs(self._columns(lists, read, scalars), scalars, order):
            totals = []
            for name, values in self._evaluate(pack).items():
                if (op := self.program.totals[name]) == "amax":
                    totals.append(pack.padded_with(values, -math.inf).amax(1).double())
                else:
                    wide = pack.padded_with(values, 0).to(torch.float64, copy=True)
                    totals.append((wide if op == "sum" else wide.mul_(wide)).sum(1))
            partials.append(torch.stack(totals))
        counts = [self._blocks[scalars.present[i]] for i in order]
        places = sorted(range(len(order)), key=order.__getitem__)
        lengths, back = uploads.upload(torch.tensor([counts, places], device=CPU), self._device).unbind()
        return totals_by_tensor(self.program, torch.cat(partials, 1), lengths).index_select(1, back)

    def _limit(self) -> int:
        return _CPU_BLOCKS * torch.get_num_threads() if self._device.type == "cpu" else _GPU_BLOCKS

    def _order(self, scalars: Scalars) -> list[int]:
        """The tensors by their size, so that the small ones are joined and the large ones are not copied."""
        blocks = [self._blocks[place] for place in scalars.present]
        return sorted(range(len(blocks)), key=blocks.__getitem__)

    def _cut(self, scalars: Scalars) -> list[int]:
        """The tensors that have several spans."""
        limit = self._limit()
        return [i for i, place in enumerate(scalars.present) if self._blocks[place] > limit]

    def _columns(self, lists: Lists, names: Iterable[str], scalars: Scalars) -> Lists:
        """The tensors as reals. One that is cut is flattened, which copies it unless it is contiguous."""
        is_complex = self._entries[0].dtypes[0].is_complex
        columns = {name: list(map(real, lists[name]) if is_complex else lists[name]) for name in names}
        for i in self._cut(scalars):
            for column in columns.values():
                column[i] = column[i].contiguous().view(-1)
        return columns

    def _packs(self, columns: Lists, scalars: Scalars, order: Sequence[int]) -> Iterator["_Pack"]:
        rows = scalars.rows
        if not isinstance(rows, Tensor):
            rows = uploads.upload(torch.tensor(rows, dtype=self.compute_dtype, device=CPU), self._device)
        spans: list[_Span] = []
        room = limit = self._limit()
        for tensor in order:
            place = scalars.present[tensor]
            entry, count, row = self._entries[place], self._blocks[place], scalars.which[tensor]
            for start in range(0, count, limit):
                if (blocks := min(limit, count - start)) > room:
                    yield _Pack(spans, columns, self._widths, rows)
                    spans, room = [], limit
                length = min(blocks * BLOCK, entry.length - start * BLOCK)
                cut_at = start if count > limit else None
                spans.append(_Span(tensor, cut_at, blocks, entry.first_block + start, length, row))
                room -= blocks
        if spans:
            yield _Pack(spans, columns, self._widths, rows)

    def _evaluate(self, pack: "_Pack") -> dict[str, Tensor]:
        inputs = {key: self._decode(key, pack).to(self.compute_dtype) for key in self._inputs}
        new = eager.run(self.program, inputs, pack.scalars, EXACT_OPERATIONS)
        for key, node in self.program.outputs.items():
            if node.op == "input" and not self.program.totals:  # Another output may be about to replace it.
                new[key] = new[key].clone()
        return new

    def _decode(self, key: str, pack: "_Pack") -> Tensor:
        stored = list(map(pack.read, self.program.parts[key]))
        if len(stored) == 1:
            return stored[0]
        return (encodings.decode_compensated if key == "param" else encodings.decode_blocks)(*stored)

    def _encode(self, key: str, values: Tensor, pack: "_Pack") -> Sequence[Tensor]:
        program = self.program
        if (encoding := program.encodings.get(key)) == "8bit":
            values = pack.padded_with(values, 0)
        dtype, noise = self._dtypes[program.parts[key][0]], pack.noise if program.is_noisy else None
        return encodings.encode(encoding, values, dtype, noise, [*program.parts].index(key))


class _Pack:
    """Spans that are worked on together. Each is padded to whole blocks."""

    def __init__(self, spans: list[_Span], columns: Lists, widths: Mapping[str, int], rows: Tensor) -> None:
        self._spans, self._columns, self._widths, self._device = spans, columns, widths, rows.device
        self._size = sum(span.blocks for span in spans)
        self._gaps = [-span.length % BLOCK for span in spans]
        self._parts: dict[str, tuple[list[Tensor], list[Tensor]]] = {}
        self.scalars = rows[spans[0].row].unbind()
        if any(span.row != spans[0].row for span in spans):
            self.scalars = rows[self._by_block([span.row for span in spans])].movedim(2, 0).unbind()

    @functools.cached_property
    def noise(self) -> encodings.Noise:
        offsets = [span.first_block - start for span, start in zip(self._spans, self._starts, strict=False)]
        return encodings.Noise(self.scalars[-1], self._numbered(self._size) + self._by_block(offsets))

    def padded_with(self, values: Tensor, neutral: float) -> Tensor:
        return values.masked_fill(self._is_padding, neutral) if any(self._gaps) else values

    def read(self, name: str) -> Tensor:
        """A view of the column, if it can be."""
        with torch._C._DisableAutocast():  # Its `cat` refuses the half precision that is not its own.
            flat: Tensor = flatten_dense_tensors(self._parts_of(name)[1])
        return flat.view(self._size, self._widths[name])

    def write(self, name: str, stored: Tensor, skip: Tensor | None) -> None:
        if skip is not None:
            stored = torch.where(skip, self.read(name), stored)
        parts, with_padding = self._parts_of(name)
        new = unflatten_dense_tensors(stored.view(-1), with_padding)
        torch._foreach_copy_(parts, new if len(new) == len(parts) else new[::2])

    def _parts_of(self, name: str) -> tuple[list[Tensor], list[Tensor]]:
        """The spans' tensors, and the same with each one's padding after it."""
        if name not in self._parts:
            width, column = self._widths[name], self._columns[name]
            with_padding = parts = [
                column[i] if start is None else column[i][start * width : (start + blocks) * width]
                for i, start, blocks, *_ in self._spans
            ]
            if width >= BLOCK and any(self._gaps):  # Scales have no gaps.
                zeros = {gap: parts[0].new_zeros(gap * width // BLOCK) for gap in set(self._gaps)}
                with_padding = [
                    *itertools.chain(*zip(parts, map(zeros.__getitem__, self._gaps), strict=True))
                ]
            self._parts[name] = parts, with_padding
        return self._parts[name]

    @functools.cached_property
    def _starts(self) -> list[int]:
        """The pack's row at which each span begins."""
        return [0, *itertools.accumulate(span.blocks for span in self._spans)]

    @functools.cached_property
    def _is_padding(self) -> Tensor:
        ends = [start * BLOCK + span.length for span, start in zip(self._spans, self._starts, strict=False)]
        left = self._by_block(ends) - self._numbered(self._size) * BLOCK
        return self._numbered(BLOCK).T.ge(left)

    def _numbered(self, count: int) -> Tensor:
        return torch.arange(count, device=self._device).unsqueeze(1)

    def _by_block(self, values: Sequence[int]) -> Any:
        """From a number for each span, a column with one for each block. One span's stays a number."""
        if len(values) == 1:
            return values[0]
        table = torch.tensor([values, [span.blocks for span in self._spans]], device=CPU)
        numbers, counts = uploads.upload(table, self._device).unbind()
        return numbers.repeat_interleave(counts, output_size=self._size).unsqueeze(1)
