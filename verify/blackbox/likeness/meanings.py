"""Reads a subject's options as an oracle's, also where the names differ."""

import functools
from collections.abc import Mapping
from typing import Any

from truestep.impl.optim.options import STEP_OPTIONS
from truestep.verify.core import signature
from truestep.verify.optim import registry

NEUTRAL = {
    "weight_decay": 0.0,
    "momentum": 0.0,
    "dampening": 0.0,
    "lr_decay": 0.0,
    "initial_accumulator_value": 0.0,
}
"""The value of an option in a subject that does not have it."""

_SYNONYMS = {
    "lr": ("learning_rate", "step_size"),
    "eps": ("epsilon",),
    "weight_decay": ("wd", "l2", "l2_penalty"),
    "momentum": ("mu", "beta"),
    "rho": ("alpha", "beta", "beta2", "decay"),
    "maximize": ("maximise",),
    "centered": ("centred",),
    "amsgrad": ("ams_grad",),
}
_RMSPROP_SYNONYMS = {"alpha": ("rho", "beta", "beta2", "decay"), "momentum": ("mu",)}
_BETAS = (("beta1", "beta2"), ("beta_1", "beta_2"), ("b1", "b2"))


@functools.cache
def defaults(oracle: str) -> dict[str, Any]:
    """The oracle's options, with torch's defaults. Storage and clipping are no part of an algorithm."""
    (entry,) = (entry for entry in registry.ENTRIES if entry.oracle == oracle)
    found = signature.read(entry.peer or entry.cls, {}).defaults
    return {
        name: value
        for name, value in found.items()
        if not signature.is_path_flag(name) and name not in STEP_OPTIONS
    }


def names(oracle: str, settings: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    """For each of the oracle's options that the subject has, the subject's name for it, or for its parts."""
    synonyms = {**_SYNONYMS, **(_RMSPROP_SYNONYMS if oracle == "rmsprop" else {})}
    found = {}
    for name, default in defaults(oracle).items():
        spellings = [(name,), *(_BETAS if name == "betas" else ((x,) for x in synonyms.get(name, ())))]
        for parts in spellings:
            if all(x in settings for x in parts) and _is_like(_value(parts, settings), default):
                found[name] = parts
                break
    return found


def translated(oracle: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The subject's values under the oracle's names. Of three betas, an oracle takes the first two."""
    values = {name: _value(parts, settings) for name, parts in names(oracle, settings).items()}
    return {**NEUTRAL, **{k: tuple(x[:2]) if isinstance(x, tuple | list) else x for k, x in values.items()}}


def _value(parts: tuple[str, ...], settings: Mapping[str, Any]) -> Any:
    return tuple(settings[x] for x in parts) if parts[1:] else settings[parts[0]]


def _is_like(value: Any, default: Any) -> bool:
    if isinstance(default, tuple):
        return isinstance(value, tuple | list) and len(value) > 1 and all(_is_like(x, 0.0) for x in value)
    return isinstance(value, int | float) and (isinstance(default, bool) or not isinstance(value, bool))
