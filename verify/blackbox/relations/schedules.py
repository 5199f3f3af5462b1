"""A learning rate that changes from step to step."""

from collections.abc import Iterable
from typing import Any

import torch

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.execution import Completed, Raised
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment, TrainingRun, block
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.relations.groups import FirstGroup
from truestep.verify.blackbox.relations.independence import Alone
from truestep.verify.blackbox.relations.memory import TensorRate
from truestep.verify.blackbox.relations.soundness import finite
from truestep.verify.core.literals import Code

DECAYING = "1 / (1 + step)"


def learning_rate(optimizer: Any) -> float | None:
    """That of its first group, if it has one that a scheduler could change."""
    groups = getattr(optimizer, "param_groups", None)
    lr = groups[0].get("lr") if groups else None
    return float(lr) if isinstance(lr, int | float | torch.Tensor) else None


def scaling(factor: str, groups: str = "optimizer.param_groups") -> str:
    """Code that multiplies the groups' learning rates, as a training loop without a scheduler does."""
    return block(f"for group in {groups}", f'set_lr(group, float(group["lr"]) * {factor})')


def scheduler(factor: str) -> str:
    """Code that attaches torch's scheduler. `factor` is an expression of `step`."""
    return f"scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: {factor})"


def scheduled(optimizer: Any, run: TrainingRun, factor: str) -> TrainingRun:
    """The run with its learning rate times `factor`. torch's schedulers take only an `Optimizer`."""
    if isinstance(optimizer, torch.optim.Optimizer):
        return run.but(before=block("if step == 0", scheduler(factor)), after="scheduler.step()")
    remember = block("if step == 0", 'rates = [float(group["lr"]) for group in optimizer.param_groups]')
    change = block(
        "for group, rate in zip(optimizer.param_groups, rates)", f"set_lr(group, rate * ({factor}))"
    )
    return run.but(before=f"{remember}\n{change}")


class _OfSchedules(Relation):
    name = "schedule"
    sparing = True

    def inapplicable(self) -> str | None:
        return "its groups have no learning rate" if learning_rate(self.optimizer) is None else None

    def under(self, case: InputCase, about: str, factor: str, **changes: Any) -> TrainingRun:
        return scheduled(self.optimizer, self.runner.plain(case, about, **changes), factor)

    def decay_matters(self, case: InputCase) -> Experiment:
        decaying = self.under(case, "under a scheduler that lowers the learning rate", DECAYING)
        constant = self.under(case, "under one that keeps it constant", "1.0")
        return Experiment(case, decaying, constant, PARAMETERS, must_differ=True)


class UnderScheduler(_OfSchedules):
    """The property `groups` shows whether a constructor's lr is followed. A wrapper has none of its own."""

    fault = "a scheduler's learning rate does not reach the optimizer that it wraps"
    feature = "scheduler"
    doing = "a step under a learning-rate scheduler"

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross([{}])

    def experiment(self, case: InputCase) -> Experiment | None:
        experiment = self.decay_matters(case)
        if self.runner.signature.takes != "optimizer":
            return Experiment(case, experiment.actual, only="^$")
        return experiment if case.steps >= self.base.steps else None

    def excuses(self, case: InputCase, error: Raised) -> bool:
        return error.unsupported


class ThroughZero(_OfSchedules):
    """A warm-up starts at a learning rate of zero, and a cycle comes back to it."""

    fault = "a parameter becomes NaN or infinite under a schedule whose learning rate is 0 at one step"
    feature = "zero-lr"
    doing = "a schedule whose learning rate is 0 at one step"

    def cases(self) -> Iterable[InputCase]:
        source = self.source
        yield from source.cross(source.few_options, [self.base, self.base.but(at=2, steps=4)])
        yield from source.cross([{}], [self.base.but(grad_size=0, steps=2)])
        yield from (self.base.but(options=x, steps=2) for x in source.single_options[1:])

    def run(self, case: InputCase) -> TrainingRun:
        at = self.step_of(case)
        return self.under(case, f"with a learning rate of 0 at step {at + 1}", f"float(step != {at})")

    def experiment(self, case: InputCase) -> Experiment | None:
        return Experiment(case, self.run(case), only=PARAMETERS, must_be_finite=True)

    def applies(self, case: InputCase) -> bool:
        usual = finite(self, case)
        return self.runner.agrees(usual.but(actual=self.under(case, "under a scheduler", "1.0")))


class RecoversFromZero(ThroughZero):
    fault = "after a warm-up that starts at a learning rate of 0, no parameter ever moves"

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross([{}])

    def experiment(self, case: InputCase) -> Experiment | None:
        finish = """
results(optimizer, params)
return {"the number of parameters that never moved": torch.tensor(sum(map(torch.equal, params, starts)))}
"""
        if case.steps < self.base.steps:
            return None
        return Experiment(case, self.run(case).but(finish=finish))

    def applies(self, case: InputCase) -> bool:
        experiment = self.experiment(case)
        assert experiment
        never_zero = self.under(case, "under a scheduler", "1.0", finish=experiment.actual.finish)
        return self.runner.agrees(experiment.but(actual=never_zero))

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        later = block("if step == 1", scaling("0.5"))
        usual = self.runner.plain(case)
        if self.runner.differs(Experiment(case, usual.but(before=later), usual, must_differ=True)):
            return Explanation("untested", "it reads its learning rate only at the first step")
        return None


