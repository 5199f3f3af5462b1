"""Which back end steps a group, and why."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from truestep.impl.errors import StepRefused

FUSED_BY_DEVICE = {"cpu": "fused-cpu", "cuda": "fused-triton"}


@dataclass(frozen=True)
class BackendChoice:
    """A back end and the reason for it."""

    name: str
    """One of "loop", "foreach", "differentiable", "fused-cpu" and "fused-triton". A fused group that
    spans the CPU and CUDA has "fused-cpu+fused-triton". A subclass that overrides `_init_group` has
    "torch"."""
    reason: str

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


def choose_backend(
    devices: Iterable[torch.device | str],
    *,
    foreach: bool | None = None,
    fused: bool | None = None,
    differentiable: bool = False,
) -> BackendChoice:
    """Choose as torch.optim does for parameters on `devices`. This touches no device."""
    check_flags(foreach=foreach, fused=fused, differentiable=differentiable)
    kinds = sorted({torch.device(device).type for device in devices})
    if differentiable:
        return BackendChoice("differentiable", "differentiable=True was given")
    if foreach:
        return BackendChoice("foreach", "foreach=True was given")
    if fused:
        if other := [kind for kind in kinds if kind not in FUSED_BY_DEVICE]:
            raise StepRefused(
                f"fused=True has kernels for cpu and cuda, but a parameter is on {other[0]}. "
                "Move the parameter, or leave out fused=True."
            )
        kinds = kinds or ["cpu"]
        name = "+".join(FUSED_BY_DEVICE[kind] for kind in kinds)
        return BackendChoice(name, f"fused=True was given, and the parameters are on {' and '.join(kinds)}")
    if foreach is not None or fused is not None:
        return BackendChoice("loop", f"{'foreach' if foreach is not None else 'fused'}=False was given")
    if kinds == ["cuda"]:
        return BackendChoice("foreach", "no flag was given, and every parameter is on CUDA")
    return BackendChoice("loop", "no flag was given, and not every parameter is on CUDA")


def check_flags(*, foreach: bool | None, fused: bool | None, differentiable: bool) -> None:
    """Refuse flags that ask for two back ends. Each message opens as torch's does."""
    if fused and foreach:
        raise StepRefused("`fused` and `foreach` cannot be `True` together. Pass only one of them.")
    if differentiable and (fused or foreach):
        flag = "fused" if fused else "foreach"
        raise StepRefused(
            f"`{flag}` does not support `differentiable`, since autograd cannot follow it. "
            "Pass only one of them."
        )
