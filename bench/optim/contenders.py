"""Who is timed for a TARGET."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.impl import optim
from truestep.impl.optim.choice import FUSED_BY_DEVICE
from truestep.verify.core import signature, targets
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.literals import Code
from truestep.verify.optim import registry
from truestep.verify.optim.registry import Entry
from truestep.verify.optim.subject import Subject

Build: TypeAlias = Callable[[Sequence[Tensor]], Optimizer]


@dataclass(frozen=True)
class Path:
    """A contender that no oracle judges, so that it is held against a plainer path."""

    library: str
    backend: str
    build: Build
    reference: Build
    compiled: bool = False


Contender: TypeAlias = Subject | Path


@dataclass(frozen=True)
class Field:
    """An optimizer that was asked for, and the others' paths that are timed beside it."""

    target: str
    name: str
    library: str
    """Whose it is. Only that library's faults count toward the verdict."""
    cls: Callable[..., Optimizer]
    fixed: Mapping[str, Any]
    entry: Entry | None

    def contenders(self, device: str, *, fused_only: bool = False, compiled: bool = False) -> list[Contender]:
        peer = getattr(torch.optim, self.name, None) if self.library == "truestep" else None
        library = "torch" if peer else self.library
        options = {**(self.entry.timed_with if self.entry else {}), **self.fixed}
        own = builders(self.cls, options)
        theirs = (
            builders(peer, {k: x for k, x in options.items() if not signature.is_path_flag(k)})
            if peer
            else own
        )
        reference = next(iter(theirs.values()))
        found: list[Contender] = []
        if self.entry:
            found += contenders(self.entry, device, fused_only=fused_only)
        else:
            for owner, paths in {self.library: own, library: theirs}.items():
                found += [
                    Path(owner, name, x, reference) for name, x in paths.items() if is_timed(name, device)
                ]
        if compiled and library != "truestep":  # Its steps are kernels already, and stay out of a graph.
            found.append(Path(library, "compiled", reference, reference, compiled=True))
        return found


def fields(texts: Iterable[str], fixed: Mapping[str, Any]) -> list[Field]:
    """What TARGETs name: with none, the built-in optimizers that have an oracle. This runs their code."""
    found = {}
    for given in map(targets.Target.parse, [*texts] or [optim.__name__]):
        everything = [targets.Target.parse(entry.target) for entry in registry.ENTRIES]
        for each in everything if str(given) == optim.__name__ else targets.expand(given):
            if each.name:
                cls = getattr(targets.load(each), each.name)
                found[each] = _field(each, cls, fixed)
    return list(found.values())


def contenders(entry: Entry, device: str, *, fused_only: bool = False) -> list[Subject]:
    """The paths worth timing. An interpreted kernel's time says nothing, and a differentiable step's
    depends on the graph that it extends."""
    ours = ["loop", "foreach", FUSED_BY_DEVICE[torch.device(device).type]]
    eager, ours = ([], ours[2:]) if fused_only else (ours[:2], ours)
    theirs = []
    if entry.peer:
        theirs = ours if "fused" in inspect.signature(entry.peer).parameters else eager
    return [Subject(entry, name, device) for name in ours] + [
        Subject(entry, name, device, peer=True) for name in theirs
    ]


def _field(named: targets.Target, cls: Any, fixed: Mapping[str, Any]) -> Field:
    for name in fixed:
        if not signature.accepts(cls, name):
            raise CannotRun(f"{named} has no argument {name!r} for --set to fix.")
    if missing := signature.read(cls, fixed).unknown:
        raise CannotRun(f"{named} needs a value for {missing[0]}. Give it with --set {missing[0]}=VALUE.")
    entry = next((entry for entry in registry.ENTRIES if cls in (entry.cls, entry.peer)), None)
    if entry and any(map(signature.is_path_flag, fixed)):
        entry = None
    if entry:
        entry = dataclasses.replace(entry, timed_with={**entry.timed_with, **fixed})
        try:
            entry.cls([torch.zeros(1)], **entry.timed_with)
        except (ValueError, TypeError) as error:
            raise CannotRun(f"{named} refuses what --set gives: {error}") from None
    library = named.source
    for name, module in (("truestep", optim), ("torch", torch.optim)):
        if getattr(module, named.name, None) is cls:
            library = name
    return Field(str(named), named.name, library, cls, fixed, entry)


def is_timed(path: str, device: str) -> bool:
    left_out = ("differentiable", "capturable", *["triton"] * (device == "cpu"))
    return not any(word in path for word in left_out)


def builders(cls: Any, fixed: Mapping[str, Any]) -> dict[str, Build]:
    """By path, the plainest first."""
    found = signature.read(cls, fixed)
    return {name: functools.partial(_build, cls, found, flags) for name, flags in found.paths.items()}


def _build(cls: Any, found: signature.Signature, flags: Mapping[str, Any], params: Sequence[Tensor]) -> Any:
    def values() -> Iterator[tuple[str, Any]]:
        for name, value in found.given.items():
            yield name, eval(value, {"torch": torch, "params": params}) if isinstance(value, Code) else value

    first: Any = list(params)
    if found.takes != "params":
        first = torch.nn.ParameterList(params) if found.takes == "model" else torch.optim.SGD(params, lr=0.1)
    return cls(first, **dict(values()), **flags)
