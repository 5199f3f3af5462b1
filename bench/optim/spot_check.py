"""Compares a contender's step on the workload itself with the oracle's, at a sample of every tensor."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from truestep.bench.measure import footprint
from truestep.bench.measure.harness import Checked
from truestep.bench.optim.sampler import Sampler
from truestep.bench.optim.workload import SharedTensors
from truestep.bench.suites.situations import ChangingGradients
from truestep.verify import bounds, oracle
from truestep.verify.bounds import Array, Precision
from truestep.verify.core.build import Build
from truestep.verify.core.errors import CannotRun, Violation, blaming
from truestep.verify.core.evidence import Evidence
from truestep.verify.optim.registry import Entry

Taken = TypeVar("Taken")


class SpotCheck:
    """For the contenders of one optimizer, which share their state too."""

    def __init__(self, tensors: SharedTensors, entry: Entry, asked: Mapping[str, Any]) -> None:
        self._tensors, self.entry = tensors, entry
        # Never the contender's own param_groups: one that changed an option would agree with itself.
        self._options = {**entry.defaults, **asked}
        by_size = sorted(tensors.params, key=Tensor.numel)
        self._few = by_size[:: max(1, len(by_size) // 4)][:4]
        self._few_sampler = Sampler(self._few, tensors.seed)
        self.state: dict[str, list[Tensor]] = {}
        self._starts: dict[str, float] = {}

    def check(self, build: Build, rounding: Literal["once", "each"], *, count_calls: bool) -> Checked:
        """Check a first step on a few tensors, and then a second one on all, which is also profiled."""
        optimizer, found = self._first_steps(build, rounding, count_calls)
        return Checked(optimizer.step, found)

    def check_changing(
        self, build: Build, rounding: Literal["once", "each"], gradients: ChangingGradients, steps: int
    ) -> Checked:
        """As `check`, and then `steps` more. Each of those, and each timed one, lacks other gradients."""
        gradients.give_all()
        optimizer, found = self._first_steps(build, rounding, count_calls=False)
        precision = Precision(self._tensors.workload.dtype, rounding)
        grad = self._tensors.sampler.sample(self._tensors.grads)
        counts = np.full(len(self._tensors.params), 2)
        try:
            for _ in range(steps):
                chosen = gradients.draw()
                counts += chosen
                self._partial_step(optimizer, grad, counts * chosen, precision)
        except (Violation, CannotRun):
            gradients.give_all()
            self._reset()
            raise
        return Checked(optimizer.step, found, gradients.draw)

    def _partial_step(
        self, optimizer: Optimizer, grad: Array, counts: NDArray[np.int64], precision: Precision
    ) -> None:
        """`counts` has the number of each tensor's step, or 0 for one that must stay as it is."""
        params, sampler = self._tensors.params, self._tensors.sampler

        def values() -> dict[str, Array]:
            states = [optimizer.state[param] for param in params]
            return {"param": sampler.sample(params), **_sampled(states, sampler)}

        before = values()
        with blaming("step()"):
            optimizer.step()
        after = values()
        for count in np.unique(counts).tolist():
            places = np.flatnonzero(np.repeat(counts == count, len(grad) // len(params)))
            state, seen = ({key: x[places] for key, x in side.items()} for side in (before, after))
            if count:
                param = state.pop("param")
                expected = oracle.step(
                    self.entry.oracle, param, grad[places], state, self._options, count, precision
                )
                locate = functools.partial(_locate_among, sampler, places)
                Evidence().judge(seen, expected, locate, "the oracle")
                continue
            for key, old in state.items():
                if (moved := places[seen[key] != old]).size:
                    raise Violation(f"{key!r} of {sampler.locate(int(moved[0]))} changed with no gradient")

    def _first_steps(
        self, build: Build, rounding: Literal["once", "each"], count_calls: bool
    ) -> tuple[Optimizer, footprint.Footprint]:
        params, precision = self._tensors.params, Precision(self._tensors.workload.dtype, rounding)
        try:
            with blaming("the constructor"):
                small, optimizer = build(self._few), build(params)
            self._step(small, self._few, self._few_sampler, 1, precision, small.step)
            self._share_state(small.state.get(self._few[0], {}), optimizer)
            profiled = functools.partial(
                footprint.measure, optimizer.step, self._tensors.device, count_calls=count_calls
            )
            found = self._step(optimizer, params, self._tensors.sampler, 2, precision, profiled)
        except (Violation, CannotRun):
            self._reset()  # It may have left anything in the shared tensors.
            raise
        return optimizer, found

    def _reset(self) -> None:
        self._tensors.randomise()
        for key, start in self._starts.items():
            for tensor in self.state[key]:
                tensor.fill_(start)

    def _share_state(self, example: Mapping[str, Tensor], optimizer: Optimizer) -> None:
        """Give the optimizer the shared state, with the keys that a first step has left in `example`."""
        params = self._tensors.params
        for key, value in example.items():
            if key in ("step", *oracle.SCALAR_STATE):
                column = list(value.repeat(len(params)))
            elif key in self.state:
                column = self.state[key]
            else:
                self._starts[key] = float(value.flatten()[0])  # Not zero, which is no size for Rprop's steps.
                column = [x.fill_(self._starts[key]) for x in self._tensors.column(len(self.state))]
                self.state[key] = column
            for param, tensor in zip(params, column, strict=True):
                optimizer.state[param][key] = tensor

    def _step(
        self,
        optimizer: Optimizer,
        params: Sequence[Tensor],
        sampler: Sampler,
        count: int,
        precision: Precision,
        take: Callable[[], Taken],
    ) -> Taken:
        """Call `take` for the optimizer's step number `count`."""
        # The profiler warns if memory from before it is freed, as that of the step counters may be.
        held = [dict(optimizer.state.get(param, {})) for param in params]
        grad = sampler.sample(param.grad for param in params)
        param, state = sampler.sample(params), _sampled(held, sampler)
        with blaming("step()"):
            taken = take()
        after = [optimizer.state.get(param, {}) for param in params]
        seen = {"param": sampler.sample(params), **_sampled(after, sampler)}
        expected = oracle.step(self.entry.oracle, param, grad, state, self._options, count, precision)
        Evidence().judge(seen, expected, sampler.locate, "the oracle")
        for key, values in seen.items():
            if (broken := np.flatnonzero(~np.isfinite(values))).size:
                raise Violation(f"{key!r} of {sampler.locate(int(broken[0]))} is {values[broken[0]]}")
        if not (bounds.share(param, expected["param"]) > bounds.LIMIT).any():
            raise CannotRun(f"in {precision.dtype}, the bounds cannot tell this step from none")
        return taken


def _locate_among(sampler: Sampler, places: NDArray[np.intp], at: int) -> str:
    return sampler.locate(int(places[at]))


def _sampled(states: Sequence[Mapping[str, Tensor]], sampler: Sampler) -> dict[str, Array]:
    return {key: sampler.sample(state[key] for state in states) for key in states[0] if key != "step"}
