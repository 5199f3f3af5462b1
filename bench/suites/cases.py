"""The cases of the asv and pytest-benchmark suites.

asv takes these files from the working tree and the package from the commit under test. So they reach the
optimizers only through the public interface, and list them here and not from the package's registry.
"""

import functools
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from truestep.impl import optim

from .workloads import parameters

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
BACKENDS: Mapping[str, Mapping[str, bool]] = {
    "loop": {"foreach": False},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
}


@functools.lru_cache(maxsize=1)
def steady_optimizer(name: str, backend: str, workload: str, device: str = "cpu") -> Optimizer:
    """An optimizer past its first steps, which allocate state, build kernels and make its plan.

    It is cached because asv calls `setup` before every sample.
    """
    if not hasattr(optim, name):
        raise NotImplementedError(f"This commit has no {name}.")  # asv's way to skip.
    params = parameters(workload, device=device)
    optimizer: Optimizer = getattr(optim, name)(params, **OPTIMIZERS[name], **BACKENDS[backend])
    for _ in range(2):
        optimizer.step()
    return optimizer
