"""Watches modules while any guard is open, to learn their tensors' names and order of creation."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from truestep.impl.static import context, tensors
from truestep.impl.static.variable import Variable

_lock = threading.Lock()
_handles: list[Any] = []
_watchers: list[None] = []


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """The hooks are global, so they go with the last guard, and do nothing on a thread that has none."""
    with _lock:
        if not _watchers:
            _handles.append(hooks.register_module_parameter_registration_hook(_created))
            _handles.append(hooks.register_module_forward_pre_hook(_entered))
            _handles.append(hooks.register_module_forward_hook(_left, always_call=True))
        _watchers.append(None)
    outer, context.local.modules = context.local.modules, []
    try:
        yield
    finally:
        context.local.modules = outer
        with _lock:
            _watchers.pop()
            while _handles and not _watchers:
                _handles.pop().remove()


def _created(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    if context.local.guards:
        tensors.facts(parameter)


def _entered(module: nn.Module, arguments: Any) -> None:
    if not context.local.guards:
        return
    if not context.local.modules:
        with torch._C.DisableTorchFunction():
            _name_tensors(module)
    context.local.modules.append((module, dict(module._buffers)))


def _left(module: nn.Module, arguments: Any, result: Any) -> None:
    """A forward that assigns to a buffer has left a Variable there. That becomes a write to the real one."""
    if not (context.local.modules and context.local.modules[-1][0] is module):
        return
    _, before = context.local.modules.pop()
    assigned = {name: x for name, x in module._buffers.items() if isinstance(x, Variable)}
    module._buffers.update({name: before.get(name) for name in assigned})
    for name, value in assigned.items() if sys.exception() is None or result is not None else ():
        if (buffer := before.get(name)) is None:
            raise NotImplementedError(
                f"The buffer {name} is made in forward. Call the module before the guard."
            )
        buffer.copy_(value.detach())


def _name_tensors(root: nn.Module) -> None:
    """As `linear.weight`, and for the next such module `linear_1.weight`."""
    core, kind = context.main(), type(root).__name__.lower()
    if root not in core.module_names:
        count = core.module_counts[kind] = core.module_counts.get(kind, -1) + 1
        core.module_names[root] = f"{kind}_{count}" if count else kind
    for path, module in root.named_modules(prefix=core.module_names[root]):
        for name, tensor in {**module._parameters, **module._buffers, **vars(module)}.items():
            if nn.parameter.is_lazy(tensor):
                raise ValueError(f"{path}.{name} has no shape yet. Call the module once before the guard.")
            if isinstance(tensor, Tensor) and not isinstance(tensor, Variable) and tensor.grad_fn is None:
                known = tensors.facts(tensor)
                known.name, known.made_by = known.name or f"{path}.{name}", None
