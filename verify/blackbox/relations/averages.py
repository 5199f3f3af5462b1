"""What state under torch's names must do, whatever the rest of the rule is."""

import math
import re
from collections.abc import Iterable
from typing import ClassVar

import numpy as np
import torch

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.execution import Completed
from truestep.verify.blackbox.experiments import PARAMETERS
from truestep.verify.blackbox.program import Experiment, TrainingRun, block
from truestep.verify.blackbox.relations.base import Relation, counting
from truestep.verify.blackbox.relations.memory import GradientsKept
from truestep.verify.blackbox.relations.symmetry import is_parallel

_NO_STATE = "it keeps no state under torch's names"
_CLOSE = 1e-3
_WRITTEN_IN_EVERY_STEP = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "sum")
_DECOUPLING = re.compile(r"(?!no_?|not_).*decoupl.*|adam_?w(_mode)?")


def _of_first_parameter(key: str) -> str:
    return f"{key!r} of parameter 0"


class _OfState(Relation):
    name = "state"
    needs_gradients = True
    about_the_rule = True

    def inapplicable(self) -> str | None:
        return None if any(self.cases()) else _NO_STATE

    def kept(self, case: InputCase, key: str) -> torch.Tensor | None:
        ran = self.runner.run(case)
        return ran.results.get(_of_first_parameter(key)) if isinstance(ran, Completed) else None


class FirstMomentDecays(_OfState):
    """With zero gradients, a moving average is only multiplied by a number. Rules schedule that number in
    many ways, so only those are faults that no rule has a use for."""

    key: ClassVar[str] = "exp_avg"
    index: ClassVar[int] = 0
    """Of its rate among the betas."""
    feature = "exp_avg"

    def cases(self) -> Iterable[InputCase]:
        decay = {"weight_decay": 0.0} if "weight_decay" in self.source.known else {}
        for case in self.source.cross(self.source.all_options, [self.base.but(steps=4)]):
            case = case.but(options={**case.options, **decay})
            if self.rate(case) and self.kept(case, self.key) is not None:
                yield case

    def rate(self, case: InputCase, index: int | None = None) -> float | None:
        betas = self.runner.settings(case).get("betas")
        if not (isinstance(betas, tuple) and len(betas) > 1):
            return None
        rate = betas[self.index if index is None else index]
        return rate if isinstance(rate, float) else None

    def _factors(self, case: InputCase, summary: str = "") -> TrainingRun:
        value = f"optimizer.state[params[0]][{self.key!r}]"
        return self.runner.plain(
            case,
            "in a step with zero gradients",
            first="gradients = gradients[:-2] + [[0 * g for g in gradients[0]]] * 2",
            before=block("if step == len(gradients) - 1", f"earlier = {value}.clone()"),
            finish=f"results(optimizer, params)\nreturn {{{self._result!r}: ({value} / earlier){summary}}}",
        )

    @property
    def _result(self) -> str:
        return f"the factor by which {self.key} changes"

    def experiment(self, case: InputCase) -> Experiment | None:
        if case.steps < 3 or not (rate := self.rate(case)) or self.kept(case, self.key) is None:
            return None
        body = f"return {{{self._result!r}: torch.tensor({rate})}}"
        expected = TrainingRun("by its decay rate", {}, body=body, constant=True)
        return Experiment(case, self._factors(case, ".double().mean()"), expected, tolerance=_CLOSE)

    def applies(self, case: InputCase) -> bool:
        return self._mistake(case) is not None

    def wrong(self, case: InputCase) -> str:
        return f"the state {self.key} is no moving average: with zero gradients, {self._mistake(case)}"

    def _mistake(self, case: InputCase) -> str | None:
        """The factor must be the same for all elements and inputs, or earlier gradients are still added."""
        one, other = (self.runner.run(case.but(seed=case.seed + i), self._factors(case)) for i in (0, 1))
        if not (isinstance(one, Completed) and isinstance(other, Completed) and (rate := self.rate(case))):
            return None
        factors = np.concatenate([one.values(self._result), other.values(self._result)])
        if not factors.size or not factors.max() - factors.min() < _CLOSE * factors.min():
            return None
        if factors[0] > 1 + _CLOSE:
            return "it grows, as it does if the bias correction is applied to it in place"
        # Some rules give their rates as the weight of the new gradient, and then have small defaults.
        if math.isclose(factors[0], 1 - rate, rel_tol=_CLOSE) and (self.rate(self.base) or 0) > 0.5:
            return "it is multiplied by one minus its decay rate"
        both = all(self.kept(case, key) is not None for key in ("exp_avg", "exp_avg_sq"))
        if both and math.isclose(factors[0], self.rate(case, 1 - self.index) or 0, rel_tol=_CLOSE):
            return "it is multiplied by the other moment's decay rate"
        return None


class SecondMomentDecays(FirstMomentDecays):
    key, index, feature = "exp_avg_sq", 1, "exp_avg_sq"

    def applies(self, case: InputCase) -> bool:
        """One mistake often has both moments."""
        return super().applies(case) and not FirstMomentDecays(self.source, self.request).applies(case)


class MomentumDecays(FirstMomentDecays):
    key, feature = "momentum_buffer", "momentum_buffer"

    def rate(self, case: InputCase, index: int | None = None) -> float | None:
        rate = self.runner.settings(case).get("momentum")
        return rate if isinstance(rate, float) and index is None else None


