"""Carries out a subject's runs, each once."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import torch

from truestep.verify.blackbox import program, tolerance
from truestep.verify.blackbox.case import NO_FLAGS, InputCase, Shape
from truestep.verify.blackbox.execution import NOT_EMULATED, Completed, Executor, Raised, Tensors
from truestep.verify.blackbox.program import Driver, Experiment, TrainingRun
from truestep.verify.core.signature import Signature
from truestep.verify.ptx import launches

KEPT = 600
"""How many inputs, and how many results of runs, are kept for later experiments."""
MOST_WORK = 3e8
"""In one step, as `OperationLog` counts it. That is about a third of a second."""
LONGEST_KERNEL = 6000
"""Operations. Triton takes a few seconds to compile so many."""
MOST_EMULATED = 250_000
"""Elements times steps, in one run. That is about a tenth of a second."""
SLOW_TO_EMULATE = "Emulating its kernels is slow, so the longest runs on large tensors were left out"
_SMALL = 2048


@dataclass(frozen=True)
class Attempt:
    """A run that is about to start: all that is needed for a reproducer if it never ends."""

    experiment: Experiment
    driver: Driver
    seeded: bool
    launch_context: str


Announce: TypeAlias = Callable[[Attempt], None]


class Avoided(Exception):
    """Raised by an `Announce` for a run that must not start. It then counts as refused."""

    MESSAGE = "a run like this one has ended its process"


@dataclass(frozen=True)
class _Program:
    """A run as code. Two that are equal give the same results, so only one is executed."""

    body: str
    inputs: str
    float64_default: bool
    again: bool
    experiment: Experiment = field(compare=False)
    run: TrainingRun = field(compare=False)
    seeded: bool = field(compare=False)


class Runner:
    def __init__(
        self, executor: Executor, signature: Signature, driver: Driver, announce: Announce, kept: int = KEPT
    ) -> None:
        self.executor, self.signature, self.driver = executor, signature, driver
        self._announce, self._kept = announce, kept
        self._inputs = functools.lru_cache(kept)(executor.inputs)
        self._recalled = functools.lru_cache(kept)(self._execute)
        self.kernel_faults: dict[str, InputCase] = {}
        """For each place at which a kernel has gone wrong, the first case."""
        self._watched: set[object] = set()
        self._logs: dict[str, tolerance.OperationLog] = {}

    def changed(self, driver: Driver, length: float) -> Self:
        """Another runner for the subject, whose runs are `length` times as long or as large."""
        return type(self)(
            self.executor, self.signature, driver, self._announce, max(3, int(self._kept / length))
        )

    def backend_name(self, backend: str | None) -> str:
        return backend or next(iter(self.signature.paths))

    def options(self, case: InputCase) -> dict[str, Any]:
        """All the arguments that the case gives to the constructor."""
        flags = self.signature.paths[self.backend_name(case.backend)]
        if case.backend is None and NO_FLAGS in case.region:
            flags = {}
        return {**self.signature.given, **case.region_options, **case.options, **flags}

    def settings(self, case: InputCase) -> dict[str, Any]:
        """The case's arguments, and the defaults of the others."""
        return {**self.signature.defaults, **self.options(case)}

    def plain(self, case: InputCase, about: str = "in an ordinary run", **changes: Any) -> TrainingRun:
        """The run that builds the optimizer as the case says, and steps it."""
        fields: dict[str, Any] = {"layout": case.layout, "grad_layout": case.grad_layout}
        return TrainingRun(about, **{"options": self.options(case), **fields, **changes})

    def on_backend(self, case: InputCase, **changes: Any) -> TrainingRun:
        """The plain run, described by its back end."""
        return self.plain(case, f"on the {self.backend_name(case.backend)} back end", **changes)

    def inputs(self, case: InputCase) -> Tensors:
        return self._inputs(program.inputs(case, self.driver))

    def run(self, case: InputCase, run: TrainingRun | None = None) -> Completed | Raised:
        """One run on its own. A subject that draws random numbers is given the same ones every time."""
        return self.outcomes(Experiment(case, run or self.plain(case)))[-1]

    def outcomes(self, experiment: Experiment) -> list[Completed | Raised]:
        """Of the expected run, if there is one, and then of the actual run."""
        unseeded = self._unseeded(experiment)
        if any(isinstance(ran, Completed) and ran.random for ran in unseeded):
            return [self._run(experiment, run, True) for run in experiment.runs]
        return unseeded

    def run_afresh(self, case: InputCase, run: TrainingRun) -> Completed | Raised:
        """One run that is really executed, and not recalled, so that its operations can be logged."""
        return self._run(Experiment(case, run), run, False, self.inputs(case))

    def is_random(self, experiment: Experiment) -> bool:
        return any(isinstance(ran, Completed) and ran.random for ran in self._unseeded(experiment))

    def _unseeded(self, experiment: Experiment) -> list[Completed | Raised]:
        return [self._run(experiment, run, False) for run in experiment.runs]

    def emulates(self, case: InputCase) -> bool:
        """Whether the case's back end launches Triton kernels on the emulator."""
        if not self.executor.launches:
            return False
        ran = self.run(case.but(steps=1))
        return ran.emulated if isinstance(ran, Completed) else ran.kernel_fault is not None

    def is_slow_to_emulate(self, case: InputCase, *, for_kernels: bool = False) -> bool:
        """The emulator is some twenty times slower than torch. Short checks of kernels may be larger."""
        elements = sum(map(math.prod, case.shapes)) * (case.steps + self.driver.delay)
        most = MOST_EMULATED * (20 if for_kernels and case.steps <= 2 else 1)
        return elements > most and case.backend in self.executor.emulated_backends

    def operation_log(self, case: InputCase, backend: str | None = None) -> tolerance.OperationLog:
        """What a back end computes in two steps, given the case's options and float32 parameters."""
        sample = case.but(backend=backend, dtypes=("float32",), shapes=case.shapes[:4], missing=())
        sample = sample.but(steps=min(case.steps, 2), seed=0)
        if (key := repr(sample)) not in self._logs:
            self.inputs(sample)
            launches.log.longest = 0
            with tolerance.OperationLog() as seen:
                self.run_afresh(sample, self.plain(sample))
            seen.longest_kernel = launches.log.longest
            self._logs[key] = seen
        return self._logs[key]

    def affordable(self, case: InputCase) -> bool:
        """Whether a step on large tensors will end soon. A rule with a matrix for each side of a parameter
        takes hours on a shape that is nothing to Adam, so the work is extrapolated from smaller ones."""
        if max(map(math.prod, case.shapes)) <= _SMALL:
            return True
        quarter = _quartered(case.but(steps=1))
        if not self.affordable(quarter):
            return False
        less, least = (self.operation_log(x, case.backend) for x in (quarter, _quartered(quarter)))
        if less.longest_kernel > max(2 * least.longest_kernel, LONGEST_KERNEL / 4):
            return False  # Its block grows with the tensor, and the time to compile grows faster.
        return less.work * max(less.work / max(least.work, 1), 4) <= MOST_WORK

    def moved(self, case: InputCase, ran: Completed) -> bool:
        pairs = zip(ran.params, self.inputs(case)[0], strict=False)
        return not ran.params or any(not torch.equal(p.detach().to(x.dtype), x) for p, x in pairs)

    def script(self, summary: str, experiment: Experiment, verdict: str) -> str:
        seeded = self.is_random(experiment)
        return program.script(
            summary, experiment, self.driver, verdict, seeded=seeded, context=self.executor.launch_context
        )

    def _run(
        self, experiment: Experiment, run: TrainingRun, seeded: bool, inputs: Tensors | None = None
    ) -> Completed | Raised:
        case = experiment.case
        code = program.body(run, case, self.driver, seeded=seeded), program.inputs(case, self.driver)
        wanted = _Program(*code, experiment.float64_default, run.again, experiment, run, seeded)
        return self._execute(wanted, inputs) if inputs else self._recalled(wanted)

    def _execute(self, wanted: _Program, inputs: Tensors | None = None) -> Completed | Raised:
        alone = wanted.experiment.but(expected=None, actual=wanted.run)
        if alone.case.backend and self.is_slow_to_emulate(alone.case, for_kernels=True):  # A probe.
            return Raised(SLOW_TO_EMULATE, NOT_EMULATED, True, False, False, unsupported=True)
        try:
            self._announce(Attempt(alone, self.driver, wanted.seeded, self.executor.launch_context))
        except Avoided:
            return Raised(
                Avoided.MESSAGE, "", refusal=True, in_constructor=False, in_subject=False, unsupported=True
            )
        self.executor.load(alone.imports)
        ran = self.executor.run(
            program.function("run", wanted.body),
            inputs or self._inputs(wanted.inputs),
            float64_default=wanted.float64_default,
            watched=not alone.compiled and (bool(inputs) or self._is_novel(wanted)),
        )
        if isinstance(ran, Completed) and ran.emulated and wanted.run.options == self.options(alone.case):
            self.executor.emulated_backends.add(alone.case.backend)
        if isinstance(ran, Raised) and ran.kernel_fault:
            self.kernel_faults.setdefault(ran.place, alone.case)
        return ran

    def _is_novel(self, wanted: _Program) -> bool:
        """Watching lines makes a run half as slow again. So it is done for the first run on each kind of
        input, and the first of each kind of run."""
        case = wanted.experiment.case
        code = repr(wanted.run.but(about="", options={}, body=wanted.run.body and wanted.run.about))
        kinds = {(case.features, case.shapes[:2], case.steps > 50), (code, case.backend, case.dtypes)}
        novel = not kinds <= self._watched
        self._watched |= kinds
        return novel


def _quartered(case: InputCase) -> InputCase:
    """With a quarter of the elements in each tensor, taken from its long sides."""

    def smaller(shape: Shape) -> Shape:
        sides = sum(side > 8 for side in shape)
        factor = 4 ** (1 / (sides or len(shape) or 1))
        return tuple(max(1, int(side / factor)) if side > 8 or not sides else side for side in shape)

    return case.but(shapes=tuple(map(smaller, case.shapes)))
