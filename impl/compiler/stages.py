"""Cuts a program after each root, division and decoding of 8 bits, for a software pipeline.

What waits for these slow operations would fill a CPU's scheduler. So each turn of the C kernel's loop starts
them for some elements, and uses their results for earlier ones.
"""

from truestep.impl.compiler.graph import Node
from truestep.impl.compiler.program import Program

_SLOW = ("div", "sqrt")


def assign(program: Program) -> dict[Node, int]:
    """Each tensor node's stage, from 0."""
    slow = {
        node
        for node in program.nodes
        if node.op in _SLOW or (node.op == "input" and program.encodings.get(str(node.name)) == "8bit")
    }
    stage: dict[Node, int] = {}
    for node in program.nodes:
        ready = (stage[arg] + (arg in slow) for arg in node.args if arg.is_tensor)
        stage[node] = max(ready, default=0)

    # All else is put off until it is needed, so that few values wait in registers.
    outputs = set(program.outputs.values())
    needed: dict[Node, int] = {}
    for node in reversed(program.nodes):
        if node not in outputs and node not in slow:
            stage[node] = needed[node]
        for arg in node.args:
            needed[arg] = min(needed.get(arg, stage[node]), stage[node])
    for node in program.nodes:
        if node.op == "input" and node.name in program.outputs:  # It is read before it is overwritten.
            stage[node] = min(stage[node], stage[program.outputs[str(node.name)]])
    return stage
