"""Which cases there are, and on which side.

Both sides run the working tree's benchmark files. The revisions' own files only tell what is new, and what
is gone.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from truestep.bench.gate.link import Failed, Skipped
from truestep.bench.gate.pairs import Pair
from truestep.bench.gate.revisions import SIDES, Side
from truestep.bench.gate.settings import Settings, matches
from truestep.verify.core.errors import CannotRun

Presence: TypeAlias = Literal["both", "new", "gone", "neither"]


@dataclass(frozen=True)
class SharedSetup:
    """Work that is done once, and leaves files for all benchmarks that have the same key."""

    key: str
    timeout: float


@dataclass(frozen=True)
class Benchmark:
    """A case as its source describes it on one side."""

    address: Any
    """What the source's script finds it by. It is sent as JSON."""
    timeout: float
    unit: str | None = None
    version: str | None = None
    shared_setup: SharedSetup | None = None
    description: Any = None
    """The source's own record of it, which only its export reads."""


@dataclass(frozen=True)
class Listing:
    """What one build finds in one set of benchmark files."""

    benchmarks: Mapping[str, Benchmark]
    broken: Mapping[str, str] = field(default_factory=dict)
    """What each module that cannot be imported does. Its name begins its cases' names; the suite's is ""."""

    def import_error(self, case: str) -> str | None:
        return next((what for module, what in self.broken.items() if _is_in(case, module)), None)


@dataclass(frozen=True)
class Discovery:
    working_tree: Mapping[Side, Listing]
    own_files: Mapping[Side, Listing]


@dataclass
class Case:
    name: str
    threshold: float
    benchmarks: Mapping[Side, Benchmark]
    listed: Presence = "both"
    """By each revision's own files."""
    failures: dict[Side, Failed] = field(default_factory=dict)
    pairs: list[Pair] = field(default_factory=list)

    @property
    def measurable(self) -> bool:
        return len(self.benchmarks) == 2 and not self.failures

    @property
    def presence(self) -> Presence:
        skipped = [isinstance(x, Skipped) for x in self.failures.values()] == [True, True]
        return "neither" if skipped else self.listed

    @property
    def failed_on(self) -> list[Side]:
        return [x for x in SIDES if x in self.failures and not isinstance(self.failures[x], Skipped)]

    @property
    def unit(self) -> str | None:
        return next((x.unit for x in self.benchmarks.values()), None)

    def log_ratios(self) -> list[float] | None:
        """Of head over base, for each pair. None if a pair has no ratio."""
        values = [(pair["base"].value, pair["head"].value) for pair in self.pairs]
        if not all(math.isfinite(a + b) and (a == b or (a > 0 and b > 0)) for a, b in values):
            return None
        return [0.0 if base == head else math.log(head / base) for base, head in values]


def select(found: Discovery, settings: Settings, patterns: Sequence[str]) -> list[Case]:
    """The cases that match any of the `patterns`, or all."""
    broken = found.working_tree["head"].broken
    if broken and not any(listing.benchmarks for listing in found.working_tree.values()):
        module, error = min(broken.items())
        raise CannotRun(f"No benchmark can be imported: {module or settings.suite.name} {error}")
    listings = [*found.working_tree.values(), *found.own_files.values()]
    names = {name for listing in listings for name in listing.benchmarks}
    names |= {module for module in broken if not any(_is_in(name, module) for name in names)}
    if not names:
        raise CannotRun(f"There is no benchmark in {settings.suite}.")
    for pattern in (*patterns, *(x for x, _ in settings.thresholds)):
        if not any(matches(pattern, name) for name in names):
            raise CannotRun(f"No benchmark matches {pattern!r}. One of the names is {min(names)}")
    chosen = [name for name in sorted(names) if not patterns or any(matches(x, name) for x in patterns)]
    return [_case(name, settings.threshold(name), found) for name in chosen]


def _case(name: str, threshold: float, found: Discovery) -> Case:
    before, after = (found.own_files[side] for side in SIDES)
    benchmarks = {side: x.benchmarks[name] for side, x in found.working_tree.items() if name in x.benchmarks}
    if name in before.benchmarks and name not in after.benchmarks and not after.import_error(name):
        benchmarks.pop("head", None)
        return Case(name, threshold, benchmarks, "gone")
    case = Case(name, threshold, benchmarks, "both" if name in before.benchmarks else "new")
    for side, listing in found.working_tree.items():
        if side not in benchmarks and (what := listing.import_error(name)):
            case.failures[side] = Failed(side, f"cannot be imported: its module {what}")
    return case


def _is_in(case: str, module: str) -> bool:
    return not module or re.match(rf"{re.escape(module)}(?!\w)", case) is not None
