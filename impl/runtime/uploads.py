"""Copies small tables to a GPU without waiting for it, also while a CUDA graph is being captured."""

import functools
import weakref

import torch
from torch import Tensor

from truestep.impl.errors import StepRefused
from truestep.impl.tensors import capturing

_LEAST_BYTES = 1 << 22
_CAPTURES = 8
"""How many steps can be captured after each one that was not."""


class _GraphMemory:
    """A graph reads its tables from the host at every replay, so their memory is never reused. It is pinned
    beforehand, since a capture forbids that."""

    def __init__(self) -> None:
        self.step_bytes = 0
        """What one step of all living back ends uploads. One graph may hold them all."""
        self._spare = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._captured: list[Tensor] = []

    def add(self, size: int) -> None:
        self.step_bytes += size

    def refill(self) -> None:
        if self._spare.numel() < _CAPTURES * self.step_bytes:
            size = max(_LEAST_BYTES, 2 * _CAPTURES * self.step_bytes)
            with torch.inference_mode(False):  # A later capture must be allowed to write to it.
                self._spare = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, tensor: Tensor) -> Tensor:
        size = -(-tensor.nbytes // 16) * 16
        if self._spare.numel() < size:
            raise StepRefused(
                "Take a step outside the CUDA graph before capturing one, to set its memory aside."
            )
        taken, self._spare = self._spare[: tensor.nbytes], self._spare[size:]
        self._captured.append(taken)
        return taken.view(tensor.dtype).view(tensor.shape).copy_(tensor)


@functools.cache
def _graph_memory() -> _GraphMemory:
    return _GraphMemory()


def reserve(user: object, device: torch.device, size: int) -> None:
    """While `user` lives, keep pinned memory ready for capturing its steps, which upload `size` bytes."""
    if device.type == "cuda" and not capturing():
        memory = _graph_memory()
        memory.add(size)
        weakref.finalize(user, memory.add, -size)
        memory.refill()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy on `device`. The caller may change `tensor` at once."""
    if device.type != "cuda":
        return tensor.to(device, copy=True)
    if capturing():
        return _graph_memory().copy(tensor).to(device, non_blocking=True)
    _graph_memory().refill()
    return tensor.pin_memory().to(device, non_blocking=True)
