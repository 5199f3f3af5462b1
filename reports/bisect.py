"""What `bisect` has found, for the terminal, as Markdown and as JSON."""

import dataclasses
import json
import sys

from truestep.bench.gate.bisection import Bisection, Step
from truestep.bench.gate.outcome import CaseVerdict
from truestep.bench.gate.revisions import Revision
from truestep.reports import console, gate, text

FORMAT = 1
_MOST_LISTED = 20


def show_step(step: Step) -> None:
    print(text.printable(_step_line(step)), file=sys.stderr, flush=True)


def show(found: Bisection) -> None:
    out = console.output()
    if found.own_change and found.culprit:
        gate.show_cases(out, found.own_change)
    for line in [*_details(found), *found.notes]:
        out.print(text.printable(line), soft_wrap=True)
    out.print(text.printable(headline(found)), style=f"bold {console.COLOURS[found.verdict]}", soft_wrap=True)


def markdown(found: Bisection) -> str:
    lines = [f"## truestep bisect: {text.markdown(headline(found))}", ""]
    if found.own_change and found.culprit:
        lines += gate.markdown_cases(found.own_change)
    steps = [*map(_step_line, found.steps[-_MOST_LISTED:]), *_details(found), *found.notes]
    return "\n".join([*lines, *(f"- {text.markdown(text.clipped(x, 200))}" for x in steps)]) + "\n"


def as_json(found: Bisection) -> str:
    """docs/gate.md describes it."""
    own = found.own_change.measurement.cases if found.own_change and found.culprit else []
    stored = {
        "format": FORMAT,
        "command": "bisect",
        "commit": found.culprit.commit if found.culprit else None,
        "verdict": found.verdict,
        "good": found.good,
        "bad": found.bad,
        "candidates": [x.commit for x in found.candidates],
        "cases": list(map(gate.case_json, own)),
        "steps": [
            {
                "commit": step.revision.commit,
                "against": step.against,
                "result": step.judgement,
                "reason": step.reason,
                "ratios": {x.case.name: x.ratio for x in step.cases},
            }
            for step in found.steps
        ],
        "notes": found.notes,
        "interrupted": found.interrupted,
    }
    return json.dumps(stored, indent=1, allow_nan=False, default=dataclasses.asdict) + "\n"


def headline(found: Bisection) -> str:
    if found.culprit:
        return f"The first slow commit is {found.culprit.commit}: {found.culprit.subject}"
    if found.verdict == "pass":
        return f"No slowdown: {found.bad.name} is not slower than {found.good.name}."
    if not found.candidates:
        return f"Not decided: {found.bad.name} was not shown to be slower than {found.good.name}."
    first, last = (x.commit[:8] for x in (found.candidates[0], found.candidates[-1]))
    commits = {x.commit for x in found.candidates}
    left_by = {"broken": "commits that cannot be measured", "undecided": "noise"}
    why = [
        x
        for key, x in left_by.items()
        if any(y.judgement == key for y in found.steps if y.revision.commit in commits)
    ]
    cause = "after the interruption" if found.interrupted else f"because of {' and '.join(why or ['noise'])}"
    size = text.counted(len(commits), "commit")
    return f"Not decided: {cause}, a range of {size} is left, from {first} to {last}."


def _details(found: Bisection) -> list[str]:
    if found.culprit:
        return []
    if not found.candidates:
        return [f"{step.reason}." for step in found.steps if step.reason]
    reasons = {step.revision.commit: f" ({step.reason})" for step in found.steps if step.reason}
    return [f"It may be {_named(x)}{reasons.get(x.commit, '')}" for x in found.candidates[:_MOST_LISTED]]


def _named(revision: Revision) -> str:
    return f"{revision.commit[:8]} {revision.subject[:60]}"


def _step_line(step: Step) -> str:
    slower = [x for x in step.cases if x.verdict is CaseVerdict.SLOWER]
    figure = next((text.change(x.ratio) for x in slower or step.cases if x.ratio), "")
    said = step.reason or f"{figure} against {step.against[:8]}".strip()
    return f"{step.judgement:9} {_named(step.revision)}: {said}"
