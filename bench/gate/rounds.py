"""Spends the budget. A round starts a fresh interpreter for each side, and gives each open case one pair."""

import contextlib
import random
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from truestep.bench.gate import outcome, pairs
from truestep.bench.gate.cases import Case
from truestep.bench.gate.link import Child, Clash, Failed, Skipped, Worker
from truestep.bench.gate.outcome import CaseOutcome, Measurement
from truestep.bench.gate.revisions import SIDES, Revisions, Side
from truestep.bench.gate.settings import Settings
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.progress import Progress

_ROUNDS = 50
"""One turn of every case takes this share of the budget, apart from starting and warming up."""
_PAIR_SECONDS = (0.1, 1.0)
_MOST_FORKS = 8
_CHEAP_SETUP = 2.0
"""Seconds. A quicker shared setup runs again in every round: if it draws random data, one side might
otherwise keep the easier data."""


def whose_turn(cases: Sequence[Case], spent: Mapping[str, float], budget: float) -> list[Case]:
    """A slow case sits rounds out while it is far ahead in time, so that it cannot starve the quick ones."""
    most = min(spent[case.name] for case in cases) + budget / len(cases) / 2
    return [case for case in cases if spent[case.name] <= most]


class Rounds:
    def __init__(self, start: Callable[[Side], Worker], settings: Settings, revisions: Revisions) -> None:
        self._start, self._settings, self._revisions = start, settings, revisions
        self._preload = settings.preload
        self._rng = random.Random()
        self._heap_offset = 0
        self._setups: dict[tuple[Side, str], Path] = {}
        self._costly: set[str] = set()
        self._seen_files: set[str] = set()

    def run(self, cases: Sequence[Case], budget: float, progress: Progress) -> Measurement:
        """Measures each case until it has an outcome or the budget ends. It never cuts a pair short."""
        self._end, self._setups = time.monotonic() + budget, {}
        decided: dict[str, CaseOutcome] = {}

        def still_open() -> list[Case]:
            for case in cases:
                if case.name not in decided and (found := outcome.settled(case, len(cases))):
                    decided[case.name] = found
            return [case for case in cases if case.name not in decided]

        addresses = [case.benchmarks["head"].address for case in cases if case.measurable]
        seconds = min(max(budget / _ROUNDS / max(len(cases), 1), _PAIR_SECONDS[0]), _PAIR_SECONDS[1])
        spent, interrupted = {case.name: 0.0 for case in cases}, False
        try:
            with tempfile.TemporaryDirectory(prefix="gate") as scratch:
                self._scratch = Path(scratch)
                self._try_new([case for case in cases if list(case.benchmarks) == ["head"]])
                while (left := still_open()) and time.monotonic() < self._end:
                    due = whose_turn(left, spent, budget)
                    self._round(
                        due, addresses, seconds, spent, lambda x: progress(x, len(decided), len(cases))
                    )
        except KeyboardInterrupt:
            interrupted = True
        left = still_open()
        decided |= {case.name: outcome.last_look(case, len(cases)) for case in left}
        return Measurement([decided[case.name] for case in cases], not left, interrupted)

    def _try_new(self, cases: Sequence[Case]) -> None:
        """Those that only the head has get no pair, but must run."""
        if cases:
            with self._workers([]) as workers:
                for case in cases:
                    self._try_alone(case, workers["head"])

    def _round(
        self,
        cases: Sequence[Case],
        addresses: Sequence[Any],
        seconds: float,
        spent: dict[str, float],
        announce: Callable[[str], None],
    ) -> None:
        for key in [key for key in self._setups if key[1] not in self._costly]:
            shutil.rmtree(self._setups.pop(key), ignore_errors=True)
        forks: dict[str, list[pairs.Pair]] = defaultdict(list)
        began = time.monotonic()
        with self._workers(addresses) as workers:
            for case in self._turns(cases, time.monotonic() - began):
                announce(case.name)
                began, own = time.monotonic(), forks[case.name]
                if pair := self._pair(case, workers, seconds):
                    # Forks of one interpreter are alike, so together they are one piece of evidence.
                    if own:
                        case.pairs[-1] = pairs.mean([*own, pair])
                    else:
                        case.pairs.append(pair)
                    own.append(pair)
                spent[case.name] += time.monotonic() - began

    def _turns(self, cases: Sequence[Case], startup: float) -> Iterator[Case]:
        """Each case once, and again until measuring has taken as long as the interpreters took to start."""
        enough = time.monotonic() + startup
        for _ in range(_MOST_FORKS):
            for case in self._rng.sample(cases, len(cases)):
                if time.monotonic() > self._end:
                    return
                if case.measurable:
                    yield case
            if time.monotonic() > enough:
                return

    @contextlib.contextmanager
    def _workers(self, addresses: Sequence[Any]) -> Iterator[dict[Side, Worker]]:
        addresses = addresses if self._preload else []
        with contextlib.ExitStack() as stack:
            workers = {side: stack.enter_context(self._start(side)) for side in self._rng.sample(SIDES, 2)}
            for worker in workers.values():
                worker.preload(addresses)
            safe = [x.forks_safely(self._settings.import_timeout) for x in workers.values()]
            if all(safe) or not addresses:
                yield workers
                return
        self._preload = False
        with self._workers([]) as workers:
            yield workers

    def _pair(self, case: Case, workers: Mapping[Side, Worker], seconds: float) -> pairs.Pair | None:
        began, self._heap_offset = time.monotonic(), self._rng.randrange(0, 4096, 16)
        try:
            with contextlib.ExitStack() as stack:
                folders = {side: stack.enter_context(self._folder(case, x)) for side, x in workers.items()}
                children = {
                    side: stack.enter_context(self._child(case, workers[side], folders[side]))
                    for side in self._rng.sample(SIDES, 2)
                }
                pair = pairs.measure(children, seconds, self._rng)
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
                timed, end = child.reply()["timing"], time.monotonic() + seconds
                pairs.turn(child, 1, None)
                while timed and time.monotonic() < end:
                    pairs.turn(child, 1, None)
                child.ask()
        except Failed as failure:
            case.failures[worker.side] = failure

    def _child(self, case: Case, worker: Worker, folder: Path) -> contextlib.AbstractContextManager[Child]:
        benchmark = case.benchmarks[worker.side]
        order = {"address": benchmark.address, "heap_offset": self._heap_offset, "list_files": not case.pairs}
        return worker.child(benchmark.timeout, folder, task="measure", **order)

    @contextlib.contextmanager
    def _folder(self, case: Case, worker: Worker) -> Iterator[Path]:
        """Where a benchmark works: beside what its shared setup has left, if it has one."""
        benchmark = case.benchmarks[worker.side]
        if (setup := benchmark.shared_setup) is None:
            with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as folder:
                yield Path(folder)
            return
        if (worker.side, setup.key) not in self._setups:
            made, began = Path(tempfile.mkdtemp(dir=self._scratch)), time.monotonic()
            with worker.child(setup.timeout, made, task="shared_setup", address=benchmark.address) as child:
                child.reply()
            self._setups[worker.side, setup.key] = made
            if time.monotonic() - began > _CHEAP_SETUP:
                self._costly.add(setup.key)
        yield self._setups[worker.side, setup.key]

    def _refuse_shared_code(self, files: Sequence[str]) -> None:
        """Benchmarks that reach into the working tree would time the same code twice, and pass."""
        new, self._seen_files = set(files) - self._seen_files, self._seen_files | set(files)
        tree, suite = self._revisions.work_tree, self._settings.suite
        for path in (Path(name).resolve() for name in sorted(new)):
            if tree and path.is_relative_to(tree) and not path.is_relative_to(suite):
                package = path
                while package.parent != tree and (package.parent / "__init__.py").exists():
                    package = package.parent
                if any(
                    x.is_relative_to(package) and not x.is_relative_to(suite) for x in self._revisions.changed
                ):
                    raise CannotRun(
                        f"The benchmarks import {path} from the working tree, and not from a build, so both "
                        "sides would run the same code. Leave sys.path alone, and have the build install it."
                    )
