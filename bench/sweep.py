"""Runs the comparison for every optimizer, workload, dtype and thread count that was asked for."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from truestep.bench import cold_start
from truestep.bench.comparison import Effort, compare, contenders
from truestep.bench.suites.workloads import WORKLOADS, parameters
from truestep.verify.errors import CannotRun, did_you_mean
from truestep.verify.progress import Progress, silent
from truestep.verify.registry import Entry
from truestep.verify.subject import using_threads

QUICK = Effort(seconds_each=0.2, least_samples=3, most_elements=1e8)
CAREFUL = Effort(seconds_each=1.0, least_samples=5)


@dataclass(frozen=True)
class Case:
    workload: str
    dtype: str
    threads: int

    def __post_init__(self) -> None:
        if self.workload not in WORKLOADS:
            hint = did_you_mean(self.workload, WORKLOADS)
            raise CannotRun(f"Unknown workload {self.workload!r}.{hint} Choose from {', '.join(WORKLOADS)}.")


def sweep(
    entries: Sequence[Entry],
    cases: Sequence[Case],
    *,
    device: str = "cpu",
    effort: Effort = CAREFUL,
    seed: int = 0,
    progress: Progress = silent,
) -> dict[str, Any]:
    """The "timings" and "cold_start_seconds" of a result file."""
    rows = []
    total = len(cases) * len(entries) + 1
    for i, case in enumerate(cases):
        params = parameters(case.workload, getattr(torch, case.dtype), device, seed)
        large = sum(param.numel() for param in params) > effort.most_elements
        for j, entry in enumerate(entries):
            progress(f"{entry.name} on {case.workload}, {case.dtype}", i * len(entries) + j, total)
            with using_threads(case.threads):
                results = compare(contenders(entry, device, fused_only=large), params, effort, seed)
            label = {"optimizer": entry.name, **dataclasses.asdict(case)}
            rows += [label | dataclasses.asdict(result) for result in results]
        del params
    progress("first step with a cold cache", total - 1, total)
    return {"timings": rows, "cold_start_seconds": cold_start.measure(entries, device)}
