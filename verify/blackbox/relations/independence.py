"""A parameter's step must not depend on which others there are, or in what order."""

from collections.abc import Iterable

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.cases import Options
from truestep.verify.blackbox.execution import Completed
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.tolerance import MOST_SHARE

_SHARED_COUNT = Explanation("trait", "it keeps one step count for a whole group")


def _with_others(relation: Relation) -> Iterable[InputCase]:
    source, base = relation.source, relation.base
    missing_gradients = [
        case for case in source.missing_gradients if case != source.missing_gradients.all_late
    ]
    yield from source.cross(
        source.few_options, [base, base.but(shapes=base.shapes[:1] * 3), *missing_gradients]
    )
    unusual = [source.odd_shapes.empty, source.mixed_dtypes, source.long_list, *source.missing_among_equals]
    half_first = source.mixed_dtypes.but(dtypes=("bfloat16", "float32"), shapes=base.shapes[:1] * 2)
    yield from source.cross(source.few_options[-1:], [*unusual, half_first])
    yield from (base.but(options=x, steps=3) for x in source.all_options if x not in source.few_options)


class Order(Relation):
    name = "independence"
    fault = "a parameter's step depends on the order of the parameters"

    def cases(self) -> Iterable[InputCase]:
        return _with_others(self)

    def experiment(self, case: InputCase) -> Experiment | None:
        actual = self.runner.plain(case, "with the parameters in reverse order", groups="params[::-1]")
        return Experiment(case, actual, self.runner.plain(case), PARAMETERS) if len(case.shapes) > 1 else None

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        is_small = difference.gap < MOST_SHARE * difference.scale
        if is_small and "half" in case.features and Alone(self.source, self.request).pools(case.options):
            return Explanation("trait", "it adds up a statistic over all parameters in half precision")
        return self.unless_random(case)


class Alone(Relation):
    name = "independence"
    fault = "a parameter's step depends on the other parameters"

    def cases(self) -> Iterable[InputCase]:
        return [self.base.but(steady=True, steps=30), *_with_others(self)]

    def experiment(self, case: InputCase) -> Experiment | None:
        if len(case.shapes) < 2:
            return None
        # The one whose gradients are the most irregular, or else the last.
        index = case.missing[0][1] if 0 < len(case.missing) < case.steps else len(case.shapes) - 1
        expected = self.runner.plain(
            case, "as the optimizer's only parameter", groups=f"params[{index}:{index + 1}]"
        )
        return Experiment(
            case,
            self.runner.plain(case, "together with the other parameters"),
            expected,
            f"^parameter {index}$",
        )

    def pools(self, options: Options) -> bool:
        """Whether parameters depend on each other in ordinary runs. A step size that is estimated from all
        of them moves only while the gradients agree from step to step."""
        usual = self.base.but(options=options)
        return not all(
            self.runner.agrees(self.experiment(x)) for x in (usual, usual.but(steady=True, steps=30))
        )

    def pools_faintly(self, options: Options) -> bool:
        """A dependence that is always there may be near float32's rounding, and show on some inputs only."""
        wide = self.experiment(self.source.float64.but(options=options))
        return wide is not None and self.runner.differs(wide.but(tolerance=1e-6))

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        if explanation := self.unless_random(case):
            return explanation
        if self.pools(case.options) or self.pools_faintly(case.options):
            return Explanation("trait", "it uses a statistic over all parameters")
        ran = self.runner.run(case.but(backend=None))
        counts_each = isinstance(ran, Completed) and any(key.startswith("'step' of") for key in ran.results)
        simplest = self.experiment(case.but(backend=None))
        if case.missing and not counts_each and simplest and self.runner.differs(simplest):
            return _SHARED_COUNT
        return None


class IdleSteps(Relation):
    """A step in which a parameter has no gradient should not count for it. That is a design choice."""

    name = "independence"
    feature = "idle-steps"

    def cases(self) -> Iterable[InputCase]:
        yield self.base.but(shapes=self.base.shapes[:1], missing=((0, 0), (1, 0)))

    def experiment(self, case: InputCase) -> Experiment | None:
        skip = "if gradients[step][0] is None:\n    continue"
        expected = self.runner.plain(case, "without the steps that have no gradient", before=skip)
        return Experiment(case, self.runner.plain(case), expected, PARAMETERS) if case.missing else None

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        return self.unless_random(case) or _SHARED_COUNT


class Frozen(Relation):
    name = "independence"
    fault = "a parameter that never had a gradient is changed"

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross(self.source.few_options, [self.source.missing_gradients.frozen])

    def experiment(self, case: InputCase) -> Experiment | None:
        if (
            len(case.shapes) < 2
            or self.runner.driver.delay
            or any((step, 0) not in case.missing for step in range(case.steps))
        ):
            return None
        finish = """
results(optimizer, params)
changed = ~torch.isclose(params[0], starts[0], rtol=1e-5, atol=0)
return {"the number of changed elements in parameter 0": changed.sum()}
"""
        return Experiment(case, self.runner.plain(case, "with no gradient for parameter 0", finish=finish))
