"""Tries a relation on its cases, and turns what fails into one finding for each cause.

A failure is first confirmed on other random values, since rounding can flip a sign by chance. It is then
shrunk. What is left of the case is the fault's *trigger*, and later cases steer clear of it: they would
show the same cause again, and hide any other behind it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from truestep.verify.blackbox import entries, program
from truestep.verify.blackbox.case import Case
from truestep.verify.blackbox.cases import Cases
from truestep.verify.blackbox.execution import Ran
from truestep.verify.blackbox.experiments import Agreed, Crashed, Differed, Outcome
from truestep.verify.blackbox.relations.base import Meaning, Relation
from truestep.verify.blackbox.wording import condition, sentence
from truestep.verify.core.literals import keywords
from truestep.verify.core.results import Finding, Tally

OTHER_SEEDS = 3
NEEDED = 2
"""Of the other seeds, those on which a difference must show again."""
SHRINK_STEPS = 2400
"""The steps of all the cases that are tried in shrinking one. Each counts as 20 at least."""
MARGINAL = 4
"""A difference of so few tolerances comes and goes with the input, so its trigger says little."""
MOST_FAULTS = 4
"""For one relation. Beyond this they are mostly one cause in several guises."""


@dataclass(frozen=True)
class _Known:
    trigger: frozenset[str]
    scope: type[Relation] | str | None
    """The relation or the property whose cases it spoils, or None for all."""


class Search:
    def __init__(self, cases: Cases, report: Callable[[Finding], None]) -> None:
        self._all, self._lab, self._report = cases, cases.lab, report
        self._known: list[_Known] = []
        self._sites: set[str] = set()
        self._doubtful_sites: set[str] = set()
        self._said: set[str] = set()

    def say(self, finding: Finding) -> None:
        key = finding.cause or f"{finding.kind} {finding.summary}"
        if finding.kind == "fault" or key not in self._said:
            self._said.add(key)
            self._report(replace(finding, cause=key))

    def check(self, relation: Relation, tally: Tally) -> None:
        for finding in relation.observations():
            self.say(finding)
        faults, seen = 0, set()
        for proposed in self._all.thinned(relation.cases()) if relation.thins else relation.cases():
            while faults < MOST_FAULTS and (case := self._clear_of_known(relation, proposed)):
                if repr(case) in seen:
                    break
                seen.add(repr(case))
                if not self._try(relation, case, tally):
                    break
                faults += 1

    def spoilt(self, name: str, *relations: type[Relation]) -> bool:
        """Whether the property fails even in the plainest case."""
        return any(not x.trigger and x.scope in (name, *relations) for x in self._known)

    def _clear_of_known(self, relation: Relation, case: Case) -> Case | None:
        """The case without the options that trigger a known finding, or None if more than options do."""
        for known in self._known:
            if known.scope in (None, type(relation), relation.name) and known.trigger <= _features(
                relation, case
            ):
                if not (options := sorted(known.trigger & case.options.keys())):
                    return None
                return self._clear_of_known(relation, case.without(options[-1]))
        return case

    def _try(self, relation: Relation, case: Case, tally: Tally) -> bool:
        """Whether the case led to a new fault."""
        if "bfloat16" in case.used_dtypes and self._lab.interprets(case):
            return False  # The interpreter's bfloat16 is wrong.
        experiment = relation.experiment(case)
        if experiment is None:
            return False
        tally.examples += 1
        outcome = self._lab.judge(experiment)
        if isinstance(outcome, Agreed):
            tally.moved += outcome.moved
            if meaning := relation.remark(case, outcome):
                self._note(relation, case, meaning)
            return False
        if isinstance(outcome, Crashed):
            tally.discarded += 1
            return self._crashed(relation, case, outcome)
        if outcome is None or not self._confirmed(relation, case):
            tally.discarded += 1
            return False
        if meaning := relation.explain(case, outcome):
            tally.moved += meaning.kind == "trait"
            tally.discarded += meaning.kind == "untested"
            self._note(relation, case, meaning)
            return False
        tally.moved += 1
        return self._differed(relation, case)

    def _judge(self, relation: Relation, case: Case) -> Outcome:
        return self._lab.judge(relation.experiment(case))

    def _confirmed(self, relation: Relation, case: Case) -> bool:
        shown = 0
        for tried in range(1, OTHER_SEEDS + 1):
            shown += isinstance(self._judge(relation, case.but(seed=case.seed + tried)), Differed)
            if shown == NEEDED or tried - shown > OTHER_SEEDS - NEEDED:
                break
        return shown == NEEDED

    def _note(self, relation: Relation, case: Case, meaning: Meaning) -> None:
        if meaning.general:
            case = self._shrunk(case, lambda x: self._means(relation, x, meaning), only_features=True)
            self._known.append(_Known(_features(relation, case), type(relation)))
        opening = condition(case) if meaning.general else f"On the {case.path} path, " * bool(case.path)
        self.say(
            Finding(meaning.kind, relation.name, sentence(opening + meaning.summary), cause=meaning.summary)
        )

    def _means(self, relation: Relation, case: Case, meaning: Meaning | None) -> bool:
        outcome = self._judge(relation, case)
        return isinstance(outcome, Differed) and relation.explain(case, outcome) == meaning

    def _differed(self, relation: Relation, case: Case) -> bool:
        def fails(smaller: Case) -> bool:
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
            self._known.append(_Known(trigger & {case.path, relation.feature}, type(relation)))
        option = keywords(dict([case.under_test])) if case.under_test else ""
        wrong = relation.fault.format(option=option, path=next(iter(self._lab.signature.paths)))
        finding = entries.differing(self._lab, relation.name, wrong, experiment, outcome, trigger)
        if experiment.expected is None and not self._all.certain(case):
            doubt = f"{finding.summary}. The values were guessed, and may not be valid"
            finding = replace(finding, kind="untested", summary=doubt, script=None)
        self.say(finding)
        return True

    def _crashed(self, relation: Relation, case: Case, crash: Crashed) -> bool:
        error = crash.error
        if (place := error.place) in self._sites:
            return False
        if place in self._doubtful_sites and not self._all.certain(case):
            return False

        def fails(smaller: Case) -> bool:
            outcome = self._judge(relation, smaller)
            return isinstance(outcome, Crashed) and outcome.error.site == error.site

        case = self._shrunk(case, fails, only_features=error.refusal)
        experiment, outcome = relation.experiment(case), self._judge(relation, case)
        if experiment is None or not isinstance(outcome, Crashed):
            return False
        (self._sites if error.refusal or self._all.certain(case) else self._doubtful_sites).add(place)
        error, plainly = outcome.error, self._lab.judge(program.Experiment(case, self._lab.plain(case)))
        in_any_run = isinstance(plainly, Crashed) and plainly.error.site == error.site
        trigger = case.features if in_any_run else _features(relation, case)
        doing = "the step" if in_any_run else relation.doing
        beyond = (relation.may_crash and not in_any_run) or "complex" in trigger
        if in_any_run and self._runs_under_a_scheduler(case):
            summary = sentence(f"{condition(case)}the step needs a scheduler: {error.message}")
            self.say(Finding("untested", relation.name, summary, cause=place))
            return False
        if error.refusal or error.in_constructor or beyond or not self._all.certain(case):
            if not (error.refusal and trigger <= case.options.keys()):  # Options that do not go together.
                what = "is refused" if error.refusal else "raises, and may not be valid"
                summary = sentence(f"{condition(case)}{doing} {what}: {error.message}")
                self.say(Finding("untested", relation.name, summary, cause=place))
            return False
        self._remember(relation, case, trigger)
        if in_any_run:
            experiment = program.Experiment(case, self._lab.plain(case))
        name = "runs" if in_any_run else relation.name
        self.say(entries.raising(self._lab, name, doing, experiment, error, trigger))
        return True

    def _runs_under_a_scheduler(self, case: Case) -> bool:
        """A scheduler leaves `initial_lr` in the groups, which an option may ask for."""
        attach = "if step == 0:\n    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1.0)"
        return isinstance(self._lab.run(case, self._lab.plain(case, before=attach)), Ran)

    def _remember(self, relation: Relation, case: Case, trigger: frozenset[str]) -> None:
        if relation.merges_options and case.under_test:
            self._known.append(_Known(trigger - {case.under_test[0]}, type(relation)))
            self._known.append(_Known(trigger - case.options.keys() | {case.under_test[0]}, type(relation)))
        self._known.append(_Known(trigger, None if trigger else relation.name))
        if "eps" in trigger:  # A large eps and tiny gradients are one condition.
            self._known.append(_Known(trigger - {"eps"} | {"tiny-grad"}, relation.name))

    def _shrunk(self, case: Case, fails: Callable[[Case], bool], *, only_features: bool = False) -> Case:
        tried = {repr(case): 0}

        def candidates() -> Iterator[Case]:
            for smaller in case.simpler(self._all.base.shapes):
                fewer = (
                    smaller.features < case.features
                    if only_features
                    else smaller.features - {"float64"} <= case.features
                )
                if fewer and repr(smaller) not in tried and sum(tried.values()) < SHRINK_STEPS:
                    tried[repr(smaller)] = max(smaller.steps + self._lab.driver.delay, 20)
                    yield smaller

        while smaller := next(filter(fails, candidates()), None):
            case = smaller
        return case


def _features(relation: Relation, case: Case) -> frozenset[str]:
    return case.features | set(filter(None, [relation.feature]))
