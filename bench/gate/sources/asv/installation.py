"""Builds one revision and installs it, by the configuration's commands.

The environment is new for each commit, so nothing needs uninstalling. To keep that quick, what the commands
would only fetch from an index goes into shared layers first."""

import contextlib
import functools
import hashlib
import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asv import util
from packaging.utils import canonicalize_name

from truestep.bench.gate import builds, virtualenvs
from truestep.bench.gate.builds import BuildFailed, Say
from truestep.bench.gate.revisions import Revision, Side
from truestep.bench.gate.settings import Settings
from truestep.bench.gate.sources.asv import project_files, requirements
from truestep.bench.gate.sources.asv.environments import Ground
from truestep.bench.gate.virtualenvs import CommandFailed, Virtualenv
from truestep.verify.core.errors import CannotRun

_BUILD = "python -m pip wheel --no-deps --wheel-dir {build_cache_dir} {build_dir}"
_INSTALL = "in-dir={env_dir} python -m pip install {wheel_file}"
_PIP = re.compile(r"(?:python[\d.]* -m ?)?pip[\d.]* (\w+)(.*)", re.DOTALL)
_BUILD_TOOL = re.compile(r"-m ?build\b")
_ANY_INSTALL = {
    "--force-reinstall",
    "--force",
    "--upgrade",
    "-U",
    "--ignore-installed",
    "-I",
    "--no-cache-dir",
}
_ANY_INSTALL |= {"-q", "--quiet", "-v", "-vv", "-vvv", "--verbose"}
"""Options that do not change what a new environment ends up with."""
_NOTES = "notes.txt"


@dataclass(frozen=True)
class Installed:
    env: Virtualenv
    checkout: Path
    notes: Sequence[str]


