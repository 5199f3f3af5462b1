"""Runs a check under Hypothesis, and turns what happened into a verdict."""

import dataclasses
import functools
import importlib.util

from truestep.verify import report
from truestep.verify.core.devices import NO_TRITON
from truestep.verify.core.evidence import Evidence
from truestep.verify.core.hypothesis_runner import Search
from truestep.verify.optim import registry
from truestep.verify.optim.checks import PROPERTIES, Check
from truestep.verify.optim.results import Outcome
from truestep.verify.optim.subject import Subject
from truestep.verify.scenario import Scenario


def run(check: Check, seed: int = 0) -> Outcome:
    """Try the fixed scenarios and then the drawn ones. The same seed draws the same."""
    claim = check.claim
    if claim.subject.backend == "fused-triton" and importlib.util.find_spec("triton") is None:
        return Outcome(claim, "untested", Evidence(), NO_TRITON)
    search: Search[Scenario] = Search(functools.partial(PROPERTIES[claim.property], claim.subject))
    for scenario in check.fixed:
        if not search.failure:
            _try_and_reduce(search, dataclasses.replace(scenario, seed=seed))
    if check.drawn is not None:
        search.draw(check.drawn, check.examples, f"{seed} {claim}")
    if search.failure:
        scenario, reason = search.failure
        return Outcome(claim, "fault", search.evidence, reason, scenario)
    gap = search.evidence.gap()
    return Outcome(claim, "untested" if gap else "pass", search.evidence, gap)


def reproduce(target: str, backend: str, device: str, name: str, scenario: Scenario) -> int:
    """Check one property on one scenario. Returns an exit status."""
    (entry,) = registry.select([target])
    return report.reproduce(PROPERTIES[name], Subject(entry, backend, device), scenario)


def _try_and_reduce(search: Search[Scenario], scenario: Scenario) -> None:
    """Try a fixed scenario. Hypothesis cannot shrink those, so drop what tensors and steps can go."""
    if not search.fails(scenario):
        return
    width = len(scenario.params)
    while width := width // 2:
        for start in reversed(range(0, len(scenario.params), width)):
            kept = scenario.params[:start] + scenario.params[start + width :]
            if kept and search.fails(smaller := dataclasses.replace(scenario, params=kept)):
                scenario = smaller
    any(search.fails(dataclasses.replace(scenario, steps=steps)) for steps in range(1, scenario.steps))
