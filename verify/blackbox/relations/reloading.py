"""The ways of saving and loading that go beyond one resume into a new optimizer.

Each is asked only where that resume is right, and they share its feature, so one cause is one finding.
"""

from collections.abc import Iterable
from typing import ClassVar

import torch

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.execution import Completed, Raised
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment, TrainingRun, block
from truestep.verify.blackbox.relations import schedules
from truestep.verify.blackbox.relations.base import Explanation
from truestep.verify.blackbox.relations.training import LOAD, SAVE, Resume, rebuilding

_RESTORE = block("for p, x in zip(params, weights)", "p.detach().copy_(x)")
_KEEP = "weights = [p.detach().clone() for p in params]"


class _Interrupted(Resume):
    about: ClassVar[str]
    """What happens to the run. `{at}` is filled in."""
    sparing = True

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross(self.source.few_options[:2], [self.base.but(at=2)])

    def usual(self, case: InputCase) -> TrainingRun:
        return self.runner.plain(case, "in uninterrupted training")

    def interruption(self, run: TrainingRun) -> list[str]:
        """The statements that run before step `case.at`."""
        raise NotImplementedError

    def experiment(self, case: InputCase) -> Experiment:
        usual, at = self.usual(case), self.step_of(case)
        before = f"{usual.before}\n{block(f'if step == {at}', *self.interruption(usual))}"
        return Experiment(case, usual.but(about=self.about.format(at=at), before=before), usual, PARAMETERS)

    def applies(self, case: InputCase) -> bool:
        return self.runner.agrees(Resume.experiment(self, case))


class SavingIsHarmless(_Interrupted):
    fault = "calling state_dict() changes the steps that follow"
    doing = "a step after state_dict()"
    about = "with a checkpoint saved after step {at}"

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross(self.source.few_options[-1:], [self.base.but(at=at) for at in (0, 2)])

    def interruption(self, run: TrainingRun) -> list[str]:
        return [SAVE]


class EveryStep(_Interrupted):
    """What only acts every few steps may be lost at one phase of its period, or by a second resume."""

    fault = "training that resumes from a checkpoint before every step differs from uninterrupted training"

    def cases(self) -> Iterable[InputCase]:
        return [self.base.but(steps=13, options=x) for x in self.source.few_options[:2]]

    def experiment(self, case: InputCase) -> Experiment:
        usual = self.usual(case)
        resume = "\n".join([SAVE, rebuilding(self.runner, usual), LOAD])
        before = block(f"if step >= {self.runner.driver.delay}", resume)
        return Experiment(
            case, usual.but(about="resumed before every step", before=before), usual, PARAMETERS
        )


class TwoGroups(_Interrupted):
    fault = "with two parameter groups, resumed training differs from uninterrupted training"
    about = "resumed after step {at}"
    needs_groups = True

    def usual(self, case: InputCase) -> TrainingRun:
        return super().usual(case).but(groups='[{"params": [p]} for p in params[::-1]]')

    def interruption(self, run: TrainingRun) -> list[str]:
        return [SAVE, rebuilding(self.runner, run), LOAD]

    def applies(self, case: InputCase) -> bool:
        return super().applies(case) and isinstance(self.runner.run(case, self.usual(case)), Completed)


class WeightsLoadedLater(_Interrupted):
    """Most trainers build the model and the optimizer first, and then load both."""

    fault = "resuming goes wrong if the optimizer is built before the model's weights are loaded"
    about = "built on the initial weights, and then resumed from step {at}"

    def cases(self) -> Iterable[InputCase]:
        half = self.source.half("bfloat16").but(steps=4, at=2)
        return [*super().cases(), *self.source.cross([{}], [half])]

    def interruption(self, run: TrainingRun) -> list[str]:
        return [SAVE, _KEEP, rebuilding(self.runner, run, "x.clone()", "x in starts"), _RESTORE, LOAD]


