"""Steps shards that a back end cannot take as they are, through copies that are laid out as the whole is."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from truestep.impl.compiler.encodings import BLOCK
from truestep.impl.compiler.program import COMPENSATION, Program
from truestep.impl.optim.backends.base import Backend, Description, Lists, Scalars
from truestep.impl.optim.step.sharding import Shard, blocks_shape, own_indices
from truestep.impl.tensors import real

PORTION = 1 << 24
"""The places that are copied at once, unless one parameter has more."""
_ALIGNMENT = 64
"""In bytes. A multiple of every dtype's size."""

_Box = tuple[slice, ...]


class _Window(NamedTuple):
    """Consecutive rows of a whole tensor, after `padding` zeros that make them start where a block does."""

    first_block: int
    padding: int
    shape: tuple[int, ...]
    boxes: list[tuple[_Box, _Box]]
    """The pieces of this rank's part: where each is in that, and where in the rows."""

    @classmethod
    def around(cls, shard: Shard, shape: Sequence[int], *, whole: bool) -> "_Window":
        """For a tensor of `shape` that is spread as the shard's parameter is."""
        indices = own_indices(shard.mesh, shard.placements, shape)
        rows = [range(shape[0])] if whole else indices[0]
        start, stop = min((x.start for x in rows), default=0), max((x.stop for x in rows), default=0)
        indices[0] = [range(x.start - start, x.stop - start) for x in indices[0]]
        boxes = [
            (tuple(own for own, _ in box), tuple(placed for _, placed in box))
            for box in itertools.product(*map(_slices, indices))
        ]
        return cls(*divmod(start * math.prod(shape[1:]), BLOCK), (stop - start, *shape[1:]), boxes)

    @property
    def length(self) -> int:
        return self.padding + math.prod(self.shape)

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return (self.length,) if self.padding else self.shape

    def in_pairs(self) -> "_Window":
        """For a tensor that has two bytes for each element."""
        return self._replace(padding=2 * self.padding, shape=(*self.shape, 2))


def _slices(runs: Sequence[range]) -> list[tuple[slice, slice]]:
    ends = itertools.accumulate(map(len, runs))
    return [(slice(end - len(x), end), slice(x.start, x.stop)) for x, end in zip(runs, ends, strict=True)]


class Placed(Backend):
    """Gives each element the noise of its place, without communication.

    A shard is copied into the rows of the whole that it touches. Other ranks' elements there are zeros, and
    their results are dropped. So the program may have no reduction, and no block that a shard cuts.
    """

    gathers: ClassVar[bool] = False

    def __init__(
        self,
        program: Program,
        entries: Sequence[Description],
        kind: type[Backend],
        lower: Callable[[Program, Sequence[Description]], Backend],
    ) -> None:
        super().__init__(program, entries)
        self._kind, self._lower, self._device = kind, lower, entries[0].device
        self._shards = shards = [entry.shard for entry in entries if entry.shard]
        self._windows = [_Window.around(x, x.shape, whole=self.gathers) for x in shards]
        scales = [program.parts[key][1] for key, encoding in program.encodings.items() if encoding == "8bit"]
        others = (*scales, *program.per_tensor_keys)
        self._copied = {name: self._windows for name in program.columns if name not in others}
        """The windows of each column that is sharded. Every rank has all of the other columns."""
        if scales and shards[0].whole_blocks:
            of_blocks = [_Window.around(x, blocks_shape(x.shape), whole=self.gathers) for x in shards]
            self._copied |= {key: [x._replace(padding=0).in_pairs() for x in of_blocks] for key in scales}
        if COMPENSATION in self._copied:
            self._copied[COMPENSATION] = [x.in_pairs() for x in self._windows]

        # This one is never run. It builds the kernels, so that a failure comes before any change.
        sizes = (x.length for x in self._windows)
        unplaced = [x._replace(length=n, flat=False, shard=None) for x, n in zip(entries, sizes, strict=True)]
        self._unplaced = lower(program, unplaced)
        self.scalars, self.kernels = self._unplaced.scalars, self._unplaced.kernels

    def step(self, lists: Lists, scalars: Scalars) -> None:
        for portion in self._portions(scalars.present):
            rows, which, present = scalars.rows, scalars.which[portion], scalars.present[portion]
            if isinstance(rows, Tensor):
                rows, which = rows[portion], range(len(present))
            own = {name: column[portion] for name, column in lists.items()}
            self._step_portion(own, present, Scalars(rows, which, range(len(present)), scalars.skip))

    def _portions(self, present: Sequence[int]) -> Iterator[slice]:
        start = size = 0
        for i, place in enumerate(present):
            length = self._windows[place].length
            if size + length > PORTION and size:
                yield slice(start, i)
                start, size = i, 0
            size += length
        yield slice(start, len(present))

    def _step_portion(self, lists: Lists, present: Sequence[int], scalars: Scalars) -> None:
        memory, copies = self._zeros(lists, present)
        views = {name: self._views(name, lists[name], copies[name], present) for name in self._copied}
        for own, placed in views.values():
            if own:
                torch._foreach_copy_(placed, own)
        # Every byte is zero on all ranks but one, so the sum of the words has the bits of the whole.
        for group in self._shards[0].groups if self.gathers and len(memory) else ():
            dist.all_reduce(memory.view(torch.int32), group=group)

        columns = {name: copies.get(name, column) for name, column in lists.items()}
        entries = [self._kind.describe(self.program, x) for x in zip(*columns.values(), strict=True)]
        for i, place in enumerate(() if self.gathers else present):
            shard = self._shards[place]._replace(first_block=self._windows[place].first_block)
            entries[i] = entries[i]._replace(shard=shard)
        self._lower(self.program, entries).step(columns, scalars)

        for name, (own, placed) in views.items():
            if own and name in self.program.written:
                torch._foreach_copy_(own, placed)

    def _zeros(self, lists: Lists, present: Sequence[int]) -> tuple[Tensor, dict[str, Sequence[Tensor]]]:
        """One piece of memory, and in it a tensor for each window of each column."""
        dtypes = {name: lists[name][0].dtype.to_real() for name in self._copied}
        shapes = {name: [windows[i].padded_shape for i in present] for name, windows in self._copied.items()}
        sizes = (math.prod(x) * dtypes[name].itemsize for name in shapes for x in shapes[name])
        spaced = [x for size in sizes for x in (size, -size % _ALIGNMENT)]
        memory = torch.zeros(sum(spaced), dtype=torch.uint8, device=self._device)
        pieces = iter(memory.split_with_sizes(spaced)[::2])
        return memory, {
            name: [next(pieces).view(dtypes[name]).view(x) for x in shapes[name]] for name in shapes
        }

    def _views(
        self, name: str, parts: Sequence[Tensor], copies: Sequence[Tensor], present: Sequence[int]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Of the same elements of a column, in this rank's parts and in their copies."""
        own, placed = [], []
        for part, copy, place in zip(parts, copies, present, strict=True):
            window = self._copied[name][place]
            rows = copy[window.padding :].view(window.shape) if window.padding else copy
            own += [real(part)[box] for box, _ in window.boxes]
            placed += [rows[box] for _, box in window.boxes]
        return own, placed


class Gathered(Placed):
    """Every rank steps the whole and keeps its part: for 8-bit blocks that shards cut, and for matrices.

    A portion takes one collective for each dimension of the mesh that shards it, and reductions take none.
    """

    gathers = True
