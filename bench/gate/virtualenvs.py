"""Environments in layers. What both sides need is installed once, into a `shared` environment. Each side has
an `overlay` on it, which is new for each commit and holds little but the project.

pip installs everything, because uv does not read pip's configuration."""

import contextlib
import dataclasses
import email
import hashlib
import importlib.metadata
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import filelock
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from truestep.bench.gate import builds
from truestep.bench.gate.pythons import Interpreter

_SECONDS = 3600
_BEHIND = "behind.json"


class CommandFailed(Exception):
    """Its text is the command and what that printed. The caller knows who is at fault."""


@dataclass(frozen=True)
class Virtualenv:
    prefix: Path
    variables: Mapping[str, str] = field(default_factory=dict)
    """For everything that runs in it."""

    @property
    def executable(self) -> Path:
        return self.prefix / "bin/python"

    @property
    def own_packages(self) -> Path:
        return next(self.prefix.glob("lib/*/site-packages"))

    @property
    def packages(self) -> list[str]:
        """The site-packages folders that it sees, its own first."""
        return [str(self.own_packages), *self._behind("packages")]

    @property
    def scripts(self) -> list[str]:
        return [str(self.prefix / "bin"), *self._behind("scripts")]

    @property
    def layers(self) -> list[Path]:
        """The shared environments behind it."""
        return [Path(x).parent for x in self._behind("scripts") if (Path(x).parent / _BEHIND).exists()]

    def is_whole(self) -> bool:
        return (self.prefix / _BEHIND).exists() and self.executable.exists()

    def keep(self) -> None:
        """Counts as a use of it and of its layers, which are removed a month after the last."""
        for folder in (self.prefix, *self.layers):
            os.utime(folder)

    def _behind(self, what: str) -> list[str]:
        return list(json.loads((self.prefix / _BEHIND).read_text())[what])

    def setting(self, variables: Mapping[str, str]) -> "Virtualenv":
        return dataclasses.replace(self, variables={**self.variables, **variables})

    def python(
        self, arguments: Sequence[str], folder: Path, defaults: Mapping[str, str]
    ) -> subprocess.Popen[bytes]:
        """A `builds.Python`."""
        return _start([self.executable, *arguments], folder, {**defaults, **self._environ()})

    def run(
        self,
        command: Sequence[str | Path],
        folder: Path = Path(),
        timeout: float = _SECONDS,
        statuses: Collection[int] | None = (0,),
    ) -> str:
        """Gives what it printed. Raises CommandFailed unless it ends with one of the `statuses`."""
        if sys.dont_write_bytecode and {"pip", "-mpip", "build", "-mbuild"} & {*command[:3]}:
            self._compile_pip()
        return run(command, folder, self._environ(), timeout, statuses)

    def _compile_pip(self) -> None:
        """virtualenv's copy has no bytecode. Where Python may not write any, each start takes seconds."""
        for pip in (
            x for layer in (self.prefix, *self.layers) for x in layer.glob("lib/*/site-packages/pip")
        ):
            if not (pip / "__pycache__").exists():
                run([self.executable, "-I", "-m", "compileall", "-q", pip], statuses=None)

    def install(self, *arguments: str | Path, folder: Path = Path()) -> None:
        """`pip install`. What a layer behind has counts as installed, and is never changed."""
        self.run(["python", "-m", "pip", "install", "--no-input", "--compile", *arguments], folder)

    def _environ(self) -> dict[str, str]:
        inherited = {x: y for x, y in os.environ.items() if x not in ("PYTHONPATH", "PYTHONHOME")}
        variables = {**inherited, **self.variables}
        path = os.pathsep.join([*self.scripts, variables.get("PATH", os.defpath)])
        # uv and poetry install into the environment that these name, which would be the user's.
        here = dict.fromkeys(("VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT"), str(self.prefix))
        return {**variables, **here, "PATH": path, "PIP_USER": "false"}


