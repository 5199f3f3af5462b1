"""Keeps the numbers in parameters' state: the step count, and any scalars of the rule's own.

It knows nothing of options or rules. A step reads each batch's numbers from a draft and writes the new ones
back to it. The state itself changes only in `commit`. `fits` says whether the same object can go on with
the states that a later step finds.

`members` has each batch's parameters, as places in `states`. A parameter that is listed twice in a group is
in two batches, and the second reads what the first has written.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.impl.optim.backends.fingerprint import Fingerprint
from truestep.impl.tensors import count_dtype

States: TypeAlias = Sequence[dict[str, Any]]


class Counts(NamedTuple):
    """The numbers of one batch's parameters."""

    rows: Sequence[Mapping[str, Any]]
    """On the host, each distinct set of numbers. On a device, one set of float64 vectors over the batch."""
    which: NDArray[np.intp]
    """For each parameter, its row, or its place in those vectors."""


class HostScalarState:
    """All the numbers in one buffer, so that a thousand of them advance in one operation.

    The state's tensors point into it. Each has a storage of its own, so it is saved and copied as
    torch.optim's would be.
    """

    def __init__(
        self,
        keys: Sequence[str],
        members: Sequence[list[int]],
        states: States,
        fingerprint: type[Fingerprint],
    ) -> None:
        self._keys = keys
        values = np.array([float(x[key]) for key in keys for x in states], f"f{count_dtype().itemsize}")
        self._values = self._draft = values.reshape(len(keys), len(states))
        self._columns: list[Any] = [slice(None)] if len(members) == 1 else list(map(np.array, members))
        self._tensors = [torch.from_numpy(values[i, ...]) for i in range(len(values))]
        self._fingerprint = fingerprint(self._tensors) if keys else None
        self._installed = False

    def fits(self, states: States) -> bool:
        return not self._fingerprint or self._fingerprint.fits([x[key] for key in self._keys for x in states])

    def start_draft(self, states: States) -> None:
        self._draft = self._values.copy()

    def read(self, batch: int) -> Counts:
        numbers = self._draft[:, self._columns[batch]]
        distinct, which = numbers[:, :1], np.zeros(numbers.shape[1], np.intp)
        if np.count_nonzero(numbers != distinct):
            distinct, which = np.unique(numbers, axis=1, return_inverse=True)
        return Counts([dict(zip(self._keys, x, strict=True)) for x in distinct.T.tolist()], which.ravel())

    def write(self, batch: int, counts: Counts) -> None:
        rows, which = counts
        new = np.array([[row[key] for row in rows] for key in self._keys]).reshape(-1, len(rows))
        self._draft[:, self._columns[batch]] = new if len(rows) == 1 else new[:, which]

    def commit(self, states: States) -> None:
        self._values[:] = self._draft
        if not self._installed:
            self._install(states)

    def _install(self, states: States) -> None:
        """Point each state's numbers into the buffer, keeping the tensor object where there is one."""
        slots = ((state, key) for key in self._keys for state in states)
        for tensor, (state, key) in zip(self._tensors, slots, strict=True):
            old = state.get(key)
            if type(old) is Tensor and old.is_cpu and not (old.requires_grad or old.is_inference()):
                old.data = tensor
            else:
                state[key] = tensor
        self._installed = True


class DeviceScalarState:
    """The numbers stay on the parameters' device and are worked on there, so that the host need not wait, a
    CUDA graph can replay the step, and autograd can follow a learned option."""

    def __init__(
        self, keys: Sequence[str], members: Sequence[list[int]], devices: Sequence[torch.device]
    ) -> None:
        self._keys, self._members, self._devices = keys, members, devices
        self._draft: States = []

    def fits(self, states: States) -> bool:
        numbers = [state[key] for key in self._keys for state in states]
        return all(isinstance(number, Tensor) and number.dim() == 0 for number in numbers)

    def start_draft(self, states: States) -> None:
        self._draft = [{key: state[key] for key in self._keys} for state in states]

    def read(self, batch: int) -> Counts:
        device, own = self._devices[batch], [self._draft[i] for i in self._members[batch]]
        vectors = {key: torch.stack([_on(device, x[key]) for x in own]).double() for key in self._keys}
        return Counts([vectors], np.arange(len(own)))

    def write(self, batch: int, counts: Counts) -> None:
        for key in self._keys:
            new = counts.rows[0][key]
            stored = new if new.requires_grad else new.to(count_dtype())
            for i, number in zip(self._members[batch], stored, strict=True):
                self._draft[i][key] = number

    def commit(self, states: States) -> None:
        draft, self._draft = self._draft, []
        targets, sources = [], []
        for state, numbers in zip(states, draft, strict=True):
            for key, new in numbers.items():
                if _can_hold(old := state[key], new):
                    targets.append(old)
                    sources.append(new)
                else:
                    state[key] = new.clone()
        if targets:
            torch._foreach_copy_(targets, sources)


def _on(device: torch.device, number: Any) -> Tensor:
    """As it would be read from the state, if it is yet to go in."""
    if not isinstance(number, Tensor):
        return torch.full((), number, dtype=count_dtype(), device=device)
    if number.device == device and number.dim() == 0:
        return number
    return number.to(device).reshape(())


def _can_hold(old: Any, new: Tensor) -> bool:
    return (
        isinstance(old, Tensor)
        and (old.device, old.dtype, old.dim()) == (new.device, new.dtype, 0)
        and not (old.requires_grad or new.requires_grad or old.is_inference())
    )
