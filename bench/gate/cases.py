"""Which cases there are, and on which side.

As in asv, both sides run the working tree's benchmark files. The revisions' own files only tell what is
new, and what is gone.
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
from truestep.bench.gate.builds import SIDES, Build, Side
from truestep.bench.gate.link import Child, Failed, Skipped, Worker
from truestep.bench.gate.pairs import Pair
from truestep.verify.core.errors import CannotRun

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
    listed: Presence = "both"
    """By each revision's own files."""
    failures: dict[Side, Failed] = field(default_factory=dict)
    pairs: list[Pair] = field(default_factory=list)

    @property
    def measurable(self) -> bool:
        return len(self.entries) == 2 and not self.failures

    @property
    def presence(self) -> Presence:
        skipped = [isinstance(x, Skipped) for x in self.failures.values()] == [True, True]
        return "neither" if skipped else self.listed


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
    asked = {(side, suite): builds[side] for side in SIDES}
    own = dict.fromkeys(SIDES, suite)
    for side in SIDES if tree and suite.is_relative_to(tree) else ():
        if _sources(folder := builds[side].checkout / suite.relative_to(tree or "")) != _sources(suite):
            own[side], asked[side, folder] = folder, builds[side]
    listed = dict(zip(asked, _list([(x, folder) for (_, folder), x in asked.items()], seconds), strict=True))
    sides = {side: listed[side, suite] for side in SIDES}
    if not any(x.entries for x in sides.values()) and (broken := sides["head"].broken):
        module, error = min(broken.items())
        raise CannotRun(f"No benchmark can be imported: {module or suite.name} {error}")

    names = {name for found in listed.values() for name in found.entries}
    names |= {x for x in sides["head"].broken if x and not any(name.startswith(f"{x}.") for name in names)}
    before, after = (listed[side, own[side]] for side in SIDES)
    cases = [_case(name, project.threshold(name), sides, before, after) for name in sorted(names)]
    if not cases:
        raise CannotRun(f"There is no benchmark in {suite}.")
    for each in (*wanted, *(x for x, _ in project.thresholds)):
        if not any(config.matches(each, case.name) for case in cases):
            raise CannotRun(f"No benchmark matches {each.pattern!r}. One that there is: {cases[0].name}")
    return [x for x in cases if not wanted or any(config.matches(each, x.name) for each in wanted)]


def _case(name: str, threshold: float, sides: Mapping[Side, _Found], before: _Found, after: _Found) -> Case:
    """`sides` is what the working tree's files give; `before` and `after`, each revision's own."""
    entries = {side: found.entries[name] for side, found in sides.items() if name in found.entries}
    case = Case(name, threshold, entries, "both" if name in before.entries else "new")
    if name not in after.entries and not after.why_not(name) and name in before.entries:
        entries.pop("head", None)
        case.listed = "gone"
        return case
    for side, found in sides.items():
        if side not in entries and (what := found.why_not(name)):
            case.failures[side] = Failed(side, f"cannot be imported: its module {what}")
    return case


def _sources(root: Path) -> dict[Path, bytes]:
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*.py") if path.is_file()}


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
