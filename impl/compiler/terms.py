"""The values of a rule's scalar terms, in float64: on the host, or as tensors that stay on their device."""

import math
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.impl.compiler import eager
from truestep.impl.compiler.graph import COMPARISONS, ROUNDINGS, SYMBOLS, UNARY_FUNCTIONS, Node, in_order
from truestep.impl.tensors import count_dtype


def _to_whole(function: Callable[[float], int]) -> Callable[[float], float]:
    return lambda x: math.copysign(function(x), x) if math.isfinite(x) else x


_ON_NUMBERS: Mapping[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "mod", "floordiv", "neg", "abs")},
    **{op: getattr(operator, op) for op in COMPARISONS},
    **{op: getattr(math, op) for op in ("pow", "sqrt", "atan2", "copysign")},
    **{op: getattr(math, op) for op in UNARY_FUNCTIONS if op != "sigmoid"},
    **{op: _to_whole(round if op == "round" else getattr(math, op)) for op in ROUNDINGS},
    "sigmoid": lambda x: math.exp(min(x, 0)) / (1 + math.exp(-abs(x))),
    "div": operator.truediv,
    "sign": lambda x: float((x > 0) - (x < 0)),
    "maximum": max,
    "minimum": min,
    "stored": lambda x: x if count_dtype() == torch.float64 else float(np.float32(x)),
}


def evaluate(node: Node, options: Mapping[str, Any], known: dict[Node, Any]) -> Any:
    """A scalar node's value. Options may be floats, or float64 tensors. `known` is filled in on the way."""
    op = node.op
    if op == "constant":
        return node.constant
    if op == "option":
        return options[str(node.name)]
    if node in known:
        return known[node]
    if op == "where" and not isinstance(test := evaluate(node.args[0], options, known), Tensor):
        return evaluate(node.args[1 if test else 2], options, known)
    args, like = [], None
    for arg in node.args:
        if arg.op == "constant":  # Most arguments are leaves, and a call costs more than their arithmetic.
            args.append(arg.constant)
            continue
        args.append(value := options[str(arg.name)] if arg.op == "option" else evaluate(arg, options, known))
        if like is None and type(value) is not float and isinstance(value, Tensor):  # isinstance is slow.
            like = value
    if like is None:
        value = _ON_NUMBERS[op](*args)
    elif op == "stored":  # Rounding has no useful derivative, so a learned option is not rounded.
        value = like if like.requires_grad else like.to(count_dtype()).double()
    else:
        value = eager.compute(op, args, torch.float64, like.device)
    known[node] = value
    return value


def compiled(
    nodes: Sequence[Node], given: Mapping[str, str], largest: float, limits: Container[Node]
) -> Callable[[Mapping[str, Any], Sequence[float]], tuple[float, ...] | None]:
    """`evaluate` for all `nodes` on floats, as one straight function of `options` and `numbers`.

    `given` has an expression in `numbers` for the names that are not in `options`. A limit beyond `largest`
    becomes infinite. The function gives None if any other result is beyond it, or if an operation fails, even
    in a branch that is not taken. Then it is for `evaluate` to say what the terms are.
    """
    names = {node: f"x{i}" for i, node in enumerate(in_order(nodes))}
    namespace: dict[str, Any] = {f"_{op}": function for op, function in _ON_NUMBERS.items()} | {
        "inf": math.inf
    }
    lines = []
    for node, name in names.items():
        args = [names[arg] for arg in node.args]
        if node.op == "constant":
            namespace[name] = node.constant
        elif node.op == "option":
            lines.append(f"{name} = {given.get(str(node.name), f'options[{node.name!r}]')}")
        elif node.op == "where":
            lines.append(f"{name} = {args[1]} if {args[0]} else {args[2]}")
        elif node.op in SYMBOLS and node.op != "pow":  # ** would make a complex number where pow raises.
            lines.append(f"{name} = {args[0]} {SYMBOLS[node.op]} {args[1]}")
        else:
            lines.append(f"{name} = _{node.op}({', '.join(args)})")
    results, tests = [], ["True"]
    for node in nodes:
        name = names[node]
        within = f"{-largest!r} <= {name} <= {largest!r}"
        results.append(f"{name} if {within} else {name} * inf" if node in limits else name)
        tests.append(f"{name} == {name}" if node in limits else within)
    lines.append(f"return ({''.join(f'{x}, ' for x in results)}) if {' and '.join(tests)} else None")
    body = "".join(f"        {line}\n" for line in lines)
    handler = "    except (ArithmeticError, ValueError):\n        return None\n"
    exec(f"def terms(options, numbers):\n    try:\n{body}{handler}", namespace)
    function: Callable[..., tuple[float, ...] | None] = namespace["terms"]
    return function


def formula(node: Node) -> str:
    """A scalar node as a Python expression. A long part that has a name goes by that."""
    if node.op == "constant":
        return f"{node.constant:g}"
    if node.op in ("option", "input"):
        return str(node.name)
    args = []
    for arg in node.args:
        text = formula(arg)
        if arg.name and len(text) > 40:
            args.append(arg.name)
        else:
            args.append(f"({text})" if arg.op in SYMBOLS and node.op in (*SYMBOLS, "neg") else text)
    if node.op in SYMBOLS:
        return f" {SYMBOLS[node.op]} ".join(args)
    return f"-{args[0]}" if node.op == "neg" else f"{node.op}({', '.join(args)})"
