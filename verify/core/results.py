"""What was found about a subject, and the rule for a pass. The pytest plugin loads this, so no torch."""

import builtins
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Kind: TypeAlias = Literal["fault", "trait", "untested"]
Verdict: TypeAlias = Literal["pass", "fault", "untested"]

PROPERTIES = (
    "runs",
    "kernels",
    "repeatable",
    "finite",
    "reference",
    "paths",
    "maximize",
    "descent",
    "options",
    "state",
    "symmetry",
    "gradients",
    "layout",
    "independence",
    "groups",
    "schedule",
    "checkpoint",
    "modes",
    "complex",
    "scaler",
    "closure",
    "protocol",
    "derivatives",
    "half",
    "long-run",
    "memory",
    "default-dtype",
    "distributed",
    "compiled",
)
"""Those of any optimizer, in the order of checking. A cause is reported under the first that shows it."""

FURTHER_PROPERTIES = (
    *("oracle", "loop", "torch.optim", "first derivatives", "second derivatives"),
    *("capturable", "large tensor", "machine code", "clipping", "unbiased", "eval and train"),
    *("float32 state", "bfloat16 state", "8-bit state", "stochastic rounding", "kahan rounding"),
    *("torch", "rounding", "bad-input", "machine-code"),
    *("autograd", "differences", "training"),
    *("counters", "aggregates", "plain-loop", "resume"),
)
"""Those of the built-in optimizers, of embeddings, of programs and of the training tools."""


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
    """The back end, options and features of the input without which it does not show."""
    input: str | None = None
    """The smallest one that was found."""
    right: str | None = None
    """What was expected."""
    seen: str | None = None
    """What came out."""
    script: str | None = None
    """The text of its reproducer."""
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
        """Its name in a baseline file. Stored baselines name a fault on 4-d tensors without that."""
        named = [name for name in self.trigger if name != "4-d"]
        return "/".join([self.property, "+".join(named)]).rstrip("/")


@dataclass
class Tally:
    """How much a property has really tested."""

    examples: int = 0
    discarded: int = 0
    """Refused, not finite, or spoilt by a fault that is known."""
    moved: int = 0
    inapplicable: str | None = None
    """Why there was nothing to test, as for `maximize` in a class without that option."""
    shortfall: str | None = None
    """Why it is too little for a pass, where these counts do not show that."""
    required: bool = False
    """Whether the subject cannot pass without it."""

    def gap(self) -> str | None:
        """Why this is too little for a pass, if it is."""
        if reason := self.inapplicable or self.shortfall:
            return reason
        if not self.examples:
            return "no example applies"
        if self.discarded >= 0.9 * self.examples:
            return f"{self.discarded} of {self.examples} examples were refused or discarded"
        return None if self.moved else "no parameter moved"

    def __add__(self, other: "Tally") -> "Tally":
        """One that is required and falls short is not made up for by the other."""
        return Tally(
            self.examples + other.examples,
            self.discarded + other.discarded,
            self.moved + other.moved,
            self.inapplicable and other.inapplicable,
            next(filter(None, (x.gap() for x in (self, other) if x.required)), None),
            self.required or other.required,
        )


@dataclass(frozen=True)
class Unreached:
    """Lines of a step that never ran, and the condition in front of them."""

    file: str
    first: int
    last: int
    condition: str


@dataclass(frozen=True)
class Coverage:
    lines: int
    """The statements of the step and of what it calls in its own package, but for those that refuse."""
    reached: int
    unreached: tuple[Unreached, ...] = ()
    switched_off: tuple[str, ...] = ()
    """What the subject would do in real use, and did not do in most runs."""

    @property
    def percent(self) -> float:
        return 100 * self.reached / self.lines if self.lines else 0.0


