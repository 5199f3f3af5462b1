"""The optimizers that TARGETs name, for `bench` and `converge`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from truestep.impl import optim
from truestep.impl.optim.options import STEP_OPTIONS
from truestep.impl.optim.stored_optimizer import StoredOptimizer
from truestep.verify.core import signature, targets
from truestep.verify.core.build import Build, Builder
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.targets import Target
from truestep.verify.optim import registry
from truestep.verify.optim.registry import Entry


@dataclass(frozen=True)
class BenchTarget:
    builder: Builder
    """Its fixed arguments are `asked`, over the ones that the registry times it with."""
    asked: Mapping[str, Any]
    """The arguments of --set."""
    library: str
    """Whose it is. Only that library's faults count toward the verdict."""
    entry: Entry | None
    """Its entry in the registry, if an oracle can judge it as it was asked for."""

    @property
    def name(self) -> str:
        return self.builder.target.name

    @property
    def step_options(self) -> dict[str, Any]:
        """The storage formats and clipping that were asked of one of truestep's classes, or of a rule's."""
        cls = self.builder.cls
        if not (isinstance(cls, type) and issubclass(cls, StoredOptimizer)):
            return {}
        asked = {key.removeprefix(signature.GROUP): x for key, x in self.asked.items()}
        return {key: x for key, x in asked.items() if key in STEP_OPTIONS and key not in cls._kinds}

    @property
    def torch_peer(self) -> Any:
        """torch's class of the same name, if this is a built-in one and torch's has the options."""
        has_one = self.library == "truestep" and not self.step_options
        return getattr(torch.optim, self.name, None) if has_one else None


def load(texts: Iterable[str], fixed: Mapping[str, Any], factory: Target | None = None) -> list[BenchTarget]:
    """With no text, the built-in optimizers that have an oracle. This runs the targets' code."""
    built_in = [Target.parse(entry.target) for entry in registry.ENTRIES]
    named: list[Target] = []
    for given in map(Target.parse, [*texts] or [optim.__name__]):
        named += built_in if str(given) == optim.__name__ else targets.expand(given)
    if factory:
        targets.expand(factory)  # It says what is wrong with the name.
    return [_load(target, fixed, factory) for target in dict.fromkeys(named) if target.name]


def builder_of(cls: Any, fixed: Mapping[str, Any], factory: Target | None = None) -> Builder:
    """For a class that no TARGET names, such as a peer."""
    return Builder(Target(cls.__module__, cls.__name__), cls, fixed, factory)


def is_timed(backend: str, device: str) -> bool:
    """An emulated kernel's time says nothing, and a differentiable step's depends on its graph."""
    left_out = ["differentiable", "capturable", *(["triton"] if device == "cpu" else [])]
    return not any(word in backend for word in left_out)


def timed_backends(builder: Builder, device: str) -> dict[str, Build]:
    return {name: build for name, build in builder.backends().items() if is_timed(name, device)}


def _load(target: Target, fixed: Mapping[str, Any], factory: Target | None) -> BenchTarget:
    builder = Builder.load(target, fixed, factory)
    if obstacle := builder.obstacle(remedy="--set NAME=VALUE or --factory"):
        raise CannotRun(f"{target} cannot be built: {obstacle}.")
    libraries = {"truestep": optim, "torch": torch.optim}
    owners = (name for name, module in libraries.items() if getattr(module, target.name, None) is builder.cls)
    library = next(owners, target.source)
    entry = next((entry for entry in registry.ENTRIES if builder.cls in (entry.cls, entry.peer)), None)
    in_groups = factory or any(name.startswith(signature.GROUP) for name in fixed)
    if entry is None or in_groups or any(map(signature.is_path_flag, fixed)):
        return BenchTarget(builder, fixed, library, None)
    options = {**entry.timed_with, **fixed}
    if fixed:
        try:
            entry.cls([torch.zeros(1)], **options)
        except (ValueError, TypeError) as error:
            raise CannotRun(f"{target} refuses what --set gives: {error}") from None
    return BenchTarget(builder.fixing(options), fixed, library, entry)
