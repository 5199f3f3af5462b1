"""Derivatives through several differentiable steps."""

import itertools
from collections.abc import Iterable

from truestep.verify import bounds
from truestep.verify.blackbox import program
from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.experiments import Differed
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.tolerance import FLOAT32

_FLOAT32_STEPS = (2.0**-9, 2.0**-12)
"""For central differences. float32's rounding and the rule's curvature cost about the same here."""

_MOVED_GRADIENTS = """
for p, g in zip(params, gradients[step]):
    p.grad = g + b * (g + (g == 0)) * torch.cos(step + g)
"""
_RETURN = """return {
    "the derivative with respect to the initial parameters": by_start,
    "the derivative with respect to the gradients": by_gradients,
}"""


class Derivatives(Relation):
    name = "derivatives"
    fault = "derivatives through the steps differ from finite differences"
    feature = "backward"
    doing = "differentiating through the steps"
    needs_gradients = True

    def inapplicable(self) -> str | None:
        return None if self._backends() else "it has no differentiable back end"

    def _backends(self) -> list[str | None]:
        return [
            x
            for x in self.source.backends
            if self.runner.options(self.base.but(backend=x)).get("differentiable")
        ]

    def cases(self) -> Iterable[InputCase]:
        usual = self.base.but(shapes=self.base.shapes[:1], steps=8)
        for backend in self._backends():
            yield from (usual.but(backend=backend, options=options) for options in self.source.all_options)

    def _total(self, case: InputCase) -> str | None:
        """Code that defines `total(a, b)`: the end of training, with the start and the gradients moved."""
        if case.backend not in self._backends() or case.used_dtypes != {"float32"}:
            return None
        run = self.runner.plain(
            case,
            convert="x.double()",
            first="params = [x + a * torch.cos(x) for x in starts]",
            assign=_MOVED_GRADIENTS,
            finish="return sum((p * torch.cos(3 * x)).sum() for p, x in zip(params, starts))",
        )
        return program.function(
            "total",
            program.body(run, case, self.runner.driver, seeded=False),
            "A weighted sum of the final parameters, with the starts moved by a and the gradients by b",
            arguments="a, b, starts=starts, gradients=gradients",
        )

    def _by_autograd(self, total: str) -> str:
        return f"""
{total}

a, b = (torch.zeros((), dtype=torch.float64, requires_grad=True) for _ in range(2))
by_start, by_gradients = torch.autograd.grad(total(a, b), (a, b), materialize_grads=True)
{_RETURN}
"""

    def experiment(self, case: InputCase) -> Experiment | None:
        return self._against_differences(case, bounds.DIFFERENCE_STEP, 10 * bounds.DIFFERENCE_ERROR)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        """A step that rounds to float32 on the way has differences that are mostly noise at the usual size.

        Larger ones are then tried on several inputs, since each may cross a kink of the rule.
        """
        usual = self.experiment(case)
        longer = self._against_differences(case, 1.7 * bounds.DIFFERENCE_STEP, 0.0)
        if not (usual and usual.expected and longer and longer.expected):
            return None
        if not self.runner.differs(usual.but(actual=longer.expected, tolerance=0.0)):
            return None
        for seed, h in itertools.product(range(case.seed, case.seed + 3), _FLOAT32_STEPS):
            if self.runner.agrees(self._against_differences(case.but(seed=seed), h, 8 * FLOAT32 / h)):
                summary = "it rounds float64 to float32, so its derivatives are checked to a few digits only"
                return Explanation("trait", summary, general=False)
        return None

    def _against_differences(self, case: InputCase, h: float, error: float) -> Experiment | None:
        if not (total := self._total(case)):
            return None
        differences = f"""
{total}

h = {h:.3g}
by_start, by_gradients = (total(h, 0) - total(-h, 0)) / (2 * h), (total(0, h) - total(0, -h)) / (2 * h)
{_RETURN}
"""
        actual = self.runner.plain(case, "by autograd", body=self._by_autograd(total))
        expected = self.runner.plain(case, "by central differences", body=differences)
        return Experiment(case, actual, expected, absolute=error, tolerance=1e-3, float64_default=True)


class FiniteDerivatives(Derivatives):
    fault = "derivatives through the steps are not finite"

    def cases(self) -> Iterable[InputCase]:
        return (case.but(grad_size=0) for case in super().cases() if case.options in self.source.few_options)

    def experiment(self, case: InputCase) -> Experiment | None:
        if not (total := self._total(case)):
            return None
        actual = self.runner.plain(case, "by autograd", body=self._by_autograd(total))
        return Experiment(case, actual, must_be_finite=True, float64_default=True)
