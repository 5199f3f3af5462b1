"""Finds the first commit that is slower than a good one. Every step is a run of the gate against the good
one."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from truestep.bench.gate import comparison
from truestep.bench.gate.builds import BuildFailed
from truestep.bench.gate.cases import NothingToMeasure
from truestep.bench.gate.outcome import CaseOutcome, CaseVerdict, Outcome
from truestep.bench.gate.revisions import Revision, git
from truestep.bench.gate.sources import Source
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.results import Verdict

Judgement: TypeAlias = Literal["good", "slow", "undecided", "broken"]

_MOST_UNDECIDED = 4
"""Each has cost a whole budget, and its neighbours are likely to be as noisy."""


@dataclass(frozen=True)
class Step:
    revision: Revision
    against: str
    """The commit that it was compared with."""
    judgement: Judgement
    reason: str | None = None
    cases: Sequence[CaseOutcome] = ()


@dataclass
class Bisection:
    good: Revision
    bad: Revision
    steps: list[Step] = field(default_factory=list)
    candidates: list[Revision] = field(default_factory=list)
    """Those that may be the first slow commit, the oldest first. There are none unless the bad one is
    slower."""
    culprit: Revision | None = None
    own_change: Outcome | None = None
    """The culprit against its parent."""
    notes: list[str] = field(default_factory=list)
    interrupted: bool = False

    @property
    def verdict(self) -> Verdict:
        if self.culprit:
            return "fault"
        return "pass" if [x.judgement for x in self.steps] == ["good"] else "untested"


def narrow(count: int, judge: Callable[[int], Judgement], narrowed: Callable[[range], None]) -> None:
    """Of `count` commits in a row, the last is slow, and the parent of the first is good. `narrowed` is told
    each smaller range that holds the first slow one."""
    left, passed_over, undecided = range(count), set[int](), 0
    narrowed(left)
    while (untried := [x for x in left[:-1] if x not in passed_over]) and undecided < _MOST_UNDECIDED:
        # Commits that do not build come in runs, so the next try keeps away from them as from the ends.
        known = [left.start - 1, left[-1], *passed_over]
        index = max(untried, key=lambda x: min(abs(x - other) for other in known))
        if (found := judge(index)) in ("good", "slow"):
            left = range(index + 1, left.stop) if found == "good" else range(left.start, index + 1)
            narrowed(left)
        else:
            passed_over.add(index)
            undecided += found == "undecided"


class Search:
    def __init__(
        self,
        source: Source,
        patterns: Sequence[str],
        budget: float | None,
        stage: comparison.Stage,
        announce: Callable[[Step], None],
    ) -> None:
        self._source, self._stage, self._announce = source, stage, announce
        self._request = comparison.Request(patterns, budget, check=False, profile=False)

    def run(self, good: str, bad: str) -> Bisection:
        revisions = self._source.resolve(good, bad, [])
        self._repository, self._found = revisions.repository, Bisection(revisions.base, revisions.head)
        line = self._line(revisions.base.commit, revisions.head.commit)
        if not line:
            raise CannotRun(f"{bad} does not descend from {good}. Give the older and quicker revision first.")
        try:
            self._search(line)
        except KeyboardInterrupt:
            self._found.interrupted = True
        return self._found

    def _search(self, line: list[Revision]) -> None:
        found = self._found
        whole = self._compare(self._request)
        found.notes += whole.notes
        first = self._record(_step(whole))
        if first.judgement != "slow":
            return
        slower = [x.case.name for x in first.cases if x.verdict is CaseVerdict.SLOWER]
        self._request = dataclasses.replace(self._request, only=slower, until_slower=True)
        good, parent = found.good.commit, self._narrow(found.good.commit, line)
        while len(found.candidates) == 1 and (branch := self._slow_branch(found.candidates[0], parent)):
            merge, (good, line) = found.candidates[0], branch
            found.notes.append(f"The slowdown came with the merge {merge.commit[:8]}, from its branch.")
            parent = self._narrow(good, line)
        if len(found.candidates) == 1:
            self._confirm(found.candidates[0], parent, line)

    def _narrow(self, good: str, line: list[Revision]) -> str:
        """Gives the last commit that is good."""

        def narrowed(left: range) -> None:
            self._found.candidates = line[left.start : left.stop]

        narrow(len(line), lambda index: self._judge(good, line[index]).judgement, narrowed)
        return [good, *(x.commit for x in line)][line.index(self._found.candidates[0])]

    def _slow_branch(self, merge: Revision, parent: str) -> tuple[str, list[Revision]] | None:
        """Where a merged branch forked, and its commits, if it was slower than that before it was merged."""
        for tip in self._git("rev-parse", f"{merge.commit}^@").split():
            forks = self._git("rev-list", "--boundary", tip, f"^{parent}").split()
            if tip != parent and any(x.startswith("-") for x in forks):
                fork = self._git("merge-base", parent, tip)
                if (line := self._line(fork, tip)) and self._judge(fork, line[-1]).judgement == "slow":
                    return fork, line
        return None

    def _confirm(self, commit: Revision, parent: str, line: list[Revision]) -> None:
        """A commit may only be the one at which many small rises have reached the threshold."""
        found = self._found
        self._source.resolve(parent, commit.commit, [])
        found.own_change = self._compare(dataclasses.replace(self._request, profile=True, until_slower=False))
        step = self._record(_step(found.own_change))
        large = (x for x in step.cases if abs((x.ratio or 1) - 1) > x.case.threshold / 2)
        if step.judgement != "good" or any(map(_is_worse, large)):
            found.culprit = commit
            if step.judgement == "good":
                found.notes.append("It adds less than the threshold. With earlier commits, it reaches that.")
            return
        level = {
            x.revision.commit
            for x in found.steps[:-1]
            if x.judgement == "good" and not any(map(_is_worse, x.cases))
        }
        line = line[: line.index(commit) + 1]
        found.candidates = line[max((i + 1 for i, x in enumerate(line) if x.commit in level), default=0) :]
        found.notes.append(
            f"The threshold is reached at {commit.commit[:8]}, which adds under half of it, or nothing "
            "measurable. The slowdown is spread over several commits, or noise misled a step. A lower "
            "--threshold looks closer."
        )

    def _judge(self, good: str, revision: Revision) -> Step:
        self._source.resolve(good, revision.commit, [])
        try:
            return self._record(_step(self._compare(self._request)))
        except BuildFailed as failure:
            cause = str(failure).partition("failed: ")[2].partition("\n")[0].rstrip(".")
            whose = "it" if failure.side == "head" else good[:8]
            return self._record(Step(revision, good, "broken", f"{whose} does not build: {cause}"))
        except NothingToMeasure as error:
            return self._record(Step(revision, good, "broken", str(error).splitlines()[0]))

    def _compare(self, request: comparison.Request) -> Outcome:
        outcome = comparison.compare(self._source, request, self._stage)
        if outcome.measurement.interrupted:
            raise KeyboardInterrupt
        return outcome

    def _record(self, step: Step) -> Step:
        self._found.steps.append(step)
        self._announce(step)
        return step

    def _line(self, good: str, bad: str) -> list[Revision]:
        """The commits after `good` up to `bad`, along first parents wherever those descend from `good`."""
        listed = self._git("rev-list", "--ancestry-path", "--format=%P%x00%at%x00%s", f"{good}..{bad}").split(
            "\n"
        )
        commits = {
            x.removeprefix("commit "): y.split("\0") for x, y in zip(listed[::2], listed[1::2], strict=False)
        }
        line, commit = [], bad
        while commit in commits:
            parents, seconds, subject = commits[commit]
            line.append(Revision(commit[:8], commit, 1000 * int(seconds), subject))
            commit = next(x for x in parents.split() if x in commits or x == good)
        return line[::-1]

    def _git(self, *arguments: str) -> str:
        return git(self._repository, *arguments)


def _step(outcome: Outcome) -> Step:
    """Cases that cannot be run on the good commit either say nothing of any other."""
    revisions, cases = outcome.builds.revisions, outcome.measurement.cases
    told = [x for x in cases if x.verdict.effect and "base" not in x.case.failures] or cases
    unsure = [x for x in told if x.verdict not in (CaseVerdict.PASS, CaseVerdict.FASTER)]
    judgement: Judgement = "good"
    reason = None
    if any(x.verdict is CaseVerdict.SLOWER for x in cases):
        judgement = "slow"
    elif not told:
        judgement, reason = "broken", "it does not have the benchmark"
    elif unsure:
        judgement = "undecided" if unsure[0].case.measurable else "broken"
        reason = f"{unsure[0].case.name}: {unsure[0].reason}"
    return Step(revisions.head, revisions.base.commit, judgement, reason, cases)


def _is_worse(found: CaseOutcome) -> bool:
    """Measurably, though perhaps by less than the threshold."""
    return (found.high or 1) < 1 if found.case.higher_is_better else (found.low or 1) > 1
