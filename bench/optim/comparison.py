"""One optimizer on one workload: every contender, checked and then timed."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.bench.measure import footprint, streaming
from truestep.bench.measure.timing import take_turns
from truestep.bench.optim.agreement import Agreement
from truestep.bench.optim.contenders import Contender, Path
from truestep.bench.optim.spot_check import SpotCheck, Unchecked
from truestep.verify import oracle
from truestep.verify.core.errors import Violation
from truestep.verify.optim.subject import Subject


@dataclass(frozen=True)
class Effort:
    seconds_each: float
    least_samples: int
    most_elements: float = math.inf
    """On a larger workload, only fused paths enter."""


@dataclass
class Result:
    """One contender's figures. One that is not shown to be right has none."""

    library: str
    backend: str
    checked_against: str = "the oracle"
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


def compare(
    contenders: Sequence[Contender], params: Sequence[Tensor], effort: Effort, seed: int
) -> list[Result]:
    """Check and time `contenders` on `params`, whose values are overwritten."""
    device = "cpu" if params[0].is_cpu else str(params[0].device)
    if any(isinstance(contender, Path) and contender.compiled for contender in contenders):
        torch.compiler.reset()  # After a few compilations of one function, torch would run it eagerly.
    stage = _Stage(params, seed)
    results = []
    steps: dict[int | str, Callable[[], object]] = {}
    for index, contender in enumerate(contenders):
        results.append(result := _result(contender))
        try:
            steps[index], cost = stage.warm_up(contender)
        except (Violation, Unchecked) as error:
            result.verdict = "fault" if isinstance(error, Violation) else "untested"
            result.reason = str(error)
            stage.reset()  # It may have left anything in the shared tensors.
        else:
            result.peak_extra_bytes = cost.peak_extra_bytes
            result.foreach_calls = cost.foreach_calls if contender.backend == "foreach" else None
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


def _result(contender: Contender) -> Result:
    if isinstance(contender, Path):
        return Result(contender.library, contender.backend, "the plainest path")
    if contender.peer:
        return Result("torch", contender.backend.partition("-")[0])
    return Result("truestep", contender.backend)


class _Stage:
    """The tensors that contenders step. Most share state too, so that none has better-placed memory."""

    def __init__(self, params: Sequence[Tensor], seed: int) -> None:
        self.params, self._seed = params, seed
        self.state: dict[str, list[Tensor]] = {}
        self._starts: dict[str, float] = {}
        by_size = sorted(params, key=Tensor.numel)
        self._few = by_size[:: max(1, len(params) // 4)][:4]
        self._spot, self._spot_few = SpotCheck(params, seed), SpotCheck(self._few, seed)
        self._agreement = Agreement(params, seed)
        self.reset()

    def reset(self) -> None:
        self._agreement.reset()
        for key, start in self._starts.items():
            for tensor in self.state[key]:
                tensor.fill_(start)

    def warm_up(self, contender: Contender) -> tuple[Callable[[], object], footprint.Footprint]:
        """Its step, which has been checked and profiled."""
        if isinstance(contender, Subject):
            return self._by_oracle(contender)
        optimizer, step = self._agreement.warm_up(contender)
        if not self.state:
            self.state = _full_sized(optimizer, self.params)
        return step, footprint.measure(step, "cpu" if self.params[0].is_cpu else str(self.params[0].device))

    def _by_oracle(self, subject: Subject) -> tuple[Callable[[], object], footprint.Footprint]:
        """Check a first step on a few tensors, and then a second one on all."""
        probe = subject.build(self._few, subject.entry.timed_with)
        self._spot_few.step(subject, probe, 1, probe.step)
        optimizer = subject.build(self.params, subject.entry.timed_with)
        own = {}  # Also keeps the counters' memory alive: the profiler warns if old memory is freed.
        for key, example in probe.state.get(self._few[0], {}).items():
            if key in ("step", *oracle.SCALAR_STATE):
                own[key] = example.repeat(len(self.params))
            elif key not in self.state:
                self._starts[key] = float(
                    example.flatten()[0]
                )  # Not zero, which is no size for Rprop's steps.
                self.state[key] = [torch.full_like(param, self._starts[key]) for param in self.params]
            for param, value in zip(self.params, own[key] if key in own else self.state[key], strict=True):
                optimizer.state[param][key] = value
        profiled = functools.partial(footprint.measure, optimizer.step, subject.device)
        return optimizer.step, self._spot.step(subject, optimizer, 2, profiled)


def _full_sized(optimizer: Optimizer, params: Sequence[Tensor]) -> dict[str, list[Tensor]]:
    """The state that is laid out as the parameters are, which is what a bare pass can move."""

    def fits(x: object, param: Tensor) -> bool:
        same = type(x) is Tensor and (x.shape, x.dtype, x.device) == (param.shape, param.dtype, param.device)
        return same and isinstance(x, Tensor) and x.layout == torch.strided and x.is_contiguous()

    states = [getattr(optimizer, "state", {}).get(param, {}) for param in params]
    columns = {key: [state.get(key) for state in states] for key in states[0]}
    return {key: column for key, column in columns.items() if all(map(fits, column, params))}
