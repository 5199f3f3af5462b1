"""Finds the value that an argument means: a Variable, its name, or a real tensor."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from torch import Tensor, fx

from truestep.impl.spelling import did_you_mean
from truestep.impl.static import capture, recorder
from truestep.impl.static.core import Core

Value: TypeAlias = Tensor | str
Values: TypeAlias = Value | Iterable[Value]


def listed(values: Any) -> list[Any]:
    if values is None:
        return []
    return list(values) if isinstance(values, Iterable) and not isinstance(values, Tensor | str) else [values]


def node_of(core: Core, value: Any, role: str) -> fx.Node:
    """Call this while `capture.building`, since a real tensor may have to be added."""
    if isinstance(value, Tensor):
        return recorder.current(capture.as_variable(core, value))
    if not isinstance(value, str):
        raise TypeError(f"{role} takes values of the program or their names, not {value!r:.60}.")
    if value in core.names and isinstance(core.names[value].meta.get("val"), Tensor):
        return core.names[value]
    raise ValueError(
        f"{role} names {value!r}, which the program does not have.{did_you_mean(value, core.names)}"
    )
