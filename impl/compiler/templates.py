"""Fills in the templates that kernels are generated from."""

import functools
import re
from pathlib import Path
from typing import Any

import jinja2
import torch

from truestep.impl.compiler import encodings, graph, rounding
from truestep.impl.tensors import COMPUTE_DTYPE

_SHARED = Path(__file__).parent
_CONSTANTS = {
    "reductions": graph.REDUCTIONS,
    "multipliers": rounding.MULTIPLIERS,
    "stride": rounding.STRIDE,
    "encodings": encodings,
}
_COMMENT = re.compile(r"/\*.*?\*/|\{#.*?#\}|# [^\n]*", re.DOTALL)


def render(template: Path, dtype: torch.dtype, **values: Any) -> str:
    """The source for tensors of `dtype`. A template may include those beside it, and those beside this."""
    stored, compute = (str(x).removeprefix("torch.") for x in (dtype, COMPUTE_DTYPE[dtype]))
    found = _environment(template.parent).get_template(template.name)
    return found.render(_CONSTANTS, dtype=stored, compute=compute, **values)


@functools.cache
def words(template: Path) -> frozenset[str]:
    """Every identifier in a template and in those that it may include. Generated names must avoid them."""
    same_language = f"*{''.join(template.suffixes)}"
    paths = [*template.parent.glob(same_language), *_SHARED.glob(same_language)]
    texts = (_COMMENT.sub(" ", path.read_text(encoding="utf-8")) for path in paths)
    return frozenset(word for text in texts for word in re.findall(r"\w+", text))


@functools.cache
def _environment(folder: Path) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader([folder, _SHARED]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
