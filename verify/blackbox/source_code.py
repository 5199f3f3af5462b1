"""What a subject's code mentions, for the questions that no run can answer."""

import ast
import dis
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from torch.optim import Optimizer

CONSTRUCTORS = ("__init__", "__setstate__")

_KEEPS_OR_CHECKS = re.compile(r"__init__|dict|float|int|bool|tuple|list|.*(valid|check|assert).*")


@dataclass
class Mentions:
    attributes: set[str] = field(default_factory=set)
    """The names of attributes and globals."""
    others: set[str] = field(default_factory=set)
    """Strings, and the names of arguments and variables."""
    computes: bool = False
    """Whether it has arithmetic, or calls a tensor's in-place method."""

    def __contains__(self, name: str) -> bool:
        return name in self.attributes or name in self.others

    def add(self, value: object) -> None:
        if isinstance(value, CodeType):
            self.attributes.update(value.co_names)
            self.others.update(value.co_varnames)
            self.computes |= any(x.opname == "BINARY_OP" for x in dis.get_instructions(value))
            self.computes |= any(re.fullmatch(r".*[a-z]_", name) for name in value.co_names)
            self.add(value.co_consts)
        elif isinstance(value, tuple | frozenset):
            for item in value:
                self.add(item)
        elif isinstance(value, str):
            self.others.add(value)


def mentioned_anywhere(cls: type) -> Mentions:
    """In the class's methods and its modules' functions, constructors aside."""
    owners = [owner for owner in cls.__mro__ if owner is not object]
    members = [x for owner in owners for name, x in vars(owner).items() if name not in CONSTRUCTORS]
    members += [
        x for owner in owners for x in getattr(sys.modules.get(owner.__module__), "__dict__", {}).values()
    ]
    found = Mentions()
    for function in _functions(members):
        found.add(function.__code__)
    return found


def mentioned_by_step(cls: type) -> Iterator[Mentions]:
    """By `step`, and by each method and function that it names, and so on. A base class's helper that the
    step never calls does not count."""
    owners = [owner for owner in cls.__mro__ if owner not in (object, Optimizer)]
    seen = set()
    waiting = list(_functions(vars(owner).get("step") for owner in owners))
    while waiting:
        if (function := waiting.pop()) in seen:
            continue
        seen.add(function)
        (own := Mentions()).add(function.__code__)
        yield own
        scopes = [function.__globals__, *map(vars, owners)]
        waiting += _functions(scope.get(name) for scope in scopes for name in own.attributes)


def may_act_in_constructor(cls: type, name: str) -> bool:
    """Whether a constructor does more with the argument than to check it, keep it or pass it to its parent.
    It may then act without a trace in the optimizer: by printing, or under a condition that did not hold."""
    for function in _constructors(cls):
        try:
            (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
        except (OSError, SyntaxError, ValueError):
            return True
        if any(_uses(x, name) for x in ast.walk(definition) if _does_more(x)):
            return True
        ways_on = (name, "locals", inspect.getfullargspec(function).varkw)
        if not any(_uses(definition, way) for way in ways_on if way):
            break  # No parent gets it.
    return False


def constructor_arguments(cls: type) -> list[str]:
    """Its own and its parents'."""
    return [name for function in _constructors(cls) for name in inspect.signature(function).parameters]


def constructor_text(cls: type) -> str:
    """Its own and its parents', as far as their source can be read."""
    return "\n".join(map(text_of, _constructors(cls)))


def text_of(code: Callable[..., Any]) -> str:
    """The source of a class or a function, or nothing if it cannot be read."""
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):
        return ""


def _constructors(cls: type) -> Iterator[FunctionType]:
    return _functions(vars(owner).get("__init__") for owner in cls.__mro__ if owner is not Optimizer)


def _does_more(node: ast.AST) -> bool:
    if isinstance(node, ast.If):
        return bool(node.orelse) or not isinstance(node.body[0], ast.Raise)
    if isinstance(node, ast.Call):
        called = ast.unparse(node.func).rpartition(".")[2]
        return not (_KEEPS_OR_CHECKS.fullmatch(called) or called.endswith("Error"))
    return isinstance(node, ast.IfExp | ast.For | ast.While | ast.Try | ast.Match | ast.Lambda)


def _uses(node: ast.AST, name: str) -> bool:
    """By its name, or as a key of `**kwargs`."""
    return any(getattr(x, "id", getattr(x, "value", None)) == name for x in ast.walk(node))


def _functions(members: Iterable[object]) -> Iterator[FunctionType]:
    for member in members:
        function: Any = member.fget if isinstance(member, property) else member
        is_function = inspect.isfunction(function) or isinstance(function, staticmethod | classmethod)
        if is_function and inspect.isfunction(inner := inspect.unwrap(function)):
            yield inner
