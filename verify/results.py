"""What verification found, and its JSON form."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

from truestep.verify.checks import Claim
from truestep.verify.evidence import Evidence
from truestep.verify.scenario import Scenario

Verdict: TypeAlias = Literal["pass", "fault", "untested"]


@dataclass(frozen=True)
class Outcome:
    claim: Claim
    verdict: Verdict
    evidence: Evidence
    reason: str | None = None
    """What is wrong, or why nothing was shown."""
    scenario: Scenario | None = None
    """The smallest failing one that was found."""


def overall(verdicts: Iterable[str]) -> Verdict:
    """A pass needs at least one verdict, and all of them passes."""
    found = set(verdicts)
    return "fault" if "fault" in found else "pass" if found == {"pass"} else "untested"


def to_json(outcomes: Sequence[Outcome], reproducers: Path) -> dict[str, Any]:
    """The "subjects" and "checks" of a result file. Writes a script into `reproducers` for each fault."""
    subjects = []
    for target, own in _grouped(outcomes, lambda outcome: outcome.claim.subject.entry.target).items():
        # One cause usually fails many checks, so those of one property make one finding.
        failed = _grouped([x for x in own if x.verdict != "pass"], lambda x: (x.verdict, x.claim.property))
        findings = [_finding(alike, reproducers) for alike in failed.values()]
        subjects.append({"target": target, "verdict": overall(x.verdict for x in own), "findings": findings})
    return {"subjects": subjects, "checks": [_row(outcome) for outcome in outcomes]}


def _grouped(outcomes: Sequence[Outcome], key: Callable[[Outcome], Any]) -> dict[Any, list[Outcome]]:
    groups: dict[Any, list[Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault(key(outcome), []).append(outcome)
    return groups


def _finding(alike: Sequence[Outcome], reproducers: Path) -> dict[str, Any]:
    first = alike[0]
    summary = f"{first.claim.subject}: {first.reason}"
    if len(alike) > 1:
        backends = dict.fromkeys(outcome.claim.subject.backend for outcome in alike)
        summary += f". The same holds for {len(alike)} checks, on {', '.join(backends)}"
    script = None if first.scenario is None else str(_write_reproducer(first, reproducers))
    return {"kind": first.verdict, "property": first.claim.property, "summary": summary, "reproducer": script}


def _row(outcome: Outcome) -> dict[str, Any]:
    subject, evidence = outcome.claim.subject, dataclasses.asdict(outcome.evidence)
    if evidence["worst_share"] == math.inf:  # JSON has no infinity.
        evidence["worst_share"] = None
    return {
        "optimizer": subject.entry.name,
        "backend": subject.backend,
        "interpreted": subject.interpreted,
        "property": outcome.claim.property,
        "dtype": outcome.claim.dtype,
        "verdict": outcome.verdict,
        "reason": outcome.reason,
        **evidence,
    }


_REPRODUCER = '''"""Exits 1 while the fault is there, and 0 once it is fixed."""

from truestep.verify.runner import reproduce
from truestep.verify.scenario import Param, Scenario

scenario = {scenario!r}
raise SystemExit(reproduce({target!r}, {backend!r}, {device!r}, {property!r}, scenario))
'''


def _write_reproducer(outcome: Outcome, folder: Path) -> Path:
    claim, subject = outcome.claim, outcome.claim.subject
    name = "_".join([subject.entry.name, subject.backend, claim.property]).lower()
    path = folder / f"{name.translate(str.maketrans(' .-', '___'))}.py"
    folder.mkdir(parents=True, exist_ok=True)
    script = _REPRODUCER.format(
        scenario=outcome.scenario,
        target=subject.entry.target,
        backend=subject.backend,
        device=subject.device,
        property=claim.property,
    )
    path.write_text(script, encoding="utf-8")
    return path
