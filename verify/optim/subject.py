"""One optimizer class on one back end and device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch.optim import Optimizer

from truestep.impl.optim.base import RuleOptimizer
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
        optimizer = cls(params, **options, **FLAGS[self.backend])
        if isinstance(optimizer, RuleOptimizer):
            optimizer._interpret_triton = self.emulated
            if optimizer.backend().name != self.backend:  # A verdict must be about the back end it names.
                raise RuntimeError(f"asked for {self.backend}, but chose {optimizer.backend()}")
        return optimizer


def backends_on(device: str) -> list[str]:
    """The back ends that can step tensors on `device`. On the CPU, Triton's kernel is emulated."""
    return [name for name in FLAGS if device == "cpu" or name != "fused-cpu"]
