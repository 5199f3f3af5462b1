"""Who trains for a TARGET, and whose curve the others are held against."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from truestep.bench.optim import contenders
from truestep.bench.optim.contenders import Build, Field
from truestep.impl import optim
from truestep.verify.core import signature

_RATES = (1, 0.1, 10, 0.01, 100)
"""Multiples of the default learning rate, in the order in which they are tried."""
_LEAST_DECAY = 0.1
"""AdamW's default of 0.01 moves the loss by less than rounding may, so its absence would pass."""


class Entrant(NamedTuple):
    name: str
    build: Build
    role: str
    """The target's paths are "own", a reference's "witness", and the class that it inherits from "base"."""


def settings(field: Field) -> list[dict[str, Any]]:
    """The options to try, until the model learns under one."""
    given = {**(field.entry.timed_with if field.entry else {}), **field.fixed}
    found = signature.read(field.cls, {})
    decay = found.defaults.get("weight_decay")
    raised = {"weight_decay": _LEAST_DECAY} | given
    if isinstance(decay, float) and 0 < decay < _LEAST_DECAY and _built(field.cls, raised) is not None:
        given = raised
    if "lr" in field.fixed or "lr" not in {*found.defaults, *found.given}:
        return [given]
    default = found.defaults.get("lr")
    start = float(default) if isinstance(default, float | int) and default > 0 else 1e-3
    return [given | {"lr": float(f"{start * factor:.6g}")} for factor in _RATES]


def entrants(field: Field, options: Mapping[str, Any], against: Field | None, device: str) -> list[Entrant]:
    """The first is the reference."""
    own = _paths("truestep" if field.library == "truestep" else field.name, field.cls, options, "own", device)
    if against:
        other = _paths(
            f"{against.library}:{against.name}",
            against.cls,
            _shared(field, against.cls, options),
            "witness",
            device,
        )
        return [other[0], *own]
    if field.library == "truestep" and (peer := getattr(torch.optim, field.name, None)):
        return [*_paths("torch", peer, _shared(field, peer, options), "witness", device), *own]
    bases: tuple[type, ...] = getattr(field.cls, "__mro__", ())[1:]
    for base in () if field.library in ("truestep", "torch") else bases:
        for module in (torch.optim, optim):
            if base is not Optimizer and getattr(module, base.__name__, None) is base:
                name = f"{module.__name__}:{base.__name__}"
                return [*own, _paths(name, base, _shared(field, base, options), "base", device)[0]]
    return own


def _paths(owner: str, cls: Any, options: Mapping[str, Any], role: str, device: str) -> list[Entrant]:
    builds = contenders.builders(cls, options)
    names = [name for name in builds if contenders.is_timed(name, device)]
    return [Entrant(f"{owner} {name}".removesuffix(" default"), builds[name], role) for name in names]


def _shared(field: Field, other: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The target's values of the arguments that `other` has too, since their defaults may differ."""
    ours, theirs = signature.read(field.cls, options), signature.read(other, {})
    values = {**ours.defaults, **ours.given, **_unnamed(field.cls, options)}
    known = {*theirs.defaults, *theirs.given, *theirs.unknown}
    known = {key for key in known if not signature.is_path_flag(key)}
    return {key: x for key, x in values.items() if key in known and x is not None}


def _unnamed(cls: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers that the constructor works out by itself, as `betas` from `beta1` and `beta2`."""
    defaults = getattr(_built(cls, options), "defaults", {})
    named = {*inspect.signature(cls).parameters, *options}
    return {key: x for key, x in defaults.items() if key not in named and _is_numeric(x)}


def _built(cls: Any, options: Mapping[str, Any]) -> Any:
    """The optimizer of one small matrix, or None if it refuses."""
    try:
        build = next(iter(contenders.builders(cls, options).values()))
        return build([torch.nn.Parameter(torch.ones(2, 2))])
    except Exception:
        return None


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, tuple) else type(value) in (int, float)
