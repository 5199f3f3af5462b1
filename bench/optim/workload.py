"""A workload's tensors, which all of its comparisons share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import torch
from torch import Tensor

from truestep.bench.measure.streaming import StreamingLimit
from truestep.bench.optim.sampler import Sampler
from truestep.bench.suites.workloads import Shape, parameters, randomise
from truestep.verify.core.errors import CannotRun

_COPIES = 4
"""A parameter, its gradient and two tensors of state: the least that a comparison holds."""


@dataclass(frozen=True)
class Workload:
    name: str
    shapes: Sequence[Shape]
    dtype: str
    threads: int
    only: str | None = None
    """The name of the one optimizer that is timed on it, if not all are."""

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    def check_room(self, device: str) -> None:
        needed = _COPIES * self.elements * getattr(torch, self.dtype).itemsize
        room = psutil.virtual_memory().total if device == "cpu" else torch.cuda.mem_get_info(device)[1]
        if needed > room:
            raise CannotRun(
                f"{self.name} needs at least {needed // 2**30:,} GiB in {self.dtype}, and the "
                f"{device} has {room // 2**30:,}. Time a part of the model, through a factory."
            )


class SharedTensors:
    """Contenders step the same memory, so that none has better-placed pages, and it is mapped only once."""

    def __init__(self, workload: Workload, device: str, seed: int) -> None:
        self.workload, self.device, self.seed = workload, device, seed
        self.params = parameters(workload.shapes, getattr(torch, workload.dtype), device, seed)
        self.sampler = Sampler(self.params, seed)
        self._columns: list[list[Tensor]] = []
        self._limits: dict[int, StreamingLimit] = {}

    @property
    def grads(self) -> list[Tensor]:
        for param in self.params:
            if param.grad is None:  # A contender has cleared it.
                param.grad = torch.empty_like(param)
        return [param.grad for param in self.params if param.grad is not None]

    def randomise(self) -> None:
        """Give the parameters and gradients their first values again."""
        randomise([*self.params, *self.grads], self.seed)

    def column(self, index: int) -> list[Tensor]:
        """Room for state, a tensor for each parameter. It holds whatever its last user left."""
        while len(self._columns) <= index:
            self._columns.append([torch.empty_like(param) for param in self.params])
        return self._columns[index]

    def streaming_limit(self, columns: int) -> StreamingLimit:
        """For a step that keeps its state in the first `columns` columns."""
        if columns not in self._limits:
            self._limits[columns] = StreamingLimit(self.grads, [self.params, *self._columns[:columns]])
        return self._limits[columns]
