"""Runs a subject's experiments, and says how each came out."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from truestep.verify.evidence import flat
from truestep.verify.probe import program, tolerance
from truestep.verify.probe.case import Case
from truestep.verify.probe.execution import Executor, Inputs, Raised, Ran, uses_interpreter
from truestep.verify.probe.program import Driver, Experiment, Run
from truestep.verify.probe.signature import Signature

PARAMETERS = r"^parameter \d+$"


@dataclass(frozen=True)
class Agreed:
    moved: bool
    """Whether a parameter moved by clearly more than it was allowed to differ."""
    gap: float = 0.0
    """The largest difference between parameters, as a share of their update."""


@dataclass(frozen=True)
class Differed:
    key: str
    where: str
    """The element, to follow the key."""
    right: float
    seen: float
    tolerance: float
    scale: float
    """The size of the update, or of the result if it is no parameter."""

    @property
    def gap(self) -> float:
        return abs(self.seen - self.right) if math.isfinite(self.seen) else math.inf


@dataclass(frozen=True)
class Crashed:
    error: Raised


Outcome: TypeAlias = Agreed | Differed | Crashed | None
"""None: the expected run was not finite, so there is nothing to compare with."""


@dataclass(frozen=True)
class Attempt:
    """A run that is about to start: all that is needed for a reproducer if it never ends."""

    experiment: Experiment
    driver: Driver
    seeded: bool
    interpreted: bool


Announce: TypeAlias = Callable[[Attempt], None]


class Lab:
    def __init__(self, executor: Executor, signature: Signature, driver: Driver, announce: Announce) -> None:
        self.executor, self.signature, self.driver = executor, signature, driver
        self.first_differences: list[tuple[Case, Differed]] = []
        self._announce = announce
        self._inputs: dict[str, Inputs] = {}
        self._ran: dict[tuple[str, str, bool], Ran | Raised] = {}
        self._inner: dict[str, tolerance.Watch] = {}

    def options(self, case: Case) -> dict[str, Any]:
        """All the arguments that the case gives to the constructor."""
        paths = self.signature.paths
        return {**self.signature.given, **case.options, **paths[case.path or next(iter(paths))]}

    def plain(self, case: Case, about: str = "Steps in the plain way.", **changes: Any) -> Run:
        return Run(about, self.options(case), layout=case.layout, grad_layout=case.grad_layout).but(**changes)

    def inputs(self, case: Case) -> Inputs:
        code = program.inputs(case, self.driver)
        if code not in self._inputs:
            _make_room(self._inputs)
            self._inputs[code] = self.executor.inputs(code)
        return self._inputs[code]

    def run(self, case: Case, run: Run | None = None) -> Ran | Raised:
        """One run on its own. A subject that draws random numbers is given the same ones every time."""
        experiment = Experiment(case, run or self.plain(case))
        return self._run(experiment, experiment.actual, self.is_random(experiment))

    def run_afresh(self, case: Case, run: Run) -> Ran | Raised:
        """One run that is really executed, and not recalled, so that it can be watched."""
        return self._run(Experiment(case, run), run, False, self.inputs(case))

    def twice(self, case: Case) -> Experiment:
        again = self.plain(case, "The same again.", again=True)
        return Experiment(case, again, self.plain(case), PARAMETERS, tolerance=1e-3)

    def first_run(self, case: Case) -> Ran | Raised:
        """A path's first run in this process. What happens only then, such as autotuning, cannot be
        shown again, so it is compared with a second run at once."""
        if isinstance(outcome := self.judge(self.twice(case)), Differed):
            self.first_differences.append((case, outcome))
        return self.run(case)

    def is_random(self, experiment: Experiment) -> bool:
        runs = [self._run(experiment, run, False) for run in (experiment.expected, experiment.actual) if run]
        return any(isinstance(ran, Ran) and ran.random for ran in runs)

    def interprets(self, case: Case) -> bool:
        """Whether the case's path runs in Triton's interpreter."""
        if not uses_interpreter():
            return False
        ran = self.run(Case(((2, 2),), 1, case.path))
        return isinstance(ran, Ran) and ran.interpreted

    def watched(self, case: Case, path: str | None = None) -> tolerance.Watch:
        """What a path computes in two steps, given the case's options and float32 parameters."""
        sample = case.but(path=path, dtypes=("float32",), shapes=case.shapes[:4], missing=())
        sample = sample.but(steps=min(case.steps, 2), seed=0)
        if (key := repr(sample)) not in self._inner:
            self.inputs(sample)
            with tolerance.Watch() as seen:
                self.run_afresh(sample, self.plain(sample))
            self._inner[key] = seen
        return self._inner[key]

    def judge(self, experiment: Experiment | None) -> Outcome:
        if experiment is None:
            return None
        seeded = self.is_random(experiment)
        expected = self._run(experiment, experiment.expected, seeded) if experiment.expected else None
        if isinstance(expected, Raised):
            return Crashed(expected)
        actual = self._run(experiment, experiment.actual, seeded)
        if isinstance(actual, Raised):
            return Crashed(actual)
        if expected is None:
            return self._judge_alone(experiment, actual)
        if not all(x.isfinite().all() for x in _chosen(expected.results, PARAMETERS).values()):
            return None
        if experiment.must_differ:
            return self._unless_equal(experiment.case, expected, actual)
        return self._compare(experiment, expected, actual, seeded)

    def agrees(self, experiment: Experiment | None) -> bool:
        return isinstance(self.judge(experiment), Agreed)

    def differs(self, experiment: Experiment | None) -> bool:
        return isinstance(self.judge(experiment), Differed)

    def _judge_alone(self, experiment: Experiment, actual: Ran) -> Outcome:
        for key, tensor in _chosen(actual.results, experiment.only).items():
            seen = flat(tensor)
            wrong = ~np.isfinite(seen) if experiment.must_be_finite else seen != 0
            if wrong.any():
                at = int(wrong.argmax())
                return Differed(key, _where(at, tensor), 0.0, float(seen[at]), 0.0, 0.0)
        return Agreed(self.moved(experiment.case, actual))

    def _compare(self, experiment: Experiment, expected: Ran, actual: Ran, seeded: bool) -> Outcome:
        starts = _starts(self.inputs(experiment.case))
        has_parameters = bool(starts.keys() & expected.results.keys())
        noise: Mapping[str, float] | None = None
        agreed = Agreed(moved=False)
        for key, tensor in _chosen(actual.results, experiment.only).items():
            if key not in expected.results or not _comparable(expected.results[key], tensor):
                continue
            seen, right = flat(tensor), flat(expected.results[key])
            if agreed.moved and np.array_equal(seen, right):
                continue
            scale = _largest(right - starts[key] if key in starts else right)
            allowed = self._allowed(experiment, tensor, right, scale)
            gaps = np.where(np.isfinite(right), np.fmin(np.abs(seen - right), math.inf), 0.0)
            gap = float(gaps.max(initial=0.0))
            if allowed < gap < math.inf and experiment.tolerance is None:
                noise = noise or self._noise(experiment, seeded)
                allowed += tolerance.NOISE_FACTOR * noise[key]
            if gap > allowed:
                at = int(gaps.argmax())
                return Differed(key, _where(at, tensor), float(right[at]), float(seen[at]), allowed, scale)
            if scale > 2 * allowed and (key in starts or not has_parameters):
                agreed = Agreed(True, max(agreed.gap, gap / scale))
        return agreed

    def _unless_equal(self, case: Case, one: Ran, other: Ran) -> Outcome:
        if not all(map(torch.equal, one.params, other.params)):
            return Agreed(moved=True)
        value = float(flat(other.params[0])[0])
        return (
            Differed("parameter 0", "", math.nan, value, 0.0, 0.0) if self.moved(case, one) else Agreed(False)
        )

    def moved(self, case: Case, ran: Ran) -> bool:
        pairs = zip(ran.params, self.inputs(case)[0], strict=False)
        return not ran.params or any(not torch.equal(p.detach().to(x.dtype), x) for p, x in pairs)

    def script(self, summary: str, experiment: Experiment, verdict: str) -> str:
        seeded = self.is_random(experiment)
        return program.script(
            summary, experiment, self.driver, verdict, seeded=seeded, interpreted=uses_interpreter()
        )

    def _allowed(self, experiment: Experiment, tensor: Tensor, right: np.ndarray, scale: float) -> float:
        if experiment.tolerance is not None:
            return experiment.tolerance * scale + experiment.absolute
        case = experiment.case
        dtypes = (
            [tensor.dtype] if tensor.dim() else [tensor.dtype, *(getattr(torch, x) for x in case.used_dtypes)]
        )
        eps = tolerance.epsilon(dtypes)
        share = tolerance.share_of_update(eps, {**self.signature.defaults, **experiment.actual.options})
        size = max(_largest(right), torch.finfo(torch.float32).tiny / eps)  # Subnormals may be flushed.
        return (case.steps + self.driver.delay) * eps * size + share * scale

    def _noise(self, experiment: Experiment, seeded: bool) -> dict[str, float]:
        """How far each result of the expected run moves when its inputs move by a rounding."""
        assert experiment.expected is not None
        run = experiment.actual if experiment.expected.constant else experiment.expected
        expected = self._run(experiment, run, seeded)
        assert isinstance(expected, Ran)
        case, inputs = experiment.case, self.inputs(experiment.case)
        eps = tolerance.epsilon(self.watched(case).dtypes)

        def updates(ran: Ran, given: Inputs) -> dict[str, np.ndarray]:
            starts = _starts(given)
            values = {key: flat(x) for key, x in ran.results.items() if x.layout == torch.strided}
            return {key: x - starts[key] if key in starts else x for key, x in values.items()}

        centre = updates(expected, inputs)
        noise = dict.fromkeys(centre, 0.0)
        for moved in tolerance.jiggled(inputs, eps):
            ran = self._run(experiment, run, seeded, moved)
            for key, values in updates(ran, moved).items() if isinstance(ran, Ran) else ():
                if key in centre and values.shape == centre[key].shape:
                    noise[key] = max(noise[key], _largest(values - centre[key]))
        return noise

    def _run(
        self, experiment: Experiment, run: Run, seeded: bool, inputs: Inputs | None = None
    ) -> Ran | Raised:
        case = experiment.case
        source = program.function(
            "run", run.but(about="Again." * run.again), case, self.driver, seeded=seeded
        )
        key = (source, program.inputs(case, self.driver), experiment.float64_default)
        if inputs is None and key in self._ran:
            return self._ran[key]
        self._announce(
            Attempt(experiment.but(expected=None, actual=run), self.driver, seeded, uses_interpreter())
        )
        self.executor.load(experiment.imports)
        ran = self.executor.run(
            source, inputs or self.inputs(case), float64_default=experiment.float64_default
        )
        if inputs is None:
            _make_room(self._ran)
            self._ran[key] = ran
        return ran


def _starts(inputs: Inputs) -> dict[str, np.ndarray]:
    return {f"parameter {i}": flat(x) for i, x in enumerate(inputs[0])}


def _make_room(cache: dict[Any, Any]) -> None:
    if len(cache) >= 400:
        del cache[next(iter(cache))]


def _chosen(results: Mapping[str, Tensor], pattern: str) -> dict[str, Tensor]:
    return {key: x for key, x in results.items() if re.search(pattern, key) and x.layout == torch.strided}


def _comparable(one: Tensor, other: Tensor) -> bool:
    return one.layout == torch.strided and _real(one).shape == _real(other).shape


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _where(at: int, tensor: Tensor) -> str:
    index = [int(i) for i in np.unravel_index(at, _real(tensor).shape)]
    part = f" ({('real', 'imaginary')[index.pop()]} part)" if tensor.is_complex() else ""
    return f" at {index}" * bool(index) + part


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0.0))
