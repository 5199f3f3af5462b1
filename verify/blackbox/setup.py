"""Finds out, by trying, how a subject can be built and stepped."""

import inspect
import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from truestep.verify.blackbox import broken, required_keys, tolerance
from truestep.verify.blackbox.case import InputCase, Shape
from truestep.verify.blackbox.execution import Completed, Executor, Raised
from truestep.verify.blackbox.experiments import ExperimentRunner
from truestep.verify.blackbox.program import Driver
from truestep.verify.blackbox.runner import Announce
from truestep.verify.core import targets
from truestep.verify.core.build import Builder
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.request import Request
from truestep.verify.core.results import Finding
from truestep.verify.core.signature import BASE_CLASS, BASE_INSTANCE, GROUP, Signature, near
from truestep.verify.core.targets import Target

STEPS = 7
"""Past the first period of a lookahead, and RAdam's rectification."""

_SHAPES: tuple[tuple[Shape, ...], ...] = (((4, 3), (5,)), ((4, 3), (3, 5)), ((12,), (5,)))
_ONE_GROUP = '[{"params": params}]'
_DELAYS = (0, 12, 40, 130)
_SIZES = (1.0, 2.0**-11, 2.0**-20)
_MOST_WAYS = 16
"""To build one subject."""


class Untestable(Exception):
    """No way was found to make the subject move a parameter."""

    def __init__(self, reason: object, fault: Finding | None = None) -> None:
        super().__init__(reason)
        self.finding = fault or Finding("untested", "runs", f"It cannot be tested: {reason}")


@dataclass
class _Way:
    """A way to build the subject, and what came of it."""

    builder: Builder
    signature: Signature
    driver: Driver
    errors: list[Raised] = field(default_factory=list)
    ran: bool = False

    def but(self, **changes: Any) -> "_Way":
        return replace(self, errors=[], ran=False, **changes)


def open_runner(target: Target, request: Request, announce: Announce) -> tuple[ExperimentRunner, InputCase]:
    """A runner for the subject, and the simplest case in which it moves. This changes torch's settings."""
    torch.compiler.set_stance("force_eager")  # A compiled step would compile again for every case.
    torch.use_deterministic_algorithms(True, warn_only=True)  # Uninitialised memory then reads as NaN.
    try:
        builder = Builder.load(target, request.fixed, request.factory)
    except CannotRun as error:
        raise Untestable(error) from None
    if obstacle := builder.obstacle(remedy="--set or --factory"):
        raise Untestable(obstacle)
    ways = [_Way(builder, builder.signature, Driver(**asdict(builder.recipe), device=request.device))]
    search = _Search(Executor(), announce, request.seed)
    search.executor.load(ways[0].driver.imports)
    for way in itertools.islice(ways, _MOST_WAYS):  # The list grows with what the errors suggest.
        if found := search.moving(way):
            return found
        ways += _other_ways(way, first=way is ways[0])
    raise search.failure(ways[:_MOST_WAYS])


@dataclass(frozen=True)
class _Search:
    executor: Executor
    announce: Announce
    seed: int

    def runner(self, signature: Signature, driver: Driver) -> ExperimentRunner:
        return ExperimentRunner(self.executor, signature, driver, self.announce)

    def moving(self, way: _Way) -> tuple[ExperimentRunner, InputCase] | None:
        """Tries the ways to drive it, the simplest first."""
        for signature, shapes, driver in itertools.product(_variants(way.signature), _SHAPES, _drivers(way)):
            runner, case = self.runner(signature, driver), InputCase(shapes, STEPS, seed=self.seed)
            if isinstance(ran := runner.first_run(case), Raised):
                way.errors.append(ran)
                if fault := broken.beyond_set_up(runner, case, ran):
                    raise Untestable(ran.message, fault)
                continue
            way.ran = True
            for delay, size in itertools.product(_DELAYS, _SIZES):
                tuned = self.runner(signature, replace(driver, delay=delay, size=size))
                ran = tuned.run(case.but(steps=2))
                if isinstance(ran, Completed) and _moves_clearly(tuned, case.but(steps=2), ran):
                    tuned = self._with_groups(way.builder, tuned, case.but(steps=1), ran.optimizer)
                    tuned.first_differences = runner.first_differences
                    return tuned, case
        return None

    def _with_groups(
        self, builder: Builder, runner: ExperimentRunner, case: InputCase, optimizer: object
    ) -> ExperimentRunner:
        """The runner, with a driver that can give it parameter groups, or that says it takes none."""
        signature, driver = runner.signature, runner.driver
        if signature.takes in ("params", "groups"):
            return runner

        def runs(driver: Driver, **changes: Any) -> bool:
            return isinstance(
                self.runner(signature, driver).run(case, runner.plain(case, **changes)), Completed
            )

        is_model = signature.takes in ("model", "layers") and not builder.factory
        builds = [driver, replace(driver, build=builder.dividing_build)] if builder.factory else [driver]
        for each in builds if hasattr(optimizer, "param_groups") else ():
            if self._passes_groups(runner, each, case) if is_model else runs(each, groups=_ONE_GROUP):
                adding = replace(each, add=builder.factory_add)
                # To a stand-in, so that a fault of its own add_param_group is left to be found.
                probe = "optimizer.add_param_group = id\n" + adding.add_group("params", runner.options(case))
                by_factory = builder.factory and runs(adding, after=probe)
                return self.runner(signature, adding if by_factory else each)
        return self.runner(signature, replace(driver, takes_groups=False))

    def _passes_groups(self, runner: ExperimentRunner, driver: Driver, case: InputCase) -> bool:
        """A model that is made of groups may be accepted, while the parameters come from another argument."""
        marked = runner.plain(case, groups='[{"params": params, "marked": True}]')
        ran = self.runner(runner.signature, driver).run(case, marked)
        return isinstance(ran, Completed) and any("marked" in group for group in ran.optimizer.param_groups)

    def failure(self, ways: list[_Way]) -> Untestable:
        """It is judged with the keys that it asked for, and otherwise as its signature suggests."""
        way = max(ways, key=lambda x: sum(name.startswith(GROUP) for name in x.signature.given))
        reason = f"no parameter moved by a finite amount in {_DELAYS[-1]} steps"
        if not way.ran:
            reason = f"no step could be taken: {way.errors[0].message} (at {way.errors[0].site})"
        if self.executor.not_emulated:
            return Untestable(next(iter(self.executor.not_emulated)))
        case = InputCase(_SHAPES[1], STEPS, seed=self.seed)
        faults = [
            broken.fault(way.builder, [self.runner(x, y) for y in _drivers(way)], case, _DELAYS[-1])
            for x in _variants(way.signature)
            if x.paths is way.signature.paths
        ]
        return Untestable(reason, faults[0] if all(faults) else None)


