"""asv behind the gate's source interface."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from truestep.bench.gate import builds, pythons, virtualenvs
from truestep.bench.gate.builds import Build, Builds, Environment, Say
from truestep.bench.gate.cases import Case, Discovery
from truestep.bench.gate.revisions import Revisions, Side
from truestep.bench.gate.sources import Export
from truestep.bench.gate.sources.asv import config, discovery, outline, requirements, results
from truestep.bench.gate.sources.asv.environments import Ground, Planner
from truestep.bench.gate.sources.asv.installation import Installation, Installed
from truestep.bench.gate.sources.asv.repository import Repository
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.progress import Progress

_CALLS = Path(__file__).with_name("calls.py")


class AsvSource:
    def __init__(self, path: Path | None, thresholds: Iterable[str], environment: str | None) -> None:
        path = path or config.required()
        self.settings, self._conf = config.load(path, thresholds)
        self._environment = pythons.anchored(environment)
        self._repository = Repository(self.settings, self._conf)
        self._notes = [] if path.name in config.NAMES else [f"The configuration is {path}."]
        self._grounds: list[Ground] = []

    def check_patterns(self, patterns: Sequence[str]) -> list[str]:
        if not outline.python_files(self.settings.suite):
            raise CannotRun(f'There is no Python file in {self.settings.suite}, which "benchmark_dir" names.')
        return outline.check_patterns(self.settings.suite, patterns)

    def resolve(self, base: str | None, head: str | None, outputs: Sequence[Path]) -> Revisions:
        self._revisions = self._repository.resolve(base, head, outputs)
        return self._revisions

    def build(self, sides: Sequence[Side], progress: Progress) -> Builds:
        settings, conf, revisions = self.settings, self._conf, self._revisions
        if not settings.suite.is_dir():
            raise CannotRun(f'There is no benchmark suite in {settings.suite}. Correct "benchmark_dir".')
        progress(f"{revisions.base.name} and {revisions.head.name}", 0, len(sides))
        if not self._grounds:  # Every step of a bisection has the environment that suits its two ends.
            allowed = pythons.allowed(revisions, conf.repo_subdir or "")
            planner = Planner(
                settings, conf, self._environment, allowed, lambda x: progress(x, 0, len(sides))
            )
            self._grounds = planner.grounds()
            self._notes += planner.notes

        def one(side: Side, say: Say) -> list[Installed]:
            each = (Installation(settings, conf, x, side, revisions.sides[side]) for x in self._grounds)
            return [x.install(self._repository.check_out, say) for x in each]

        installed = builds.at_once(sides, one, progress)
        environments, notes = [], [*self._repository.notes, *self._notes]
        for index, ground in enumerate(self._grounds):
            both = {side: installed[side][index] for side in sides}
            built = {
                side: Build(
                    x.env.python, x.env.prefix, x.checkout, settings.suite, _CALLS, revisions.work_tree
                )
                for side, x in both.items()
            }
            environments.append(
                Environment(ground.name, built, ground.setting.label if self._grounds[1:] else "")
            )
            notes += _differences(ground, both)
        self._builds = Builds(revisions, environments, results.machine(), list(dict.fromkeys(notes)))
        return self._builds

    def discover(self, environment: Environment, patterns: Sequence[str], progress: Progress) -> Discovery:
        timeout = float(self._conf.default_benchmark_timeout)
        return discovery.discover(environment, self.settings, patterns, timeout, progress)

    def export(self, cases: Sequence[Case], out: Path, *, whole_suite: bool) -> Export:
        history = self.settings.folder / self._conf.results_dir
        return results.export(
            self._builds, self._grounds, cases, out / "asv", history, whole_suite=whole_suite
        )


def _differences(ground: Ground, sides: Mapping[Side, Installed]) -> list[str]:
    """Where the packages are not what the matrix says, or not the same on both sides."""
    notes = [note for x in sides.values() for note in x.notes]
    told = " ".join([*notes, *requirements.shortfall(ground.layer)])
    pinned = [
        x for x in ground.pins if (each := requirements.parsed(x)) and each.specifier and not each.extras
    ]
    for side in sides.values():
        if unmet := [x for x in requirements.unmet(pinned, side.env.packages) if x not in told]:
            notes.append(f"The matrix asks for {', '.join(unmet)}, and another version was used.")
    if len(sides) == 2:
        notes += virtualenvs.differences(sides["base"].env, sides["head"].env)
    return notes
