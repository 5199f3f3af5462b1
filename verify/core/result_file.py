"""A subject's entry in a result file, which names a file for each reproducer. Nothing is written here."""

import dataclasses
import hashlib
import re
from pathlib import Path
from typing import Any

from truestep.verify.core.results import Finding, Result


def to_json(subject: Result, reproducers: Path) -> dict[str, Any]:
    properties = []
    for name in subject.properties:
        verdict, reason = subject.verdict_on(name)
        counts = {
            key: getattr(subject.tallies.get(name), key, 0) for key in ("examples", "discarded", "moved")
        }
        properties.append({"property": name, "verdict": verdict, "reason": reason, **counts})
    return {
        "target": subject.target,
        "verdict": subject.verdict,
        "evidence": subject.evidence,
        "matches": subject.matches,
        "likeness": subject.likeness,
        "paths": subject.paths,
        "findings": [_finding(subject.target, finding, reproducers) for finding in subject.findings],
        "properties": properties,
        "coverage": subject.coverage and dataclasses.asdict(subject.coverage),
    }


def _finding(target: str, finding: Finding, folder: Path) -> dict[str, Any]:
    fields = {key: value for key, value in dataclasses.asdict(finding).items() if key != "trigger"}
    path = reproducer_path(target, finding, folder)
    return {
        **fields,
        "id": finding.id,
        "cause": finding.cause or finding.summary,
        "reproducer": path and str(path),
    }


def reproducer_path(target: str, finding: Finding, folder: Path) -> Path | None:
    if finding.script is None:
        return None
    # The digest tells apart classes of one name, and faults of one trigger.
    digest = hashlib.sha256(f"{target} {finding.summary}".encode(errors="replace")).hexdigest()[:6]
    name = re.sub(r"\W+", "_", f"{target.rpartition(':')[2]} {finding.id}", flags=re.ASCII)[:100]
    return folder / f"{name}_{digest}.py"
