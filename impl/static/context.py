"""Which programs this thread is building, and what kind of code is running meanwhile."""

import contextlib
import copy
import inspect
import threading
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils import _python_dispatch as modes

if TYPE_CHECKING:
    from truestep.impl.static.core import Core
    from truestep.impl.static.recording import Recording


class Pair(NamedTuple):
    main: "Core"
    startup: "Core"


class _Local(threading.local):
    def __init__(self) -> None:
        self.recording: Recording | None = None
        """That of the innermost guard."""
        self.watching = False
        """Whether the user's code is running in a guard, and not truestep's own."""


local = _Local()
defaults: list[Pair] = []
"""The pair that all threads share outside any guard."""

_SETTING_UP = {
    inspect.unwrap(function).__code__
    for function in (
        nn.Module.load_state_dict,
        nn.Module._apply,
        torch.load,
        torch.save,
        parametrize.register_parametrization,
        parametrize.remove_parametrizations,
        parametrizations.orthogonal,
        prune.BasePruningMethod.apply,
        prune.BasePruningMethod.remove,
        SpectralNorm.apply,
        WeightNorm.apply,
    )
}


def main() -> "Core":
    return local.recording.main if local.recording else defaults[0].main


def startup() -> "Core":
    return local.recording.startup if local.recording else defaults[0].startup


def watcher() -> "Recording | None":
    return local.recording if local.watching else None


def in_forward() -> bool:
    return bool(local.recording and local.recording.modules)


def refusal(error: TypeError) -> TypeError:
    """Note an error that eager code would not meet, before it is raised."""
    if (recording := local.recording) and recording.modules:
        recording.refusal = recording.refusal or error
    return error


def in_torchs_module() -> bool:
    """Whether the innermost forward in progress is one that torch wrote."""
    modules = local.recording.modules if local.recording else []
    return any(map(is_torchs, modules[-1:]))


def is_torchs(module: nn.Module) -> bool:
    return type(module).forward.__module__.startswith("torch.nn.")


def setting_up() -> bool:
    """Whether a module is being constructed, copied, converted, saved or loaded, outside any forward."""
    if (recording := local.recording) is None or recording.modules:
        return False
    return any(_sets_up(frame) for frame in frames() if frame not in recording.callers)


def frames() -> Iterator[FrameType]:
    """The calls in progress, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _sets_up(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_name == "__init__" and code.co_argcount:
        return isinstance(frame.f_locals.get(code.co_varnames[0]), nn.Module)
    if code is copy.deepcopy.__code__:
        return isinstance(frame.f_locals["x"], nn.Module)
    return code in _SETTING_UP


@contextlib.contextmanager
def watching(on: bool) -> Iterator[None]:
    """Turn the guard's dispatch mode and its tracking of attributes on or off."""
    before = local.watching
    mode: Any = local.recording and local.recording.effects
    on_top = mode is not None and modes._get_current_dispatch_mode() is mode
    push, pop = on and mode is not None and not on_top, on_top and not on
    local.watching = on
    if push:  # Not by `with`, which sets flags that all threads share.
        modes._push_mode(mode)
    elif pop:
        modes._pop_mode()
    try:
        yield
    finally:
        local.watching = before
        if push:
            modes._pop_mode()
        elif pop:
            modes._push_mode(mode)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For truestep's own work on real tensors, whatever modes are on."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield
