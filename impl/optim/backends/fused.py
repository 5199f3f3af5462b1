"""What the two fused back ends share: one table that describes every tensor to one kernel call."""

import abc
import functools
from collections.abc import Sequence
from typing import ClassVar, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.impl.compiler.tracing import Program
from truestep.impl.errors import StepRefused
from truestep.impl.optim.backends.base import Backend, Description, Lists, Scalars
from truestep.impl.runtime import uploads
from truestep.impl.tensors import COMPUTE_DTYPE, has_memory, is_flat

Table = NDArray[np.void]
"""A row for each tensor: its addresses, its length in reals, its first block and its scalars. Blocks are
numbered through all rows, and none spans two tensors. A row whose tensor has no gradient keeps its blocks,
and has no length in that step."""


class Launch(Protocol):
    def __call__(self, scalars: Tensor | None = None, skip: Tensor | None = None) -> None:
        """Run the kernel on what its table holds, with any `scalars` in place of the table's."""


class Fused(Backend):
    """Steps all flat tensors in one call, and any other through dense copies and the same kernel."""

    block: ClassVar[int]
    """Elements in a block."""

    def __init__(self, program: Program, entries: Sequence[Description]) -> None:
        super().__init__(program, entries)
        self.dtype, self.device = entries[0].dtypes[0].to_real(), entries[0].device
        self._staged = {i for i, entry in enumerate(entries) if entry.length and not entry.flat}
        self.table = self._tabulate(entries)
        launch = self.bind(self.table)
        self.lengths = self.table["numel"].copy()
        """Of the rows, in a step where all have a gradient."""
        self.launch: Launch = launch if self.lengths.any() else lambda scalars=None, skip=None: None
        """Steps what `table` holds now."""

    @staticmethod
    def describe(tensors: Sequence[Tensor]) -> Description:
        if wrappers := [type(tensor).__name__ for tensor in tensors if not has_memory(tensor)]:
            raise StepRefused(
                f"fused=True needs tensors with memory of their own, and a {wrappers[0]} here has none. "
                "Leave out fused=True."
            )
        device, dtypes, length, *_ = Backend.describe(tensors)
        return Description(device, dtypes, length, tuple(map(Tensor.data_ptr, tensors)), is_flat(tensors))

    @staticmethod
    @abc.abstractmethod
    def source(program: Program, dtype: torch.dtype) -> str:
        """The kernel's code for tensors of the real `dtype`."""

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
        table, rows, present = self.table, scalars.rows, np.array(scalars.present)
        table["numel"] = 0
        table["numel"][present] = self.lengths[present]
        table["address"][present, 1] = list(map(Tensor.data_ptr, lists["grad"]))
        on_device = None
        if not isinstance(rows, Tensor):
            table["scalars"][present] = np.array(rows)[scalars.which]
        elif len(rows) == len(table):
            on_device = rows
        else:
            source = np.zeros(len(table), np.int64)
            source[present] = scalars.which
            on_device = rows[uploads.upload(torch.from_numpy(source), self.device)]
        self.launch(on_device, scalars.skip)
        for i, place in enumerate(scalars.present if self._staged else ()):
            if place in self._staged:
                own = None if on_device is None else on_device[place : place + 1]
                self._step_copies([column[i] for column in lists.values()], place, own, scalars.skip)
        torch.autograd.graph.increment_version(lists["param"])  # It cannot see a write through a pointer.

    def _step_copies(
        self, tensors: Sequence[Tensor], place: int, scalars: Tensor | None, skip: Tensor | None
    ) -> None:
        param = tensors[0]
        if not is_flat([param]):
            param = param.contiguous()
        dense = [
            param,
            *(x if is_flat([param, x]) else torch.empty_like(param).copy_(x) for x in tensors[1:]),
        ]
        table = self._tabulate([self.describe(dense)])
        table["scalars"] = self.table["scalars"][place]
        self.bind(table)(scalars, skip)
        for name, original, copy in zip(self.program.columns, tensors, dense, strict=True):
            if copy is not original and name in self.program.outputs:
                original.copy_(copy)

    def _tabulate(self, entries: Sequence[Description]) -> Table:
        """An entry that is not flat gets a row of no length."""
        table = np.zeros(len(entries), row_type(self.program, self.dtype))
        table["address"] = [entry.addresses for entry in entries]
        table["numel"] = [entry.length if entry.flat else 0 for entry in entries]
        table["first_block"][1:] = np.cumsum(self.blocks(table))[:-1]
        return table


@functools.cache
def row_type(program: Program, dtype: torch.dtype) -> np.dtype[np.void]:
    """The layout of a table's row, padded as a C struct is."""
    fields = [
        ("address", "i8", (len(program.columns),)),
        ("numel", "i8", ()),
        ("first_block", "i8", ()),
        ("scalars", f"f{COMPUTE_DTYPE[dtype].itemsize}", (len(program.scalars),)),
    ]
    return np.dtype(fields, align=True)
