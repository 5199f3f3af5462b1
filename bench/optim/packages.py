"""What people use in place of truestep's formats, clipping and newer classes, with truestep's defaults."""

import importlib
import importlib.metadata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.bench.optim.movement import EXACT, NARROW
from truestep.bench.suites.cases import ready


@dataclass(frozen=True)
class Peer:
    name: str
    distribution: str
    """Its name for pip."""
    target: str
    options: Mapping[str, Any] = field(default_factory=dict)
    share: float = EXACT
    """How far from a float32 step it may be."""

    @property
    def version(self) -> str | None:
        """None if it is not installed."""
        try:
            return importlib.metadata.version(self.distribution)
        except importlib.metadata.PackageNotFoundError:
            return None

    def build(self, params: Sequence[Tensor]) -> Optimizer:
        module, name = self.target.split(":")
        return ready(getattr(importlib.import_module(module), name)(params, **self.options))


def clipped_first(optimizer: Optimizer, limit: float, *, foreach: bool | None = None) -> Optimizer:
    """The optimizer, whose step now starts with torch's `clip_grad_norm_`."""
    params = [param for group in optimizer.param_groups for param in group["params"]]

    def clip(*_: object) -> None:
        torch.nn.utils.clip_grad_norm_(params, limit, foreach=foreach)

    optimizer.register_step_pre_hook(clip)
    return optimizer


def torch_clipping(params: Sequence[Tensor], max_grad_norm: float) -> Optimizer:
    return clipped_first(torch.optim.AdamW(params, fused=True), max_grad_norm)


def torch_muon(params: Sequence[Tensor]) -> Optimizer:
    """torch's fused AdamW for the vectors, which then steps torch's Muon for the matrices."""
    shared: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.1}
    adamw: Any = torch.optim.AdamW(
        [x for x in params if x.dim() != 2], betas=(0.9, 0.95), fused=True, **shared
    )
    adamw.muon = torch.optim.Muon(
        [x for x in params if x.dim() == 2], adjust_lr_fn="match_rms_adamw", **shared
    )
    adamw.register_step_post_hook(lambda *_: adamw.muon.step())
    return adamw  # type: ignore[no-any-return]


def _both_paths(
    name: str, distribution: str, target: str, share: float = EXACT, **options: Any
) -> list[Peer]:
    return [
        Peer(f"{name} {path}", distribution, target, {**options, "foreach": path == "foreach"}, share)
        for path in ("loop", "foreach")
    ]


_ADAMW = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}

MAX_GRAD_NORM = 1.0
EIGHT_BIT = [
    Peer("bitsandbytes AdamW8bit", "bitsandbytes", "bitsandbytes.optim:AdamW8bit", _ADAMW, NARROW),
    Peer("torchao AdamW8bit", "torchao", "torchao.optim:AdamW8bit", _ADAMW, NARROW),
]
HALF_WEIGHTS = [
    *_both_paths("optimi Kahan", "torch-optimi", "optimi:AdamW", NARROW, **_ADAMW, kahan_sum=True),
    Peer(
        "torchao stochastic",
        "torchao",
        "torchao.optim:_AdamW",
        {**_ADAMW, "bf16_stochastic_round": True},
        NARROW,
    ),
]
CLIPPING = [
    Peer(
        "torch clip + fused",
        "torch",
        f"{__name__}:torch_clipping",
        {"max_grad_norm": MAX_GRAD_NORM},
    )
]
MUON = Peer("torch Muon + AdamW", "torch", f"{__name__}:torch_muon", share=NARROW)
CLASSES = {
    "AdEMAMix": [
        Peer("bitsandbytes", "bitsandbytes", "bitsandbytes.optim:AdEMAMix"),
        *_both_paths(
            "pytorch_optimizer",
            "pytorch_optimizer",
            "pytorch_optimizer:AdEMAMix",
            weight_decay=0.01,
            weight_decouple=True,
        ),
    ],
    "CautiousAdamW": _both_paths("timm", "timm", "timm.optim:AdamWLegacy", caution=True),
    "Lamb": _both_paths("timm", "timm", "timm.optim:Lamb"),
    "ScheduleFreeAdamW": _both_paths("schedulefree", "schedulefree", "schedulefree:AdamWScheduleFree"),
    "StableAdamW": _both_paths("optimi", "torch-optimi", "optimi:StableAdamW", lr=1e-3),
}
