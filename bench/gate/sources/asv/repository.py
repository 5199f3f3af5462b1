"""Finds the repository that asv's configuration names: the checkout here, or a remote one."""

import copy
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from asv.plugins.git import Git
from asv.repo import NoSuchNameError, get_repo
from asv.util import ProcessError, UserError

from truestep.bench.gate import revisions
from truestep.bench.gate.revisions import Revision, Revisions, git
from truestep.bench.gate.settings import Settings
from truestep.verify.core.errors import CannotRun


def resolve(
    settings: Settings, conf: Any, base: str | None, head: str | None, outputs: Sequence[Path]
) -> tuple[Any, Revisions]:
    """asv's repository that has both commits, and the commits. In a remote one, no `head` is the first of the
    configured branches."""

    def local(tree: Path) -> tuple[Any, Revisions]:
        mirror = settings.store / "repository"
        left_out = [*(settings.folder / x for x in (conf.env_dir, conf.results_dir, conf.html_dir)), *outputs]
        found = revisions.in_work_tree(tree, mirror, base, head, left_out)
        return Git(str(mirror), str(mirror)), found

    url = str(conf.repo)
    if ((tree := (settings.folder / url).resolve()) / ".git").exists():
        return local(tree)
    # A project often names itself by its address. Suites that are kept apart from their project do too.
    here = next((x for x in (settings.folder, *settings.folder.parents) if (x / ".git").exists()), None)
    if here and _address(url) in map(_address, git(here, "remote", "--verbose").split()):
        return local(here)
    remote = copy.copy(conf)
    remote.project = str(settings.store / f"remote-{hashlib.sha256(url.encode()).hexdigest()[:8]}")
    try:
        repo = get_repo(remote)
        repo.pull()
    except (UserError, ProcessError, OSError) as error:
        cause = getattr(error, "stderr", None) or error
        raise CannotRun(f"Cannot open the repository {url}: {cause}") from None
    if here and repo.dvcs == "git" and _commits(here) & _commits(Path(repo._path)):  # A fork and its origin.
        return local(here)

    def revision(name: str) -> Revision:
        try:
            commit = repo.get_hash_from_name(name)
            return Revision(name, commit, repo.get_date(commit))
        except (NoSuchNameError, ProcessError, ValueError):
            raise CannotRun(f"There is no revision {name!r} in {url}.") from None

    newer = revision(head or repo.get_branch_name(conf.branches[0]))
    return repo, Revisions(revision(base) if base is not None else newer, newer, None, Path(repo._path))


def _address(url: str) -> str:
    """The same for each way to write it."""
    return re.sub(r"^\w+://|\w+@|(\.git)?/*$", "", url).replace(":", "/").lower()


def _commits(folder: Path) -> set[str]:
    return set(git(folder, "rev-list", "--all").split())
