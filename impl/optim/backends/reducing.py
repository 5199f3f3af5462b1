"""Steps a program that has reductions, as passes of another back end."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.impl.compiler import eager, passes
from truestep.impl.compiler.graph import Node, in_order
from truestep.impl.compiler.program import Program
from truestep.impl.optim.backends.base import Backend, Description, Lists, Scalars
from truestep.impl.optim.backends.fused import Fused, row_type
from truestep.impl.optim.backends.loop import Loop
from truestep.impl.runtime import uploads
from truestep.impl.tensors import CPU, has_memory


class Reducing(Backend):
    """Between passes, the values that are per tensor are worked out as float64 vectors on the device."""

    def __init__(
        self,
        program: Program,
        entries: Sequence[Description],
        lower: Callable[[Program, Sequence[Description]], Backend],
    ) -> None:
        super().__init__(program, entries)
        self._passes = split = passes.split(program)
        self._device, self._shard = entries[0].device, entries[0].shard
        self._lengths = [entry.shard.length if entry.shard else entry.length for entry in entries]
        self._columns = split.writing.columns
        size = len(self._columns)
        entries = [x._replace(dtypes=x.dtypes[:size], addresses=x.addresses[:size]) for x in entries]
        self._reading = [lower(x.program, entries) for x in split.reading]
        self._writing = lower(split.writing, entries)
        self.kernels = [kernel for x in (*self._reading, self._writing) for kernel in x.kernels]

        wanted = [node for x in (*self._reading, self._writing) for node in x.scalars]
        wanted += [arg for node in program.nodes if node.per_tensor for arg in node.args if not arg.is_tensor]
        self.scalars = list(dict.fromkeys(self._host_terms(wanted)))
        uploads.reserve(self, self._device, len(entries) * 8 * (len(self.scalars) + 4))

    def step(self, lists: Lists, scalars: Scalars) -> None:
        known = self._given(lists, scalars)
        elementwise = {name: lists[name] for name in self._columns}
        for backend, each in zip(self._reading, self._passes.reading, strict=True):
            self._learn(each, backend.reduce(elementwise, self._scalars_of(backend, known, scalars)), known)
        self._writing.step(elementwise, self._scalars_of(self._writing, known, scalars))
        new = {key: self.program.outputs.get(key) for key in self.program.per_tensor_keys}
        for key, value in [(key, self._value(x, known)) for key, x in new.items() if x is not None]:
            if scalars.skip is not None:
                value = torch.where(scalars.skip, torch.stack(list(lists[key])), value)
            torch._foreach_copy_(list(lists[key]), value.to(lists[key][0].dtype).unbind())

    def _learn(self, done: passes.Pass, totals: Tensor, known: dict[Node, Tensor]) -> None:
        if self._shard:
            totals = self._shard.all_reduce(totals, list(done.program.totals.values()))
        known.update(zip(done.results, totals.unbind(), strict=True))

    def _host_terms(self, nodes: Iterable[Node]) -> Iterable[Node]:
        """The largest parts of these scalars that wait for no reduction."""
        for node in nodes:
            if self._passes.stands_for.keys().isdisjoint(in_order([node])):
                yield node
            else:
                yield from self._host_terms(node.args)

    def _given(self, lists: Lists, scalars: Scalars) -> dict[Node, Tensor]:
        """The values that are known before the first pass, each with an element for every tensor."""
        rows = scalars.rows
        if not isinstance(rows, Tensor):
            distinct = torch.tensor(rows, dtype=torch.float64, device=CPU)
            rows = uploads.upload(distinct[torch.tensor(scalars.which, device=CPU)], self._device)
        known = dict(zip(self.scalars, rows.double().unbind(1), strict=True))
        for node in self.program.nodes:
            if node.op == "numel":
                lengths = [self._lengths[i] for i in scalars.present]
                on_host = torch.tensor(lengths, dtype=torch.float64, device=CPU)
                known[node] = uploads.upload(on_host, self._device)
            elif node.op == "input" and node.per_tensor:
                known[node] = torch.stack(list(lists[str(node.name)])).double()
        return known

    def _value(self, node: Node, known: dict[Node, Tensor]) -> Tensor:
        node = self._passes.stands_for.get(node, node)
        if node not in known:
            args = [self._value(arg, known) for arg in node.args]
            known[node] = eager.compute(node.op, args, torch.float64, self._device)
        return known[node]

    def _rows_of(self, backend: Backend, known: dict[Node, Tensor], count: int) -> Tensor:
        """A pass's scalars, with a row for each tensor."""
        if not backend.scalars:
            return torch.empty((count, 0), dtype=backend.compute_dtype, device=self._device)
        return torch.stack([self._value(x, known) for x in backend.scalars], dim=1).to(backend.compute_dtype)

    def _scalars_of(self, backend: Backend, known: dict[Node, Tensor], given: Scalars) -> Scalars:
        count = len(given.present)
        rows = self._rows_of(backend, known, count)
        # The loop's quick calls take numbers. It waits for them only in a step that may wait.
        as_numbers = isinstance(backend, Loop) and not isinstance(given.rows, Tensor) and has_memory(rows)
        return Scalars(rows.tolist() if as_numbers else rows, range(count), given.present, given.skip)


class ReducingKernels(Reducing):
    """The passes are kernels. Native code can then treat them as one, which has a `table` and a `launch`."""

    def __init__(
        self,
        program: Program,
        entries: Sequence[Description],
        lower: Callable[[Program, Sequence[Description]], Backend],
    ) -> None:
        super().__init__(program, entries, lower)
        self._fused = [x for x in (*self._reading, self._writing) if isinstance(x, Fused)]
        self.table = np.zeros(len(entries), row_type(program, torch.float64, len(self.scalars)))
        self.lengths = self._fused[-1].lengths
        self._sizes = [node for node in program.nodes if node.op == "numel"]

    def launch(self) -> None:
        """Steps what `table` holds now. The tensors are flat and whole, and no state is per tensor."""

        def uploaded(values: NDArray[Any]) -> Tensor:
            return uploads.upload(torch.from_numpy(values.astype(np.float64, order="C")), self._device)

        known = dict(zip(self.scalars, uploaded(self.table["scalars"].T).unbind(), strict=True))
        known |= {node: uploaded(self.lengths) for node in self._sizes}
        for kernel in self._fused:
            kernel.table["address"][:, 1] = self.table["address"][:, 1]  # The gradients'.
            kernel.table["numel"] = self.table["numel"]
        *reading, writing = self._fused
        for kernel, each in zip(reading, self._passes.reading, strict=True):
            self._learn(each, kernel.reduce_table(self._rows_of(kernel, known, len(self.table))), known)
        writing.launch(self._rows_of(writing, known, len(self.table)))
