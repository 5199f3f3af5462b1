"""Saves the fused kernels a division or a root, where a rule allows it. These two bound their speed on a CPU.

The loop and foreach compute the rule as it is written, since the other form would cost them temporaries.
"""

import dataclasses

from truestep.impl.compiler.graph import Node
from truestep.impl.compiler.tracing import Program

QUOTIENT_RANGE = (2.0**-100, 2.0**100)
"""Inside it, a quotient has neither underflowed nor overflowed, in any type that kernels compute in."""


class _Merged(Node):
    """Its own operation, which fused kernels may write in another form."""


def merged(node: Node) -> Node:
    """Lets `sqrt(a) / sqrt(b)` take one root, and `x - a / d - b / d` one division."""
    return _Merged(node.op, node.args, is_tensor=node.is_tensor)


def fewer(program: Program) -> Program:
    """The program with those forms. It has the same scalar terms, though perhaps in another order."""
    new: dict[Node, Node] = {}
    for node in program.nodes:
        args = tuple(new.get(arg, arg) for arg in node.args)
        if isinstance(node, _Merged) and (other := _other_form(node.op, *args)) is not None:
            new[node] = dataclasses.replace(other, name=node.name)
        elif any(arg in new for arg in node.args):
            new[node] = dataclasses.replace(node, args=args)
    return dataclasses.replace(program, outputs={key: new.get(x, x) for key, x in program.outputs.items()})


def _other_form(op: str, left: Node, right: Node) -> Node | None:
    if op == "div" and left.op == right.op == "sqrt":
        parts = (*left.args, *right.args)
        return _tensor("root_of_quotient", Node("div", parts, "ratio", is_tensor=True), *parts)
    if op == left.op == "sub" and left.args[1].op == right.op == "div":
        start, ((a, divisor), (b, other_divisor)) = left.args[0], (left.args[1].args, right.args)
        if divisor is other_divisor:
            return _tensor("sub", start, _tensor("div", _tensor("add", a, b), divisor))
    return None


def _tensor(op: str, *args: Node) -> Node:
    return Node(op, args, is_tensor=True)