def _variants(signature: Signature) -> list[Signature]:
    variants = [signature]
    has_default = "lr" in signature.defaults or signature.forwarded
    if "lr" in signature.given and "lr" in signature.options and has_default:  # It may set its own.
        given = {key: value for key, value in signature.given.items() if key != "lr"}
        options = {key: x for key, x in signature.options.items() if key not in signature.forwarded}
        variants.append(replace(signature, given=given, options=options))
    return (
        variants
        + [  # Its simplest back end may be one that this machine lacks.
            replace(signature, paths={name: flags, **signature.paths})
            for name, flags in list(signature.paths.items())[1:]
        ]
    )


def _drivers(way: _Way) -> list[Driver]:
    cls, driver = way.builder.cls, way.driver
    drivers = [replace(driver, needs="backward")] if hasattr(cls, "backward") else []
    drivers += [replace(driver, needs=needs) for needs in ("gradients", "closure", "graph", "sparse")]
    own_steps = ["pass"] if "_hook(" in required_keys.source_of(cls) else []  # It steps in the backward pass.
    if pair := targets.phases(cls):
        own_steps.append(f"optimizer.{pair[0]}(); closure(); optimizer.{pair[1]}()")
    if callable(step := getattr(cls, "step", None)) and "loss" in inspect.signature(step).parameters:
        own_steps.append("optimizer.step(loss=closure())")
    own = [replace(driver, needs="own-step", own_step=x) for x in own_steps]
    return [*drivers, *own]


def _other_ways(way: _Way, *, first: bool) -> Iterator[_Way]:
    """What else to try, after this way has failed."""
    builder, signature = way.builder, way.signature
    for keyed in required_keys.supplied(builder.cls, signature, way.errors):
        yield way.but(signature=keyed)
    if not first:
        return
    if any("train" in error.line for error in way.errors) and way.driver.train_mode:
        yield way.but(driver=replace(way.driver, train_mode=""))  # A wrapper whose optimizer has no modes.
    for name in [name for name, value in signature.given.items() if value is BASE_CLASS]:
        plain = _variants(signature)[1] if signature.forwarded and "lr" in signature.options else signature
        yield way.but(signature=replace(plain.giving(name, BASE_INSTANCE, (), certain=False), forwarded=()))
    for takes in _other_first_arguments(way):
        other = replace(builder, takes=takes)
        yield way.but(
            builder=other, signature=other.signature, driver=replace(way.driver, **asdict(other.recipe))
        )
    refusals = " ".join(error.message for error in way.errors if error.refusal).lower()
    for name, option in signature.options.items():  # It may refuse its own default, as of no momentum.
        if name.lower() in refusals.replace(" ", "_") and name not in signature.given:
            value = option.values[0]
            others = near(value) if isinstance(value, float) and value else ()
            yield way.but(signature=signature.giving(name, value, others, certain=option.certain))


def _other_first_arguments(way: _Way) -> list[str]:
    if way.builder.factory:
        return []
    if way.signature.takes == "model":
        return ["layers"]
    refused = all(error.in_constructor and not error.unsupported for error in way.errors)
    # A constructor may only store what it is given, and a later call find that it is a list.
    found_later = any("'list' object has no attribute" in error.message for error in way.errors)
    if way.ran or not (refused or found_later):
        return []
    return [
        x for x in ("params", "groups", "named", "model", "layers", "optimizer") if x != way.signature.takes
    ]


def _moves_clearly(runner: ExperimentRunner, case: InputCase, ran: Completed) -> bool:
    """Whether an error of a few percent in the update would stand clear of the parameter's rounding."""
    floor = 200 * tolerance.FLOAT32 * (case.steps + runner.driver.delay) * runner.driver.size
    updates = [(p.detach() - x).abs().max() for p, x in zip(ran.params, runner.inputs(case)[0], strict=True)]
    return all(update.isfinite() for update in updates) and bool(max(updates) > floor)