@dataclass
class Result:
    """What was found about one subject."""

    target: str
    evidence: str = "self-consistency"
    """What it was compared with."""
    paths: list[str] = field(default_factory=list)
    """Its back ends."""
    tallies: dict[str, Tally] = field(default_factory=dict)
    """For the properties that were reached."""
    findings: list[Finding] = field(default_factory=list)
    finished: bool = False
    properties: tuple[str, ...] = PROPERTIES
    checks: list[dict[str, Any]] = field(default_factory=list)
    """A built-in optimizer's rows for the "checks" of a result file."""
    coverage: Coverage | None = None
    required_coverage: float = 0.0
    """In percent. With less, it cannot pass."""
    matches: list[str] = field(default_factory=list)
    """The oracles that it steps as."""
    likeness: str | None = None
    """That as a sentence, or else which oracle is nearest and where the subject departs from it."""

    def add(self, new: Finding) -> None:
        """A fault replaces those of its property that were a special case of it."""

        def is_special_case(old: Finding) -> bool:
            alike = old.kind == new.kind == "fault" and old.property == new.property
            return alike and set(old.trigger) > set(new.trigger)

        self.findings[:] = [old for old in self.findings if not is_special_case(old)]
        self.findings.append(new)

    @property
    def verdict(self) -> Verdict:
        """For a pass, every required property was tested, and so were most of the others that apply."""
        if any(finding.counts for finding in self.findings):
            return "fault"
        required = [tally.gap() for tally in self.tallies.values() if tally.required]
        others = [x.gap() for x in self.tallies.values() if not (x.required or x.inapplicable)]
        most = 2 * others.count(None) > len(others) if others else bool(required)
        enough = most and not any(required) and not self.coverage_gap()
        return "pass" if self.finished and enough else "untested"

    def coverage_gap(self) -> str | None:
        """Why too little of the step was reached for a pass, if that is so."""
        if (self.coverage.percent if self.coverage else 0.0) >= self.required_coverage:
            return None
        asked = f"{self.required_coverage:g}% are required"
        if not (self.coverage and self.coverage.lines):
            return f"The lines of its step could not be counted, and {asked}"
        return f"Only {self.coverage.reached} of the step's {self.coverage.lines} lines ran, and {asked}"

    def verdict_on(self, name: str) -> tuple[Verdict, str | None]:
        """One property's verdict, and the reason if it is untested."""
        if any(finding.counts and finding.property == name for finding in self.findings):
            return "fault", None
        gap = self.tallies[name].gap() if name in self.tallies else "it was not reached"
        return "untested" if gap else "pass", gap

    @property
    def examples(self) -> int:
        return sum(tally.examples for tally in self.tallies.values())

    @property
    def discarded(self) -> int:
        """How many of the examples did not apply."""
        return sum(tally.discarded for tally in self.tallies.values())

    def __str__(self) -> str:
        lines = [f"{self.target}: {self.verdict}; {self.examples} examples, {self.discarded} discarded"]
        if self.likeness:
            lines.insert(0, f"{self.target}: {self.likeness}")
        return "\n".join([*lines, *(f"{x.kind} {x.id}: {x.summary}" for x in self.findings)])


def merged(results: Sequence[Result]) -> Result:
    """One result from those of several tasks on one subject. The first names the evidence."""
    whole = Result(results[0].target, results[0].evidence, properties=())
    whole.finished = all(result.finished for result in results)
    for result in results:
        whole.paths += [path for path in result.paths if path not in whole.paths]
        whole.properties = tuple(dict.fromkeys(whole.properties + result.properties))
        whole.findings += [finding for finding in result.findings if finding not in whole.findings]
        whole.checks += result.checks
        whole.coverage = whole.coverage or result.coverage
        whole.required_coverage = max(whole.required_coverage, result.required_coverage)
        if result.likeness:
            whole.matches, whole.likeness = result.matches, result.likeness
        for name, tally in result.tallies.items():
            whole.tallies[name] = whole.tallies[name] + tally if name in whole.tallies else tally
    return whole
