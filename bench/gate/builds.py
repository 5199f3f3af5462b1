"""Building the two revisions, the lock on their folder, and the head's correctness check."""

import contextlib
import json
import re
import secrets
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias, TypeVar

import filelock
import psutil

from truestep.bench.gate import warden
from truestep.bench.gate.revisions import Revision, Revisions, Side
from truestep.bench.gate.settings import Settings
from truestep.impl import files
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.progress import Progress
from truestep.verify.core.results import Verdict

Python: TypeAlias = Callable[[Sequence[str], Path, Mapping[str, str]], subprocess.Popen[bytes]]
"""Starts a build's Python with these arguments in this folder, and with these variables unless they are set.
It gets a process group of its own, and its standard error joins its standard output in a pipe."""
Say: TypeAlias = Callable[[str], None]
"""Tells the user what a build is doing now."""
_T = TypeVar("_T")

_STAMP = "made.json"
_UNUSED_SECONDS = 30 * 24 * 3600
_TROUBLE = re.compile(
    r"No space left on device|Disk quota exceeded|Could not resolve host|Max retries exceeded|Read timed out"
    r"|Retrying \(Retry\(total=0\b"
)
_CHECK_SECONDS = 3600
_CHECK_VERDICTS: Mapping[int, Verdict] = {0: "pass", 1: "fault", 3: "untested"}


class BuildFailed(CannotRun):
    """A revision's own files cannot be built or installed."""

    def __init__(self, side: Side, revision: Revision, output: str) -> None:
        super().__init__(f"Building the {side}, {revision.name}, failed: {shortened(output)}")
        self.side = side


@dataclass(frozen=True)
class Build:
    """One revision, installed."""

    python: Python
    prefix: Path
    """The environment, which the other side does not use."""
    checkout: Path
    """The top of the revision's files."""
    suite: Path
    """Where this side finds the benchmarks that both sides run."""
    calls: Path
    """The source's script, which sets up and calls them. `worker/main.py` says what it defines."""
    work_tree: Path | None


@dataclass(frozen=True)
class Environment:
    """One setting of a matrix."""

    name: str
    builds: Mapping[Side, Build]
    label: str = ""
    """What sets it apart from the other settings, if there are any. It ends its cases' names."""


@dataclass(frozen=True)
class Builds:
    revisions: Revisions
    environments: Sequence[Environment]
    machine: Mapping[str, str]
    notes: Sequence[str]


@dataclass(frozen=True)
class Check:
    verdict: Verdict
    output: str


@contextlib.contextmanager
def locked(settings: Settings) -> Iterator[None]:
    """Keeps other gates out of the project's store, and leaves no process behind."""
    try:
        settings.store.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(settings.store / "lock", timeout=0).acquire()
    except filelock.Timeout:
        raise CannotRun(f"Another gate is running in {settings.folder}. Wait for it to end.") from None
    except OSError as error:
        raise CannotRun(f"Cannot write {settings.store}: {error.strerror}. Change env_dir.") from None
    with lock, contextlib.chdir(settings.folder), warden.watched():
        with files.replacing(settings.store / ".gitignore") as partial:
            partial.write_text("*\n")
        yield


def at_once(sides: Sequence[Side], build: Callable[[Side, Say], _T], progress: Progress) -> dict[Side, _T]:
    """Builds each side in a thread. If one fails, or on Ctrl-C, the other's processes are killed."""
    doing: dict[Side, str] = {}
    stopped = False

    def one(side: Side) -> _T:
        def say(what: str) -> None:
            if stopped:
                raise futures.CancelledError
            doing[side] = what

        return build(side, say)

    others, shown = children(), ""
    with futures.ThreadPoolExecutor() as pool:
        jobs = {side: pool.submit(one, side) for side in sides}
        try:
            while True:
                done, left = futures.wait(jobs.values(), 0.2, futures.FIRST_EXCEPTION)
                found = {side: job.result() for side, job in jobs.items() if job in done}
                if not left:
                    return found
                now = "; ".join(f"{x}: {doing[x]}" for x in sides if x in doing and x not in found)
                if now and now != shown:
                    progress(shown := now, len(done), len(jobs))
        finally:
            stopped = True
            while futures.wait(jobs.values(), timeout=0.05).not_done:
                kill_all_but(others)


def is_made(folder: Path, recipe: object) -> bool:
    """Whether `mark_made` has recorded the same recipe, which is anything that determines the contents."""
    return stamp(folder).partition("\n")[2] == json.dumps(recipe, sort_keys=True, default=str)


def mark_made(folder: Path, recipe: object) -> None:
    (folder / _STAMP).write_text(f"{secrets.token_hex(8)}\n{json.dumps(recipe, sort_keys=True, default=str)}")


def stamp(folder: Path) -> str:
    """It changes each time that the folder is made, so it belongs in the recipe of what is built on that."""
    return path.read_text() if (path := folder / _STAMP).exists() else ""


def clear(folder: Path) -> None:
    """The mark goes first, so that what an interruption leaves is never used."""
    (folder / _STAMP).unlink(missing_ok=True)
    if folder.exists():
        shutil.rmtree(folder)


def forget_unused(folder: Path) -> None:
    """Clears each folder in this one that has not been touched for a month."""
    for each in folder.glob("*"):
        with contextlib.suppress(OSError):
            if each.is_dir() and each.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                clear(each)


def is_the_machines_fault(output: str) -> bool:
    """Whether a command that failed tells of trouble that any revision would have had."""
    return bool(_TROUBLE.search(output))


def check(head: Python, arguments: Sequence[str]) -> Check:
    """Runs the project's correctness check, whose exit statuses are truestep's."""
    with tempfile.TemporaryDirectory() as scratch:
        process = head(arguments, Path(scratch), {})
        try:
            output = process.communicate(timeout=_CHECK_SECONDS)[0].decode(errors="backslashreplace")
        except subprocess.TimeoutExpired:
            raise CannotRun(f"The correctness check did not end within {_CHECK_SECONDS} s.") from None
    verdict = _CHECK_VERDICTS.get(status := process.returncode)
    # Python's own status is 1 too, if `-m` names a module that is not installed.
    if verdict is None or re.match(r".*python[\d.]*: (No module named|Error while finding module)", output):
        raise CannotRun(f"The correctness check could not run (status {status}): {shortened(output)}")
    return Check(verdict, shortened(output, 60))


def shortened(text: str, most: int = 25) -> str:
    """The first line and the last ones, with nothing that a terminal would obey."""
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0e-\x1b\x7f-\x9f]", "", text)
    lines = [line.rstrip()[:400] for line in text.splitlines() if line.strip()]
    return "\n".join(lines if len(lines) <= most else [lines[0], "…", *lines[-most:]])


def children() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def kill_all_but(others: set[psutil.Process]) -> None:
    for child in children() - others:
        with contextlib.suppress(psutil.Error):
            child.kill()
