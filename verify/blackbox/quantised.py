"""Tells whether a run has kept its state in few bits."""

from collections.abc import Iterator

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


def _stored(value: object) -> Iterator[Tensor]:
    """A tensor subclass keeps its codes and scales in tensors of its own."""
    if flatten := getattr(value, "__tensor_flatten__", None):
        for name in flatten()[0]:
            yield from _stored(getattr(value, name))
    elif isinstance(value, Tensor):
        yield value
