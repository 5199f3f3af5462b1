"""Reads the values of a recordings file, and compares results with them."""

from typing import Any, TypeAlias, TypeVar

import msgspec
import numpy as np

from truestep.verify.core.errors import Violation

Value = TypeVar("Value")
Numbers: TypeAlias = np.ndarray[Any, Any]
"""A number, or lists of numbers nested to any depth, read as float64."""


class Malformed(Exception):
    """The file is at fault, and nothing has been shown about the code."""


def parse(value: Any, kind: type[Value]) -> Value:
    """An error says what was expected, and where."""
    try:
        return msgspec.convert(value, kind, dec_hook=lambda _, values: _numbers(values))
    except msgspec.ValidationError as error:
        raise Malformed(str(error)) from None


def _numbers(values: Any) -> Numbers:
    try:
        found = np.array(values)
    except ValueError:
        raise ValueError("Expected rows of equal lengths") from None
    if found.dtype.kind not in "iuf":
        raise ValueError("Expected only numbers")
    return found.astype(np.float64)


def require_close(what: str, actual: Any, recorded: Any, absolute: float, relative: float = 0.0) -> None:
    ours, theirs = np.asarray(actual, np.float64), np.asarray(recorded, np.float64)
    if ours.shape != theirs.shape and (ours.size or theirs.size):  # JSON keeps no shape for what is empty.
        raise Violation(f"{what} has shape {ours.shape}, where {theirs.shape} is recorded")
    if ours.size and not (close := np.isclose(ours, theirs, relative, absolute, equal_nan=True)).all():
        at = np.unravel_index(np.where(close, -1, np.abs(ours - theirs)).argmax(), ours.shape)
        place = f" at {list(map(int, at))}" if at else ""
        raise Violation(f"{what}{place} is {ours[at]:.10g}, where {theirs[at]:.10g} is recorded")
