"""Spends the budget. A round starts a fresh interpreter for each side, and gives each open case one pair."""

import contextlib
import math
import random
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from truestep.bench.gate import decision, pairs
from truestep.bench.gate.builds import SIDES, Build, Side
from truestep.bench.gate.cases import Case
from truestep.bench.gate.config import Project
from truestep.bench.gate.link import Child, Clash, Failed, Skipped, Worker
from truestep.bench.gate.revisions import Source
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.progress import Progress

_ROUNDS = 50
"""One turn of every case takes this share of the budget, apart from starting and warming up."""
_PAIR_SECONDS = (0.1, 1.0)
_MOST_FORKS = 8
_CHEAP_CACHE = 2.0
"""Seconds. A quicker `setup_cache` runs again in every round: if it draws random data, one side might
otherwise keep the easier lot."""


def logs(case: Case) -> list[float] | None:
    """The log of head over base for each pair. None if a pair has no ratio."""
    values = [(pair["base"].value, pair["head"].value) for pair in case.pairs]
    if not all(math.isfinite(a + b) and (a == b or (a > 0 and b > 0)) for a, b in values):
        return None
    return [0.0 if base == head else math.log(head / base) for base, head in values]


def whose_turn(cases: Sequence[Case], spent: Mapping[str, float], budget: float) -> list[Case]:
    """A slow case sits rounds out while it is far ahead in time, so that it cannot starve the quick ones."""
    most = min(spent[case.name] for case in cases) + budget / len(cases) / 2
    return [case for case in cases if spent[case.name] <= most]


