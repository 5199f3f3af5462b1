"""What an optimizer holds, in a form in which two optimizers can be compared."""

import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

_DEPTH = 6


class Place(NamedTuple):
    name: str
    in_group: bool
    """Whether it is a key of the first parameter group, and not an attribute."""


def contents(optimizer: Any) -> dict[Place, str]:
    attributes = dict(getattr(optimizer, "__dict__", {}))
    group = first_group(optimizer)
    # The groups are copies of the defaults.
    attributes["defaults"] = {k: x for k, x in attributes.get("defaults", {}).items() if k not in group}
    attributes["param_groups"] = [
        {k: x for k, x in each.items() if k not in group} for each in attributes.get("param_groups", ())
    ]
    return {
        Place(name, in_group): _text(value, (id(optimizer),))
        for in_group, values in ((False, attributes), (True, group))
        for name, value in values.items()
    }


def first_group(optimizer: Any) -> Mapping[str, Any]:
    return next(iter(getattr(optimizer, "param_groups", ())), {})


def _text(value: Any, within: tuple[int, ...]) -> str:
    """`within` has the objects that hold this one."""
    if id(value) in within or len(within) > _DEPTH:
        return "..."
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided:
        return f"{value.dtype} {value.shape} {value.flatten()[:64].tolist()}"
    if isinstance(value, Mapping):
        parts = [x for pair in value.items() for x in pair]
    elif isinstance(value, list | tuple):
        parts = list(value)
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, value.keywords]
    elif inspect.ismethod(value):
        parts = [value.__func__, value.__self__]
    elif inspect.isfunction(value):
        parts = [value.__code__, value.__defaults__, inspect.getclosurevars(value).nonlocals]
    elif hasattr(value, "__dict__") and not (inspect.isclass(value) or inspect.ismodule(value)):
        parts = [type(value), vars(value)]
    else:
        return re.sub(r"0x[0-9a-f]+", "", repr(value))
    return str([_text(part, (*within, id(value))) for part in parts])
