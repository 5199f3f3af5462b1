"""Findings in the order and grouping in which a person reads them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from truestep.reports.run import coverage
from truestep.reports.run.tables import Row, Table, table

_FEW = 3
_ORDER = ("fault", "accepted", "trait", "untested")
_LABELS = {
    "input": "input",
    "right": "expected",
    "seen": "actual",
    "reproducer": "reproducer",
    "accepted": "accepted",
}


@dataclass(frozen=True)
class Cause:
    """The findings that subjects of one package share, which are shown as one."""

    label: str
    """Their kind, or "accepted" for a fault that a baseline accepts."""
    found: Sequence[tuple[str, Row]]
    """Each target, with its own finding."""

    @property
    def finding(self) -> Row:
        return self.found[0][1]

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(target for target, _ in self.found))

    @property
    def who(self) -> str:
        """The first target in full, and the others by their classes' names."""
        first, *others = self.targets
        return ", ".join([first, *(target.rpartition(":")[2] for target in others)])

    @property
    def name(self) -> str:
        return str(self.finding["id"] if self.label in ("fault", "accepted") else self.finding["property"])


def details(finding: Row) -> list[tuple[str, str]]:
    """What was run, what was expected and what came out, with their labels, as far as it has them."""
    return [(label, finding[key]) for key, label in _LABELS.items() if finding[key]]


def causes(subjects: Sequence[Row]) -> list[Cause]:
    """Faults first."""
    shared = defaultdict(list)
    for subject in subjects:
        source = subject["target"].rpartition(":")[0]
        package = source if source.endswith(".py") else source.partition(".")[0]
        for finding in subject["findings"]:
            key = (_label(finding), package, finding["property"], finding["cause"])
            shared[key].append((subject["target"], finding))
    listed = [Cause(label, found) for (label, *_), found in shared.items()]
    return sorted(listed, key=lambda cause: _ORDER.index(cause.label))


def _label(finding: Row) -> str:
    return "accepted" if finding["accepted"] else str(finding["kind"])


def overview(title: str, subjects: Sequence[Row]) -> Table:
    rows = []
    for subject in subjects:
        labels = [_label(finding) for finding in subject["findings"]]
        accepted = f" (+{labels.count('accepted')} accepted)" if "accepted" in labels else ""
        tested = sum(row["verdict"] != "untested" for row in subject["properties"])
        rows.append(
            {
                "target": subject["target"],
                "verdict": subject["verdict"],
                "faults": f"{labels.count('fault')}{accepted}",
                "traits": str(labels.count("trait")),
                "properties tested": f"{tested} of {len(subject['properties'])}",
                "lines reached": coverage.share(subject),
                "back ends": ", ".join(subject["paths"]),
                "evidence": subject["evidence"] if tested else "none",
            }
        )
    return table(title, rows)


def why_untested(subject: Row) -> str:
    reasons = [finding["summary"] for finding in subject["findings"] if finding["kind"] == "untested"]
    return ". ".join(reasons) or "Too few properties could be tested"


def likenesses(subjects: Sequence[Row]) -> list[str]:
    """Which oracle each subject steps as. Of many subjects, those that are near none are left out, and so
    are those that were held to a reference and pass. Older result files do not say."""
    lines = []
    for subject in subjects:
        is_near = subject.get("matches") or any(
            x["summary"] == subject.get("likeness") for x in subject["findings"]
        )
        is_settled = subject["evidence"] != "self-consistency" and subject["verdict"] == "pass"
        if subject.get("likeness") and (len(subjects) <= _FEW or (is_near and not is_settled)):
            lines.append(f"{subject['target']}: {subject['likeness']}.")
    return lines


def without_reference(subjects: Sequence[Row]) -> list[Row]:
    """Those that ran, were given no reference, and step as no oracle does."""
    return [
        x for x in subjects if x["paths"] and x["evidence"] == "self-consistency" and not x.get("matches")
    ]


def caveats(subjects: Sequence[Row]) -> list[str]:
    """What has not been shown. With few subjects, that includes each property that was not tested."""
    lines = []
    for subject in subjects if len(subjects) <= _FEW else ():
        reasons = {row["property"]: row["reason"] for row in subject["properties"]}
        if "oracle" in reasons and reasons.get("reference") == "no reference was given":
            del reasons["reference"]  # A built-in optimizer needs none.
        gaps = [f"{name} ({reason})" for name, reason in reasons.items() if reason]
        if gaps and subject["paths"]:
            lines.append(f"Not tested in {subject['target']}: {', '.join(gaps)}.")
    if without_reference(subjects):
        lines.append(
            "Comparing an optimizer with itself cannot show a wrong rule that all its back ends share. "
            "Add --spec or --against."
        )
    return lines
