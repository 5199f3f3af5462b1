"""What was found about a subject. This imports no torch, so that the pytest plugin can."""

import builtins
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal["fault", "trait", "untested"]
Verdict: TypeAlias = Literal["pass", "fault", "untested"]

PROPERTIES = (
    "runs",
    "repeatable",
    "finite",
    "reference",
    "paths",
    "maximize",
    "options",
    "gradients",
    "layout",
    "independence",
    "groups",
    "checkpoint",
    "complex",
    "scaler",
    "closure",
    "derivatives",
    "half",
    "long-run",
)
"""In the order in which they are checked. A cause is reported under the first that shows it."""

PART_PROPERTIES = (
    "oracle",
    "torch",
    "rounding",
    "bad-input",
    "machine-code",
    "autograd",
    "differences",
    "training",
    "counters",
    "aggregates",
    "plain-loop",
    "resume",
)
"""Those that only the parts other than dense optimizers have."""


def overall(verdicts: Iterable[str]) -> Verdict:
    """A pass needs at least one verdict, and all of them passes."""
    found = set(verdicts)
    return "fault" if "fault" in found else "pass" if found == {"pass"} else "untested"


@dataclass(frozen=True)
class Finding:
    kind: Kind
    property: str
    summary: str
    trigger: tuple[str, ...] = ()
    """The path, options and features of the input without which it does not show."""
    input: str | None = None
    """The smallest one that was found."""
    right: str | None = None
    seen: str | None = None
    script: str | None = None
    cause: str = ""
    """The same for findings of several subjects that share one."""
    accepted: str | None = None
    """The reason that a baseline gives for it."""

    @builtins.property
    def counts(self) -> bool:
        """Whether it turns the verdict."""
        return self.kind == "fault" and self.accepted is None

    @builtins.property
    def id(self) -> str:
        """Its name in a baseline file."""
        return "/".join([self.property, "+".join(self.trigger)]).rstrip("/")


@dataclass
class Tally:
    """How much a property has really tested."""

    examples: int = 0
    discarded: int = 0
    """Refused, not finite, or spoilt by a fault that is known."""
    moved: int = 0
    inapplicable: str | None = None
    """Why there was nothing to test, as for `maximize` in a class without that option."""

    def gap(self) -> str | None:
        """Why this is too little for a pass, if it is."""
        if self.inapplicable or not self.examples:
            return self.inapplicable or "no example applies"
        if self.discarded >= 0.9 * self.examples:
            return f"{self.discarded} of {self.examples} examples were refused or discarded"
        return None if self.moved else "no parameter moved"


@dataclass
class Result:
    target: str
    evidence: str = "self-consistency"
    paths: list[str] = field(default_factory=list)
    tallies: dict[str, Tally] = field(default_factory=dict)
    """For the properties that were reached."""
    findings: list[Finding] = field(default_factory=list)
    finished: bool = False
    wants_reference: bool = False
    properties: tuple[str, ...] = PROPERTIES

    def add(self, new: Finding) -> None:
        """A fault replaces those of its property that were a special case of it."""

        def is_special_case(old: Finding) -> bool:
            alike = old.kind == new.kind == "fault" and old.property == new.property
            return alike and set(old.trigger) > set(new.trigger)

        self.findings[:] = [old for old in self.findings if not is_special_case(old)]
        self.findings.append(new)

    @property
    def verdict(self) -> Verdict:
        """A pass needs every property to have been reached, and most that apply to have been tested."""
        if any(finding.counts for finding in self.findings):
            return "fault"
        gaps = [tally.gap() for tally in self.tallies.values() if not tally.inapplicable]
        enough = self.finished and 2 * gaps.count(None) > len(gaps)
        return (
            "pass"
            if enough and not (self.wants_reference and self.tallies["reference"].gap())
            else "untested"
        )

    def verdict_on(self, name: str) -> tuple[Verdict, str | None]:
        """One property's verdict, and the reason if it is untested."""
        if any(finding.counts and finding.property == name for finding in self.findings):
            return "fault", None
        gap = self.tallies[name].gap() if name in self.tallies else "it was not reached"
        return "untested" if gap else "pass", gap
