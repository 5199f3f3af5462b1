"""A parameter's step must not depend on which others there are, or in what order."""

from collections.abc import Iterable

from truestep.verify.blackbox.case import Case
from truestep.verify.blackbox.cases import Options
from truestep.verify.blackbox.execution import Ran
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations.base import Meaning, Relation

_SHARED_COUNT = Meaning("trait", "it keeps one step count for a whole group")


def _with_others(relation: Relation) -> Iterable[Case]:
    every, base = relation.all, relation.base
    absences = [case for case in every.absences if case != every.absences.all_late]
    yield from every.cross(every.few, [base, base.but(shapes=base.shapes[:1] * 3), *absences])
    yield from every.cross(every.few[-1:], [every.odd_shapes.empty, every.mixed_dtypes, every.long_list])


class Order(Relation):
    name = "independence"
    fault = "a parameter's step depends on the order of the list"

    def cases(self) -> Iterable[Case]:
        return _with_others(self)

    def experiment(self, case: Case) -> Experiment | None:
        actual = self.lab.plain(case, "With the list reversed.", groups="params[::-1]")
        return Experiment(case, actual, self.lab.plain(case), PARAMETERS) if len(case.shapes) > 1 else None

    def explain(self, case: Case, difference: Differed) -> Meaning | None:
        return self.unless_random(case)


class Alone(Relation):
    name = "independence"
    fault = "a parameter's step depends on the other parameters"

    def cases(self) -> Iterable[Case]:
        return [self.base.but(steady=True, steps=30), *_with_others(self)]

    def experiment(self, case: Case) -> Experiment | None:
        if len(case.shapes) < 2:
            return None
        # The one whose gradients are the most irregular, or else the last.
        index = case.missing[0][1] if 0 < len(case.missing) < case.steps else len(case.shapes) - 1
        expected = self.lab.plain(case, f"Parameter {index} alone.", groups=f"params[{index}:{index + 1}]")
        return Experiment(case, self.lab.plain(case, "Beside the others."), expected, f"^parameter {index}$")

    def pools(self, options: Options) -> bool:
        """Whether parameters depend on each other in ordinary runs. A step size that is estimated from all
        of them moves only while the gradients agree from step to step."""
        usual = self.base.but(options=options)
        return not all(self.lab.agrees(self.experiment(x)) for x in (usual, usual.but(steady=True, steps=30)))

    def _pools_faintly(self, options: Options) -> bool:
        """A dependence that is always there may be near float32's rounding, and show on some inputs only."""
        wide = self.experiment(self.all.float64.but(options=options))
        return wide is not None and self.lab.differs(wide.but(tolerance=1e-6))

    def explain(self, case: Case, difference: Differed) -> Meaning | None:
        if meaning := self.unless_random(case):
            return meaning
        if self.pools(case.options) or self._pools_faintly(case.options):
            return Meaning("trait", "it uses a statistic over all parameters")
        ran = self.lab.run(case.but(path=None))
        counts_each = isinstance(ran, Ran) and any(key.startswith("'step' of") for key in ran.results)
        plainest = self.experiment(case.but(path=None))
        if case.missing and not counts_each and plainest and self.lab.differs(plainest):
            return _SHARED_COUNT
        return None


class IdleSteps(Relation):
    """A step in which a parameter has no gradient should not count for it. That is a design choice."""

    name = "independence"
    feature = "idle-steps"

    def cases(self) -> Iterable[Case]:
        yield self.base.but(shapes=self.base.shapes[:1], missing=((0, 0), (1, 0)))

    def experiment(self, case: Case) -> Experiment | None:
        skip = "if gradients[step][0] is None:\n    continue"
        expected = self.lab.plain(case, "Without the steps that have no gradient.", before=skip)
        return Experiment(case, self.lab.plain(case), expected, PARAMETERS) if case.missing else None

    def explain(self, case: Case, difference: Differed) -> Meaning | None:
        return self.unless_random(case) or _SHARED_COUNT


class Frozen(Relation):
    name = "independence"
    fault = "a parameter that never had a gradient is changed"

    def cases(self) -> Iterable[Case]:
        return self.all.cross(self.all.few, [self.all.absences.frozen])

    def experiment(self, case: Case) -> Experiment | None:
        if (
            len(case.shapes) < 2
            or self.lab.driver.delay
            or any((step, 0) not in case.missing for step in range(case.steps))
        ):
            return None
        finish = """
results(optimizer, params)
return {"the number of its elements that moved": (~torch.isclose(params[0], starts[0], 1e-5, 0)).sum()}
"""
        return Experiment(case, self.lab.plain(case, "Parameter 0 gets no gradient.", finish=finish))
