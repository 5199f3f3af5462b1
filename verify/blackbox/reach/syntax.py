"""The syntax trees of a subject's functions."""

import ast
import functools
import linecache
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import TypeAlias

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef


@functools.lru_cache(maxsize=256)
def _functions(source: str) -> list[Function]:
    """Those that are not inside another function."""

    def within(node: ast.AST) -> Iterator[Function]:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
                yield child
            elif not isinstance(child, ast.expr):
                yield from within(child)

    try:
        return list(within(ast.parse(source)))
    except SyntaxError:  # Generated code may name another kind of file, as a Jinja template's does.
        return []


def function_of(code: CodeType) -> Function | None:
    """The outermost function around the code. None if it is in none, or if its source is not to be had."""
    linecache.checkcache(code.co_filename)
    for function in _functions("".join(linecache.getlines(code.co_filename))):
        first = min(node.lineno for node in (function, *function.decorator_list))
        if first <= code.co_firstlineno <= last_line(function):
            return function
    return None


def last_line(node: ast.stmt | ast.expr) -> int:
    return node.end_lineno or node.lineno


@functools.cache
def blocks(statement: ast.stmt) -> Sequence[tuple[str | None, list[ast.stmt]]]:
    """The blocks directly in the statement, each with the condition under which it runs, if it has one."""
    return tuple(_blocks(statement))


def _blocks(statement: ast.stmt) -> Iterator[tuple[str | None, list[ast.stmt]]]:
    match statement:
        case ast.If() | ast.While():
            yield ast.unparse(statement.test), statement.body
            yield negated(statement.test), statement.orelse
        case ast.For():
            yield f"for {ast.unparse(statement.target)} in {ast.unparse(statement.iter)}", statement.body
            yield None, statement.orelse
        case ast.Try():
            yield None, statement.body
            for handler in statement.handlers:
                yield f"except {ast.unparse(handler.type) if handler.type else ''}".strip(), handler.body
            yield None, statement.orelse
            yield None, statement.finalbody
        case ast.Match():
            for case in statement.cases:
                yield f"{ast.unparse(statement.subject)} matches {ast.unparse(case.pattern)}", case.body
        case ast.FunctionDef():
            yield f"{statement.name}() is called", statement.body
        case _:
            yield None, getattr(statement, "body", [])


def negated(test: ast.expr) -> str:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return ast.unparse(test.operand)
    return f"not ({ast.unparse(test)})"


@functools.cache
def header(statement: ast.stmt) -> range:
    """The statement's own lines, without those of the blocks in it."""
    inner = [block[0].lineno for _, block in blocks(statement) if block]
    last = max(statement.lineno, min(inner) - 1) if inner else last_line(statement)
    return range(statement.lineno, last + 1)
