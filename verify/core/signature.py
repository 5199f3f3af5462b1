"""Reads an optimizer's back ends and options from its signature, and proposes values for them."""

import enum
import inspect
import math
import re
import sys
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.optim import Optimizer

from truestep.verify.core.literals import Code

GROUP = "group."
"""An option named `group.KEY` is no argument of the constructor, but a key in every parameter group."""

_PATH_FLAG = re.compile(
    r"(use_|enable_)?(for_?each|fused?|triton|multi_?tensor|differentiable|capturable|vectori[sz]ed|batched)"
    r"(_kernels?|_ops|_step|_apply|_map)?"
)
_PATH_CHOICE = ("backend", "impl", "implementation", "kernel")
_NO_PART_OF_THE_STEP = re.compile(
    r"verbos\w+|debug\w*|quiet|silent|(log|print)_(every|interval|freq\w*|level|steps?|stats)|logging"
    r"|(\w+_)?device|\w*process_group|world_size|local_rank|(is_|use_)?paged|pin_memory"
)
_COUNT = re.compile(r"(^|_)(steps?|iter(ation)?s?|epochs?|freq(uency)?|interval|period)$")
_BETA = re.compile(r"(\w+_)?(beta_?\d?|momentum)")
_FIRST_ARGUMENTS = {
    "named": r"named_param(eter)?s",
    "model": r"model|module|net(work)?",
    "optimizer": r"(base_|inner_|wrapped_)?(optimizer|optim|opt)",
}
BASE_CLASS = Code("torch.optim.SGD")
BASE_INSTANCE = Code("torch.optim.SGD(params, lr=0.1, momentum=0.5)")
"""For an argument that is another optimizer."""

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
    """What the first argument is: "params", "groups", "named", "model", "layers" or "optimizer"."""
    paths: Mapping[str, Mapping[str, Any]]
    """The flags for each back end. The first is the simplest."""
    options: Mapping[str, Option]
    given: Mapping[str, Any]
    """Arguments that every run passes: the user's, required ones, and a working learning rate."""
    defaults: Mapping[str, Any]
    unknown: tuple[str, ...]
    """Required arguments for which there is no guess."""
    forwarded: tuple[str, ...] = ()
    """Those of `given` that are meant for an optimizer which the subject wraps."""

    def giving(self, name: str, value: Any, others: tuple[Any, ...], *, certain: bool) -> "Signature":
        """With `value` in every run, and `others` to be tried in its place."""
        options = {key: x for key, x in self.options.items() if key != name}
        options |= {name: Option(value, others, certain)} if others else {}
        return replace(self, given={**self.given, name: value}, options=options)


