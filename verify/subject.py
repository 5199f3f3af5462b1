"""One optimizer class on one back end and device."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.optim import Optimizer

from truestep.impl.optim.base import RuleOptimizer
from truestep.verify.errors import CannotRun
from truestep.verify.registry import Entry

FLAGS: Mapping[str, Mapping[str, bool]] = {
    "loop": {"foreach": False},
    "foreach": {"foreach": True},
    "differentiable": {"differentiable": True},
    "fused-cpu": {"fused": True},
    "fused-triton": {"fused": True},
}
NO_TRITON = "Triton is not installed; it exists for Linux only"


@dataclass(frozen=True)
class Subject:
    entry: Entry
    backend: str
    device: str = "cpu"
    peer: bool = False
    """Whether this is torch.optim's class, and not truestep's."""

    def __str__(self) -> str:
        return f"{'torch.optim.' * self.peer}{self.entry.name} ({self.backend})"

    @property
    def interpreted(self) -> bool:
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
            optimizer._interpret_triton = self.interpreted
            if optimizer.backend().name != self.backend:  # A verdict must be about the back end it names.
                raise RuntimeError(f"asked for {self.backend}, but chose {optimizer.backend()}")
        return optimizer


def backends_on(device: str) -> list[str]:
    """The back ends that can step tensors on `device`. On the CPU, Triton is interpreted."""
    return [name for name in FLAGS if device == "cpu" or name != "fused-cpu"]


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if count != before:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if count != before:
            torch.set_num_threads(before)


def usable_device(name: str) -> str:
    """The name in its normal form, if this machine has the device."""
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or (":" in name and not (index.isascii() and index.isdecimal())):
        raise CannotRun(f"Unknown device {name!r}. Use cpu, cuda or cuda:N.")
    if kind == "cpu":
        return "cpu"
    if not torch.cuda.is_available():
        cause = "it finds no GPU" if torch.version.cuda else "it was built without CUDA"
        raise CannotRun(
            f"The device {name} needs CUDA, but with torch {torch.__version__} there is none: {cause}. "
            "Use --device cpu, or a CUDA build of torch on a machine with a GPU."
        )
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise CannotRun(f"There is no device {name}. Use cuda:0 to cuda:{count - 1}.")
    return f"cuda:{int(index or 0)}"
