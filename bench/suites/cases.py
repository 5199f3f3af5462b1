"""The cases of the asv and pytest-benchmark suites.

asv takes these files from the working tree and the package from the commit under test. So they reach the
optimizers only through the public interface, and list them here and not from the package's registry.
"""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from truestep.impl import optim

from .workloads import SMALL_TRANSFORMER, parameters

OPTIMIZERS: Mapping[str, Mapping[str, Any]] = {
    "Adadelta": {},
    "Adagrad": {},
    "Adam": {},
    "AdamW": {},
    "Adamax": {},
    "ASGD": {},
    "Lion": {"lr": 1e-3},
    "NAdam": {},
    "RAdam": {"lr": 0.1},
    "RMSprop": {},
    "Rprop": {},
    "SGD": {"lr": 0.1, "momentum": 0.9},
}
NEWER = ("AdEMAMix", "CautiousAdamW", "Lamb", "ScheduleFreeAdamW", "StableAdamW")
"""These have benchmarks of their own, so that a pattern for the others still matches the same cases."""
STEP_OPTIONS: Mapping[str, tuple[str, Mapping[str, Any]]] = {
    "state-bfloat16": ("float32", {"state_format": "bfloat16"}),
    "state-8bit": ("float32", {"state_format": "8bit"}),
    "stochastic": ("bfloat16", {"rounding": "stochastic"}),
    "kahan": ("bfloat16", {"rounding": "kahan"}),
    "stochastic-8bit": ("bfloat16", {"rounding": "stochastic", "state_format": "8bit"}),
    "clipping": ("float32", {"max_grad_norm": 1.0}),
}
"""Each with the dtype of its parameters."""
BACKENDS: Mapping[str, Mapping[str, bool]] = {
    "loop": {"foreach": False},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
}


@functools.lru_cache(maxsize=1)
def steady_optimizer(
    name: str, backend: str, workload: str, device: str = "cpu", step_options: str | None = None
) -> Optimizer:
    """An optimizer past its first steps, which allocate state, build kernels and make its plan.

    It is cached because asv calls `setup` before every sample.
    """
    if not hasattr(optim, name):
        raise NotImplementedError(f"This commit has no {name}.")  # asv's way to skip.
    cls = getattr(optim, name)
    dtype, options = STEP_OPTIONS[step_options] if step_options else ("float32", {})
    if missing := options.keys() - inspect.signature(cls).parameters.keys():
        raise NotImplementedError(f"This commit has no {min(missing)}.")
    shapes = SMALL_TRANSFORMER if workload == "small-transformer" else workload
    params = parameters(shapes, getattr(torch, dtype), device)
    optimizer = ready(cls(params, **OPTIMIZERS.get(name, {}), **options, **BACKENDS[backend]))
    for _ in range(2):
        optimizer.step()
    return optimizer


def ready(optimizer: Optimizer) -> Optimizer:
    """A schedule-free optimizer steps only in its train mode."""
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer
