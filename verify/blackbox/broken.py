"""Decides whether a subject that could not be made to move is at fault, or only beyond the set-up."""

import inspect
import math
import re
from collections.abc import Sequence
from dataclasses import replace

from torch.optim import Optimizer

from truestep.verify.blackbox import entries
from truestep.verify.blackbox.case import InputCase, Shape
from truestep.verify.blackbox.execution import Completed, Raised
from truestep.verify.blackbox.experiments import PARAMETERS, Differed, ExperimentRunner
from truestep.verify.blackbox.program import Experiment, TrainingRun
from truestep.verify.blackbox.required_keys import source_of
from truestep.verify.core.build import Builder
from truestep.verify.core.results import Finding
from truestep.verify.core.signature import GROUP

_SPECIAL_SHAPES: tuple[tuple[Shape, ...], ...] = (((2, 3), (4, 2)), ((4, 2), (2, 3)), ((4, 3, 2, 2),) * 2)
"""The factors of a low-rank product in either order, and convolutions. A class may be only for those."""
_MACHINE = re.compile(
    r"cuda|\b[gtxn]pu|\bxla|\bmps\b|nccl|triton|process.?group|distributed|compiler|DTensor|allocate",
    re.IGNORECASE,
)
_WANTS = {
    "closure": re.compile(r"closure|\bloss\b", re.IGNORECASE),
    "graph": re.compile(r"grad_fn|create_graph"),
    "sparse": re.compile(r"sparse", re.IGNORECASE),
}
"""How an error shows that the step is to be driven in another way."""


def fault(
    builder: Builder, runners: Sequence[ExperimentRunner], case: InputCase, wait: int
) -> Finding | None:
    """`runners` has one for each way to drive it, and `wait` is for how many steps it has stood still."""
    by_need = {runner.driver.needs: runner for runner in runners}
    runner = runners[0]
    for need, sign in _WANTS.items():
        if isinstance(ran := runner.run(case), Raised) and sign.search(f"{ran.message} {ran.line}"):
            runner = by_need.get(need, runner)  # type: ignore[call-overload]
    if any(_moves(runner, case.but(shapes=shapes)) for shapes in _SPECIAL_SHAPES):
        return None
    if isinstance(ran := runner.run(case), Raised):
        return _raising(runner, case, ran) if _is_mistake(builder, runner, ran) else None
    if _is_guessed(builder, runner) or _has_unused_methods(builder):
        return None
    return _not_finite(runner, case) or _standing_still(builder, runner, case.but(steps=wait))


def beyond_set_up(runner: ExperimentRunner, case: InputCase, error: Raised) -> Finding | None:
    """A fault that another way to drive the step could only hide: one of a kernel, or that of a step which
    has done its work and cannot return."""
    if error.kernel_fault:
        return _raising(runner, case, error)
    unbound = error.message.startswith("UnboundLocalError") and re.fullmatch(r"return \w+", error.line)
    return _raising(runner, case, error) if unbound and runner.driver.needs == "gradients" else None


def _moves(runner: ExperimentRunner, case: InputCase) -> bool:
    ran = runner.run(case)
    return (
        isinstance(ran, Completed) and runner.moved(case, ran) and all(p.isfinite().all() for p in ran.params)
    )


def _is_mistake(builder: Builder, runner: ExperimentRunner, error: Raised) -> bool:
    text = f"{error.message} {error.line}"
    if error.refusal or not error.in_subject or _MACHINE.search(text) or error.line.startswith("assert"):
        return False
    if error.in_constructor and builder.factory:
        return False
    kind = error.message.partition(":")[0]
    if kind == "NameError":  # It may be one that an optional import would have bound.
        name = re.findall(r"'(\w+)'", error.message)[0]
        module = inspect.getmodule(builder.cls)
        return not (module and re.search(rf"\bimport\b.*\b{name}\b", inspect.getsource(module)))
    if kind == "UnboundLocalError":
        return not _has_guessed_values(builder, runner)
    if kind in ("AttributeError", "KeyError") or "NoneType" in error.message:
        if _has_unused_methods(builder):
            return False
        own = re.search(rf"'{builder.target.name}' object has no attribute '(\w+)'", error.message)
        if own:  # A base class may leave it to its subclasses.
            return not any(own[1] in vars(x) for x in _subclasses(builder))
    if runner.signature.takes == "optimizer" and not error.in_constructor and kind != "AttributeError":
        return not _has_guessed_values(builder, runner)
    return not _is_guessed(builder, runner)


