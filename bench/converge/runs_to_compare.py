"""Who trains for a TARGET, and whose curve the others are compared with."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch.optim import Optimizer

from truestep.bench.converge import formats
from truestep.bench.converge.formats import Formats
from truestep.bench.optim.packages import clipped_first
from truestep.bench.optim.targets import BenchTarget, builder_of, timed_backends
from truestep.impl import optim
from truestep.verify.core import signature
from truestep.verify.core.build import Build, Builder

_RATES = (1, 0.1, 10, 0.01, 100)
"""Multiples of the default learning rate, in the order in which they are tried."""
_HALF_RATES = (0.1, 0.3, 1, 3, 10, 100, 0.01)
"""The same for bfloat16 weights. At a fine-tuning rate, most steps are below their spacing."""
_LEAST_DECAY = 0.1
"""AdamW's default of 0.01 moves the loss by less than rounding may, so its absence would pass."""

Role: TypeAlias = Literal["own", "reference", "base", "control"]
"""Whose back end it is: the target's, the reference's, or that of the target's base class. A control is the
target without its remedy for bfloat16 weights."""


class RunToCompare(NamedTuple):
    name: str
    build: Build
    role: Role


def settings(target: BenchTarget) -> list[dict[str, Any]]:
    """The options to try, until the model learns under one."""
    given, found = dict(target.builder.fixed), target.builder.fixing({}).signature
    decay = found.defaults.get("weight_decay")
    raised = {"weight_decay": _LEAST_DECAY} | given
    if (
        isinstance(decay, float)
        and 0 < decay < _LEAST_DECAY
        and _built(target.builder.fixing(raised)) is not None
    ):
        given = raised
    if "lr" in target.asked or "lr" not in {*found.defaults, *found.given}:
        return [given]
    default = found.defaults.get("lr")
    start = float(default) if isinstance(default, float | int) and default > 0 else 1e-3
    stored = Formats.of(target)
    factors = _HALF_RATES if stored and stored.half_weights else _RATES
    return [given | {"lr": float(f"{start * factor:.6g}")} for factor in factors]


def plan(
    target: BenchTarget, options: Mapping[str, Any], against: BenchTarget | None, device: str
) -> list[RunToCompare]:
    """The first is the reference."""
    builder = target.builder.fixing(options)

    def runs(owner: str, of: Builder, role: Role) -> list[RunToCompare]:
        backends = timed_backends(of if role == "own" else of.fixing(_shared(builder, of)), device)
        return [
            RunToCompare(f"{owner} {name}".removesuffix(" default"), x, role) for name, x in backends.items()
        ]

    own = runs("truestep" if target.library == "truestep" else target.name, builder, "own")
    if stored := Formats.of(target):
        return _with_formats(stored, builder, own, device)
    if against:
        return [runs(f"{against.library}:{against.name}", against.builder, "reference")[0], *own]
    limit = target.step_options.get("max_grad_norm")
    if limit is not None and (peer := dataclasses.replace(target, asked={}).torch_peer):
        name, build, _ = runs("torch", builder_of(peer, {}, builder.factory), "reference")[0]
        return [RunToCompare(name, lambda params: clipped_first(build(params), limit), "reference"), *own]
    if target.torch_peer:
        return [*runs("torch", builder_of(target.torch_peer, {}, builder.factory), "reference"), *own]
    bases: tuple[type, ...] = getattr(builder.cls, "__mro__", ())[1:]
    for base in () if target.library in ("truestep", "torch") else bases:
        for module in (torch.optim, optim):
            if base is not Optimizer and getattr(module, base.__name__, None) is base:
                return [
                    *own,
                    runs(f"{module.__name__}:{base.__name__}", builder_of(base, {}, builder.factory), "base")[
                        0
                    ],
                ]
    return own


def _with_formats(
    stored: Formats, builder: Builder, own: list[RunToCompare], device: str
) -> list[RunToCompare]:
    """The reference is the same class in float32, on its last back end, which is its quickest."""

    def run(name: str, options: Mapping[str, Any], role: Role) -> RunToCompare:
        return RunToCompare(name, [*timed_backends(builder.fixing(options), device).values()][-1], role)

    runs = [run("float32", formats.without(builder.fixed), "reference"), *own]
    if stored.half_weights:
        runs.append(run("rounded to nearest", formats.without(builder.fixed, ["rounding"]), "control"))
    return runs


def _shared(builder: Builder, other: Builder) -> dict[str, Any]:
    """The target's values of the arguments that `other` has too, since their defaults may differ."""
    ours, theirs = builder.signature, other.fixing({}).signature
    values = {**ours.defaults, **ours.given, **_derived(builder)}
    known = {*theirs.defaults, *theirs.given, *theirs.unknown}
    known = {key for key in known if not signature.is_path_flag(key)}
    known |= {key for key in values if key.startswith(signature.GROUP)}
    return {key: x for key, x in values.items() if key in known and x is not None}


def _derived(builder: Builder) -> dict[str, Any]:
    """The numbers that the constructor works out by itself, as `betas` from `beta1` and `beta2`."""
    defaults = getattr(_built(builder), "defaults", {})
    named = {*inspect.signature(builder.cls).parameters, *builder.fixed}
    return {key: x for key, x in defaults.items() if key not in named and _is_numeric(x)}


def _built(builder: Builder) -> Optimizer | None:
    """The optimizer of one small matrix, or None if it refuses."""
    try:
        return next(iter(builder.backends().values()))([torch.nn.Parameter(torch.ones(2, 2))])
    except Exception:
        return None


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, tuple) else type(value) in (int, float)
