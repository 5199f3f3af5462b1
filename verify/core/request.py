"""What the user asked to have verified."""

import ast
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from truestep.impl.spelling import did_you_mean
from truestep.verify import oracle
from truestep.verify.core.baseline import Baseline
from truestep.verify.core.devices import usable_device
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.literals import Code, literal
from truestep.verify.core.signature import GROUP
from truestep.verify.core.targets import Target
from truestep.verify.core.worker import Limits


@dataclass(frozen=True)
class Request:
    targets: tuple[Target, ...] = ()
    """With none, and no embeddings, everything that is built in."""
    embeddings: tuple[str, ...] = ()
    """Classes to check as table-batched embeddings, or "fbgemm"."""
    peers: tuple[Target, ...] = ()
    """Classes to show beside the subjects. Their faults do not count."""
    peers_in_full: bool = False
    """Whether the peers get every case, even in a quick run."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    factory: Target | None = None
    against: Target | None = None
    spec: str | None = None
    seed: int = 0
    thorough: bool = False
    device: str = "cpu"
    quick: bool = False
    brief: bool = False
    """Whether the black box leaves to the oracles what the built-in optimizers share, as in `run`."""
    require_coverage: float = 0.0
    """The percentage of an optimizer's step that must be reached for a pass."""
    first_fault: bool = False
    """Whether to stop after the first property that shows a fault."""
    baseline: Baseline | None = None
    accept: str | None = None
    """The reason with which the baseline is to accept the faults that are found."""
    shard: tuple[int, int] = (1, 1)
    jobs: int | None = None
    limits: Limits = field(default_factory=Limits)

    @property
    def depth(self) -> str:
        return "thorough" if self.thorough else "quick" if self.quick else "usual"

    @property
    def sample(self) -> int:
        """One black-box case in this many is tried."""
        return 5 if self.quick else 1


def make(
    targets: Iterable[str] = (),
    *,
    fixed: Mapping[str, Any] | None = None,
    factory: str | None = None,
    against: str | None = None,
    spec: str | None = None,
    device: str = "cpu",
    **others: Any,
) -> Request:
    """A request from what the user typed, which is checked here. `others` are further fields of Request."""
    if spec is not None and (spec := spec.lower()) not in oracle.NAMES:
        hint = did_you_mean(spec, oracle.NAMES)
        raise CannotRun(
            f"There is no oracle {spec!r}.{hint} Choose from {', '.join(oracle.NAMES)}, or use --against."
        )
    if spec and against:
        raise CannotRun("Give one reference: --spec or --against.")
    return Request(
        tuple(map(Target.parse, targets)),
        fixed={name: _writable(name, value) for name, value in (fixed or {}).items()},
        factory=single_target(factory),
        against=single_target(against),
        spec=spec,
        device=usable_device(device),
        **others,
    )


def assignments(texts: Iterable[str]) -> dict[str, Any]:
    """Reads `K=V`. A value is a Python literal, a dtype such as torch.bfloat16, or else a string."""
    found = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (equals and value and _is_option(name)):
            raise CannotRun(f"--set {text!r} is not of the form NAME=VALUE.")
        words = {"true": True, "false": False, "none": None, "null": None, "inf": float("inf")}
        try:
            found[name] = words[value.lower()] if value.lower() in words else ast.literal_eval(value)
        except (ValueError, SyntaxError):
            dtype = getattr(torch, value.removeprefix("torch."), None) if value.startswith("torch.") else None
            found[name] = dtype if isinstance(dtype, torch.dtype) else value
    return found


def _is_option(name: str) -> bool:
    return name.removeprefix(GROUP).isidentifier()


def single_target(text: str | None) -> Target | None:
    target = None if text is None else Target.parse(text)
    if target and not target.name:
        raise CannotRun(f"{text} is a module. Name one thing in it, as {text}:Name.")
    return target


def _writable(name: str, value: Any) -> Any:
    """The value in a form that a reproducer can spell."""
    if isinstance(value, torch.dtype):
        return Code(value)
    try:
        if _is_option(name) and (isinstance(value, float) or ast.literal_eval(literal(value)) == value):
            return value
    except (ValueError, SyntaxError):
        pass
    raise CannotRun(f"{name}={value!r} cannot be written as a literal. Pass it from a factory.")
