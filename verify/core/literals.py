"""Writes values as Python source, for the programs that build a subject."""

import math
from collections.abc import Mapping
from typing import Any


class Code(str):
    """A value that is written into a program as it stands."""

    def __repr__(self) -> str:
        return str(self)


def literal(value: Any) -> str:
    """The value as Python source."""
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    return repr(value)


def keywords(options: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={literal(value)}" for name, value in options.items())