class Installation:
    def __init__(self, settings: Settings, conf: Any, ground: Ground, side: Side, revision: Revision) -> None:
        self._store, self._conf, self._ground = settings.store, conf, ground
        self._side, self._revision = side, revision
        name = ground.setting.name(ground.tool, ground.python, of_build=True)
        self._folder = settings.store / side / hashlib.sha256(name.encode()).hexdigest()[:16]
        self._checkout, self._wheels = self._folder / "project", self._folder / "wheels"
        self._source = self._checkout / (conf.repo_subdir or "")
        self._places = {
            "project": conf.project,
            "conf_dir": str(settings.folder),
            "env_name": ground.name,
            "env_dir": str(self._folder),
            "env_type": ground.tool,
            "commit": revision.commit,
            "build_dir": str(self._source),
            "build_cache_dir": str(self._wheels),
        }
        variables = {"ASV": "true", **{f"ASV_{x.upper()}": y for x, y in self._places.items()}}
        if "ASV_PYTHONPATH" in os.environ:
            variables["PYTHONPATH"] = os.environ["ASV_PYTHONPATH"]
        self._env = Virtualenv(self._folder, {**ground.setting.build_variables, **variables})
        self._layer = ground.layer
        self._notes: list[str] = []

    def install(self, check_out: Callable[[Side, Path], None], say: Say) -> Installed:
        """It does nothing if this commit is what was installed last, in the same way."""
        conf, self._say = self._conf, say
        stated = [conf.build_command, conf.install_command, conf.repo_subdir, self._ground.pins]
        recipe = [self._revision.commit, stated, str(self._folder)]
        if not (self._env.is_whole() and builds.is_made(self._folder, [recipe, self._stamps()])):
            builds.clear(self._folder)
            builds.forget_unused(self._folder.parent)
            try:
                virtualenvs.overlay(self._folder, self._layer)
                say("checking out")
                check_out(self._side, self._checkout)
                self._make()
            except CommandFailed as error:
                if builds.is_the_machines_fault(str(error)):
                    raise CannotRun(
                        f"The {self._side} cannot be built here: {builds.shortened(str(error))}"
                    ) from None
                raise BuildFailed(self._side, self._revision, str(error)) from None
            (self._folder / _NOTES).write_text("\n".join(self._notes), "utf-8")
            builds.mark_made(self._folder, [recipe, self._stamps()])
        self._env.keep()
        notes = (self._folder / _NOTES).read_text("utf-8").splitlines()
        return Installed(self._env.setting(self._ground.setting.run_variables), self._checkout, notes)

    def _stamps(self) -> list[str]:
        return [builds.stamp(x) for x in (self._ground.layer.prefix, *self._env.layers)]

    def _make(self) -> None:
        if not self._source.is_dir():
            raise CommandFailed(f'It has no folder {self._conf.repo_subdir}, which "repo_subdir" names.')
        self._wheels.mkdir()
        build = _listed(self._conf.build_command, self._default_build)
        install = _listed(self._conf.install_command, _INSTALL)
        self._add_tools([*build, *install])
        # `pip wheel` fetches each dependency's wheel, which is of use only if they are installed from there.
        alone = not any("{build_cache_dir}" in x for x in install)
        for command in build:
            script = re.fullmatch(r"python3? ([\w./-]+\.py)(?: .*)?", command)
            if script and not (self._source / script[1]).exists() and script[1] != "setup.py":
                self._notes.append(
                    f"`{command}` in build_command was passed over, as there is no such script."
                )
                continue
            fetches = _pip(command)[0] == "wheel" and "--no-deps" not in command
            self._run(f"{command} --no-deps" if alone and fetches else command)
        for command in install:
            self._run(command)
        # pip installs nothing if a layer behind has the same version.
        by_pip = [arguments for verb, arguments in map(_pip, install) if verb == "install"]
        if by_pip and (wheel := self._wheel()) and _name(wheel) not in self._own_packages():
            if all("--no-deps" in arguments for arguments in by_pip):
                self._install_alone(wheel)
            else:
                self._install_on_dependencies(wheel, [])

    @property
    def _default_build(self) -> str:
        return _BUILD + " --no-build-isolation" * project_files.is_legacy(self._source)

    def _add_tools(self, commands: Sequence[str]) -> None:
        """asv installs what the project says that its build needs, and many commands count on that."""
        wanted = [x for command in commands for x in _plain_requirements(command)]
        if any(map(_BUILD_TOOL.search, commands)):
            wanted.append("build")
        if not all(map(_is_isolated, commands)):
            wanted += project_files.build_requirements(self._source)
            if self._ground.tool == "existing":
                self._add_if_possible(self._ground.pins)
        if wanted := requirements.unmet(dict.fromkeys(wanted), self._layer.packages):
            with contextlib.suppress(CommandFailed):  # The command that needs one will tell.
                self._add(wanted)

    def _add(self, wanted: Sequence[str]) -> None:
        def fill(env: Virtualenv) -> None:
            self._say(f"installing {', '.join(wanted)}")
            requirements.install(env, wanted)

        variables = self._ground.setting.build_variables
        self._layer = virtualenvs.shared(self._store, self._layer, wanted, variables=variables, fill=fill)
        virtualenvs.put_behind(self._env, self._layer)

    def _add_if_possible(self, wanted: Sequence[str]) -> None:
        if wanted := requirements.unmet(wanted, self._layer.packages):
            try:
                self._add(wanted)
            except CommandFailed:
                self._notes.append(
                    f"pip cannot install {', '.join(wanted)}, which the existing environment lacks."
                )

    def _run(self, command: str) -> None:
        places = dict(self._places)
        if "{wheel_file}" in command:
            if not self._wheel():
                self._run(self._default_build)
            places["wheel_file"] = str(self._wheel())
        try:
            words, variables, statuses, folder = util.interpolate_command(command, places)
        except (util.UserError, ValueError, IndexError) as error:
            raise CannotRun(
                f"Cannot read the command {command!r}: {str(error).partition(' Available')[0]}"
            ) from None
        where = Path(folder or self._source)
        if words[1:3] == ["setup.py", "build"] and not (where / "setup.py").exists():
            return  # It is from the configuration's template, and the project has moved to pyproject.toml.
        verb, arguments = _pip(command)
        named = " ".join(x for x in arguments if x not in _ANY_INSTALL)
        of_wheel = re.fullmatch(r"\{wheel_file\}(?:\[(.*)\])?", named)
        if (
            verb == "install"
            and of_wheel
            and not variables
            and not self._has_others(Path(places["wheel_file"]))
        ):
            self._install_on_dependencies(
                Path(places["wheel_file"]), re.findall(r"[\w.-]+", of_wheel[1] or "")
            )
        elif words:
            self._say(re.sub(r"^(\S+=\S+ )*|(?: -[\w-]+)? \S*\{.*", "", command))
            # The other side is being built on the same cores.
            self._env.setting(variables).run(words, where, 2 * self._conf.install_timeout, statuses)

    def _has_others(self, wheel: Path) -> bool:
        """Whether a command has installed something that a shared layer would not see, and fetch again."""
        return bool(self._own_packages() - {_name(wheel)})

    def _install_on_dependencies(self, wheel: Path, extras: Sequence[str]) -> None:
        wanted = virtualenvs.dependencies(wheel, self._ground.interpreter, extras)
        if self._ground.tool == "existing":
            self._add_if_possible(wanted)
        elif requirements.unmet(wanted, self._layer.packages):
            self._add(wanted)
        self._install_alone(wheel)

    def _install_alone(self, wheel: Path) -> None:
        self._say(f"installing {wheel.name}")
        self._env.install("--no-deps", "--force-reinstall", wheel, folder=self._folder)

    def _own_packages(self) -> set[str]:
        return set(virtualenvs.versions([str(self._env.own_packages)]))

    def _wheel(self) -> Path | None:
        """The project's, among those of its dependencies."""
        found = sorted(self._wheels.glob("*.whl")) or sorted(self._source.glob("dist/*.whl"))
        if len(found) > 1:
            names = project_files.names(self._source) | {canonicalize_name(self._conf.project)}
            needs = functools.partial(virtualenvs.dependencies, python=self._ground.interpreter)
            needed = {canonicalize_name(re.split(r"[^\w.-]", x)[0]) for wheel in found for x in needs(wheel)}
            found = (
                [x for x in found if _name(x) in names]
                or [x for x in found if _name(x) not in needed]
                or found
            )
        if len(found) > 1:
            listed = ", ".join(x.name for x in found)
            raise CannotRun(
                f'The build makes several wheels: {listed}. Have "project" name the one to install.'
            )
        return found[0] if found else None


