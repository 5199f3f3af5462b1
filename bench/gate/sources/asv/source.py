"""asv behind the gate's source interface."""

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

from truestep.bench.gate.builds import Builds
from truestep.bench.gate.cases import Case, Discovery
from truestep.bench.gate.link import Worker
from truestep.bench.gate.sources import Export
from truestep.bench.gate.sources.asv import config, discovery, environments, repository, results
from truestep.verify.core.progress import Progress


class AsvSource:
    calls = Path(__file__).with_name("calls.py")

    def __init__(self, path: Path | None, thresholds: Iterable[str], environment: str | None) -> None:
        self.settings, self._conf = config.load(path, thresholds)
        self._environment = environment

    def build(
        self, base: str | None, head: str | None, outputs: Sequence[Path], progress: Progress
    ) -> Builds:
        repo, revisions = repository.resolve(self.settings, self._conf, base, head, outputs)
        first, *others = environments.candidates(self.settings, self._conf, "head", self._environment)
        progress(f"{revisions.base.name} and {revisions.head.name}", 0, 1)
        self._envs = environments.build(self.settings, self._conf, repo, revisions, self._environment)
        notes = []
        if revisions.work_tree is None:
            notes.append(
                'The revisions are those of "repo" in the configuration, and not of a checkout here.'
            )
        if others:
            names = ", ".join(env.name for env in others)
            notes.append(f"Only {first.name} was measured. --environment chooses another: {names}.")
        pythons = {side: functools.partial(environments.python, env) for side, env in self._envs.items()}
        self._builds = Builds(revisions, pythons, first.name, results.machine(), notes)
        return self._builds

    def discover(self) -> Discovery:
        start = functools.partial(Worker, self._builds.pythons, self.calls)
        checkouts = {side: Path(env._build_root) for side, env in self._envs.items()}
        tree, timeout = self._builds.revisions.work_tree, float(self._conf.default_benchmark_timeout)
        return discovery.discover(start, self.settings, tree, checkouts, timeout)

    def export(self, cases: Sequence[Case], out: Path, *, whole_suite: bool) -> Export:
        history = self.settings.folder / self._conf.results_dir
        return results.export(self._builds, self._envs, cases, out / "asv", history, whole_suite=whole_suite)
