"""The code for large tensors is often written apart from the rest, and may leave an option out."""

from collections.abc import Iterable

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.experiments import Agreed
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations.base import Relation

_FOR_ANY_SIZE = ("weight_decay", "amsgrad", "nesterov")
"""Others, such as a beta, may belong to a rule that only small tensors get."""


class EffectOnLargeTensors(Relation):
    name = "options"
    fault = "the option {option} has no effect, although it has one on a small parameter"
    thins = False
    tallied = False

    def inapplicable(self) -> str | None:
        return None if self.source.region.kinds == {"size"} else "it has no options"

    def cases(self) -> Iterable[InputCase]:
        for name in _FOR_ANY_SIZE:
            for setting in self.source.settings.get(name, [])[:1]:
                case = self.base.but(shapes=self.base.shapes[:1], steps=3, under_test=(name, setting[name]))
                yield from (x.without(name) for x in self.source.cross([setting], [case]))

    def experiment(self, case: InputCase) -> Experiment:
        return self.with_and_without(case)

    def applies(self, case: InputCase) -> bool:
        small = case.but(shapes=((4, 3),) if len(case.shapes[0]) > 1 else ((5,),))
        outcome = self.runner.judge(self.experiment(small))
        return isinstance(outcome, Agreed) and outcome.moved
