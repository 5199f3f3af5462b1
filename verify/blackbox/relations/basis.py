"""Optimizers that take Adam's step in a basis which they change as they go, as SOAP does."""

from collections.abc import Iterable

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.experiments import PARAMETERS, Agreed, Differed
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.tolerance import OperationLog

_HUGE = 1e6
_ROLLED = "{0}.flatten().roll({1}).view({0}.shape)"


class MomentumFollowsBasis(Relation):
    """If eps outweighs the second moment, Adam's step is plain momentum, in any basis. Each element then
    steps by its own gradients alone, so moving the elements around changes nothing."""

    name = "options"
    fault = (
        "the momentum is not carried over when the basis changes: with a huge eps the step should be plain "
        "momentum in any basis, and it is that only with a first beta of 0"
    )
    feature = "basis"
    thins = False
    in_regions = False
    may_crash = True

    def inapplicable(self) -> str | None:
        return None if {"lr", "eps", "betas"} <= self.source.known.keys() else "it has no options"

    def cases(self) -> Iterable[InputCase]:
        """A whole number among the options may be the period of the change."""
        periods = [x for x in self.source.single_options if all(type(v) is int for v in x.values())]
        every_period = {name: value for options in periods for name, value in options.items()}
        for options in (*periods, every_period):
            case = self.base.but(shapes=((4, 4),), steps=12, options=options)
            with OperationLog() as seen:
                self.runner.run_afresh(case, self.runner.plain(case))
            if seen.decomposes:
                yield case

    def _moving_elements(self, case: InputCase, *, momentum: bool) -> Experiment:
        options = {**self.runner.options(case), "lr": 0.1 * _HUGE, "eps": _HUGE}
        if "weight_decay" in self.source.known:
            options["weight_decay"] = 0.0
        if not momentum:
            options["betas"] = (0.0, *self.source.known["betas"].default[1:])
        expected = self.runner.plain(case, f"with eps={_HUGE:g}", options=options)
        actual = expected.but(
            about=f"with eps={_HUGE:g}, and each element one place further on",
            convert=_ROLLED.format("x", 1),
            finish=f"return results(optimizer, [{_ROLLED.format('p', -1)} for p in params])",
        )
        return Experiment(case, actual, expected, PARAMETERS, tolerance=0.01)

    def experiment(self, case: InputCase) -> Experiment:
        return self._moving_elements(case, momentum=True)

    def applies(self, case: InputCase) -> bool:
        outcome = self.runner.judge(self._moving_elements(case, momentum=False))
        return isinstance(outcome, Agreed) and outcome.moved

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        if any("rank" in name for name in self.runner.signature.defaults):
            return Explanation("trait", "it keeps its momentum as it is when its low-rank subspace changes")
        return self.unless_random(case)
