"""Runs Hypothesis as every check here does: seeded, silent, with no database and bounded shrinking."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import hypothesis
from hypothesis import strategies as st
from hypothesis.errors import Flaky, Unsatisfiable, UnsatisfiedAssumption

from truestep.verify.core import worker
from truestep.verify.core.errors import Violation
from truestep.verify.core.evidence import Evidence

Example = TypeVar("Example")

SHRINK_ATTEMPTS = 60
"""One wrong rule fails dozens of checks, so each gets a bounded search for a smaller example."""
DEPTHS = {"quick": 0.4, "usual": 1, "thorough": 20}
"""How many examples are drawn, as a multiple of the usual number."""


@dataclass(frozen=True)
class Failure(Generic[Example]):
    example: Example
    violation: Violation


class _OutOfAttempts(BaseException):
    """Ends Hypothesis's shrinking. It would take an Exception for another failure of the test."""


class Search(Generic[Example]):
    """Tries examples on a test that raises a Violation, counts them, and keeps the latest that failed."""

    def __init__(self, test: Callable[[Example, Evidence], None], evidence: Evidence | None = None) -> None:
        self.evidence = evidence or Evidence()
        self.failure: Failure[Example] | None = None
        self._test = test
        self._violations: dict[str, Violation] = {}
        self._attempts_left = SHRINK_ATTEMPTS

    def draw(self, strategy: st.SearchStrategy[Example], examples: int, seed: str) -> None:
        """The same seed draws the same. Checks that share a strategy should each have their own."""
        if self.failure or not examples:
            return
        settings = hypothesis.settings(quiet_settings(), max_examples=examples)

        def test(example: Example) -> None:
            if not self._attempts_left:
                raise _OutOfAttempts
            self._attempt(example)

        with contextlib.suppress(Violation, Flaky, Unsatisfiable, _OutOfAttempts):  # Each has been recorded.
            hypothesis.seed(seed)(settings(hypothesis.given(strategy)(test)))()

    def fails(self, example: Example) -> bool:
        try:
            self._attempt(example)
        except Violation:
            return True
        except UnsatisfiedAssumption:
            pass
        return False

    def _attempt(self, example: Example) -> None:
        """Raise a Violation if the example fails. Out of attempts, a new one passes untried."""
        key = repr(example)
        if key not in self._violations and self._attempts_left:
            self._attempts_left -= bool(self._violations)
            self.evidence.examples += 1
            worker.still_alive()
            try:
                self._test(example, self.evidence)
            except Violation as violation:
                self._violations[key] = violation
            except UnsatisfiedAssumption:
                self.evidence.discarded += 1
                raise
        if key in self._violations:
            self.failure = Failure(example, self._violations[key])
            raise Violation(str(self._violations[key]))


def quiet_settings() -> hypothesis.settings:
    """Whatever profile the user's process has loaded."""
    return hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        derandomize=False,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
        report_multiple_bugs=False,
    )
