"""Reads a parameter group's options, and refuses the ones that are out of range."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, SupportsFloat, TypeAlias

import torch
from torch import Tensor

from truestep.impl.compiler.program import Switches

BACKEND_FLAGS: Mapping[str, bool | None] = {"foreach": None, "fused": None, "differentiable": False}

STEP_OPTIONS: Mapping[str, Any] = {"state_format": None, "rounding": "nearest", "max_grad_norm": None}
"""What every rule takes. A group has one only if it was given, so that it otherwise has torch's keys."""


@dataclass(frozen=True)
class Range:
    """An option's allowed values. They include `high`, even an infinite one, only if `high_allowed`."""

    label: str
    """torch's name for the option in its errors, so that callers who match on those need no change."""
    low: float = 0.0
    high: float = math.inf
    high_allowed: bool = False
    optional: bool = False
    """Whether it may be None."""
    opening: str = ""
    """torch's words before the value, where they are not "Invalid" and the label."""

    def admits(self, value: float, slack: float) -> bool:
        below = value <= self.high if self.high_allowed else value < self.high
        return -math.inf < value and self.low - slack <= value and below

    def __str__(self) -> str:
        if self.high < math.inf:
            start = f"[{self.low:g}" if self.low > -math.inf else "(-inf"
            return f"a number in {start}, {self.high:g}{']' if self.high_allowed else ')'}"
        kind = "a number" if self.high_allowed else "a finite number"
        return kind + (f" of {self.low:g} or more" if self.low > -math.inf else "")


Kind: TypeAlias = type[bool] | type[str] | Range | Mapping[str, Range]
"""A switch, a string, a number, or a tuple of numbers by the names that its items get."""

KINDS: Mapping[str, Kind] = {
    **dict.fromkeys(("amsgrad", "centered", "decoupled_weight_decay", "maximize", "nesterov"), bool),
    "alpha": Range("alpha value"),
    "betas": {
        "beta1": Range("beta parameter at index 0", high=1),
        "beta2": Range("beta parameter at index 1", high=1),
    },
    "dampening": Range("dampening value", low=-math.inf),
    "eps": Range("epsilon value"),
    "etas": {"eta1": Range("eta value", high=1), "eta2": Range("eta value", low=1)},
    "initial_accumulator_value": Range("initial_accumulator_value value"),
    "lambd": Range("lambd value", low=-math.inf),
    "lr": Range("learning rate"),
    "lr_decay": Range("lr_decay value"),
    "momentum": Range("momentum value"),
    "momentum_decay": Range("momentum_decay value"),
    "rho": Range("rho value", high=1, high_allowed=True),
    "step_sizes": {"step_size1": Range("step size"), "step_size2": Range("step size", high_allowed=True)},
    "t0": Range("t0 value", low=-math.inf, high_allowed=True),
    "weight_decay": Range("weight_decay value"),
}

# A schedule that ends at zero can round to just below it (LinearLR reaches -1e-17).
SCHEDULER_ROUNDING = 1e-12

_PLAIN_TYPES = frozenset([float, bool, type(None)])
"""What `read` gives for an option that does not stay a tensor. A look-up here is faster than isinstance."""


def read(
    group: Mapping[str, Any],
    names: Iterable[str],
    kinds: Mapping[str, Kind],
    *,
    stepping: bool = False,
    on_device: bool = False,
    checked: bool = True,
) -> dict[str, Any]:
    """The options `names` of `group` as bools and floats, with tuples split into their items.

    A tensor stays one if it requires grad in a differentiable group, or with `on_device`. A GPU's is then
    not checked, since that would wait for it. Without `checked`, no number is out of range.
    """
    values: dict[str, Any] = {}
    tracked = bool(group.get("differentiable"))
    for name in names:
        if (kind := kinds.get(name)) is None:
            continue
        if kind is bool:
            values[name] = bool(group.get(name))
        elif name not in group:
            raise ValueError(
                f"A parameter group has no {name!r}. Is it from another kind of optimizer? If not, add it."
            )
        elif isinstance(kind, type):
            if not isinstance(group[name], str):
                raise TypeError(f"Invalid {name}: {group[name]!r}. Pass a string.")
            values[name] = str.__str__(group[name])
        elif isinstance(kind, Range):
            values[name] = _number(name, group[name], kind, tracked, stepping, on_device, checked)
        else:
            try:
                items = list(zip(kind.items(), group[name], strict=True))
            except (TypeError, ValueError):
                wanted = "a pair of" if len(kind) == 2 else len(kind)
                raise ValueError(f"Invalid {name}: {group[name]!r}. Pass {wanted} numbers.") from None
            for (item, allowed), value in items:
                values[item] = _number(item, value, allowed, tracked, stepping, on_device, checked)
    return values


def _number(
    name: str, value: Any, allowed: Range, tracked: bool, stepping: bool, on_device: bool, checked: bool
) -> float | Tensor | None:
    if type(value) in (float, int) and allowed.admits(value, 0.0):  # Nearly always, on every step.
        return float(value)
    if value is None and allowed.optional:
        return None
    kept, learned = None, tracked and isinstance(value, Tensor) and value.requires_grad
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element, but has shape {tuple(value.shape)}.")
        if learned or on_device:
            kept = (value if learned else value.detach()).reshape(()).to(torch.float64, copy=True)
        if on_device and not value.is_cpu:
            return kept
    plain = value.item() if isinstance(value, Tensor) else value
    if not isinstance(plain, SupportsFloat):
        raise TypeError(f"Invalid {allowed.label}: {value!r} is a {type(plain).__name__}. Pass {allowed}.")
    slack, remedy = 0.0, ""
    if stepping and name == "lr":
        slack = math.inf if learned else SCHEDULER_ROUNDING  # An outer loop may take it below zero.
        remedy = " If a schedule has run past its end, stop there or set a new rate."
    if checked and not allowed.admits(float(plain), slack):
        opening = allowed.opening or f"Invalid {allowed.label}"
        raise ValueError(f"{opening}: {plain}. {name} must be {allowed}.{remedy}")
    return float(plain) if kept is None else kept


def max_grad_norm(value: Any) -> float | None:
    kinds = {"max_grad_norm": Range("max_grad_norm", low=-math.inf, high_allowed=True, optional=True)}
    limit = read({"max_grad_norm": value}, kinds, kinds, checked=False)["max_grad_norm"]
    if limit is not None and not limit > 0:
        raise ValueError(f"Invalid max_grad_norm: {limit:g}. It must be above 0. For no clipping, pass None.")
    return None if limit is None else float(limit)


def are_plain(values: Iterable[object]) -> bool:
    """Whether all are numbers, switches, strings or tuples of those, which cannot change in place."""
    for value in values:
        if type(value) in _PLAIN_TYPES or isinstance(value, float | int | str):
            continue
        if type(value) is not tuple or not are_plain(value):
            return False
    return True


def flags(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: group.get(name, unset) for name, unset in BACKEND_FLAGS.items()}


def nonzero(options: Mapping[str, Any]) -> Switches:
    """Which options are on. A tensor always is: it has a derivative even at zero, or cannot be read."""
    return tuple(
        [
            (name, x if x is None or isinstance(x, str) else type(x) not in _PLAIN_TYPES or bool(x))
            for name, x in options.items()
        ]
    )


def are_off(options: Mapping[str, Any], *names: str) -> bool:
    return not any(on for name, on in nonzero(options) if name in names)
