"""What verification found, and its JSON form."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truestep.verify.core.evidence import Evidence
from truestep.verify.core.results import Verdict
from truestep.verify.optim.checks import Claim
from truestep.verify.scenario import Scenario


@dataclass(frozen=True)
class Outcome:
    claim: Claim
    verdict: Verdict
    evidence: Evidence
    reason: str | None = None
    """What is wrong, or why nothing was shown."""
    scenario: Scenario | None = None
    """The smallest failing one that was found."""


def findings(outcomes: Sequence[Outcome], reproducers: Path) -> list[dict[str, Any]]:
    """One optimizer's findings in a result file. Writes a script into `reproducers` for each fault.

    One cause usually fails many checks, so those of one property make one finding.
    """
    failed: dict[tuple[str, str], list[Outcome]] = {}
    for outcome in outcomes:
        if outcome.verdict != "pass":
            failed.setdefault((outcome.verdict, outcome.claim.property), []).append(outcome)
    return [_finding(alike, reproducers) for alike in failed.values()]


def _finding(alike: Sequence[Outcome], reproducers: Path) -> dict[str, Any]:
    first = alike[0]
    summary = f"{first.claim.subject}: {first.reason}"
    if len(alike) > 1:
        backends = dict.fromkeys(outcome.claim.subject.backend for outcome in alike)
        summary += f". The same holds for {len(alike)} checks, on {', '.join(backends)}"
    script = None if first.scenario is None else str(_write_reproducer(first, reproducers))
    name = first.claim.property
    return {
        "kind": first.verdict,
        "property": name,
        "summary": summary,
        "reproducer": script,
        "script": script and Path(script).read_text(encoding="utf-8"),
        "id": name,
        "cause": summary,
        "input": None,
        "right": None,
        "seen": None,
        "accepted": None,
    }


def row(outcome: Outcome) -> dict[str, Any]:
    """An entry of a result file's "checks"."""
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
