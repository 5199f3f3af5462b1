"""Runs the checks of a built-in optimizer against its references.

Reproducers that users have stored import `reproduce` from here.
"""

import dataclasses
import functools
import importlib.util
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from truestep.verify import report
from truestep.verify.core.devices import NO_TRITON
from truestep.verify.core.errors import Violation
from truestep.verify.core.evidence import Evidence
from truestep.verify.core.hypothesis_runner import Failure, Search
from truestep.verify.core.request import Request
from truestep.verify.core.results import Finding, Result
from truestep.verify.core.tasks import OWN_ALLOWANCE, Task
from truestep.verify.core.worker import Ended, Limits
from truestep.verify.optim import machine_code, outcomes, registry
from truestep.verify.optim.checks import JUDGES, PROPERTIES, Check, Claim, checks_for
from truestep.verify.optim.outcomes import Outcome
from truestep.verify.optim.properties import Recording
from truestep.verify.optim.registry import Entry
from truestep.verify.optim.subject import Subject
from truestep.verify.ptx import NotEmulated
from truestep.verify.scenario import Scenario


def task(entry: Entry, request: Request, *, alone: bool = False) -> Task:
    """`alone` is whether the class gets no black-box checks beside these."""
    checks = list(checks_for(entry, request.device, request.depth))
    names = tuple(dict.fromkeys(check.claim.property for check in checks))
    empty = Result(
        entry.target, "its oracle and torch.optim" if entry.peer else "its oracle", properties=names
    )
    if alone:
        empty.paths = list(dict.fromkeys(check.claim.subject.backend for check in checks))
        note = "The black-box properties were left out. `truestep verify` checks them"
        empty.findings.append(Finding("untested", names[0], note))
    return Task(
        empty, functools.partial(_examine, empty, request), _death, OWN_ALLOWANCE, machine_code.warm_up
    )


def _examine(
    result: Result, request: Request, tell: Callable[[Result], None], announce: Callable[[Any], None]
) -> None:
    checks = list(checks_for(registry.find(result.target), request.device, request.depth))
    found = run_all(checks, request.seed, announce)
    for _, alike in itertools.groupby(checks, lambda check: check.claim.property):
        outcomes.add(result, [next(found) for _ in alike])
        result.finished = len(result.tallies) == len(result.properties)
        tell(result)


def _death(death: Ended, limits: Limits) -> Finding:
    what, attempt = death.death, death.attempt
    if attempt is None:
        return Finding("fault", "oracle", f"It {what}", ("fatal",))
    claim, scenario = attempt
    violation = Violation(f"it {what}", "the step returns", f"it {what}")
    return outcomes.fault(claim, Failure(scenario, violation), "fatal", claim.subject.backend)


def run_all(
    checks: Sequence[Check], seed: int = 0, announce: Callable[[Any], None] = lambda attempt: None
) -> Iterator[Outcome]:
    """Each check tries its fixed scenarios and then the drawn ones. The same seed draws the same.

    A scenario that several checks have is recorded once.
    """
    uses = Counter(
        _key(check.claim, dataclasses.replace(scenario, seed=seed))
        for check in checks
        for scenario in check.fixed
        if check.claim.property in JUDGES
    )
    shared: dict[str, Recording | None] = {key: None for key, count in uses.items() if count > 1}

    def test(claim: Claim, scenario: Scenario, evidence: Evidence) -> None:
        announce((claim, scenario))
        _test(claim, scenario, evidence, shared)

    for check in checks:
        claim = check.claim
        if claim.subject.backend == "fused-triton" and importlib.util.find_spec("triton") is None:
            yield Outcome(claim, Evidence(), unavailable=NO_TRITON)
            continue
        try:
            yield _searched(check, Search(functools.partial(test, claim)), seed)
        except NotEmulated as error:
            yield Outcome(claim, Evidence(), unavailable=str(error))


def _searched(check: Check, search: Search[Scenario], seed: int) -> Outcome:
    for scenario in check.fixed:
        if search.fails(seeded := dataclasses.replace(scenario, seed=seed)):
            _reduce(search, seeded, simplify=check.claim.property in (*JUDGES, "capturable"))
            break
    if check.drawn is not None:
        search.draw(check.drawn, check.examples, f"{seed} {check.claim}")
    return Outcome(check.claim, search.evidence, search.failure)


def run(check: Check, seed: int = 0) -> Outcome:
    return next(run_all([check], seed))


def reproduce(target: str, backend: str, device: str, name: str, scenario: Scenario) -> int:
    """Check one property on one scenario. Returns an exit status."""
    claim = Claim(Subject(registry.find(target), backend, device), name)
    return report.reproduce(functools.partial(_test, shared={}), claim, scenario)


def _key(claim: Claim, scenario: Scenario) -> str:
    return f"{claim.subject} {scenario}"


def _test(claim: Claim, scenario: Scenario, evidence: Evidence, shared: dict[str, Recording | None]) -> None:
    if claim.property in PROPERTIES:
        PROPERTIES[claim.property](claim.subject, scenario, evidence)
    elif (key := _key(claim, scenario)) in shared:
        recording = shared[key] = shared[key] or Recording(claim.subject, scenario)
        JUDGES[claim.property](recording, evidence)
    else:
        recording = Recording(claim.subject, scenario, checkpoints=claim.property != "oracle")
        JUDGES[claim.property](recording, evidence)


def _reduce(search: Search[Scenario], scenario: Scenario, *, simplify: bool) -> None:
    """Hypothesis cannot shrink a fixed scenario that failed, so drop what tensors and steps can go.

    With `simplify`, drop options and elements too.
    """
    width = len(scenario.params)
    while width := width // 2:
        for start in reversed(range(0, len(scenario.params), width)):
            kept = scenario.params[:start] + scenario.params[start + width :]
            if kept and search.fails(smaller := dataclasses.replace(scenario, params=kept)):
                scenario = smaller
    for steps in range(1, scenario.steps):
        if search.fails(smaller := dataclasses.replace(scenario, steps=steps)):
            scenario = smaller
            break
    while simplify and (simpler := next(filter(search.fails, _simpler(scenario)), None)):
        scenario = simpler


def _simpler(scenario: Scenario) -> Iterator[Scenario]:
    """The scenario with one option fewer, or with one tensor cut short."""
    for index in sorted({param.group for param in scenario.params}):
        options = scenario.groups[index]
        for name in options:
            if not (name == "momentum" and options.get("nesterov")):  # That would not be valid.
                groups = list(scenario.groups)
                groups[index] = {key: value for key, value in options.items() if key != name}
                yield dataclasses.replace(scenario, groups=tuple(groups))
    for index, param in enumerate(scenario.params):
        if len(param.shape) == 1 and param.shape[0] > 4:
            params = list(scenario.params)
            params[index] = dataclasses.replace(param, shape=(4,))
            yield dataclasses.replace(scenario, params=tuple(params))