class CountAdvances(_OfState):
    fault = "the step count never advances, although the step depends on it"
    feature = "stuck-count"
    tallied = False

    _COUNT = 'optimizer.state[params[0]]["step"]'

    def inapplicable(self) -> str | None:
        return _NO_STATE if self.kept(self.base, "step") is None else None

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross(self.source.few_options)

    def experiment(self, case: InputCase) -> Experiment | None:
        count = self.kept(case, "step")
        if case.steps < 3 or case.missing or count is None or count.numel() != 1:
            return None
        finish = counting("steps that were not counted", "(len(gradients) - 1) * (len(counts) == 1)")
        after = f"counts.add(float({self._COUNT}))"
        return Experiment(case, self.runner.plain(case, first="counts = set()", after=after, finish=finish))

    def applies(self, case: InputCase) -> bool:
        usual = self.runner.plain(case)
        ahead = usual.but(before=block("if step == len(gradients) - 1", f"{self._COUNT} += 5"))
        return self.runner.differs(Experiment(case, ahead, usual, PARAMETERS))


class IsWritten(_OfState):
    """`mul` in place of `mul_` leaves the state as it was made."""

    feature = "never-written"
    tallied = False

    def wrong(self, case: InputCase) -> str:
        return f"the state {self._idle(case)} stays zero, although the step reads it"

    def cases(self) -> Iterable[InputCase]:
        return filter(self._idle, self.source.cross(self.source.all_options))

    def _idle(self, case: InputCase) -> str | None:
        kept = {key: self.kept(case, key) for key in _WRITTEN_IN_EVERY_STEP}
        return next((key for key, x in kept.items() if x is not None and x.numel() and not x.any()), None)

    def experiment(self, case: InputCase) -> Experiment | None:
        if case.steps < self.base.steps or case.missing or not (key := self._idle(case)):
            return None
        finish = counting("tensors that stay zero", f"int(not optimizer.state[params[0]][{key!r}].any())")
        return Experiment(case, self.runner.plain(case, finish=finish))

    def applies(self, case: InputCase) -> bool:
        usual = self.runner.plain(case)
        fill = block(
            "if step == len(gradients) - 1", f"optimizer.state[params[0]][{self._idle(case)!r}] += 1"
        )
        return self.runner.differs(Experiment(case, usual.but(before=fill), usual, "^parameter 0$"))


class Remembers(_OfState):
    fault = "the momentum is lost between steps: a step does not depend on the gradient before it"
    feature = "no-memory"
    tallied = False

    def cases(self) -> Iterable[InputCase]:
        settings = [x for x in self.source.settings.get("momentum", []) if x["momentum"]]
        return self.source.cross(settings[:1], [self.base.but(steps=2)])

    def experiment(self, case: InputCase) -> Experiment | None:
        if case.steps < 2 or not self.runner.settings(case).get("momentum"):
            return None
        back = block("for p, x in zip(params, starts)", "p.detach().copy_(x)")
        usual = self.runner.plain(case, "after the given gradients", before=block("if step", back))
        other = "gradients = [[-3 * g for g in row] for row in gradients[:-1]] + gradients[-1:]"
        return Experiment(case, usual.but(about="after others", first=other), usual, must_differ=True)

    def applies(self, case: InputCase) -> bool:
        """Some optimizers keep their momentum in `.grad`, and ask that it is never zeroed."""
        kept = GradientsKept(self.source, self.request).experiment(case)
        written = IsWritten(self.source, self.request)
        halved = case.but(options={**case.options, "momentum": self.runner.settings(case)["momentum"] / 2})
        effect = Experiment(case, self.runner.plain(halved), self.runner.plain(case), must_differ=True)
        if self.runner.differs(effect) and self.runner.differs(effect.but(case=case.but(steps=60))):
            return False  # `options` reports that.
        return self.runner.agrees(kept) and not written.experiment(case.but(steps=self.base.steps))


class DecayIsDecoupled(_OfState):
    fault = "the weight decay enters the momentum, although it is asked to be decoupled"
    feature = "coupled-decay"
    tallied = False

    @property
    def _flag(self) -> str | None:
        flags = (name for name, x in self.source.known.items() if isinstance(x.default, bool))
        return next(filter(_DECOUPLING.fullmatch, flags), None)

    def inapplicable(self) -> str | None:
        applies = self._flag and "weight_decay" in self.source.known
        return None if applies else _NO_STATE

    def cases(self) -> Iterable[InputCase]:
        case = self.base.but(steps=1, under_test=(str(self._flag), True))
        return self.source.cross([{}], [case])

    def _decayed(self, case: InputCase, decay: float) -> TrainingRun:
        options = {**case.options, str(self._flag): True, "weight_decay": decay}
        return self.runner.plain(case.but(options=options), f"with weight_decay={decay}")

    def experiment(self, case: InputCase) -> Experiment:
        only = "^'(exp_avg|momentum_buffer)' of parameter 0$"
        return Experiment(case, self._decayed(case, 0.1), self._decayed(case, 0.0), only)

    def applies(self, case: InputCase) -> bool:
        """A decay may also change the state through a norm of the parameter."""
        one, other = (self.runner.run(case, self._decayed(case, x)) for x in (0.1, 0.0))
        if not (isinstance(one, Completed) and isinstance(other, Completed)):
            return False
        start = self.runner.inputs(case)[0][0]
        keys = map(_of_first_parameter, ("exp_avg", "momentum_buffer"))
        added = (one.results[x] - other.results[x] for x in keys if x in one.results.keys() & other.results)
        return any(x.shape == start.shape and is_parallel(x, start) for x in added)
