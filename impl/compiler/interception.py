"""Lets a rule call math.sqrt, float, min or torch.minimum on symbols, which those would refuse unasked.

Nothing is patched. The rule's code is run as a new function, whose globals give stand-ins for the names that
it only calls or takes attributes of, and so are the functions that it calls. Code that could tell
the difference runs as it is, and a symbol raises an error if it is wanted as a number there.
"""

import builtins
import dis
import functools
import itertools
import numbers
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from truestep.impl.compiler import symbols
from truestep.impl.compiler.symbols import Symbol
from truestep.impl.compiler.vocabulary import FUNCTIONS, PYTHONS, Unknown

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "torch"}
_EMPTY_CELL = CellType()
_INT_OR_FLOAT = "A rule cannot tell an int from a float. Compare the value, or add a bool option."


def adapted(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, for one call: its closure is read now."""
    if isinstance(function, MethodType):
        return MethodType(adapted(function.__func__), function.__self__)
    if isinstance(function, functools.partial):
        return functools.partial(_stand_in(function.func), *function.args, **function.keywords)
    if not isinstance(function, FunctionType) or (uses := _uses(function.__code__)) is None:
        return function
    if not _compares_identities(function.__code__):
        closure = tuple(map(_adapted_cell, function.__closure__ or ()))
    elif uses := {name: {"call"} for name in ("type", "isinstance") if uses.get(name) == {"call"}}:
        closure = function.__closure__ or ()  # `type(h.k) is int` would quietly be false.
    else:
        return function
    names = _Globals(function.__globals__, uses)
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _adapted_cell(cell: CellType) -> CellType:
    if cell == _EMPTY_CELL or (found := _stand_in(cell.cell_contents)) is cell.cell_contents:
        return cell
    return CellType(found)


@functools.cache
def _compares_identities(code: CodeType) -> bool:
    """Whether it has an `is` that could tell a stand-in from the real thing."""
    names = (x.opname for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG")
    return any(after == "IS_OP" and this != "LOAD_CONST" for this, after in itertools.pairwise(names)) or any(
        _compares_identities(x) for x in code.co_consts if isinstance(x, CodeType)
    )


@functools.cache
def _uses(code: CodeType) -> Mapping[str, set[str]] | None:
    """Whether each global is called, asked for an attribute, or used otherwise.

    None if the code could tell other globals from the real ones.
    """
    found: dict[str, set[str]] = defaultdict(set)
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for this, after in itertools.pairwise(instructions):
        if this.opname in ("STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"):
            return None
        if this.opname == "LOAD_GLOBAL":
            called = (this.arg or 0) & 1  # As dis documents: the load also pushes the NULL that a call needs.
            has_attribute = after.opname in ("LOAD_ATTR", "LOAD_METHOD")
            found[this.argval].add("attribute" if has_attribute else "call" if called else "other")
    for nested in (_uses(x) for x in code.co_consts if isinstance(x, CodeType)):
        if nested is None:
            return None
        for name, kinds in nested.items():
            found[name] |= kinds
    return dict(found) if found.keys().isdisjoint(["globals", "eval", "exec"]) else None


class _Globals(dict[str, Any]):
    """Looks each name up when it is read. One that `uses` lacks gets no stand-in."""

    def __init__(self, real: Mapping[str, Any], uses: Mapping[str, set[str]]) -> None:
        super().__init__({name: real[name] for name in ("__name__", "__package__") if name in real})
        self._real, self._uses = real, uses

    def __missing__(self, name: str) -> Any:
        value = self._real[name] if name in self._real else vars(builtins)[name]
        if (uses := self._uses.get(name)) is None:
            return value
        if uses == {"attribute"}:
            return _Attributes(value)
        return _stand_in(value) if uses == {"call"} or isinstance(value, ModuleType) else value


class _StandIn:
    __slots__ = ("_stands_for",)

    def __init__(self, real: Any) -> None:
        object.__setattr__(self, "_stands_for", real)

    def __eq__(self, other: object) -> Any:
        return _real(self) == _real(other)

    def __hash__(self) -> int:
        return hash(_real(self))

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_real(self), name, value)


def _real(x: Any) -> Any:
    return object.__getattribute__(x, "_stands_for") if issubclass(type(x), _StandIn) else x


class _Attributes(_StandIn):
    """For a module, or for a class or an object whose attributes alone are read."""

    def __getattribute__(self, name: str) -> Any:
        value = getattr(_real(self), name)
        return value if isinstance(value, type) and value is not torch.finfo else _stand_in(value)


class _Function(_StandIn):
    def __getattribute__(self, name: str) -> Any:
        return getattr(_real(self), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = _real(self)
        given = [*args, *kwargs.values()]
        if function is isinstance and args and isinstance(args[0], Symbol):
            return _is_instance(*args)
        if function is type and len(args) == 1 and isinstance(args[0], Symbol):
            return _type_of(args[0])
        if _package(function) == "torch":
            only_numbers = args and all(isinstance(x, numbers.Real) for x in given)
            lifts = only_numbers and function.__name__ in FUNCTIONS and "tensor" not in function.__name__
            if (
                lifts
                or any(isinstance(x, Symbol) for x in given)
                or any(isinstance(x, Unknown) for x in args)
            ):
                return symbols.call(function.__name__, args, kwargs)
            return function(*args, **_for_a_constant(kwargs))
        if _is_pythons(function):
            items = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args
            if not kwargs and any(isinstance(x, Symbol) for x in items):
                return PYTHONS[function](*args)
            return function(*args, **kwargs)
        return adapted(function)(*args, **kwargs)


def _is_instance(value: Symbol, kinds: Any) -> bool:
    if not value.is_tensor and issubclass(int, kinds) != issubclass(float, kinds):
        raise TypeError(_INT_OR_FLOAT)
    return issubclass(torch.Tensor if value.is_tensor else float, kinds)


def _type_of(value: Symbol) -> type:
    if not value.is_tensor:
        raise TypeError(_INT_OR_FLOAT)
    return torch.Tensor


def _for_a_constant(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """For torch.tensor(0.1, dtype=param.dtype, device=param.device)."""
    known = {"dtype": torch.float64, "device": "cpu"}
    return {name: known.get(name, x) if isinstance(x, Unknown) else x for name, x in kwargs.items()}


def _package(function: object) -> str:
    return str(getattr(function, "__module__", None)).partition(".")[0]


def _is_pythons(value: object) -> bool:
    return type(value) in (BuiltinFunctionType, type) and value in PYTHONS


def _stand_in(value: Any) -> Any:
    if issubclass(type(value), ModuleType):
        return _Attributes(value)
    if _is_pythons(value) or value is isinstance or value is type or value is torch.finfo:
        return _Function(value)
    if type(value) in (FunctionType, BuiltinFunctionType) and _package(value) == "torch":
        return _Function(value)
    if type(value) in (FunctionType, MethodType) and _package(value) not in _LIBRARIES:
        return _Function(value)
    return _Function(value) if type(value) is functools.partial else value
