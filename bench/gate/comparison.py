"""Takes a source through the gate's stages: build, discover, check, measure, profile."""

import contextlib
import dataclasses
import datetime
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from truestep.bench.gate import builds, calibration, cases, causes
from truestep.bench.gate.builds import Builds, Check
from truestep.bench.gate.cases import Case
from truestep.bench.gate.outcome import CaseVerdict, Measurement, Outcome
from truestep.bench.gate.pairing import Pairing, pairings
from truestep.bench.gate.revisions import SIDES, Side
from truestep.bench.gate.rounds import Rounds
from truestep.bench.gate.sources import Source
from truestep.verify.core.progress import Progress

Stage: TypeAlias = Callable[[str], contextlib.AbstractContextManager[Progress]]
"""Shows the progress of the stage that is named."""

_SECONDS_A_CASE, _LEAST_SECONDS = 15, 180
_OVERTIME = 3
"""In default budgets."""


@dataclass(frozen=True)
class Request:
    patterns: Sequence[str] = ()
    budget: float | None = None
    check: bool = True
    calibrate: bool = False
    profile: bool = True
    until_slower: bool = False
    """Whether to end at the first case that is slower."""
    only: Sequence[str] | None = None
    """Of the cases that match the patterns, those of these names."""


def find(
    source: Source, patterns: Sequence[str], stage: Stage, sides: Sequence[Side] = SIDES
) -> tuple[Builds, list[Case], list[str]]:
    """Builds the revisions that the source has resolved. Gives the builds, their cases, and notes."""
    with stage("build") as progress:
        built = source.build(sides, progress)
    with stage("discover") as progress:
        found = [(x, source.discover(x, patterns, progress)) for x in built.environments]
    notes = [*built.notes, *dict.fromkeys(note for _, each in found for note in each.notes)]
    return built, cases.select(found, source.settings, patterns), notes


def compare(source: Source, request: Request, stage: Stage) -> Outcome:
    """Of the revisions that the source has resolved. No result file is written."""
    date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    built, chosen, notes = find(source, request.patterns, stage)
    chosen = [case for case in chosen if request.only is None or case.name in request.only]
    check = _check(source, built, stage) if request.check and source.settings.check else None
    if check and check.verdict == "fault":
        chosen = []

    budget = request.budget or max(_LEAST_SECONDS, _SECONDS_A_CASE * len(chosen))
    with pairings(built.environments, source.settings) as paired:
        overtime = 0 if request.budget or request.calibrate else _OVERTIME * budget
        rounds, began = Rounds(paired, overtime, request.until_slower), time.monotonic()
        with stage("measure") as progress:
            if request.calibrate:
                measured = calibration.calibrate(rounds, chosen, budget, progress)
            else:
                measured = rounds.run(chosen, budget, progress)
        seconds = time.monotonic() - began
        if request.profile and not (request.calibrate or measured.interrupted):
            measured = _with_causes(measured, paired, stage)

    if built.revisions.base.commit == built.revisions.head.commit:
        notes.insert(0, "The base and the head are the same commit.")
    if measured.interrupted:
        notes.append("The run was interrupted.")
    if any(x.pairs and not paired[x.environment].provenance.proven for x in chosen):
        notes.append(
            "The benchmarks find no module of the project, so what they ran was not traced to a build."
        )
    return Outcome(built, check, measured, date, budget, seconds, notes)


def _check(source: Source, built: Builds, stage: Stage) -> Check:
    """The worst of those in all the environments."""
    arguments, found = source.settings.check, []
    with stage("check") as progress:
        for done, environment in enumerate(built.environments):
            progress(" ".join(arguments), done, len(built.environments))
            found.append(builds.check(environment.builds["head"].python, arguments))
            if found[-1].verdict == "fault":
                return found[-1]
    return max(found, key=lambda check: check.verdict == "untested")


def _with_causes(measured: Measurement, paired: Mapping[str, Pairing], stage: Stage) -> Measurement:
    slower = [x.case for x in measured.cases if x.verdict is CaseVerdict.SLOWER]
    found: dict[str, causes.Cause] = {}
    try:
        with stage("profile") as progress:
            for name, pairing in paired.items():
                found |= causes.find(pairing, [case for case in slower if case.environment == name], progress)
    except KeyboardInterrupt:
        measured = dataclasses.replace(measured, interrupted=True)
    explained = [dataclasses.replace(x, cause=found.get(x.case.name)) for x in measured.cases]
    return dataclasses.replace(measured, cases=explained)
