"""asv benchmarks of the training tools: the cost of a tracked step, and memory over a million."""

import importlib.util
import tempfile
from pathlib import Path

from . import logged

_WAYS = {"loop": logged.in_the_loop, "by hand": logged.by_hand, "lightning": logged.under_lightning}


def _need(module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise NotImplementedError(f"There is no {module}.")  # asv's way to skip.


def _run(way: str, steps: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _WAYS[way](steps, Path(folder))


class Tracked:
    version = "1"
    params, param_names = (list(_WAYS),), ("way",)
    repeat = (3, 10, 5.0)

    def setup(self, way: str) -> None:
        _need("lightning" if way == "lightning" else "truestep.impl.training")
        _run(way, 1)

    def time_2000_steps(self, way: str) -> None:
        _run(way, 2000)


class Memory:
    version = "1"
    params, param_names = ([10_000, 1_000_000],), ("steps",)
    timeout = 300

    def setup(self, steps: int) -> None:
        _need("truestep.impl.training")

    def peakmem_steps(self, steps: int) -> None:
        _run("loop", steps)
