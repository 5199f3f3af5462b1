"""Runs that should be the same step: another path, and the mirrored problem."""

import itertools
import re
from collections.abc import Iterable, Iterator

from truestep.verify.blackbox.case import Case
from truestep.verify.blackbox.cases import Cases
from truestep.verify.blackbox.experiments import PARAMETERS, Agreed, Differed
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations.base import Meaning, Relation
from truestep.verify.blackbox.relations.training import resuming
from truestep.verify.core.request import Request
from truestep.verify.core.results import Finding

_FLOAT32_SCALARS = Meaning("trait", "float32 scalars limit the accuracy of a float64 run", general=False)
_FLOAT64_ROUNDING = 1e-10
"""As a share of the update, with room for any amplification that a float32 scalar would get too."""
_SCALAR_ROUNDING = 0.05
"""The most that cancellation between float32 scalars has been seen to cost (in RAdam's rectification)."""


class Paths(Relation):
    name = "paths"
    fault = "the step differs from the {path} path's"

    def __init__(self, cases: Cases, request: Request) -> None:
        super().__init__(cases, request)
        self._unused_state: set[str] = set()

    def inapplicable(self) -> str | None:
        return "it has one path that runs here" if len(self.all.paths) == 1 else None

    def cases(self) -> Iterable[Case]:
        every = self.all
        yield from every.cross([*every.every, *every.pairs])
        awkward = [*every.odd_values, *every.odd_shapes, *every.absences, every.float64, every.mixed_dtypes]
        yield from every.cross(every.few, awkward)
        yield from every.cross(every.few[-1:], every.large)
        yield from every.drawn

    def experiment(self, case: Case) -> Experiment | None:
        if case.path is None:
            return None
        expected = self.lab.plain(case.but(path=None), "The plainest path.")
        used = "^" + "".join(f"(?!{re.escape(key)})" for key in sorted(self._unused_state))
        only = PARAMETERS if "half" in case.features else used
        return Experiment(case, self.lab.plain(case, f"The {case.path} path."), expected, only)

    def explain(self, case: Case, difference: Differed) -> Meaning | None:
        wide = self.experiment(case.but(dtypes=("float64",)))
        if wide and difference.gap < _SCALAR_ROUNDING * difference.scale:
            default, widened = self.lab.judge(wide), self.lab.judge(wide.but(float64_default=True))
            if isinstance(default, Differed) and isinstance(widened, Agreed):
                return _FLOAT32_SCALARS
        key = difference.key.partition(" of ")[0]
        # Where the paths' parameters differ anyway, a handover shows nothing, and that case is reported.
        rich = self.experiment(case.but(options=self.all.few[-1], steps=case.steps + 3))
        alike = rich is not None and not self.lab.differs(rich.but(only=PARAMETERS))
        handovers = itertools.product(
            [case, *[case.but(options=self.all.few[-1])] * alike], [(case.path, None), (None, case.path)]
        )
        if key[0] == "'" and all(self._goes_on(each, *paths) for each, paths in handovers):
            self._unused_state.add(key)
            return Meaning("trait", f"its state {key} differs, but no step depends on that", general=False)
        return self.unless_random(case)

    def _goes_on(self, case: Case, first: str | None, second: str | None) -> bool:
        """Whether one path can take over the other's state, with no effect on the parameters."""
        longer = case.but(steps=case.steps + 3)
        start, rest = (self.lab.plain(longer.but(path=path)) for path in (first, second))
        names = {name for flags in self.lab.signature.paths.values() for name in flags}
        flags = {
            name: rest.options.get(name, self.lab.signature.defaults.get(name)) for name in sorted(names)
        }
        switch = f"for group in optimizer.param_groups:\n    group.update({flags!r})"
        handed = start.but(before=resuming(self.lab, rest, case.steps + self.lab.driver.delay, then=switch))
        return self.lab.agrees(Experiment(longer, handed, rest, PARAMETERS))

    def remark(self, case: Case, agreement: Agreed) -> Meaning | None:
        return (
            _FLOAT32_SCALARS
            if case.used_dtypes == {"float64"} and agreement.gap > _FLOAT64_ROUNDING
            else None
        )

    def observations(self) -> Iterator[Finding]:
        for path in self.all.paths:
            if self.lab.interprets(self.base.but(path=path)):
                yield Finding(
                    "untested",
                    self.name,
                    f"The {path or 'default'} path ran in Triton's interpreter, which cannot show bfloat16, "
                    "races or a GPU's approximate arithmetic",
                )


class Maximize(Relation):
    name = "maximize"
    fault = "maximizing with negated gradients does not mirror minimizing"
    feature = "maximize"

    def inapplicable(self) -> str | None:
        return None if self.all.settings.get("maximize") else "it has no maximize option"

    def cases(self) -> Iterable[Case]:
        for case in (*self.all.cross(self.all.every), *self.all.drawn):
            yield case.without("maximize")

    def experiment(self, case: Case) -> Experiment:
        expected, actual = (
            self.lab.plain(case.but(options={**case.options, "maximize": x})) for x in (False, True)
        )
        actual = actual.but(about="Maximizes, with every gradient negated.", negate=True)
        return Experiment(case, actual, expected.but(about="Minimizes."), PARAMETERS)
