"""Chooses a Python and the matrix's settings, and makes the environment that a setting's sides share."""

import copy
import dataclasses
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asv import environment
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from truestep.bench.gate import builds, pythons, virtualenvs
from truestep.bench.gate.builds import Say
from truestep.bench.gate.pythons import Allowed, Interpreter
from truestep.bench.gate.settings import Settings
from truestep.bench.gate.sources.asv import matrix, requirements
from truestep.bench.gate.sources.asv.matrix import Setting
from truestep.bench.gate.virtualenvs import CommandFailed, Virtualenv
from truestep.verify.core.errors import CannotRun

_WITH_PIP = ("virtualenv", "uv", "existing")
"""asv's `uv` is a virtualenv too, and pip installs into it."""
_WITH_CONDAS_NAMES = ("conda", "mamba", "micromamba", "rattler", "pixi")
_TOOLS = ("pympler", "build", "wheel", "setuptools<80")
"""asv provides these. Later releases of setuptools lack `setup.py develop` and `pkg_resources`."""


@dataclass(frozen=True)
class Ground:
    """What is under both sides' builds in one setting."""

    setting: Setting
    tool: str
    python: str
    """The version, or an existing environment's path, as asv records it."""
    interpreter: Interpreter
    layer: Virtualenv
    pins: Sequence[str]
    """The matrix's requirements, as pip's."""

    @property
    def name(self) -> str:
        return self.setting.name(self.tool, self.python)


class _Unavailable(Exception):
    pass


