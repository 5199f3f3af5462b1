"""Reads and advances the numbers in parameters' state: the step count, and any scalars of the rule's own.

The state's tensors are the only copy. Every step reads them and writes them in place, as torch.optim does, so
whoever shares their memory sees each step, and each step sees what others wrote.

`members` has each batch's parameters, as places in `states`. A later step first asks `fits` whether the
states still hold the same tensors. `read` gives each batch's numbers, or None if one cannot advance where it
is. Either way a new plan is needed. Only `commit` changes anything.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import attrgetter, itemgetter
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.impl.optim.backends.fingerprint import Fingerprint
from truestep.impl.tensors import CPU, capturing, count_dtype, has_memory, is_shared

States: TypeAlias = Sequence[dict[str, Any]]

_LAST_COUNT = {
    **{x: 2 / torch.finfo(x).eps for x in (torch.bfloat16, torch.float16, torch.float32, torch.float64)},
    **{x: torch.iinfo(x).max for x in (torch.int16, torch.int32, torch.int64)},
}
"""The count to which a dtype can no longer add one."""

_IN_NUMPY = {torch.float32: "f4", torch.float64: "f8", torch.int32: "i4", torch.int64: "i8"}


class Counts(NamedTuple):
    """The numbers of one batch's parameters."""

    rows: Sequence[Mapping[str, Any]]
    """On the host, each distinct set of numbers. On a device, one set of float64 vectors over the batch."""
    which: NDArray[np.intp]
    """For each parameter, its row, or its place in those vectors."""


def can_stay(key: str, number: Any, device: torch.device) -> bool:
    """Whether a step on `device` can write the next value into `number`."""
    if not isinstance(number, Tensor) or number.device != device or number.numel() != 1:
        return False
    if number.is_inference() and not torch.is_inference_mode_enabled():
        return False
    if key != "step":
        return number.is_floating_point()
    if number.is_cpu:
        return 0 <= number.item() < _LAST_COUNT.get(number.dtype, 0)
    return number.dtype == torch.float64 or capturing()


def new_number(key: str, value: Any, device: torch.device) -> Tensor:
    """A tensor of its own for `value`. It has torch's dtype, unless that could keep a count from advancing.

    Nobody can tell when a count on a GPU gets that far, since a CUDA graph runs without the host.
    """
    dtype = count_dtype()
    if key == "step" and (device != CPU or float(value) >= _LAST_COUNT[dtype]):
        dtype = torch.float64
    if isinstance(value, Tensor):
        return value.reshape(()).to(device, value.dtype if value.dtype == torch.float64 else dtype, copy=True)
    if device == CPU:  # Under FakeTensorMode, only a tensor that is made this way keeps its value.
        return torch.tensor(float(value), dtype=dtype, device=CPU)
    return torch.full((), float(value), dtype=dtype, device=device)


def sharing_problem(key: str, number: Any, device: torch.device) -> str | None:
    """Why a number that cannot stay cannot be replaced either: other processes would keep the old one."""
    if not is_shared(number):
        return None
    return (
        f"its state {key!r} is in shared memory, where a step cannot advance a {number.dtype} of "
        f"{number.item():.17g}. Share a float64 tensor on {device} instead"
    )


class _Entries:
    """One key's numbers, one at a time. They are tensors on the CPU or, with `ints`, Python's."""

    def __init__(self, key: str, numbers: Sequence[Any], ints: bool) -> None:
        self._key, self._ints = key, ints
        self._ids = [id(x) for x in numbers if type(x) is not int]

    def read(self, states: States) -> NDArray[Any] | None:
        numbers = [state[self._key] for state in states]
        tensors = [x for x in numbers if not (self._ints and type(x) is int and x >= 0)]
        if list(map(id, tensors)) != self._ids or not all(can_stay(self._key, x, CPU) for x in tensors):
            return None
        return np.array([x if type(x) is int else x.item() for x in numbers])

    def advance(self, states: States) -> None:
        for state in states:
            state[self._key] += 1

    def write(self, states: States, values: float | NDArray[Any]) -> None:
        for state, value in zip(states, np.broadcast_to(values, len(states)).tolist(), strict=True):
            state[self._key].fill_(value)


