"""Which cases there are, and on which side.

As in asv, both sides run the working tree's benchmark files. The base's own files only tell what is new,
and what is gone.
"""

import contextlib
import itertools
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from truestep.bench.gate import config
from truestep.bench.gate.builds import Build, Side
from truestep.bench.gate.link import Child, Failed, Skipped, Worker
from truestep.bench.gate.pairs import Pair
from truestep.verify.errors import CannotRun

Presence: TypeAlias = Literal["both", "new", "gone", "neither"]


@dataclass(frozen=True)
class Entry:
    benchmark: Mapping[str, Any]
    """As in asv's benchmarks.json."""
    index: int | None
    """Among the combinations of its parameters."""


@dataclass
class Case:
    name: str
    threshold: float
    entries: Mapping[Side, Entry]
    existed: bool = True
    """Whether the base's own files have it."""
    failures: dict[Side, Failed] = field(default_factory=dict)
    pairs: list[Pair] = field(default_factory=list)

    @property
    def measurable(self) -> bool:
        return len(self.entries) == 2 and not self.failures

    @property
    def presence(self) -> Presence:
        if [isinstance(x, Skipped) for x in self.failures.values()] == [True, True]:
            return "neither"
        if "head" not in self.entries and "head" not in self.failures:
            return "gone"
        return "both" if self.existed else "new"


@dataclass(frozen=True)
class _Found:
    entries: Mapping[str, Entry]
    broken: Mapping[str, str]
    """For each module that cannot be imported, what it does. The suite's own name is empty."""

    def why_not(self, case: str) -> str | None:
        return next(
            (x for name, x in self.broken.items() if not name or f"{case}.".startswith(f"{name}.")), None
        )


def discover(
    project: config.Project,
    builds: Mapping[Side, Build],
    tree: Path | None,
    wanted: Sequence[re.Pattern[str]],
) -> list[Case]:
    suite, seconds = project.suite, float(project.conf.install_timeout)
    if not (suite / "__init__.py").is_file():
        raise CannotRun(f"There is no benchmark suite in {suite}: it has no __init__.py.")
    own = builds["base"].checkout / suite.relative_to(tree) if tree and suite.is_relative_to(tree) else suite
    asked = [(builds["head"], suite), (builds["base"], suite), *[(builds["base"], own)] * _differ(own, suite)]
    head, base, *rest = _list(asked, seconds)
    before = rest[0] if rest else base
    if not (head.entries or base.entries) and head.broken:
        module, error = min(head.broken.items())
        raise CannotRun(f"No benchmark can be imported: {module or suite.name} {error}")

    sides: dict[Side, _Found] = {"base": base, "head": head}
    names = {*head.entries, *base.entries, *before.entries}
    unknown = [x for x in head.broken if x and not any(name.startswith(f"{x}.") for name in names)]
    cases = []
    for name in sorted([*names, *unknown]):
        entries = {side: found.entries[name] for side, found in sides.items() if name in found.entries}
        existed = name in before.entries or (name not in head.entries and before.why_not(name) is not None)
        case = Case(name, project.threshold(name), entries, existed)
        for side, found in sides.items():
            if side not in entries and (what := found.why_not(name)):
                case.failures[side] = Failed(side, f"cannot be imported: its module {what}")
        cases.append(case)
    if not cases:
        raise CannotRun(f"There is no benchmark in {suite}.")
    for each in (*wanted, *(x for x, _ in project.thresholds)):
        if not any(config.matches(each, case.name) for case in cases):
            raise CannotRun(f"No benchmark matches {each.pattern!r}. One that there is: {cases[0].name}")
    return [x for x in cases if not wanted or any(config.matches(each, x.name) for each in wanted)]


def _differ(one: Path, other: Path) -> bool:
    def sources(root: Path) -> dict[Path, bytes]:
        return {path.relative_to(root): path.read_bytes() for path in root.rglob("*.py") if path.is_file()}

    return one != other and sources(one) != sources(other)


def _list(asked: Sequence[tuple[Build, Path]], seconds: float) -> list[_Found]:
    """The imports run at once."""
    with contextlib.ExitStack() as stack:
        children = []
        for worker in [stack.enter_context(Worker(build, suite)) for build, suite in asked]:
            worker.load([])
            worker.forks_safely(seconds)
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            children.append(stack.enter_context(worker.child(seconds, scratch, task="discover")))
        return list(map(_found, children))


def _found(child: Child) -> _Found:
    try:
        reply = child.reply()
    except Failed as error:
        return _Found({}, {"": str(error)})
    entries = {}
    for benchmark in reply["benchmarks"]:
        name, params = benchmark["name"], benchmark["params"]
        for index, values in enumerate(itertools.product(*params)):
            entries[case_name(name, values)] = Entry(benchmark, index if params else None)
    return _Found(entries, {module: f"raises {error}" for module, error in reply["broken"].items()})


def case_name(benchmark: str, values: Sequence[str]) -> str:
    """As asv spells it."""
    return f"{benchmark}({', '.join(values)})" if values else benchmark