class Rounds:
    def __init__(self, project: Project, builds: Mapping[Side, Build], source: Source) -> None:
        self._project, self._builds, self._source = project, builds, source
        self._imports_first = project.conf.launch_method != "spawn"
        self._lot = random.Random()
        self._heap_offset = 0
        self._caches: dict[tuple[Side, str], Path] = {}
        self._costly: set[str] = set()
        self._seen_files: set[str] = set()

    def run(self, cases: Sequence[Case], budget: float, progress: Progress) -> bool:
        """Fills in the cases, and says whether all were settled. A pair that has begun is finished."""
        self._end = time.monotonic() + budget

        def is_open(case: Case) -> bool:
            found = logs(case) if case.measurable else None
            return found is not None and not decision.settled(found, case.threshold, len(cases))

        names = sorted({case.entries["head"].benchmark["name"] for case in cases if case.measurable})
        spent = {case.name: 0.0 for case in cases}
        self._caches.clear()
        with tempfile.TemporaryDirectory(prefix="gate") as scratch:
            self._scratch = Path(scratch)
            if only_head := [case for case in cases if list(case.entries) == ["head"]]:
                with self._workers([]) as workers:
                    for case in only_head:
                        self._try_alone(case, workers["head"])
            seconds = min(max(budget / _ROUNDS / max(len(cases), 1), _PAIR_SECONDS[0]), _PAIR_SECONDS[1])
            while (left := list(filter(is_open, cases))) and time.monotonic() < self._end:
                for key in [key for key in self._caches if key[1] not in self._costly]:
                    shutil.rmtree(self._caches.pop(key), ignore_errors=True)
                due, began = whose_turn(left, spent, budget), time.monotonic()
                forks: dict[str, list[pairs.Pair]] = defaultdict(list)
                with self._workers(names) as workers:
                    for case in self._turns(due, time.monotonic() - began):
                        progress(case.name, len(cases) - len(left), len(cases))
                        began, earlier = time.monotonic(), forks[case.name]
                        if pair := self._pair(case, workers, seconds):
                            # Forks of one interpreter are alike, so together they are one piece of evidence.
                            case.pairs[len(case.pairs) - bool(earlier) :] = [pairs.mean([*earlier, pair])]
                            earlier.append(pair)
                        spent[case.name] += time.monotonic() - began
        return not left

    def _turns(self, cases: Sequence[Case], startup: float) -> Iterator[Case]:
        """Each case once, and again until measuring has taken as long as the interpreters took to start."""
        enough = time.monotonic() + startup
        for _ in range(_MOST_FORKS):
            for case in self._lot.sample(cases, len(cases)):
                if time.monotonic() > self._end:
                    return
                if case.measurable:
                    yield case
            if time.monotonic() > enough:
                return

    @contextlib.contextmanager
    def _workers(self, names: Sequence[str]) -> Iterator[dict[Side, Worker]]:
        names = names if self._imports_first else []
        with contextlib.ExitStack() as stack:
            workers = {
                side: stack.enter_context(Worker(self._builds[side], self._project.suite))
                for side in self._lot.sample(SIDES, 2)
            }
            for worker in workers.values():
                worker.load(names)
            safe = [x.forks_safely(float(self._project.conf.install_timeout)) for x in workers.values()]
            if all(safe) or not names:
                yield workers
                return
        self._imports_first = False
        with self._workers([]) as workers:
            yield workers

    def _pair(self, case: Case, workers: Mapping[Side, Worker], seconds: float) -> pairs.Pair | None:
        began, self._heap_offset = time.monotonic(), self._lot.randrange(0, 4096, 16)
        try:
            with contextlib.ExitStack() as stack:
                folders = {side: stack.enter_context(self._folder(case, x)) for side, x in workers.items()}
                children = {
                    side: stack.enter_context(self._child(case, workers[side], folders[side]))
                    for side in self._lot.sample(SIDES, 2)
                }
                pair = pairs.measure(children, seconds, self._lot)
                for child in children.values():
                    self._refuse_shared_code(child.ask()["files"])
            return pair
        except Failed as failure:
            self._find_culprit(case, workers, failure)
            self._end += time.monotonic() - began  # A hang does not take the other cases' budget.
            return None

    def _find_culprit(self, case: Case, workers: Mapping[Side, Worker], failure: Failed) -> None:
        """Each side runs alone, for as long as it had to in the pair."""
        for worker in workers.values():
            self._try_alone(case, worker, _PAIR_SECONDS[1] if worker.side == failure.side else 0)
        if isinstance(failure, Skipped):
            case.failures.setdefault(failure.side, failure)
        elif not case.failures:
            what = f"{failure}, but only while the other side runs it too, or only now and then"
            case.failures[failure.side] = Clash(failure.side, what)

    def _try_alone(self, case: Case, worker: Worker, seconds: float = 0) -> None:
        try:
            with self._folder(case, worker) as folder, self._child(case, worker, folder) as child:
                timed, end = "warm_up" in child.reply(), time.monotonic() + seconds
                pairs.turn(child, 1, None)
                while timed and time.monotonic() < end:
                    pairs.turn(child, 1, None)
                child.ask()
        except Failed as failure:
            case.failures[worker.side] = failure

    def _child(self, case: Case, worker: Worker, folder: Path) -> contextlib.AbstractContextManager[Child]:
        entry = case.entries[worker.side]
        seconds = float(entry.benchmark.get("timeout") or self._project.conf.default_benchmark_timeout)
        order = {"name": entry.benchmark["name"], "index": entry.index, "tell_files": not case.pairs}
        return worker.child(seconds, folder, task="measure", offset=self._heap_offset, **order)

    @contextlib.contextmanager
    def _folder(self, case: Case, worker: Worker) -> Iterator[Path]:
        """Where a benchmark works: beside what its `setup_cache` has left, if it has one."""
        benchmark = case.entries[worker.side].benchmark
        if (key := benchmark.get("setup_cache_key")) is None:
            with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as folder:
                yield Path(folder)
            return
        if (worker.side, key) not in self._caches:
            made, began = Path(tempfile.mkdtemp(dir=self._scratch)), time.monotonic()
            limits = (benchmark.get("setup_cache_timeout"), benchmark.get("timeout"))
            seconds = float(next(filter(None, limits), self._project.conf.default_benchmark_timeout))
            with worker.child(seconds, made, task="cache", name=benchmark["name"]) as child:
                child.reply()
            self._caches[worker.side, key] = made
            if time.monotonic() - began > _CHEAP_CACHE:
                self._costly.add(key)
        yield self._caches[worker.side, key]

    def _refuse_shared_code(self, files: Sequence[str]) -> None:
        """Benchmarks that reach into the working tree would time the same code twice, and pass."""
        new, self._seen_files = set(files) - self._seen_files, self._seen_files | set(files)
        tree, suite = self._source.work_tree, self._project.suite
        for path in (Path(name).resolve() for name in sorted(new)):
            if tree and path.is_relative_to(tree) and not path.is_relative_to(suite):
                package = path
                while package.parent != tree and (package.parent / "__init__.py").exists():
                    package = package.parent
                if any(
                    x.is_relative_to(package) and not x.is_relative_to(suite) for x in self._source.changed
                ):
                    raise CannotRun(
                        f"The benchmarks import {path} from the working tree, and not from a build, so both "
                        "sides would run the same code. Leave sys.path alone, and have asv install it."
                    )