class Planner:
    def __init__(self, settings: Settings, conf: Any, spec: str | None, allowed: Allowed, say: Say) -> None:
        """`spec` is `--environment`: TOOL, TOOL:PYTHON or asv's name, and then perhaps [LABEL]."""
        self._settings, self._conf, self._allowed, self._say = settings, conf, allowed, say
        self._configured = str(conf.environment_type or "virtualenv")
        (self._spec, self._label), self._name = pythons.split_label(spec), ""
        tool, _, self._python = self._spec.partition(":")
        if named := self._named():
            (tool, self._python), self._name = named, self._spec
        self._tool, self._insisted = tool or self._configured, bool(tool)
        self.notes: list[str] = []

    def grounds(self) -> list[Ground]:
        try:
            if self._tool == "existing":
                found = self._existing()
            elif self._tool in _WITH_PIP:
                found = self._virtualenvs(self._tool)
            else:
                found = self._asvs_or_virtualenvs()
        except CommandFailed as error:
            cure = (
                ""
                if self._tool == "existing"
                else "\n--environment existing uses the packages that are here."
            )
            raise CannotRun(f"Making the environment failed: {builds.shortened(str(error))}{cure}") from None
        self.notes += [note for x in found for note in requirements.shortfall(x.layer)]
        return found

    def _named(self) -> tuple[str, str] | None:
        """The tool and the Python, if the spec is asv's name for one environment."""
        tool = self._spec.partition("-py")[0]
        for python in matrix.pythons(self._conf, self._configured) if tool != self._spec else []:
            if any(
                x.name(tool, python) == self._spec
                for x in matrix.settings(self._conf, self._configured, python)
            ):
                return tool, python
        return None

    def _wanted(self, tool: str) -> list[str]:
        return [self._python] if self._python else matrix.pythons(self._conf, tool)

    def _matrix(self, tool: str, python: str) -> list[Setting]:
        """A Python that stands in for the listed ones gets the first one's settings."""
        listed = matrix.pythons(self._conf, tool)
        if python in listed:
            return matrix.settings(self._conf, tool, python)
        found = matrix.settings(self._conf, tool, python, listed=True)
        return found or (matrix.settings(self._conf, tool, listed[0]) if listed else [Setting({}, {}, {})])

    def _chosen(self, found: Sequence[Setting], python: str) -> list[Setting]:
        found = [
            x for x in matrix.labelled(found) if not self._name or x.name(self._tool, python) == self._name
        ]
        return matrix.narrowed(found, self._label, self._spec)

    def _note_others(self, tool: str, python: str) -> None:
        listed = self._wanted(tool)
        if python in listed and (others := listed[listed.index(python) + 1 :]):
            self.notes.append(
                f"Only Python {python} was measured. `--environment :{others[0]}` chooses another."
            )

    def _pins(self, setting: Setting) -> list[str]:
        return requirements.from_matrix(setting.requirements, conda=self._configured in _WITH_CONDAS_NAMES)

    def _existing(self) -> list[Ground]:
        python = pythons.existing(self._python, self._allowed)
        stated = self._matrix(self._configured, python.name)
        first = stated[0].requirements
        if any(x.requirements != first for x in stated):
            self.notes.append("In an existing environment, the matrix's requirements are not varied.")
        chosen = self._chosen([dataclasses.replace(x, requirements=first) for x in stated], "")
        pins = self._pins(chosen[0])

        def lacks(package: str) -> bool:
            return not any(Path(folder, package).exists() for folder in python.packages)

        needed = [_runner()] if lacks("asv_runner") else []
        optional = requirements.unmet(pins, python.packages, any_version=True)
        if lacks("pympler") and _measures_objects(self._settings.suite):
            optional.append("pympler")
        try:
            layer = self._layer(python, needed, optional, Setting({}, {}, {}), existing=True)
        except CommandFailed:  # An existing environment is what works without a network.
            layer = self._layer(python, needed, [], Setting({}, {}, {}), existing=True)
            self.notes.append(
                f"pip cannot install {', '.join(optional)}, which the existing environment lacks."
            )
        return [Ground(x, "existing", str(python.executable), python, layer, pins) for x in chosen]

    def _virtualenvs(self, tool: str) -> list[Ground]:
        """What was written for conda or for another Python is installed as far as pip can."""
        conda = self._configured in _WITH_CONDAS_NAMES
        rules = self._configured if conda else tool
        wanted = self._wanted(rules)
        if self._python and not any(x in self._allowed for x in pythons.installed(self._python)):
            why = pythons.why_not(self._python, self._allowed)
            raise CannotRun(f"Python {why}. Without it in --environment, the gate looks for another.")
        python, notes = pythons.choose(wanted, self._allowed)
        name = next((x for x in wanted if pythons.is_named(python, x)), python.name)
        self.notes += notes
        self._note_others(rules, name)
        chosen = self._chosen(self._matrix(rules, name), name)
        from_file = requirements.from_environment_file(self._conf) if conda else []
        found = []
        for setting in chosen:
            pins = self._pins(setting)
            stated = [*_without(from_file, pins), *pins]
            tools = _without([_runner(), *_TOOLS], stated)
            if python.name.startswith("pypy"):
                tools = _without(tools, ["pympler"])
            needed, optional = (tools, stated) if conda or name not in wanted else ([*tools, *stated], [])
            found.append(
                Ground(setting, tool, name, python, self._layer(python, needed, optional, setting), pins)
            )
        return found

    def _asvs_or_virtualenvs(self) -> list[Ground]:
        try:
            return self._asvs()
        except _Unavailable as why:
            if self._insisted:
                raise CannotRun(
                    f"asv cannot make the environment {self._spec} here: {why}\nTry --environment virtualenv."
                ) from None
            self.notes.append(f"A virtualenv was used in place of {self._tool}: {why}")
        return self._virtualenvs("virtualenv")

    def _asvs(self) -> list[Ground]:
        """Made by conda, by rattler, or by a plugin of the project's."""
        tool, conf = self._tool, copy.deepcopy(self._conf)
        conf.env_dir = str(self._settings.store / tool)
        try:
            kind = environment.get_environment_class_by_name(tool)
        except environment.EnvironmentUnavailable:
            raise _Unavailable("it is not installed, or asv has no plugin for it.") from None
        if tool == "conda" and not shutil.which(os.environ.get("CONDA_EXE", "conda")):
            raise _Unavailable("it is not installed.")
        version = next(filter(self._is_allowed, self._wanted(tool)), None)
        if version is None:
            raise _Unavailable(
                "none of the configuration's Pythons is one that the project and the gate allow."
            )
        found = []
        for setting in self._chosen(self._matrix(tool, version), version):
            self._say(f"making the environment with {tool}")
            try:
                made = kind(conf, version, dict(setting.requirements), setting.tagged_variables)
                made.create()
                python = pythons.probe(Path(made.find_executable("python")))
            except (Exception, environment.EnvironmentUnavailable) as error:  # Each tool has its own.
                lines = builds.shortened(getattr(error, "stderr", None) or str(error)).splitlines()
                raise _Unavailable(f"it failed with: {' '.join(lines[-3:])}") from None
            if python is None or python not in self._allowed:
                raise _Unavailable("its Python does not run, or is one that the project does not allow.")
            own = tuple(x for x in python.packages if Path(x).is_relative_to(python.executable.parents[1]))
            python = dataclasses.replace(python, packages=own)
            layer = self._layer(python, requirements.unmet([_runner()], own), [], setting, existing=True)
            found.append(Ground(setting, tool, version, python, layer, []))
        self._note_others(tool, version)
        return found

    def _is_allowed(self, version: str) -> bool:
        minor = re.match(r"(\d+)\.(\d+)", version)
        return not minor or (
            (int(minor[1]), int(minor[2])) >= pythons.OLDEST
            and f"{minor[0]}.99" in SpecifierSet(self._allowed.versions)
        )

    def _layer(
        self,
        python: Interpreter,
        needed: Sequence[str],
        optional: Sequence[str],
        setting: Setting,
        *,
        existing: bool = False,
    ) -> Virtualenv:
        def fill(env: Virtualenv) -> None:
            if needed or optional:
                self._say(f"installing {', '.join([*optional, *needed])}")
                requirements.install(env, needed, optional)

        store, variables = self._settings.store, setting.build_variables
        return virtualenvs.shared(
            store, python, [*needed, *optional], existing=existing, variables=variables, fill=fill
        )


def _measures_objects(package: Path) -> bool:
    """Whether it has a `mem_` benchmark."""
    inner = (x.parent for x in package.glob("*/__init__.py") if not x.parent.is_symlink())
    files = (x for x in package.glob("*.py") if x.is_file())
    return any(b"def mem_" in x.read_bytes() for x in files) or any(map(_measures_objects, inner))


def _runner() -> str:
    path = os.environ.get("ASV_RUNNER_PATH")
    return f"asv_runner @ {Path(path).absolute().as_uri()}" if path else "asv_runner"


def _without(wanted: Sequence[str], others: Sequence[str]) -> list[str]:
    """Those whose packages the others do not name."""
    named = {canonicalize_name(x.name) for x in map(requirements.parsed, others) if x}
    return [
        x for x in wanted if not ((each := requirements.parsed(x)) and canonicalize_name(each.name) in named)
    ]
