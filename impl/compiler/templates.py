"""Fills in the templates that kernels are generated from."""

import functools
from pathlib import Path
from typing import Any

import jinja2
import torch


def render(template: Path, **values: Any) -> str:
    """It may include the templates beside it."""
    return _environment(template.parent).get_template(template.name).render(**values)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _environment(folder: Path) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