def overlay(prefix: Path, behind: Interpreter | Virtualenv) -> Virtualenv:
    """An empty environment, in place of what is at `prefix`, that sees another's packages and programs."""
    if prefix.exists():
        shutil.rmtree(prefix)
    run([behind.executable, "-I", "-m", "venv", "--without-pip", prefix])
    return _see(Virtualenv(prefix, behind.variables if isinstance(behind, Virtualenv) else {}), behind)


def shared(
    store: Path,
    on: Interpreter | Virtualenv,
    requirements: Sequence[str],
    *,
    existing: bool = False,
    variables: Mapping[str, str] | None = None,
    fill: Callable[[Virtualenv], None] | None = None,
) -> Virtualenv:
    """An environment with pip and the `requirements`, which are pip's arguments. It is made once and kept in
    `store`, and both sides may ask for it at once. It sees the packages of a Virtualenv that it is `on`, and
    those of an Interpreter if that is to count as `existing`. `fill` installs the requirements its own way.

    Raises CommandFailed."""
    variables = dict(variables or {})
    if isinstance(on, Virtualenv):
        if not requirements:
            return on
        below: object = builds.stamp(on.prefix)
    else:
        below = [on.executable, on.version, existing and versions(on.packages)]
    below = [below, _files_read(requirements)]
    place = json.dumps([str(on.executable), existing, list(requirements), variables], sort_keys=True)
    prefix = store / "shared" / hashlib.sha256(place.encode()).hexdigest()[:16]
    prefix.parent.mkdir(parents=True, exist_ok=True)
    env = Virtualenv(prefix, on.variables if isinstance(on, Virtualenv) else {})
    with filelock.FileLock(prefix.with_suffix(".lock")):
        if not (builds.is_made(prefix, below) and env.is_whole()):
            builds.clear(prefix)
            builds.forget_unused(prefix.parent)
            if isinstance(on, Virtualenv):
                overlay(prefix, on)
            else:
                _with_pip(env, on, existing)
            if fill:
                fill(env.setting(variables))
            elif requirements:
                env.setting(variables).install(*requirements)
            builds.mark_made(prefix, below)
        env.keep()
    return env


def _files_read(requirements: Sequence[str]) -> list[str]:
    """Digests of the files of requirements and constraints, so that a layer follows an edit to one."""
    names = os.environ.get("PIP_CONSTRAINT", "").split()
    names += [x.removeprefix("-r ").strip("'") for x in requirements if x.startswith("-r ")]
    return [hashlib.sha256(x.read_bytes()).hexdigest() for x in map(Path, names) if x.is_file()]


def _with_pip(env: Virtualenv, python: Interpreter, existing: bool) -> None:
    """virtualenv brings its own pip, which Debian's Python lacks. But it drops old Pythons early."""
    seeds = [
        "--no-periodic-update",
        "--no-download",
        "--setuptools=none" if existing else "--setuptools=bundle",
    ]
    try:
        run([sys.executable, "-P", "-m", "virtualenv", *seeds, "--python", python.executable, env.prefix])
    except CommandFailed:
        run([python.executable, "-I", "-m", "venv", "--clear", env.prefix])
        if existing:  # It would hide the existing environment's.
            run([env.executable, "-I", "-m", "pip", "uninstall", "--yes", "setuptools"])
    _see(env, python if existing else None)


def _see(env: Virtualenv, behind: Interpreter | Virtualenv | None) -> Virtualenv:
    packages = list(behind.packages) if behind else []
    scripts = [behind.scripts] if isinstance(behind, Interpreter) else behind.scripts if behind else []
    (env.prefix / _BEHIND).write_text(json.dumps({"packages": packages, "scripts": scripts}))
    if packages:
        # A Virtualenv's own folder has a file like this one, which adds the rest.
        nearest = packages[:1] if isinstance(behind, Virtualenv) else packages
        (env.own_packages / "zz_behind.pth").write_text(
            f"import site; [*map(site.addsitedir, {nearest!a})]\n"
        )
    for script in (x for folder in scripts for x in sorted(Path(folder).glob("*"))):
        # Otherwise it runs in its own layer: `pip` would install there, and `pytest` would miss the project.
        own = env.prefix / "bin" / script.name
        if not os.path.lexists(own) and _is_python_script(script):
            own.write_text(f'#!/bin/sh\nexec {shlex.join([str(env.executable), str(script)])} "$@"\n')
            own.chmod(0o755)
    return env


