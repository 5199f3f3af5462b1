"""Runs cases in one environment: as a pair, or alone to find which side fails."""

import contextlib
import random
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from truestep.bench.gate import pairs
from truestep.bench.gate.builds import Environment
from truestep.bench.gate.cases import Benchmark, Case, not_imported
from truestep.bench.gate.link import Child, Clash, Failed, Skipped, Worker
from truestep.bench.gate.provenance import Provenance
from truestep.bench.gate.revisions import SIDES, Side
from truestep.bench.gate.settings import Settings

Workers: TypeAlias = Mapping[Side, Worker]

_CHEAP_SETUP = 2.0
"""Seconds. A quicker shared setup runs again in every round: if it draws random data, one side might
otherwise keep the easier data."""
_ALONE_SECONDS = 1.0
"""As long as any pair lasts."""


class Pairing:
    def __init__(self, environment: Environment, settings: Settings, scratch: Path) -> None:
        self.environment, self.settings, self._scratch = environment, settings, scratch
        self.provenance = Provenance(environment.builds)
        self._preload = settings.preload
        self._rng = random.Random()
        self._heap_offset = 0
        self._setups: dict[tuple[Side, Path | None, str], Path] = {}
        self._costly: set[str] = set()

    @contextlib.contextmanager
    def workers(self, cases: Sequence[Case]) -> Iterator[Workers]:
        """A fresh interpreter for each side, which has imported these cases if it can be forked after
        that."""
        for key in [key for key in self._setups if key[2] not in self._costly]:
            shutil.rmtree(self._setups.pop(key), ignore_errors=True)
        cases, seed = cases if self._preload else [], self._seed()
        with contextlib.ExitStack() as stack:
            workers = {x: stack.enter_context(self._start(x, seed)) for x in self._rng.sample(SIDES, 2)}
            for side, worker in workers.items():
                worker.preload([case.benchmarks[side].address for case in cases])
            safe = [x.forks_safely(self.settings.import_timeout) for x in workers.values()]
            if all(safe) or not cases:
                yield workers
                return
        self._preload = False
        with self.workers([]) as fresh:
            yield fresh

    def pair(self, case: Case, workers: Workers, seconds: float) -> pairs.Pair | None:
        """None if the case fails, which is then recorded in it."""
        try:
            return self._together(case, workers, seconds, profiled=False)[0]
        except Failed as failure:
            self._find_culprit(case, workers, failure)
            return None

    def profiles(self, case: Case, workers: Workers, seconds: float) -> Mapping[Side, Any]:
        """Of a pair that takes turns as any does, under the profiler."""
        return {
            side: x["profile"] for side, x in self._together(case, workers, seconds, profiled=True)[1].items()
        }

    def try_new(self, cases: Sequence[Case]) -> None:
        """Those that only the head has get no pair, but must run."""
        new = [case for case in cases if list(case.benchmarks) == ["head"]]
        for case, failure in zip(
            new, self._each_alone("head", [x.benchmarks["head"] for x in new]), strict=True
        ):
            if failure:
                case.failures["head"] = failure

    def try_own_files(self, cases: Sequence[Case]) -> None:
        """Both sides run one set of files, so a mistake or a skip in those shows on both, and one in the
        head's own may not run at all. It is the head's alone if the base's own files work on the base, and
        the head's do not."""

        def differs(case: Case, side: Side) -> bool:
            own = case.own.get(side)
            return isinstance(own, Benchmark) and own.suite is not None

        cases = [x for x in cases if isinstance(x.own.get("base"), Benchmark) and x.failed_on != ["head"]]
        tried = [case for case in cases if differs(case, "head")]
        failures = dict(zip((x.name for x in tried), self._own_failures("head", tried), strict=True))
        for case in cases:
            if isinstance(own := case.own.get("head"), Failed):
                failures[case.name] = not_imported(own)
        heads = {x.name: failures.get(x.name, x.failures.get("head")) for x in cases}
        suspects = [x for x in cases if type(heads[x.name]) in (Failed, Skipped)]
        suspects = [x for x in suspects if differs(x, "base") or "base" not in x.failures]
        for case, failure in zip(suspects, self._own_failures("base", suspects), strict=True):
            if failure is None and (head := heads[case.name]):
                case.failures = {"head": head}

    def _own_failures(self, side: Side, cases: Sequence[Case]) -> list[Failed | None]:
        return self._each_alone(side, [x for case in cases if isinstance(x := case.own[side], Benchmark)])

    def _each_alone(self, side: Side, benchmarks: Sequence[Benchmark]) -> list[Failed | None]:
        """They all come from one set of files."""
        if not benchmarks:
            return []
        for addresses in ([x.address for x in benchmarks] if self._preload else [], []):
            with self._start(side, self._seed(), benchmarks[0].suite) as worker:
                worker.preload(addresses)
                if worker.forks_safely(self.settings.import_timeout) or not addresses:
                    return [self._alone(x, worker) for x in benchmarks]
        raise AssertionError

    def _seed(self) -> int:
        """Both sides get one, so that their hashes and addresses are alike, and each round another."""
        return self._rng.randrange(1, 2**32)

    def _start(self, side: Side, seed: int, suite: Path | None = None) -> Worker:
        return Worker(self.environment.builds[side], side, seed, suite, self._scratch / f"bytecode-{side}")

    def _together(
        self, case: Case, workers: Workers, seconds: float, profiled: bool
    ) -> tuple[pairs.Pair, dict[Side, dict[str, Any]]]:
        """The readings, and each side's last reply."""
        self._heap_offset = self._rng.randrange(0, 4096, 16)
        order = {"profiled": profiled, "packages": None if case.pairs else self.provenance.packages}
        with contextlib.ExitStack() as stack:
            benchmarks = case.benchmarks
            folders = {
                side: stack.enter_context(self._folder(benchmarks[side], x)) for side, x in workers.items()
            }
            children = {
                side: stack.enter_context(
                    self._child(benchmarks[side], workers[side], folders[side], **order)
                )
                for side in self._rng.sample(SIDES, 2)
            }
            pair = pairs.measure(children, seconds, self._rng)
            last = {side: child.ask() for side, child in children.items()}
        for side, reply in last.items():
            if "loaded" in reply:
                self.provenance.check(side, reply["loaded"], reply["importable"])
                self.provenance.check_reached(side, **reply["reached"])
        return pair, last

    def _find_culprit(self, case: Case, workers: Workers, failure: Failed) -> None:
        """Each side runs alone, for as long as it had to in the pair."""
        for side, worker in workers.items():
            if again := self._alone(case.benchmarks[side], worker, _ALONE_SECONDS * (side == failure.side)):
                case.failures[side] = again
        if isinstance(failure, Skipped):
            case.failures.setdefault(failure.side, failure)
        elif not case.failures:
            what = f"{failure}, but only while the other side runs it too, or only now and then"
            case.failures[failure.side] = Clash(failure.side, what, failure.traceback)

    def _alone(self, benchmark: Benchmark, worker: Worker, seconds: float = 0) -> Failed | None:
        order = {"profiled": False, "packages": None, "keep_output": True}
        try:
            with (
                self._folder(benchmark, worker) as folder,
                self._child(benchmark, worker, folder, **order) as child,
            ):
                timed, end = child.reply()["timing"], time.monotonic() + seconds
                pairs.turn(child, 1, None)
                while timed and time.monotonic() < end:
                    pairs.turn(child, 1, None)
                child.ask()
        except Failed as failure:
            return failure
        return None

    def _child(
        self, benchmark: Benchmark, worker: Worker, folder: Path, **order: Any
    ) -> contextlib.AbstractContextManager[Child]:
        order |= {"address": benchmark.address, "heap_offset": self._heap_offset}
        return worker.child(benchmark.timeout, folder, task="measure", **order)

    @contextlib.contextmanager
    def _folder(self, benchmark: Benchmark, worker: Worker) -> Iterator[Path]:
        """Where a benchmark works: beside what its shared setup has left, if it has one."""
        if (setup := benchmark.shared_setup) is None:
            with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as folder:
                yield Path(folder)
            return
        if (key := (worker.side, benchmark.suite, setup.key)) not in self._setups:
            made, began = Path(tempfile.mkdtemp(dir=self._scratch)), time.monotonic()
            order = {"task": "shared_setup", "address": benchmark.address}
            with worker.child(setup.timeout, made, keep_output=True, **order) as child:
                child.reply()
            self._setups[key] = made
            if time.monotonic() - began > _CHEAP_SETUP:
                self._costly.add(setup.key)
        yield self._setups[key]


@contextlib.contextmanager
def pairings(environments: Sequence[Environment], settings: Settings) -> Iterator[dict[str, Pairing]]:
    """By the environments' names."""
    with contextlib.ExitStack() as stack:
        folders = (
            stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)) for _ in environments
        )
        yield {
            x.name: Pairing(x, settings, Path(folder))
            for x, folder in zip(environments, folders, strict=True)
        }
