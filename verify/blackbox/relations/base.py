"""What a relation has to say: on which cases, which two runs must agree, and what it means if they do not."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.cases import CaseSource
from truestep.verify.blackbox.execution import Completed, Raised
from truestep.verify.blackbox.experiments import PARAMETERS, Agreed, Differed
from truestep.verify.blackbox.program import Experiment, TrainingRun
from truestep.verify.core.literals import keywords
from truestep.verify.core.request import Request
from truestep.verify.core.results import Finding, Kind, Result


@dataclass(frozen=True)
class Explanation:
    """Why a difference is not a fault."""

    kind: Kind
    summary: str
    general: bool = True
    """Whether it explains all richer cases too, so that they need not be tried."""


def counting(what: str, count: str) -> str:
    """The end of a run whose one result is a number that should be zero."""
    return f"results(optimizer, params)\nreturn {{{f'the number of {what}'!r}: torch.tensor({count})}}"


class Relation:
    name: ClassVar[str]
    fault: ClassVar[str]
    """What is wrong if it fails. `{backend}` and `{option}` are filled in."""
    feature: ClassVar[str | None] = None
    """What the relation does to the subject that a plain run does not. It is part of a fault's trigger."""
    doing: ClassVar[str] = "the step"
    """The action that a finding names if only this relation's run raises."""
    needs_gradients: ClassVar[bool] = False
    """Whether it sets `.grad` itself, which a subject that is driven through a closure does not allow."""
    needs_groups: ClassVar[bool] = False
    may_crash: ClassVar[bool] = False
    """Whether its input goes beyond what every optimizer should take, so that any error is a refusal."""
    thins: ClassVar[bool] = True
    """Whether a subject with slow steps gets only a part of the cases."""
    sparing: ClassVar[bool] = False
    """Whether it is about the code around the arithmetic, and so gets fewer cases where runs are costly."""
    in_regions: ClassVar[bool] = True
    """Whether it is tried again on each input that opens further code."""
    tallied: ClassVar[bool] = True
    """Whether its examples count towards a pass. Those that check only a detail of the property do not."""
    about_the_rule: ClassVar[bool] = False
    """Whether it is a law of every rule. It adds nothing where a reference has shown the rule wrong."""
    averages: ClassVar[bool] = False
    """Whether its result is a mean over many elements. A trait then needs no confirming on other seeds."""
    merges_options: ClassVar[bool] = False
    """Whether failures that differ only in the option under test have one cause."""

    def __init__(self, cases: CaseSource, request: Request) -> None:
        self.source, self.runner, self.base, self.request = cases, cases.runner, cases.base, request

    @property
    def optimizer(self) -> Any:
        """The subject after an ordinary run. Other relations see the same object, so it is only read."""
        ran = self.runner.run(self.base)
        return ran.optimizer if isinstance(ran, Completed) else None

    def inapplicable(self) -> str | None:
        """Why the subject has nothing that this could test."""
        return None

    def cases(self) -> Iterable[InputCase]:
        raise NotImplementedError

    def experiment(self, case: InputCase) -> Experiment | None:
        """None if the case is not one to which the relation applies. Shrinking proposes such cases."""
        raise NotImplementedError

    def wrong(self, case: InputCase) -> str:
        """What is wrong if the case fails."""
        option = keywords(dict([case.under_test])) if case.under_test else ""
        return self.fault.format(option=option, backend=self.runner.backend_name(None))

    def culprit(self, case: InputCase) -> str | None:
        """An option that alone explains the failing case. Its other options only make the fault visible."""
        return None

    def applies(self, case: InputCase) -> bool:
        """A precondition that is costly to test. It is asked only if the runs do not agree."""
        return True

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        """What a confirmed difference means, if not a fault."""
        return None

    def excuses(self, case: InputCase, error: Raised) -> bool:
        """Whether an error that only this relation's run raises is no fault."""
        return self.may_crash or error.refusal or error.in_constructor

    def remark(self, case: InputCase, agreement: Agreed) -> Explanation | None:
        """Something worth knowing about a case that passed."""
        return None

    def observations(self) -> Iterator[Finding]:
        """Traits that need no search."""
        yield from ()

    def describe(self, result: Result) -> None:
        """Adds to the result what is known of the subject even if the relation does not apply."""

    def given(self, case: InputCase, name: str, value: Any, **changes: Any) -> TrainingRun:
        """The plain run, with one more option."""
        options = {**case.options, name: value}
        return self.runner.plain(case.but(options=options), f"with {keywords({name: value})}", **changes)

    def with_and_without(self, case: InputCase) -> Experiment:
        """It fails if the option under test changes nothing."""
        assert case.under_test
        actual, expected = self.given(case, *case.under_test), self.runner.plain(case, "without it")
        return Experiment(case, actual, expected, PARAMETERS, must_differ=True)

    def step_of(self, case: InputCase) -> int:
        """The step at which the relation acts. Unless it is the first, it comes after any delay."""
        return case.at and case.at + self.runner.driver.delay

    def trait(self, summary: str) -> Finding:
        return Finding("trait", self.name, summary)

    def unless_random(self, case: InputCase) -> Explanation | None:
        """For relations that change which element gets which random number."""
        if self.runner.is_random(Experiment(case, self.runner.plain(case))):
            return Explanation(
                "untested", "it draws random numbers, so runs in another order cannot be compared"
            )
        return None
