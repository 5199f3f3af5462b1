"""Finds the state of a rule that cannot be kept in few bits."""

import functools
from collections.abc import Iterable

from truestep.impl.compiler.graph import Node, in_order
from truestep.impl.compiler.program import Program

_SCALINGS = ("mul", "div", "neg")


@functools.cache
def holding_weights(program: Program) -> list[str]:
    """The keys whose values are weights, as an average of the parameter is, or from which alone the weights
    are worked out, as in dual averaging.

    A step changes those by a tiny part of their size. Weight decay in an update is not counted, nor is the
    difference between two weights.
    """
    weights: set[Node] = set()
    for node in program.nodes:
        tensors = _tensors(node)
        if node.op == "input":
            found = node.name == "param"
        elif node.op in ("add", "sub") and len(tensors) == 2:
            found = _adds_up_to_weights(program, node, weights)
        elif node.op in ("mul", "div"):
            factors = [x for x in tensors if x not in weights]
            found = len(tensors) == len(factors) + 1 and all(map(_is_near_one, factors))
            found &= node.op == "mul" or node.args[0] in weights
        else:
            passes_on = node.op in ("add", "sub", "neg", "where", "maximum", "minimum")
            found = passes_on and not weights.isdisjoint(tensors)
        if found:
            weights.add(node)
    return [key for key in program.state_keys if program.outputs.get(key) in weights] or _sources(program)


def _tensors(node: Node) -> list[Node]:
    """Its elementwise arguments, other than a condition."""
    return [arg for arg in node.args[node.op == "where" :] if arg.is_elementwise]


def _adds_up_to_weights(program: Program, total: Node, weights: set[Node]) -> bool:
    a, b = total.args
    if a in weights and b in weights:
        return total.op == "add" or any(map(_is_scaled, total.args))
    term, other = (a, b) if a in weights else (b, a)
    if term not in weights:
        return False
    may_be_decay = _is_scaled(term) and "grad" in _inputs(other)
    return not (may_be_decay and _has_param(_reached(program, [total])))


def _factors(term: Node) -> list[Node]:
    if term.op not in _SCALINGS:
        return [term]
    return [factor for arg in term.args for factor in _factors(arg)]


def _is_scaled(term: Node) -> bool:
    """Whether it has a factor such as weight_decay, and not only such as 1 - lr * weight_decay."""
    return any(not x.is_elementwise and not _is_near_one(x) for x in _factors(term))


def _is_near_one(factor: Node) -> bool:
    if factor.op in ("add", "sub"):
        return any(x.op == "constant" and x.constant == 1 for x in factor.args)
    return factor.op == "exp"


def _sources(program: Program) -> list[str]:
    """The keys that the new parameter is made of, if it does not start from the old one."""
    keys = {program.outputs[key]: key for key in program.state_keys if key in program.outputs}
    reached = _reached(program, keys)
    sources = [] if _has_param(reached) else [node for node in keys if node in reached]
    return [keys[node] for node in sorted(sources, key=lambda node: "param" not in _inputs(node))]


def _reached(program: Program, ends: Iterable[Node]) -> set[Node]:
    """What the new parameter's elements are made of, without looking beyond `ends`."""
    reached, stops = {program.outputs["param"]}, set(ends)
    for node in reversed(program.nodes):
        if node in reached and node not in stops:
            reached.update(_tensors(node))
    return reached


def _has_param(nodes: set[Node]) -> bool:
    return any(node.op == "input" and node.name == "param" for node in nodes)


@functools.cache
def cancelling(program: Program) -> list[str]:
    """The keys of two tensors whose difference is under a root, as in a variance, or none.

    Their separate rounding errors can bring that to zero, and rules divide by such roots.
    """
    keys = set(program.state_keys)
    for root in (node for node in program.nodes if node.op in ("sqrt", "pow") and node.is_elementwise):
        pending = [] if root.op == "pow" and _is_whole_power(root) else [root.args[0]]
        while pending:
            node = pending.pop()
            tensors = _tensors(node)
            if len(tensors) == 2 and _is_difference(node):
                first, second = (_inputs(arg) & keys for arg in tensors)
                if first and second and first.isdisjoint(second):
                    return sorted(first | second)
            passes_on = node.op in ("add", "mul", "div", "maximum", "minimum", "abs")
            if node.op == "where" or (len(tensors) == 1 and passes_on):
                pending += tensors
    return []


def _is_whole_power(power: Node) -> bool:
    exponent = power.args[1]
    return exponent.op == "constant" and exponent.constant > 0 and exponent.constant.is_integer()


def _is_difference(node: Node) -> bool:
    """a - b, or as addcmul has it, a + -1 * b."""
    return node.op in ("add", "sub") and (node.op == "sub") == (_sign(node.args[0]) == _sign(node.args[1]))


def _sign(term: Node) -> int:
    """As it is written."""
    if term.op in ("mul", "div"):
        return _sign(term.args[0]) * _sign(term.args[1])
    return -_sign(term.args[0]) if term.op == "neg" else -1 if term.constant < 0 else 1


def _inputs(node: Node) -> set[str]:
    return {str(x.name) for x in in_order([node]) if x.op == "input"}
