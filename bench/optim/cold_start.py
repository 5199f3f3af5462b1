"""Times each optimizer's first fused step with no kernel built yet."""

import os
import tempfile
import time
from collections.abc import Sequence
from unittest import mock

import torch

from truestep.bench.suites.workloads import parameters
from truestep.impl.runtime import kernel_cache
from truestep.verify.optim.registry import Entry


def measure(entries: Sequence[Entry], device: str) -> dict[str, float]:
    """Seconds for the first `step()` on many-small, by optimizer name.

    Call it before this process takes any other fused step, since traced rules are kept in memory.
    """
    return {entry.name: _first_step(entry, device) for entry in entries}


def _first_step(entry: Entry, device: str) -> float:
    optimizer = entry.cls(parameters("many-small", device=device), **entry.timed_with, fused=True)
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, {kernel_cache.VARIABLE: cache, "TRITON_CACHE_DIR": cache}),
    ):
        start = time.perf_counter()
        optimizer.step()
        if device != "cpu":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start
