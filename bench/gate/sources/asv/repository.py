"""Finds the repository that asv's configuration names: the checkout here, or a remote one."""

import copy
import functools
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from asv.repo import NoSuchNameError, get_repo
from asv.util import ProcessError, UserError
from packaging.utils import canonicalize_name

from truestep.bench.gate import checkouts, revisions
from truestep.bench.gate.revisions import Revision, Revisions, Side, git
from truestep.bench.gate.settings import Settings
from truestep.bench.gate.sources.asv import project_files
from truestep.verify.core.errors import CannotRun


class Repository:
    def __init__(self, settings: Settings, conf: Any) -> None:
        self._settings, self._conf, self._url = settings, conf, str(conf.repo)
        self.notes: list[str] = []

    def resolve(self, base: str | None, head: str | None, outputs: Sequence[Path]) -> Revisions:
        """In a remote repository, no `head` is the first of the configured branches."""
        settings, conf = self._settings, self._conf
        if self._tree:
            left_out = [
                *(settings.folder / x for x in (conf.env_dir, conf.results_dir, conf.html_dir)),
                *outputs,
            ]
            self._revisions = revisions.in_work_tree(
                self._tree, settings.store / "repository", base, head, left_out
            )
        else:
            newer = self._revision(head or self._remote.get_branch_name(conf.branches[0]))
            older = newer if base is None else self._revision(base)
            self._revisions = Revisions(older, newer, None, Path(self._remote._path))
        return self._revisions

    def check_out(self, side: Side, folder: Path) -> None:
        if self._tree or self._remote.dvcs == "git":
            checkouts.check_out(self._revisions, side, folder)
        else:
            self._remote.checkout(str(folder), self._revisions.sides[side].commit)

    @functools.cached_property
    def _tree(self) -> Path | None:
        """A project often names itself by its address. So does a suite that is kept apart from it."""
        folder, url = self._settings.folder, self._url
        if ((tree := (folder / url).resolve()) / ".git").exists():
            return tree
        here = next((x for x in (folder, *folder.parents) if (x / ".git").exists()), None)
        if here and _address(url) in map(_address, git(here, "remote", "--verbose").split()):
            return here
        if here and self._is_the_project(here):
            self.notes.append(f'"repo" is "{url}", and this checkout of the same project was used.')
            return here
        if here and self._remote.dvcs == "git" and _commits(here) & _commits(Path(self._remote._path)):
            return here
        self.notes.append(
            'The revisions are those of "repo" in the configuration, and not of a checkout here.'
        )
        return None

    def _is_the_project(self, here: Path) -> bool:
        """As a fork is, which then needs no copy of its origin."""
        names = {canonicalize_name(x) for x in (self._conf.project, _address(self._url).rpartition("/")[2])}
        beside = (self._settings.folder / self._url).resolve()
        if (beside / "objects").is_dir() or (beside / ".hg").is_dir():
            return False
        return bool(names & project_files.names(here / (self._conf.repo_subdir or "")))

    @functools.cached_property
    def _remote(self) -> Any:
        url, conf = self._url, copy.copy(self._conf)
        conf.project = str(self._settings.store / f"remote-{hashlib.sha256(url.encode()).hexdigest()[:8]}")
        if conf.dvcs is None and re.match(r"(https?|ssh|git|file)://(?!hg)|git@", url):
            conf.dvcs = "git"  # asv knows an address for git's only if it ends in .git.
        try:
            repo = get_repo(conf)
            repo.pull()
        except (UserError, ProcessError, OSError) as error:
            cause = getattr(error, "stderr", None) or error
            raise CannotRun(f'Cannot open the configuration\'s "repo", {url}: {cause}') from None
        return repo

    def _revision(self, name: str) -> Revision:
        if self._remote.dvcs == "git":
            return revisions.named(Path(self._remote._path), name, shown=self._url)
        try:
            commit = self._remote.get_hash_from_name(name)
            return Revision(name, commit, self._remote.get_date(commit))
        except (NoSuchNameError, ProcessError, ValueError):
            raise CannotRun(f"There is no revision {name!r} in {self._url}.") from None


def _address(url: str) -> str:
    """The same for each way to write it."""
    return re.sub(r"^\w+://|\w+@|(\.git)?/*$", "", url).replace(":", "/").lower()


def _commits(folder: Path) -> set[str]:
    return set(git(folder, "rev-list", "--all").split())
