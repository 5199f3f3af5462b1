"""Times each optimizer's first fused step with no kernel built yet. It runs as a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

import torch

from truestep.bench.suites.workloads import parameters
from truestep.impl.runtime import kernel_cache
from truestep.verify.core.errors import CannotRun
from truestep.verify.optim import registry


def measure(entries: Sequence[registry.Entry], device: str) -> dict[str, float]:
    """Seconds for the first `step()` on many-small, by optimizer name."""
    command = [sys.executable, "-m", __name__, device, *(entry.target for entry in entries)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise CannotRun(f"Timing the first fused step failed: {done.stderr.strip()[-1000:]}")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def _first_step(entry: registry.Entry, device: str) -> float:
    options = {**entry.timed_with, "fused": True}
    optimizer = entry.cls(parameters("many-small", device=device), **options)
    with tempfile.TemporaryDirectory() as cache:
        os.environ[kernel_cache.VARIABLE] = os.environ["TRITON_CACHE_DIR"] = cache
        start = time.perf_counter()
        optimizer.step()
        if device != "cpu":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start


if __name__ == "__main__":
    print(
        json.dumps(
            {entry.name: _first_step(entry, sys.argv[1]) for entry in map(registry.find, sys.argv[2:])}
        )
    )
