"""Reads a parameter group's options, and refuses the ones that are out of range."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, SupportsFloat

import torch
from torch import Tensor

BACKEND_FLAGS: Mapping[str, bool | None] = {"foreach": None, "fused": None, "differentiable": False}
SWITCHES = ("amsgrad", "decoupled_weight_decay", "maximize", "nesterov")


@dataclass(frozen=True)
class Range:
    """The finite values that an option may take."""

    label: str
    """torch's name for the option in its errors, so that callers who match on those need no change."""
    low: float = 0.0
    high: float = math.inf
    high_allowed: bool = False

    def admits(self, value: float, slack: float) -> bool:
        below = value <= self.high if self.high_allowed else value < self.high
        return math.isfinite(value) and self.low - slack <= value and below

    def __str__(self) -> str:
        if self.high < math.inf:
            return f"a number in [{self.low:g}, {self.high:g}{']' if self.high_allowed else ')'}"
        return "a finite number" + (f" of {self.low:g} or more" if self.low > -math.inf else "")


RANGES = {
    "beta1": Range("beta parameter at index 0", high=1),
    "beta2": Range("beta parameter at index 1", high=1),
    "dampening": Range("dampening value", low=-math.inf),
    "eps": Range("epsilon value"),
    "initial_accumulator_value": Range("initial_accumulator_value value"),
    "lr": Range("learning rate"),
    "lr_decay": Range("lr_decay value"),
    "momentum": Range("momentum value"),
    "rho": Range("rho value", high=1, high_allowed=True),
    "weight_decay": Range("weight_decay value"),
}

# A schedule that ends at zero can round to just below it (LinearLR reaches -1e-17).
_SCHEDULER_ROUNDING = 1e-12


def read(group: Mapping[str, Any], names: Iterable[str], *, stepping: bool = False) -> dict[str, Any]:
    """The options `names` of `group` as bools and floats, with `betas` split into beta1 and beta2.

    In a differentiable group, a tensor that requires grad stays a tensor.
    """
    given = {}
    for name in names:
        if name in SWITCHES:
            given[name] = group.get(name, False)
        elif name in BACKEND_FLAGS or name == "capturable":
            continue
        elif name not in group:
            raise ValueError(f"A parameter group has no {name!r}. Is it from another kind of optimizer?")
        elif name == "betas":
            try:
                given["beta1"], given["beta2"] = group[name]
            except (TypeError, ValueError):
                raise ValueError(f"Invalid betas: {group[name]!r}. Pass a pair of numbers.") from None
        else:
            given[name] = group[name]
    tracked = bool(group.get("differentiable"))
    return {
        name: bool(value) if name in SWITCHES else _number(name, value, tracked, stepping)
        for name, value in given.items()
    }


def _number(name: str, value: Any, tracked: bool, stepping: bool) -> float | Tensor:
    allowed = RANGES[name]
    if type(value) in (float, int) and allowed.admits(value, 0.0):  # Nearly always, on every step.
        return float(value)
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"Tensor {name} must be 1-element, but has shape {tuple(value.shape)}.")
    plain = value.item() if isinstance(value, Tensor) else value
    if not isinstance(plain, SupportsFloat):
        raise TypeError(f"Invalid {allowed.label}: {value!r} is a {type(plain).__name__}. Pass {allowed}.")
    number = float(plain)
    learned = tracked and isinstance(value, Tensor) and value.requires_grad
    slack = 0.0
    if stepping and name == "lr":
        slack = math.inf if learned else _SCHEDULER_ROUNDING  # An outer loop may take it below zero.
    if not allowed.admits(number, slack):
        raise ValueError(f"Invalid {allowed.label}: {plain}. {name} must be {allowed}.")
    if learned and isinstance(value, Tensor):
        return value.reshape(()).to("cpu", torch.float64, copy=True)
    return number


def nonzero(options: Mapping[str, Any]) -> tuple[tuple[str, bool], ...]:
    """Which options are on. A learned one always is, since it has a derivative even at zero."""
    return tuple((name, isinstance(value, Tensor) or bool(value)) for name, value in options.items())
