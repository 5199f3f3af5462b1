"""Runs that should take the same steps: on another back end, and maximizing the negated loss."""

import re
from collections.abc import Iterable

from truestep.verify.blackbox import program, tolerance
from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.cases import CaseSource
from truestep.verify.blackbox.experiments import PARAMETERS, Agreed, Differed
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.relations.training import resuming
from truestep.verify.core.request import Request

_FLOAT32_SCALARS = Explanation(
    "trait",
    "it computes with float32 scalars, which limits the accuracy of float64 parameters",
    general=False,
)
_FLOAT64_ROUNDING = 1e-10
"""As a share of the update, with room for any amplification that a float32 scalar would get too."""


class Backends(Relation):
    name = "paths"
    fault = "the step differs from the step on the {backend} back end"

    def __init__(self, cases: CaseSource, request: Request) -> None:
        super().__init__(cases, request)
        self._unused_state: set[str] = set()

    def inapplicable(self) -> str | None:
        return "it has only one back end that runs here" if len(self.source.backends) == 1 else None

    def cases(self) -> Iterable[InputCase]:
        source = self.source
        yield from source.cross([*source.all_options, *source.option_pairs])
        unusual = [
            *source.odd_values,
            *source.odd_shapes,
            *source.missing_gradients,
            *source.missing_among_equals,
            source.float64,
            source.mixed_dtypes,
        ]
        yield from source.cross(source.few_options, unusual)
        yield from source.cross(source.few_options[-1:], source.large)
        yield from source.drawn

    def experiment(self, case: InputCase) -> Experiment | None:
        if case.backend is None:
            return None
        expected = self.runner.on_backend(case.but(backend=None))
        used = "^" + "".join(f"(?!{re.escape(key)})" for key in sorted(self._unused_state))
        only = PARAMETERS if "half" in case.features else used
        return Experiment(case, self.runner.on_backend(case), expected, only)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        if self._is_from_float32_scalars(case, difference):
            return _FLOAT32_SCALARS
        if program.is_state(difference.key) and self._state_is_interchangeable(case):
            key = difference.key.partition(" of ")[0]
            self._unused_state.add(key)
            summary = f"its state {key} differs between back ends, but no step depends on that"
            return Explanation("trait", summary, general=False)
        return self.unless_random(case)

    def _is_from_float32_scalars(self, case: InputCase, difference: Differed) -> bool:
        """Whether rounding the scalars to float32 can cause this much, and nothing else adds to it.

        torch makes scalars in the default dtype. So the difference must stay with float64 parameters, and go
        with a float64 default. Each back end must also step as it does with float64 parameters.
        """
        given, wide = self.experiment(case), self.experiment(case.but(dtypes=("float64",)))
        if not (given and given.expected and wide):
            return False
        share = tolerance.float32_scalar_share({**self.runner.signature.defaults, **given.actual.options})
        return (
            difference.gap <= difference.tolerance + share * difference.scale
            and self.runner.differs(wide)
            and self.runner.agrees(wide.but(float64_default=True))
            and all(
                self.runner.agrees(given.but(actual=run, expected=run.but(convert="x.double()")))
                for run in (given.actual, given.expected)
            )
        )

    def _state_is_interchangeable(self, case: InputCase) -> bool:
        """Whether the case's back end and the simplest can each go on from the other's state."""
        cases, many_options = [case], case.but(options=self.source.few_options[-1])
        # If the parameters differ with many options anyway, that is a finding of its own.
        longer = self.experiment(many_options.but(steps=case.steps + 3))
        if longer and not self.runner.differs(longer.but(only=PARAMETERS)):
            cases.append(many_options)
        return all(
            self._goes_on(each, case.backend, None) and self._goes_on(each, None, case.backend)
            for each in cases
        )

    def _goes_on(self, case: InputCase, first: str | None, second: str | None) -> bool:
        """Whether one back end can take over the other's state, with no effect on the parameters."""
        longer = case.but(steps=case.steps + 3)
        start, rest = (self.runner.plain(longer.but(backend=backend)) for backend in (first, second))
        names = {name for flags in self.runner.signature.paths.values() for name in flags}
        flags = {
            name: rest.options.get(name, self.runner.signature.defaults.get(name)) for name in sorted(names)
        }
        switch = f"for group in optimizer.param_groups:\n    group.update({flags!r})"
        handed = start.but(
            before=resuming(self.runner, rest, case.steps + self.runner.driver.delay, then=switch)
        )
        return self.runner.agrees(Experiment(longer, handed, rest, PARAMETERS))

    def remark(self, case: InputCase, agreement: Agreed) -> Explanation | None:
        return (
            _FLOAT32_SCALARS
            if case.used_dtypes == {"float64"} and agreement.gap > _FLOAT64_ROUNDING
            else None
        )


class Maximize(Relation):
    name = "maximize"
    fault = "maximize=True on negated gradients steps differently from maximize=False"
    feature = "maximize"

    def inapplicable(self) -> str | None:
        return None if self.source.settings.get("maximize") else "it has no maximize option"

    def cases(self) -> Iterable[InputCase]:
        for case in (*self.source.cross(self.source.all_options), *self.source.drawn):
            yield case.without("maximize")

    def experiment(self, case: InputCase) -> Experiment:
        # With no argument where that minimizes, since other relations have made that run already.
        minimizing = {"maximize": False} if self.source.known["maximize"].default is not False else {}
        expected = self.runner.plain(case.but(options={**case.options, **minimizing}))
        actual = self.runner.plain(case.but(options={**case.options, "maximize": True}))
        actual = actual.but(about="with maximize=True and every gradient negated", negate=True)
        return Experiment(case, actual, expected.but(about="with maximize=False"), PARAMETERS)
