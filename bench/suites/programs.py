"""asv benchmarks of the backward helpers: running a program, and building one."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

from . import models


def _static() -> Any:
    if importlib.util.find_spec("truestep.impl.static") is None:
        raise NotImplementedError("This commit has no programs.")  # asv's way to skip.
    return importlib.import_module("truestep.impl.static")


@functools.lru_cache(maxsize=1)
def _steady(model: str) -> Callable[[], object]:
    """Cached, because asv calls `setup` before every sample."""
    _static()
    step = models.as_program(*models.example(model), checkpoint_every=4 * (model == "32-layer MLP"))
    step()
    return step


class Run:
    version = "1"
    params, param_names = (list(models.MODELS),), ("model",)
    repeat = (3, 10, 3.0)

    def setup(self, model: str) -> None:
        self.step = _steady(model)

    def time_forward_and_backward(self, model: str) -> None:
        self.step()

    def peakmem_forward_and_backward(self, model: str) -> None:
        self.step()


class Build:
    version = "1"
    params, param_names = ([100, 1000],), ("operations",)
    number, repeat, timeout = 1, (1, 5, 10.0), 300

    def setup(self, operations: int) -> None:
        self.static = _static()

    def time_record_and_differentiate(self, operations: int) -> None:
        with self.static.program_guard(self.static.Program(), self.static.Program()):
            x = value = self.static.data("x", [None, 4], stop_gradient=False)
            for _ in range(operations // 2):
                value = value.tanh() + x
            self.static.gradients(value, x)
