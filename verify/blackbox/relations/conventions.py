"""What torch's option names promise, as far as that can be checked with no reference."""

from collections.abc import Iterable
from typing import ClassVar

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.execution import Completed
from truestep.verify.blackbox.experiments import PARAMETERS
from truestep.verify.blackbox.likeness import departures
from truestep.verify.blackbox.likeness.search import followed
from truestep.verify.blackbox.program import Experiment, TrainingRun
from truestep.verify.blackbox.relations.base import Relation
from truestep.verify.blackbox.relations.descent import Descent
from truestep.verify.blackbox.relations.soundness import finite

_SMALL_GRADIENTS = 1e-4
"""Beside these, a decay that is added to the gradient decides the direction."""

_MEASURE = """
lengths = [x + (p.detach() - q).double().norm() for x, p, q in zip(lengths, params, previous)]
previous = [p.detach().clone() for p in params]
"""


class _Limit(Relation):
    """Turning an option up must not increase some measure of the run."""

    name = "options"
    option: ClassVar[str]
    raised: ClassVar[object]
    lowered: ClassVar[object]
    slack: ClassVar[float] = 1e-3
    """The share by which the measure may grow."""

    def inapplicable(self) -> str | None:
        return None if self.source.settings.get(self.option) else "it has no options"

    def _cases(self, case: InputCase, options: Iterable[dict[str, object]]) -> Iterable[InputCase]:
        case = case.but(under_test=(self.option, self.raised))
        return (x.without(self.option) for x in self.source.cross(options, [case]))

    def measured(self, run: TrainingRun) -> TrainingRun:
        raise NotImplementedError

    def experiment(self, case: InputCase) -> Experiment | None:
        runs = []
        for value in (self.lowered, self.raised):
            with_value = case.but(options={**case.options, self.option: value})
            if not self.source.accepts(with_value.options):
                return None
            runs.append(self.measured(self.runner.plain(with_value, f"with {self.option}={value}")))
        return Experiment(case, runs[1], runs[0], tolerance=self.slack, at_most=True)


class DecayShrinks(_Limit):
    fault = "{option} pushes the parameters away from zero"
    option, raised, lowered = "weight_decay", 0.1, 0.0

    def cases(self) -> Iterable[InputCase]:
        # A switch may choose another kind of decay.
        switches = [dict(x) for x in self.source.single_options if all(type(v) is bool for v in x.values())]
        for size in (1.0, _SMALL_GRADIENTS):
            yield from self._cases(self.base.but(grad_size=size, steps=3), switches)

    def measured(self, run: TrainingRun) -> TrainingRun:
        sizes = '{f"the norm of parameter {i}": p.detach().double().norm() for i, p in enumerate(params)}'
        return run.but(finish=f"return {sizes}")

    def applies(self, case: InputCase) -> bool:
        """The decay may also change the length of a step that happens to lead outward. So nearly every
        element must end further out than it started, and than it does with no decay."""
        if (experiment := self.experiment(case)) is None:
            return False
        descent = Descent(self.source, self.request)
        if descent.applies(case.but(under_test=None, grad_size=1.0)):
            return False  # It turns everything round, and the decay with it.
        usual = self.runner.plain(case).finish
        without, decayed = (self.runner.run(case, run.but(finish=usual)) for run in experiment.runs)
        if not (isinstance(without, Completed) and isinstance(decayed, Completed)):
            return False
        ends = zip(without.params, decayed.params, self.runner.inputs(case)[0], strict=True)
        return any(((q - p) * x > 0).double().mean() > 0.9 for p, q, x in ends)


class _Shortens(_Limit):
    def measured(self, run: TrainingRun) -> TrainingRun:
        return run.but(
            first="lengths, previous = [0] * len(params), starts",
            after=_MEASURE,
            finish='return {f"the distance that parameter {i} covers": x for i, x in enumerate(lengths)}',
        )


class PeakShortens(_Shortens):
    fault = "{option} makes the steps longer, although it can only enlarge their divisor"
    option, raised, lowered = "amsgrad", True, False
    slack = 0.25  # A trust ratio or a projection may make up for the larger divisor.

    def cases(self) -> Iterable[InputCase]:
        found = followed(self.source)
        return () if found and departures.PAPERS_PEAK in found.variant else self._cases(self.base, [{}])


class EpsShortens(_Shortens):
    """Adadelta has eps above the line too, and so may an unknown rule."""

    fault = "{option} makes the step longer, although it is to enlarge the divisor"
    option, raised, lowered = "eps", 0.01, 1e-8
    in_regions = False

    def inapplicable(self) -> str | None:
        found = followed(self.source)
        return super().inapplicable() if found and found.variant.name != "adadelta" else "it has no options"

    def cases(self) -> Iterable[InputCase]:
        return self._cases(self.base.but(steps=1, grad_size=0.1), [_without_decay(self)])

    def measured(self, run: TrainingRun) -> TrainingRun:
        steps = '{f"the step of parameter {i}": (p.detach() - starts[i]).abs() for i, p in enumerate(params)}'
        return run.but(finish=f"return {steps}")


class RestsAtZero(Relation):
    """An unknown rule may shrink, normalise or perturb the parameters on purpose."""

    name = "options"
    fault = "the parameters move, although there is no weight decay and every gradient is zero"
    in_regions = False

    def inapplicable(self) -> str | None:
        found = followed(self.source)
        return None if found and found.variant.name != "asgd" else "it has no options"

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross([_without_decay(self)], [self.base.but(grad_size=0, steps=3)])

    def experiment(self, case: InputCase) -> Experiment | None:
        found = followed(self.source)
        if case.grad_size or (found and found.variant.defaults["weight_decay"]):
            return None
        if case.options != _without_decay(self):
            return None
        at_start = 'return {f"parameter {i}": x for i, x in enumerate(starts)}'
        expected = TrainingRun("before the first step", {}, body=at_start, constant=True)
        return Experiment(case, self.runner.plain(case, "after the last step"), expected, PARAMETERS)

    def applies(self, case: InputCase) -> bool:
        """NaN is for `finite` to judge, and a proximal step such as FTRL's pulls towards zero on purpose."""
        ran = self.runner.run(case)
        if not isinstance(ran, Completed) or self.runner.differs(finite(self, case)):
            return False
        return any(
            (p.abs() > x.abs()).any() for p, x in zip(ran.params, self.runner.inputs(case)[0], strict=True)
        )


def _without_decay(relation: Relation) -> dict[str, object]:
    found = followed(relation.source)
    return dict(found.plain.options) if found else {}
