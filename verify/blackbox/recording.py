"""Records how a subject steps, and later says what has changed. Both run in a worker process."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import torch

from truestep.verify import ptx
from truestep.verify.blackbox import program
from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.cases import CaseSource
from truestep.verify.blackbox.execution import Completed
from truestep.verify.blackbox.experiments import PARAMETERS, Crashed, Differed, ExperimentRunner
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.record_file import NO_FINITE_RUN, STEPS, NotRecorded, Recorded, RecordedRun
from truestep.verify.blackbox.runner import Announce
from truestep.verify.blackbox.setup import Untestable, open_runner
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.literals import Code, keywords
from truestep.verify.core.request import Request
from truestep.verify.core.targets import Target

Change: TypeAlias = dict[str, Any]
"""`what` has changed, and the change's size as a `share` of the recorded update, or None."""


@ptx.for_subjects_on("cpu", or_interpreting=True)
def record(
    target: Target, request: Request, tell: Callable[[Recorded | NotRecorded], None], announce: Announce
) -> None:
    """Tells the updates after a few steps, with the defaults, on each back end and with each option."""
    warnings.simplefilter("ignore")
    try:
        runner, base = open_runner(target, request, announce)
    except Untestable as reason:
        tell(NotRecorded(str(reason)))
        return
    source, case = CaseSource(runner, base, thorough=False), base.but(steps=STEPS)
    flags = [runner.signature.paths[backend] for backend in source.backends if backend]
    starts, runs = runner.inputs(case)[0], []
    storable = [x for x in source.single_options if not any(isinstance(y, Code) for y in x.values())]
    for options in [*storable, *flags]:
        ran = runner.run(case, runner.plain(case, options={**runner.options(case), **options}))
        if isinstance(ran, Completed) and all(p.isfinite().all() for p in ran.params):
            updates = [(p.detach() - x).flatten().tolist() for p, x in zip(ran.params, starts, strict=True)]
            runs.append(RecordedRun(options, [[float(f"{x:.6g}") for x in row] for row in updates]))
    if not runs:
        tell(NotRecorded(NO_FINITE_RUN))
        return
    # What --set gave is in the record as it was typed.
    given = {
        name: x
        for name, x in runner.signature.given.items()
        if name not in request.fixed and not isinstance(x, Code)
    }
    driver, checksum = runner.driver, _checksum(runner, case)
    tell(Recorded(case.shapes, driver.delay, driver.size, given, checksum, _defaults(runner), runs))


@ptx.for_subjects_on("cpu", or_interpreting=True)
def compare(
    target: Target, request: Request, old: Recorded, tell: Callable[[list[Change]], None], announce: Announce
) -> None:
    """Tells a change for each run that now ends differently, and for each default that has changed."""
    warnings.simplefilter("ignore")
    try:
        runner, _ = open_runner(target, request, announce)
    except Untestable as reason:
        tell([{"what": f"it can no longer be tested: {reason}", "share": None}])
        return
    driver = replace(runner.driver, delay=old.delay, size=old.size)
    # A wrapped optimizer gets what it got when the record was made, which may have been nothing.
    signature = runner.signature
    given = {name: x for name, x in signature.given.items() if name not in signature.forwarded}
    signature = replace(signature, given={**given, **request.fixed})
    runner = ExperimentRunner(runner.executor, signature, driver, announce)
    case = InputCase(old.shapes, STEPS)
    if not math.isclose(_checksum(runner, case), old.inputs, rel_tol=1e-5):
        raise CannotRun(
            "This torch draws different random inputs from the one that made the record. Record again."
        )
    changes: list[Change] = []
    for run in old.runs:
        ends = [
            x.double() + torch.tensor(row).view(x.shape).to(x.device)
            for x, row in zip(runner.inputs(case)[0], run.updates, strict=True)
        ]
        own = {
            name: tuple(x) if isinstance(x, list) else x for name, x in {**old.given, **run.options}.items()
        }
        actual = runner.plain(case, options={**runner.options(case), **own})
        expected = program.constants("as recorded", [end.tolist() for end in ends])
        outcome = runner.judge(Experiment(case, actual, expected, PARAMETERS))
        what = keywords(run.options) or "default options"
        if isinstance(outcome, Crashed):
            changes.append({"what": f"{what}: raises {outcome.error.message}", "share": None})
        elif isinstance(outcome, Differed):
            share = outcome.gap / outcome.scale if outcome.scale else math.inf
            changes.append({"what": what, "share": share if math.isfinite(share) else None})
    now = _defaults(runner)
    for name, value in old.defaults.items():
        if now.get(name) != value:
            fate = f"now defaults to {now[name]}, not {value}" if name in now else "is gone"
            changes.append({"what": f"the option {name} {fate}", "share": None})
    tell(changes)


def _checksum(runner: ExperimentRunner, case: InputCase) -> float:
    starts, gradients = runner.inputs(case)
    return float(sum(x.double().abs().sum() for x in (*starts, *gradients[-1]) if x is not None))


def _defaults(runner: ExperimentRunner) -> dict[str, str]:
    plain = (int, float, str, tuple, type(None))
    return {
        name: repr(float(x) if type(x) is int else x)
        for name, x in runner.signature.defaults.items()
        if isinstance(x, plain)
    }
