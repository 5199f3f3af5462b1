"""Cuts a program at its reductions, into passes that are elementwise.

Every pass but the last only reads: it computes again whatever its reductions need. That costs little more
memory traffic than storing the state early, and the last pass sees the new state before it is rounded.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

from truestep.impl.compiler.graph import TENSOR_REDUCTIONS, Node
from truestep.impl.compiler.program import Program


class Pass(NamedTuple):
    program: Program
    results: list[Node]
    """The reductions of the whole program that its outputs give, in their order."""


class Passes(NamedTuple):
    reading: list[Pass]
    writing: Program
    stands_for: Mapping[Node, Node]
    """To a pass, a value that is per tensor is a scalar. This has the node that each such scalar replaces."""


@functools.cache
def split(program: Program) -> Passes:
    depth: dict[Node, int] = {}
    copies: dict[Node, Node] = {}
    for node in program.nodes:
        after = max((depth.get(arg, 0) for arg in node.args), default=0)
        depth[node] = 0 if node.op == "numel" else after + (node.op in TENSOR_REDUCTIONS)
        if node.per_tensor:
            copies[node] = Node("option", name=node.name or "per_tensor")
        else:
            copies[node] = dataclasses.replace(node, args=tuple(copies.get(arg, arg) for arg in node.args))

    # Every pass has all the columns, so that one description of the tensors serves them all.
    initial = dict.fromkeys(program.state_keys, Node("constant"))
    elementwise = dataclasses.replace(program, numbers={}, initial=initial)
    reading = []
    for level in range(1, max(depth.values()) + 1):
        results = [node for node in program.nodes if node.op in TENSOR_REDUCTIONS and depth[node] == level]
        named = {f"{node.op} {i}": node for i, node in enumerate(results)}
        outputs = {name: copies[node.args[0]] for name, node in named.items()}
        totals = {name: node.op for name, node in named.items()}
        if results:
            reading.append(Pass(dataclasses.replace(elementwise, outputs=outputs, totals=totals), results))
    outputs = {key: copies[node] for key, node in program.outputs.items() if not node.per_tensor}
    stands_for = {copy: node for node, copy in copies.items() if node.per_tensor}
    return Passes(reading, dataclasses.replace(elementwise, outputs=outputs), stands_for)


GRAD_SQUARES = Program(
    "grad_squares",
    {"squares": Node("input", name="grad", is_tensor=True)},
    {},
    {},
    totals={"squares": "sum_of_squares"},
)
"""The pass that gives the gradients' norm."""
