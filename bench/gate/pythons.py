"""Chooses a Python that runs here and that the project allows. None is ever downloaded."""

import configparser
import contextlib
import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from truestep.bench.gate.revisions import Revisions, git
from truestep.verify.core.errors import CannotRun

OLDEST = (3, 8)
"""That the worker supports."""
_MINORS = range(OLDEST[1], 30)
_FILES = ("pyproject.toml", "setup.cfg", "setup.py")
_ASK = """
import json, site, sys, sysconfig
packages = [site.USER_SITE] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
pypy = hasattr(sys, "pypy_version_info")
threads = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
name = "%s%d.%d%s" % ("pypy" * pypy, sys.version_info[0], sys.version_info[1], threads)
scripts = sysconfig.get_path("scripts")
print("\\n" + json.dumps([sys.executable, sys.version_info[:3], name, packages, scripts]))
"""


@dataclass(frozen=True)
class Interpreter:
    executable: Path
    """Never a shim."""
    version: tuple[int, ...]
    name: str
    """Such as 3.12, 3.13t or pypy3.10."""
    packages: tuple[str, ...]
    """Its site-packages folders."""
    scripts: str

    @property
    def release(self) -> str:
        return ".".join(map(str, self.version))


@dataclass(frozen=True)
class Allowed:
    """The versions that both revisions allow."""

    versions: str = ""

    def __contains__(self, python: Interpreter) -> bool:
        return python.version >= OLDEST and SpecifierSet(self.versions).contains(python.release)


def allowed(revisions: Revisions, subfolder: str = "") -> Allowed:
    both = SpecifierSet()
    for commit in {revisions.base.commit, revisions.head.commit}:
        files = {}
        for name in _FILES:
            with contextlib.suppress(CannotRun):  # The revision has no such file.
                files[name] = git(revisions.repository, "show", f"{commit}:{PurePosixPath(subfolder, name)}")
        both &= requires_python(files)
    return Allowed(str(both))


def requires_python(files: Mapping[str, str]) -> SpecifierSet:
    """From the texts of a project's files, by name. What cannot be read is left for the build to report."""
    stated = []
    with contextlib.suppress(tomllib.TOMLDecodeError, AttributeError, TypeError):
        data = tomllib.loads(files.get("pyproject.toml", ""))
        stated.append(data.get("project", {}).get("requires-python"))
        stated.append(
            _from_poetry(data.get("tool", {}).get("poetry", {}).get("dependencies", {}).get("python", ""))
        )
    with contextlib.suppress(configparser.Error):
        parser = configparser.ConfigParser(interpolation=None)
        parser.read_string(files.get("setup.cfg", ""))
        stated.append(parser.get("options", "python_requires"))
    stated += re.findall(r"""python_requires\s*=\s*["']([^"']*)["']""", files.get("setup.py", ""))
    for text in filter(None, stated):
        with contextlib.suppress(InvalidSpecifier):
            return SpecifierSet(str(text))
    return SpecifierSet()


def _from_poetry(text: str) -> str:
    """Of alternatives, the last is taken, which is the newest."""
    text = text.rpartition("||")[2].strip()
    text = re.sub(r"\^\s*(\d+)([\d.]*)", lambda x: f">={x[1]}{x[2]},<{int(x[1]) + 1}", text)
    text = re.sub(r"~\s*(\d+\.\d+)([\d.]*)", r">=\1\2,==\1.*", text)
    text = re.sub(r"(?<=[\d*])\s+(?=[<>!=])", ",", text)
    return re.sub(r"^(\d+\.\d+)(\.\*)?$", r"==\1.*", text)


def choose(wanted: Sequence[str], allowed: Allowed) -> tuple[Interpreter, list[str]]:
    """The first of the `wanted` versions that will do, or else the nearest other. With none wanted, that is
    the one that runs the gate. The notes say why, if it is not the first choice."""
    running = f"{sys.version_info[0]}.{sys.version_info[1]}"
    wanted, passed_over = list(dict.fromkeys(wanted or [running])), list[str]()
    target = re.search(r"3\.(\d+)", wanted[0])
    centre = int(target[1]) if target else sys.version_info[1]
    nearest = [f"3.{x}" for x in sorted(_MINORS, key=lambda x: (abs(x - centre), -x))]
    for name in (*wanted, *(x for x in nearest if x not in wanted)):
        if python := next((x for x in installed(name) if x in allowed), None):
            why = "; ".join(passed_over)
            return python, [f"Python {python.name} was used: {why}."] if why else []
        if name in wanted:
            passed_over.append(why_not(name, allowed))
    example = next((x for x in nearest if SpecifierSet(allowed.versions).contains(f"{x}.99")), None)
    cure = (
        f" Install one, as with `uv python install {example}` or `pyenv install {example}`."
        if example
        else ""
    )
    raise CannotRun(f"No Python here is allowed by both revisions, which require {allowed.versions}.{cure}")


