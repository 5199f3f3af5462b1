"""Shows a guard what is no tensor operation: a module's call, a use of its attribute, a comparison of sizes,
and a generator that is seeded by the operating system.

torch's forward hooks run between the user's own, and there is no hook for the others. So these functions are
replaced while any guard is open. On a thread that has none, they only pass the call on.
"""

import contextlib
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as hooks

from truestep.impl.static import context, tensors
from truestep.impl.static.sizes import Sizes

_lock = threading.Lock()
_undo = contextlib.ExitStack()
_guards: list[None] = []
_originals: dict[str, Any] = {}


@contextlib.contextmanager
def applied() -> Iterator[None]:
    with _lock:
        if not _guards:
            _undo.enter_context(hooks.register_module_parameter_registration_hook(_created))
            _undo.enter_context(hooks.register_module_buffer_registration_hook(_created))
            for (kind, name), ours in _OURS.items():
                _originals[name] = getattr(kind, name)
                if name in vars(kind):
                    _undo.callback(setattr, kind, name, _originals[name])
                else:
                    _undo.callback(delattr, kind, name)
                setattr(kind, name, ours)
        _guards.append(None)
    try:
        yield
    finally:
        with _lock:
            _guards.pop()
            if not _guards:
                _undo.close()


def _created(module: nn.Module, name: str, tensor: torch.Tensor | None) -> None:
    if tensor is not None and (recording := context.watcher()) and not recording.modules:
        tensors.facts(tensor)  # Which notes the order of creation.
        if not recording.running and context.setting_up():
            recording.generators.accept_others()


def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if (recording := context.watcher()) is None or context.setting_up():
        return _originals["_call_impl"](module, *args, **kwargs)
    with recording.forward(module, (*args, *kwargs.values())):
        own = module._backward_hooks or module._backward_pre_hooks
        if torch.is_grad_enabled() and (
            own or hooks._global_backward_hooks or hooks._global_backward_pre_hooks
        ):
            raise NotImplementedError(
                f"A backward hook on {type(module).__name__} cannot be recorded. Remove it, and register a "
                "hook on a parameter or fetch the gradient that static.gradients gives."
            )
        return _originals["_call_impl"](module, *args, **kwargs)


def _touch(module: nn.Module, name: str, *, read: bool) -> None:
    local = context.local
    if local.watching and local.recording:
        local.watching = False
        try:
            with torch._C.DisableTorchFunction():
                local.recording.touched(module, name, sys._getframe(2).f_code, read=read)
        finally:
            local.watching = True


def _get(module: nn.Module, name: str) -> Any:
    _touch(module, name, read=True)
    return _originals["__getattribute__"](module, name)


def _set(module: nn.Module, name: str, value: Any) -> None:
    _touch(module, name, read=False)
    _originals["__setattr__"](module, name, value)


def _delete(module: nn.Module, name: str) -> None:
    _touch(module, name, read=False)
    _originals["__delattr__"](module, name)


def _comparison(kind: type, name: str, relation: str) -> Any:
    original = getattr(kind, name)

    def compare(size: Any, other: Any) -> Any:
        if context.watcher() and isinstance(size.node.shape_env, Sizes) and isinstance(other, _NUMBERS):
            size.node.shape_env.compared(relation, size, other)
        return original(size, other)

    return compare


def _is_causal(mask: torch.Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    """torch's transformers read the mask's numbers, only to pick a kernel. Applying the mask is as right."""
    if context.watcher():
        return bool(is_causal)
    return _originals["_detect_is_causal_mask"](mask, is_causal, size)  # type: ignore[no-any-return]


def _entropy(size: int) -> bytes:
    """NumPy's unseeded generators, `secrets` and `SystemRandom` all come here."""
    if recording := context.watcher():
        recording.generators.unseeded = True
    return _originals["_urandom"](size)  # type: ignore[no-any-return]


def _seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
    if a is None and (recording := context.watcher()):
        recording.generators.unseeded = True
    _originals["seed"](generator, a, version)


_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_RELATIONS = {"__eq__": "==", "__ne__": "!=", "__lt__": "<", "__le__": "<=", "__gt__": ">", "__ge__": ">="}
_OURS: dict[tuple[Any, str], Any] = {
    (nn.Module, "_call_impl"): _call,
    (nn.Module, "__getattribute__"): _get,
    (nn.Module, "__setattr__"): _set,
    (nn.Module, "__delattr__"): _delete,
    (nn.modules.transformer, "_detect_is_causal_mask"): _is_causal,
    (random, "_urandom"): _entropy,
    (random.Random, "seed"): _seed,
    **{
        (kind, name): _comparison(kind, name, relation)
        for kind in (torch.SymInt, torch.SymFloat)
        for name, relation in _RELATIONS.items()
    },
}
