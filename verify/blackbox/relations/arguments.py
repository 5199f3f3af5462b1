"""The same option values, as configuration files and other code spell them."""

from collections.abc import Iterable
from typing import Any

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.execution import Raised
from truestep.verify.blackbox.experiments import PARAMETERS
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations import schedules
from truestep.verify.blackbox.relations.base import Relation
from truestep.verify.blackbox.source_code import constructor_text
from truestep.verify.core.literals import Code


class _Spelt(Relation):
    name = "protocol"
    in_regions = False

    def usual(self, value: Any) -> Any:
        raise NotImplementedError

    def with_each(self, *settings: tuple[str, Any]) -> Iterable[InputCase]:
        known = (self.base.but(steps=3, under_test=x) for x in settings if x[0] in self.source.known)
        return self.source.cross([{}], known)

    def experiment(self, case: InputCase) -> Experiment | None:
        assert case.under_test
        name, value = case.under_test
        if not self.source.runs({**case.options, name: self.usual(value)}):
            return None
        runs = [self.given(case, name, x) for x in (value, self.usual(value))]
        if name == "lr" and schedules.learning_rate(self.optimizer):  # An integer tensor would round it down.
            runs = [schedules.scheduled(self.optimizer, run, schedules.DECAYING) for run in runs]
        return Experiment(case, runs[0], runs[1], PARAMETERS)

    def applies(self, case: InputCase) -> bool:
        experiment = self.experiment(case)
        return experiment is not None and not isinstance(self.runner.run(case, experiment.expected), Raised)

    def excuses(self, case: InputCase, error: Raised) -> bool:
        return error.refusal


class WholeNumbers(_Spelt):
    fault = "{option} gives another step than the same number as a float"
    feature = "integer"
    doing = "a step with an option that is given as an integer"

    def usual(self, value: Any) -> Any:
        return float(value)

    def cases(self) -> Iterable[InputCase]:
        return self.with_each(("lr", 1), ("weight_decay", 0), ("momentum", 0))


class BetasAsList(_Spelt):
    fault = "{option} gives another step than a tuple"
    feature = "list"
    doing = "a step with betas as a list"

    def usual(self, value: Any) -> Any:
        return tuple(value)

    def cases(self) -> Iterable[InputCase]:
        betas = self.runner.signature.defaults.get("betas")
        return self.with_each(("betas", list(betas))) if isinstance(betas, tuple) else []


class OneElementRate(_Spelt):
    """A constructor that counts the elements of a tensor lr has promised to take any that has one."""

    fault = "a tensor learning rate of shape [1] gives another step than one of no dimensions"
    feature = "tensor-lr"
    doing = "a step with a tensor learning rate of shape [1]"

    def usual(self, value: Any) -> Any:
        return Code("torch.tensor(0.125)")

    def cases(self) -> Iterable[InputCase]:
        promised = "lr.numel()" in constructor_text(type(self.optimizer))
        return self.with_each(("lr", Code("torch.tensor([0.125])"))) if promised else []
