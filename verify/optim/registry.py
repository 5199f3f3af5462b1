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
    """Without a peer, the defaults that its paper or its usual package gives."""
    backends: Sequence[str] | None = None
    """If it does not have them all."""
    sampled_in: str | None = None
    """If set, a quick run takes only a sample of the checks: in float32, and a few in this dtype."""
    sparse: bool = False
    """Whether its gradients must be sparse."""
    has_modes: bool = False
    """Whether `train()` must come before a step, and `eval()` before the weights are used."""

    @functools.cached_property
    def defaults(self) -> Mapping[str, Any]:
        """What the defaults should be. They never come from the class under test."""
        return self.peer([torch.zeros(1, 1)]).defaults if self.peer else self.published

    @property
    def name(self) -> str:
        return self.cls.__name__

    @property
    def target(self) -> str:
        return f"{optim.__name__}:{self.name}"


_PENALISED = {"lr": 0.07, "weight_decay": 0.09, "maximize": True}
_ADAM = {**_PENALISED, "betas": (0.8, 0.6), "eps": 1e-3, "amsgrad": True}
_MOMENTS = {**_PENALISED, "betas": (0.8, 0.6), "eps": 1e-3}
_ADAMW = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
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
        optim.AdEMAMix,
        None,
        "ademamix",
        [
            {**_MOMENTS, "betas": (0.7, 0.6, 0.95), "alpha": 2.5, "t_alpha": 3, "t_beta3": 6},
            {"betas": (0.0, 0.0, 0.5), "t_beta3": 2, "weight_decay": 0.0},
        ],
        published={**_ADAMW, "betas": (0.9, 0.999, 0.9999), "alpha": 5.0, "t_alpha": None, "t_beta3": None},
        sampled_in="float64",
    ),
    Entry(
        optim.ASGD,
        torch.optim.ASGD,
        "asgd",
        [{**_PENALISED, "lambd": 0.3, "alpha": 0.6, "t0": 0.5}, {"lambd": 0.0, "t0": 2.0}],
    ),
    Entry(
        optim.CautiousAdamW,
        None,
        "cautious_adamw",
        [_MOMENTS, {"betas": (0.0, 0.0), "weight_decay": 0.0}],
        published=_ADAMW,
        sampled_in="complex64",
    ),
    Entry(
        optim.Lamb,
        None,
        "lamb",
        [
            {**_MOMENTS, "trust_clip": True, "max_grad_norm": 30.0},
            {"betas": (0.0, 0.0), "weight_decay": 0.0, "always_adapt": True, "max_grad_norm": None},
            {"weight_decay": 0.0},
        ],
        published={**_ADAMW, "eps": 1e-6, "trust_clip": False, "always_adapt": False, "max_grad_norm": 1.0},
        sampled_in="bfloat16",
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
        optim.ScheduleFreeAdamW,
        None,
        "schedule_free_adamw",
        [
            {**_MOMENTS, "warmup_steps": 3, "r": 0.4, "weight_lr_power": 1.5},
            {"betas": (0.3, 0.0), "warmup_steps": 6},
        ],
        published={
            **_ADAMW,
            "lr": 2.5e-3,
            "weight_decay": 0,
            "warmup_steps": 0,
            "r": 0.0,
            "weight_lr_power": 2.0,
        },
        sampled_in="float64",
        has_modes=True,
    ),
    Entry(
        optim.SGD,
        torch.optim.SGD,
        "sgd",
        [{**_PENALISED, "momentum": 0.8, "dampening": 0.3}, {"lr": 0.05, "momentum": 0.9, "nesterov": True}],
        timed_with={"lr": 0.1, "momentum": 0.9},
    ),
    Entry(
        optim.StableAdamW,
        None,
        "stable_adamw",
        [_MOMENTS, {"betas": (0.0, 0.9), "eps": 0.5, "weight_decay": 0.0}],
        published={**_ADAMW, "betas": (0.9, 0.99), "eps": 1e-6},
        sampled_in="float16",
    ),
)

LIMITED = (
    Entry(
        optim.Adafactor,
        torch.optim.Adafactor,
        "adafactor",
        [
            {**_PENALISED, "lr": 0.65, "beta2_decay": -0.6, "eps": (1e-3, 0.3), "d": 1.05},
            {"beta2_decay": 0.0, "eps": (1.5, 2.0)},
        ],
        backends=("loop", "foreach"),
    ),
    Entry(
        optim.Muon,
        torch.optim.Muon,
        "muon",
        [
            {"lr": 0.07, "momentum": 0.7, "ns_coefficients": (1.9, -1.2, 0.4), "ns_steps": 2, "eps": 2.0},
            {"weight_decay": 0.0, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"},
        ],
        backends=("loop", "foreach"),
    ),
    Entry(
        optim.SparseAdam,
        torch.optim.SparseAdam,
        "sparse_adam",
        [{"lr": 0.07, "maximize": True, "betas": (0.8, 0.6), "eps": 1e-3}, {"betas": (0.0, 0.0)}],
        backends=("loop",),
        sparse=True,
    ),
)
"""Those with fewer back ends, which take only some tensors. They are verified, but not timed."""

COMPOSED = (optim.MuonAdamW,)
"""Those that take the steps of others above. They are verified as black boxes."""


def targets() -> list[str]:
    """Every built-in optimizer."""
    composed = [f"{optim.__name__}:{cls.__name__}" for cls in COMPOSED]
    return [*(entry.target for entry in (*ENTRIES, *LIMITED)), *composed]


def find(target: str) -> Entry:
    known = {entry.target: entry for entry in (*ENTRIES, *LIMITED)}
    if target not in known:
        hint = did_you_mean(target, list(known))
        raise CannotRun(f"{target!r} is not a built-in optimizer with an oracle.{hint}")
    return known[target]