class LoadedTwice(_Interrupted):
    """torch itself lets loaded state share memory with the checkpoint, so no step lies between the loads."""

    fault = "load_state_dict() changes the checkpoint that it is given, so loading it again goes wrong"
    doing = "loading one checkpoint twice"
    about = "resumed after step {at} from a checkpoint that another optimizer has loaded"

    def cases(self) -> Iterable[InputCase]:
        return [self.base.but(at=2, options=self.source.few_options[-1])]

    def interruption(self, run: TrainingRun) -> list[str]:
        load = [rebuilding(self.runner, run), "optimizer.load_state_dict(checkpoint)"]
        return [SAVE, "checkpoint = torch.load(file, weights_only=False)", block("for _ in range(2)", *load)]


class RolledBack(_Interrupted):
    fault = "an optimizer that has stepped on keeps part of its later state when it loads a checkpoint"
    doing = "loading a checkpoint into an optimizer that has stepped"
    about = "after two more steps and a return to the checkpoint of step {at}"
    needs_gradients = True

    def interruption(self, run: TrainingRun) -> list[str]:
        assign = block("for p, g in zip(params, row)", "p.grad = -3 * g")
        return [SAVE, _KEEP, block("for row in gradients[:2]", assign, "optimizer.step()"), _RESTORE, LOAD]

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        return self.unless_random(case)

    def experiment(self, case: InputCase) -> Experiment:
        return super().experiment(case.but(at=max(case.at, 1)))


class RateChangedAfterLoad(_Interrupted):
    fault = "after load_state_dict(), the step does not follow a change of the learning rate in param_groups"
    doing = "changing the learning rate after load_state_dict()"

    def cases(self) -> Iterable[InputCase]:
        return [] if schedules.learning_rate(self.optimizer) is None else super().cases()

    def experiment(self, case: InputCase) -> Experiment:
        resumed = Resume.experiment(self, case)
        assert resumed.expected
        change = block(f"if step == {self.step_of(case)}", schedules.scaling("0.25"))
        expected = resumed.expected.but(about="with lr changed in uninterrupted training", before=change)
        actual = expected.but(
            about="with lr changed after loading", before=f"{resumed.actual.before}\n{change}"
        )
        return resumed.but(expected=expected, actual=actual)


class WithScheduler(_Interrupted):
    fault = "training that resumes with its scheduler differs from uninterrupted training"
    doing = "resuming with a scheduler"
    about = "with the optimizer and its scheduler resumed after step {at}"

    def cases(self) -> Iterable[InputCase]:
        fits = isinstance(self.optimizer, torch.optim.Optimizer) and schedules.learning_rate(self.optimizer)
        return super().cases() if fits else []

    def usual(self, case: InputCase) -> TrainingRun:
        return schedules.scheduled(self.optimizer, super().usual(case), schedules.DECAYING)

    def interruption(self, run: TrainingRun) -> list[str]:
        rebuilt = [rebuilding(self.runner, run), schedules.scheduler(schedules.DECAYING)]
        return [SAVE, "saved = scheduler.state_dict()", *rebuilt, LOAD, "scheduler.load_state_dict(saved)"]

    def applies(self, case: InputCase) -> bool:
        return super().applies(case) and isinstance(self.runner.run(case, self.usual(case)), Completed)


class Copied(_Interrupted):
    """A copy that raises for a lost attribute is a trait of `runs`. A silent difference is a fault."""

    fault = "a copy made by copy.deepcopy or pickle steps differently from the original"
    doing = "a step of a copy made by copy.deepcopy"
    about = "in a copy made after step {at}"
    needs_gradients = True

    def interruption(self, run: TrainingRun) -> list[str]:
        return ["params, optimizer = copy.deepcopy((params, optimizer))"]

    def applies(self, case: InputCase) -> bool:
        return super().applies(case) and self.runner.differs(self.experiment(case))

    def excuses(self, case: InputCase, error: Raised) -> bool:
        return True
