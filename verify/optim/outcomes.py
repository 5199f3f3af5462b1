"""Adds the outcomes of a built-in optimizer's checks to its result."""

import dataclasses
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from truestep.verify import report
from truestep.verify.core.evidence import Evidence
from truestep.verify.core.hypothesis_runner import Failure
from truestep.verify.core.results import Finding, Result, Tally, Verdict
from truestep.verify.optim.checks import Claim
from truestep.verify.scenario import Scenario


@dataclass(frozen=True)
class Outcome:
    """Of one check."""

    claim: Claim
    evidence: Evidence
    failure: Failure[Scenario] | None = None
    """On the smallest scenario that was found."""
    unavailable: str | None = None
    """Why the check could not run here."""

    @property
    def tally(self) -> Tally:
        if self.unavailable:
            return Tally(shortfall=self.unavailable, required=True)
        return self.evidence.tally(found_fault=self.failure is not None)

    @property
    def verdict(self) -> Verdict:
        return "fault" if self.failure else "untested" if self.tally.gap() else "pass"

    @property
    def reason(self) -> str | None:
        """What is wrong, or why nothing was shown."""
        return str(self.failure.violation) if self.failure else self.tally.gap()


def add(result: Result, outcomes: Sequence[Outcome]) -> None:
    """Add all the outcomes of one property."""
    name = outcomes[0].claim.property
    result.checks += map(_row, outcomes)
    result.tallies[name] = functools.reduce(operator.add, (outcome.tally for outcome in outcomes))
    result.findings += _faults(outcomes)
    if untested := [outcome for outcome in outcomes if outcome.verdict == "untested"]:
        summary = f"{untested[0].claim}: {untested[0].reason}{_others(untested)}"
        result.findings.append(Finding("untested", name, summary))


def _faults(outcomes: Sequence[Outcome]) -> list[Finding]:
    """One cause usually fails many checks, so the back ends that fail in the same dtypes make one finding.

    Its trigger lists those back ends and dtypes, unless they are all. So a baseline that accepts it does not
    accept a later fault elsewhere.
    """
    failed: dict[str, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        if outcome.failure:
            failed[outcome.claim.subject.backend].append(outcome)
    alike: dict[frozenset[str | None], list[Outcome]] = defaultdict(list)
    for own in failed.values():
        alike[frozenset(outcome.claim.dtype for outcome in own)] += own

    findings = []
    for dtypes, group in alike.items():
        backends = {outcome.claim.subject.backend for outcome in group}
        trigger = set() if backends == {x.claim.subject.backend for x in outcomes} else backends
        if dtypes != {outcome.claim.dtype for outcome in outcomes}:
            trigger |= set(map(str, dtypes))
        assert group[0].failure
        finding = fault(group[0].claim, group[0].failure, *trigger)
        findings.append(dataclasses.replace(finding, summary=finding.summary + _others(group)))
    return findings


def fault(claim: Claim, failure: Failure[Scenario], *trigger: str) -> Finding:
    subject, scenario = claim.subject, failure.example
    options: dict[str, Any] = {"backend": subject.backend, "device": subject.device}
    if "fatal" in trigger:
        options["isolated"] = True
    script = report.script(repr(subject.entry.target), claim.property, scenario, **options)
    return report.fault(
        claim.property,
        failure,
        f"On the {subject.backend} back end, ",
        trigger=tuple(sorted(trigger)),
        input=scenario.describe(),
        script=script,
    )


def _others(alike: Sequence[Outcome]) -> str:
    backends = ", ".join(dict.fromkeys(outcome.claim.subject.backend for outcome in alike))
    return f". The same holds for {len(alike)} checks, on {backends}" if len(alike) > 1 else ""


def _row(outcome: Outcome) -> dict[str, Any]:
    """An entry of a result file's "checks"."""
    subject, evidence = outcome.claim.subject, dataclasses.asdict(outcome.evidence)
    if evidence["worst_share"] == math.inf:  # JSON has no infinity.
        evidence["worst_share"] = None
    return {
        "optimizer": subject.entry.name,
        "backend": subject.backend,
        "emulated": subject.emulated,
        "interpreted": False,
        "property": outcome.claim.property,
        "dtype": outcome.claim.dtype,
        "verdict": outcome.verdict,
        "reason": outcome.reason,
        **evidence,
    }
