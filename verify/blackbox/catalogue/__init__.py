"""Optimizers with one planted bug each, and sound ones, on which to test a verifier.

They import only torch, Triton and each other. Every class in a `faults_*` or `sound_*` module is in the
catalogue, and a faulty one's docstring says what is wrong with it.
"""

import importlib.util
from dataclasses import dataclass
from types import ModuleType

from torch.optim import Optimizer

from truestep.verify.blackbox.catalogue import (
    faults_checkpoints,
    faults_derivatives,
    faults_guarded,
    faults_isolation,
    faults_laws,
    faults_meaning,
    faults_memory,
    faults_numerics,
    faults_options,
    faults_protocol,
    faults_rules,
    faults_trainer,
    sound_guarded,
    sound_laws,
    sound_meaning,
    sound_rounding,
    sound_trainer,
    sound_traits,
)
from truestep.verify.blackbox.catalogue.adam_bases import Adam, AdamW, Lamb
from truestep.verify.blackbox.catalogue.bases import SGD, Adadelta, Adagrad, Lion, OptimisticSGD, RMSprop

__all__ = ["CATALOGUE", "KnownOptimizer"]


@dataclass(frozen=True)
class KnownOptimizer:
    """An optimizer, what is wrong with it (None if sound), and the torch algorithm it claims to be."""

    cls: type[Optimizer]
    fault: str | None
    spec: str | None = None


_SPECS = {Adadelta: "adadelta", Adagrad: "adagrad", Adam: "adam", AdamW: "adamw", SGD: "sgd"}


def _classes(*modules: ModuleType) -> list[type[Optimizer]]:
    return [
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type) and value.__module__ == module.__name__
    ]


def _spec(cls: type[Optimizer]) -> str | None:
    return next((spec for base, spec in _SPECS.items() if issubclass(cls, base)), None)


def _fault(cls: type[Optimizer]) -> str:
    # `python -OO` strips docstrings.
    return cls.__doc__ or cls.__name__


def _with_triton(name: str) -> list[ModuleType]:
    """The module, unless Triton is missing: it exists for Linux only."""
    return [importlib.import_module(f"{__name__}.{name}")] if importlib.util.find_spec("triton") else []


_BASES = (Adadelta, Adagrad, Adam, AdamW, Lamb, Lion, OptimisticSGD, RMSprop, SGD)
_NEED_NO_REFERENCE = _classes(
    faults_memory,
    faults_guarded,
    faults_isolation,
    faults_laws,
    faults_options,
    faults_protocol,
    faults_checkpoints,
    faults_numerics,
    faults_derivatives,
    faults_meaning,
    faults_trainer,
    *_with_triton("faults_kernels"),
)

CATALOGUE: tuple[KnownOptimizer, ...] = (
    *(KnownOptimizer(cls, None, _spec(cls)) for cls in (*_BASES, *_classes(sound_rounding))),
    *(
        KnownOptimizer(cls, None)
        for cls in _classes(
            sound_guarded,
            sound_laws,
            sound_meaning,
            sound_trainer,
            sound_traits,
            *_with_triton("sound_kernels"),
        )
    ),
    *(KnownOptimizer(cls, _fault(cls)) for cls in _NEED_NO_REFERENCE),
    *(KnownOptimizer(cls, _fault(cls), _spec(cls)) for cls in _classes(faults_rules)),
)
"""The sound ones stand together, so taking every N-th gives each shard some of both kinds."""