class _Addresses:
    """One key's numbers through their addresses, so that a thousand of them advance in one operation.

    `_memory` spans from the first to the last. Only the numbers themselves are ever touched, and only in a
    step that has found them still in their places.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        addresses = np.array(list(map(Tensor.data_ptr, tensors)), np.intp)
        start, dtype = int(addresses.min()), np.dtype(_IN_NUMPY[tensors[0].dtype])
        places = (addresses - start) // dtype.itemsize
        span = {"data": (start, False), "shape": (int(places.max()) + 1,), "typestr": dtype.str}
        self._memory = np.asarray(SimpleNamespace(__array_interface__=span))
        self._places = places if len(places) > 1 else slice(None)
        self._ones = np.ones(len(tensors), dtype)

    @staticmethod
    def suit(numbers: Sequence[Any]) -> bool:
        if set(map(type, numbers)) != {Tensor} or not all(map(has_memory, numbers)):
            return False
        dtype, *others = set(map(attrgetter("dtype"), numbers))
        aligned = not math.gcd(*map(Tensor.data_ptr, numbers)) % dtype.itemsize
        return dtype in _IN_NUMPY and aligned and not others

    def read(self, states: States) -> NDArray[Any]:
        return self._memory[self._places]

    def advance(self, states: States) -> None:
        self._memory[self._places] += self._ones

    def write(self, states: States, values: float | NDArray[Any]) -> None:
        self._memory[self._places] = values


class HostScalarState:
    """The numbers are on the CPU, and a step works with them as Python's."""

    def __init__(
        self,
        keys: Sequence[str],
        members: Sequence[list[int]],
        states: States,
        fingerprint: type[Fingerprint],
        ints: bool,
    ) -> None:
        self._members = list(map(np.array, members))
        self._first_rows = [np.zeros(len(places), np.intp) for places in members]
        self._columns: dict[str, _Addresses | _Entries] = {}
        self._last_count = math.inf
        self._by_address: list[itemgetter[str]] = []
        for key in keys:
            if _Addresses.suit(numbers := [state[key] for state in states]):
                self._columns[key] = _Addresses(numbers)
                self._by_address.append(itemgetter(key))
                if key == "step":
                    self._last_count = _LAST_COUNT[numbers[0].dtype]
            else:
                self._columns[key] = _Entries(key, numbers, ints)
        self._fingerprint = fingerprint(self._addressed(states)) if self._by_address else None

    def _addressed(self, states: States) -> list[Any]:
        tensors: list[Any] = []
        for pick in self._by_address:
            tensors += map(pick, states)
        return tensors

    def fits(self, states: States) -> bool:
        return not self._fingerprint or self._fingerprint.fits(self._addressed(states))

    def read(self, states: States) -> list[Counts] | None:
        columns = {}
        for key, column in self._columns.items():
            if (values := column.read(states)) is None:
                return None
            columns[key] = values
        found = []
        for places, first_row in zip(self._members, self._first_rows, strict=True):
            own = columns if len(self._members) == 1 else {key: x[places] for key, x in columns.items()}
            found.append(counts := _distinct(own, first_row))
            for row in counts.rows:
                if not 0 <= row.get("step", 0) < self._last_count:
                    return None
        return found

    def commit(self, states: States, counts: Sequence[Counts]) -> None:
        for key, column in self._columns.items():
            if key == "step":  # From what it is now: another process may have stepped since it was read.
                column.advance(states)
                continue
            if len(counts) == len(counts[0].rows) == 1:
                column.write(states, counts[0].rows[0][key])
                continue
            values = np.empty(len(states))
            for places, (rows, which) in zip(self._members, counts, strict=True):
                values[places] = np.array([x[key] for x in rows])[which]
            column.write(states, values)


def _distinct(columns: Mapping[str, NDArray[Any]], first_row: NDArray[np.intp]) -> Counts:
    first, alike = {}, True
    for key, values in columns.items():
        first[key] = float(values.item(0))
        alike = alike and values.tobytes() == values[:1].tobytes() * len(values)
    if alike:
        return Counts([first], first_row)
    # Much sooner than np.unique, which sorts columns as records.
    numbered: dict[tuple[float, ...], int] = {}
    each = zip(*[x.astype(np.float64).tolist() for x in columns.values()], strict=True)
    which = np.array([numbered.setdefault(numbers, len(numbered)) for numbers in each], np.intp)
    return Counts([dict(zip(columns, numbers, strict=True)) for numbers in numbered], which)


class DeviceScalarState:
    """The numbers stay on the parameters' device and are worked on there, so that the host need not wait, a
    CUDA graph can replay the step, and autograd can follow a learned option."""

    def __init__(
        self,
        keys: Sequence[str],
        members: Sequence[list[int]],
        states: States,
        devices: Sequence[torch.device],
    ) -> None:
        self._keys, self._members, self._devices = keys, members, devices
        self._ids = self._ids_in(states)

    def _ids_in(self, states: States) -> list[int]:
        return [id(state[key]) for key in self._keys for state in states]

    def fits(self, states: States) -> bool:
        return self._ids_in(states) == self._ids

    def read(self, states: States) -> list[Counts] | None:
        found = []
        for places, device in zip(self._members, self._devices, strict=True):
            vectors = {}
            for key in self._keys:
                numbers = [states[i][key] for i in places]
                if not all(can_stay(key, x, device) for x in numbers):
                    return None
                vectors[key] = torch.stack([x.reshape(()) if x.dim() else x for x in numbers]).double()
            found.append(Counts([vectors], np.arange(len(places))))
        return found

    def commit(self, states: States, counts: Sequence[Counts]) -> None:
        copies: dict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for places, device, ((vectors,), _) in zip(self._members, self._devices, counts, strict=True):
            for key in self._keys:
                tracked = vectors[key].requires_grad
                for i, new in zip(places, vectors[key].unbind(), strict=True):
                    if (old := states[i][key]).requires_grad or tracked:
                        states[i][key] = new.clone() if tracked else new.to(count_dtype(), copy=True)
                    else:
                        targets, sources = copies[device, old.dtype]
                        targets.append(old)
                        sources.append(new)
        for targets, sources in copies.values():
            torch._foreach_copy_(targets, sources)
        self._ids = self._ids_in(states)