def _listed(stated: str | Sequence[str] | None, default: str) -> list[str]:
    return [default] if stated is None else [stated] if isinstance(stated, str) else list(stated)


def _name(wheel: Path) -> str:
    return canonicalize_name(wheel.name.partition("-")[0])


def _pip(command: str) -> tuple[str, list[str]]:
    """pip's verb and its arguments, if that is what the command runs."""
    found = _PIP.fullmatch(re.sub(r"^(\S+=\S+\s+)*", "", command.strip()))
    with contextlib.suppress(ValueError):  # Running the command will tell.
        return (found[1], shlex.split(found[2])) if found else ("", [])
    return "", []


def _plain_requirements(command: str) -> list[str]:
    """Those of a command that installs packages from the index by name, and does nothing else."""
    verb, arguments = _pip(command)
    named = [x for x in arguments if x not in _ANY_INSTALL]
    plain = all(requirements.parsed(x) and not x.endswith((".whl", ".gz", ".zip")) for x in named)
    return named if verb == "install" and plain and _PIP.match(command) else []


def _is_isolated(command: str) -> bool:
    """Whether whatever it builds is built in an environment of its own."""
    return bool(_pip(command)[0] or _BUILD_TOOL.search(command)) and not re.search(
        r"(?i)isolation| -\w?n\w?\b", command
    )
