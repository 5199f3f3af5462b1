"""Installs each revision into an overlay of its own, in front of what it and the benchmarks need."""

import email
import hashlib
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from packaging.requirements import Requirement

from truestep.bench.gate import builds, checkouts, pythons, virtualenvs
from truestep.bench.gate.builds import BuildFailed, Say
from truestep.bench.gate.revisions import Revisions, Side, git
from truestep.bench.gate.sources.pytest import projects, requirements
from truestep.bench.gate.sources.pytest.config import Config
from truestep.bench.gate.sources.pytest.requirements import Declared, name_of
from truestep.bench.gate.virtualenvs import CommandFailed, Virtualenv
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.progress import Progress

_ALWAYS = ("pytest", "pytest-benchmark")
_NOT_THE_REVISION = re.compile(
    r"NewConnectionError|ConnectTimeoutError|ReadTimeoutError|ProxyError|SSLError|No space left on device"
)
_CURE = (
    "If you have an environment in which the benchmarks run, add `--environment existing:PYTHON`, with its "
    "Python's path."
)


@dataclass(frozen=True)
class Installed:
    env: Virtualenv
    checkout: Path
    wheels: Sequence[Path]
    unbuilt: Sequence[PurePath]
    """The projects that run from the checkout."""
    released: Sequence[PurePath]
    """Those that cannot be built here and are the same in both revisions. They count as any other
    dependency."""


