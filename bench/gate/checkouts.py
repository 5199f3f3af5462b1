"""Checks a revision out for a build, with its tags and submodules, from the objects that the user has."""

import contextlib
import os
import re
import shutil
from pathlib import Path

from truestep.bench.gate import builds
from truestep.bench.gate.builds import BuildFailed
from truestep.bench.gate.revisions import Revisions, Side, borrow, git, git_path
from truestep.verify.core.errors import CannotRun

_GITLINK = "160000 commit "


def check_out(revisions: Revisions, side: Side, folder: Path) -> None:
    """In place of whatever is in `folder`."""
    revision = revisions.sides[side]
    if folder.exists():
        shutil.rmtree(folder)
    source = revisions.work_tree or revisions.repository
    _check_out(revisions.repository, source, revision.commit, folder)
    commits = (revisions.base.commit, revisions.head.commit)
    changed = git(revisions.repository, "diff-tree", "-r", "-z", "--name-only", *commits).split("\0")
    try:
        _submodules(source, folder, set(changed))
    except CannotRun as error:
        if builds.is_the_machines_fault(str(error)):
            raise
        raise BuildFailed(
            side, revision, f"{error}\nRun `git submodule update --init --recursive`."
        ) from None


def _check_out(repository: Path, source: Path, commit: str, folder: Path) -> None:
    borrow(repository, folder, bare=False)
    # Git LFS finds the user's large files through these two. No password is written down.
    with (folder / ".git/objects/info/alternates").open("ab") as alternates:
        alternates.write(os.fsencode(git_path(source, "objects")) + b"\n")
    git(folder, "config", "remote.origin.url", re.sub(r"^(https?://)[^/]*@", r"\1", _origin(source)))
    git(folder, "checkout", "--quiet", "--force", "--detach", commit)


def _submodules(source: Path, folder: Path, changed: set[str] | None) -> None:
    """`source` is the user's copy of the repository that is checked out in `folder`. A submodule that the
    user does without, that cannot be cloned and that is the same in both revisions stays empty. If `changed`
    is None, any may have."""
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
        commit, moved = kind.removeprefix(_GITLINK), changed is None or path in changed
        if copy := _copy_that_has(commit, source, path, names[path]):
            _check_out(copy, copy, commit, folder / path)
            _submodules(copy, folder / path, None if moved else set())
        else:
            # A relative address is relative to the superproject's remote, which is the user's.
            update = ["submodule", "update", "--quiet", "--init", "--recursive", "--", path]
            with contextlib.suppress(*[] if moved else [CannotRun]):
                git(folder, "-c", "protocol.file.allow=always", *update)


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
    url = git(source, "ls-remote", "--get-url", "origin" if "origin" in remotes else remotes[0])
    return url if ":" in url else str((source / url).resolve())
