"""Tells in which format a run has kept its state."""

from collections.abc import Iterator

import torch
from torch import Tensor

from truestep.verify.blackbox.execution import Completed, Raised


def state_bits(ran: Completed | Raised) -> float | None:
    """The fewest bits for each element of a parameter in a state tensor of bytes, if there is one."""
    if isinstance(ran, Raised):
        return None
    state = getattr(ran.optimizer, "state", {})
    bits = (
        8 * part.numel() / max(param.numel(), 1)
        for param in ran.params
        for value in state.get(param, {}).values()
        for part in _stored(value)
        if part.element_size() == 1
    )
    return min((x for x in bits if x >= 1), default=None)


def has_float32_state(ran: Completed | Raised) -> bool:
    """For half-precision parameters, that is a claim to compute in float32."""
    if isinstance(ran, Raised):
        return False
    state = [x for key, x in ran.results.items() if key.startswith("'") and x.numel() > 1]
    return {x.dtype for x in state if x.is_floating_point()} == {torch.float32}


def _stored(value: object) -> Iterator[Tensor]:
    """A tensor subclass keeps its codes and scales in tensors of its own."""
    if flatten := getattr(value, "__tensor_flatten__", None):
        for name in flatten()[0]:
            yield from _stored(getattr(value, name))
    elif isinstance(value, Tensor):
        yield value