class StopsAtZero(_OfSchedules):
    """Finds a term, such as the weight decay, that keeps the learning rate of the constructor."""

    fault = "part of the step ignores the schedule: it moves at lr=0 unless it was built with lr=0"
    feature = "stale-lr"
    may_crash = True

    def cases(self) -> Iterable[InputCase]:
        options = self.source.few_options if "lr" in self.source.known else []
        return (x.without("lr") for x in self.source.cross(options, [self.base.but(steps=2)]))

    def experiment(self, case: InputCase) -> Experiment | None:
        built = self.runner.plain(case.but(options={**case.options, "lr": 0.0}), "built with lr=0")
        ran = self.runner.run(case, built)
        if not isinstance(ran, Completed) or self.runner.moved(case, ran):
            return None
        return Experiment(case, self.under(case, "with lr scheduled to 0", "0.0"), built, PARAMETERS)

    def applies(self, case: InputCase) -> bool:
        return self.runner.agrees(self.decay_matters(case.but(steps=self.base.steps)))


class TensorSchedule(_OfSchedules):
    fault = "a tensor learning rate that a scheduler changes in place gives other steps than a float"
    sparing = False
    feature = "tensor-lr"
    doing = "a scheduled tensor learning rate"
    may_crash = True

    def cases(self) -> Iterable[InputCase]:
        options = self.source.few_options[:2] if "lr" in self.source.known else []
        return self.source.cross(options, [self.base.but(steps=4)])

    def experiment(self, case: InputCase) -> Experiment | None:
        options = self.runner.options(case)
        if not isinstance(lr := options.get("lr", self.runner.signature.defaults.get("lr")), float):
            return None
        tensor = {**options, "lr": Code(f"torch.tensor({lr}, dtype=torch.float64)")}
        actual = self.under(case, "with lr as a tensor", DECAYING, options=tensor)
        return Experiment(case, actual, self.under(case, "with lr as a float", DECAYING), PARAMETERS)

    def applies(self, case: InputCase) -> bool:
        """A subject that ignores a scheduled float has that fault, and not one with tensors."""
        follows_floats = self.runner.agrees(self.decay_matters(case.but(steps=self.base.steps)))
        return follows_floats and self.runner.agrees(TensorRate(self.source, self.request).experiment(case))


class OneGroupScheduled(_OfSchedules):
    fault = "changing the first group's learning rate changes the step of the second group"
    feature = "shared-lr"
    doing = "a step after a change of one group's learning rate"
    needs_groups = True

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross([{}], [self.base.but(steps=3)])

    def experiment(self, case: InputCase) -> Experiment | None:
        if len(case.shapes) < 2:
            return None
        groups = '[{"params": params[:1]}, {"params": params[1:]}]'
        expected = self.runner.plain(case, "with both learning rates unchanged", groups=groups)
        # A subject that makes its own groups may have put both parameters in one.
        others = '[x for x in optimizer.param_groups[:1] if all(p is not params[1] for p in x["params"])]'
        change = scaling("0.5", others)
        actual = expected.but(about="with that of the first group halved after each step", after=change)
        return Experiment(case, actual, expected, "^parameter 1$")

    def applies(self, case: InputCase) -> bool:
        """The property `groups` reports a first group whose rate counts for all from the start."""
        from_the_start = FirstGroup(self.source, self.request).experiment(case.but(under_test=("lr", 0.5)))
        pools = Alone(self.source, self.request).pools(case.options)
        return not (pools or self.runner.differs(from_the_start))


class GroupRate(_OfSchedules):
    """A group may spell out the learning rate that it would get anyway, as a float or as a tensor."""

    fault = "a group whose own learning rate equals the constructor's steps differently"
    feature = "group-lr"
    doing = "a step with a float learning rate in a group"
    needs_groups = True
    form = "{}"

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross([{}] if "lr" in self.source.known else [], [self.base.but(steps=2)])

    def experiment(self, case: InputCase) -> Experiment | None:
        lr = self.runner.settings(case).get("lr")
        if len(case.shapes) < 2 or not isinstance(lr, float):
            return None
        groups = '[{{"params": params[:1]}}, {{"params": params[1:]{}}}]'
        own = f', "lr": {self.form.format(lr)}'
        actual = self.runner.plain(case, "with lr repeated in the second group", groups=groups.format(own))
        expected = actual.but(about="with lr given to the constructor only", groups=groups.format(""))
        return Experiment(case, actual, expected, PARAMETERS)

    def applies(self, case: InputCase) -> bool:
        experiment = self.experiment(case)
        ran = self.runner.run(case, experiment.expected if experiment else None)
        lr: float = self.runner.settings(case)["lr"]
        kept = learning_rate(ran.optimizer) if isinstance(ran, Completed) else None
        return kept is not None and abs(kept - lr) < 1e-6 * lr

    def excuses(self, case: InputCase, error: Raised) -> bool:
        return error.unsupported or error.in_constructor


class GroupTensorRate(GroupRate):
    fault = "a tensor learning rate in one group gives other steps than a float"
    doing = "a step with a tensor learning rate in one group and a float in another"
    form = "torch.tensor({}, dtype=torch.float64)"

    def applies(self, case: InputCase) -> bool:
        everywhere = TensorRate(self.source, self.request).experiment(case)
        return super().applies(case) and self.runner.agrees(everywhere)

    def excuses(self, case: InputCase, error: Raised) -> bool:
        return error.refusal or error.in_constructor
