"""Runs a check under Hypothesis, and turns what happened into a verdict."""

import contextlib
import dataclasses
import importlib.util

import hypothesis
from hypothesis.errors import Flaky, Unsatisfiable, UnsatisfiedAssumption

from truestep.verify import registry
from truestep.verify.checks import PROPERTIES, Check, Claim
from truestep.verify.errors import Violation
from truestep.verify.evidence import Evidence
from truestep.verify.results import Outcome
from truestep.verify.scenario import Scenario
from truestep.verify.subject import Subject

SHRINK_ATTEMPTS = 60
"""One wrong rule fails dozens of checks, so each gets a bounded search for a smaller scenario."""


def run(check: Check, seed: int = 0) -> Outcome:
    """Try the fixed scenarios and then the drawn ones. The same seed draws the same."""
    if check.claim.subject.backend == "fused-triton" and importlib.util.find_spec("triton") is None:
        return Outcome(
            check.claim, "untested", Evidence(), "Triton is not installed; it exists for Linux only"
        )
    search = _Search(check.claim)
    for scenario in check.fixed:
        if not search.failures:
            search.try_and_reduce(dataclasses.replace(scenario, seed=seed))
    if check.drawn is not None and check.examples and not search.failures:
        settings = hypothesis.settings(
            hypothesis.settings.get_profile("default"),
            max_examples=check.examples,
            derandomize=False,
            database=None,
            deadline=None,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
            report_multiple_bugs=False,
        )
        # Checks that share a strategy would otherwise all draw the same few scenarios.
        seeded = hypothesis.seed(f"{seed} {check.claim}")

        def test(scenario: Scenario) -> None:
            search.attempt(scenario)

        with contextlib.suppress(Violation, Flaky, Unsatisfiable):  # The search has recorded each of these.
            seeded(settings(hypothesis.given(check.drawn)(test)))()
    if search.failures:
        scenario, reason = search.latest
        return Outcome(check.claim, "fault", search.evidence, reason, scenario)
    gap = search.evidence.gap()
    return Outcome(check.claim, "untested" if gap else "pass", search.evidence, gap)


def reproduce(target: str, backend: str, device: str, name: str, scenario: Scenario) -> int:
    """Check one property on one scenario. Returns an exit status."""
    (entry,) = registry.select([target])
    try:
        PROPERTIES[name](Subject(entry, backend, device), scenario, Evidence())
    except Violation as violation:
        print(violation)
        return 1
    print("The fault is gone.")
    return 0


class _Search:
    latest: tuple[Scenario, str]

    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self.evidence = Evidence()
        self.failures: dict[str, str] = {}
        self._attempts_left = SHRINK_ATTEMPTS

    def attempt(self, scenario: Scenario) -> None:
        """Raise a Violation if the scenario fails. Out of attempts, a new scenario passes untried."""
        key = repr(scenario)
        if key not in self.failures and self._attempts_left:
            self._attempts_left -= bool(self.failures)
            self.evidence.examples += 1
            try:
                PROPERTIES[self.claim.property](self.claim.subject, scenario, self.evidence)
            except Violation as violation:
                self.failures[key] = str(violation)
            except UnsatisfiedAssumption:
                self.evidence.discarded += 1
                raise
        if key in self.failures:
            self.latest = scenario, self.failures[key]
            raise Violation(self.failures[key])

    def try_and_reduce(self, scenario: Scenario) -> None:
        """Try a fixed scenario. Hypothesis cannot shrink those, so drop what tensors and steps can go."""
        if not self._fails(scenario):
            return
        width = len(scenario.params)
        while width := width // 2:
            for start in reversed(range(0, len(scenario.params), width)):
                kept = scenario.params[:start] + scenario.params[start + width :]
                if kept and self._fails(smaller := dataclasses.replace(scenario, params=kept)):
                    scenario = smaller
        any(self._fails(dataclasses.replace(scenario, steps=steps)) for steps in range(1, scenario.steps))

    def _fails(self, scenario: Scenario) -> bool:
        try:
            self.attempt(scenario)
        except Violation:
            return True
        except UnsatisfiedAssumption:
            pass
        return False
