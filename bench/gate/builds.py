"""Has asv build each revision into an environment of its own, so that both can run at once."""

import contextlib
import copy
import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import filelock
import psutil
from asv import environment, util

from truestep.bench.gate.config import Project
from truestep.bench.gate.revisions import Revision, Source
from truestep.verify.core.errors import CannotRun

Side: TypeAlias = Literal["base", "head"]
SIDES: tuple[Side, Side] = ("base", "head")

# asv's own default builds the dependencies too, and then cannot tell which wheel is the project's.
_BUILD = ["python -m pip wheel --no-deps --wheel-dir {build_cache_dir} {build_dir}"]
_INSTALL_ALONE = ["in-dir={env_dir} python -m pip install --no-deps --force-reinstall {wheel_file}"]
_CHECK_SECONDS = 3600


@dataclass(frozen=True)
class Build:
    side: Side
    revision: Revision
    env: Any
    checkout: Path

    def python(self, arguments: Sequence[str], folder: Path, **options: Any) -> Any:
        variables = {**os.environ, **self.env.env_vars}
        return self.env.run(list(arguments), cwd=folder, env=variables, dots=False, **options)


class _Overlay(environment.Environment):  # type: ignore[misc]
    """asv cannot install into an existing environment. This one is empty but for the project, and sees an
    existing one's packages behind it."""

    tool_name = "overlay"
    matches_python_fallback = False

    def __init__(self, conf: Any, existing: Any) -> None:
        self._existing = existing
        super().__init__(conf, existing.python, {}, existing._tagged_env_vars)

    @property
    def name(self) -> str:
        return str(self._existing.name)

    @property
    def dir_name(self) -> str:
        return hashlib.sha256(self.name.encode()).hexdigest()[:32]

    def _setup(self) -> None:
        ask = "import site; print(site.getsitepackages() + [site.USER_SITE] * bool(site.ENABLE_USER_SITE))"
        behind = self._existing.run(["-c", ask], dots=False).strip()
        command = [sys.executable, "-m", "virtualenv", "--no-periodic-update"]
        util.check_call([*command, "--python", self._existing._executable, self._path], dots=False)
        own = self.run(["-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]).strip()
        Path(own, "zz_existing.pth").write_text(f"import site; [*map(site.addsitedir, {behind})]\n")

    def run(self, args: list[str], **kwargs: Any) -> Any:
        return self.run_executable("python", args, **kwargs)


@contextlib.contextmanager
def workplace(project: Project) -> Iterator[None]:
    """Holds the project's store, and leaves no process behind."""
    try:
        project.store.mkdir(parents=True, exist_ok=True)
        (project.store / ".gitignore").write_text("*\n")
        lock = filelock.FileLock(project.store / "lock", timeout=0).acquire()
    except filelock.Timeout:
        raise CannotRun(f"Another gate is running in {project.folder}. Wait for it to end.") from None
    except OSError as error:
        raise CannotRun(f"Cannot write {project.store}: {error.strerror}. Change env_dir.") from None
    others = set(psutil.Process().children(recursive=True))
    with lock, contextlib.chdir(project.folder):
        try:
            yield
        finally:
            _kill_all_but(others)


def environments(project: Project, side: Side, wanted: str | None) -> list[Any]:
    """Those that `wanted` names as asv's `--environment` does, or else all in the configuration."""
    conf = copy.copy(project.conf)
    conf.env_dir = str(project.store / side)
    conf.environment_type = conf.environment_type or "virtualenv"
    conf.build_command = _BUILD if conf.build_command is None else conf.build_command
    try:
        found = list(environment.get_environments(conf, [wanted] if wanted else None, verbose=False))
    except (util.UserError, environment.EnvironmentUnavailable) as error:
        raise CannotRun(f"asv has no such environment: {error}") from None
    if not found:
        asked = wanted or f"{conf.environment_type} with Python {' or '.join(map(str, conf.pythons))}"
        raise CannotRun(f"asv cannot make the environment {asked} here. Try --environment existing.")
    conf.install_command = _INSTALL_ALONE if conf.install_command is None else conf.install_command
    return [env if env.can_install_project() else _Overlay(conf, env) for env in found]


def build(project: Project, source: Source, wanted: str | None) -> dict[Side, Build]:
    def one(side: Side, revision: Revision) -> Build:
        env, doing = environments(project, side, wanted)[0], "Making the environment for"
        try:
            env.create()
            doing = "Building"
            env.install_project(project.conf, source.repo, revision.commit)
        except (util.ProcessError, util.UserError, OSError) as error:
            output = f"{error}\n{getattr(error, 'stdout', '')}{getattr(error, 'stderr', '')}"
            raise CannotRun(f"{doing} the {side}, {revision.name}, failed: {ends_of(output)}") from None
        return Build(side, revision, env, Path(env._build_root))

    others = set(psutil.Process().children(recursive=True))
    with futures.ThreadPoolExecutor() as pool:
        jobs = [pool.submit(one, "base", source.base), pool.submit(one, "head", source.head)]
        try:
            return {made.side: made for made in (job.result() for job in futures.as_completed(jobs))}
        finally:
            while futures.wait(jobs, timeout=0.05).not_done:
                _kill_all_but(others)


def check(head: Build, arguments: Sequence[str]) -> dict[str, str]:
    """Runs the project's correctness check, whose exit statuses are truestep's."""
    with tempfile.TemporaryDirectory() as scratch:
        quiet = {"valid_return_codes": None, "return_stderr": True, "redirect_stderr": True}
        output, _, status = head.python(arguments, Path(scratch), timeout=_CHECK_SECONDS, **quiet)
    verdict = {0: "pass", 1: "fault", 3: "untested"}.get(status)
    # Python's own status is 1 too, if `-m` names a module that is not installed.
    if verdict is None or re.match(r".*python[\d.]*: (No module named|Error while finding module)", output):
        raise CannotRun(f"The correctness check could not run (status {status}): {ends_of(output)}")
    return {"verdict": verdict, "output": ends_of(output, 60)}


def ends_of(text: str, most: int = 25) -> str:
    """The first line and the last ones."""
    lines = [line.rstrip()[:400] for line in text.splitlines() if line.strip()]
    return "\n".join(lines if len(lines) <= most else [lines[0], "…", *lines[-most:]])


def _kill_all_but(others: set[psutil.Process]) -> None:
    for child in set(psutil.Process().children(recursive=True)) - others:
        with contextlib.suppress(psutil.Error):
            child.kill()
