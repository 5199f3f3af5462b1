"""What the two fused back ends share: one table that describes every tensor to one kernel call."""

import abc
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.impl.compiler.program import Program
from truestep.impl.errors import StepRefused
from truestep.impl.optim.backends.base import Backend, Description, Lists, Scalars, totals_by_tensor
from truestep.impl.runtime import uploads
from truestep.impl.tensors import COMPUTE_DTYPE, has_memory, is_flat

Table = NDArray[np.void]
"""A row for each tensor: its addresses, its length in reals, its first block and its scalars. Blocks are
numbered through all rows, and none spans two tensors. A row whose tensor has no gradient keeps its blocks,
and has no length in that step. If rounding is stochastic, a row ends in the number that its first 64
elements have among those of the whole parameter."""


class Launch(Protocol):
    def __call__(self, scalars: Tensor | None = None, skip: Tensor | None = None) -> Tensor | None:
        """Run the kernel on what its table holds, with any `scalars` in place of the table's.

        A pass that only reads gives a float64 row for each of its totals, with a column for each block.
        """


class Fused(Backend):
    """Steps all flat tensors in one call, and any other through dense copies and the same kernel."""

    block: int
    """Elements in a block."""

    def __init__(self, program: Program, entries: Sequence[Description]) -> None:
        super().__init__(program, entries)
        self.dtype, self.device = entries[0].dtypes[0].to_real(), entries[0].device
        dtypes = [dtype.to_real() for dtype in entries[0].dtypes]
        self.dtypes = dtypes if len(set(dtypes)) > 1 else dtypes[:1]
        """Of each column, or of them all."""
        self.kernels = [functools.partial(self.source, program, *self.dtypes)]
        self._entries = entries
        self._staged = {i for i, entry in enumerate(entries) if entry.length and not entry.flat}
        self.table = self._tabulate(entries)
        launch = self.bind(self.table)
        self.lengths = self.table["numel"].copy()
        """Of the rows, in a step where all have a gradient."""
        idle = not (self.lengths.any() or program.totals)
        self.launch: Launch = (lambda scalars=None, skip=None: None) if idle else launch
        """Steps what `table` holds now."""
        if program.totals:
            counts = self.blocks(self.table)
            self._block_counts = uploads.upload(torch.from_numpy(counts), self.device)
            self._blocks_are_tensors = bool((counts == 1).all())

    @staticmethod
    def describe(program: Program, tensors: Sequence[Tensor]) -> Description:
        if wrappers := [type(tensor).__name__ for tensor in tensors if not has_memory(tensor)]:
            raise StepRefused(
                f"fused=True needs tensors with memory of their own, and a {wrappers[0]} here has none. "
                "Leave out fused=True."
            )
        device, dtypes, length, *_ = Backend.describe(program, tensors)
        if program.encodings:  # An element's place in memory must be its place in the parameter.
            flat = all(map(Tensor.is_contiguous, tensors))
        else:
            flat = is_flat(tensors[: len(program.parts)])
        return Description(device, dtypes, length, tuple(map(Tensor.data_ptr, tensors)), flat)

    @staticmethod
    @abc.abstractmethod
    def source(program: Program, *dtypes: torch.dtype) -> str:
        """The kernel's code for columns of these real dtypes. One stands for them all."""

    @abc.abstractmethod
    def bind(self, table: Table) -> Launch:
        """Build the kernel for `table`."""

    def blocks(self, table: Table) -> NDArray[np.int64]:
        """How many blocks each row has."""
        counts: NDArray[np.int64] = (table["numel"] + self.block - 1) // self.block
        return counts

    def prepare(self, lists: Lists) -> Lists:
        if any(not grad.data_ptr() and grad.numel() for grad in lists["grad"]):
            raise StepRefused("A gradient's memory has been freed. Set .grad to None, or compute it again.")
        return lists

    def step(self, lists: Lists, scalars: Scalars) -> None:
        on_device = self._fill_table(lists, scalars)
        self.launch(on_device, scalars.skip)
        for i, place in enumerate(scalars.present if self._staged else ()):
            if place in self._staged:
                tensors = [column[i] for column in lists.values()]
                dense, _ = self._launch_on_copies(tensors, place, on_device, scalars.skip)
                for name, original, copy in zip(self.program.columns, tensors, dense, strict=True):
                    if copy is not original and name in self.program.written:
                        original.copy_(copy)
        torch.autograd.graph.increment_version(lists["param"])  # It cannot see a write through a pointer.

    def reduce(self, lists: Lists, scalars: Scalars) -> Tensor:
        on_device = self._fill_table(lists, scalars)
        totals = self.reduce_table(on_device)
        if len(scalars.present) < len(self.table):
            present = torch.from_numpy(np.array(scalars.present))
            totals = totals[:, uploads.upload(present, self.device)]
        for i, place in enumerate(scalars.present if self._staged else ()):
            if place in self._staged:
                _, partials = self._launch_on_copies([x[i] for x in lists.values()], place, on_device, None)
                assert partials is not None
                count = self._block_counts.new_full((1,), partials.shape[1])
                totals[:, i : i + 1] = totals_by_tensor(self.program, partials, count)
        return totals

    def reduce_table(self, scalars: Tensor | None = None) -> Tensor:
        """The totals of what `table` holds now, with a column for each row. The next call may reuse them."""
        partials = self.launch(scalars)
        assert partials is not None
        if self._blocks_are_tensors:
            return partials
        return totals_by_tensor(self.program, partials, self._block_counts)

    def _fill_table(self, lists: Lists, scalars: Scalars) -> Tensor | None:
        """Gives the scalars of each of the table's rows, if they are on the device."""
        table, rows, present = self.table, scalars.rows, np.array(scalars.present)
        table["numel"] = 0
        table["numel"][present] = self.lengths[present]
        table["address"][present, 1] = list(map(Tensor.data_ptr, lists["grad"]))
        if not isinstance(rows, Tensor):
            table["scalars"][present] = np.array(rows)[scalars.which]
            return None
        if len(rows) == len(table):
            return rows
        source = np.zeros(len(table), np.int64)
        source[present] = scalars.which
        return rows[uploads.upload(torch.from_numpy(source), self.device)]

    def _launch_on_copies(
        self, tensors: Sequence[Tensor], place: int, scalars: Tensor | None, skip: Tensor | None
    ) -> tuple[list[Tensor], Tensor | None]:
        """Gives the dense tensors that the kernel ran on, and what the launch gave."""
        if self.program.encodings:
            dense = [tensor.contiguous() for tensor in tensors]
        else:
            param = tensors[0] if is_flat(tensors[:1]) else tensors[0].contiguous()
            dense = [param]
            for x in tensors[1:]:
                dense.append(x if is_flat([param, x]) else torch.empty_like(param, dtype=x.dtype).copy_(x))
        table = self._tabulate(
            [self.describe(self.program, dense)._replace(shard=self._entries[place].shard)]
        )
        table["scalars"] = self.table["scalars"][place]
        return dense, self.bind(table)(None if scalars is None else scalars[place : place + 1], skip)

    def _tabulate(self, entries: Sequence[Description]) -> Table:
        """An entry that is not flat gets a row of no length."""
        table = np.zeros(len(entries), row_type(self.program, self.dtype))
        table["address"] = [entry.addresses for entry in entries]
        table["numel"] = [entry.length if entry.flat else 0 for entry in entries]
        table["first_block"][1:] = np.cumsum(self.blocks(table))[:-1]
        if self.program.is_noisy:
            table["shard_start"] = [entry.first_block for entry in entries]
        return table