class Environments:
    def __init__(self, config: Config, spec: str | None, folders: Sequence[PurePath]) -> None:
        self._config, self._folders = config, folders
        self._kind, _, self._given = (pythons.anchored(spec) or "virtualenv").partition(":")
        if self._kind not in ("", "virtualenv", "existing"):
            raise CannotRun(
                f"pytest benchmarks cannot run in the environment {spec!r}. Give --environment virtualenv, "
                "virtualenv:3.12, existing or existing:PYTHON."
            )
        self._existing = self._kind == "existing" or (not self._kind and self._given == "same")
        self._added: list[str] = []
        self._failed: dict[tuple[str, ...], CommandFailed] = {}
        self._layers: dict[Side, Virtualenv] = {}
        self.sides: dict[Side, Installed] = {}
        self.notes: list[str] = []

    @property
    def name(self) -> str:
        return f"{'existing' if self._existing else 'virtualenv'}-py{self._python.name}"

    def install(self, revisions: Revisions, sides: Sequence[Side], progress: Progress) -> None:
        """The projects alone."""
        self._revisions, self.notes = revisions, []
        allowed = pythons.allowed(revisions, str(self._folders[0]))
        if self._existing:
            self._python = pythons.existing(self._given, allowed)
        else:
            self._python, self.notes = pythons.choose([self._given] if self._given else [], allowed)
        progress(f"Python {self._python.name}", 0, len(sides))
        try:
            self._bare = virtualenvs.shared(self._config.shared, self._python, [], existing=self._existing)
        except CommandFailed as error:
            raise CannotRun(f"Making an environment failed: {builds.shortened(str(error))}") from None
        commits = (revisions.base.commit, revisions.head.commit)
        self._unchanged = [
            x for x in self._folders[1:] if not git(revisions.repository, "diff-tree", *commits, "--", str(x))
        ]
        self.sides = builds.at_once(sides, self._install, progress)
        released = [x.released for x in self.sides.values()]
        for folder in sorted({*released[0], *released[-1]}):
            if not all(folder in each for each in released):
                raise CannotRun(
                    f"{folder} is the same in both revisions, yet builds for only one. Try again."
                )
            self.notes.append(f"{folder} does not build here and has not changed, so its release was used.")

    def _install(self, side: Side, say: Say) -> Installed:
        folder = self._config.settings.store / side
        checkout, wheels, env = folder / "project", folder / "wheels", Virtualenv(folder / "env")
        recipe = [self._revisions.sides[side].commit, builds.stamp(self._bare.prefix), self._folders]
        recipe += [self._unchanged]
        if not builds.is_made(folder, recipe) or git(checkout, "diff-files", "--name-only"):
            say("checking out")
            builds.clear(folder)
            checkouts.check_out(self._revisions, side, checkout)
            try:
                virtualenvs.overlay(env.prefix, self._bare)
                for place, project in enumerate(self._folders):
                    say("building")
                    try:
                        self._build(env, checkout / project, wheels / str(place))
                    except CommandFailed:
                        if project not in self._unchanged:
                            raise
                        (folder / f"released-{place}").touch()
                if built := sorted(wheels.glob("*/*.whl")):
                    say("installing")
                    env.install("--no-deps", "--no-index", "--ignore-installed", *built)
            except CommandFailed as error:
                raise self._failure(side, error) from None
            # What a build has left would be taken for the revision's files.
            git(checkout, "clean", "-ffdxq")
            git(checkout, "reset", "--hard", "--quiet")
            builds.mark_made(folder, recipe)
        unbuilt = [x for place, x in enumerate(self._folders) if not any(wheels.glob(f"{place}/*.whl"))]
        released = [x for place, x in enumerate(self._folders) if (folder / f"released-{place}").exists()]
        unbuilt = [x for x in unbuilt if x not in released]
        return Installed(env, checkout, sorted(wheels.glob("*/*.whl")), unbuilt, released)

    def _build(self, env: Virtualenv, project: Path, wheels: Path) -> None:
        if not projects.has_metadata(project):
            return
        command: list[str | Path] = ["python", "-m", "pip", "wheel", "--no-deps", "-w", wheels, project]
        # An existing environment may have what the build needs, and no way to fetch it.
        own_tools = [*command, "--no-build-isolation", "--check-build-dependencies"]
        for each in (own_tools, command) if self._existing else (command,):
            try:
                env.run(each, project)
                return
            except CommandFailed as error:
                if each is command and (projects.must_build(project) or _NOT_THE_REVISION.search(str(error))):
                    raise

    def _failure(self, side: Side, error: CommandFailed) -> CannotRun:
        revision = self._revisions.sides[side]
        if _NOT_THE_REVISION.search(str(error)):
            shown = builds.shortened(str(error))
            return CannotRun(f"Installing for the {side}, {revision.name}, failed: {shown}\n{_CURE}")
        return BuildFailed(side, revision, str(error) if self._existing else f"{error}\n{_CURE}")

    def supply(self, declared: Declared, progress: Progress) -> None:
        """Puts behind each side what it depends on, and what the benchmarks need."""
        for wheel in self.sides["head"].wheels:
            always = {*virtualenvs.dependencies(wheel, self._python)}
            extras = {
                x: {*virtualenvs.dependencies(wheel, self._python, [x])} - always for x in _extras(wheel)
            }
            declared.add_extras(
                name_of(wheel.name.partition("-")[0]), {x: sorted(y) for x, y in extras.items()}
            )
        choices = [declared.needed(), []] if self._existing else declared.choices()
        self._layers = {}
        versions: Mapping[str, str] = {}
        for side in sorted(self.sides, reverse=True):  # The head's versions are the base's too.
            progress(f"what the {side} and the benchmarks need", 0, 1)
            own = self._dependencies(side)
            if side == "base" and own == self._dependencies("head"):
                self._layers[side] = self._layers["head"]
            else:
                self._layers[side], choices = self._layer(side, own, choices, versions)
            versions = virtualenvs.versions(self._layers[side].packages)
        self._put_behind()
        if len({x.prefix for x in self._layers.values()}) > 1:
            head = virtualenvs.versions(self._layers["head"].packages)
            if differ := [
                f"{x} {y} and {head[x]}" for x, y in sorted(versions.items()) if head.get(x, y) != y
            ]:
                self.notes.append(f"The base and the head require different versions: {', '.join(differ)}.")

    def _dependencies(self, side: Side) -> list[str]:
        each = self.sides[side]
        found = [x for wheel in each.wheels for x in virtualenvs.dependencies(wheel, self._python)]
        found += [x for folder in each.unbuilt for x in requirements.for_running(each.checkout / folder)]
        found += [name for x in each.released if (name := requirements.project_name(each.checkout / x))]
        return sorted(set(found))

    def _layer(
        self, side: Side, own: Sequence[str], choices: list[list[str]], versions: Mapping[str, str]
    ) -> tuple[Virtualenv, list[list[str]]]:
        """With the first of the `choices` that can be installed. Also gives those that are left."""
        refused = {
            name_of(x)
            for x in own
            if not Requirement(x).specifier.contains(versions.get(name_of(x), "0"), True)
        }
        pins = "".join(f"{x}=={y}\n" for x, y in sorted(versions.items()) if x not in refused)
        levels = [[*own, *choice] for choice in choices]
        if self._existing or self.sides[side].unbuilt:  # What it lacks may not be needed.
            levels.append([])
        least, failures = [*self._to_install(side, _ALWAYS, self._bare), *self._config.requirements], []
        for place, level in enumerate(levels):
            wanted = [*self._to_install(side, level, self._bare), *least]
            for constraints in ([self._constraints(pins)] if pins and wanted else []) + [[]]:
                try:
                    layer = self._shared(self._bare, [*wanted, *constraints])
                except CommandFailed as error:
                    if _NOT_THE_REVISION.search(str(error)) and not self._existing:
                        raise self._failure(side, error) from None
                    failures.append(error)
                    continue
                if place:
                    self.notes.append(
                        f"Some test dependencies were left out, since pip says: {_reason(failures[0])}"
                    )
                return layer, choices[place:] or [[]]
        try:
            self._shared(self._bare, least)
        except CommandFailed as error:  # Then no revision is at fault.
            shown = builds.shortened(str(error))
            raise CannotRun(f"Installing {', '.join(least)} failed: {shown}\n{_CURE}") from None
        raise self._failure(side, failures[-1])

    def _shared(self, behind: Virtualenv, arguments: Sequence[str]) -> Virtualenv:
        """What has failed once is not tried again at each step of a bisection."""
        if (key := (str(behind.prefix), *arguments)) not in self._failed:
            try:
                return virtualenvs.shared(self._config.shared, behind, arguments)
            except CommandFailed as error:
                self._failed[key] = error
        raise self._failed[key]

    def _to_install(self, side: Side, wanted: Sequence[str], behind: Virtualenv) -> list[str]:
        """Nothing that the side has built. An existing environment keeps the versions that it has."""
        each = self.sides[side]
        there = {
            requirements.project_name(each.checkout / x) for x in self._folders if x not in each.released
        }
        there |= {name_of(x.name.partition("-")[0]) for x in each.wheels}
        there |= {*virtualenvs.versions(behind.packages)} if self._existing else set()
        return sorted({x for x in wanted if name_of(x) not in there})

    def _constraints(self, pins: str) -> list[str]:
        path = self._config.settings.store / f"pins-{hashlib.sha256(pins.encode()).hexdigest()[:16]}.txt"
        path.write_text(pins)
        return ["--constraint", str(path)]

    def add(self, wanted: Sequence[str]) -> bool:
        """Installs what an import has turned out to need, also for later builds. False if nothing is new."""
        new = [x for x in self._to_install("head", wanted, self._layers["head"]) if x not in self._added]
        self._added += new
        if new:
            self._put_behind()
        return bool(new)

    def _put_behind(self) -> None:
        for side, each in self.sides.items():
            layer = self._layers[side]
            for requirement in self._added:
                try:
                    layer = self._shared(layer, [requirement])
                except CommandFailed as error:  # The files that need it are reported, and the others run.
                    self.notes.append(f"{requirement} could not be installed: {_reason(error)}")
            virtualenvs.put_behind(each.env, layer)


def _reason(error: CommandFailed) -> str:
    stated = re.findall(r"(?m)^(?:ERROR: |× )(.*)", str(error))
    return builds.shortened(stated[-1] if stated else str(error).strip().rpartition("\n")[2])


def _extras(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        name = next(x for x in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", x))
        return email.message_from_bytes(archive.read(name)).get_all("Provides-Extra", [])
