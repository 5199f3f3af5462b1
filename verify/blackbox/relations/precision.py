"""float64 parameters should be stepped in float64.

Float32 scalars cause errors of the same size as float32 tensors do, so the size of an error cannot tell them
apart. But a change of the inputs that float32 cannot hold survives the first, and is lost in the second.
"""

from collections.abc import Iterable

from truestep.verify.blackbox import program
from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.execution import Completed
from truestep.verify.blackbox.experiments import Differed
from truestep.verify.blackbox.program import Experiment, TrainingRun
from truestep.verify.blackbox.relations.agreement import Backends
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.relations.reference import AgainstOracle, AgainstOther
from truestep.verify.blackbox.tolerance import OperationLog

FINE, COARSE = 2.0**-32, 2.0**-11
"""Shares by which inputs are changed: far below float32's rounding, and far above it."""
TOLERANCE = 0.1

_RESPONSE = """
{train}

def changed(x):
    return x * (1 + {share!r} * torch.cos(1000 * x))

usual = train(starts, gradients)
others = {{
    "start": train([changed(x) for x in starts], gradients),
    "gradients": train(starts, [[changed(g) for g in row] for row in gradients]),
}}
return {{
    f"the response of {{key}} to its {{name}}": (other[key] - usual[key]) / {share!r}
    for name, other in others.items()
    for key in usual
    if key.startswith("parameter")
}}
"""


class _Float64(Relation):
    fault = "it computes in float32: a change of the inputs that only float64 can hold is lost"
    needs_gradients = True
    tallied = False

    def cases(self) -> Iterable[InputCase]:
        short = self.source.float64.but(steps=3)
        return self.source.cross(self.source.few_options[:2], [short])

    def experiment(self, case: InputCase) -> Experiment | None:
        if case.used_dtypes != {"float64"} or case.missing or self.unless_random(case):
            return None
        expected, actual = self._runs(case, self.runner.plain(case), COARSE, FINE)
        # float64's own rounding, as a response to the fine change.
        rounding = 64 * (case.steps + self.runner.driver.delay) * 2.0**-52 / FINE * self.runner.driver.size
        return Experiment(case, actual, expected, tolerance=TOLERANCE, absolute=rounding)

    def _runs(self, case: InputCase, run: TrainingRun, *shares: float) -> list[TrainingRun]:
        train = program.function("train", program.body(run, case, self.runner.driver, seeded=False))
        return [
            run.but(
                about=f"with inputs that are changed by a share of {share:.0e}",
                body=_RESPONSE.format(train=train, share=share),
            )
            for share in shares
        ]

    def applies(self, case: InputCase) -> bool:
        """The step must be smooth where float32 can show that, and not only have a float32 norm."""
        if (experiment := self.experiment(case)) is None:
            return False
        plain = self.runner.plain(case)
        expected, actual = self._runs(case, plain, COARSE, COARSE / 2)
        if not self.runner.agrees(experiment.but(expected=expected, actual=actual)):
            return False
        self.runner.inputs(case)
        with OperationLog() as seen:
            self.runner.run_afresh(case, plain)
        return seen.largest_float32 != 1 or self._keeps_nothing(experiment)

    def _keeps_nothing(self, experiment: Experiment) -> bool:
        """A kernel's float32 is not in the log."""
        ran = self.runner.run(experiment.case, experiment.actual)
        return isinstance(ran, Completed) and not all(x.any() for x in ran.results.values())


class Float64AsReference(_Float64):
    name = "reference"

    def inapplicable(self) -> str | None:
        compared = AgainstOracle if self.request.spec else AgainstOther
        return compared(self.source, self.request).inapplicable()

    def applies(self, case: InputCase) -> bool:
        if self.request.against and (experiment := self.experiment(case)):
            other = AgainstOther(self.source, self.request)
            expected, actual = self._runs(
                case, other.by_reference(case, self.runner.plain(case)), COARSE, FINE
            )
            if not self.runner.agrees(
                experiment.but(expected=expected, actual=actual, imports=other.imports)
            ):
                return False
        return super().applies(case)


class Float64OnBackends(_Float64):
    name = "paths"

    def inapplicable(self) -> str | None:
        return Backends(self.source, self.request).inapplicable()

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        if any(self.runner.agrees(self.experiment(case.but(backend=x))) for x in self.source.backends):
            return None
        return Explanation("trait", "every back end computes in float32")