def is_plain(program: Program, dtypes: Sequence[torch.dtype]) -> bool:
    """Whether the templates named kernel serve, which take one dtype rounded to nearest and no totals."""
    return len(set(dtypes)) == 1 and not (program.encodings or program.totals)


class Operand(NamedTuple):
    """For a template: how the parameter, the gradient or a tensor of the state is stored."""

    key: str
    columns: tuple[str, ...]
    dtype: str
    encoding: str | None
    number: int
    """Its column in the formula of the noise."""
    is_read: bool
    is_written: bool


def operands(program: Program, dtypes: Sequence[torch.dtype]) -> list[Operand]:
    """`dtypes` are those of the columns, or one for them all."""
    names = dict(zip(program.columns, itertools.cycle(str(x).removeprefix("torch.") for x in dtypes)))
    read = {node.name for node in program.nodes if node.op == "input"}
    return [
        Operand(
            key, parts, names[parts[0]], program.encodings.get(key), i, key in read, key in program.outputs
        )
        for i, (key, parts) in enumerate(program.parts.items())
    ]


@functools.cache
def row_type(program: Program, dtype: torch.dtype, scalars: int | None = None) -> np.dtype[np.void]:
    """The layout of a table's row, padded as a C struct is. It has the program's scalars, or that many."""
    scalars = len(program.scalars) if scalars is None else scalars
    fields = [
        ("address", "i8", (len(program.columns),)),
        ("numel", "i8", ()),
        ("first_block", "i8", ()),
        ("scalars", f"f{COMPUTE_DTYPE[dtype].itemsize}", (scalars,)),
    ]
    if program.is_noisy:
        fields.append(("shard_start", "i8", ()))
    return np.dtype(fields, align=True)
