"""What training code expects of any optimizer, beside the values of its step."""

import inspect
from collections.abc import Iterable
from typing import ClassVar

import torch

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.execution import Completed, Raised
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment, block
from truestep.verify.blackbox.relations.base import Explanation, Relation, counting
from truestep.verify.blackbox.relations.memory import ReusedBuffer


class _OfProtocol(Relation):
    name = "protocol"
    sparing = True

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross(self.source.few_options[:2], [self.base.but(steps=3)])


class _GivenAs(_OfProtocol):
    """Another way to hand over the same parameters."""

    needs_groups = True
    about: ClassVar[str]
    groups: ClassVar[str]
    usual_groups: ClassVar[str] = "params"
    first: ClassVar[str] = ""

    def experiment(self, case: InputCase) -> Experiment | None:
        actual = self.runner.plain(case, self.about, groups=self.groups, first=self.first)
        expected = self.runner.plain(case, "with a plain list", groups=self.usual_groups)
        return Experiment(case, actual, expected, PARAMETERS)

    def applies(self, case: InputCase) -> bool:
        return isinstance(self.runner.run(case, self.runner.plain(case, groups=self.usual_groups)), Completed)


class FromGenerator(_GivenAs):
    fault = "parameters from a generator, as from model.parameters(), step differently than from a list"
    feature = "generator"
    doing = "building it from a generator, such as model.parameters(),"
    about, groups = "with a generator", "(p for p in params)"

    def cases(self) -> Iterable[InputCase]:
        own_constructor = self.runner.signature.takes == "params" and not self.request.factory
        return super().cases() if own_constructor else []

    def excuses(self, case: InputCase, error: Raised) -> bool:
        """torch's own complaint of an empty list means that the generator was used up."""
        return error.refusal and "empty" not in error.message


class GroupFromGenerator(FromGenerator):
    groups, usual_groups = '[{"params": (p for p in params)}]', '[{"params": params}]'


class WithNames(FromGenerator):
    fault = "parameters with names, as from model.named_parameters(), step differently than without"
    feature = "named"
    doing = "building it from named parameters"
    about, groups = "with names", '[(f"weight{i}", p) for i, p in enumerate(params)]'

    def excuses(self, case: InputCase, error: Raised) -> bool:
        return True


class WithEmptyGroup(_GivenAs):
    fault = "a group with no parameters changes the step of the others"
    feature = "empty-group"
    doing = "a step with a group that has no parameters"
    about = "between two empty groups"
    groups, usual_groups = '[{"params": []}, {"params": params}, {"params": []}]', '[{"params": params}]'


class WithFrozenParameter(_GivenAs):
    fault = "a parameter with requires_grad=False changes the step of the others"
    feature = "frozen"
    doing = "a step with a parameter that has requires_grad=False"
    about, groups = "after a parameter with requires_grad=False", "[frozen, *params]"
    usual_groups = "[torch.nn.Parameter(starts[0].clone()), *params]"
    first = "frozen = torch.nn.Parameter(starts[0].clone(), requires_grad=False)"

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        """It may be left out altogether, where one that merely has no gradient counts."""
        left_out = self.experiment(case)
        if left_out and self.runner.agrees(left_out.but(expected=self.runner.plain(case))):
            return Explanation("trait", "it leaves out parameters that have requires_grad=False")
        return self.unless_random(case)


class Unfrozen(_OfProtocol):
    fault = "a parameter that had requires_grad=False when the optimizer was built steps differently later"
    feature = "unfrozen"
    doing = "a step of a parameter that had requires_grad=False when the optimizer was built"
    needs_gradients = True

    def experiment(self, case: InputCase) -> Experiment | None:
        if self.runner.options(case).get("differentiable") or len(case.shapes) < 2:
            return None
        actual = self.runner.plain(
            case,
            "with parameter 0 frozen until the first step",
            first="params[0].requires_grad_(False)",
            before="params[0].requires_grad_(True)",
        )
        return Experiment(case, actual, self.runner.plain(case), PARAMETERS)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        experiment = self.experiment(case)
        assert experiment
        listed = "any(p is params[0] for group in optimizer.param_groups for p in group['params'])"
        ran = self.runner.run(case, experiment.actual.but(finish=f'return {{"": torch.tensor({listed})}}'))
        if not (isinstance(ran, Completed) and ran.results[""]):
            return Explanation("trait", "it leaves out parameters that have requires_grad=False")
        return self.unless_random(case)


