"""Records runs and checkpoints of other packages' optimizers, for tests/impl/optim/test_other_packages.py.

Run it where those packages are installed, and give it a new file: python tools/record_other_packages.py FILE
"""

import copy
import importlib
import importlib.metadata
import math
import sys
from typing import Any

import torch

STEPS, SAVED_AT = 60, 25
SIZES = [12, 5, 3]
OTHER = {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.2}
CLASSES = {
    "Lamb": ("timm", "timm.optim:Lamb", {}),
    "CautiousAdamW": ("timm", "timm.optim:AdamWLegacy", {"caution": True}),
    "StableAdamW": ("torch-optimi", "optimi:StableAdamW", {"triton": False}),
    "AdEMAMix": ("bitsandbytes", "bitsandbytes.optim:AdEMAMix", {}),
    "ScheduleFreeAdamW": ("schedulefree", "schedulefree:AdamWScheduleFree", {}),
}
"""For each of our classes: the usual package, its class, and what that needs to step as ours does."""
VARIANTS = {
    "Lamb": {**OTHER, "trust_clip": True, "always_adapt": True, "max_grad_norm": None},
    "CautiousAdamW": {**OTHER, "maximize": True},
    "StableAdamW": OTHER,
    "AdEMAMix": {**OTHER, "betas": (0.8, 0.9, 0.99), "alpha": 2.0, "t_alpha": 30, "t_beta3": 40},
    "ScheduleFreeAdamW": {**OTHER, "warmup_steps": 30, "r": 0.5, "weight_lr_power": 1.0},
}


def inputs() -> dict[str, Any]:
    """With weights that start at zero, steps whose gradients are zero, and spikes."""
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(sum(SIZES), generator=generator)
    start[SIZES[0] : SIZES[0] + SIZES[1]] = 0
    grads = torch.randn(STEPS, sum(SIZES), generator=generator) + 0.3
    grads[::17] = 0
    grads[10::20] *= 30
    grads[40:45] *= 0.01
    rates = [0.01 * min(step / 5, 1) * (1 + math.cos(step / 20)) for step in range(STEPS)]
    return {"sizes": SIZES, "start": start, "grads": grads, "rates": rates, "saved_at": SAVED_AT}


def record(name: str, options: dict[str, Any], dtype: torch.dtype, source: Any = None) -> dict[str, Any]:
    package, target, needed = source or CLASSES[name]
    module, cls = target.split(":")
    given = inputs()
    params = [x.to(dtype, copy=True).requires_grad_() for x in given["start"].split(SIZES)]
    groups = [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.0}]
    optimizer = getattr(importlib.import_module(module), cls)(groups, lr=0.01, **(options | needed))
    found = {"class": name, "options": options, "from": f"{package} {importlib.metadata.version(package)}"}
    getattr(optimizer, "train", lambda: None)()
    for step, (grads, rate) in enumerate(zip(given["grads"], given["rates"], strict=True)):
        if step == SAVED_AT:
            found |= {
                "checkpoint": copy.deepcopy(optimizer.state_dict()),
                "saved": torch.cat(params).detach(),
            }
        for group in optimizer.param_groups:
            group["lr"] = rate
        for param, grad in zip(params, grads.split(SIZES), strict=True):
            param.grad = grad.to(dtype, copy=True)
        optimizer.step()
    getattr(optimizer, "eval", lambda: None)()
    return found | {"end": torch.cat(params).detach()}


def main(path: str) -> None:
    runs = {}
    for name in CLASSES:
        exact = torch.float32 if name == "AdEMAMix" else torch.float64  # bitsandbytes computes in float32.
        runs[f"{name}, defaults"] = record(name, {}, torch.float32)
        runs[f"{name}, options"] = record(name, VARIANTS[name], exact)
    needed = {"weight_decouple": True, "t_alpha_beta3": 30}
    source = "pytorch-optimizer", "pytorch_optimizer:AdEMAMix", needed
    options = {"weight_decay": 0.2, "t_alpha": 30, "t_beta3": 30}
    runs["AdEMAMix, pytorch-optimizer"] = record("AdEMAMix", options, torch.float64, source)
    in_8_bits = "bitsandbytes", "bitsandbytes.optim:AdEMAMix8bit", {"min_8bit_size": 4}
    another_lamb = "pytorch-optimizer", "pytorch_optimizer:Lamb", {}
    others = {
        "8 bits": record("AdEMAMix", {}, torch.float32, in_8_bits),
        "kahan": record("StableAdamW", {}, torch.bfloat16),
        "another Lamb": record("Lamb", {}, torch.float32, another_lamb),
    }
    torch.save({"inputs": inputs(), "runs": runs, "others": others}, path)


if __name__ == "__main__":
    main(sys.argv[1])
