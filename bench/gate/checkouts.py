"""Checks a revision out for a build, with its tags and submodules, from the objects that the user has."""

import contextlib
import shutil
from pathlib import Path

from truestep.bench.gate.builds import BuildFailed
from truestep.bench.gate.revisions import Revisions, Side, borrow, git, git_path
from truestep.verify.core.errors import CannotRun

_GITLINK = "160000 commit "


def check_out(revisions: Revisions, side: Side, folder: Path) -> None:
    """In place of whatever is in `folder`."""
    revision = revisions.sides[side]
    if folder.exists():
        shutil.rmtree(folder)
    _check_out(revisions.repository, revision.commit, folder)
    try:
        _submodules(revisions.work_tree or revisions.repository, folder)
    except CannotRun as error:
        raise BuildFailed(
            side, revision, f"{error}\nRun `git submodule update --init --recursive`."
        ) from None


def _check_out(source: Path, commit: str, folder: Path) -> None:
    borrow(source, folder, bare=False)
    git(folder, "config", "remote.origin.url", str(source))
    git(folder, "checkout", "--quiet", "--force", "--detach", commit)


def _submodules(source: Path, folder: Path) -> None:
    """`source` is the user's copy of the repository that is checked out in `folder`."""
    if not (folder / ".gitmodules").is_file():
        return
    stated = git(folder, "config", "--null", "--file", ".gitmodules", "--list").split("\0")
    pairs = (entry.partition("\n")[::2] for entry in stated)
    names = {
        path: key.removeprefix("submodule.")[: -len(".path")] for key, path in pairs if key.endswith(".path")
    }
    for entry in git(folder, "ls-tree", "-r", "-z", "HEAD").split("\0"):
        kind, _, path = entry.partition("\t")
        if not kind.startswith(_GITLINK) or path not in names:
            continue
        commit = kind.removeprefix(_GITLINK)
        if copy := _copy_that_has(commit, source, path, names[path]):
            _check_out(copy, commit, folder / path)
            _submodules(copy, folder / path)
        else:
            # A relative address is relative to the superproject's remote.
            options = ["-c", f"remote.origin.url={_origin(source)}", "-c", "protocol.file.allow=always"]
            git(folder, *options, "submodule", "update", "--quiet", "--init", "--recursive", "--", path)


def _copy_that_has(commit: str, source: Path, path: str, name: str) -> Path | None:
    """A linked worktree may have no submodules of its own, where the main one has."""
    common = (source / git(source, "rev-parse", "--git-common-dir")).resolve()
    copies = [source / path] if (source / path / ".git").exists() else []
    copies += [
        x for x in (git_path(source, "modules") / name, common / "modules" / name) if (x / "HEAD").exists()
    ]
    for copy in copies:
        with contextlib.suppress(CannotRun):
            listed = git(copy, "rev-list", "--objects", "--no-walk", "--missing=print", commit)
            if "\n?" not in f"\n{listed}":
                return copy
    return None


def _origin(source: Path) -> str:
    remotes = git(source, "remote").split()
    if not remotes:
        return str(source)
    url = git(source, "config", f"remote.{'origin' if 'origin' in remotes else remotes[0]}.url")
    return url if ":" in url else str((source / url).resolve())