class ZeroGrad(_OfProtocol):
    fault = "training that clears the gradients with zero_grad() differs from training with new ones"
    feature = "zero_grad"
    doing = "training with zero_grad()"
    needs_gradients = True
    arguments = ""

    def cases(self) -> Iterable[InputCase]:
        return super().cases() if hasattr(self.optimizer, "zero_grad") else []

    def experiment(self, case: InputCase) -> Experiment | None:
        accumulate = "p.grad = g.clone() if p.grad is None else p.grad.add_(g)"
        call = f"zero_grad({self.arguments})"
        assign = f"optimizer.{call}\n{block('for p, g in zip(params, gradients[step])', accumulate)}"
        actual = self.runner.plain(case, f"with {call} before each backward pass", assign=assign)
        return Experiment(case, actual, self.runner.plain(case, "with new gradients"), PARAMETERS)

    def applies(self, case: InputCase) -> bool:
        return self.runner.agrees(ReusedBuffer(self.source, self.request).experiment(case))


class ZeroGradInPlace(ZeroGrad):
    fault = "training with zero_grad(set_to_none=False) differs from training with new gradients"
    doing = "training with zero_grad(set_to_none=False)"
    arguments = "set_to_none=False"

    def excuses(self, case: InputCase, error: Raised) -> bool:
        """A subclass of torch's `Optimizer` promises its arguments."""
        takes_none = not inspect.signature(self.optimizer.zero_grad).parameters
        return error.refusal or (takes_none and not isinstance(self.optimizer, torch.optim.Optimizer))


class StepHooks(_OfProtocol):
    fault = "a step does not call the hooks that are registered for it"
    feature = "step-hooks"
    doing = "a step with hooks"

    def cases(self) -> Iterable[InputCase]:
        """Hooks belong to `step()`, which a subject that steps in another way does not go through."""
        if self.runner.driver.needs in ("own-step", "backward"):
            return []
        return [self.base.but(steps=2)] if hasattr(self.optimizer, "register_step_pre_hook") else []

    def experiment(self, case: InputCase) -> Experiment | None:
        register = block(
            "if step == 0",
            "optimizer.register_step_pre_hook(lambda *_: called.add(('before', step)))",
            "optimizer.register_step_post_hook(lambda *_: called.add(('after', step)))",
        )
        finish = counting("hook calls that are missing", "2 * len(gradients) - len(called)")
        return Experiment(
            case, self.runner.plain(case, first="called = set()", before=register, finish=finish)
        )


class ClosureOnce(_OfProtocol):
    """A line search or SAM calls it again at other weights. At the same ones, gradients may add up."""

    fault = "step(closure) calls the closure twice at the same weights"
    feature = "closure"
    doing = "a step with a closure"
    needs_gradients = True

    def experiment(self, case: InputCase) -> Experiment | None:
        if self.runner.options(case).get("differentiable") or case.grad_size == 0:
            return None
        closure = """
def closure():
    calls.append(repr([step, *(p.tolist() for p in params)]))
    for p, g in zip(params, gradients[step]):
        p.grad = g.clone()
    return torch.tensor(1.0)
"""
        finish = counting("repeated calls", "sum(one == other for one, other in zip(calls, calls[1:]))")
        run = self.runner.plain(
            case, first="calls = []", assign=closure, step="optimizer.step(closure)", finish=finish
        )
        return Experiment(case, run)

    def applies(self, case: InputCase) -> bool:
        return self.runner.differs(self.experiment(case))  # The property `closure` reports errors.


