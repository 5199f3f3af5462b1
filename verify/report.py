"""What a check of one of the parts found: the embeddings, the backward helpers or the training tools."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from truestep.verify.core.errors import Violation
from truestep.verify.core.evidence import Evidence
from truestep.verify.core.results import Finding, Result, Tally, Verdict


@dataclass
class Report(Result):
    @property
    def examples(self) -> int:
        return sum(tally.examples for tally in self.tallies.values())

    @property
    def discarded(self) -> int:
        """How many of the examples did not apply."""
        return sum(tally.discarded for tally in self.tallies.values())

    @property
    def verdict(self) -> Verdict:
        """A pass needs every property that applies to have been tested."""
        if any(finding.counts for finding in self.findings):
            return "fault"
        gaps = [finding for finding in self.findings if finding.kind == "untested"]
        tested = any(not tally.gap() for tally in self.tallies.values())
        return "pass" if self.finished and tested and not gaps else "untested"

    def __str__(self) -> str:
        lines = [f"{self.target}: {self.verdict}; {self.examples} examples, {self.discarded} discarded"]
        return "\n".join([*lines, *(f"{x.kind} {x.id}: {x.summary}" for x in self.findings)])

    def count(self, name: str, evidence: Evidence, inapplicable: str | None = None) -> None:
        self.tallies[name] = Tally(evidence.examples, evidence.discarded, evidence.moved, inapplicable)
        faulty = any(finding.kind == "fault" for finding in self.findings)
        if (gap := evidence.gap()) and not (inapplicable or faulty):
            self.findings.append(Finding("untested", name, gap[0].upper() + gap[1:]))

    def conclude(
        self, name: str, test: Callable[..., None], failure: tuple[Any, str] | None, evidence: Evidence
    ) -> None:
        """For a test whose examples are plain data, so that a reproducer can spell them."""
        if failure:
            example, reason = failure
            script = reproducer(
                f"from {test.__module__} import {test.__name__}", f"{test.__name__}, {example!r}"
            )
            self.findings.append(Finding("fault", name, reason, input=repr(example), script=script))
        self.count(name, evidence)


def merged(target: str, reports: Sequence[Report], paths: int) -> Report:
    """One report from those on a subject's paths, of which there are `paths` when all have finished."""
    whole = Report(target, max((x.evidence for x in reports if x.tallies), default="none"), properties=())
    for report in reversed(reports):
        whole.paths += report.paths
        whole.properties = tuple(dict.fromkeys([*whole.properties, *report.properties]))
        for name, tally in report.tallies.items():
            total = whole.tallies.setdefault(name, Tally(inapplicable=tally.inapplicable))
            for key in ("examples", "discarded", "moved"):
                setattr(total, key, getattr(total, key) + getattr(tally, key))
        path = report.paths[0].split()[0]
        for x in report.findings:
            marked = replace(x, summary=f"{path}: {x.summary}", trigger=tuple(sorted([*x.trigger, path])))
            whole.findings.append(marked if paths > 1 else x)
    whole.finished = len(reports) == paths and all(report.finished for report in reports)
    return whole


def reproducer(imports: str, arguments: str) -> str:
    """A script that calls `reproduce` with the arguments."""
    return (
        f'"""Exits 1 while the fault is there, and 0 once it is fixed."""\n\n{imports}\n'
        f"from {__name__} import reproduce\n\nraise SystemExit(reproduce({arguments}))\n"
    )


def reproduce(test: Callable[..., None], *arguments: Any) -> int:
    """Check one property on one example. Returns an exit status."""
    try:
        test(*arguments, Evidence())
    except Violation as violation:
        print(violation)
        return 1
    print("The fault is gone.")
    return 0
