"""Each update of a row, written once. They are traced as the dense optimizers' rules are.

`grad` is the row's whole gradient, already summed over its occurrences. Unlike a dense rule, these may
reduce over the row.
"""

from collections.abc import Mapping

from truestep.impl.compiler.graph import REDUCTIONS, Node, apply, sqrt, where
from truestep.impl.compiler.program import Program
from truestep.impl.compiler.tracing import Options, Rule, State

ROW_STATE = "row_sum"
"""The one state key that holds a number for each row, and not for each element."""


def _decayed(param: Node, grad: Node, h: Options) -> tuple[Node, Node]:
    if not h.weight_decay:
        return param, grad
    if h.decoupled:
        return param * (1 - h.lr * h.weight_decay), grad
    return param, grad + h.weight_decay * param


def _limited(param: Node, h: Options) -> Node:
    if not h.max_norm:
        return param
    norm = sqrt(apply("sum_over_row", param * param))
    return param * where(norm > h.max_norm, h.max_norm / norm, 1)


def sgd(param: Node, grad: Node, state: State, h: Options) -> dict[str, Node]:
    param, grad = _decayed(param, grad, h)
    return {"param": _limited(param - h.lr * grad, h)}


def adagrad(param: Node, grad: Node, state: State, h: Options) -> dict[str, Node]:
    """Duchi, Hazan and Singer 2011, JMLR 12, in its diagonal form."""
    param, grad = _decayed(param, grad, h)
    total = state["sum"] + grad * grad
    return {"sum": total, "param": _limited(param - h.lr * grad / (sqrt(total) + h.eps), h)}


def rowwise_adagrad(param: Node, grad: Node, state: State, h: Options) -> dict[str, Node]:
    """Adagrad with one accumulator for the row, which grows by the mean square."""
    param, grad = _decayed(param, grad, h)
    total = state[ROW_STATE] + apply("mean_over_row", grad * grad)
    step_size = h.lr / (sqrt(total) + h.eps)
    return {ROW_STATE: total, "param": _limited(param - step_size * grad, h)}


RULES: Mapping[str, Rule] = {rule.__name__: rule for rule in (sgd, adagrad, rowwise_adagrad)}


def per_row(program: Program) -> set[Node]:
    """The tensor nodes that have one value for a whole row."""
    found: set[Node] = set()
    for node in program.nodes:
        if node.op == "input":
            if node.name == ROW_STATE:
                found.add(node)
        elif node.op in REDUCTIONS or all(arg in found for arg in node.args if arg.is_tensor):
            found.add(node)
    return found
