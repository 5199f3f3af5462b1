"""Carries out a subject's runs, each once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from truestep.verify.blackbox import program, tolerance
from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.execution import Completed, Executor, Raised, Tensors, uses_interpreter
from truestep.verify.blackbox.program import Driver, Experiment, TrainingRun
from truestep.verify.core.signature import Signature


@dataclass(frozen=True)
class Attempt:
    """A run that is about to start: all that is needed for a reproducer if it never ends."""

    experiment: Experiment
    driver: Driver
    seeded: bool
    interpreted: bool


Announce: TypeAlias = Callable[[Attempt], None]


class Runner:
    def __init__(self, executor: Executor, signature: Signature, driver: Driver, announce: Announce) -> None:
        self.executor, self.signature, self.driver = executor, signature, driver
        self._announce = announce
        self._inputs: dict[str, Tensors] = {}
        self._ran: dict[tuple[str, str, bool], Completed | Raised] = {}
        self._inner: dict[str, tolerance.OperationLog] = {}

    def options(self, case: InputCase) -> dict[str, Any]:
        """All the arguments that the case gives to the constructor."""
        backends = self.signature.paths
        return {**self.signature.given, **case.options, **backends[case.backend or next(iter(backends))]}

    def plain(self, case: InputCase, about: str = "Steps in the plain way.", **changes: Any) -> TrainingRun:
        return TrainingRun(about, self.options(case), layout=case.layout, grad_layout=case.grad_layout).but(
            **changes
        )

    def inputs(self, case: InputCase) -> Tensors:
        code = program.inputs(case, self.driver)
        if code not in self._inputs:
            _make_room(self._inputs)
            self._inputs[code] = self.executor.inputs(code)
        return self._inputs[code]

    def run(self, case: InputCase, run: TrainingRun | None = None) -> Completed | Raised:
        """One run on its own. A subject that draws random numbers is given the same ones every time."""
        experiment = Experiment(case, run or self.plain(case))
        return self._run(experiment, experiment.actual, self.is_random(experiment))

    def run_afresh(self, case: InputCase, run: TrainingRun) -> Completed | Raised:
        """One run that is really executed, and not recalled, so that it can be watched."""
        return self._run(Experiment(case, run), run, False, self.inputs(case))

    def is_random(self, experiment: Experiment) -> bool:
        runs = [self._run(experiment, run, False) for run in (experiment.expected, experiment.actual) if run]
        return any(isinstance(ran, Completed) and ran.random for ran in runs)

    def interprets(self, case: InputCase) -> bool:
        """Whether the case's path runs in Triton's interpreter."""
        if not uses_interpreter():
            return False
        ran = self.run(InputCase(((2, 2),), 1, case.backend))
        return isinstance(ran, Completed) and ran.interpreted

    def operation_log(self, case: InputCase, backend: str | None = None) -> tolerance.OperationLog:
        """What a path computes in two steps, given the case's options and float32 parameters."""
        sample = case.but(backend=backend, dtypes=("float32",), shapes=case.shapes[:4], missing=())
        sample = sample.but(steps=min(case.steps, 2), seed=0)
        if (key := repr(sample)) not in self._inner:
            self.inputs(sample)
            with tolerance.OperationLog() as seen:
                self.run_afresh(sample, self.plain(sample))
            self._inner[key] = seen
        return self._inner[key]

    def moved(self, case: InputCase, ran: Completed) -> bool:
        pairs = zip(ran.params, self.inputs(case)[0], strict=False)
        return not ran.params or any(not torch.equal(p.detach().to(x.dtype), x) for p, x in pairs)

    def script(self, summary: str, experiment: Experiment, verdict: str) -> str:
        seeded = self.is_random(experiment)
        return program.script(
            summary, experiment, self.driver, verdict, seeded=seeded, interpreted=uses_interpreter()
        )

    def _run(
        self, experiment: Experiment, run: TrainingRun, seeded: bool, inputs: Tensors | None = None
    ) -> Completed | Raised:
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


def _make_room(cache: dict[Any, Any]) -> None:
    if len(cache) >= 400:
        del cache[next(iter(cache))]
