"""Copies small tables to a GPU without waiting for it, also while a CUDA graph is being captured."""

import torch
from torch import Tensor

from truestep.impl.errors import StepRefused
from truestep.impl.tensors import capturing

_LEAST_BYTES = 1 << 22
_CAPTURES = 8
"""How many steps can be captured after each one that was not."""

# A graph reads its tables from the host at every replay, so their memory is never reused. It is pinned
# beforehand, since a capture forbids that.
_spare: list[Tensor] = []
_captured: list[Tensor] = []


def reserve(device: torch.device, size: int) -> None:
    """Have pinned memory ready for capturing steps whose tables take `size` bytes."""
    if device.type == "cuda" and not capturing() and (not _spare or len(_spare[0]) < _CAPTURES * size):
        size = max(_LEAST_BYTES, 2 * _CAPTURES * size)
        _spare[:] = [torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)]


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy on `device`. The caller may change `tensor` at once."""
    if device.type != "cuda":
        return tensor.clone()
    pinned = _copy_for_graph(tensor) if capturing() else tensor.pin_memory()
    return pinned.to(device, non_blocking=True)


def _copy_for_graph(tensor: Tensor) -> Tensor:
    size = -(-tensor.nbytes // 16) * 16
    if not _spare or len(_spare[0]) < size:
        raise StepRefused("Take a step outside the CUDA graph before capturing one, to set its memory aside.")
    taken, _spare[0] = _spare[0][: tensor.nbytes], _spare[0][size:]
    _captured.append(taken)
    return taken.view(tensor.dtype).view(tensor.shape).copy_(tensor)
