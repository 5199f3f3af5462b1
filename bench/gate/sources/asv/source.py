"""asv behind the gate's source interface."""

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

from truestep.bench.gate.builds import Build, Builds, Environment
from truestep.bench.gate.cases import Case, Discovery
from truestep.bench.gate.revisions import Revisions, Side
from truestep.bench.gate.sources import Export
from truestep.bench.gate.sources.asv import config, discovery, environments, outline, repository, results
from truestep.verify.core.progress import Progress

_CALLS = Path(__file__).with_name("calls.py")


class AsvSource:
    def __init__(self, path: Path | None, thresholds: Iterable[str], environment: str | None) -> None:
        self.settings, self._conf = config.load(path, thresholds)
        self._environment = environment

    def check_patterns(self, patterns: Sequence[str]) -> list[str]:
        return outline.check_patterns(self.settings.suite, patterns)

    def resolve(self, base: str | None, head: str | None, outputs: Sequence[Path]) -> Revisions:
        self._repo, self._revisions = repository.resolve(self.settings, self._conf, base, head, outputs)
        return self._revisions

    def build(self, sides: Sequence[Side], progress: Progress) -> Builds:
        settings, revisions = self.settings, self._revisions
        first, *others = environments.candidates(settings, self._conf, "head", self._environment)
        progress(f"{revisions.base.name} and {revisions.head.name}", 0, 1)
        self._envs = environments.build(settings, self._conf, self._repo, revisions, sides, self._environment)
        notes = []
        if revisions.work_tree is None:
            notes.append(
                'The revisions are those of "repo" in the configuration, and not of a checkout here.'
            )
        if others:
            names = ", ".join(env.name for env in others)
            notes.append(f"Only {first.name} was measured. --environment chooses another: {names}.")
        built = {
            side: Build(
                functools.partial(environments.python, env),
                Path(env._path),
                Path(env._build_root),
                settings.suite,
                _CALLS,
                revisions.work_tree,
            )
            for side, env in self._envs.items()
        }
        self._builds = Builds(revisions, [Environment(first.name, built)], results.machine(), notes)
        return self._builds

    def discover(self, environment: Environment, patterns: Sequence[str], progress: Progress) -> Discovery:
        timeout = float(self._conf.default_benchmark_timeout)
        return discovery.discover(environment, self.settings, patterns, timeout, progress)

    def export(self, cases: Sequence[Case], out: Path, *, whole_suite: bool) -> Export:
        history = self.settings.folder / self._conf.results_dir
        return results.export(self._builds, self._envs, cases, out / "asv", history, whole_suite=whole_suite)
