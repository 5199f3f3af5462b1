"""One optimizer on one workload: every path of truestep's and torch's, checked and then timed."""

import functools
import inspect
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


def contenders(entry: Entry, device: str) -> list[Subject]:
    """The paths worth timing. An interpreted kernel's time says nothing, and a differentiable step's
    depends on the graph that it extends."""
    ours = ["loop", "foreach", FUSED_BY_DEVICE[torch.device(device).type]]
    theirs = ours if "fused" in inspect.signature(entry.peer).parameters else ours[:2]
    return [Subject(entry, name, device) for name in ours] + [
        Subject(entry, name, device, peer=True) for name in theirs
    ]


def compare(subjects: Sequence[Subject], params: Sequence[Tensor], effort: Effort, seed: int) -> list[Result]:
    """All contenders step the same parameter, gradient and state tensors, so none has better memory."""
    device = subjects[0].device
    results = [
        Result("torch", subject.backend.partition("-")[0])
        if subject.peer
        else Result("truestep", subject.backend)
        for subject in subjects
    ]
    shared: dict[str, list[Tensor]] = {}
    spot = SpotCheck(params, seed)
    steps: dict[int | str, Callable[[], object]] = {}
    randomise(params, seed)
    for index, (subject, result) in enumerate(zip(subjects, results, strict=True)):
        try:
            steps[index] = _warm_up(subject, params, spot, shared, result).step
        except (Violation, Unchecked) as error:
            result.verdict = "fault" if isinstance(error, Violation) else "untested"
            result.reason, result.peak_extra_bytes, result.foreach_calls = str(error), None, None
            randomise(params, seed)  # It may have left anything in the shared tensors.
            for column in shared.values():
                torch._foreach_zero_(column)
    if not steps:
        return results

    grads: list[Any] = [param.grad for param in params]
    written = [params, *shared.values()]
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


def _warm_up(
    subject: Subject,
    params: Sequence[Tensor],
    spot: SpotCheck,
    shared: dict[str, list[Tensor]],
    result: Result,
) -> Optimizer:
    """Check a first step from empty state, and a second one on the shared state."""
    optimizer = subject.build(params, subject.entry.timed_with)
    spot.step(subject, optimizer, 1, optimizer.step)
    states = [optimizer.state.get(param, {}) for param in params]
    for key in [key for key in states[0] if key != "step"]:
        for state, tensor in zip(states, shared.setdefault(key, [x[key] for x in states]), strict=True):
            state[key] = tensor

    def profiled_step() -> None:
        cost = footprint.measure(optimizer.step, subject.device)
        result.peak_extra_bytes = cost.peak_extra_bytes
        result.foreach_calls = cost.foreach_calls if subject.backend == "foreach" else None

    spot.step(subject, optimizer, 2, profiled_step)
    return optimizer
