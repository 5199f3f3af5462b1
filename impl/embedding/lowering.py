"""Spells a row's rule out as statements, for the C and Triton templates."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from truestep.impl.compiler.graph import SYMBOLS, Node, in_order
from truestep.impl.compiler.tracing import Program
from truestep.impl.embedding import rules


class Statement(NamedTuple):
    name: str
    op: str
    text: str
    """The expression; the key of an input; or the name of what a reduction adds up."""


@dataclass(frozen=True)
class Lowered:
    program: Program
    per_row: Collection[Node]
    statements: Mapping[Node, Statement]
    """Each after those that it reads."""
    scalars: list[str]

    def elementwise(self, *results: Node) -> list[Statement]:
        """What one pass over a row must compute for `results`, once the row's single values are known."""
        needed = set(results)
        for node in reversed(self.program.nodes):
            if node in needed and node not in self.per_row:
                needed.update(node.args)
        return [line for node, line in self.statements.items() if node in needed and node not in self.per_row]


def lower(program: Program, functions: Mapping[str, str], per_row: Mapping[str, str]) -> Lowered:
    """The mappings have format strings for what is not infix: on elements, and on a row's single values."""
    # The number keeps a rule's names apart from each other and from the templates'.
    names = {
        node: re.sub(r"\W", "_", f"{node.name or 'term'}_{number}")
        for number, node in enumerate(in_order(program.outputs.values()))
    }
    single, statements = rules.per_row(program), {}
    for node in program.nodes:
        args = [names[arg] for arg in node.args]
        if node.op == "input" or node.op in rules.REDUCTIONS:
            text = args[0] if args else str(node.name)
        elif form := (per_row if node in single else functions).get(node.op):
            text = form.format(*args)
        else:
            text = f" {SYMBOLS[node.op]} ".join(args)
        statements[node] = Statement(names[node], node.op, text)
    return Lowered(program, single, statements, [names[node] for node in program.scalars])
