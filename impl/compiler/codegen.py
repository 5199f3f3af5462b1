"""Writes a program as C or Triton statements, and fills in a kernel's template with them.

The template decides how tensors are found and moved. It gets the arithmetic as `code`, a `Code`.
"""

import keyword
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from truestep.impl.compiler import elementary, elementary_code, stages, templates
from truestep.impl.compiler.graph import COMPARISONS, REDUCTIONS, SYMBOLS, Node
from truestep.impl.compiler.program import Program
from truestep.impl.compiler.terms import formula

_C_WORDS = "auto break case char const continue default do double enum extern float goto inline int linux "
_C_WORDS += "long register restrict short signed sizeof static struct switch typedef union unix unsigned "
_C_WORDS += "void volatile"

Functions = Mapping[str, str]
"""A format string for each operation that a language does not write as an infix operator."""

_ELEMENTARY: Functions = {
    op: f"{name}({', '.join(['{}'] * elementary.ARITY[op])})" for op, name in elementary_code.NAMES.items()
}


def _c_row_functions(dtype: torch.dtype) -> Functions:
    """On the values that a whole row shares."""
    return {"sqrt": f"__builtin_sqrt{'' if dtype == torch.float64 else 'f'}({{}})", "where": "({} ? {} : {})"}


_C_FUNCTIONS: Functions = {
    "abs": "magnitude({})",
    "maximum": "maximum({}, {})",
    "minimum": "minimum({}, {})",
    "sign": "sign({})",
    "sqrt": "root({})",
    "where": "choose({}, {}, {})",
    **_ELEMENTARY,
}
"""On vectors. operations.c.jinja defines them."""


def _triton_functions(dtype: torch.dtype) -> Functions:
    functions = {
        "abs": "tl.abs({})",
        "maximum": "tl.where({1} != {1}, {1}, tl.where({1} > {0}, {1}, {0}))",
        "minimum": "tl.where({1} != {1}, {1}, tl.where({1} < {0}, {1}, {0}))",
        "sign": "(({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype))",
        "sqrt": "tl.sqrt({})",
        "where": "tl.where({}, {}, {})",
        **_ELEMENTARY,
    }
    if dtype != torch.float64:  # In float32, tl.sqrt and / are approximate on a GPU.
        functions |= {"sqrt": "tl.sqrt_rn({})", "div": "tl.div_rn({}, {})"}
    return functions


def render(
    template: Path,
    program: Program,
    dtype: torch.dtype,
    *,
    per_row: Collection[Node] | None = None,
    **values: Any,
) -> str:
    """The kernel's source, in the language that the template's suffix names.

    An embedding's kernel gives `per_row`, the nodes that have one value for a row. All others are vectors.
    """
    in_c = ".c" in template.suffixes
    on_vectors = _C_FUNCTIONS if in_c else _triton_functions(dtype)
    on_rows = _c_row_functions(dtype) if in_c else on_vectors
    reserved = [*keyword.kwlist, *_C_WORDS.split(), *templates.words(template), *elementary_code.WORDS]
    code = Code(program, on_vectors, on_rows, per_row or (), reserved, pipelined=in_c and per_row is None)
    used = sorted({node.op for node in program.nodes} & _ELEMENTARY.keys())
    if used and in_c:
        values["elementary_functions"] = elementary_code.in_c(used, dtype)
    source = templates.render(template, dtype, code=code, title=re.sub(r"\W", "_", program.name), **values)
    if used and not in_c:
        source += elementary_code.in_triton(used, dtype, interpreted=values["interpreted"])
    return source


class Statement(NamedTuple):
    name: str
    op: str
    text: str
    """The expression; the column of an input; or the name of what a reduction adds up."""


class Stage(NamedTuple):
    """A part of a software pipeline."""

    given: list[str]
    """The names of the values that the stage before it hands on."""
    loads: list[tuple[str, str]]
    arithmetic: list[Statement]
    stores: list[tuple[str, str]]


