"""How the step depends on the values of torch's options, where every rule agrees."""

import math
import re
from collections.abc import Iterable

from torch import Tensor

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.cases import Options
from truestep.verify.blackbox.execution import Completed
from truestep.verify.blackbox.experiments import PARAMETERS, Agreed, Differed
from truestep.verify.blackbox.program import Experiment, TrainingRun, block
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.relations.effect import Misplaced
from truestep.verify.blackbox.relations.symmetry import is_parallel
from truestep.verify.core.signature import CONVENTIONAL

_NEARLY_ZERO = 1e-7
_KIND_OF_DECAY = re.compile(r"(?!(use|enable|apply|do|no|skip|exclude|disable)_).*(decoupl|decay|adam_?w).*")
"""Another switch may choose a rule that has no decay, or one of its own."""
_LOOSE = 1e6
_UPPER_LIMIT = re.compile(
    r"(grad(ient)?_|update_)?clip(ping)?(_grad(ient)?s?)?(_?(norm|value|thresh\w*))?|max_(grad_|update_)?norm"
)


class _OfValues(Relation):
    name = "options"
    tallied = False
    about_the_rule = True

    def inapplicable(self) -> str | None:
        return None if any(self.source.settings.values()) else "it has no options"

    def first_update(self, case: InputCase, run: TrainingRun) -> Tensor | None:
        ran = self.runner.run(case, run)
        return ran.params[0].detach() - self.runner.inputs(case)[0][0] if isinstance(ran, Completed) else None


class ZeroIsALimit(_OfValues):
    """A momentum or a decay of zero often has a branch of its own, which may lack something of the other."""

    fault = "{option} gives another step than a value that is nearly zero, so their branches disagree"
    may_crash = True

    def cases(self) -> Iterable[InputCase]:
        for name in ("momentum", "weight_decay"):
            if name in self.source.known and isinstance(self.source.known[name].default, int | float):
                case = self.base.but(steps=3, under_test=(name, 0.0))
                # torch dampens nothing when there is no momentum.
                yield from (
                    x.without(name).without("dampening")
                    for x in self.source.cross(self.source.few_options, [case])
                )

    def _between(self, case: InputCase, one: float, other: float) -> Experiment | None:
        assert case.under_test
        name = case.under_test[0]
        if not all(self.source.accepts({**case.options, name: x}) for x in (one, other)):
            return None
        return Experiment(case, self.given(case, name, one), self.given(case, name, other), PARAMETERS)

    def experiment(self, case: InputCase) -> Experiment | None:
        return None if self.runner.settings(case).get("dampening") else self._between(case, 0.0, _NEARLY_ZERO)

    def applies(self, case: InputCase) -> bool:
        """A rule that divides by the option has no limit."""
        return self.runner.agrees(self._between(case, 10 * _NEARLY_ZERO, _NEARLY_ZERO))

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        assert case.under_test
        if other := self._switched_off(case):
            return Explanation("trait", f"{case.under_test[0]}=0 switches off the option {other} too")
        if case.under_test == ("weight_decay", 0.0):
            large, small = (self._scale(case.but(steps=1, size=case.size * x)) for x in (1, 0.25))
            if large and small and not math.isclose(large, small, rel_tol=0.01):
                summary = "it scales a parameter's step by a trust ratio only if that has weight decay"
                return Explanation("trait", summary)
        return self.unless_random(case)

    def _switched_off(self, case: InputCase) -> str | None:
        """A number of the subject's own that acts only while the option is above zero."""
        assert case.under_test
        name = case.under_test[0]

        def acts(setting: Options, value: float) -> bool:
            without = case.but(options={k: x for k, x in case.options.items() if k not in setting})
            changed = case.but(options={**case.options, **setting})
            runs = [self.given(x, name, value) for x in (changed, without)]
            return self.runner.agrees(Experiment(case, runs[0], runs[1], must_differ=True))

        for other, settings in self.source.settings.items():
            is_own = other not in CONVENTIONAL and settings and isinstance(settings[0][other], float)
            if is_own and acts(settings[0], _NEARLY_ZERO) and not acts(settings[0], 0.0):
                return other
        return None

    def _scale(self, case: InputCase) -> float | None:
        """How much longer the step is with the option above zero, if its direction is the same."""
        if (experiment := self.experiment(case)) is None:
            return None
        above, zero = (self.first_update(case, run) for run in experiment.runs)
        if above is None or zero is None or not is_parallel(above, zero):
            return None
        return float(above.norm() / zero.norm())


class RateAppliedOnce(_OfValues):
    fault = "the learning rate is applied twice: half of it gives a quarter of the step"
    feature = "lr-squared"
    may_crash = True

    def cases(self) -> Iterable[InputCase]:
        options = self.source.all_options if "lr" in self.source.known else []
        return (x.without("lr") for x in self.source.cross(options, [self.base.but(steps=1)]))

    def _runs(self, case: InputCase) -> list[TrainingRun]:
        lr = self.runner.settings(case).get("lr")
        return [self.given(case, "lr", x) for x in (lr, lr / 2)] if isinstance(lr, float) else []

    def experiment(self, case: InputCase) -> Experiment | None:
        if not (runs := self._runs(case)):
            return None
        distance = "(params[0].detach() - starts[0]).double().norm() / {lr}"
        full, half = (
            run.but(finish=f'return {{"the step for each unit of lr": {distance.format(**run.options)}}}')
            for run in runs
        )
        return Experiment(case, full, half, tolerance=0.5, at_most=True)

    def applies(self, case: InputCase) -> bool:
        updates = [x for run in self._runs(case) if (x := self.first_update(case, run)) is not None]
        lengths = [float(x.double().norm()) for x in updates]
        return len(lengths) == 2 and math.isclose(lengths[0], 4 * lengths[1], rel_tol=0.01)


