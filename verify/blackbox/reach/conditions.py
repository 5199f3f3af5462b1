"""Reads what a subject's code compares, from its source and from the frames of a run.

A threshold is seldom written in the condition itself. It is a default, an attribute or a global, and the
test may be in a helper. So each side of every comparison is evaluated where it stands.
"""

import ast
import contextlib
import enum
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from truestep.verify.blackbox.reach import syntax

_HARMLESS_CALLS = frozenset(
    {"abs", "dim", "element_size", "float", "get", "getattr", "int", "item", "keys", "len", "lower"}
    | {"max", "min", "ndimension", "nelement", "numel", "prod", "size", "str", "upper"}
)
"""An operand that calls anything else is not evaluated, since that might change the step."""
_MOST_VISITS = 16
_GROUP = re.compile(r"(\w*_)?group(_\w+|\d)?|pg|g")


@dataclass
class Operand:
    text: str
    code: CodeType | None
    """None for a literal, and for what cannot be evaluated safely."""
    in_step: bool
    values: list[Any] = field(default_factory=list)
    """The numbers and strings that it was seen to be, or to hold."""

    @property
    def numbers(self) -> list[float]:
        return [x for x in self.values if not isinstance(x, str | bool) and abs(x) < 2**40]

    @property
    def whole_numbers(self) -> list[int]:
        return [int(x) for x in self.numbers if x == int(x)]

    @property
    def strings(self) -> list[str]:
        return [x for x in self.values if isinstance(x, str)]

    @property
    def counts_steps(self) -> bool:
        numbers = set(self.whole_numbers)
        return any({x + 1, x + 2, x + 3} <= numbers for x in numbers)


class Conditions:
    """Collects comparisons, and the keys that are asked of a parameter group, as a run shows it lines."""

    def __init__(self) -> None:
        self.comparisons: list[tuple[Operand, Operand]] = []
        """Also each remainder, lookup in a table and `case`, with its two sides."""
        self.group_keys: dict[str, Any] = {}
        """Each with the default that `get` gives it, or None."""
        self.switches: set[str] = set()
        """Those of the keys that are only ever tested for truth."""
        self._valued: set[str] = set()
        self._functions: set[syntax.Function] = set()
        self._codes: set[CodeType] = set()
        self._operands: defaultdict[tuple[str, int], list[Operand]] = defaultdict(list)
        self._visits: defaultdict[tuple[str, int], int] = defaultdict(int)

    def start_run(self) -> None:
        self._visits.clear()

    def see(self, frame: FrameType) -> None:
        if frame.f_code not in self._codes:
            self._codes.add(frame.f_code)
            self._read(frame.f_code, in_step=frame.f_trace_opcodes)
        place = frame.f_code.co_filename, frame.f_lineno
        if place not in self._operands or self._visits[place] >= _MOST_VISITS:
            return
        self._visits[place] += 1
        for operand in self._operands[place]:
            with contextlib.suppress(Exception):  # Such as a name that the line has yet to bind.
                assert operand.code
                found = _plain_values(eval(operand.code, frame.f_globals, dict(frame.f_locals)))
                operand.values += [x for x in found if x not in operand.values and x == x]

    def _read(self, code: CodeType, in_step: bool) -> None:
        function = syntax.function_of(code)
        if function is None or function in self._functions:
            return
        self._functions.add(function)
        tests = {x for node in ast.walk(function) for x in _truth_tests(node)}
        for node in ast.walk(function):
            for one, other in _sides(node):
                pair = _operand(one, in_step), _operand(other, in_step)
                self.comparisons.append(pair)
                line = getattr(node, "lineno", one.lineno)
                self._operands[code.co_filename, line] += [x for x in pair if x.code]
            if key := _group_key(node):
                self.group_keys[key[0]] = self.group_keys.get(key[0]) if key[1] is None else key[1]
                if not isinstance(node, ast.Compare):
                    (self.switches if node in tests else self._valued).add(key[0])
        self.switches -= self._valued


def _truth_tests(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.If(test=test) | ast.IfExp(test=test) | ast.UnaryOp(op=ast.Not(), operand=test):
            return [test]
        case ast.BoolOp():
            return node.values
    return []


def _sides(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    match node:
        case ast.Compare():
            yield from zip([node.left, *node.comparators], node.comparators, strict=False)
        case ast.BinOp(op=ast.Mod()) if not isinstance(node.left, ast.Constant):
            yield node.left, node.right
        case ast.Subscript(slice=ast.Name() | ast.Attribute() | ast.Subscript(), ctx=ast.Load()):
            yield node.slice, node.value
        case ast.Call(func=ast.Attribute(attr="startswith" | "endswith", value=text), args=[affix]):
            yield text, affix
        case ast.Match():
            patterns = (x for case in node.cases for x in ast.walk(case.pattern))
            yield from ((node.subject, x.value) for x in patterns if isinstance(x, ast.MatchValue))


def _operand(node: ast.expr, in_step: bool) -> Operand:
    text = ast.unparse(node)
    with contextlib.suppress(ValueError, TypeError):
        return Operand(text, None, in_step, _plain_values(ast.literal_eval(node)))
    calls = [x.func for x in ast.walk(node) if isinstance(x, ast.Call)]
    harmless = all(getattr(x, "attr", getattr(x, "id", None)) in _HARMLESS_CALLS for x in calls)
    if not harmless or any(isinstance(x, ast.NamedExpr | ast.Yield | ast.Await) for x in ast.walk(node)):
        return Operand(text, None, in_step)
    return Operand(text, compile(ast.Expression(node), "<condition>", "eval"), in_step)


def _plain_values(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [key for key in value if type(key) is str][:32]
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    items = value[:32] if isinstance(value, tuple | list) else [value]
    items = [x.item() if isinstance(x, Tensor) and x.dim() == 0 else x for x in items]
    items = [x.value if isinstance(x, enum.Enum) else x for x in items]
    return [x for x in items if type(x) in (int, float, str, bool)]


def _group_key(node: ast.AST) -> tuple[str, Any] | None:
    default: ast.expr | None = None
    match node:
        case ast.Subscript(value=ast.Name(id=holder), slice=ast.Constant(value=str(key)), ctx=ast.Load()):
            pass
        case ast.Compare(
            left=ast.Constant(value=str(key)), ops=[ast.In() | ast.NotIn()], comparators=[ast.Name(id=holder)]
        ):
            pass
        case ast.Call(
            func=ast.Attribute(value=ast.Name(id=holder), attr="get" | "setdefault"),
            args=[ast.Constant(value=str(key)), *rest],
        ):
            default = rest[0] if rest else None
        case _:
            return None
    if not (_GROUP.fullmatch(holder) and key.isidentifier()):
        return None
    return key, default.value if isinstance(default, ast.Constant) else None
