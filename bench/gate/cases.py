"""Which cases there are, and on which side.

Both sides run the working tree's benchmark files. The revisions' own files only tell what is new, what is
gone, and which side has broken a benchmark.
"""

import dataclasses
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from truestep.bench.gate import direction
from truestep.bench.gate.builds import Environment
from truestep.bench.gate.link import Failed, Skipped
from truestep.bench.gate.pairs import Pair
from truestep.bench.gate.revisions import SIDES, Side
from truestep.bench.gate.settings import Settings, labelled, matches
from truestep.impl.spelling import did_you_mean
from truestep.verify.core.errors import CannotRun

Presence: TypeAlias = Literal["both", "new", "gone", "neither"]
_LARGEST_SHARE = 1e6
_CURE = (
    'Add a missing package to "matrix" in asv.conf.json, or to `requirements` under [tool.truestep]. Or use '
    "an environment in which the benchmarks run, with `--environment existing:PYTHON`. To hold back a "
    "package that is too new, pin it in a file and set PIP_CONSTRAINT to that file's absolute path."
)


class NothingToMeasure(CannotRun):
    pass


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
    higher_is_better: bool | None = None
    """If the benchmark says."""
    suite: Path | None = None
    """If it was found in a revision's own files, and those differ from the ones that both sides run."""


@dataclass(frozen=True)
class Listing:
    """What one build finds in one set of benchmark files."""

    benchmarks: Mapping[str, Benchmark]
    broken: Mapping[str, Failed] = field(default_factory=dict)
    """The modules that cannot be imported. Each name begins its cases' names; the suite's is ""."""

    def import_error(self, case: str) -> Failed | None:
        return next((what for module, what in self.broken.items() if _is_in(case, module)), None)


@dataclass(frozen=True)
class Discovery:
    working_tree: Mapping[Side, Listing]
    own_files: Mapping[Side, Listing]
    notes: Sequence[str] = ()


@dataclass
class Case:
    name: str
    threshold: float
    benchmarks: Mapping[Side, Benchmark]
    listed: Presence = "both"
    """By each revision's own files."""
    failures: dict[Side, Failed] = field(default_factory=dict)
    pairs: list[Pair] = field(default_factory=list)
    environment: str = ""
    """The name of the one that it runs in."""
    own: Mapping[Side, Benchmark | Failed] = field(default_factory=dict)
    """It, or its module's error, in each revision's own files."""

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

    @property
    def higher_is_better(self) -> bool | None:
        stated = next((x.higher_is_better for x in self.benchmarks.values()), None)
        return direction.higher_is_better(self.unit, stated)

    @property
    def has_ratio(self) -> bool:
        return all(a == b or (0 < a < math.inf and 0 < b < math.inf) for a, b in self._values())

    def worsenings(self) -> list[float]:
        """For each pair, the log of the factor by which the head is worse.

        Where values are not positive, the difference counts as a share of the base's mean size, or of the
        head's if the base is always zero.
        """
        values, sign = self._values(), -1 if self.higher_is_better else 1
        if self.has_ratio:
            return [0.0 if base == head else sign * math.log(head / base) for base, head in values]
        sizes = ([abs(x) for x in side if math.isfinite(x)] for side in zip(*values, strict=True))
        scale = next((statistics.fmean(x) for x in sizes if any(x)), 1)
        shares = [0.0 if base == head else sign * (head - base) / scale for base, head in values]
        return [math.copysign(math.log1p(min(abs(x), _LARGEST_SHARE)), x) for x in shares]

    def _values(self) -> list[tuple[float, float]]:
        return [(pair["base"].value, pair["head"].value) for pair in self.pairs]


def select(
    found: Sequence[tuple[Environment, Discovery]], settings: Settings, patterns: Sequence[str]
) -> list[Case]:
    """The cases that match any of the `patterns`, or all."""
    everything = [case for environment, each in found for case in _cases(environment, each)]
    if not everything:
        raise NothingToMeasure(f"There is no benchmark in {settings.suite}.")
    listings = [x for _, each in found for x in (*each.working_tree.values(), *each.own_files.values())]
    broken = sorted((item for x in listings for item in x.broken.items()), key=lambda item: item[0])
    trouble = "".join(
        f"{module or settings.suite.name} {error}\n{error.traceback or error.output}"
        for module, error in broken[:1]
    )
    if not any(x.benchmarks for x in listings):
        raise NothingToMeasure(f"No benchmark can be imported: {trouble}\n{_CURE}")
    names = sorted(case.name for case in everything)
    thresholds = [(_literal_if_pasted(x, names), percent) for x, percent in settings.thresholds]
    settings = dataclasses.replace(settings, thresholds=thresholds)
    for case in everything:
        case.threshold = settings.threshold(case.name)
    patterns = [_literal_if_pasted(x, names) for x in patterns]
    # A threshold may be meant for cases that were not looked for.
    for pattern in patterns or [x for x, _ in thresholds]:
        if not any(_chosen(pattern, case) for case in everything):
            hint = did_you_mean(pattern, names[:5000]) or f" One of the names is {names[0]}"
            cause = f"\nIt may be in a module that cannot be imported: {trouble}" if trouble else ""
            raise NothingToMeasure(f"No benchmark matches {pattern!r}.{hint}{cause}")
    return [case for case in everything if not patterns or any(_chosen(x, case) for x in patterns)]


def _literal_if_pasted(pattern: str, names: Sequence[str]) -> str:
    """As a regular expression, `test_it[100-str]` would match other tests too."""
    pasted = pattern.endswith((")", "]")) and any(pattern in name for name in names)
    return re.escape(pattern) if pasted else pattern


def _chosen(pattern: str, case: Case) -> bool:
    """A module that cannot be imported stands for the cases that it may have."""
    unknown = not case.benchmarks and not any(isinstance(x, Benchmark) for x in case.own.values())
    return matches(pattern, case.name) or (
        unknown and _is_in(pattern.lstrip("^").replace("\\", ""), case.name)
    )


def _cases(environment: Environment, found: Discovery) -> list[Case]:
    listings = [*found.working_tree.values(), *found.own_files.values()]
    names = {name for listing in listings for name in listing.benchmarks}
    broken = found.working_tree["head"].broken
    names |= {module for module in broken if not any(_is_in(name, module) for name in names)}
    made = [_case(name, found) for name in sorted(names)]
    for case in made:
        case.name, case.environment = labelled(case.name, environment.label), environment.name
    return made


def _case(name: str, found: Discovery) -> Case:
    own = {
        side: each
        for side, x in found.own_files.items()
        if (each := x.benchmarks.get(name) or x.import_error(name))
    }
    benchmarks = {side: x.benchmarks[name] for side, x in found.working_tree.items() if name in x.benchmarks}
    before, after = (own.get(side) for side in SIDES)
    if isinstance(before, Benchmark) and after is None:
        benchmarks.pop("head", None)
        return Case(name, 0, benchmarks, "gone", own=own)
    known = isinstance(before, Benchmark) or (isinstance(before, Failed) and isinstance(after, Failed))
    case = Case(name, 0, benchmarks, "both" if known else "new", own=own)
    for side, listing in found.working_tree.items():
        if side not in benchmarks and (error := listing.import_error(name)):
            case.failures[side] = not_imported(error)
    return case


def not_imported(error: Failed) -> Failed:
    return Failed(error.side, f"cannot be imported: its module {error}", error.traceback, error.output)


def _is_in(case: str, module: str) -> bool:
    return not module or re.match(rf"{re.escape(module)}(?!\w)", case) is not None
