"""Runs that should be the same step: another path, and the mirrored problem."""

import itertools
import re
from collections.abc import Iterable, Iterator

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.cases import CaseSource
from truestep.verify.blackbox.experiments import PARAMETERS, Agreed, Differed
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.relations.training import resuming
from truestep.verify.core.request import Request
from truestep.verify.core.results import Finding

_FLOAT32_SCALARS = Explanation("trait", "float32 scalars limit the accuracy of a float64 run", general=False)
_FLOAT64_ROUNDING = 1e-10
"""As a share of the update, with room for any amplification that a float32 scalar would get too."""
_SCALAR_ROUNDING = 0.05
"""The most that cancellation between float32 scalars has been seen to cost (in RAdam's rectification)."""


class Paths(Relation):
    name = "paths"
    fault = "the step differs from the {backend} path's"

    def __init__(self, cases: CaseSource, request: Request) -> None:
        super().__init__(cases, request)
        self._unused_state: set[str] = set()

    def inapplicable(self) -> str | None:
        return "it has one path that runs here" if len(self.source.backends) == 1 else None

    def cases(self) -> Iterable[InputCase]:
        source = self.source
        yield from source.cross([*source.all_options, *source.option_pairs])
        awkward = [
            *source.odd_values,
            *source.odd_shapes,
            *source.missing_gradients,
            source.float64,
            source.mixed_dtypes,
        ]
        yield from source.cross(source.few_options, awkward)
        yield from source.cross(source.few_options[-1:], source.large)
        yield from source.drawn

    def experiment(self, case: InputCase) -> Experiment | None:
        if case.backend is None:
            return None
        expected = self.runner.plain(case.but(backend=None), "The plainest path.")
        used = "^" + "".join(f"(?!{re.escape(key)})" for key in sorted(self._unused_state))
        only = PARAMETERS if "half" in case.features else used
        return Experiment(case, self.runner.plain(case, f"The {case.backend} path."), expected, only)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        wide = self.experiment(case.but(dtypes=("float64",)))
        if wide and difference.gap < _SCALAR_ROUNDING * difference.scale:
            default, widened = self.runner.judge(wide), self.runner.judge(wide.but(float64_default=True))
            if isinstance(default, Differed) and isinstance(widened, Agreed):
                return _FLOAT32_SCALARS
        key = difference.key.partition(" of ")[0]
        # Where the paths' parameters differ anyway, a handover shows nothing, and that case is reported.
        rich = self.experiment(case.but(options=self.source.few_options[-1], steps=case.steps + 3))
        alike = rich is not None and not self.runner.differs(rich.but(only=PARAMETERS))
        handovers = itertools.product(
            [case, *[case.but(options=self.source.few_options[-1])] * alike],
            [(case.backend, None), (None, case.backend)],
        )
        if key[0] == "'" and all(self._goes_on(each, *backends) for each, backends in handovers):
            self._unused_state.add(key)
            return Explanation(
                "trait", f"its state {key} differs, but no step depends on that", general=False
            )
        return self.unless_random(case)

    def _goes_on(self, case: InputCase, first: str | None, second: str | None) -> bool:
        """Whether one path can take over the other's state, with no effect on the parameters."""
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

    def observations(self) -> Iterator[Finding]:
        for backend in self.source.backends:
            if self.runner.interprets(self.base.but(backend=backend)):
                yield Finding(
                    "untested",
                    self.name,
                    f"The {backend or 'default'} path ran in Triton's interpreter, which cannot show "
                    "bfloat16, races or a GPU's approximate arithmetic",
                )


class Maximize(Relation):
    name = "maximize"
    fault = "maximizing with negated gradients does not mirror minimizing"
    feature = "maximize"

    def inapplicable(self) -> str | None:
        return None if self.source.settings.get("maximize") else "it has no maximize option"

    def cases(self) -> Iterable[InputCase]:
        for case in (*self.source.cross(self.source.all_options), *self.source.drawn):
            yield case.without("maximize")

    def experiment(self, case: InputCase) -> Experiment:
        expected, actual = (
            self.runner.plain(case.but(options={**case.options, "maximize": x})) for x in (False, True)
        )
        actual = actual.but(about="Maximizes, with every gradient negated.", negate=True)
        return Experiment(case, actual, expected.but(about="Minimizes."), PARAMETERS)
