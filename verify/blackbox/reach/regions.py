"""Searches for inputs that run code which the usual cases do not. Every property is then tried on each.

A *region* is such an input: other shapes, a dtype, an option's value, a key in the groups or later steps.
It becomes a `CaseSource` of its own, whose base case has that input.
"""

import math
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.cases import LONG_RUN, MOST_SPARSE, CaseSource, Region
from truestep.verify.blackbox.execution import Completed, Raised
from truestep.verify.blackbox.experiments import ExperimentRunner
from truestep.verify.blackbox.program import Driver
from truestep.verify.blackbox.reach import candidates
from truestep.verify.blackbox.reach.candidates import Change
from truestep.verify.blackbox.reach.conditions import Conditions
from truestep.verify.blackbox.reach.tracer import Positions, Visited
from truestep.verify.core.signature import GROUP

MOST_REGIONS = 10
MOST_NESTED = 3
"""Changes, each of which opens code behind a condition that the one before it has opened."""
MOST_LINES = 500_000
"""That the search may run. That takes a few seconds, and is enough for 500 inputs to Adam."""
_MOST_KEYS = 8
_ELEMENTS_A_LINE = 25
"""Drawing and stepping so many elements takes as long as a traced line."""
_ELEMENTS = 2000
"""So many elements take as long as an operation's overhead."""


@dataclass
class Regions:
    open: list[CaseSource]
    crashing: list[CaseSource]
    """Those whose base case raises."""
    left_out: int
    """The number that were found beyond the limit."""


@dataclass(frozen=True)
class _Input:
    runner: ExperimentRunner
    case: InputCase
    region: Region
    changes: tuple[Change, ...] = ()
    opens: Positions = field(default_factory=set)
    """The instructions that it was the first to run."""

    def changed(self, change: Change) -> "_Input":
        runner, before = self.runner, self.region
        case = self.case.but(
            **change.case,
            region_options={**self.case.region_options, **change.options},
            region=(*self.case.region, *filter(None, [change.feature])),
            shape_matters=self.case.shape_matters or "shapes" in change.case,
        )
        driver = replace(runner.driver, **change.driver)
        length = _length(case, driver) / _length(self.case, runner.driver)
        if change.driver or length >= LONG_RUN:  # Otherwise the runs so far serve here too.
            runner = runner.changed(driver, length)
        guessed = () if change.valid else change.options
        region = Region(before.kinds | {change.kind}, before.guessed.union(guessed), before.length * length)
        return _Input(runner, case, region, (*self.changes, change))

    def takes(self, change: Change) -> bool:
        kinds = self.region.kinds
        return change.kind not in kinds and not (change.kind == "shapes" and "size" in kinds)


def find(root: CaseSource) -> Regions:
    return _Search(root).run()


