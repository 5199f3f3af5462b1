"""Turns BASE and HEAD into commits that can be built. Nothing is written into the user's repository."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from truestep.impl.spelling import did_you_mean
from truestep.verify.core.errors import CannotRun

Side: TypeAlias = Literal["base", "head"]
SIDES: tuple[Side, Side] = ("base", "head")
_MAIN_BRANCHES = ("main", "master", "trunk", "develop")
# Git must not tidy the user's repository, or run their hooks, as a side effect.
_SETTINGS = (
    "core.splitIndex=false",
    "gc.auto=0",
    "maintenance.auto=false",
    "fetch.writeCommitGraph=false",
    "core.hooksPath=/dev/null",
    "safe.bareRepository=all",
)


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
    older = None if base is None else named(tree, base)
    newer = named(tree, "HEAD" if head is None else head)
    borrow(tree, mirror, bare=True)
    for commit in {each.commit for each in (older, newer) if each}:
        _fetch_missing(tree, mirror, commit)
    if head is None:
        newer = _snapshot(tree, mirror, newer, left_out)
    return Revisions(older or newer, newer, tree, mirror)


def borrow(source: Path, folder: Path, *, bare: bool) -> None:
    """Makes `folder` a repository that has the source's branches and tags, and reads its objects in place.
    Unlike `git clone --shared`, this works for shallow and partial clones, and is cheap to do again."""
    inner = folder if bare else folder / ".git"
    inner.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(inner / "refs", ignore_errors=True)
    options = [f"--object-format={git(source, 'rev-parse', '--show-object-format')}", "--template="]
    if bare:
        options.append("--bare")
    git(folder, "init", "--quiet", *options, GIT_DEFAULT_REF_FORMAT="files")
    (inner / "objects/info/alternates").write_bytes(os.fsencode(git_path(source, "objects")) + b"\n")
    refs = git(
        source, "for-each-ref", "--format=%(objectname) %(refname)", "refs/heads", "refs/tags", "refs/remotes"
    )
    (inner / "packed-refs").write_bytes(os.fsencode(refs + "\n" if refs else ""))
    (inner / "shallow").unlink(missing_ok=True)
    if (shallow := git_path(source, "shallow")).exists():
        shutil.copyfile(shallow, inner / "shallow")


def _fetch_missing(tree: Path, mirror: Path, commit: str) -> None:
    """The files that a partial clone lacks go into the mirror. Git runs in the user's repository, which has
    the address and the credentials."""
    settings = git(tree, "config", "--list").splitlines()
    remotes = [x[1] for line in settings if (x := re.fullmatch(r"remote\.(.*)\.promisor=true", line))]
    remotes += [x[1] for line in settings if (x := re.fullmatch(r"extensions\.partialclone=(.*)", line))]
    if not remotes:
        return
    into, asked = {"GIT_OBJECT_DIRECTORY": str(mirror / "objects")}, None
    options = [
        "--no-tags",
        "--no-write-fetch-head",
        "--recurse-submodules=no",
        "--filter=blob:none",
        "--stdin",
    ]
    while True:  # A clone without trees learns of the files only once it has the trees.
        listed = git(tree, "rev-list", "--objects", "--no-walk", "--missing=print", commit, **into)
        missing = "".join(f"{x[1:]}\n" for x in listed.splitlines() if x.startswith("?"))
        if not missing or missing == asked:
            return
        try:
            fetch = ["-c", "fetch.negotiationAlgorithm=noop", "fetch", "--quiet", remotes[0], *options]
            git(tree, *fetch, given=(asked := missing), **into)
        except CannotRun as error:
            raise CannotRun(f"This partial clone lacks files of {commit[:8]}, and {error}") from None


def named(tree: Path, name: str, shown: str = "") -> Revision:
    """A branch that only a remote has counts too, as it does for `git switch`. `shown` is what to call the
    repository."""
    remotes = sorted(git(tree, "remote").split(), key=lambda x: x != "origin")
    for each in (name, *(f"{remote}/{name}" for remote in remotes if not re.match(r"HEAD\b|@", name))):
        with contextlib.suppress(CannotRun):
            return _revision(tree, each)
    raise CannotRun(f"There is no revision {name!r} in {shown or tree}.{_advice(tree, name, remotes)}")


def _advice(tree: Path, name: str, remotes: Sequence[str]) -> str:
    branch = re.split(r"[~^@]", name)[0]
    refs = git(
        tree, "for-each-ref", "--format=%(refname:short)", "refs/heads", "refs/tags", "refs/remotes"
    ).split()
    known = {*refs, *(x.removeprefix(f"{remote}/") for x in refs for remote in remotes)}
    if (
        branch in _MAIN_BRANCHES
        and branch not in known
        and (other := [x for x in _MAIN_BRANCHES if x in known])
    ):
        return (
            f" Its branch is called {other[0]}: give {name.replace(branch, other[0], 1)} in place of {name}."
        )
    shallow = git(tree, "rev-parse", "--is-shallow-repository") == "true"
    advice = did_you_mean(branch, known) if branch and branch not in {*known, "HEAD"} else ""
    if remotes and branch not in {*known, "HEAD", ""} and not re.fullmatch(r"[0-9a-f]{7,}|-.*", branch):
        remote, short = remotes[0], branch.removeprefix(f"{remotes[0]}/")
        fetch = ["git", "fetch", *["--depth=1"] * shallow, remote, f"{short}:refs/remotes/{remote}/{short}"]
        advice += f" If {remote} has it, run `{shlex.join(fetch)}`."
    elif shallow:
        advice += " This is a shallow clone: run `git fetch --unshallow`, or check out with fetch-depth: 0."
    return advice


def _revision(tree: Path, name: str) -> Revision:
    commit = git(tree, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    shown = git(tree, "rev-list", "--no-walk", "--format=%at %s", commit).partition("\n")[2]
    seconds, _, subject = shown.partition(" ")
    return Revision(name, commit, 1000 * int(seconds), subject)


def _snapshot(tree: Path, mirror: Path, parent: Revision, left_out: Sequence[Path]) -> Revision:
    """A commit in the mirror with every file that is tracked or not ignored. Equal trees give equal
    commits, so a build cache knows them again."""
    for earlier in mirror.glob("objects/??"):  # What was fetched is in packs, and stays.
        shutil.rmtree(earlier)
    index = mirror / "index"
    index.unlink(missing_ok=True)
    if git_path(tree, "index").exists():
        shutil.copy2(git_path(tree, "index"), index)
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


def git_path(tree: Path, name: str) -> Path:
    return (tree / git(tree, "rev-parse", "--git-path", name)).resolve()


def git(folder: Path, *arguments: str, given: str = "", **variables: str) -> str:
    command = ["git", *(x for setting in _SETTINGS for x in ("-c", setting)), *arguments]
    variables["GIT_OPTIONAL_LOCKS"] = "0"  # Or looking at a submodule refreshes its index.
    try:
        done = subprocess.run(
            command, cwd=folder, env=os.environ | variables, input=os.fsencode(given), capture_output=True
        )
    except OSError as error:
        raise CannotRun(f"Cannot run git: {error.strerror}.") from None
    if done.returncode:
        name = next(x for x in arguments if x != "-c" and "=" not in x)
        raise CannotRun(f"git {name} failed in {folder}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")
