"""pytest benchmarks behind the gate's source interface."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath

import filelock

from truestep.bench.gate import revisions
from truestep.bench.gate.builds import Build, Builds, Environment
from truestep.bench.gate.cases import Case, Discovery, NothingToMeasure
from truestep.bench.gate.link import Failed
from truestep.bench.gate.revisions import Revisions, Side
from truestep.bench.gate.sources import Export
from truestep.bench.gate.sources.asv import results
from truestep.bench.gate.sources.pytest import config, discovery, projects, requirements, suites
from truestep.bench.gate.sources.pytest.environments import Environments
from truestep.bench.gate.sources.pytest.outline import Outline
from truestep.verify.core.progress import Progress

_CALLS = Path(__file__).resolve().parent / "worker" / "calls.py"
_MOST_NAMED = 5


class PytestSource:
    def __init__(
        self, outline: Outline, given: Path | None, thresholds: Iterable[str], environment: str | None
    ) -> None:
        """`outline` is of the working tree, and `given` is the configuration that the user has named."""
        self._outline, self._tree = outline, outline.root
        self._config = config.load(self._tree, given, thresholds)
        self.settings = self._config.settings
        self._projects = projects.find(outline)
        self._names = {name for x in self._projects if (name := requirements.project_name(self._tree / x))}
        # Other folders would reach into an environment that is meant to be the gate's own.
        listed = [Path(x).resolve() for x in os.environ.get("PYTHONPATH", "").split(os.pathsep) if x]
        self._python_path = [x.relative_to(self._tree) for x in listed if x.is_relative_to(self._tree)]
        existing = (environment or "").startswith("existing")
        self._outside = [x for x in listed if existing and not x.is_relative_to(self._tree)]
        self._declared = requirements.Declared(outline, self._projects)
        self._environments = Environments(self._config, environment, self._projects)

    def check_patterns(self, patterns: Sequence[str]) -> list[str]:
        return self._outline.check_patterns(patterns)

    def resolve(self, base: str | None, head: str | None, outputs: Sequence[Path]) -> Revisions:
        store = self.settings.store
        self._revisions = revisions.in_work_tree(self._tree, store / "repository.git", base, head, outputs)
        (store / "tree").write_bytes(bytes(self._tree))
        _forget_removed_trees(store.parent)
        return self._revisions

    def build(self, sides: Sequence[Side], progress: Progress) -> Builds:
        environments = self._environments
        environments.install(self._revisions, sides, progress)
        environments.supply(self._declared, progress)
        names = self._names | suites.only_packages(environments.sides["head"].env.own_packages)
        shared = suites.tests_of(self._outline, names)
        code, built, notes = shared.code(self._outline.text), {}, list(dict.fromkeys(environments.notes))
        self._own: dict[Side, tuple[Outline, Path]] = {}
        for side, each in environments.sides.items():
            installed, paths = suites.installed_files(each.checkout, each.env.own_packages)
            paths += [x / "src" for x in each.unbuilt if (each.checkout / x / "src").is_dir()]
            paths = list(
                dict.fromkeys([*paths, *self._python_path, *self._projects, PurePath(), *self._outside])
            )
            paths = [x for x in paths if x not in each.released]
            suite = self.settings.store / side / "suite"
            suites.lay_out(suite, each.checkout, installed, shared, paths)
            outline = Outline(each.checkout, self._outline.given)
            own = suites.tests_of(outline, names)
            if (own_code := own.code(self._outline.text)) != code:
                self._own[side] = outline, suite.with_name("own")
                suites.lay_out(suite.with_name("own"), each.checkout, installed, own, paths)
                if side == "base":
                    notes += _shared_changes([x for x in code if own_code.get(x, code[x]) != code[x]])
            built[side] = Build(each.env.python, each.env.prefix, each.checkout, suite, _CALLS, self._tree)
        return Builds(self._revisions, [Environment(environments.name, built)], results.machine(), notes)

    def discover(self, environment: Environment, patterns: Sequence[str], progress: Progress) -> Discovery:
        builds = dict(sorted(environment.builds.items(), reverse=True))  # The head's give the names.
        noted = len(self._environments.notes)
        while True:
            searches = [discovery.Search(x, side, self._outline) for side, x in builds.items()]
            searches += [discovery.Search(builds[side], side, *x) for side, x in self._own.items()]
            discovery.run(searches, patterns, self._projects, self._config, progress)
            missing = {name for x in searches for name in x.missing}
            if wanted := self._declared.providing(missing):
                progress(f"installing {', '.join(wanted)}", 0, 1)
            if not self._environments.add(wanted):
                break
        notes = [*self._environments.notes[noted:], *(y for x in searches[: len(builds)] for y in x.notes)]
        notes = list(dict.fromkeys(notes))
        for search in searches:
            search.broken = {name: self._with_cure(x, search.missing) for name, x in search.broken.items()}
        found = discovery.listings(searches, self._config.timeout)
        if notes and not any(x.benchmarks or x.broken for x in found):
            raise NothingToMeasure("\n".join(["No benchmark can run.", *notes]))
        working_tree = dict(zip(builds, found, strict=False))
        own = dict(zip(self._own, found[len(builds) :], strict=True))
        return Discovery(working_tree, working_tree | own, notes)

    def _with_cure(self, failure: Failed, missing: Iterable[str]) -> Failed:
        """For a module that is not the project's, and that nothing has installed."""
        known = self._outline.own_modules
        absent = [x for x in sorted(missing) if f"'{x}'" in str(failure) and x.partition(".")[0] not in known]
        if not absent:
            return failure
        cure = (
            f'Add its package to pyproject.toml, as [tool.truestep] requirements = ["{absent[0]}"], or run '
            "with `--environment existing:PYTHON`, where PYTHON has it"
        )
        return Failed(failure.side, f"{failure}. {cure}", failure.traceback, failure.output)

    def export(self, cases: Sequence[Case], out: Path, *, whole_suite: bool) -> Export:
        return Export()


def _shared_changes(paths: Sequence[PurePath]) -> list[str]:
    names = ", ".join(map(str, paths[:_MOST_NAMED]))
    more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
    note = f"Both sides ran the working tree's tests, so changes in {names}{more} do not count."
    return [note] if paths else []


def _forget_removed_trees(folder: Path) -> None:
    for record in folder.glob("*/tree"):
        with contextlib.suppress(OSError), filelock.FileLock(record.with_name("lock"), timeout=0):
            if not Path(record.read_text(errors="surrogateescape")).exists():
                shutil.rmtree(record.parent)
