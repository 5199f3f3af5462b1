"""Reads an optimizer's back ends and options from its signature, and proposes values for them."""

import inspect
import math
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from truestep.verify.core.literals import Code

GROUP = "group."
"""An option named `group.KEY` is no argument of the constructor, but a key in every parameter group."""

_PATH_FLAG = re.compile(
    r"(use_|enable_)?(for_?each|fused?|triton|multi_?tensor|differentiable|capturable|vectori[sz]ed|batched)"
    r"(_kernels?|_ops|_step|_apply|_map)?"
)
_PATH_CHOICE = ("backend", "impl", "implementation", "kernel")

# Options that mean the same in every optimizer, so these values are valid whatever the class.
# None stands for a value near the default.
CONVENTIONAL: Mapping[str, tuple[Any, ...] | None] = {
    "lr": None,
    "betas": None,
    "weight_decay": (0.1, 0.0),
    "momentum": (0.7, 0.0),
    "dampening": (0.3,),
    "eps": (1e-2,),
    "lr_decay": (0.3,),
    "initial_accumulator_value": (0.6,),
    "maximize": None,
    "nesterov": None,
    "amsgrad": None,
    "centered": None,
}
WORKING_LR = 0.1
"""Large enough that a step stands well clear of the parameter's rounding."""


@dataclass(frozen=True)
class Option:
    default: Any
    values: tuple[Any, ...]
    """Others than the default, the most telling first."""
    certain: bool
    """Whether the values are surely valid, and not merely accepted."""


@dataclass(frozen=True)
class Signature:
    takes: str
    """What the first argument is: "params", "model" or "optimizer"."""
    paths: Mapping[str, Mapping[str, Any]]
    """The flags for each back end. The first is the simplest."""
    options: Mapping[str, Option]
    given: Mapping[str, Any]
    """Arguments that every run passes: the user's, required ones, and a working learning rate."""
    defaults: Mapping[str, Any]
    unknown: tuple[str, ...]
    """Required arguments for which there is no guess."""


def read(cls: Callable[..., Any], fixed: Mapping[str, Any]) -> Signature:
    first, *arguments = _parameters(cls) or [inspect.Parameter("params", inspect.Parameter.POSITIONAL_ONLY)]
    given, unknown, options = dict(fixed), [], {}
    flags: dict[str, dict[str, Any]] = {}
    plain: dict[str, Any] = {}
    for argument in arguments:
        name, default = argument.name, argument.default
        if name in fixed:
            continue
        if is_path_flag(name) and (default is None or isinstance(default, bool)):
            flags[name] = {name: True}
            plain |= {name: False} if default is not False else {}
        elif name in _PATH_CHOICE and (choices := _choices(argument)):
            flags |= {str(choice): {name: choice} for choice in choices if choice != default}
        else:
            if name == "lr" and not (isinstance(default, float | int) and default >= WORKING_LR):
                default = given[name] = WORKING_LR
            elif default is inspect.Parameter.empty:
                if (default := _guess(argument)) is None:
                    unknown.append(name)
                    continue
                given[name] = default
            if values := tuple(value for value in _values(argument, default) if value != default):
                certain = name in CONVENTIONAL or isinstance(values[0], bool | str) or _is_decay(default)
                options[name] = Option(default, values, certain)
    takes = "params"
    if re.fullmatch(r"model|module|net(work)?", first.name):
        takes = "model"
    elif re.fullmatch(r"(base_|inner_)?(optimizer|optim|opt)", first.name):
        takes = "optimizer"
    return Signature(
        takes,
        {"loop" if flags else "default": plain, **{name: plain | flag for name, flag in flags.items()}},
        options,
        given,
        {x.name: x.default for x in arguments if x.default is not inspect.Parameter.empty},
        tuple(unknown),
    )


def is_path_flag(name: str) -> bool:
    return _PATH_FLAG.fullmatch(name) is not None