class DecayPulls(_OfValues):
    """A decay may act under one switch and be lost under another, or be left only in a trust ratio."""

    fault = "{option} does not pull the parameters towards zero: the step keeps its direction"
    may_crash = True
    in_regions = False

    _DIRECTIONS = """
updates = [p.detach() - x for p, x in zip(params, starts)]
return results(optimizer, [(x / x.norm()).half() for x in updates])
"""

    def cases(self) -> Iterable[InputCase]:
        switches = [
            x
            for x in self.source.single_options
            if all(type(value) is bool and _KIND_OF_DECAY.fullmatch(name) for name, value in x.items())
        ]
        case = self.base.but(steps=3, under_test=("weight_decay", 0.1))
        return self.source.cross(switches if self.source.settings.get("weight_decay") else [], [case])

    def _without_and_with(self, case: InputCase, decay: float) -> Experiment:
        """The gradients are small, or a step by their sign would hide a decay that is added to them."""
        steady = "gradients = [[g / 100 for g in gradients[0]]] * len(gradients)"
        runs = [self.given(case, "weight_decay", x) for x in (decay, 0.0)]
        decayed, plain = (
            run.but(convert="x.double()", first=steady, finish=self._DIRECTIONS) for run in runs
        )
        return Experiment(case, decayed, plain, must_differ=True)

    def experiment(self, case: InputCase) -> Experiment | None:
        is_telling = case.shapes == self.base.shapes and case.steps > 2
        return self._without_and_with(case, 0.1) if is_telling else None

    def applies(self, case: InputCase) -> bool:
        """The decay may be faint, or begin late."""
        if Misplaced(self.source, self.request).experiment(case):
            return False
        return all(self.runner.differs(self._without_and_with(x, 1.0)) for x in (case, case.but(steps=60)))


class LooseClip(_OfValues):
    """A clip that lacks its `min(1, ...)` scales small gradients up. The state shows that where the step,
    as Adam's, does not depend on their scale."""

    fault = "{option} is far above anything that it could clip, and still changes the step"
    may_crash = True
    in_regions = False

    def cases(self) -> Iterable[InputCase]:
        for name, settings in self.source.settings.items():
            if _UPPER_LIMIT.fullmatch(name) and settings and isinstance(settings[0][name], float):
                case = self.base.but(steps=2, under_test=(name, _LOOSE))
                yield from (x.without(name) for x in self.source.cross(settings[:1], [case]))

    def experiment(self, case: InputCase) -> Experiment:
        assert case.under_test
        name = case.under_test[0]
        return Experiment(case, self.given(case, name, _LOOSE), self.given(case, name, 4 * _LOOSE))


class EachBetaActs(_OfValues):
    """`betas` has an effect as long as one of the two is read."""

    thins = False
    in_regions = False

    def wrong(self, case: InputCase) -> str:
        return f"betas[{case.at}] has no effect"

    def cases(self) -> Iterable[InputCase]:
        if not self.source.settings.get("betas"):
            return
        default, changed = self.source.known["betas"].default, self.source.settings["betas"][0]["betas"]
        idle = []
        for i in (0, 1) if isinstance(default, tuple) and len(default) > 1 else ():
            case = self.base.but(under_test=("betas", (*default[:i], changed[i], *default[i + 1 :])), at=i)
            contexts = [
                *(case.but(options=x) for x in self.source.all_options),
                *(x.base.but(under_test=case.under_test) for x in self.source.regions),
                case.but(steps=60),
                case.but(shapes=((5,), (4, 3, 2, 2))),
            ]
            if changed[i] != default[i] and not any(self._acts(x.without("betas")) for x in contexts):
                idle.append(case)
        yield from idle if len(idle) == 1 else ()

    def applies(self, case: InputCase) -> bool:
        """It may be read and have an effect only much later. NaN in its place then shows at once."""
        states = getattr(self.optimizer, "state", {}).values()
        kept = (x for state in states for x in (state.values() if isinstance(state, dict) else [state]))
        if not all(isinstance(x, Tensor | int | float | None) for x in kept):
            return False  # An object in the state may have its own copy.
        spoil = block(
            "for group in optimizer.param_groups",
            "betas = list(group['betas'])",
            f"betas[{case.at}] = torch.nan",
            "group['betas'] = tuple(betas)",
        )
        for options in self.source.few_options:
            usual = self.runner.plain(each := case.but(options=options).without("betas"))
            for run in (usual.but(before=spoil), self._experiment(each).actual):
                if self.runner.differs(Experiment(each, run, usual, tolerance=0)):
                    return False
        return True

    def _acts(self, case: InputCase) -> bool:
        outcome = self.runner.judge(self._experiment(case))
        return isinstance(outcome, Agreed) and outcome.moved

    def _experiment(self, case: InputCase) -> Experiment:
        assert case.under_test
        actual, usual = self.given(case, *case.under_test), self.runner.plain(case, "with the default betas")
        return Experiment(case, actual, usual, PARAMETERS, must_differ=True)

    def experiment(self, case: InputCase) -> Experiment | None:
        """Not shrunk, since a first step seldom depends on the betas."""
        return (
            self._experiment(case)
            if (case.steps, case.shapes) == (self.base.steps, self.base.shapes)
            else None
        )
