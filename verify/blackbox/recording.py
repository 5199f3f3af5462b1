"""Records how a subject steps, and later says what has changed. Both run in a worker process."""

import json
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from truestep.verify.blackbox import program
from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.cases import CaseSource
from truestep.verify.blackbox.execution import Completed
from truestep.verify.blackbox.experiments import PARAMETERS, Crashed, Differed, ExperimentRunner
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.runner import Announce
from truestep.verify.blackbox.setup import Untestable, open_runner
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.literals import Code, keywords
from truestep.verify.core.request import Request
from truestep.verify.core.targets import Target

FORMAT = 1
STEPS = 13
_NO_RUN = f"no run of {STEPS} steps ended with finite parameters"

Tell = Callable[[dict[str, Any]], None]


def record(target: Target, request: Request, tell: Tell, announce: Announce) -> None:
    """Tells the updates after a few steps, with the defaults, on each path and with each option."""
    warnings.simplefilter("ignore")
    try:
        runner, base = open_runner(target, request, announce)
    except Untestable as reason:
        tell({"untested": str(reason)})
        return
    cases, base = CaseSource(runner, base, thorough=False), base.but(steps=STEPS)
    given = {name: x for name, x in runner.signature.given.items() if not isinstance(x, Code)}
    starts, runs = runner.inputs(base)[0], []
    for options in [
        *cases.single_options,
        *(runner.signature.paths[path] for path in cases.backends if path),
    ]:
        ran = runner.run(base, runner.plain(base, options={**runner.options(base), **options}))
        if isinstance(ran, Completed) and all(p.isfinite().all() for p in ran.params):
            updates = [(p.detach() - x).flatten().tolist() for p, x in zip(ran.params, starts, strict=True)]
            runs.append(
                {"options": options, "updates": [[float(f"{x:.6g}") for x in row] for row in updates]}
            )
    if not runs:
        tell({"untested": _NO_RUN})
        return
    setting = {
        "shapes": base.shapes,
        "delay": runner.driver.delay,
        "size": runner.driver.size,
        "given": given,
    }
    tell({**setting, "inputs": _checksum(runner, base), "defaults": _defaults(runner), "runs": runs})


def compare(target: Target, request: Request, old: Mapping[str, Any], tell: Tell, announce: Announce) -> None:
    """Tells the changes: for each run that has one, its size as a share of the recorded update."""
    warnings.simplefilter("ignore")
    try:
        runner, _ = open_runner(target, request, announce)
    except Untestable as reason:
        tell({"changes": [{"what": f"it can no longer be tested: {reason}", "share": None}]})
        return
    runner = ExperimentRunner(
        runner.executor,
        runner.signature,
        replace(runner.driver, delay=old["delay"], size=old["size"]),
        announce,
    )
    case = InputCase(tuple(map(tuple, old["shapes"])), STEPS)
    if not math.isclose(_checksum(runner, case), old["inputs"], rel_tol=1e-5):
        raise CannotRun(
            "This torch draws other random inputs than the one that made the record. Record again."
        )
    changes: list[dict[str, Any]] = []
    for run in old["runs"]:
        ends = [
            x.double() + torch.tensor(row).view(x.shape).to(x.device)
            for x, row in zip(runner.inputs(case)[0], run["updates"], strict=True)
        ]
        own = {
            name: tuple(x) if isinstance(x, list) else x
            for name, x in {**old["given"], **run["options"]}.items()
        }
        actual = runner.plain(case, options={**runner.options(case), **own})
        expected = program.constants("As recorded.", [end.tolist() for end in ends])
        outcome = runner.judge(Experiment(case, actual, expected, PARAMETERS))
        what = keywords(run["options"]) or "default options"
        if isinstance(outcome, Crashed):
            changes.append({"what": f"{what}: raises {outcome.error.message}", "share": None})
        elif isinstance(outcome, Differed):
            share = outcome.gap / outcome.scale if outcome.scale else math.inf
            changes.append({"what": what, "share": share if math.isfinite(share) else None})
    now = _defaults(runner)
    for name, value in old["defaults"].items():
        if now.get(name) != value:
            fate = f"now defaults to {now[name]}, not {value}" if name in now else "is gone"
            changes.append({"what": f"the option {name} {fate}", "share": None})
    tell({"changes": changes})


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


def read(path: Path) -> dict[str, Any]:
    """A record's contents. Its values are written into programs, so each is checked to be plain data."""
    try:
        found = json.loads(path.read_bytes())
    except OSError as error:
        raise CannotRun(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise CannotRun(f"{path} is not JSON: {error}.") from None
    if not isinstance(found, dict) or found.get("command") != "record":
        raise CannotRun(f"{path} was not written by `truestep record`.")
    if found.get("format") != FORMAT:
        raise CannotRun(
            f"{path} has format {found.get('format')!r}, and this release reads {FORMAT}. Upgrade truestep."
        )
    place = "its targets"
    try:
        found["targets"] = [Target.parse(text) for text in found["targets"]]
        for place, old in found["subjects"].items():
            if old.get("runs") == []:
                found["subjects"][place] = {"untested": _NO_RUN}
            elif "untested" not in old:
                _check(old)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"there is no {error}" if isinstance(error, KeyError) else error
        raise CannotRun(f"{path} is damaged at {place}: {cause}. Record again.") from None
    return found


def _check(old: Mapping[str, Any]) -> None:
    sizes = [math.prod(map(int.__index__, shape)) for shape in old["shapes"]]
    numbers = [old["size"], old["inputs"], int.__index__(old["delay"])]
    names = [*old["given"], *old["defaults"].keys()]
    for run in old["runs"]:
        if [len(row) for row in run["updates"]] != sizes:
            raise ValueError("the updates do not fit the shapes")
        numbers += [x for row in run["updates"] for x in row]
        names += run["options"].keys()
    if not all(map(math.isfinite, numbers)) or not all(map(str.isidentifier, names)):
        raise ValueError("a run, a number or a name is not valid")