def accepts(cls: Callable[..., Any], name: str) -> bool:
    """Whether the constructor could take the keyword."""
    own = inspect.signature(cls).parameters.values()
    return name.startswith(GROUP) or any(x.name == name or x.kind is x.VAR_KEYWORD for x in own)


def _parameters(cls: Callable[..., Any]) -> list[inspect.Parameter]:
    """The named ones. A constructor that only passes `*args` or `**kwargs` on has its parent's too."""
    found: dict[str, inspect.Parameter] = {}
    for owner in cls.__mro__ if inspect.isclass(cls) else [cls]:
        if owner is Optimizer and found:
            break
        try:
            own = list(inspect.signature(owner, eval_str=True).parameters.values())
        except (NameError, TypeError, AttributeError, SyntaxError):
            own = list(inspect.signature(owner).parameters.values())
        except ValueError:
            break
        named = [x for x in own if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        if owner is Optimizer:
            named = named[:1]
        inherited = bool(found)
        for argument in named[inherited:]:
            if not (inherited and argument.default is argument.empty):
                found.setdefault(argument.name, argument)
        if owner is Optimizer or not any(x.kind is x.VAR_KEYWORD for x in own):
            break
    return list(found.values())


def _guess(argument: inspect.Parameter) -> Any:
    name = argument.name
    if re.search(r"optimizer$", name):
        return Code("torch.optim.SGD")
    if name in ("params", "model"):
        return Code("params" if name == "params" else "torch.nn.ParameterList(params)")
    if name == "betas":
        return (0.9, 0.999)
    if values := CONVENTIONAL.get(name):
        return values[0]
    if argument.annotation is int or re.search(r"^(num|n|total)_|(steps|iterations|epochs)$", name):
        return 1000
    return 0.5 if argument.annotation is float else None


def _choices(argument: inspect.Parameter) -> tuple[Any, ...]:
    for annotation in (argument.annotation, *typing.get_args(argument.annotation)):
        if typing.get_origin(annotation) is typing.Literal:
            return tuple(x for x in typing.get_args(annotation) if isinstance(x, str | int | None))
    return ()


def _values(argument: inspect.Parameter, default: Any) -> tuple[Any, ...]:
    types = [argument.annotation, *typing.get_args(argument.annotation)]
    if choices := _choices(argument):
        return choices
    if isinstance(default, bool):
        return (not default,)
    if (usual := CONVENTIONAL.get(argument.name)) and isinstance(default, int | float | None):
        return usual
    if isinstance(default, tuple | list) and default and all(isinstance(x, float | int) for x in default):
        # Each moves by its own amount, so that no two can be confused.
        near = tuple(
            _near(float(x))[0] * 0.64**i if isinstance(x, float) else x for i, x in enumerate(default)
        )
        return (tuple(float(f"{x:.3g}") if isinstance(x, float) else x for x in near),)
    if isinstance(default, float) or (isinstance(default, int) and (float in types or argument.name == "lr")):
        return _near(float(default))
    if isinstance(default, int):
        if default == 0 and int not in types:
            return (0.1,)
        return (3, 2 * default) if default > 3 else (max(default, 0) + 2,)
    if default is None:
        return next(
            (x for kind, x in ((bool, (True, False)), (float, (0.5,)), (int, (3,))) if kind in types), ()
        )
    return ()


def _is_decay(value: object) -> bool:
    return isinstance(value, float) and 0.5 < value < 1


def _near(value: float) -> tuple[float, ...]:
    """Values on the same side of 0 and 1, which are the usual limits."""
    if value == 0:
        return (0.1,)
    if not math.isfinite(value):
        return (math.copysign(0.5, value),)
    if 0 < value < 0.01:
        return (min(0.05, float(f"{value * 1e3:.3g}")), value / 10)
    if _is_decay(value):
        return (float(f"{value * 0.8:.3g}"),)
    return (value / 2, value / 100) if value >= 1 else (value / 2,)
