"""Compares the runs of an experiment, and says how it came out."""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from truestep.verify.blackbox import tolerance
from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.execution import Completed, Raised, Tensors
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.runner import Runner
from truestep.verify.core.evidence import flat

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
    """Which element, such as " at [2, 0]"."""
    expected: float
    actual: float
    tolerance: float
    scale: float
    """The size of the update, or of the result if it is no parameter."""

    @property
    def gap(self) -> float:
        return abs(self.actual - self.expected) if math.isfinite(self.actual) else math.inf


@dataclass(frozen=True)
class Crashed:
    error: Raised


Outcome: TypeAlias = Agreed | Differed | Crashed | None
"""None: the expected run was not finite, so there is nothing to compare with."""


class ExperimentRunner(Runner):
    @functools.cached_property
    def first_differences(self) -> list[tuple[InputCase, Differed]]:
        return []

    def twice(self, case: InputCase) -> Experiment:
        again = self.plain(case, "in the second run", again=True)
        return Experiment(case, again, self.plain(case, "in the first run"), PARAMETERS, tolerance=1e-3)

    def first_run(self, case: InputCase) -> Completed | Raised:
        """A back end's first run in this process. What happens only then, such as autotuning, cannot be
        shown again, so it is compared with a second run at once."""
        if isinstance(outcome := self.judge(self.twice(case)), Differed):
            self.first_differences.append((case, outcome))
        return self.run(case)

    def judge(self, experiment: Experiment | None) -> Outcome:
        if experiment is None:
            return None
        completed = []
        for ran in self.outcomes(experiment):
            if isinstance(ran, Raised):
                return Crashed(ran)
            completed.append(ran)
        if experiment.expected is None:
            return self._judge_alone(experiment, *completed)
        expected, actual = completed
        if not all(np.isfinite(expected.values(key)).all() for key in _chosen(expected.results, PARAMETERS)):
            return None
        if experiment.must_differ:
            return self._unless_equal(experiment.case, expected, actual)
        if experiment.at_most:
            return self._judge_limits(experiment, expected, actual)
        return self._compare(experiment, expected, actual)

    def agrees(self, experiment: Experiment | None) -> bool:
        return isinstance(self.judge(experiment), Agreed)

    def differs(self, experiment: Experiment | None) -> bool:
        return isinstance(self.judge(experiment), Differed)

    def _judge_alone(self, experiment: Experiment, actual: Completed) -> Outcome:
        for key, tensor in _chosen(actual.results, experiment.only).items():
            seen = actual.values(key)
            wrong = ~np.isfinite(seen) if experiment.must_be_finite else seen != 0
            if wrong.any():
                at = int(wrong.argmax())
                return Differed(key, _where(at, tensor), 0.0, float(seen[at]), 0.0, 0.0)
        return Agreed(self.moved(experiment.case, actual))

    def _judge_limits(self, experiment: Experiment, limits: Completed, actual: Completed) -> Outcome:
        below = False
        for key, tensor in _chosen(actual.results, experiment.only).items():
            seen, limit = actual.values(key), limits.values(key)
            if not np.isfinite(excess := seen - limit).all():
                return None
            scale = _largest(limit)
            if excess.max(initial=0.0) > (allowed := self._allowed(experiment, tensor, limit, scale)):
                at = int(excess.argmax())
                return Differed(key, _where(at, tensor), float(limit[at]), float(seen[at]), allowed, scale)
            below |= bool((excess < 0).any())
        return Agreed(moved=below)

    def _compare(self, experiment: Experiment, expected: Completed, actual: Completed) -> Outcome:
        starts = _starts(self.inputs(experiment.case))
        has_parameters = bool(starts.keys() & expected.results.keys())
        noise: Mapping[str, float] | None = None
        agreed = Agreed(moved=False)
        for key, tensor in _chosen(actual.results, experiment.only).items():
            if key not in expected.results or not _comparable(expected.results[key], tensor):
                continue
            if (
                agreed.moved
                and tensor.dtype == expected.results[key].dtype
                and tensor.equal(expected.results[key])
            ):
                continue
            seen, right = actual.values(key), expected.values(key)
            scale = _largest(right - flat(starts[key]) if key in starts else right)
            allowed = self._allowed(experiment, tensor, right, scale)
            gaps = np.where(np.isfinite(right), np.fmin(np.abs(seen - right), math.inf), 0.0)
            gap = float(gaps.max(initial=0.0))
            if allowed < gap < math.inf and experiment.tolerance is None:
                noise = noise or self._noise(experiment)
                allowed += tolerance.NOISE_FACTOR * noise[key]
            if gap > allowed:
                at = int(gaps.argmax())
                return Differed(key, _where(at, tensor), float(right[at]), float(seen[at]), allowed, scale)
            if scale > 2 * allowed and (key in starts or not has_parameters):
                agreed = Agreed(True, max(agreed.gap, gap / scale))
        return agreed

    def _unless_equal(self, case: InputCase, one: Completed, other: Completed) -> Outcome:
        if not all(map(torch.equal, one.params, other.params)):
            return Agreed(moved=True)
        value = float(flat(other.params[0])[0])
        return (
            Differed("parameter 0", "", math.nan, value, 0.0, 0.0) if self.moved(case, one) else Agreed(False)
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

    def _noise(self, experiment: Experiment) -> dict[str, float]:
        """How far each result of the expected run moves when its inputs move by a rounding."""
        assert experiment.expected is not None
        run = experiment.actual if experiment.expected.constant else experiment.expected
        seeded = self.is_random(experiment)
        expected = self._run(experiment, run, seeded)
        assert isinstance(expected, Completed)
        case, inputs = experiment.case, self.inputs(experiment.case)
        eps = tolerance.epsilon(self.operation_log(case).dtypes)

        def updates(ran: Completed, given: Tensors) -> dict[str, np.ndarray]:
            starts = _starts(given)
            values = {key: ran.values(key) for key in _chosen(ran.results, "")}
            return {key: x - flat(starts[key]) if key in starts else x for key, x in values.items()}

        centre = updates(expected, inputs)
        noise = dict.fromkeys(centre, 0.0)
        for moved in tolerance.perturbed(inputs, eps):
            ran = self._run(experiment, run, seeded, moved)
            for key, values in updates(ran, moved).items() if isinstance(ran, Completed) else ():
                if key in centre and values.shape == centre[key].shape:
                    noise[key] = max(noise[key], _largest(values - centre[key]))
        return noise


def _starts(inputs: Tensors) -> dict[str, Tensor]:
    return {f"parameter {i}": x for i, x in enumerate(inputs[0])}


def _chosen(results: Mapping[str, Tensor], pattern: str) -> dict[str, Tensor]:
    return {key: x for key, x in results.items() if re.search(pattern, key) and x.layout == torch.strided}


def _comparable(one: Tensor, other: Tensor) -> bool:
    return one.layout == torch.strided and _real(one).shape == _real(other).shape


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _where(at: int, tensor: Tensor) -> str:
    index = [int(i) for i in np.unravel_index(at, _real(tensor).shape)]
    part = f" ({('real', 'imaginary')[index.pop()]} part)" if tensor.is_complex() else ""
    return f" at {index}{part}" if index else part


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0.0))
