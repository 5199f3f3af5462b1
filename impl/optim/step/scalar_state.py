"""Keeps the numbers in parameters' state: the step count, and any scalars of the rule's own."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.impl.optim.backends.base import Scalars
from truestep.impl.optim.step.batch import Batch
from truestep.impl.optim.step.fingerprint import Fingerprint
from truestep.impl.optim.tensors import count_dtype

States: TypeAlias = Sequence[dict[str, Any]]
Work: TypeAlias = Sequence[tuple[Batch, NDArray[np.intp]]]
"""Batches in order, each with its parameters' places among the states. One that is listed twice in a group
is in two batches, and the second sees the numbers that the first leaves."""


class Ledger(abc.ABC):
    def __init__(self, keys: Sequence[str], states: States, fingerprint: type[Fingerprint]) -> None:
        self.keys = keys

    @abc.abstractmethod
    def fits(self, states: States) -> bool:
        """Whether it can go on with these states."""

    @abc.abstractmethod
    def prepare(
        self, states: States, work: Work, options: Mapping[str, Any], skip: Tensor | None
    ) -> tuple[list[Scalars], Callable[[States], None]]:
        """Each batch's scalars, and the function that puts the new numbers into the states."""


class HostLedger(Ledger):
    """All the numbers in one buffer, so that a thousand of them advance in one operation.

    The state's tensors point into it. Each has a storage of its own, so it is saved and copied as
    torch.optim's would be.
    """

    def __init__(self, keys: Sequence[str], states: States, fingerprint: type[Fingerprint]) -> None:
        super().__init__(keys, states, fingerprint)
        held = [float(state[key]) for key in keys for state in states]
        values = np.array(held, dtype=f"f{count_dtype().itemsize}")
        self._values = values.reshape(len(keys), len(states))
        self._tensors = [torch.from_numpy(values[i, ...]) for i in range(len(held))]
        self._fingerprint = fingerprint(self._tensors) if keys else None
        self._installed = False

    def fits(self, states: States) -> bool:
        return not self._fingerprint or self._fingerprint.fits([x[key] for key in self.keys for x in states])

    def prepare(
        self, states: States, work: Work, options: Mapping[str, Any], skip: Tensor | None
    ) -> tuple[list[Scalars], Callable[[States], None]]:
        draft, found = self._values.copy(), []
        for batch, places in work:
            whole = slice(None) if len(work) == 1 else places
            held = draft[:, whole]
            distinct, which = held[:, :1], np.zeros(len(places), np.intp)
            if (held != distinct).any():
                distinct, which = np.unique(held, axis=1, return_inverse=True)
            columns = [dict(zip(self.keys, column, strict=True)) for column in distinct.T.tolist()]
            rows, after = zip(*(batch.terms(options, column) for column in columns), strict=True)
            new = np.array([[numbers[key] for numbers in after] for key in self.keys]).reshape(distinct.shape)
            draft[:, whole] = new if len(rows) == 1 else new[:, which.ravel()]
            found.append(Scalars(rows, which.ravel()))

        def commit(states: States) -> None:
            self._values[:] = draft
            if not self._installed:
                self._install(states)

        return found, commit

    def _install(self, states: States) -> None:
        """Point each state's numbers into the buffer, keeping the tensor object where there is one."""
        slots = ((state, key) for key in self.keys for state in states)
        for tensor, (state, key) in zip(self._tensors, slots, strict=True):
            old = state.get(key)
            if type(old) is Tensor and old.is_cpu and not (old.requires_grad or old.is_inference()):
                old.data = tensor
            else:
                state[key] = tensor
        self._installed = True


class TensorLedger(Ledger):
    """The numbers stay on the parameters' device and are worked on there, so that the host need not wait, a
    CUDA graph can replay the step, and autograd can follow a learned option."""

    def fits(self, states: States) -> bool:
        numbers = [state[key] for key in self.keys for state in states]
        return all(isinstance(number, Tensor) and number.dim() == 0 for number in numbers)

    def prepare(
        self, states: States, work: Work, options: Mapping[str, Any], skip: Tensor | None
    ) -> tuple[list[Scalars], Callable[[States], None]]:
        draft = [{key: state[key] for key in self.keys} for state in states]
        found = []
        for batch, places in work:
            device, own = batch.device, [draft[i] for i in places.tolist()]
            held = {key: torch.stack([_on(device, x[key]) for x in own]).double() for key in self.keys}
            there = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in options.items()}
            skipped = None if skip is None else skip.to(device).reshape(()) != 0
            terms, after = batch.terms(there, held)
            for key in self.keys:
                new = _column(after[key], len(own), device)
                new = new if skipped is None else torch.where(skipped, held[key], new)
                for numbers, x in zip(own, new if new.requires_grad else new.to(count_dtype()), strict=True):
                    numbers[key] = x
            rows = torch.empty((len(own), 0), device=device)
            if terms:
                rows = torch.stack([_column(term, len(own), device) for term in terms], dim=1)
            found.append(Scalars(rows.to(batch.dtype), np.arange(len(own)), skipped))

        def commit(states: States) -> None:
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

        return found, commit


def _on(device: torch.device, number: Any) -> Tensor:
    """As it would be read from the state, if it is yet to go in."""
    if not isinstance(number, Tensor):
        return torch.full((), number, dtype=count_dtype(), device=device)
    if number.device == device and number.dim() == 0:
        return number
    return number.to(device).reshape(())


def _column(value: Any, length: int, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.double().expand(length)
    return torch.full((length,), value, dtype=torch.float64, device=device)


def _can_hold(old: Any, new: Tensor) -> bool:
    return (
        isinstance(old, Tensor)
        and (old.device, old.dtype, old.dim()) == (new.device, new.dtype, 0)
        and not (old.requires_grad or new.requires_grad or old.is_inference())
    )
