"""Spells a program out as source code, for the C and Triton templates."""

import keyword
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from truestep.impl.compiler import templates
from truestep.impl.compiler.graph import COMPARISONS, SYMBOLS, Node
from truestep.impl.compiler.terms import formula
from truestep.impl.compiler.tracing import Program
from truestep.impl.errors import StepRefused
from truestep.impl.optim.tensors import COMPUTE_DTYPE

_C_WORDS = "auto case char const default do double enum extern float goto inline int long register restrict"
_C_WORDS += " short signed sizeof static struct switch typedef union unsigned void volatile"
_TEMPLATE_WORDS = "bits block i load mask maximum n offset offsets owners real row store stored table tl"
_TEMPLATE_WORDS += " choose from_bits half minimum sign to_bits two word"
_TEMPLATE_WORDS += " AHEAD BLOCK CLAIM LINE Job Row linux unix"
_INFIX = SYMBOLS.keys() - {"pow"}
_RESERVED = frozenset([*keyword.kwlist, *_C_WORDS.split(), *_TEMPLATE_WORDS.split(), "sqrt", "sqrtf"])


def render(
    template: str, program: Program, dtype: torch.dtype, functions: Mapping[str, str], **extra: Any
) -> str:
    """Fill in a kernel template. `functions` has format strings for the operations that are not infix."""
    if lacking := {node.op for node in program.nodes} - {"input", "neg", *_INFIX, *functions}:
        raise StepRefused(
            f"The rule {program.name} uses {min(lacking)} on a tensor, which the fused kernels lack, since "
            "they could not round it alike. Leave out fused=True."
        )
    taken = set(_RESERVED)

    def identifier(wanted: str) -> str:
        base = re.sub(r"\W+|^(?=\d)", "_", wanted, flags=re.ASCII)
        name, repeat = base, 0
        while name in taken:
            repeat += 1
            name = f"{base}_{repeat}"
        taken.add(name)
        return name

    pointers = {column: identifier(f"{column}_ptr") for column in program.columns}
    inputs = [node for node in program.nodes if node.op == "input"]
    names = {node: identifier(str(node.name)) for node in inputs}
    names |= {node: identifier(node.name or f"s{i}") for i, node in enumerate(program.scalars)}

    def operand(node: Node, nested: bool) -> str:
        if node in names:
            return names[node]
        return f"({spell(node)})" if nested and node.op not in functions else spell(node)

    def spell(node: Node) -> str:
        if node.op in functions:
            args = [operand(arg, nested=False) for arg in node.args]
            if node.op == "where" and not node.args[0].is_tensor:
                args[0] += " != 0"
            return functions[node.op].format(*args)
        args = [operand(arg, nested=True) for arg in node.args]
        return f"-{args[0]}" if node.op == "neg" else f" {SYMBOLS[node.op]} ".join(args)

    uses = Counter(arg for node in program.nodes for arg in node.args)
    for node in program.nodes:  # An operand that is spelled twice is computed once.
        uses.update(
            arg for i, arg in enumerate(node.args) if functions.get(node.op, "").count(f"{{{i}}}") > 1
        )
    output_of = {node: key for key, node in program.outputs.items()}
    statements = []
    for node in program.nodes:
        if node.op not in ("input", *COMPARISONS) and (node.name or node in output_of or uses[node] > 1):
            text = spell(node)
            names[node] = identifier(f"new_{output_of[node]}" if node in output_of else node.name or "term")
            statements.append((names[node], text))

    return templates.render(
        Path(__file__).parents[1] / "optim" / "backends" / template,
        title=re.sub(r"\W", "_", program.name),
        dtype=templates.dtype_name(dtype),
        compute=templates.dtype_name(COMPUTE_DTYPE[dtype]),
        pointers=list(pointers.values()),
        scalars=[(names[node], _comment(formula(node)) if node.args else "") for node in program.scalars],
        loads=[(names[node], pointers[str(node.name)]) for node in inputs],
        statements=statements,
        stores=[(names[node], pointers[key]) for key, node in program.outputs.items()],
        **extra,
    )


def _comment(text: str) -> str:
    return text.replace("*/", "* /")
