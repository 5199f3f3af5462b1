"""What a step costs besides time: memory that it holds only meanwhile, and `_foreach` calls."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import profiler_legacy

from truestep.bench.measure.timing import Call, collector_paused


@dataclass(frozen=True)
class Footprint:
    peak_extra_bytes: int
    """The most that torch's allocator held above its level before the step."""
    foreach_calls: int | None


def measure(step: Call, device: str, *, count_calls: bool = True) -> Footprint:
    """Take one step under torch's profiler, which sees the temporaries inside native operations too."""
    on_gpu = device != "cpu"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device) if on_gpu else 0
    # The raw records, since building the profiler's event tree for 1,000 tensors takes seconds.
    autograd: Any = torch.autograd
    autograd._enable_profiler_legacy(profiler_legacy.profile(profile_memory=True).config())
    # Recording every operation takes several times as long as a loop over small tensors does.
    autograd._enable_record_function(count_calls)
    try:
        with collector_paused():  # Garbage from before must not be freed during the step.
            step()
    finally:
        autograd._enable_record_function(True)
        records = list(itertools.chain(*autograd._disable_profiler_legacy()))
    changes, calls = [], 0
    for record in records:
        if (kind := record.kind()) == "memory_alloc":
            changes.append(record.cpu_memory_usage())
        elif kind == "push":
            calls += record.name().startswith("aten::_foreach_")
    peak = max(itertools.accumulate(changes, initial=0))
    if on_gpu:
        peak = torch.cuda.max_memory_allocated(device) - before
    return Footprint(peak, calls if count_calls else None)
