"""Turns BASE and HEAD into commits that can be built. Nothing is written into the user's repository."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from truestep.verify.core.errors import CannotRun

Side: TypeAlias = Literal["base", "head"]
SIDES: tuple[Side, Side] = ("base", "head")


@dataclass(frozen=True)
class Revision:
    name: str
    """As the user gave it."""
    commit: str
    date: int
    """In milliseconds."""
    subject: str = ""
    uncommitted: bool = False
    """Whether the commit is the gate's own snapshot of the working tree."""


@dataclass(frozen=True)
class Revisions:
    base: Revision
    head: Revision
    work_tree: Path | None
    repository: Path
    """One that has both commits."""

    @property
    def sides(self) -> dict[Side, Revision]:
        return {"base": self.base, "head": self.head}


@contextlib.contextmanager
def outside_hooks() -> Iterator[None]:
    """Git tells a hook which repository and index to use, and the builds' checkouts would overwrite those."""
    names = git(Path(), "rev-parse", "--local-env-vars").split() if shutil.which("git") else []
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ and "_CONFIG" not in name}
    try:
        yield
    finally:
        os.environ.update(hidden)


def in_work_tree(
    tree: Path, mirror: Path, base: str | None, head: str | None, left_out: Sequence[Path]
) -> Revisions:
    """Makes `mirror` a repository that has both. No `head` is the working tree, less what is `left_out`.
    No `base` is the head again."""
    older = None if base is None else _revision(tree, base)
    newer = _revision(tree, "HEAD" if head is None else head)
    shutil.rmtree(mirror, ignore_errors=True)
    git(tree, "clone", "--quiet", "--mirror", "--shared", ".", str(mirror))
    # `--shared` does this too, but not for a shallow clone.
    (mirror / "objects/info/alternates").write_text(f"{_git_path(tree, 'objects')}\n")
    if head is None:
        newer = _snapshot(tree, mirror, newer, left_out)
    older = older or newer
    for side, each in (("base", older), ("head", newer)):
        git(mirror, "update-ref", f"refs/heads/truestep-gate-{side}", each.commit)
    return Revisions(older, newer, tree, mirror)


def _revision(tree: Path, name: str) -> Revision:
    try:
        commit = git(tree, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    except CannotRun:
        hint = " This is a shallow clone: run `git fetch --unshallow`, or check out with fetch-depth: 0."
        if git(tree, "rev-parse", "--is-shallow-repository") != "true":
            hint = ""
        raise CannotRun(f"There is no revision {name!r} in {tree}.{hint}") from None
    shown = git(tree, "show", "--no-patch", "--no-show-signature", "--format=%at %s", commit)
    seconds, _, subject = shown.partition(" ")
    return Revision(name, commit, 1000 * int(seconds), subject)


def _snapshot(tree: Path, mirror: Path, parent: Revision, left_out: Sequence[Path]) -> Revision:
    """A commit in the mirror with every file that is tracked or not ignored. Equal trees give equal
    commits, so a build cache knows them again."""
    index = mirror / "index"
    if _git_path(tree, "index").exists():
        shutil.copy2(_git_path(tree, "index"), index)
    variables = {"GIT_INDEX_FILE": str(index), "GIT_OBJECT_DIRECTORY": str(mirror / "objects")}
    for role in ("AUTHOR", "COMMITTER"):
        variables |= {f"GIT_{role}_NAME": "truestep", f"GIT_{role}_EMAIL": ""}
        variables[f"GIT_{role}_DATE"] = f"@{parent.date // 1000 + 1} +0000"
    inside = [path.resolve() for path in left_out if tree in path.resolve().parents]
    excluded = [f":(exclude,literal){path.relative_to(tree)}" for path in inside]
    git(tree, "add", "--update", **variables)
    new = git(tree, "ls-files", "-z", "--others", "--exclude-standard", "--", ".", *excluded, **variables)
    git(tree, "update-index", "--add", "-z", "--stdin", given=new, **variables)
    dirty = git(tree, "diff-files", "--raw", "--ignore-submodules=untracked", **variables).splitlines()
    if submodules := [line.partition("\t")[2] for line in dirty if line.startswith(":160000")]:
        raise CannotRun(f"The submodule {submodules[0]} has uncommitted changes. Commit them there first.")
    files = git(tree, "write-tree", **variables)
    if files == git(tree, "rev-parse", f"{parent.commit}^{{tree}}"):
        return parent
    message = "Uncommitted changes"
    commit = git(tree, "commit-tree", "--no-gpg-sign", "-p", parent.commit, "-m", message, files, **variables)
    return Revision("the working tree", commit, parent.date + 1000, message, uncommitted=True)


def _git_path(tree: Path, name: str) -> Path:
    return (tree / git(tree, "rev-parse", "--git-path", name)).resolve()


def git(folder: Path, *arguments: str, given: str = "", **variables: str) -> str:
    command = ["git", "-c", "core.splitIndex=false", *arguments]
    try:
        done = subprocess.run(
            command, cwd=folder, env=os.environ | variables, input=os.fsencode(given), capture_output=True
        )
    except OSError as error:
        raise CannotRun(f"Cannot run git: {error.strerror}.") from None
    if done.returncode:
        raise CannotRun(f"git {arguments[0]} failed in {folder}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")