class Code:
    """A program's statements, under the rule's own names where those are free."""

    def __init__(
        self,
        program: Program,
        on_vectors: Functions,
        on_rows: Functions,
        per_row: Collection[Node],
        reserved: Iterable[str],
        *,
        pipelined: bool,
    ) -> None:
        self.program, self.per_row = program, per_row
        self._functions = {node: on_rows if node in per_row else on_vectors for node in program.nodes}
        self._stage = stages.assign(program) if pipelined else dict.fromkeys(program.nodes, 0)
        self.second_roots = [node for node in program.nodes if node.op == "sqrt" and pipelined][1::2]
        self._functions |= {node: {"sqrt": "second_root({})"} for node in self.second_roots}
        self._taken = set(reserved)

        self.pointers = {
            column: self._identifier(f"{column}_ptr") for column in [*program.columns, *program.totals]
        }
        """By column. A tensor that is stored in two is loaded and stored under the first."""
        inputs = [node for node in program.nodes if node.op == "input"]
        self.names = {node: self._identifier(str(node.name)) for node in inputs}
        self.names |= {x: self._identifier(x.name or f"s{i}") for i, x in enumerate(program.scalars)}
        self.statements = {node: Statement(self.names[node], "input", str(node.name)) for node in inputs}
        """Each after those that it reads. Any other node is part of an expression."""
        output_of = {node: f"new_{key}" for key, node in program.outputs.items()}
        for node in self._nodes_to_name():
            text = self._expression(node)
            self.names[node] = self._identifier(output_of.get(node) or node.name or "term")
            self.statements[node] = Statement(self.names[node], node.op, text)

    @property
    def scalars(self) -> list[tuple[str, str]]:
        """Each scalar term's name, and its formula for a comment unless it is a plain option or number."""
        return [
            (self.names[node], formula(node).replace("*/", "* /") if node.args else "")
            for node in self.program.scalars
        ]

    def pointer(self, key: str) -> str:
        return self.pointers[self.program.parts.get(key, [key])[0]]

    @property
    def loads(self) -> list[tuple[str, str]]:
        """Each input's name and pointer."""
        return [(x.name, self.pointer(x.text)) for x in self.statements.values() if x.op == "input"]

    @property
    def arithmetic(self) -> list[Statement]:
        return [x for x in self.statements.values() if x.op != "input"]

    @property
    def stores(self) -> list[tuple[str, str]]:
        """Each output's name and pointer."""
        return [(self.names[node], self.pointer(key)) for key, node in self.program.outputs.items()]

    @property
    def stages(self) -> list[Stage]:
        made = {line.name: self._stage[node] for node, line in self.statements.items()}
        last_read = dict.fromkeys(made, 0)
        for node in self.statements:
            for name in self._names_read(node):
                last_read[name] = max(last_read[name], self._stage[node])
        return [
            Stage(
                [name for name in made if made[name] < stage <= last_read[name]],
                [x for x in self.loads if made[x[0]] == stage],
                [x for x in self.arithmetic if made[x.name] == stage],
                [x for x in self.stores if made[x[0]] == stage],
            )
            for stage in range(max(made.values()) + 1)
        ]

    def _names_read(self, node: Node) -> Iterator[str]:
        """Those of the tensors in its expression."""
        for arg in node.args:
            if arg in self.statements:
                yield self.names[arg]
            elif arg.is_tensor:
                yield from self._names_read(arg)

    def elementwise(self, *results: Node) -> list[Statement]:
        """What one pass over a row must compute for `results`, once the row's single values are known."""
        needed = set(results)
        for node in reversed(self.program.nodes):
            if node in needed and node not in self.per_row:
                needed.update(node.args)
        return [x for node, x in self.statements.items() if node in needed and node not in self.per_row]

    def _nodes_to_name(self) -> list[Node]:
        """Those that get a statement, in order. A comparison never does, as it is not a number."""
        uses: Counter[Node] = Counter()
        needed = set(self.program.outputs.values())
        for node in self.program.nodes:
            form = self._functions[node].get(node.op, "")
            for i, arg in enumerate(node.args):
                uses[arg] += max(1, form.count(f"{{{i}}}"))
                if node.op in REDUCTIONS or (arg in self.per_row and node not in self.per_row):
                    needed.add(arg)  # It is computed in another loop than its user.
                if arg.is_tensor and self._stage[arg] < self._stage[node]:
                    needed.add(arg)
        return [
            node
            for node in self.program.nodes
            if node.op not in ("input", *COMPARISONS)
            and (node.name or node in needed or uses[node] > 1 or node.op in REDUCTIONS)
        ]

    def _identifier(self, wanted: str) -> str:
        base = re.sub(r"\W+|^(?=\d)", "_", wanted, flags=re.ASCII)
        name, repeat = base, 0
        while name in self._taken:
            repeat += 1
            name = f"{base}_{repeat}"
        self._taken.add(name)
        return name

    def _expression(self, node: Node) -> str:
        if node.op in REDUCTIONS:
            return self.names[node.args[0]]
        if form := self._functions[node].get(node.op):
            args = [self.names.get(arg) or self._expression(arg) for arg in node.args]
            if node.op == "where" and not node.args[0].is_tensor:
                args[0] += " != 0"
            return form.format(*args)
        args = [self._operand(arg) for arg in node.args]
        return f"-{args[0]}" if node.op == "neg" else f" {SYMBOLS[node.op]} ".join(args)

    def _operand(self, node: Node) -> str:
        """As an operator takes it."""
        if node in self.names:
            return self.names[node]
        text = self._expression(node)
        return text if node.op in self._functions[node] else f"({text})"
