"""What became of each case, and of the run. The table, the JSON and the exit status all come from these."""

import enum
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from truestep.bench.gate import advice, decision
from truestep.bench.gate.builds import Builds, Check
from truestep.bench.gate.cases import Case
from truestep.bench.gate.causes import Cause
from truestep.bench.gate.decision import Decision
from truestep.bench.gate.link import Clash
from truestep.bench.gate.revisions import SIDES
from truestep.verify.core.results import Verdict, overall

_WIDEST = 4
"""An undecided case's interval says nothing if its ends are further apart than this factor."""


class CaseVerdict(enum.Enum):
    """From the worst to the best. Each has its word in the table, its word in the JSON, and what it makes of
    the run; None if it leaves nothing to decide."""

    SLOWER = ("slower", "slower", "fault")
    BROKEN_BY_HEAD = ("failed", "failed", "fault")
    FAILED = ("failed", "failed", "untested")
    GONE = ("gone", "undecided", "untested")
    UNDECIDED = ("undecided", "undecided", "untested")
    FASTER = ("faster", "faster", "pass")
    NEW = ("new", "undecided", None)
    PASS = ("pass", "pass", "pass")
    SKIPPED = ("skipped", "undecided", None)

    def __init__(self, label: str, stored: str, effect: Verdict | None) -> None:
        self.label, self.stored, self.effect = label, stored, effect


@dataclass(frozen=True)
class CaseOutcome:
    case: Case
    verdict: CaseVerdict
    reason: str | None = None
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    """These three are of the head's value over the base's, whichever way is better."""
    cause: Cause | None = None

    @property
    def resolution(self) -> float | None:
        """The interval's half-width, as a fraction."""
        return (self.high / self.low) ** 0.5 - 1 if self.low and self.high else None


@dataclass(frozen=True)
class Calibration:
    runs: int
    red: int
    passed: int
    undecided: int
    false_alarms: int
    smallest_slowdown: Mapping[str, float | None]


@dataclass(frozen=True)
class Measurement:
    cases: Sequence[CaseOutcome]
    finished: bool = True
    """Whether all were decided within the budget."""
    interrupted: bool = False
    calibration: Calibration | None = None

    @property
    def verdict(self) -> Verdict:
        if self.calibration and self.calibration.red:
            return "fault"
        return overall([x.verdict.effect for x in self.cases if x.verdict.effect])


@dataclass(frozen=True)
class Outcome:
    builds: Builds
    check: Check | None
    measurement: Measurement
    date: str
    budget: float
    seconds: float
    notes: Sequence[str]

    @property
    def verdict(self) -> Verdict:
        return overall([self.measurement.verdict, self.check.verdict if self.check else "pass"])


def settled(case: Case, count: int) -> CaseOutcome | None:
    """The outcome of one of `count` cases, or None while more pairs could change it."""
    if not case.measurable:
        return _unmeasurable(case)
    found = decision.settled(case.worsenings(), case.threshold, count)
    return _measured(case, found) if found else None


def last_look(case: Case, count: int, still_open: Sequence[Case], costs: advice.Costs | None) -> CaseOutcome:
    """The outcome of a case that is not settled, and gets no more pairs. A run that is interrupted has no
    `costs`."""
    found = decision.look(case.worsenings(), case.threshold, count)
    if found.verdict != "undecided":
        return _measured(case, found)
    if found.low and found.high and found.high > _WIDEST * found.low:
        found = Decision("undecided", found.ratio)
    reason = advice.undecided(case, count, still_open, costs) if costs else "the run was interrupted"
    return _measured(case, found, reason)


def _measured(case: Case, found: Decision, reason: str | None = None) -> CaseOutcome:
    verdict, figures = CaseVerdict[found.verdict.upper()], [found.ratio, found.low, found.high]
    if case.higher_is_better:
        figures = [x and 1 / x for x in (found.ratio, found.high, found.low)]
    if not case.has_ratio:
        figures = [None] * 3
        reason = reason or (_change(case) if verdict is not CaseVerdict.PASS else None)
    if verdict is CaseVerdict.FASTER and case.higher_is_better is None:
        verdict = CaseVerdict.UNDECIDED
        reason = (
            f"{_change(case)}, and its unit does not tell if that is better. Set `higher_is_better` on it"
        )
    ratio, low, high = figures
    return CaseOutcome(case, verdict, reason, ratio, low, high)


def _change(case: Case) -> str:
    base, head = (statistics.median(pair[side].value for pair in case.pairs) for side in SIDES)
    return f"it {'rose' if head > base else 'fell'} from {base:.4g} to {head:.4g}"


def _unmeasurable(case: Case) -> CaseOutcome:
    if case.presence == "gone":
        return CaseOutcome(case, CaseVerdict.GONE, "it is gone from the head, or renamed")
    if case.presence == "new" and "head" in case.benchmarks and "head" not in case.failures:
        return CaseOutcome(case, CaseVerdict.NEW, "it is new, and the base cannot run it")
    failed = case.failed_on
    added = "head" in failed and list(case.own) == ["head"]
    if (failed == ["head"] or added) and not isinstance(case.failures["head"], Clash):
        verdict = CaseVerdict.BROKEN_BY_HEAD
    elif "head" in failed or (failed and case.presence == "both"):
        verdict = CaseVerdict.FAILED
    else:
        verdict = CaseVerdict.SKIPPED if case.presence == "neither" else CaseVerdict.UNDECIDED
    return CaseOutcome(case, verdict, _reason(case))


def _reason(case: Case) -> str:
    said = {side: str(failure) for side, failure in sorted(case.failures.items())}
    if not said:
        return "the working tree's benchmark files do not have it for both sides"
    if said.get("base") == said.get("head"):
        return f"on both sides it {said['head']}"
    return "; ".join(f"on the {side} it {what}" for side, what in said.items())
