"""Tells a backward pass that a `GradScaler` has scaled its loss.

Nothing in the graph shows that, and torch has no hook for it. So `GradScaler.scale` is wrapped. It returns
the same tensors as before, each with a hook that marks the pass that runs through it.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.amp import GradScaler

from truestep.impl.embedding import passes
from truestep.impl.embedding.untraced import untraced


def watch_scalers(scaler_class: type[GradScaler] = GradScaler) -> None:
    """A subclass may have its own `scale`, and may be defined at any time, so every lookup calls this."""
    scale = scaler_class.__dict__.get("scale")
    if scale is not None and not hasattr(scale, "_marks_passes"):
        scaler_class.scale = _marking(scale)  # type: ignore[method-assign]
    for subclass in scaler_class.__subclasses__():
        watch_scalers(subclass)


def _marking(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def scale(self: GradScaler, *args: Any, **kwargs: Any) -> Any:
        scaled = original(self, *args, **kwargs)
        return _marked(scaled) if self.is_enabled() else scaled

    scale._marks_passes = True  # type: ignore[attr-defined]
    return scale


@untraced
def _marked(scaled: Any) -> Any:
    if isinstance(scaled, Iterator):
        return map(_marked, scaled)
    if isinstance(scaled, list | tuple):
        return type(scaled)(map(_marked, scaled))
    if isinstance(scaled, Tensor) and scaled.grad_fn is not None:
        scaled.grad_fn.register_prehook(_mark_pass)
    return scaled


@untraced
def _mark_pass(grads: Any) -> None:
    passes.current().scaled = True
