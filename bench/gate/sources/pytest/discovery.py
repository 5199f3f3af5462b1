"""Lists the pytest benchmarks that each build finds. A case is named by its node ID."""

import enum
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from truestep.bench.gate import listing
from truestep.bench.gate.builds import Build, shortened
from truestep.bench.gate.cases import Benchmark, Listing
from truestep.bench.gate.link import Failed
from truestep.bench.gate.revisions import Side
from truestep.bench.gate.sources.pytest import config
from truestep.bench.gate.sources.pytest.config import Config
from truestep.bench.gate.sources.pytest.outline import Outline, TestFile
from truestep.bench.gate.sources.pytest.worker import items
from truestep.verify.core.progress import Progress


class _Attempt(enum.Enum):
    TOGETHER, BY_FOLDER, PLAIN = range(3)


@dataclass
class Search:
    """One build, looking in one set of test files."""

    build: Build
    side: Side
    outline: Outline
    suite: Path | None = None
    """If they are the revision's own."""
    tests: list[dict[str, Any]] = field(default_factory=list)
    broken: dict[str, Failed] = field(default_factory=dict)
    missing: set[str] = field(default_factory=set)
    """The modules for want of which a file is broken or skipped."""
    notes: list[str] = field(default_factory=list)


def run(
    searches: Sequence[Search],
    patterns: Sequence[str],
    projects: Sequence[PurePath],
    conf: Config,
    progress: Progress,
) -> None:
    """Files that share a configuration are collected together. If that fails, each folder gets a session of
    its own, since the cause may be another folder's conftest.py, or a module of the same name there. If
    pytest still does not start, `addopts` is left out, which may rely on other tests' conftest files."""
    waiting = [(x, x.outline.matching(patterns)) for x in searches]
    for attempt in _Attempt:
        groups: dict[tuple[Any, ...], tuple[Search, Any, list[TestFile]]] = {}
        for place, (search, files) in enumerate(waiting):
            for file in files:
                session = _session(search.outline, file, projects, conf, attempt)
                groups.setdefault((place, str(session)), (search, session, []))[2].append(file)
        asked = [
            listing.Search(
                x.build, x.side, {"session": session, "files": [str(y.path) for y in files]}, x.suite
            )
            for x, session, files in groups.values()
        ]
        replies, waiting = listing.run(asked, conf.settings.import_timeout, progress), []
        for (search, session, files), reply in zip(groups.values(), replies, strict=True):
            broken = _read(search, session, files, reply)
            started = isinstance(reply, Failed) or reply["started"]
            if len({x.path.parent for x in files}) > 1 or (session["options"] and not started):
                waiting.append((search, broken))


def _session(
    outline: Outline, file: TestFile, projects: Iterable[PurePath], conf: Config, attempt: _Attempt
) -> Any:
    folder = next((x for x in file.path.parents if x in projects), PurePath())
    addopts = outline.sections[file.config].get("addopts") if file.config else None
    options = config.kept_options(addopts)
    if attempt is _Attempt.PLAIN:
        options = [x for x in options if x[0].startswith("--import-mode")]
    return {
        "config": file.config and str(file.config),
        "root": str(file.config.parent if file.config else folder),
        "folder": str(folder),
        "options": [*options, *config.grouped(conf.pytest_args)],
        "times_marked": outline.times_marked,
        "only_for": None if attempt is _Attempt.TOGETHER else str(file.path.parent),
    }


def _read(search: Search, session: Any, files: Sequence[TestFile], reply: Any) -> list[TestFile]:
    """Gives the files that are broken."""
    for file in files:
        search.broken.pop(str(file.path), None)
    if isinstance(reply, Failed):
        search.broken |= {str(x.path): reply for x in files}
        return list(files)
    search.tests += [{**x, "session": session} for x in reply["tests"]]
    search.missing.update(reply["missing"])
    for name, error in reply["broken"].items():
        search.broken[name] = Failed(search.side, f"raises {error['error']}", shortened(error["details"], 40))
    search.notes += [f"{name} is skipped: {why}" for name, why in reply["skipped"].items()]
    search.notes += [
        f"{name} has a `benchmark` fixture that is not pytest-benchmark's. Its tests were left out."
        for name in reply["foreign"]
    ]
    return [x for x in files if str(x.path) in reply["broken"]]


def listings(searches: Sequence[Search], timeout: float) -> list[Listing]:
    """A case has the name that it has in the first search, although its ID may differ in the others."""
    known: dict[str, list[dict[str, Any]]] = defaultdict(list)
    found = []
    for search in searches:
        functions, benchmarks = defaultdict(list), {}
        for test in search.tests:
            functions[f"{test['file']}::{test['function']}"].append(test)
        for function, tests in functions.items():
            first = known[function]
            ids = {place: first[x]["id"] for x, place in items.match(first, tests).items()}
            for place, test in enumerate(tests):
                if place not in ids:
                    ids[place] = test["id"]
                    while any(x["id"] == ids[place] for x in first):
                        ids[place] += "'"
                    first.append({**test, "id": ids[place]})
                benchmarks[function + ids[place]] = Benchmark(test, timeout, "seconds", suite=search.suite)
        found.append(Listing(benchmarks, search.broken))
    return found
