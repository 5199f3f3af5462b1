"""Counts the lines of a step, and names the condition in front of each stretch that never ran."""

import ast
import functools
import inspect
from collections.abc import Iterator, Sequence
from types import CodeType, ModuleType
from typing import Any

from truestep.verify.blackbox.reach import syntax
from truestep.verify.blackbox.reach.tracer import LineTracer
from truestep.verify.core.results import Coverage, Unreached


def measure(tracer: LineTracer, cls: type) -> Coverage:
    """Of the functions that ran during a step, and of those that their unreached lines would call."""
    count = _Count(tracer, cls)
    for code, names in list(tracer.in_step.values()):
        count.add(code, names, "")
    while count.uncalled:
        count.add(*count.uncalled.pop(0))
    unreached = sorted(count.unreached, key=lambda x: (x.file, x.first))
    return Coverage(count.lines, count.reached, tuple(unreached))


class _Count:
    def __init__(self, tracer: LineTracer, cls: type) -> None:
        self.lines = self.reached = 0
        self.unreached: list[Unreached] = []
        self.uncalled: list[tuple[CodeType, dict[str, Any], str]] = []
        """Functions that unreached lines name, each with its globals and the condition on those lines."""
        self._tracer, self._cls = tracer, cls
        self._counted: set[syntax.Function] = set()

    def add(self, code: CodeType, names: dict[str, Any], condition: str) -> None:
        function = syntax.function_of(code)
        if function and function not in self._counted:
            self._counted.add(function)
            condition = condition or f"{function.name}() is called"
            self._block(function.body, condition, code.co_filename, names)

    def _block(self, block: Sequence[ast.stmt], condition: str, file: str, names: dict[str, Any]) -> None:
        """Once a statement has not run, neither has the rest of its block."""
        statements = _counted(block)
        for i, statement in enumerate(statements):
            if self._tracer.lines[file].isdisjoint(syntax.header(statement)):
                rest, condition = statements[i:], _getting_past(statements[i - 1]) if i else condition
                self.lines += sum(1 for _ in _with_nested(rest))
                self.unreached.append(Unreached(file, rest[0].lineno, syntax.last_line(rest[-1]), condition))
                self.uncalled += [(*found, condition) for found in self._named(rest, names)]
                return
            self.lines += 1
            self.reached += 1
            for own, inner in _inner_blocks(statement):
                self._block(inner, own or f"no error before line {inner[0].lineno}", file, names)

    def _named(
        self, statements: Sequence[ast.stmt], names: dict[str, Any]
    ) -> Iterator[tuple[CodeType, dict[str, Any]]]:
        for node in (node for statement in statements for node in _names_in(statement)):
            if (found := self._resolved(node, names)) is None:
                continue
            found = inspect.getattr_static(found, "fn", found)  # A Triton kernel keeps its function there.
            if inspect.isfunction(found) or isinstance(found, staticmethod | classmethod):
                function = inspect.unwrap(found)  # type: ignore[arg-type]
                if inspect.isfunction(function) and self._tracer.owns(function.__code__.co_filename):
                    yield function.__code__, function.__globals__

    def _resolved(self, node: ast.AST, names: dict[str, Any]) -> object:
        match node:
            case ast.Name(id=name):
                return names.get(name)
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name):
                return inspect.getattr_static(self._cls, name, None)
            case ast.Attribute(value=holder, attr=name):
                if isinstance(found := self._resolved(holder, names), ModuleType | type):
                    return inspect.getattr_static(found, name, None)
        return None


@functools.cache
def _names_in(statement: ast.stmt) -> Sequence[ast.AST]:
    return [node for node in ast.walk(statement) if isinstance(node, ast.Name | ast.Attribute)]


def _counted(block: Sequence[ast.stmt]) -> list[ast.stmt]:
    """Without the statements that do nothing."""

    def does_nothing(statement: ast.stmt) -> bool:
        match statement:
            case ast.Expr(value=ast.Constant()) | ast.AnnAssign(value=None):
                return True
        return isinstance(statement, ast.Pass | ast.Global | ast.Nonlocal)

    return [statement for statement in block if not does_nothing(statement)]


def _inner_blocks(statement: ast.stmt) -> Iterator[tuple[str | None, list[ast.stmt]]]:
    """A block that ends in `raise` takes no step, and is left out."""
    for condition, block in syntax.blocks(statement):
        if block and not isinstance(block[-1], ast.Raise):
            yield condition, block


def _with_nested(statements: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in _counted(statements):
        yield statement
        for _, block in _inner_blocks(statement):
            yield from _with_nested(block)


def _getting_past(statement: ast.stmt) -> str:
    leaving = ast.Return | ast.Continue | ast.Break | ast.Raise
    if isinstance(statement, ast.If) and isinstance(statement.body[-1], leaving):
        return syntax.negated(statement.test)
    return f"the step gets past line {statement.lineno}"
