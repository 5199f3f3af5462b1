"""One optimizer on one workload: every path of truestep's and torch's, checked and then timed."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.bench import footprint, streaming
from truestep.bench.spot_check import SpotCheck, Unchecked
from truestep.bench.suites.workloads import randomise
from truestep.bench.timing import take_turns
from truestep.impl.optim.choice import FUSED_BY_DEVICE
from truestep.verify.errors import Violation
from truestep.verify.registry import Entry
from truestep.verify.subject import Subject


@dataclass(frozen=True)
class Effort:
    seconds_each: float
    least_samples: int
    most_elements: float = math.inf
    """On a larger workload, a library that has a fused path enters no other."""


@dataclass
class Result:
    """One contender's figures. One that is not shown to be right has none."""

    library: Literal["truestep", "torch"]
    backend: str
    verdict: Literal["pass", "fault", "untested"] = "pass"
    reason: str | None = None
    seconds: float | None = None
    seconds_low: float | None = None
    seconds_high: float | None = None
    samples: int | None = None
    speedup: float | None = None
    """The time of torch's fastest correct path, over this one's."""
    bytes_per_second: float | None = None
    limit_bytes_per_second: float | None = None
    peak_extra_bytes: int | None = None
    foreach_calls: int | None = None


def contenders(entry: Entry, device: str, *, fused_only: bool = False) -> list[Subject]:
    """The paths worth timing. An interpreted kernel's time says nothing, and a differentiable step's
    depends on the graph that it extends."""
    ours = ["loop", "foreach", FUSED_BY_DEVICE[torch.device(device).type]]
    eager, ours = ours[:2], ours[2:] if fused_only else ours
    theirs = ours if "fused" in inspect.signature(entry.peer).parameters else eager
    return [Subject(entry, name, device) for name in ours] + [
        Subject(entry, name, device, peer=True) for name in theirs
    ]


def compare(subjects: Sequence[Subject], params: Sequence[Tensor], effort: Effort, seed: int) -> list[Result]:
    """Check and time `subjects` on `params`, whose values are overwritten."""
    device = subjects[0].device
    stage = _Stage(params, seed)
    results = []
    steps: dict[int | str, Callable[[], object]] = {}
    for index, subject in enumerate(subjects):
        result = Result("truestep", subject.backend)
        if subject.peer:
            result = Result("torch", subject.backend.partition("-")[0])
        results.append(result)
        try:
            optimizer, cost = stage.warm_up(subject)
        except (Violation, Unchecked) as error:
            result.verdict, result.reason = (
                "fault" if isinstance(error, Violation) else "untested",
                str(error),
            )
            stage.reset()  # It may have left anything in the shared tensors.
        else:
            steps[index] = optimizer.step
            result.peak_extra_bytes = cost.peak_extra_bytes
            result.foreach_calls = cost.foreach_calls if subject.backend == "foreach" else None
    if not steps:
        return results

    grads: list[Any] = [param.grad for param in params]
    written = [params, *stage.state.values()]
    passes = streaming.bare_passes(grads, written)
    steps.update(passes.items())
    timings = take_turns(
        steps,
        seconds_each=effort.seconds_each,
        least_samples=effort.least_samples,
        synchronise=(lambda: None) if device == "cpu" else functools.partial(torch.cuda.synchronize, device),
        seed=seed,
    )
    moved = streaming.bytes_moved(grads, written)
    timed = [(result, timings[index]) for index, result in enumerate(results) if index in timings]
    torch_best = min((timing.median for result, timing in timed if result.library == "torch"), default=None)
    for result, timing in timed:
        result.seconds, result.seconds_low, result.seconds_high = timing.median, timing.low, timing.high
        result.samples = timing.samples
        result.speedup = None if torch_best is None else torch_best / timing.median
        result.bytes_per_second = moved / timing.median
        result.limit_bytes_per_second = moved / min(timings[name].median for name in passes)
    return results


class _Stage:
    """The tensors that all contenders step, so that none has better-placed memory."""

    def __init__(self, params: Sequence[Tensor], seed: int) -> None:
        self.params, self._seed = params, seed
        self.state: dict[str, list[Tensor]] = {}
        by_size = sorted(params, key=Tensor.numel)
        self._few = by_size[:: max(1, len(params) // 4)][:4]
        self._spot, self._spot_few = SpotCheck(params, seed), SpotCheck(self._few, seed)
        self.reset()

    def reset(self) -> None:
        randomise(self.params, self._seed)
        for column in self.state.values():
            torch._foreach_zero_(column)

    def warm_up(self, subject: Subject) -> tuple[Optimizer, footprint.Footprint]:
        """Check a first step on a few tensors, and then a second one on all, which is also profiled."""
        probe = subject.build(self._few, subject.entry.timed_with)
        self._spot_few.step(subject, probe, 1, probe.step)
        optimizer = subject.build(self.params, subject.entry.timed_with)
        own = {}  # Also keeps the counters' memory alive: the profiler warns if old memory is freed.
        for key, example in probe.state.get(self._few[0], {}).items():
            if key == "step":
                own[key] = example.repeat(len(self.params))
            elif key not in self.state:
                self.state[key] = [torch.zeros_like(param) for param in self.params]
            for param, value in zip(self.params, own[key] if key in own else self.state[key], strict=True):
                optimizer.state[param][key] = value
        profiled = functools.partial(footprint.measure, optimizer.step, subject.device)
        return optimizer, self._spot.step(subject, optimizer, 2, profiled)
