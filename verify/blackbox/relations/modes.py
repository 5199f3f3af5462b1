"""Optimizers with `train()` and `eval()`, which swap other weights in for evaluation."""

from collections.abc import Iterable
from dataclasses import replace

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.execution import Completed, Raised
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment, block
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.relations.training import LOAD, SAVE, Resume, rebuilding

_RESULTS = "return results(optimizer, params)"


class _OfModes(Relation):
    name = "modes"
    sparing = True
    feature = "eval"

    def inapplicable(self) -> str | None:
        has_both = all(callable(getattr(self.optimizer, name, None)) for name in ("train", "eval"))
        return None if has_both else "it has no train() and eval()"

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross(self.source.all_options)

    def excuses(self, case: InputCase, error: Raised) -> bool:
        return error.unsupported


class RoundTrip(_OfModes):
    fault = "calling eval() and then train() changes the training that follows"
    doing = "eval() and then train()"

    def cases(self) -> Iterable[InputCase]:
        source = self.source
        yield from source.cross(source.all_options, [self.base.but(at=3)])
        yield from source.cross(source.few_options, [self.base, source.missing_gradients.frozen.but(at=3)])

    def experiment(self, case: InputCase) -> Experiment | None:
        at = self.step_of(case)
        switch = block(f"if step == {at}", "optimizer.eval()", "optimizer.train()")
        actual = self.runner.plain(case, f"with eval() and train() after step {at}", before=switch)
        return Experiment(case, actual, self.runner.plain(case, "without them"), PARAMETERS)


class EvalTwice(_OfModes):
    fault = "a second eval() changes the parameters again"
    doing = "a second eval()"
    once, again = "optimizer.eval()", "optimizer.eval()"

    def experiment(self, case: InputCase) -> Experiment | None:
        expected = self.runner.plain(case, "after one call", finish=f"{self.once}\n{_RESULTS}")
        actual = expected.but(about="after two calls", finish=f"{self.once}\n{self.again}\n{_RESULTS}")
        return Experiment(case, actual, expected, PARAMETERS)


class TrainTwice(EvalTwice):
    fault = "train() changes the parameters although it is in training mode already"
    doing = "a second train()"
    once, again = "optimizer.eval()\noptimizer.train()", "optimizer.train()"


class SavedInEval(_OfModes):
    fault = "training that resumes from a checkpoint saved after eval() differs from uninterrupted training"
    doing = "resuming from a checkpoint saved after eval()"

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross(self.source.few_options, [self.base.but(at=3)])

    def experiment(self, case: InputCase) -> Experiment | None:
        usual = self.runner.plain(case, "in uninterrupted training")
        at = case.at + self.runner.driver.delay
        rebuilt = rebuilding(self.runner, usual, driver=replace(self.runner.driver, train_mode=""))
        resume = block(f"if step == {at}", "optimizer.eval()", SAVE, rebuilt, LOAD, "optimizer.train()")
        actual = usual.but(about=f"resumed after step {at}, with train() after loading", before=resume)
        return Experiment(case, actual, usual, PARAMETERS)

    def applies(self, case: InputCase) -> bool:
        return self.runner.agrees(Resume(self.source, self.request).experiment(case))


class EvalSwaps(_OfModes):
    """Both methods may be there only for trainers that call them. So an `eval()` that does nothing is a
    fault only where something shows that there are other weights."""

    fault = "eval() leaves the training weights in place, although train() or an inner optimizer swaps them"
    doing = "eval()"

    _WRAPPED = """
for inner in vars(optimizer).values():
    if isinstance(inner, torch.optim.Optimizer) and not hasattr(inner, "eval"):
        inner.train, inner.eval = lambda: None, lambda: params[0].detach().add_(1)  # As if it had modes.
"""

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross([{}])

    def experiment(self, case: InputCase) -> Experiment | None:
        if case.steps < self.base.steps:
            return None  # After one step, an average is the weights themselves.
        wrapped = self._WRAPPED if self.runner.signature.takes == "optimizer" else ""
        actual = self.runner.plain(case, "after eval()", finish=f"{wrapped}optimizer.eval()\n{_RESULTS}")
        return Experiment(case, actual, self.runner.plain(case, "before it"), must_differ=True)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        if self._wraps_and_has_no_modes_itself(case) or self._swaps_elsewhere(case):
            return None
        return Explanation("trait", "eval() leaves the parameters as they are")

    def _shows(self, case: InputCase, finish: str) -> bool:
        ran = self.runner.run(case, self.runner.plain(case, finish=finish))
        return isinstance(ran, Completed) and bool(ran.results["shown"])

    def _wraps_and_has_no_modes_itself(self, case: InputCase) -> bool:
        finish = """
before = repr([vars(optimizer), optimizer.param_groups])
optimizer.eval()
return {"shown": torch.tensor(before == repr([vars(optimizer), optimizer.param_groups]))}
"""
        return self.runner.signature.takes == "optimizer" and self._shows(case, finish)

    def _swaps_elsewhere(self, case: InputCase) -> bool:
        """Whether train() or an inner eval() writes to the parameters, even the values that they have."""
        finish = """
optimizer.eval()
for p in params:
    p.detach().add_(1)
weights = [p.detach().clone() for p in params]
optimizer.train()
for inner in vars(optimizer).values():
    if isinstance(inner, torch.optim.Optimizer) and hasattr(inner, "eval"):
        inner.eval()
for group in optimizer.param_groups:  # A mode that train() sets and eval() has failed to clear.
    for holder in (group, vars(optimizer)):
        holder.update({key: False for key, x in holder.items() if "train" in key and x is True})
optimizer.train()
return {"shown": torch.tensor(not all(map(torch.equal, params, weights)))}
"""
        return self._shows(case, finish)
