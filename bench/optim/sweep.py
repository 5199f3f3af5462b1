"""Runs the comparison for every optimizer, workload, dtype and thread count that was asked for."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from truestep.bench.optim import cold_start
from truestep.bench.optim.comparison import Effort, compare
from truestep.bench.optim.contenders import Field
from truestep.bench.suites.workloads import Shape, parameters
from truestep.verify.core.devices import using_threads
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.progress import Progress, silent

QUICK = Effort(seconds_each=0.1, least_samples=3, most_elements=1e8)
CAREFUL = Effort(seconds_each=1.0, least_samples=5)


_COPIES = 4
"""A parameter, its gradient and two tensors of state: the least that a comparison holds."""


@dataclass(frozen=True)
class Case:
    workload: str
    dtype: str
    threads: int
    shapes: Sequence[Shape]

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    def check_room(self, device: str) -> None:
        needed = _COPIES * self.elements * getattr(torch, self.dtype).itemsize
        room = psutil.virtual_memory().total if device == "cpu" else torch.cuda.mem_get_info(device)[1]
        if needed > room:
            raise CannotRun(
                f"{self.workload} needs at least {needed // 2**30:,} GiB in {self.dtype}, and the "
                f"{device} has {room // 2**30:,}. Time a part of the model, through a factory."
            )


def sweep(
    fields: Sequence[Field],
    cases: Sequence[Case],
    *,
    device: str = "cpu",
    effort: Effort = CAREFUL,
    compiled: bool = False,
    seed: int = 0,
    progress: Progress = silent,
) -> dict[str, Any]:
    """The "timings" and "cold_start_seconds" of a result file."""
    rows = []
    total = len(cases) * len(fields) + 1
    for i, case in enumerate(cases):
        params = parameters(case.shapes, getattr(torch, case.dtype), device, seed)
        large = case.elements > effort.most_elements
        for j, field in enumerate(fields):
            progress(f"{field.name} on {case.workload}, {case.dtype}", i * len(fields) + j, total)
            contenders = field.contenders(device, fused_only=large, compiled=compiled)
            with using_threads(case.threads):
                results = compare(contenders, params, effort, seed)
            label: dict[str, Any] = {"optimizer": field.name, "workload": case.workload, "dtype": case.dtype}
            label |= {"threads": case.threads, "target": field.target}
            rows += [label | dataclasses.asdict(x) | {"counts": x.library == field.library} for x in results]
        del params
    progress("first step with a cold cache", total - 1, total)
    entries = [field.entry for field in fields if field.entry and field.library == "truestep"]
    return {"timings": rows, "cold_start_seconds": cold_start.measure(entries, device) if entries else {}}
