"""Finds the state of a rule that cannot be kept in few bits."""

import functools

from truestep.impl.compiler.graph import Node, in_order
from truestep.impl.compiler.program import Program


@functools.cache
def holding_weights(program: Program) -> list[str]:
    """The keys whose values are weights, as an average of the parameter is.

    A step changes those by a tiny part of their size. Weight decay in a gradient is not counted.
    """
    weights: set[Node] = set()
    for node in program.nodes:
        tensors = [arg for arg in node.args[node.op == "where" :] if arg.is_elementwise]
        if node.op == "input":
            found = node.name == "param"
        elif node.op in ("add", "sub"):
            found = any(x in weights and not _is_penalty(x, node) for x in tensors)
        elif node.op in ("mul", "div"):
            found = len(tensors) == 1 and tensors[0] in weights
        else:
            found = node.op in ("neg", "where", "maximum", "minimum") and not weights.isdisjoint(tensors)
        if found:
            weights.add(node)
    return [key for key in program.state_keys if program.outputs.get(key) in weights]


def _is_penalty(term: Node, total: Node) -> bool:
    """Whether `total` is a gradient plus `term`, which is an option times the parameter."""
    scaled = term.op == "mul" and any(arg.op == "option" for arg in term.args)
    return scaled and any("grad" in _inputs(arg) for arg in total.args if arg is not term)


@functools.cache
def cancelling(program: Program) -> list[str]:
    """The keys of two tensors whose difference is under a root, as in a variance, or none.

    Their separate rounding errors can bring that to zero, and rules divide by such roots.
    """
    keys = set(program.state_keys)
    for root in (node for node in program.nodes if node.op == "sqrt" and node.is_elementwise):
        pending = [root.args[0]]
        while pending:
            node = pending.pop()
            tensors = [arg for arg in node.args if arg.is_elementwise]
            if node.op == "sub" and len(tensors) == 2:
                first, second = (_inputs(arg) & keys for arg in tensors)
                if first and second and first.isdisjoint(second):
                    return sorted(first | second)
            if len(tensors) == 1 and node.op in ("add", "mul", "div", "maximum", "abs"):
                pending += tensors
    return []


def _inputs(node: Node) -> set[str]:
    return {str(x.name) for x in in_order([node]) if x.op == "input"}
