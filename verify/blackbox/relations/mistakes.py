"""A subject that steps exactly as an oracle does has chosen its algorithm, and with it what the options mean.

Most departures from the oracle may still be its design. These relations report those that cannot be.
"""

import functools
import re
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.contents import first_group
from truestep.verify.blackbox.execution import Completed
from truestep.verify.blackbox.likeness import departures
from truestep.verify.blackbox.likeness.departures import Departure
from truestep.verify.blackbox.likeness.search import Likeness, Probe, followed
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations.reference import AgainstOracle
from truestep.verify.core.results import Result

_ONE_MEANING = ("amsgrad", "nesterov", "centered", "dampening")
"""Given the rest of the rule, these leave no room for a design choice but those that are known."""
_LEAST_FOLLOWED = 3
"""Probes that a mistake in the rule must explain, so that it fits by no coincidence of the options."""
_STEP_COUNT = re.compile(r"'?(t|steps?|(step_)?count|iter(ations?)?)('.*)?")


class _Mistake(NamedTuple):
    oracle: str
    probe: Probe
    words: str
    conventions: tuple[Departure, ...]
    """The subject's other departures."""


class _AsItsOracle(AgainstOracle):
    thins = False
    in_regions = False
    about_an_option: ClassVar[bool]

    @functools.cached_property
    def _first_mistake(self) -> _Mistake | None:
        if (found := followed(self.source)) is None:
            return None
        name, taken = found.variant.name, found.variant.departures
        for departure, probe in zip(taken, found.shown_by, strict=True):
            if self._is_mistake(found, departure, probe):
                conventions = tuple(x for x in taken if not (x.mistake or x is departure))
                return _Mistake(name, probe, departure.words, conventions)
        if found.gap and (probe := found.gap.probe).option in _ONE_MEANING:
            if any(x.shows_with == "momentum" or x is departures.CORRECTED for x in taken):
                return None  # Another kind of average has conventions of its own.
            return _Mistake(
                name, probe, f"not with {probe.option}, and follows no known convention for it", taken
            )
        return None

    def _is_mistake(self, found: Likeness, departure: Departure, probe: Probe) -> bool:
        if departure.ignored:
            return departure.ignored in _ONE_MEANING
        if not departure.mistake or (found.followed < _LEAST_FOLLOWED and not probe.option):
            return False
        if found.gap and found.gap.probe.option in ("lr", "betas"):
            return False  # It fitted only at their defaults.
        if departure is departures.SWAPPED_BETAS:  # Its defaults show if it only lists them in another order.
            first, second = found.variant.defaults["betas"]
            return bool(first < second)
        return departure is not departures.COUNT_STUCK or self._has_stuck_count()

    def _has_stuck_count(self) -> bool:
        """With no count, the same steps come from a rule that keeps discounted sums and not averages."""
        ran = self.runner.run(self.base)
        assert isinstance(ran, Completed)
        kept = {**first_group(ran.optimizer), **ran.results}
        counts = [x for key, x in kept.items() if _STEP_COUNT.fullmatch(str(key))]
        return any(float(x) <= 1 for x in counts if isinstance(x, int | float) or getattr(x, "ndim", 1) == 0)

    @property
    def _mistake(self) -> _Mistake:
        assert self._first_mistake
        return self._first_mistake

    @property
    def spec(self) -> str:
        return self._mistake.oracle

    @property
    def conventions(self) -> tuple[Departure, ...]:
        return self._mistake.conventions

    def inapplicable(self) -> str | None:
        """A reference that is given has found the mistake, or makes it none."""
        found = None if self.request.spec or self.request.against else self._first_mistake
        if found and bool(found.probe.option) == self.about_an_option:
            return None
        return "it has no options" if self.about_an_option else "no reference was given"

    def describe(self, result: Result) -> None:
        """`AgainstOracle` has said it."""

    def cases(self) -> Iterable[InputCase]:
        yield self._mistake.probe.case

    def wrong(self, case: InputCase) -> str:
        return f"the step is wrong: it steps as {self.spec} does, but {self._mistake.words}"


class InTheRule(_AsItsOracle):
    name = "reference"
    about_an_option = False

    def idle_options(self) -> tuple[str, ...]:
        """Those whose lack of an effect is this mistake again."""
        found = followed(self.source)
        if found is None or self.inapplicable():
            return ()
        return self.names["betas"] if any(x.part == "betas" for x in found.variant.departures) else ()


class InAnOption(_AsItsOracle):
    name = "options"
    about_an_option = True

    def experiment(self, case: InputCase) -> Experiment | None:
        return super().experiment(case) if self.culprit(case) else None

    def culprit(self, case: InputCase) -> str | None:
        own_names = self.names[str(self._mistake.probe.option)]
        return next((x for x in own_names[::-1] if x in case.options), None)

    def applies(self, case: InputCase) -> bool:
        """Whether it follows the oracle once the option is as in the simplest probe."""
        if not ((name := self.culprit(case)) and (found := followed(self.source))):
            return False
        options = {
            **case.without(name).options,
            **{k: x for k, x in found.plain.options.items() if k == name},
        }
        return self.runner.agrees(super().experiment(case.but(options=options)))
