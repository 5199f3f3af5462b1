"""The functions of elementary.py as C, as Triton, and as torch calls. All three give the same bits."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.impl.compiler.elementary import ARITY, FLOAT32, FLOAT64, Format, definition
from truestep.impl.compiler.graph import COMPARISONS, SYMBOLS, Node, in_order

NAMES = {op: f"rule_{op}" for op in ARITY}
"""In generated code, where the plain names are the libraries'."""
WORDS = (*NAMES.values(), "rule_constant", "rule_bits", "rule_real")


def _format(dtype: torch.dtype) -> Format:
    return FLOAT64 if dtype == torch.float64 else FLOAT32


def _bits(x: float, format: Format) -> int:
    """As a signed integer."""
    return int(np.array(x, f"f{format.width // 8}").view(f"i{format.width // 8}"))


def _on_bits(format: Format) -> dict[str, str]:
    """Expressions that hold in all three languages, given `bits`, `real` and `constant` for each."""
    shift, size = format.precision - 1, 2 ** (format.width - 1) - 1
    offset = f"constant({format.whole + format.bias!r})"
    return {
        "power_of_two": f"real(bits({{0}} + {offset}) << {shift})",
        "exponent": f"real(bits({{0}}) >> {shift} | {_bits(format.whole, format):#x}) - {offset}",
        "mantissa": f"real((bits({{0}}) & {2**shift - 1:#x}) | {_bits(1.0, format):#x})",
        "copysign": f"real(bits({{1}}) ^ ((bits({{0}}) ^ bits({{1}})) & {size:#x}))",
    }


def _statements(
    op: str, format: Format, forms: Mapping[str, str], literal: Callable[[float], str]
) -> list[tuple[Node, str, str]]:
    """Each node with its name and expression. The last is the result."""
    forms = {**{op: f"{{0}} {symbol} {{1}}" for op, symbol in SYMBOLS.items()}, **_on_bits(format), **forms}
    names: dict[Node, str] = {}
    found: list[tuple[Node, str, str]] = []
    for node in in_order([definition(op, format)]):
        if node.op == "input":
            names[node] = str(node.name)
        elif node.op == "constant":
            names[node] = f"constant({literal(node.constant)})"
        else:
            names[node] = f"t{len(found)}"
            found.append((node, names[node], forms[node.op].format(*map(names.get, node.args))))
    return found


def _python_literal(x: float) -> str:
    return repr(x) if math.isfinite(x) else f'float("{x}")'


def _c_literal(x: float) -> str:
    return repr(x).replace("inf", "__builtin_inf()").replace("nan", '__builtin_nan("")')


def in_c(ops: Iterable[str], dtype: torch.dtype) -> str:
    """For operations.c.jinja, whose functions these call."""
    forms, lines = {"abs": "magnitude({})", "where": "choose({}, {}, {})"}, []
    for op in ops:
        statements = _statements(op, _format(dtype), forms, _c_literal)
        lines.append(f"static inline vec {NAMES[op]}({', '.join(f'vec {x}' for x in 'xy'[: ARITY[op]])}) {{")
        for node, name, text in statements:
            text = text.replace("constant(", "splat(").replace("bits(", "(words)(").replace("real(", "(vec)(")
            lines.append(f"    const {'ints' if node.op in COMPARISONS else 'vec'} {name} = {text};")
        lines += [f"    return {statements[-1][1]};", "}"]
    return "\n".join(lines)


def in_triton(ops: Iterable[str], dtype: torch.dtype, *, interpreted: bool) -> str:
    """For the end of a kernel's module."""
    format = _format(dtype)
    forms = {"abs": "tl.abs({})", "where": "tl.where({}, {}, {})"}
    if format == FLOAT32:
        forms["div"] = "tl.div_rn({}, {})"
    bodies = {
        "rule_constant(x: tl.constexpr)": [f"return tl.full((), x, tl.float{format.width})"],
        "rule_bits(x)": [f"return x.to(tl.int{format.width}, bitcast=True)"],
        "rule_real(x)": [f"return x.to(tl.float{format.width}, bitcast=True)"],
    }
    for op in ops:
        statements = _statements(op, format, forms, _python_literal)
        body = [f"{name} = {text}" for _, name, text in statements] + [f"return {statements[-1][1]}"]
        for helper in ("constant(", "bits(", "real("):
            body = [line.replace(helper, f"rule_{helper}") for line in body]
        spread = ["x, y = tl.broadcast(x, y)"] if ARITY[op] == 2 else []
        bodies[f"{NAMES[op]}({', '.join('xy'[: ARITY[op]])})"] = spread + body
    module, wrapper = (
        ("triton.runtime.interpreter", "InterpretedFunction") if interpreted else ("triton", "JITFunction")
    )
    parts = [f"from {module} import {wrapper}\n"]
    for header, body in bodies.items():
        parts.append(f"@{wrapper}\ndef {header}:\n" + "".join(f"    {line}\n" for line in body))
    return "".join(f"\n\n{part}" for part in parts)


@functools.cache
def _compiled(op: str, format: Format) -> Callable[..., Tensor]:
    forms = {"abs": "abs({})", "where": "where({}, {}, {})"}
    statements = _statements(op, format, forms, _python_literal)
    last_use = {arg: node for node, _, _ in statements for arg in node.args}
    names = {node: name for node, name, _ in statements}
    lines = [f"def function(constant, {', '.join('xy'[: ARITY[op]])}):"]
    for node, name, text in statements:
        lines.append(f"    {name} = {text}")
        lines += [f"    del {names[x]}" for x in set(node.args) if x in names and last_use[x] is node]
    integer, real = (torch.int32, torch.float32) if format == FLOAT32 else (torch.int64, torch.float64)
    namespace: dict[str, Any] = {"where": torch.where}
    namespace |= {"bits": lambda x: x.view(integer), "real": lambda x: x.view(real)}
    exec("\n".join([*lines, f"    return {statements[-1][1]}"]), namespace)
    function: Callable[..., Tensor] = namespace["function"]
    return function


def _in_torch(op: str, *args: Tensor) -> Tensor:
    """Constants are tensors, since torch may multiply by the reciprocal of a number that it divides by."""
    constant = functools.cache(functools.partial(args[0].new_full, ()))
    return _compiled(op, _format(args[0].dtype))(constant, *args)


IN_TORCH: Mapping[str, Callable[..., Tensor]] = {op: functools.partial(_in_torch, op) for op in ARITY}
"""On float32 or float64 tensors."""
