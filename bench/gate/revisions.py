"""Turns BASE and HEAD into commits that asv can build. Nothing is written into the user's repository."""

import contextlib
import copy
import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asv.plugins.git import Git
from asv.repo import NoSuchNameError, get_repo
from asv.util import ProcessError, UserError

from truestep.bench.gate.config import Project
from truestep.verify.core.errors import CannotRun


@dataclass(frozen=True)
class Revision:
    name: str
    """As the user gave it."""
    commit: str
    date: int
    """In milliseconds, as asv has it."""
    subject: str = ""
    uncommitted: bool = False
    """Whether the commit is the gate's own snapshot of the working tree."""


@dataclass(frozen=True)
class Source:
    repo: Any
    """asv's repository, which has both commits."""
    base: Revision
    head: Revision
    work_tree: Path | None
    changed: Sequence[Path] = ()
    """The working tree's paths of the files that differ between the two."""


@contextlib.contextmanager
def outside_hooks() -> Iterator[None]:
    """Git tells a hook which repository and index to use, and asv's checkouts would overwrite those."""
    names = _git(Path(), "rev-parse", "--local-env-vars").split() if shutil.which("git") else []
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ and "_CONFIG" not in name}
    try:
        yield
    finally:
        os.environ.update(hidden)


def resolve(project: Project, base: str | None, head: str | None, outputs: Sequence[Path]) -> Source:
    """No `head` is the working tree, or the first branch if there is none. No `base` is the head again."""
    url, around = str(project.conf.repo), [project.folder, *project.folder.parents]
    if ((tree := (project.folder / url).resolve()) / ".git").exists():
        return _in_work_tree(project, tree, base, head, outputs)
    # A project often names itself by its address. Suites that are kept apart from their project do too.
    here = next((folder for folder in around if (folder / ".git").exists()), None)
    if here and _address(url) in map(_address, _git(here, "remote", "--verbose").split()):
        return _in_work_tree(project, here, base, head, outputs)
    conf = copy.copy(project.conf)
    conf.project = str(project.store / f"remote-{hashlib.sha256(url.encode()).hexdigest()[:8]}")
    try:
        repo = get_repo(conf)
        repo.pull()
    except (UserError, ProcessError, OSError) as error:
        cause = getattr(error, "stderr", None) or error
        raise CannotRun(f"Cannot open the repository {url}: {cause}") from None
    if here and repo.dvcs == "git" and _share_history(here, Path(repo._path)):
        return _in_work_tree(project, here, base, head, outputs)

    def revision(name: str) -> Revision:
        try:
            commit = repo.get_hash_from_name(name)
            return Revision(name, commit, repo.get_date(commit))
        except (NoSuchNameError, ProcessError, ValueError):
            raise CannotRun(f"There is no revision {name!r} in {project.conf.repo}.") from None

    newer = revision(head or repo.get_branch_name(project.conf.branches[0]))
    return Source(repo, revision(base) if base is not None else newer, newer, None)


def _address(url: str) -> str:
    """The same for each way to write it."""
    return re.sub(r"^\w+://|\w+@|(\.git)?/*$", "", url).replace(":", "/").lower()


def _share_history(one: Path, other: Path) -> bool:
    """As a fork and its origin do."""
    return not set(_git(one, "rev-list", "--all").split()).isdisjoint(
        _git(other, "rev-list", "--all").split()
    )


def _in_work_tree(
    project: Project, tree: Path, base: str | None, head: str | None, outputs: Sequence[Path]
) -> Source:
    older = None if base is None else _revision(tree, base)
    newer = _revision(tree, "HEAD" if head is None else head)
    mirror = project.store / "repository"
    shutil.rmtree(mirror, ignore_errors=True)
    _git(tree, "clone", "--quiet", "--mirror", "--shared", ".", str(mirror))
    # `--shared` does this too, but not for a shallow clone.
    (mirror / "objects/info/alternates").write_text(f"{_git_path(tree, 'objects')}\n")
    if head is None:
        conf = project.conf
        kept = [project.folder / x for x in (conf.env_dir, conf.results_dir, conf.html_dir)]
        newer = _snapshot(tree, mirror, newer, [*kept, *outputs])
    older = older or newer
    for side, each in (("base", older), ("head", newer)):
        _git(mirror, "update-ref", f"refs/heads/truestep-gate-{side}", each.commit)
    changed = _git(mirror, "diff-tree", "-r", "-z", "--name-only", older.commit, newer.commit).split("\0")
    return Source(Git(str(mirror), str(mirror)), older, newer, tree, [tree / x for x in changed if x])


def _revision(tree: Path, name: str) -> Revision:
    shallow = _git(tree, "rev-parse", "--is-shallow-repository") == "true"
    try:
        commit = _git(tree, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    except CannotRun:
        hint = " This is a shallow clone: run `git fetch --unshallow`, or check out with fetch-depth: 0."
        raise CannotRun(f"There is no revision {name!r} in {tree}.{hint * shallow}") from None
    shown = _git(tree, "show", "--no-patch", "--no-show-signature", "--format=%at %s", commit)
    seconds, _, subject = shown.partition(" ")
    return Revision(name, commit, 1000 * int(seconds), subject)


def _snapshot(tree: Path, mirror: Path, parent: Revision, left_out: Sequence[Path]) -> Revision:
    """A commit in the mirror with every file that is tracked or not ignored. Equal trees give equal
    commits, so asv's build cache knows them again."""
    index = mirror / "index"
    if _git_path(tree, "index").exists():
        shutil.copy2(_git_path(tree, "index"), index)
    variables = {"GIT_INDEX_FILE": str(index), "GIT_OBJECT_DIRECTORY": str(mirror / "objects")}
    for role in ("AUTHOR", "COMMITTER"):
        variables |= {f"GIT_{role}_NAME": "truestep", f"GIT_{role}_EMAIL": ""}
        variables[f"GIT_{role}_DATE"] = f"@{parent.date // 1000 + 1} +0000"
    inside = [path.resolve() for path in left_out if tree in path.resolve().parents]
    excluded = [f":(exclude,literal){path.relative_to(tree)}" for path in inside]
    _git(tree, "add", "--update", **variables)
    new = _git(tree, "ls-files", "-z", "--others", "--exclude-standard", "--", ".", *excluded, **variables)
    _git(tree, "update-index", "--add", "-z", "--stdin", given=new, **variables)
    dirty = _git(tree, "diff-files", "--raw", "--ignore-submodules=untracked", **variables).splitlines()
    if submodules := [line.partition("\t")[2] for line in dirty if line.startswith(":160000")]:
        raise CannotRun(f"The submodule {submodules[0]} has uncommitted changes. Commit them there first.")
    files = _git(tree, "write-tree", **variables)
    if files == _git(tree, "rev-parse", f"{parent.commit}^{{tree}}"):
        return parent
    message = "Uncommitted changes"
    commit = _git(
        tree, "commit-tree", "--no-gpg-sign", "-p", parent.commit, "-m", message, files, **variables
    )
    return Revision("the working tree", commit, parent.date + 1000, message, uncommitted=True)


def _git_path(tree: Path, name: str) -> Path:
    return (tree / _git(tree, "rev-parse", "--git-path", name)).resolve()


def _git(folder: Path, *arguments: str, given: str = "", **variables: str) -> str:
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
