"""Compares a contender's step on the workload itself with the oracle's, at a sample of every tensor."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from truestep.bench.measure import footprint, state
from truestep.bench.measure.harness import Checked
from truestep.bench.measure.streaming import StreamingLimit
from truestep.bench.optim import traffic
from truestep.bench.optim.expectation import WHOLE, Expectation
from truestep.bench.optim.sampler import Sampler
from truestep.bench.optim.workload import SharedTensors
from truestep.bench.suites.situations import ChangingGradients
from truestep.bench.suites.workloads import parameters, randomise
from truestep.verify import bounds, oracle
from truestep.verify.bounds import Array, Precision
from truestep.verify.core.build import Build
from truestep.verify.core.errors import CannotRun, Violation, blaming
from truestep.verify.core.evidence import Evidence
from truestep.verify.optim import snapshots
from truestep.verify.optim.registry import Entry
from truestep.verify.oracle import storage

Taken = TypeVar("Taken")


class SpotCheck:
    """For the contenders of one optimizer, which share their state too."""

    def __init__(self, tensors: SharedTensors, entry: Entry, asked: Mapping[str, Any]) -> None:
        self._tensors, self.entry, self._expectation = tensors, entry, Expectation(entry, asked)
        dtype, options = tensors.workload.dtype, self._expectation.options
        form = storage.of_state(dtype, options)
        self._is_plain = form == storage.Format(dtype) == storage.of_param(dtype, options)
        sampler = functools.partial(Sampler, seed=tensors.seed, in_blocks=form.encoding == "blocks")
        self._sampler = sampler(tensors.params) if form.encoding == "blocks" else tensors.sampler
        by_size = sorted(tensors.params, key=Tensor.numel)
        self._few = by_size[:: max(1, len(by_size) // 4)][:4]
        if self._expectation.reduces:
            shapes = [(min(param.numel(), WHOLE),) for param in self._few]
            self._few = parameters(shapes, by_size[0].dtype, tensors.device, tensors.seed)
        self._few_sampler = sampler(self._few)
        self._state: dict[str, list[Tensor]] = {}
        self._starts: dict[str, float] = {}
        self._passed: Optimizer | None = None

    @property
    def reference(self) -> str:
        return "the oracle and truestep loop" if self._expectation.reduces else "the oracle"

    def check(self, build: Build, rounding: Literal["once", "each"], *, count_calls: bool) -> Checked:
        """Check a first step on a few tensors, and then a later one on all, which is also profiled."""
        return self._first_steps(build, rounding, count_calls)[1]

    def check_changing(
        self, build: Build, rounding: Literal["once", "each"], gradients: ChangingGradients, steps: int
    ) -> Checked:
        """As `check`, and then `steps` more. Each of those, and each timed one, lacks other gradients."""
        gradients.give_all()
        optimizer, checked, count = self._first_steps(build, rounding, count_calls=False)
        precision = Precision(self._tensors.workload.dtype, rounding)
        counts = np.full(len(self._tensors.params), count)
        try:
            for _ in range(steps):
                chosen = gradients.draw()
                counts += chosen
                self._partial_step(optimizer, counts * chosen, precision)
        except (Violation, CannotRun):
            gradients.give_all()
            self._reset()
            raise
        return checked._replace(restore=gradients.draw)

    def streaming_limit(self) -> StreamingLimit | None:
        """For the step of the contenders that have passed, if any has."""
        tensors = self._tensors
        if self._passed is None:
            return None
        make = functools.partial(traffic.streaming_limit, self._passed, tensors.params, tensors.grads)
        if not self._is_plain or traffic.reading_passes(self._passed):
            return make()
        return tensors.streaming_limit(len(self._state))

    def _partial_step(self, optimizer: Optimizer, counts: NDArray[np.int64], precision: Precision) -> None:
        """`counts` has the number of each tensor's step, or 0 for one that must stay as it is."""
        norm, parts = self._expectation.norm(self._tensors.params, precision), []
        for count in np.unique(counts).tolist():
            indices = np.flatnonzero(counts == count).tolist()
            params, sampler = [self._tensors.params[i] for i in indices], self._sampler.of(indices)
            states = _states(optimizer, params)
            expected = count and self._expectation.of_step(params, states, sampler, count, precision, norm)
            parts.append((params, sampler, sampler.values(params, states), expected))
        with blaming("step()"):
            optimizer.step()
        for params, sampler, before, expected in parts:
            seen = _read(optimizer, params, sampler)
            if expected:
                Evidence().judge(seen, expected, sampler.locate, "the oracle")
                continue
            for key, old in before.items():
                if (moved := np.flatnonzero(seen[key] != old)).size:
                    raise Violation(f"{key!r} of {sampler.locate(int(moved[0]))} changed with no gradient")

    def _first_steps(
        self, build: Build, rounding: Literal["once", "each"], count_calls: bool
    ) -> tuple[Optimizer, Checked, int]:
        """The last result is the number of steps that the optimizer has counted."""
        tensors, precision = self._tensors, Precision(self._tensors.workload.dtype, rounding)
        try:
            with blaming("the constructor"):
                small, optimizer = build(self._few), build(tensors.params)
            count = self._small_steps(small, precision) + 1
            if self._is_plain:
                self._share_state(small.state.get(self._few[0], {}), optimizer)
            else:
                self._share_encoded_state(optimizer)
                count = 2
            profiled = functools.partial(
                footprint.measure, optimizer.step, tensors.device, count_calls=count_calls
            )
            found = self._step(optimizer, tensors.params, self._sampler, count, precision, profiled)
        except (Violation, CannotRun):
            self._reset()  # It may have left anything in the shared tensors.
            raise
        self._passed = self._passed or optimizer
        size = state.bytes_per_parameter(optimizer)
        return optimizer, Checked(optimizer.step, found, state_bytes_per_parameter=size), count

    def _small_steps(self, small: Optimizer, precision: Precision) -> int:
        """Returns how many there were. A reduction shows only once the gradients have changed."""
        few, steps = self._few, 2 if self._expectation.reduces else 1
        for count in range(1, steps + 1):
            if self._expectation.reduces:
                grads = [param.grad for param in few if param.grad is not None]
                randomise(grads, self._tensors.seed + count)
                for grad in grads:
                    grad *= count**2
            self._step(small, few, self._few_sampler, count, precision, small.step)
        return steps

    def _reset(self) -> None:
        self._tensors.randomise()
        for key, start in self._starts.items():
            for tensor in self._state[key]:
                tensor.fill_(start)

    def _share_state(self, example: Mapping[str, Tensor], optimizer: Optimizer) -> None:
        """Give the optimizer the shared state, with the keys that a first step has left in `example`."""
        params = self._tensors.params
        for key, value in example.items():
            if key in ("step", *oracle.SCALAR_STATE):
                column = list(value.repeat(len(params)))
            elif key in self._state:
                column = self._state[key]
            else:
                self._starts[key] = float(value.flatten()[0])  # Not zero, which is no size for Rprop's steps.
                column = [x.fill_(self._starts[key]) for x in self._tensors.column(len(self._state))]
                self._state[key] = column
            for param, tensor in zip(params, column, strict=True):
                optimizer.state[param][key] = tensor

    def _share_encoded_state(self, optimizer: Optimizer) -> None:
        """A first step on other gradients makes it. Later contenders copy theirs into the first one's."""
        tensors = self._tensors
        randomise(tensors.grads, tensors.seed + 1)
        with blaming("step()"):
            optimizer.step()
        tensors.randomise()
        smallest = min(tensors.params, key=Tensor.numel)
        snapshots.take(
            smallest, optimizer.state[smallest], self._expectation.options
        )  # It checks the dtypes.
        if self._passed:
            for param in tensors.params:
                own, shared = optimizer.state[param], self._passed.state[param]
                for key in own.keys() & shared.keys() - {"step", *oracle.SCALAR_STATE}:
                    own[key] = shared[key].copy_(own[key])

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
        held = _states(optimizer, params)
        before, norm = sampler.values(params, held)["param"], self._expectation.norm(params, precision)
        expected = self._expectation.of_step(params, held, sampler, count, precision, norm)
        with blaming("step()"):
            taken = take()
        seen = _read(optimizer, params, sampler)
        Evidence().judge(
            seen, expected, sampler.locate, "the reference" if self._expectation.reduces else "the oracle"
        )
        for key, values in seen.items():
            if (broken := np.flatnonzero(~np.isfinite(values))).size:
                raise Violation(f"{key!r} of {sampler.locate(int(broken[0]))} is {values[broken[0]]}")
        self._expectation.check_rounding(seen["param"], expected["param"], precision.dtype)
        if not (bounds.share(before, expected["param"]) > bounds.LIMIT).any():
            raise CannotRun(f"in {precision.dtype}, the bounds cannot tell this step from none")
        return taken


def _states(optimizer: Optimizer, params: Sequence[Tensor]) -> list[dict[str, Tensor]]:
    return [dict(optimizer.state.get(param, {})) for param in params]


def _read(optimizer: Optimizer, params: Sequence[Tensor], sampler: Sampler) -> dict[str, Array]:
    with blaming("reading the state"):
        return sampler.values(params, _states(optimizer, params))
