"""What training loops do around a step: checkpoints, loss scaling and closures."""

import inspect
from collections.abc import Iterable

from truestep.verify.blackbox import program
from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.cases import CONVOLUTION
from truestep.verify.blackbox.execution import Completed, Raised
from truestep.verify.blackbox.experiments import PARAMETERS, Differed, ExperimentRunner
from truestep.verify.blackbox.program import Driver, Experiment, TrainingRun
from truestep.verify.blackbox.relations.base import Explanation, Relation

SAVE = "file = io.BytesIO()\ntorch.save(optimizer.state_dict(), file)\nfile.seek(0)"
LOAD = "optimizer.load_state_dict(torch.load(file, weights_only=False))"


def rebuilding(
    runner: ExperimentRunner,
    run: TrainingRun,
    value: str = "p.detach().clone()",
    over: str = "p in params",
    driver: Driver | None = None,
) -> str:
    """Code that makes new parameters of `value`, and a new optimizer for them as `run` does."""
    built = (driver or runner.driver).construct(run.groups, run.options)
    return f"params = [{program.parameter(run, value)} for {over}]\n{built}"


def resuming(
    runner: ExperimentRunner, run: TrainingRun, at: int, layout: str | None = None, then: str = ""
) -> str:
    """Code that goes on from a checkpoint at step `at`, in a new optimizer with the options of `run`."""
    copied = f"{layout}(p.detach())" if layout else "p.detach().clone()"
    return program.block(f"if step == {at}", SAVE, rebuilding(runner, run, copied), LOAD, then)


