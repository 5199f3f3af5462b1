"""The loop and foreach for what torch has no calls for: encoded tensors, and sums in a fixed order.

Tensors are laid out as matrices with a row for each block. The graph is evaluated as it is written, one
rounded operation at a time, so a result depends on no layout or thread count and has the kernels' bits.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from truestep.impl.compiler import eager, encodings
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


_OPERATIONS = {**eager.OPERATIONS, "sqrt": _sqrt}


class _Span(NamedTuple):
    """Some blocks of one tensor."""

    tensor: int
    """Its index in the lists."""
    start: int
    blocks: int
    first_block: int
    """The number of the first in the whole parameter, of which the tensor may be a shard."""
    length: int
    """In reals."""


class Blockwise(Backend):
    """Takes one tensor at a time."""

    mixes_dtypes = True
    joins_tensors: ClassVar[bool] = False

    def __init__(self, program: Program, entries: Sequence[Description]) -> None:
        super().__init__(program, entries)
        self._entries, self._device = entries, entries[0].device
        self._dtypes = dict(zip(program.columns, (x.to_real() for x in entries[0].dtypes), strict=True))
        self._widths = dict.fromkeys(program.columns, BLOCK) | {COMPENSATION: 2 * BLOCK}
        """How many of a column's elements a block has."""
        self._widths |= {program.parts[key][1]: 2 for key, x in program.encodings.items() if x == "8bit"}
        self._inputs = [str(node.name) for node in program.nodes if node.op == "input"]
        spans = sum(2 + entry.length // (BLOCK * _GPU_BLOCKS) for entry in entries)
        uploads.reserve(self, self._device, spans * (128 + 8 * len(self.scalars)))

    def step(self, lists: Lists, scalars: Scalars) -> None:
        """A tensor that is not contiguous is stepped as a copy."""
        columns = {name: [real(x.contiguous()).view(-1) for x in column] for name, column in lists.items()}
        for pack in self._packs(columns, scalars):
            new: dict[str, Tensor] = {}
            for key, values in self._evaluate(pack).items():
                new |= dict(zip(self.program.parts[key], self._encode(key, values, pack), strict=True))
            for name, stored in new.items():
                pack.write(name, stored, scalars.skip)
        for name in self.program.written:
            for tensor, flat in zip(lists[name], columns[name], strict=True):
                if not tensor.is_contiguous():
                    real(tensor).copy_(flat.view(real(tensor).shape))

    def reduce(self, lists: Lists, scalars: Scalars) -> Tensor:
        read = (name for key in self._inputs for name in self.program.parts[key])
        columns = {name: [real(x).reshape(-1) for x in lists[name]] for name in read}
        partials = [torch.empty((len(self.program.totals), 0), dtype=torch.float64, device=self._device)]
        for pack in self._packs(columns, scalars):
            totals = []
            for name, values in self._evaluate(pack).items():
                if (op := self.program.totals[name]) == "amax":
                    totals.append(pack.padded_with(values, -math.inf).amax(1).double())
                else:
                    wide = pack.padded_with(values, 0).double()
                    totals.append((wide if op == "sum" else wide * wide).sum(1))
            partials.append(torch.stack(totals))
        counts = [-(-self._entries[i].length // BLOCK) for i in scalars.present]
        lengths = uploads.upload(torch.tensor(counts, device=CPU), self._device)
        return totals_by_tensor(self.program, torch.cat(partials, 1), lengths)

    def _packs(self, columns: Lists, scalars: Scalars) -> Iterator["_Pack"]:
        rows = scalars.rows
        if not isinstance(rows, Tensor):
            rows = uploads.upload(torch.tensor(rows, dtype=self.compute_dtype, device=CPU), self._device)
        limit = _CPU_BLOCKS * torch.get_num_threads() if self._device.type == "cpu" else _GPU_BLOCKS
        spans: list[_Span] = []
        room = limit
        for tensor, place in enumerate(scalars.present):
            entry = self._entries[place]
            for start in range(0, count := -(-entry.length // BLOCK), limit):
                blocks = min(limit, count - start)
                if spans and (blocks > room or not self.joins_tensors):
                    yield _Pack(spans, columns, self._widths, rows, scalars.which)
                    spans, room = [], limit
                length = min(blocks * BLOCK, entry.length - start * BLOCK)
                spans.append(_Span(tensor, start, blocks, entry.first_block + start, length))
                room -= blocks
        if spans:
            yield _Pack(spans, columns, self._widths, rows, scalars.which)

    def _evaluate(self, pack: "_Pack") -> dict[str, Tensor]:
        inputs = {key: self._decode(key, pack).to(self.compute_dtype) for key in self._inputs}
        new = eager.run(self.program, inputs, pack.scalars, _OPERATIONS)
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
        if (encoding := self.program.encodings.get(key)) is None:
            return [values.to(self._dtypes[key])]
        if encoding == "kahan":
            return encodings.encode_compensated(values.float(), self._dtypes[key])
        noise = pack.noise().of([*self.program.parts].index(key))
        if encoding == "8bit":
            return encodings.encode_blocks(pack.padded_with(values.float(), 0), noise)
        return [encodings.encode_stochastic(values.float(), self._dtypes[key], noise)]


class BlockwiseForeach(Blockwise):
    """Joins tensors, so that the number of calls does not grow with theirs."""

    joins_tensors = True


class _Pack:
    """Spans that are worked on together. Each is padded to whole blocks."""

    def __init__(
        self,
        spans: list[_Span],
        columns: Lists,
        widths: Mapping[str, int],
        rows: Tensor,
        which: Sequence[int],
    ) -> None:
        self._spans, self._columns, self._widths = spans, columns, widths
        self._noise: encodings.Noise | None = None
        self._size = size = sum(span.blocks for span in spans)
        self._padded = any(span.length % BLOCK for span in spans)
        # Of each block: its number, how many places its span has from there on, and its scalars.
        index = torch.arange(size, device=rows.device).unsqueeze(1)
        if len(spans) == 1:
            first, length, scalars = spans[0].first_block, spans[0].length, rows[which[spans[0].tensor]]
        else:
            facts = [(x.blocks, x.first_block, x.length, which[x.tensor]) for x in spans]
            table = uploads.upload(torch.tensor(facts, device=CPU), rows.device)
            counts = table[:, 0]
            table = torch.cat([table, (counts.cumsum(0) - counts).unsqueeze(1)], 1)
            _, first, length, row, start = table.repeat_interleave(counts, 0, output_size=size).split(1, 1)
            index, scalars = index - start, rows[row].movedim(2, 0)
        self._blocks, self._left = first + index, length - index * BLOCK
        self.scalars = scalars.unbind()

    def noise(self) -> encodings.Noise:
        self._noise = self._noise or encodings.Noise(self.scalars[-1], self._blocks)
        return self._noise

    def padded_with(self, values: Tensor, neutral: float) -> Tensor:
        if not self._padded:
            return values
        return values.masked_fill(torch.arange(BLOCK, device=values.device) >= self._left, neutral)

    def read(self, name: str) -> Tensor:
        """A view of the column, if it can be."""
        width, parts = self._widths[name], self._parts(name)
        if self._padded:
            zeros = parts[0].new_zeros(width)
            parts = [x for part in parts for x in (part, zeros[: -len(part) % width])]
        with torch._C._DisableAutocast():  # Its `cat` refuses the half precision that is not its own.
            return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(self._size, width)

    def write(self, name: str, stored: Tensor, skip: Tensor | None) -> None:
        if skip is not None:
            stored = torch.where(skip, self.read(name), stored)
        width, parts = self._widths[name], self._parts(name)
        sizes = [x for part in parts for x in (len(part), -len(part) % width)]
        torch._foreach_copy_(parts, stored.view(-1).split_with_sizes(sizes)[::2])

    def _parts(self, name: str) -> list[Tensor]:
        width, column = self._widths[name], self._columns[name]
        return [column[x.tensor][x.start * width : (x.start + x.blocks) * width] for x in self._spans]
