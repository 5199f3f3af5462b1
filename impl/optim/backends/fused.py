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
from truestep.impl.optim.backends.base import Backend, Lists, Scalars
from truestep.impl.optim.backends.fingerprint import Fingerprint, NativeFingerprint
from truestep.impl.runtime import dlpack
from truestep.impl.tensors import COMPUTE_DTYPE, has_memory, is_flat

Table = NDArray[np.void]
"""A row for each tensor: its addresses, its length in reals, its first block and its scalars. Blocks are
numbered through all rows, and none spans two tensors."""


class Launch(Protocol):
    def __call__(self, scalars: Tensor | None = None, skip: Tensor | None = None) -> None:
        """Run the kernel on what its table holds, with any `scalars` in place of the table's."""


class Fused(Backend):
    """Steps all flat tensors in one call, and any other through dense copies and the same kernel."""

    fingerprint = NativeFingerprint
    grad_fingerprint = Fingerprint  # `prepare` reads their addresses anyway.

    block: ClassVar[int]
    """Elements in a block."""

    def __init__(self, program: Program, lists: Lists) -> None:
        super().__init__(program, lists)
        entries = list(zip(*lists.values(), strict=True))
        for column in lists.values():
            if wrappers := [type(tensor).__name__ for tensor in column if not has_memory(tensor)]:
                raise StepRefused(
                    f"fused=True needs tensors with memory of their own, and a {wrappers[0]} here has none. "
                    "Leave out fused=True."
                )
        self.dtype = lists["param"][0].dtype.to_real()
        self.device = lists["param"][0].device
        flat = np.array([is_flat(entry) for entry in entries])
        filled = np.array([entry[0].numel() > 0 for entry in entries])
        self._filled = np.count_nonzero(filled)
        self._any_direct = bool((flat & filled).any())
        self._staged: list[int] = np.flatnonzero(~flat & filled).tolist()
        self._table = self._tabulate(entries, flat)
        self._grad_addresses = self._table["address"][:, program.columns.index("grad")]
        self._reader = dlpack.Reader()
        self._launch = self.bind(self._table)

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
        addresses = self._reader.addresses(lists["grad"])
        if np.count_nonzero(addresses) < self._filled:
            raise StepRefused("A gradient's memory has been freed. Set .grad to None, or compute it again.")
        self._grad_addresses[:] = addresses
        return lists

    def step(self, lists: Lists, scalars: Scalars) -> None:
        rows = scalars.rows
        on_device = rows if isinstance(rows, Tensor) else None
        if on_device is None:
            self._table["scalars"] = np.array(rows) if len(rows) == 1 else np.array(rows)[scalars.which]
        if self._any_direct:
            self._launch(on_device, scalars.skip)
        for i in self._staged:
            self._step_copies([column[i] for column in lists.values()], i, scalars)
        torch.autograd.graph.increment_version(lists["param"])  # It cannot see a write through a pointer.

    def _step_copies(self, tensors: Sequence[Tensor], i: int, scalars: Scalars) -> None:
        param = tensors[0]
        if not is_flat([param]):
            param = param.contiguous()
        dense = [
            param,
            *(x if is_flat([param, x]) else torch.empty_like(param).copy_(x) for x in tensors[1:]),
        ]
        table = self._tabulate([dense], np.array([True]))
        table["scalars"] = self._table["scalars"][i]
        self.bind(table)(scalars.rows[i : i + 1] if isinstance(scalars.rows, Tensor) else None, scalars.skip)
        for name, original, copy in zip(self.program.columns, tensors, dense, strict=True):
            if copy is not original and name in self.program.outputs:
                original.copy_(copy)

    def _tabulate(self, entries: Sequence[Sequence[Tensor]], flat: NDArray[np.bool_]) -> Table:
        """An entry that is not flat gets a row of no length."""
        table = np.zeros(len(entries), row_type(self.program, self.dtype))
        table["address"] = [list(map(Tensor.data_ptr, entry)) for entry in entries]
        table["numel"] = flat * [entry[0].nbytes // self.dtype.itemsize for entry in entries]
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
