"""Tells whether a user's rule still computes what it was traced to. A trace freezes what the rule reads
outside its arguments, such as a global variable or a random draw."""

import dis
import functools
import math
from types import BuiltinFunctionType, CellType, CodeType, FunctionType

import torch

from truestep.impl.compiler.graph import Node, in_order
from truestep.impl.compiler.program import Program
from truestep.impl.compiler.tracing import Rule, trace_afresh

_IMMUTABLE = frozenset([bool, int, float, str, type(None)])
_EMPTY_CELL = CellType()

_confirmed: dict[Program, list[object] | None] = {}
"""What the rule could read when it last gave each program."""


def is_stale(program: Program, rule: Rule, written: Rule) -> bool:
    """`rule` wraps what the user has `written`.

    Tracing takes longer than a small step, so it is repeated only if the answer may have changed.
    """
    values = _readable(written)
    if values is not None and values == _confirmed.get(program):
        return False
    if _listing(trace_afresh(rule, *program.variant, {})) != _listing(program):
        return True
    _confirmed[program] = values
    return False


def _readable(rule: Rule) -> list[object] | None:
    """The values that the rule can reach, through functions and tuples. None if one may change in place."""
    found: list[object] = []
    pending: list[object] = [rule]
    seen = set()
    while pending:
        value = pending.pop()
        if type(value) in _IMMUTABLE or value is torch or value is math or _is_pure(value):
            found.append(value)
        elif type(value) is tuple:
            pending += value
        elif type(value) is not FunctionType or (names := _global_names(value.__code__)) is None:
            return None
        elif value not in seen:
            seen.add(value)
            found.append(value.__code__)
            pending += map(value.__globals__.get, names)
            pending += [cell.cell_contents for cell in value.__closure__ or () if cell != _EMPTY_CELL]
            pending += value.__defaults__ or ()
            pending += {**(value.__kwdefaults__ or {}), **vars(value)}.values()
    return found


def _is_pure(value: object) -> bool:
    return type(value) is BuiltinFunctionType and value.__module__ == "math"


@functools.cache
def _global_names(code: CodeType) -> tuple[str, ...] | None:
    """None if the code imports, and so may read anything."""
    instructions = list(dis.get_instructions(code))
    nested = [_global_names(x) for x in code.co_consts if isinstance(x, CodeType)]
    if None in nested or any(x.opname == "IMPORT_NAME" for x in instructions):
        return None
    own = (x.argval for x in instructions if x.opname == "LOAD_GLOBAL")
    return tuple({*own, *(name for names in nested for name in names or ())})


def _listing(program: Program) -> object:
    """Equal for programs that compute the same."""
    parts = program.outputs, program.numbers, program.initial
    places = {node: i for i, node in enumerate(in_order(x for part in parts for x in part.values()))}
    return (
        [(x.op, [places[arg] for arg in x.args] or _leaf(x)) for x in places],
        [{key: places[x] for key, x in part.items()} for part in parts],
    )


def _leaf(node: Node) -> str | None:
    return node.constant.hex() if node.op == "constant" else node.name
