"""The values of a rule's scalar terms, in float64: on the host, or as tensors that stay on their device."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.impl.compiler import eager
from truestep.impl.compiler.graph import COMPARISONS, SYMBOLS, Node
from truestep.impl.tensors import count_dtype

_ON_NUMBERS: Mapping[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", *COMPARISONS)},
    **{op: getattr(math, op) for op in ("pow", "sqrt", "exp", "log", "tanh")},
    "div": operator.truediv,
    "sign": lambda x: float((x > 0) - (x < 0)),
    "maximum": max,
    "minimum": min,
    "stored": lambda x: x if count_dtype() == torch.float64 else float(np.float32(x)),
}


def evaluate(node: Node, options: Mapping[str, Any], known: dict[Node, Any]) -> Any:
    """A scalar node's value. Options may be floats, or float64 tensors. `known` is filled in on the way."""
    if node.op == "constant":
        return node.constant
    if node.op == "option":
        return options[str(node.name)]
    if node not in known:
        if node.op == "where" and not isinstance(test := evaluate(node.args[0], options, known), Tensor):
            return evaluate(node.args[1 if test else 2], options, known)
        args = [evaluate(arg, options, known) for arg in node.args]
        like = next((arg for arg in args if isinstance(arg, Tensor)), None)
        if like is None:
            known[node] = _ON_NUMBERS[node.op](*args)
        elif node.op == "stored":  # A derivative for a learned option is no use through a staircase.
            known[node] = like if like.requires_grad else like.to(count_dtype()).double()
        else:
            known[node] = eager.compute(node.op, args, torch.float64, like.device)
    return known[node]


def formula(node: Node) -> str:
    """A scalar node as a Python expression. A long part that has a name goes by that."""
    if node.op == "constant":
        return f"{node.constant:g}"
    if node.op == "option":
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