class Resume(Relation):
    name = "checkpoint"
    fault = "training that resumes from a checkpoint differs from uninterrupted training"
    feature = "resume"
    doing = "resuming from a checkpoint"

    def inapplicable(self) -> str | None:
        ran = self.runner.run(self.base)
        return (
            None
            if isinstance(ran, Completed) and hasattr(ran.optimizer, "state_dict")
            else "it has no state_dict"
        )

    def cases(self) -> Iterable[InputCase]:
        source, usual = self.source, self.base.but(steps=self.base.steps + 4, at=4)
        yield from source.cross(source.all_options, [usual])
        half = source.half("bfloat16").but(steps=5, at=3)
        moved = usual.but(
            shapes=(CONVOLUTION,), steps=3, at=1, layout="channels_last", grad_layout="channels_last"
        )
        yield from source.cross(
            source.few_options,
            [half, moved, usual.but(at=0, steps=3), usual.but(missing=((0, 1), (1, 1)), at=1)],
        )
        yield from (case.but(at=case.steps // 2) for case in source.drawn)

    def experiment(self, case: InputCase) -> Experiment:
        """A layout is that of the model into which the checkpoint is loaded."""
        plain = self.runner.plain(case, "in uninterrupted training", layout=None, grad_layout=None)
        at = self.step_of(case)
        resumed = plain.but(
            about=f"in a new optimizer, resumed from a checkpoint after step {at}",
            before=resuming(self.runner, plain, at, case.layout),
        )
        if case.layout:
            assign = "for p, g in zip(params, gradients[step]):\n    p.grad = torch.empty_like(p).copy_(g)"
            resumed = resumed.but(assign=assign if self.runner.driver.needs == "gradients" else None)
        if "half" not in case.features or case.layout:  # Another layout may take other kernels.
            return Experiment(case, resumed, plain, PARAMETERS)
        # In half precision a rounded state can hide in the parameter's own rounding, so the state counts
        # too, unless it differs in float32 as well. Equal operations give equal bits.
        wide = self.experiment(case.but(dtypes=("float32",))).but(only="")
        return Experiment(
            case, resumed, plain, "" if self.runner.agrees(wide) else PARAMETERS, tolerance=1e-6
        )

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        return self.unless_random(case) if case.layout else None

    def excuses(self, case: InputCase, error: Raised) -> bool:
        """To reject its own checkpoint is a fault, however clear the message."""
        return self.may_crash or error.unsupported or error.in_constructor


class ResumeScheduled(Resume):
    fault = "a learning rate that a scheduler has changed is not restored from a checkpoint"
    may_crash = True

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross([{}], [self.base.but(at=3)]) if "lr" in self.source.known else []

    def experiment(self, case: InputCase) -> Experiment:
        usual = super().experiment(case)
        assert usual.expected
        change = 'if step == 0:\n    optimizer.param_groups[0]["lr"] *= 0.5'
        return usual.but(expected=usual.expected.but(after=change), actual=usual.actual.but(after=change))


class WeightsOnly(Resume):
    feature = "weights-only"
    doing = "loading its checkpoint with weights_only=True"

    def cases(self) -> Iterable[InputCase]:
        short = self.base.but(steps=3)
        return [
            *self.source.cross(self.source.few_options, [short]),
            *(short.but(options=x) for x in self.source.single_options),
        ]

    def experiment(self, case: InputCase) -> Experiment:
        finish = f"{SAVE}\ntorch.load(file, weights_only=True)\nreturn results(optimizer, params)"
        return Experiment(
            case,
            self.runner.plain(case, "with a checkpoint saved and loaded at the end", finish=finish),
            only="^$",
        )


class Scaler(Relation):
    name = "scaler"
    fault = "training through GradScaler, with one step skipped, differs from training without it"
    feature = "skipped-step"
    doing = "a step through GradScaler"
    needs_gradients = True

    def inapplicable(self) -> str | None:
        ran = self.runner.run(self.base)
        return (
            None
            if isinstance(ran, Completed) and hasattr(ran.optimizer, "param_groups")
            else "it has no groups"
        )

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross(self.source.few_options, [self.base.but(steps=3, at=at) for at in (0, 1)])

    def experiment(self, case: InputCase) -> Experiment | None:
        device = self.runner.driver.device.partition(":")[0]
        overflow = f"""
if step == {case.at}:
    for p in params:
        p.grad = scaler.scale(torch.full_like(p, torch.inf)).detach()
    scaler.step(optimizer)
    scaler.update()
"""
        actual = self.runner.plain(
            case,
            "through GradScaler, with an extra step whose gradients overflow",
            first=f"scaler = torch.amp.GradScaler({device!r}, init_scale=8.0)",
            before=overflow,
            assign="for p, g in zip(params, gradients[step]):\n    p.grad = scaler.scale(g)",
            step="scaler.step(optimizer)\nscaler.update()",
        )
        return Experiment(case, actual, self.runner.plain(case, "without GradScaler"), PARAMETERS)


class Closure(Relation):
    name = "closure"
    fault = "step(closure) differs from calling the closure, stepping and returning the loss"
    feature = "closure"
    doing = "a step with a closure"
    needs_gradients = True

    def inapplicable(self) -> str | None:
        ran = self.runner.run(self.base)
        takes = isinstance(ran, Completed) and inspect.signature(ran.optimizer.step).parameters
        return None if takes else "its step takes no closure"

    def cases(self) -> Iterable[InputCase]:
        """With nothing to do, a step may return early, and without the loss."""
        short = self.base.but(steps=3)
        return self.source.cross(self.source.few_options[:2], [short, short.but(grad_size=0)])

    def experiment(self, case: InputCase) -> Experiment | None:
        if self.runner.options(case).get("differentiable"):
            return None
        closure = """
def closure():
    for p in params:
        p.grad = None
    loss = sum((p * g).sum() for p, g in zip(params, gradients[step]))
    loss.backward()
    return loss.detach()
"""
        finish = """
returned = torch.tensor(0.0 if loss is None else 1.0)
return {**results(optimizer, params), "the number of losses returned": returned}
"""
        expected = self.runner.plain(
            case, "with the closure called before step()", assign=closure, finish=finish
        )
        actual = expected.but(about="with step(closure)", step="loss = optimizer.step(closure)")
        expected = expected.but(step="loss = closure()\noptimizer.step()")
        return Experiment(case, actual, expected, f"loss|{PARAMETERS}")

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        if experiment := self.experiment(case):
            no_loss = experiment.actual.but(step="loss = optimizer.step(lambda: 0 * closure())")
            if self.runner.differs(experiment.but(expected=no_loss)):
                return Explanation("trait", "its step depends on the loss that the closure returns")
        return None
