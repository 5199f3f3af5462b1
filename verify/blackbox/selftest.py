"""Runs the verifier on the catalogue, in which the right answers are known."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from truestep.verify.blackbox.catalogue import KnownOptimizer
from truestep.verify.core.request import Request
from truestep.verify.core.results import Result, Verdict
from truestep.verify.core.targets import Target


@dataclass(frozen=True)
class Score:
    name: str
    planted: str | None
    """Its planted bug. None for a sound optimizer."""
    result: Literal["caught", "missed", "passed", "false alarm", "untested"]
    found: list[str]
    """The faults that were reported."""


def work(optimizers: Sequence[KnownOptimizer], request: Request) -> list[tuple[Target, Request]]:
    """The verifier is told what an optimizer claims to be, if anything, and never whether it is faulty."""
    return [
        (Target(x.cls.__module__, x.cls.__name__), replace(request, spec=x.spec, first_fault=True))
        for x in optimizers
    ]


def score(known: KnownOptimizer, subject: Result) -> Score:
    faults = [finding.id for finding in subject.findings if finding.kind == "fault"]
    name, planted = known.cls.__name__, known.fault
    if faults:
        return Score(name, planted, "caught" if planted else "false alarm", faults)
    if subject.verdict == "untested":
        return Score(name, planted, "untested", [])
    return Score(name, planted, "missed" if planted else "passed", [])


def summary(scores: Sequence[Score]) -> str:
    counts, planted = Counter(each.result for each in scores), sum(bool(each.planted) for each in scores)
    return (
        f"Caught {counts['caught']} of {planted} planted bugs, missed {counts['missed']}. "
        f"False alarms: {counts['false alarm']} of {len(scores) - planted} sound optimizers. "
        f"Untested: {counts['untested']}."
    )


def verdict(scores: Sequence[Score]) -> Verdict:
    results = {each.result for each in scores}
    if results & {"missed", "false alarm"}:
        return "fault"
    return "untested" if "untested" in results or not scores else "pass"
