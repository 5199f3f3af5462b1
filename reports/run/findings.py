"""Findings in the order and grouping in which a person reads them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

_ORDER = ("fault", "accepted", "trait", "untested")


@dataclass(frozen=True)
class Cause:
    """One finding, and the subjects of one package that share it."""

    label: str
    """Its kind, or "accepted" for a fault that a baseline accepts."""
    finding: Mapping[str, Any]
    """The first subject's."""
    targets: Sequence[str]

    @property
    def who(self) -> str:
        """The first target in full, and the others by their classes' names."""
        return ", ".join([self.targets[0], *(target.rpartition(":")[2] for target in self.targets[1:])])

    @property
    def name(self) -> str:
        return str(self.finding["id"] if self.label in ("fault", "accepted") else self.finding["property"])

    @property
    def details(self) -> list[tuple[str, str]]:
        keys = ("input", "seen", "right", "reproducer", "accepted")
        return [(key, self.finding[key]) for key in keys if self.finding.get(key)]


def causes(subjects: Sequence[Mapping[str, Any]]) -> list[Cause]:
    """Faults first."""
    found: dict[tuple[str, ...], tuple[Mapping[str, Any], dict[str, None]]] = {}
    for subject in subjects:
        source = subject["target"].rpartition(":")[0]
        package = source if source.endswith(".py") else source.partition(".")[0]
        for finding in subject["findings"]:
            key = (_label(finding), package, finding["property"], finding["cause"])
            found.setdefault(key, (finding, {}))[1][subject["target"]] = None
    listed = [Cause(key[0], finding, list(targets)) for key, (finding, targets) in found.items()]
    return sorted(listed, key=lambda cause: _ORDER.index(cause.label))


def _label(finding: Mapping[str, Any]) -> str:
    return "accepted" if finding.get("accepted") else str(finding["kind"])


def overview(subjects: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """A row of text for each subject."""
    rows = []
    for subject in subjects:
        labels = [_label(finding) for finding in subject["findings"]]
        tested = sum(row["verdict"] != "untested" for row in subject["properties"])
        rows.append(
            {
                "target": subject["target"],
                "verdict": subject["verdict"],
                "faults": f"{labels.count('fault')}"
                + f" (+{labels.count('accepted')} accepted)" * ("accepted" in labels),
                "traits": str(labels.count("trait")),
                "properties tested": f"{tested} of {len(subject['properties'])}",
                "paths": ", ".join(subject["paths"]),
                "evidence": subject["evidence"] if tested else "none",
            }
        )
    return pd.DataFrame(rows)


def caveats(subjects: Sequence[Mapping[str, Any]]) -> list[str]:
    """What has not been shown. With few subjects, that includes each property that was not tested."""
    tested = [subject for subject in subjects if subject["paths"]]
    lines = []
    for subject in tested if len(subjects) <= 3 else ():
        gaps = [f"{row['property']} ({row['reason']})" for row in subject["properties"] if row["reason"]]
        lines += [f"Not tested in {subject['target']}: {', '.join(gaps)}."] * bool(gaps)
    if any(subject["evidence"] == "self-consistency" for subject in tested):
        lines.append(
            "Self-consistency cannot show a wrong rule that all paths share. Add --spec or --against."
        )
    return lines
