"""Writes what states often hold, and `torch.load(weights_only=True)` refuses, in types that it takes."""

import copy
import enum
import functools
import io
import pickle
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

_TAG = "truestep.stored"
"""Begins a tuple that stands for another value. A tuple can also be a key."""
_PLAIN = (type(None), bool, int, float, str)
_BASES: dict[type, Callable[[Any], Any]] = {str: str.__str__, int: int.__int__, float: float.__float__}
_FACTORIES = {x.__name__: x for x in (int, float, list, dict, set)}


def encoded(state: Any, *, with_tensors: bool = True) -> Any:
    """Any type that is unknown here stays as it is, for torch to judge."""

    def encode(x: Any) -> Any:
        if type(x) in _PLAIN:
            return x
        if isinstance(x, torch.Tensor):
            return x if with_tensors else None
        if parts := _parts(x):
            return (_TAG, *map(encode, parts))
        for base, as_plain in _BASES.items():
            if isinstance(x, base):
                return as_plain(x)
        return _mapped(encode, x)

    return encode(state)


def decoded(state: Any) -> Any:
    if type(state) is tuple and state and type(state[0]) is str and state[0] == _TAG:
        return _BUILDERS[state[1]](*map(decoded, state[2:]))
    return _mapped(decoded, state)


def check(what: str, state: Any) -> None:
    """Raise unless all of it but its tensors would load again."""
    file = io.BytesIO()
    try:
        torch.save(encoded(state, with_tensors=False), file)
        if not (refused := torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(file.getvalue()))):
            torch.load(io.BytesIO(file.getvalue()), weights_only=True)
            return
        cause = f"it holds a {min(refused)}"
    except (AttributeError, TypeError, RecursionError, pickle.PickleError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
    raise TypeError(
        f"The state_dict of {what} could not be loaded again: {cause}. Keep to tensors, NumPy's values and "
        "Python's plain types."
    )


def _parts(x: Any) -> tuple[Any, ...] | None:
    """The name of its builder, and the arguments."""
    kind = type(x)
    if (isinstance(x, np.generic) or kind is np.ndarray) and x.dtype.kind in "biufcmMSU":
        array = np.asarray(x)
        return "numpy", array.dtype.str, array.shape, array.tobytes().decode("latin-1"), kind is np.ndarray
    if isinstance(x, enum.Enum) and _find(kind.__module__, kind.__qualname__) is kind:
        return "enum", kind.__module__, kind.__qualname__, x.value
    if isinstance(x, Path):
        return "path", str(x)
    if kind is deque:
        return "deque", list(x), x.maxlen
    if kind is frozenset:
        return "frozenset", tuple(x)
    if kind is defaultdict and x.default_factory in _FACTORIES.values():
        return "defaultdict", x.default_factory.__name__, dict(x)
    return ("bytes",) if kind is bytes and not x else None  # Pickle writes these as a call of `bytes`.


def _mapped(function: Callable[[Any], Any], x: Any) -> Any:
    if type(x) in (list, tuple, set):
        return type(x)(map(function, x))
    if type(x) not in (dict, OrderedDict, Counter):
        return x
    result = copy.copy(x)  # A module's state has its versions in an attribute.
    result.clear()
    for key, value in x.items():
        result[function(key)] = function(value)
    return result


def _find(module: str, name: str) -> Any:
    """Loading a checkpoint imports nothing."""
    return functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), sys.modules.get(module))


def _numpy(dtype: str, shape: tuple[int, ...], data: str, is_array: bool) -> Any:
    array = np.frombuffer(data.encode("latin-1"), dtype).reshape(shape).copy()
    return array if is_array else array[()]


def _enum(module: str, name: str, value: Any) -> Any:
    if not isinstance(kind := _find(module, name), enum.EnumType):
        raise ValueError(f"It holds a member of the enum {module}.{name}. Import that first.")
    return kind(value)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "numpy": _numpy,
    "enum": _enum,
    "path": Path,
    "deque": deque,
    "frozenset": frozenset,
    "defaultdict": lambda factory, items: defaultdict(_FACTORIES[factory], items),
    "bytes": bytes,
}
