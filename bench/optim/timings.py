"""Times every optimizer on every workload that was asked for."""

import itertools
import os
import tempfile
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch

from truestep.bench.measure.harness import Effort
from truestep.bench.optim.comparison import comparison
from truestep.bench.optim.targets import BenchTarget
from truestep.bench.optim.workload import SharedTensors, Workload
from truestep.bench.suites.cases import NEWER
from truestep.bench.suites.workloads import parameters
from truestep.impl.runtime import kernel_cache
from truestep.verify.core.devices import using_threads
from truestep.verify.core.progress import Progress, silent
from truestep.verify.optim.registry import Entry

EXAMPLE = "AdamW"
"""The one optimizer that `truestep run` times on every back end and workload, and trains with."""
_LARGE, _HUGE = 10**7, 10**8
"""Elements."""


def measure(
    targets: Sequence[BenchTarget],
    workloads: Sequence[Workload],
    device: str,
    effort: Effort,
    seed: int = 0,
    progress: Progress = silent,
    *,
    compiled: bool = False,
) -> dict[str, Any]:
    """The "timings" and "cold_start_seconds" of a result file."""
    planned = [[x for x in targets if workload.only in (None, x.name)] for workload in workloads]
    if effort.brief:
        planned[:-1] = [[x for x in chosen if x.name not in NEWER] for chosen in planned[:-1]]
    done, total = itertools.count(), 1 + sum(map(len, planned))
    progress("first step with a cold cache", next(done), total)
    entries = [target.entry for target in targets if target.entry and target.library == "truestep"]
    if effort.brief:
        entries = [entry for entry in entries if entry.name not in NEWER]
    first_steps = {entry.name: cold_start(entry, device) for entry in entries}
    rows = []
    for workload, chosen in zip(workloads, planned, strict=True):
        tensors = SharedTensors(workload, device, seed)
        for target in chosen:
            progress(f"{target.name} on {workload.name}, {workload.dtype}", next(done), total)
            fused_only = _fused_only(target, workload) if effort.brief else ()
            with using_threads(workload.threads):
                each = comparison(target, tensors, fused_only=fused_only, compiled=compiled)
                rows += each.run(device, effort, seed)
        del tensors  # Before the next workload is allocated.
    return {"timings": [row.as_json() for row in rows], "cold_start_seconds": first_steps}


def cold_start(entry: Entry, device: str) -> float:
    """Seconds for the first fused step on many-small, with no kernel built yet.

    Call it before this process takes any other fused step, since traced rules are kept in memory.
    """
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


def _fused_only(target: BenchTarget, workload: Workload) -> tuple[str, ...]:
    """The libraries whose loop and foreach a brief run leaves out."""
    if target.name == EXAMPLE and workload.elements <= _HUGE:
        return ()
    torch_fuses = target.entry and target.entry.peer and "fused" in target.entry.defaults
    return ("truestep", "torch") if torch_fuses or workload.elements > _LARGE else ("truestep",)