def _is_guessed(builder: Builder, runner: ExperimentRunner) -> bool:
    """Whether something that it was built from may not be what it wants."""
    first = next(iter(inspect.signature(builder.cls).parameters), "")
    plain = runner.signature.takes == "params" and re.search("param|args|weights", first)
    return not (plain or builder.factory) or _has_guessed_values(builder, runner)


def _has_guessed_values(builder: Builder, runner: ExperimentRunner) -> bool:
    signature = runner.signature

    def is_valid(name: str, value: object) -> bool:
        if name in builder.fixed:  # A string or a value of another type may be the user's slip.
            return type(value) is type(signature.defaults.get(name)) and not isinstance(value, str)
        return name == "lr" or (name.startswith(GROUP) and name in signature.options)

    return not all(is_valid(name, value) for name, value in signature.given.items())


def _has_unused_methods(builder: Builder) -> bool:
    """Whether it has a public method that it never calls. Its users may have to, before a step."""
    source = source_of(builder.cls)
    for owner in getattr(builder.cls, "__mro__", ()):
        for name, member in vars(owner).items():
            usual = name[0] == "_" or name in ("train", "eval") or hasattr(Optimizer, name)
            if inspect.isfunction(member) and not usual and not re.search(rf"\.{name}\b", source):
                return True
        if "step" in vars(owner):
            break
    return False


def _subclasses(builder: Builder) -> list[type]:
    return builder.cls.__subclasses__() if inspect.isclass(builder.cls) else []


def _raising(runner: ExperimentRunner, case: InputCase, error: Raised) -> Finding:
    def fails(smaller: InputCase) -> bool:
        ran = runner.run(smaller)
        return isinstance(ran, Raised) and ran.place == error.place

    cases = (
        case.but(steps=n + 1, shapes=x) for n in range(case.steps) for x in (case.shapes[:1], case.shapes)
    )
    case = next(filter(fails, cases), case)
    ran = runner.run(case)
    doing = "the constructor" if error.in_constructor else "the step"
    experiment = Experiment(case, runner.plain(case))
    return entries.raising(
        runner, "runs", doing, experiment, ran if isinstance(ran, Raised) else error, frozenset()
    )


def _not_finite(runner: ExperimentRunner, case: InputCase) -> Finding | None:
    """Only within two steps, since later a rate that is too large could be the cause."""
    for short in (case.but(steps=1), case.but(steps=2)):
        experiment = Experiment(short, runner.plain(short), only=PARAMETERS, must_be_finite=True)
        if isinstance(outcome := runner.judge(experiment), Differed):
            wrong = "ordinary gradients make a parameter NaN or infinite at once"
            return entries.differing(runner, "finite", wrong, experiment, outcome, frozenset())
    return None


def _standing_still(builder: Builder, runner: ExperimentRunner, case: InputCase) -> Finding | None:
    """Not if it may be waiting for a later step or a larger tensor, or is a base for other classes."""
    settings = {**runner.signature.defaults, **runner.signature.given}
    counts = [x for x in settings.values() if type(x) is int and x >= case.steps]
    if counts or not settings.get("lr", 1) or any("step" in vars(x) for x in _subclasses(builder)):
        return None
    for tried in (case.but(size=2.0**-20), case.but(shapes=((64, 64),), steps=2)):
        if not isinstance(ran := runner.run(tried), Completed) or runner.moved(tried, ran):
            return None
    still = TrainingRun("before the first step", {}, body="return results(None, starts)")
    experiment = Experiment(case, runner.plain(case), still, PARAMETERS, must_differ=True)
    unchanged = Differed("parameter 0", "", math.nan, math.nan, 0.0, 0.0)
    experiment = experiment.but(actual=replace(experiment.actual, about=f"after {case.steps} steps"))
    return entries.differing(
        runner, "runs", "the step never changes a parameter", experiment, unchanged, frozenset()
    )
