"""Finds out, by trying, how a subject can be built and stepped."""

import itertools
import typing
from collections.abc import Iterator
from dataclasses import asdict, replace

import torch

from truestep.verify.blackbox import tolerance
from truestep.verify.blackbox.case import InputCase, Shape
from truestep.verify.blackbox.execution import Completed, Executor, Raised
from truestep.verify.blackbox.experiments import ExperimentRunner
from truestep.verify.blackbox.program import Driver, Needs
from truestep.verify.blackbox.runner import Announce
from truestep.verify.core.build import Builder
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.request import Request
from truestep.verify.core.targets import Target

STEPS = 7
"""Past the first period of a lookahead, and RAdam's rectification."""

_SHAPES: tuple[tuple[Shape, ...], ...] = (((4, 3), (5,)), ((4, 3), (3, 5)), ((12,), (5,)))
_DELAYS = (0, 12, 40, 130)
_SIZES = (1.0, 2.0**-11, 2.0**-20)


class Untestable(Exception):
    """No way was found to make the subject move a parameter."""


def open_runner(target: Target, request: Request, announce: Announce) -> tuple[ExperimentRunner, InputCase]:
    """A runner for the subject, and the simplest case in which it moves. This changes torch's settings."""
    torch.compiler.set_stance("force_eager")  # A compiled step would compile again for every case.
    torch.use_deterministic_algorithms(True, warn_only=True)  # Uninitialised memory then reads as NaN.
    try:
        builder = Builder.load(target, request.fixed, request.factory)
    except CannotRun as error:
        raise Untestable(error) from None
    signature = builder.signature
    if obstacle := builder.obstacle(remedy="--set or --factory"):
        raise Untestable(obstacle)
    driver = Driver(**asdict(builder.recipe), device=request.device)
    executor = Executor()
    executor.load(driver.imports)

    first_error, ran_at_all = None, False
    needs = [x for x in typing.get_args(Needs) if x != "backward" or hasattr(builder.cls, "backward")]
    for attempt, runner in _attempts(
        ExperimentRunner(executor, signature, driver, announce), needs, announce
    ):
        case = attempt.but(seed=request.seed)
        ran = runner.first_run(case)
        if isinstance(ran, Raised):
            first_error = first_error or ran
            continue
        ran_at_all = True
        for delay, size in itertools.product(_DELAYS, _SIZES):
            tuned = ExperimentRunner(
                executor, runner.signature, replace(runner.driver, delay=delay, size=size), announce
            )
            ran = tuned.run(case.but(steps=2))
            if isinstance(ran, Completed) and _moves_clearly(tuned, case.but(steps=2), ran):
                tuned.first_differences = runner.first_differences
                return tuned, case
    if first_error and not ran_at_all:
        raise Untestable(f"no step could be taken: {first_error.message} (at {first_error.site})")
    raise Untestable(f"no parameter moved by a finite amount in {_DELAYS[-1]} steps")


def _attempts(
    runner: ExperimentRunner, kinds: list[Needs], announce: Announce
) -> Iterator[tuple[InputCase, ExperimentRunner]]:
    """Ways to drive it, the simplest first."""
    signature = runner.signature
    variants = [signature]
    if (
        "lr" in signature.given and "lr" in signature.defaults and "lr" in signature.options
    ):  # It may set its own.
        given = {key: value for key, value in signature.given.items() if key != "lr"}
        variants.append(replace(signature, given=given))
    variants += [  # Its simplest back end may be one that this machine lacks.
        replace(signature, paths={name: flags, **signature.paths})
        for name, flags in list(signature.paths.items())[1:]
    ]
    for variant, shapes, needs in itertools.product(variants, _SHAPES, kinds):
        yield (
            InputCase(shapes, STEPS),
            ExperimentRunner(runner.executor, variant, replace(runner.driver, needs=needs), announce),
        )


def _moves_clearly(runner: ExperimentRunner, case: InputCase, ran: Completed) -> bool:
    """Whether an error of a few percent in the update would stand clear of the parameter's rounding."""
    floor = 200 * tolerance.FLOAT32 * (case.steps + runner.driver.delay) * runner.driver.size
    updates = [(p.detach() - x).abs().max() for p, x in zip(ran.params, runner.inputs(case)[0], strict=True)]
    return all(update.isfinite() for update in updates) and bool(max(updates) > floor)