def _is_python_script(path: Path) -> bool:
    """Where the path is long or has a space, pip starts Python from the second line of a shell script."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        first, _, rest = file.read(512).partition(b"\n")
        return first.startswith(b"#!") and (
            b"python" in first or b"pypy" in first or rest.startswith(b"'''exec'")
        )
    return False


def differences(base: Virtualenv, head: Virtualenv) -> list[str]:
    """A note, if the sides' layers have different releases of a package. That can be a slowdown's cause."""
    own = {name for env in (base, head) for name in versions([str(env.own_packages)])}
    old, new = ({}, {}) if base.layers == head.layers else (versions(x.packages) for x in (base, head))
    changed = [
        f"{x} {old[x]} and {new[x]}" for x in sorted(old.keys() & new.keys() - own) if old[x] != new[x]
    ]
    return [f"The base and the head have different dependencies: {', '.join(changed)}."] if changed else []


def versions(packages: Sequence[str]) -> dict[str, str]:
    """What is installed in these site-packages folders, by normalised name. The first folder counts."""
    found: dict[str, str] = {}
    for each in importlib.metadata.distributions(path=list(packages)):
        head = (each.read_text("METADATA") or each.read_text("PKG-INFO") or "").partition("\n\n")[0]
        metadata = email.message_from_string(head)
        if metadata["Name"]:
            found.setdefault(canonicalize_name(metadata["Name"]), metadata["Version"])
    return found


def dependencies(wheel: Path, python: Interpreter, extras: Collection[str] = ()) -> list[str]:
    """What pip would install for a wheel with these extras, on this Python."""
    with zipfile.ZipFile(wheel) as archive:
        names = [x for x in archive.namelist() if x.count("/") == 1 and x.endswith(".dist-info/METADATA")]
        metadata = email.message_from_bytes(archive.read(names[0]))
    here = {"python_version": "{}.{}".format(*python.version), "python_full_version": python.release}
    found, asked = set(), ["", *extras]
    for extra in asked:
        for each in map(Requirement, metadata.get_all("Requires-Dist", [])):
            if each.marker and not each.marker.evaluate({**here, "extra": extra}):
                continue
            each.marker = None
            if canonicalize_name(each.name) == canonicalize_name(metadata["Name"]):
                asked.extend(each.extras - {*asked})
            else:
                found.add(str(each))
    return sorted(found)


def put_behind(env: Virtualenv, layer: Virtualenv) -> None:
    """Makes an overlay see another layer in place of the one that it was made on."""
    _see(env, layer)


def run(
    command: Sequence[str | Path],
    folder: Path = Path(),
    variables: Mapping[str, str] | None = None,
    timeout: float = _SECONDS,
    statuses: Collection[int] | None = (0,),
) -> str:
    shown = shlex.join(map(str, command))
    try:
        process = _start(command, folder, variables)
    except OSError as error:
        raise CommandFailed(f"`{shown}` cannot start: {error}") from None
    try:
        output = process.communicate(timeout=timeout)[0].decode(errors="backslashreplace")
    except subprocess.TimeoutExpired as error:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        output = (error.output or b"").decode(errors="backslashreplace")
        raise CommandFailed(f"`{shown}` did not end within {timeout:g} s.\n{output}") from None
    if process.returncode < 0 or (statuses is not None and process.returncode not in statuses):
        raise CommandFailed(f"`{shown}` ended with status {process.returncode}.\n{output}")
    return output


def _start(
    command: Sequence[str | Path], folder: Path, variables: Mapping[str, str] | None
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command,
        cwd=folder,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        process_group=0,
    )
