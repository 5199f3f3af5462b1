"""The fused batches of a plan, with all of the host's work for each parameter done in C.

One call checks the tensors and reads the step counts. Another fills in the kernels' tables and advances the
counts. Between them, Python works out the scalars, once for each distinct set of options and counts.
"""

import ctypes
import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch._C import _is_torch_function_mode_enabled

from truestep.impl.optim.backends.fused import Fused, Table
from truestep.impl.optim.backends.reducing import ReducingKernels
from truestep.impl.optim.step.batch import Batch, Checked
from truestep.impl.optim.step.clipping import joined
from truestep.impl.optim.step.inputs import Inputs, PlanOutdated, Setting
from truestep.impl.runtime import native, torch_abi

SOURCE = Path(__file__).with_suffix(".c.jinja")

_BATCH = "keys tensor_count number_count absent_count counts_steps scalar_count real_bytes is_complex"
_MEMBER = (
    "position group batch words row norm_row length bytes item_bytes numbers state_place in_case param grad"
)


class _Library(NamedTuple):
    abi: int
    record: Callable[..., int]
    scan: Callable[..., int]
    commit: Callable[..., int]


def fingerprint(tensors: list[Tensor]) -> NDArray[np.int64] | None:
    """For a parameter, its gradient and its state. None if C cannot read this torch's tensors."""
    if (library := _library()) is None:
        return None
    words = np.empty(sum(6 + 2 * tensor.dim() for tensor in tensors), np.int64)
    used = library.record(library.abi, tensors, len(tensors), words.ctypes.data)
    return words[:used] if used >= 0 else None


class NativeBatches:
    """Every member of these batches has a `native_fingerprint`. With `clips`, steps measure the norm."""

    def __init__(self, batches: Sequence[Batch], params: Sequence[Tensor], *, clips: bool) -> None:
        library = _library()
        assert library is not None
        self._scan, self._commit = library.scan, library.commit
        self._reads_grads = all(
            type(params[i]) in torch_abi.PLAIN_TYPES for x in batches for i in x.positions
        )
        self._batches = batches
        self._kernels = [x.backend for x in batches if isinstance(x.backend, Fused | ReducingKernels)]
        self._norms = [x.norm_backend for x in batches if clips and isinstance(x.norm_backend, Fused)]
        self._calls: dict[float, Any] = {
            i: (batches[i].terms.on_host, x.launch) for i, x in enumerate(self._kernels)
        }
        """By the batch's index, which C gives as a float."""
        self._keys = [(batch.members[0].keys, batch.members[0].absent) for batch in batches]
        self._arrays: list[NDArray[Any]] = []
        """What C has the addresses of."""

        described = _structs(_BATCH, len(batches))
        for i, (batch, (keys, absent)) in enumerate(zip(batches, self._keys, strict=True)):
            numbers, backend = batch.members[0].numbers, batch.backend
            names = self._address(np.array(list(map(id, keys + absent)), np.int64))
            counts = (len(keys) - len(numbers), len(numbers), len(absent), "step" in numbers)
            scalar_bytes = self._kernels[i].table["scalars"].itemsize
            arithmetic = scalar_bytes, batch.members[0].description.dtypes[0].is_complex
            described[i] = (names, *counts, len(backend.scalars), *arithmetic)
        members = np.concatenate([self._members(i, batch) for i, batch in enumerate(batches)])

        size, numbers_each = len(members), int(described["number_count"].max())
        self._cases = np.zeros((size, 2 + numbers_each))
        results = np.zeros((size, int(described["scalar_count"].max()) + numbers_each))
        buckets = np.zeros(2 << size.bit_length(), np.int32)
        job = [library.abi, self._address(described), self._address(members), size]
        for array in (self._cases, results, buckets):
            job += [self._address(array), array.shape[-1]]
        self._job = ctypes.c_void_p(self._address(np.array([*job, 0], np.int64)))

    def check(self, inputs: Inputs, *, trusted: bool) -> Checked | None:
        """As `Batch.check`. The tensors are checked in any case, since that is how C finds them."""
        settings = inputs.settings
        grads = None if self._reads_grads and not _is_torch_function_mode_enabled() else inputs.grads
        held: list[object] = [inputs.params, grads, settings, inputs.states, trusted or None]
        count = self._scan(self._job, held)
        if count < 0:
            raise PlanOutdated
        if not count:
            return None
        return Checked(self._squares, functools.partial(self._finish, settings, count, held))

    def _squares(self) -> Tensor:
        return joined([norm.reduce_table() for norm in self._norms])

    def _finish(self, settings: Sequence[Setting], count: int, held: list[object]) -> Callable[[], None]:
        results, launches = [], {}
        for batch, group, *numbers in self._cases[:count].tolist():
            terms, launch = self._calls[batch]
            results.append(terms(settings[int(group)].values, numbers))
            launches[batch] = launch
        return functools.partial(self._take, results, launches.values(), held)

    def _take(
        self, results: list[Sequence[float]], launches: Iterable[Callable[[], object]], held: list[object]
    ) -> None:
        self._commit(self._job, results)
        for launch in launches:
            launch()

    def _members(self, index: int, batch: Batch) -> NDArray[np.void]:
        kernel, members = self._kernels[index], batch.members
        found = _structs(_MEMBER, len(members))
        found["position"], found["group"], found["batch"] = batch.positions, batch.groups, index
        found["row"] = _rows(kernel.table)
        found["norm_row"] = _rows(self._norms[index].table) if self._norms else 0
        found["length"] = kernel.lengths
        grad_dtype = members[0].description.dtypes[1]
        found["bytes"] = [member.description.length * grad_dtype.to_real().itemsize for member in members]
        found["item_bytes"] = grad_dtype.itemsize
        found["words"] = self._addresses([member.native_fingerprint for member in members])
        found["numbers"] = self._addresses([member.number_places for member in members])
        return found

    def _addresses(self, parts: Sequence[Any]) -> NDArray[np.int64]:
        """Of each part, once all are in one array."""
        joined = np.concatenate(parts)
        starts: NDArray[np.int64] = np.cumsum([0, *map(len, parts[:-1])])
        return self._address(joined) + joined.itemsize * starts

    def _address(self, array: NDArray[Any]) -> int:
        self._arrays.append(array)
        return array.ctypes.data


def _rows(table: Table) -> NDArray[np.int64]:
    """The address of each."""
    return table.ctypes.data + table.itemsize * np.arange(len(table))


def _structs(fields: str, count: int) -> NDArray[np.void]:
    return np.zeros(count, [(name, "i8") for name in fields.split()])


@functools.cache
def _library() -> _Library | None:
    if (abi := torch_abi.table()) is None:
        return None
    library = native.load(torch_abi.DECLARATIONS + SOURCE.read_text(encoding="utf-8"))
    pointer, integer, value = ctypes.c_void_p, ctypes.c_int64, ctypes.py_object

    def function(name: str, *arguments: Any) -> Callable[..., int]:
        """PYFUNCTYPE keeps the GIL, and raises any exception that has been set."""
        return ctypes.PYFUNCTYPE(integer, pointer, *arguments)((name, library))

    return _Library(
        ctypes.addressof(abi),
        function("record", value, integer, pointer),
        function("scan", value),
        function("commit", value),
    )
