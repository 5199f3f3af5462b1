"""Finds the functions in which a slower case spends its added time, by profiling both sides with cProfile."""

import ast
import contextlib
import dataclasses
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from truestep.bench.gate.cases import Case
from truestep.bench.gate.link import Failed
from truestep.bench.gate.pairing import Pairing
from truestep.bench.gate.revisions import SIDES, Side
from truestep.verify.core.progress import Progress

Row: TypeAlias = tuple[str, int, str, float, float]
"""For one call of a benchmark, a function's file, line and name, its own seconds, and those with its
callees'."""

_Key: TypeAlias = tuple[str, str, int]

_PAIRS = 5
_PAIR_SECONDS = 0.3
_MOST_SECONDS = 5.0
"""No further pair of a case begins after this."""
_MOST_NAMED = 10
_LEAST_SHARE = 0.05
"""Of the added time, for a function to be named."""
_THROUGH_SHARE = 0.3
"""Of the added time, for a function that has changed to be named for what it calls."""


@dataclass(frozen=True)
class Function:
    function: str
    qualified_name: str
    file: str
    """From the top of the repository, if it is the project's."""
    line: int
    added_seconds: float
    """In one call of the benchmark."""


@dataclass(frozen=True)
class Cause:
    grown: Sequence[Function]
    """Those whose own time grew, the most first. Compiled code counts for the Python function that calls
    it."""
    changed: Sequence[Function]
    """Those that the head has edited or added, and whose time grew with their callees' included."""


@dataclass(frozen=True)
class _Definition:
    qualified_name: str
    first: int
    """The line of its first decorator, by which the profiler knows it."""
    line: int
    last: int
    code: str
    ordinal: int = 0
    """Among those of its name, such as a property's getter and setter."""


def find(pairing: Pairing, cases: Sequence[Case], progress: Progress) -> dict[str, Cause]:
    """By the cases' names. One that is not timed, or that fails under the profiler, has none."""
    cases, found = [case for case in cases if case.unit == "seconds"], {}
    if not cases:
        return {}
    with pairing.workers(cases) as workers:
        for done, case in enumerate(cases):
            progress(case.name, done, len(cases))
            profiles: list[Mapping[Side, Sequence[Row]]] = []
            end = time.monotonic() + _MOST_SECONDS
            with contextlib.suppress(Failed):
                while len(profiles) < _PAIRS and time.monotonic() < end:
                    profiles.append(pairing.profiles(case, workers, _PAIR_SECONDS))
            if profiles:
                files = {(side, row[0]) for each in profiles for side in SIDES for row in each[side]}
                added = statistics.median(pair["head"].value - pair["base"].value for pair in case.pairs)
                found[case.name] = compare(profiles, {key: _place(pairing, *key) for key in files}, added)
    return found


def _place(pairing: Pairing, side: Side, file: str) -> str:
    """A name for a file that is the same on both sides."""
    build, path = pairing.environment.builds[side], Path(file)
    if source := pairing.provenance.source(side, file):
        return str(source)
    if "site-packages" in path.parts:
        return "site-packages" + file.rpartition("site-packages")[2]
    copy = None if build.suite == pairing.settings.suite else build.suite  # It is laid out as the repository.
    tops = (x for x in (copy, build.checkout, build.prefix, build.work_tree) if x and path.is_relative_to(x))
    return next((str(path.relative_to(top)) for top in tops), file)


def compare(
    profiles: Sequence[Mapping[Side, Sequence[Row]]], places: Mapping[tuple[Side, str], str], added: float
) -> Cause:
    """`added` is how many seconds longer a call takes without the profiler."""
    definitions = {key: _definitions(Path(key[1])) for key in places}
    known: dict[Side, dict[_Key, _Definition]] = {side: {} for side in SIDES}
    own: dict[_Key, list[float]] = defaultdict(lambda: [0.0] * len(profiles))
    whole: dict[_Key, list[float]] = defaultdict(lambda: [0.0] * len(profiles))
    for index, profile in enumerate(profiles):
        for side, sign in zip(SIDES, (-1, 1), strict=True):
            for file, line, name, own_seconds, all_seconds in profile[side]:
                definition, is_part = _enclosing(definitions[side, file], line, name)
                known[side][key := (places[side, file], definition.qualified_name, definition.ordinal)] = (
                    definition
                )
                own[key][index] += sign * own_seconds
                whole[key][index] += 0 if is_part else sign * all_seconds
    # The profiler makes every call dearer, so it overstates the growth of code that makes many.
    seen = statistics.median(sum(x[index] for x in own.values()) for index in range(len(profiles)))
    scale = added / seen if seen > added > 0 else 1

    def ranked(growth: Mapping[_Key, list[float]], keys: Iterable[_Key], share: float) -> list[Function]:
        found = []
        for key in keys:
            seconds, definition = scale * statistics.median(growth[key]), known["head"][key]
            if seconds > share * added and sorted(growth[key])[len(profiles) // 4] > 0:
                name = definition.qualified_name
                found.append(Function(name.rpartition(".")[2], name, key[0], definition.line, seconds))
        return sorted(found, key=lambda x: -x.added_seconds)[:_MOST_NAMED]

    before = {
        (places[key], x.qualified_name, x.code)
        for key in places
        if key[0] == "base"
        for x in definitions[key]
    }
    edited = [key for key, x in known["head"].items() if x.code and (*key[:2], x.code) not in before]
    edited = [key for key in edited if not key[0].startswith(("/", "site-packages"))]
    return Cause(ranked(own, known["head"], _LEAST_SHARE), ranked(whole, edited, _THROUGH_SHARE))


def _enclosing(definitions: Sequence[_Definition], line: int, name: str) -> tuple[_Definition, bool]:
    """A comprehension or a lambda counts for the function around it, and is then said to be a part of
    that."""
    if name.startswith("<"):
        if around := [x for x in definitions if x.first <= line <= x.last]:
            return around[-1], True
    elif exact := [x for x in definitions if x.first == line and x.qualified_name.endswith(name)]:
        return exact[-1], False
    return _Definition(name, line, line, line, ""), False


def _definitions(path: Path) -> list[_Definition]:
    """The functions in a file, each before those inside it. Code that was generated has none."""

    def walk(node: ast.AST, scope: str) -> Iterable[_Definition]:
        for child in ast.iter_child_nodes(node):
            inner = scope
            if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                inner = f"{scope}{child.name}."
                if not isinstance(child, ast.ClassDef):
                    first = min(x.lineno for x in (child, *child.decorator_list))
                    yield _Definition(
                        inner[:-1], first, child.lineno, child.end_lineno or first, ast.dump(child)
                    )
            if not isinstance(child, ast.expr):
                yield from walk(child, inner)

    try:
        found = list(walk(ast.parse(path.read_bytes()), ""))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return []
    counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
    return [dataclasses.replace(x, ordinal=next(counters[x.qualified_name])) for x in found]