class _Search:
    def __init__(self, root: CaseSource) -> None:
        self._root, self._tracer = root, root.runner.executor.tracer
        self._conditions = Conditions()
        self._covered = Visited()
        """What every property runs, in the root or in a region."""
        self._crashing: dict[str, _Input] = {}
        self._plain: dict[str, Positions] = {}
        self._lines_left = MOST_LINES * (20 if root.thorough else 1)
        self._usual_lines = 0

    def run(self) -> Regions:
        root = self._root
        simplest = _Input(root.runner, root.base, Region())
        # Some relations judge the last parameter alone, so code for the shape of the first is not covered.
        self._cover(replace(simplest, case=root.base.but(shapes=root.base.shapes[-1:] * 2)))
        self._usual_lines = self._visit(simplest, all_backends=False)[0].count
        found: list[_Input] = []
        waiting = deque([simplest])
        while waiting and self._lines_left > 0:
            parent = waiting.popleft()
            if parent is simplest or self._tracer.has_untaken_branch(
                parent.opens, self._covered.instructions
            ):
                opened = [x for change in self._changes(parent) if (x := self._try(parent, change))]
                found += opened
                waiting += (x for x in opened if len(x.changes) < MOST_NESTED)
        merged = sorted(self._merged(found), key=lambda x: -len(x.opens))
        kept = merged[: None if root.thorough else MOST_REGIONS]
        sources = [
            [root.within(x.runner, x.case, x.region) for x in each]
            for each in (kept, self._crashing.values())
        ]
        return Regions(sources[0], sources[1], len(merged) - len(kept))

    def _changes(self, parent: _Input) -> list[Change]:
        for options in self._root.few_options[:2]:
            for case in self._on_backends(parent.case.but(options=options)):
                self._watch(parent.runner, case)
        ran = parent.runner.run(parent.case)
        groups = getattr(ran.optimizer, "param_groups", []) if isinstance(ran, Completed) else []
        shapes, driver = parent.case.shapes, parent.runner.driver
        return list(candidates.changes(self._root, shapes, driver, self._conditions, next(iter(groups), {})))

    def _watch(self, runner: ExperimentRunner, case: InputCase) -> None:
        self._conditions.start_run()
        with self._tracer.in_detail(self._conditions.see):
            runner.run_afresh(case, runner.plain(case))

    def _cover(self, given: _Input) -> None:
        """Relations mix the root's options into a region's cases too, unless its runs are long."""
        for options in self._root.few_options if given.region.length < LONG_RUN else [{}]:
            others = {name: x for name, x in options.items() if name not in given.case.region_options}
            visited, error = self._visit(replace(given, case=given.case.but(options=others)), True)
            if not error:
                self._covered |= visited

    def _on_backends(self, case: InputCase) -> Iterator[InputCase]:
        cases = (case.but(backend=backend) for backend in self._root.backends)
        return map(self._shortened, cases)

    def _shortened(self, case: InputCase) -> InputCase:
        return case.but(steps=1) if self._root.runner.is_slow_to_emulate(case) else case

    def _visit(self, given: _Input, all_backends: bool) -> tuple[Visited, Raised | None]:
        """What the input runs, and what it raises on the simplest back end."""
        with self._tracer.in_detail() as visited:
            for case in self._on_backends(given.case) if all_backends else [self._shortened(given.case)]:
                ran = given.runner.run_afresh(case, given.runner.plain(case))
                if error := (ran if isinstance(ran, Raised) and case.backend is None else None):
                    break
        self._lines_left -= visited.count + sum(map(math.prod, given.case.shapes)) // _ELEMENTS_A_LINE
        return visited, error

    def _try(self, parent: _Input, change: Change) -> _Input | None:
        """The changed input, if the step runs on it and it opens code."""
        if not parent.takes(change):
            return None
        tried = parent.changed(change)
        # Every single change is tried, however slow the subject is, unless it also takes many more steps.
        steps = tried.runner.driver.delay - self._root.runner.driver.delay
        if (parent.changes or steps) and self._usual_lines * (
            1 + steps / tried.case.steps
        ) > self._lines_left:
            return None
        elements = max(map(math.prod, tried.case.shapes))
        if tried.runner.driver.needs == "sparse" and elements > MOST_SPARSE:
            return None
        if not tried.runner.affordable(tried.case):
            return None
        visited, error = self._visit(tried, all_backends=not parent.changes)
        if error:
            if fuller := self._with_better_keys(tried, error):
                return self._try(parent, fuller)
            # Sparse gradients are valid input only for a class that has code for them.
            claimed = change.kind != "sparse" or not visited.lines <= self._covered.lines
            meant = error.refusal or error.in_constructor or not error.in_subject
            if claimed and not (meant or tried.region.guessed):
                self._crashing.setdefault(error.site, tried)
            return None
        if any(type(value) is str for value in change.options.values()):  # Such as a kind of weight decay.
            others = {k: x for k, x in self._root.few_options[-1].items() if k not in change.options}
            beside, error = self._visit(replace(tried, case=tried.case.but(options=others)), False)
            visited |= Visited() if error else beside
        if visited.instructions <= self._covered.instructions:
            return None
        before = set(self._covered.instructions)
        self._cover(tried)
        return replace(tried, opens=self._covered.instructions - before)

    def _with_better_keys(self, tried: _Input, error: Raised) -> Change | None:
        """One key in a group may call for others, as a rank does for a scale and a kind of projection."""
        change, missing = tried.changes[-1], re.fullmatch(r"KeyError: '(\w+)'", error.message)
        if not change.kind.startswith(GROUP) or len(change.options) >= _MOST_KEYS:
            return None
        self._watch(tried.runner, tried.case)
        if missing and GROUP + missing[1] not in change.options:
            better = {GROUP + missing[1]: candidates.key_values(self._conditions, missing[1])[0]}
        else:  # The run has now come far enough to show with which strings a key is compared.
            numbers = (name for name, value in change.options.items() if not isinstance(value, str))
            values = ((x, candidates.key_values(self._conditions, x.removeprefix(GROUP))) for x in numbers)
            better = {name: x[0] for name, x in values if isinstance(x[0], str)}
        return replace(change, options={**change.options, **better}, valid=False) if better else None

    def _merged(self, found: list[_Input]) -> list[_Input]:
        """Fewer inputs that open the same code. Shrinking takes them apart again for a fault."""
        merged: list[_Input] = []
        for one in found:
            both = ((i, x) for i, other in enumerate(merged) if (x := self._both(other, one)))
            if first := next(both, None):
                merged[first[0]] = first[1]
            else:
                merged.append(one)
        return merged

    def _both(self, one: _Input, other: _Input) -> _Input | None:
        if one.runner.driver != other.runner.driver or one.case.dtypes != other.case.dtypes:
            return None
        if (one.region.length < LONG_RUN) != (other.region.length < LONG_RUN):
            return None
        both = one
        for change in (x for x in other.changes if x not in one.changes):
            if not both.takes(change):
                return None
            both = both.changed(change)
        visited, error = self._visit(both, all_backends=False)
        alone = (self._plainly_opened(x) for x in (one, other))
        if error or not all(x and x <= visited.instructions for x in alone):
            return None
        return replace(both, opens=one.opens | other.opens)

    def _plainly_opened(self, given: _Input) -> Positions:
        """What it opens on the simplest back end, with no further option."""
        if (key := repr(given.changes)) not in self._plain:
            self._plain[key] = self._visit(given, all_backends=False)[0].instructions
        return self._plain[key] & given.opens


def _length(case: InputCase, driver: Driver) -> float:
    """An estimate of how long a run takes, in steps of a small tensor."""
    return (case.steps + driver.delay) * sum(1 + math.prod(shape) / _ELEMENTS for shape in case.shapes)