def why_not(name: str, allowed: Allowed) -> str:
    if (python := next(installed(name), None)) is None:
        return f"{name} is not installed, or does not run"
    if python.version < OLDEST:
        return f"{name} is too old for the gate"
    return f"{name} is not allowed by the project, which requires {allowed.versions}"


def existing(given: str, allowed: Allowed) -> Interpreter:
    """The one that `--environment existing:GIVEN` names. Nothing, or `same`, is the gate's own."""
    path = sys.executable if given in ("", "same") else shutil.which(given)
    python = probe(Path(path).absolute()) if path else next(installed(given), None)
    if python is None:
        raise CannotRun(f"The existing environment's Python, {given}, is not there or does not run.")
    if python not in allowed:
        needs = f"the project requires {allowed.versions}" if python.version >= OLDEST else "that is too old"
        raise CannotRun(
            f"{python.executable} is Python {python.release}, and {needs}. With --environment virtualenv, "
            "the gate looks for another."
        )
    return python


def anchored(environment: str | None) -> str | None:
    """`--environment` with its path made absolute, before the gate changes folder. The path may be that of a
    virtualenv."""
    spec, label = split_label(environment)
    kind, _, given = spec.partition(":")
    label = label and f"[{label}]"
    path = Path(given).expanduser().absolute()
    if given and (path / "bin/python").exists():
        return f"{kind}:{path / 'bin/python'}{label}"
    return f"{kind}:{path}{label}" if "/" in given else environment


def split_label(environment: str | None) -> tuple[str, str]:
    """`--environment` may end in the [LABEL] of some settings of a matrix."""
    spec, bracket, label = (environment or "").rpartition("[")
    return (spec, label[:-1]) if bracket and label.endswith("]") else (environment or "", "")


def installed(name: str) -> Iterator[Interpreter]:
    """Those that run, of a version such as 3.12, 3.12.1 or pypy3. A path names itself."""
    if "/" in name:
        yield from filter(None, [probe(Path(name).absolute())])
        return
    name = name.removeprefix("python")
    program = re.sub(r"(\d+\.\d+)\.\d+$", r"\1", name if name.startswith("pypy") else f"python{name}")
    paths = [Path(sys.executable), *(Path(folder, program).absolute() for folder in _folders())]
    for path in filter(os.path.isfile, paths):
        python = probe(path)
        if python and is_named(python, name):
            yield python


def is_named(python: Interpreter, name: str) -> bool:
    if "/" in name:
        return python == probe(Path(name).absolute())
    return any(f"{x}.".startswith(f"{name.removeprefix('python')}.") for x in _names(python))


def _names(python: Interpreter) -> list[str]:
    if python.name.startswith("pypy"):
        return [python.name, "pypy"]
    return [python.name] if python.name.endswith("t") else [python.release]


def _folders() -> list[str]:
    """PATH, and where pyenv, uv and GitHub's runners keep the versions that are not on it."""
    home, variables = Path.home(), os.environ
    data = Path(variables.get("XDG_DATA_HOME") or home / ".local/share")
    kept = [
        Path(variables.get("PYENV_ROOT") or home / ".pyenv").glob("versions/*/bin"),
        Path(variables.get("UV_PYTHON_INSTALL_DIR") or data / "uv/python").glob("*/bin"),
        Path(variables["RUNNER_TOOL_CACHE"]).glob("Python/*/*/bin")
        if "RUNNER_TOOL_CACHE" in variables
        else (),
    ]
    return [*os.get_exec_path(), *(str(x) for each in kept for x in sorted(each, reverse=True))]


@functools.cache
def probe(path: Path) -> Interpreter | None:
    """None if it does not run, as a pyenv shim does not for a version that is not selected."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    try:
        done = subprocess.run(
            [path, "-c", _ASK],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=60,
            cwd="/",
            env=variables,
        )
        executable, version, name, packages, scripts = json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.TimeoutExpired, IndexError, ValueError):
        return None
    return Interpreter(Path(executable), tuple(version), name, tuple(packages), scripts)
