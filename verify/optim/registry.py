"""The built-in optimizers. This one table feeds the checks, the benchmarks and the reports."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from truestep.impl import optim
from truestep.impl.spelling import did_you_mean
from truestep.verify.core.errors import CannotRun


@dataclass(frozen=True)
class Entry:
    """An optimizer with its two references: the oracle and torch.optim's class."""

    cls: Callable[..., Optimizer]
    peer: Callable[..., Optimizer] | None
    """Its counterpart in torch.optim, if there is one."""
    oracle: str
    variants: Sequence[Mapping[str, Any]]
    """Options that are always checked, beside the defaults and the drawn ones. Together they take every
    branch of the rule, with values far enough apart that no two options can be confused."""
    timed_with: Mapping[str, Any] = field(default_factory=dict)
    published: Mapping[str, Any] = field(default_factory=dict)
    """Without a peer, the defaults that its paper gives."""

    @functools.cached_property
    def defaults(self) -> Mapping[str, Any]:
        """What the defaults should be. They never come from the class under test."""
        return self.peer([torch.zeros(1)]).defaults if self.peer else self.published

    @property
    def name(self) -> str:
        return self.cls.__name__

    @property
    def target(self) -> str:
        return f"{optim.__name__}:{self.name}"


_PENALISED = {"lr": 0.07, "weight_decay": 0.09, "maximize": True}
_ADAM = {**_PENALISED, "betas": (0.8, 0.6), "eps": 1e-3, "amsgrad": True}
_MOMENTS = {**_PENALISED, "betas": (0.8, 0.6), "eps": 1e-3}
_DECOUPLED = {"weight_decay": 0.09, "decoupled_weight_decay": True}

ENTRIES = (
    Entry(
        optim.Adadelta,
        torch.optim.Adadelta,
        "adadelta",
        [{**_PENALISED, "rho": 0.7, "eps": 1e-3}, {"rho": 0.0}],
    ),
    Entry(
        optim.Adagrad,
        torch.optim.Adagrad,
        "adagrad",
        [{**_PENALISED, "lr_decay": 0.3, "initial_accumulator_value": 0.6, "eps": 1e-3}, {"lr_decay": 1e-3}],
    ),
    Entry(
        optim.Adam,
        torch.optim.Adam,
        "adam",
        [_ADAM, {"betas": (0.0, 0.0), "weight_decay": 0.09, "decoupled_weight_decay": True}],
    ),
    Entry(optim.AdamW, torch.optim.AdamW, "adamw", [_ADAM, {"betas": (0.0, 0.0), "weight_decay": 0.0}]),
    Entry(optim.Adamax, torch.optim.Adamax, "adamax", [_MOMENTS, {"betas": (0.0, 0.0)}]),
    Entry(
        optim.ASGD,
        torch.optim.ASGD,
        "asgd",
        [{**_PENALISED, "lambd": 0.3, "alpha": 0.6, "t0": 0.5}, {"lambd": 0.0, "t0": 2.0}],
    ),
    Entry(
        optim.Lion,
        None,
        "lion",
        [{**_PENALISED, "betas": (0.8, 0.6)}, {"betas": (0.0, 0.0)}],
        timed_with={"lr": 1e-3},
        published={"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0.0},
    ),
    Entry(
        optim.NAdam,
        torch.optim.NAdam,
        "nadam",
        [{**_MOMENTS, "momentum_decay": 0.4}, {**_DECOUPLED, "betas": (0.0, 0.0), "momentum_decay": 0.0}],
    ),
    Entry(
        optim.RAdam,
        torch.optim.RAdam,
        "radam",
        [{**_MOMENTS, "betas": (0.6, 0.8)}, {**_DECOUPLED, "betas": (0.0, 0.0)}],
        timed_with={"lr": 0.1},
    ),
    Entry(
        optim.RMSprop,
        torch.optim.RMSprop,
        "rmsprop",
        [{**_PENALISED, "alpha": 0.7, "eps": 1e-3, "momentum": 0.8, "centered": True}, {"alpha": 0.0}],
    ),
    Entry(
        optim.Rprop,
        torch.optim.Rprop,
        "rprop",
        [
            {"lr": 0.07, "maximize": True, "etas": (0.3, 1.7), "step_sizes": (0.03, 0.15)},
            {"lr": 1e-3, "step_sizes": (0.01, 50)},
        ],
    ),
    Entry(
        optim.SGD,
        torch.optim.SGD,
        "sgd",
        [{**_PENALISED, "momentum": 0.8, "dampening": 0.3}, {"lr": 0.05, "momentum": 0.9, "nesterov": True}],
        timed_with={"lr": 0.1, "momentum": 0.9},
    ),
)

WITHOUT_ORACLE = tuple(f"{optim.__name__}:{name}" for name in ("Adafactor", "Muon", "SparseAdam"))
"""The other built-in optimizers. Their one reference is the class of the same name in torch.optim."""


def targets() -> list[str]:
    """Every built-in optimizer."""
    return [*(entry.target for entry in ENTRIES), *WITHOUT_ORACLE]


def find(target: str) -> Entry:
    known = {entry.target: entry for entry in ENTRIES}
    if target not in known:
        hint = did_you_mean(target, list(known))
        raise CannotRun(f"{target!r} is not a built-in optimizer with an oracle.{hint}")
    return known[target]