def read(
    cls: Callable[..., Any], fixed: Mapping[str, Any], alias: str = "Subject", takes: str | None = None
) -> Signature:
    """`alias` is the class's name in generated code, and `takes` overrules its first argument's name."""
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
            if _NO_PART_OF_THE_STEP.fullmatch(name):
                continue
            if values := [value for value in _values(argument, default) if value != default]:
                named = isinstance(values[0], bool | str | enum.Enum)
                certain = name in CONVENTIONAL or named or _is_decay(default)
                options[name] = Option(default, tuple(_spelt(x, cls, alias) for x in values), certain)
    takes = takes or next((x for x, y in _FIRST_ARGUMENTS.items() if re.fullmatch(y, first.name)), "params")
    found = Signature(
        takes,
        {"loop" if flags else "default": plain, **{name: plain | flag for name, flag in flags.items()}},
        options,
        given,
        {x.name: x.default for x in arguments if x.default is not inspect.Parameter.empty},
        tuple(unknown),
    )
    hands_on = any(x is BASE_CLASS for x in given.values()) and accepts(cls, "lr")
    if (takes == "optimizer" or hands_on) and not any(x.name == "lr" for x in arguments):
        found = replace(found, forwarded=("lr",))
        if "lr" not in fixed:
            found = found.giving("lr", WORKING_LR, near(WORKING_LR), certain=True)
    return found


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
    if re.search(r"(^|_)(optimizer|optim|opt)(_cls|_class|_type|_fn)?$", name):
        return BASE_CLASS
    if name in ("named_parameters", "named_params"):
        return Code("with_names(params)")
    if argument.annotation is bool:
        return False
    if choices := _choices(argument):
        return choices[0]
    if name in ("params", "model"):
        return Code("params" if name == "params" else "torch.nn.ParameterList(params)")
    if name == "betas":
        return (0.9, 0.999)
    if _BETA.fullmatch(name):
        return 0.9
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
    for kind in (type(default), *types):
        if inspect.isclass(kind) and issubclass(kind, enum.Enum):
            return tuple(kind)
    unset = default is None or type(default) is object
    if isinstance(default, torch.dtype) or (
        unset and (torch.dtype in types or (argument.name.endswith("dtype") and str not in types))
    ):
        return (torch.float32 if default in (torch.bfloat16, torch.float16) else torch.bfloat16,)
    if (usual := CONVENTIONAL.get(argument.name)) and isinstance(default, int | float | None):
        return usual
    if isinstance(default, tuple | list) and all(isinstance(x, float | int | None) for x in default):
        # Each moves by its own amount, so that no two can be confused.
        moved = tuple(
            near(float(x))[0] * 0.64**i if isinstance(x, float) else x for i, x in enumerate(default)
        )
        return (tuple(float(f"{x:.3g}") if isinstance(x, float) else x for x in moved),) if any(moved) else ()
    if isinstance(default, float) or (isinstance(default, int) and (float in types or argument.name == "lr")):
        return near(float(default))
    if isinstance(default, int):
        if default == 0 and int not in types and not _COUNT.search(argument.name):
            return (0.1,)
        return (3, 2 * default) if default > 3 else (max(default, 0) + 2,)
    return _values_when_unset(argument.name, types) if unset else ()


def _values_when_unset(name: str, types: list[Any]) -> tuple[Any, ...]:
    """For a default of None, from the annotation or else from the name."""
    if name.endswith("betas"):
        return ((0.8, 0.9),)
    if _BETA.fullmatch(name) and bool not in types:
        return (0.8,)
    for kind, values in ((bool, (True, False)), (float, (0.5,)), (int, (3,))):
        if kind in types:
            return values
    for parts in (typing.get_args(x) for x in types if typing.get_origin(x) is tuple):
        kinds = [x for x in parts if x is not Ellipsis] * (1 + (Ellipsis in parts))
        if kinds and set(kinds) <= {float, int}:  # Rising, as the ends of a range are.
            return (tuple(1 - 0.5 ** (i + 1) if x is float else i + 2 for i, x in enumerate(kinds)),)
    untyped = types == [inspect.Parameter.empty]
    return (
        (0.5,)
        if untyped and re.fullmatch(r"(?!.*_(fn|func|lambda|mode|type)$).*(clip|max_.*norm).*", name)
        else ()
    )


def _spelt(value: Any, cls: Callable[..., Any], alias: str) -> Any:
    """The value, or code for it where it has no literal."""
    if isinstance(value, torch.dtype):
        return Code(value)
    if not isinstance(value, enum.Enum):
        return value
    kind = type(value)
    # A file is imported under a name of its own in each program.
    beside = getattr(sys.modules.get(cls.__module__), kind.__qualname__.partition(".")[0], None)
    module = (
        f"{alias}.__module__"
        if beside is kind or kind.__module__ == cls.__module__
        else repr(kind.__module__)
    )
    return Code(f"sys.modules[{module}].{kind.__qualname__}.{value.name}")


def _is_decay(value: object) -> bool:
    return isinstance(value, float) and 0.5 < value < 1


def near(value: float) -> tuple[float, ...]:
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
