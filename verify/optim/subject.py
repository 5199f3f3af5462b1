"""One optimizer class on one back end and device."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch.optim import Optimizer

from truestep.impl.optim.base import RuleOptimizer
from truestep.impl.optim.checked_optimizer import CheckedOptimizer
from truestep.verify import ptx  # noqa: F401  With it, Triton kernels are emulated on the CPU.
from truestep.verify.optim.registry import Entry

FLAGS: Mapping[str, Mapping[str, bool]] = {
    "loop": {"foreach": False},
    "foreach": {"foreach": True},
    "differentiable": {"differentiable": True},
    "fused-cpu": {"fused": True},
    "fused-triton": {"fused": True},
}


@dataclass(frozen=True)
class Subject:
    entry: Entry
    backend: str
    device: str = "cpu"
    peer: bool = False
    """Whether this is torch.optim's class, and not truestep's."""

    def __str__(self) -> str:
        return f"{'torch.optim.' if self.peer else ''}{self.entry.name} ({self.backend})"

    @property
    def emulated(self) -> bool:
        return self.backend == "fused-triton" and self.device == "cpu"

    @property
    def rounding(self) -> Literal["once", "each"]:
        """The declared model of half precision."""
        return "each" if self.peer else "once"

    def build(self, params: Any, options: Mapping[str, Any]) -> Optimizer:
        cls = self.entry.peer if self.peer else self.entry.cls
        assert cls is not None
        only_loops = self.backend == "loop" and "foreach" not in inspect.signature(cls).parameters
        optimizer = cls(params, **options, **({} if only_loops else FLAGS[self.backend]))
        if isinstance(optimizer, RuleOptimizer):
            optimizer._interpret_triton = self.emulated
        # A verdict must be about the back end that it names.
        if isinstance(optimizer, CheckedOptimizer) and optimizer.backend().name != self.backend:
            raise RuntimeError(f"asked for {self.backend}, but chose {optimizer.backend()}")
        if self.entry.has_modes:
            optimizer.train()  # type: ignore[attr-defined]
        return optimizer


def backends_on(device: str) -> list[str]:
    """The back ends that can step tensors on `device`. On the CPU, Triton's kernel is emulated."""
    return [name for name in FLAGS if device == "cpu" or name != "fused-cpu"]
