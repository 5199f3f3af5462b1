"""Tries a relation on its cases, and turns what fails into one finding for each cause.

A failure is first confirmed on other random values, since rounding can flip a sign by chance. It is then
shrunk. What is left of the case is the fault's *trigger*, and later cases avoid it: they would
show the same cause again, and hide any other behind it.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from truestep.verify.blackbox import entries, program, validity
from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.cases import CaseSource
from truestep.verify.blackbox.execution import NOT_EMULATED, Completed
from truestep.verify.blackbox.experiments import Agreed, Crashed, Differed, Outcome
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.runner import SLOW_TO_EMULATE
from truestep.verify.blackbox.wording import condition, on_backend, sentence
from truestep.verify.core.results import Finding, Tally

OTHER_SEEDS = 3
NEEDED = 2
"""Of the other seeds, those on which a difference must show again."""
SHRINK_STEPS = 2400
"""The steps of all the cases that are tried in shrinking one. Each counts as 20 at least."""
MARGINAL = 4
"""A difference of so few tolerances comes and goes with the input, so its trigger says little."""
MOST_FAULTS = 4
"""For one relation. Beyond this they are mostly one cause in several forms."""
_TOO_SLOW = "The work of its step grows quickly with a tensor's size, so the largest tensors were left out"


@dataclass(frozen=True)
class _Known:
    trigger: frozenset[str]
    scope: type[Relation] | str | None
    """The relation or the property whose cases must avoid it, or None for all."""
    only_in_regions: bool = False


class FaultFinder:
    def __init__(self, cases: CaseSource, add: Callable[[Finding], None]) -> None:
        self._source, self._runner, self._add = cases, cases.runner, add
        self._known: list[_Known] = []
        self._sites: set[str] = set()
        self._doubtful_sites: set[str] = set()
        self._reported: set[str] = set()

    def within(self, region: CaseSource) -> "FaultFinder":
        """A finder for a region. It shares with this one what has been found."""
        finder = copy.copy(self)
        finder._source, finder._runner = region, region.runner
        return finder

    def report(self, finding: Finding) -> None:
        key = finding.cause or f"{finding.kind} {finding.summary}"
        if finding.kind == "fault" or key not in self._reported:
            self._reported.add(key)
            self._add(replace(finding, cause=key))

    def check(self, relation: Relation, tally: Tally) -> None:
        for finding in relation.observations() if self._source.root is self._source else ():
            self.report(finding)
        faults, seen = 0, set()
        cases = self._source.spared(relation.cases()) if relation.sparing else relation.cases()
        for proposed in self._source.thinned(cases) if relation.thins else cases:
            while faults < MOST_FAULTS and (case := self._avoiding_known(relation, proposed)):
                if repr(case) in seen:
                    break
                seen.add(repr(case))
                if not self._try(relation, case, tally):
                    break
                faults += 1

    def always_fails(self, name: str, *relations: type[Relation]) -> bool:
        """Whether the property fails even in the simplest case."""
        return any(
            not (x.trigger or x.only_in_regions) and x.scope in (name, *relations) for x in self._known
        )

    def _avoiding_known(self, relation: Relation, case: InputCase) -> InputCase | None:
        """The case without the options that trigger a known finding, or None if more than options do."""
        for known in self._known:
            if known.only_in_regions and self._source.root is self._source:
                continue
            if known.scope in (None, type(relation), relation.name) and known.trigger <= _features(
                relation, case
            ):
                if not (options := sorted(known.trigger & {*case.options, *case.region_options})):
                    return None
                return self._avoiding_known(relation, case.without(options[-1]))
        return case

    def _try(self, relation: Relation, case: InputCase, tally: Tally) -> bool:
        """Whether the case led to a new fault."""
        if self._runner.is_slow_to_emulate(case, for_kernels=relation.name == "kernels"):
            self.report(Finding("untested", relation.name, SLOW_TO_EMULATE, cause=SLOW_TO_EMULATE))
            return False
        if not self._runner.affordable(case):
            self.report(Finding("untested", relation.name, _TOO_SLOW, cause=_TOO_SLOW))
            return False
        experiment = relation.experiment(case)
        outcome = self._runner.judge(experiment)
        if experiment is None or not (isinstance(outcome, Agreed) or relation.applies(case)):
            return False
        tally.examples += 1
        if isinstance(outcome, Agreed):
            tally.moved += outcome.moved
            if explanation := relation.remark(case, outcome):
                self._note(relation, case, explanation)
            return False
        if isinstance(outcome, Crashed):
            tally.discarded += 1
            return self._crashed(relation, case, outcome)
        explained = outcome and relation.averages and relation.explain(case, outcome)
        if outcome is None or not (explained or self._confirmed(relation, case)):
            tally.discarded += 1
            return False
        if explanation := relation.explain(case, outcome):
            tally.moved += explanation.kind == "trait"
            tally.discarded += explanation.kind == "untested"
            self._note(relation, case, explanation)
            return False
        tally.moved += 1
        return self._differed(relation, case)

    def _judge(self, relation: Relation, case: InputCase) -> Outcome:
        outcome = self._runner.judge(relation.experiment(case))
        return outcome if outcome is None or isinstance(outcome, Agreed) or relation.applies(case) else None

    def _confirmed(self, relation: Relation, case: InputCase) -> bool:
        shown = 0
        for tried in range(1, OTHER_SEEDS + 1):
            shown += isinstance(self._judge(relation, case.but(seed=case.seed + tried)), Differed)
            if shown == NEEDED or tried - shown > OTHER_SEEDS - NEEDED:
                break
        return shown == NEEDED

    def _note(self, relation: Relation, case: InputCase, explanation: Explanation) -> None:
        if explanation.general:
            case = self._shrunk(case, lambda x: self._means(relation, x, explanation), only_features=True)
            self._avoid(_features(relation, case), type(relation))
        opening = condition(case) if explanation.general else on_backend(case)
        self.report(
            Finding(
                explanation.kind,
                relation.name,
                sentence(opening + explanation.summary),
                cause=explanation.summary,
            )
        )

    def _means(self, relation: Relation, case: InputCase, explanation: Explanation | None) -> bool:
        outcome = self._judge(relation, case)
        return isinstance(outcome, Differed) and relation.explain(case, outcome) == explanation

    def _differed(self, relation: Relation, case: InputCase) -> bool:
        def fails(smaller: InputCase) -> bool:
            # On two seeds, or a feature would stay in the trigger because of one unlucky draw.
            again = smaller.but(seed=smaller.seed + 1)
            return self._means(relation, smaller, None) and isinstance(self._judge(relation, again), Differed)

        case = self._shrunk(case, fails)
        experiment, outcome = relation.experiment(case), self._judge(relation, case)
        if experiment is None or not isinstance(outcome, Differed):
            return False  # It did not repeat, as with uninitialised memory.
        trigger = _features(relation, case)
        self._remember(relation, case, trigger)
        if outcome.gap < MARGINAL * outcome.tolerance:
            self._avoid(trigger & {case.backend, relation.feature}, type(relation))
        if culprit := relation.culprit(case):
            self._avoid(trigger & {case.backend, culprit}, None)
        wrong = relation.wrong(case)
        finding = entries.differing(self._runner, relation.name, wrong, experiment, outcome, trigger)
        if experiment.expected is None and not self._source.certain(case):
            doubt = f"{finding.summary}. The options' values were guessed, and may not be valid"
            finding = replace(finding, kind="untested", summary=doubt, script=None)
        self.report(finding)
        return True

    def _crashed(self, relation: Relation, case: InputCase, crash: Crashed) -> bool:
        error = crash.error
        if (place := error.place) in self._sites or error.site == NOT_EMULATED:
            return False
        unclaimed = validity.unclaimed(self._source, case)
        if place in self._doubtful_sites and (unclaimed or not self._source.certain(case)):
            return False

        def fails(smaller: InputCase) -> bool:
            if validity.unclaimed(self._source, smaller) and not unclaimed:
                return False
            outcome = self._judge(relation, smaller)
            return isinstance(outcome, Crashed) and outcome.error.site == error.site

        case = self._shrunk(case, fails, only_features=error.refusal)
        experiment, outcome = relation.experiment(case), self._judge(relation, case)
        if experiment is None or not isinstance(outcome, Crashed):
            return False
        is_valid = validity.is_valid(self._source, case, error)
        (self._sites if error.refusal or is_valid else self._doubtful_sites).add(place)
        error, plainly = outcome.error, self._runner.judge(program.Experiment(case, self._runner.plain(case)))
        in_any_run = isinstance(plainly, Crashed) and plainly.error.site == error.site
        trigger = case.features if in_any_run else _features(relation, case)
        doing = "the step" if in_any_run else relation.doing
        excused = error.is_meant if in_any_run else relation.excuses(case, error)
        if in_any_run and self._source.lacking(case):
            return False  # An invalid mix of options, which `runs` notes.
        if in_any_run and self._runs_under_a_scheduler(case):
            summary = sentence(f"{condition(case)}the step needs a scheduler: {error.message}")
            self.report(Finding("untested", relation.name, summary, cause=place))
            return False
        if excused or not is_valid:
            bad_mix = error.refusal and trigger <= {*case.options, *case.region_options}
            if not bad_mix:
                what = "is refused" if error.refusal else "raises, but the input may not be valid"
                opening = (
                    "with a vector, " if validity.is_stray_vector(self._source, case) else condition(case)
                )
                summary = sentence(f"{opening}{doing} {what}: {error.message}")
                self.report(Finding("untested", relation.name, summary, cause=place))
            return False
        if trigger or not error.kernel_fault:  # Other sizes may be free of it.
            self._remember(relation, case, trigger)
        if in_any_run:
            experiment = program.Experiment(case, self._runner.plain(case))
        name = "runs" if in_any_run else relation.name
        self.report(entries.raising(self._runner, name, doing, experiment, error, trigger))
        return True

    def _runs_under_a_scheduler(self, case: InputCase) -> bool:
        """A scheduler leaves `initial_lr` in the groups, which an option may ask for."""
        attach = "if step == 0:\n    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1.0)"
        return isinstance(self._runner.run(case, self._runner.plain(case, before=attach)), Completed)

    def _remember(self, relation: Relation, case: InputCase, trigger: frozenset[str]) -> None:
        if relation.merges_options and case.under_test:
            self._avoid(trigger - {case.under_test[0]}, type(relation))
            self._avoid(trigger - case.options.keys() | {case.under_test[0]}, type(relation))
        self._avoid(trigger, None if trigger else relation.name)
        if "eps" in trigger:  # A large eps and tiny gradients are one condition.
            self._avoid(trigger - {"eps"} | {"tiny-grad"}, relation.name)

    def _avoid(self, trigger: frozenset[str], scope: type[Relation] | str | None) -> None:
        """A fault in one region is taken to have the same cause as its like in another."""
        in_region = self._source.root is not self._source
        self._known.append(_Known(trigger, scope, in_region))
        if in_region and (rest := trigger - self._source.base.features):
            self._known.append(_Known(rest, scope, only_in_regions=True))

    def _shrunk(
        self, case: InputCase, fails: Callable[[InputCase], bool], *, only_features: bool = False
    ) -> InputCase:
        tried = {repr(case): 0}

        def candidates() -> Iterator[InputCase]:
            for smaller in case.simpler(self._source.base.shapes):
                fewer = (
                    smaller.features < case.features
                    if only_features
                    else smaller.features - {"float64"} <= case.features
                )
                if fewer and repr(smaller) not in tried and sum(tried.values()) < SHRINK_STEPS:
                    large = max(map(math.prod, smaller.shapes)) // 2000
                    tried[repr(smaller)] = max(smaller.steps + self._runner.driver.delay + large, 20)
                    yield smaller

        while smaller := next(filter(fails, candidates()), None):
            case = smaller
        return case


def _features(relation: Relation, case: InputCase) -> frozenset[str]:
    return case.features | set(filter(None, [relation.feature]))
