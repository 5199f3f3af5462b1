"""Has asv build each revision into an environment of its own, so that both can run at once."""

import copy
import hashlib
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

from asv import environment, util

from truestep.bench.gate import builds
from truestep.bench.gate.revisions import Revision, Revisions, Side
from truestep.bench.gate.settings import Settings
from truestep.verify.core.errors import CannotRun

# asv's own default builds the dependencies too, and then cannot tell which wheel is the project's.
_BUILD = ["python -m pip wheel --no-deps --wheel-dir {build_cache_dir} {build_dir}"]
_INSTALL_ALONE = ["in-dir={env_dir} python -m pip install --no-deps --force-reinstall {wheel_file}"]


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


def candidates(settings: Settings, conf: Any, side: Side, wanted: str | None) -> list[Any]:
    """Those that `wanted` names as asv's `--environment` does, or else all in the configuration."""
    conf = copy.copy(conf)
    conf.env_dir = str(settings.store / side)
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


def build(
    settings: Settings, conf: Any, repo: Any, revisions: Revisions, sides: Sequence[Side], wanted: str | None
) -> dict[Side, Any]:
    """Builds both at once. If one fails, the other is stopped."""

    def one(side: Side, revision: Revision) -> tuple[Side, Any]:
        env, doing = candidates(settings, conf, side, wanted)[0], "Making the environment for"
        try:
            env.create()
            doing = "Building"
            env.install_project(conf, repo, revision.commit)
        except (util.ProcessError, util.UserError, OSError) as error:
            output = f"{error}\n{getattr(error, 'stdout', '')}{getattr(error, 'stderr', '')}"
            if doing == "Building":
                raise builds.BuildFailed(side, revision, output) from None
            raise CannotRun(
                f"{doing} the {side}, {revision.name}, failed: {builds.shortened(output)}"
            ) from None
        return side, env

    others = builds.children()
    with futures.ThreadPoolExecutor() as pool:
        jobs = [pool.submit(one, side, revisions.sides[side]) for side in sides]
        try:
            return dict(job.result() for job in futures.as_completed(jobs))
        finally:
            while futures.wait(jobs, timeout=0.05).not_done:
                builds.kill_all_but(others)


def python(
    env: Any, arguments: Sequence[str], folder: Path, defaults: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    variables = {**defaults, **os.environ, **env.env_vars}
    process: subprocess.Popen[bytes] = env.run(
        list(arguments), cwd=folder, env=variables, dots=False, return_popen=True, redirect_stderr=True
    )
    return process