class GlobalSettings(_OfProtocol):
    fault = "it changes one of torch's global settings"
    feature = "global-state"

    _WATCH = """
def settings():
    return {
        "seed": torch.initial_seed(),
        "default dtype": torch.get_default_dtype(),
        "grad mode": torch.is_grad_enabled(),
        "float32 matmul precision": torch.get_float32_matmul_precision(),
    }

def watched(action):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(271828)
        before = settings()
        action()
        changed.update(name for name, value in settings().items() if value != before[name])
    torch.set_default_dtype(before["default dtype"])
    torch.set_grad_enabled(before["grad mode"])
    if "float32 matmul precision" in changed:
        torch.set_float32_matmul_precision(before["float32 matmul precision"])

changed = set()
"""

    def experiment(self, case: InputCase) -> Experiment | None:
        step = f"{block('def take_step()', self.runner.driver.step)}\nwatched(take_step)"
        run = self.runner.plain(case, first=self._WATCH, step=step)
        build = block("def build()", self.runner.driver.construct("params", run.options))
        finish = f"""
results(optimizer, params)
{build}
watched(build)
return {{f"the number of changes to the {{x}}": torch.tensor(int(x in changed)) for x in settings()}}
"""
        return Experiment(case, run.but(finish=finish))


class KeepsStorage(_OfProtocol):
    """Flat buffers, tied views and captured graphs all hold on to a parameter's memory."""

    fault = "the step rebinds a parameter's .data, so a view or flat buffer that shares its memory goes stale"
    feature = "rebinds-data"

    def cases(self) -> Iterable[InputCase]:
        source = self.source
        return [*source.cross(source.few_options), *source.cross([{}], [source.half("bfloat16")])]

    def experiment(self, case: InputCase) -> Experiment | None:
        views = block("if step == 0", "views = [p.detach() for p in params]")
        stale = "sum(not torch.allclose(v.double(), p.double(), 0, 0, True) for v, p in zip(views, params))"
        finish = counting("parameters that differ from a view of them", stale)
        return Experiment(case, self.runner.plain(case, before=views, finish=finish))


class FollowsData(_OfProtocol):
    """`model.to()` and offloading give a parameter new memory."""

    fault = "after a parameter's .data is replaced by a copy, the step differs: it still uses the old memory"
    sparing = False
    feature = "new-data"
    doing = "a step after a parameter's .data is replaced"

    def experiment(self, case: InputCase) -> Experiment | None:
        move = block("for p in params", "old.append(p.data)", "p.data = p.data.clone()")
        before = block(f"if step == {self.runner.driver.delay + 1}", move)
        actual = self.runner.plain(case, "with .data replaced after a step", first="old = []", before=before)
        return Experiment(case, actual, self.runner.plain(case), PARAMETERS)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        finish = counting("", "sum(v.data_ptr() != p.data_ptr() for v, p in zip(views, params))")
        run = self.runner.plain(case, first="views = [p.detach() for p in params]", finish=finish)
        if self.runner.differs(Experiment(case, run)):
            return Explanation("trait", "it keeps the parameters in memory of its own")
        return None


class ChangedFromOutside(_OfProtocol):
    """Pruning, clipping and loading weights all write to a parameter between steps. A rule that works from
    its own copy of the weights overwrites that by design."""

    fault = "the step undoes a change made to a parameter between steps, which another back end keeps"
    feature = "outside-change"

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross([{}], [self.base.but(steps=2), self.source.half("bfloat16")])

    def experiment(self, case: InputCase) -> Experiment | None:
        change = block("if step == len(gradients) - 1", "params[0].detach().mul_(-3)")
        changed = self.runner.plain(case, "with parameter 0 changed before the last step", before=change)
        return Experiment(case, changed, self.runner.plain(case, "without the change"), must_differ=True)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        if all(self.runner.differs(self.experiment(case.but(backend=x))) for x in self.source.backends):
            return Explanation("trait", "it overwrites changes that are made to a parameter between steps")
        return None
