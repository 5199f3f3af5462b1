"""Revisions and checkouts, from the kinds of clone that people and CI services have."""

import subprocess

import pytest

from truestep.bench.gate import checkouts, revisions
from truestep.bench.gate.builds import BuildFailed
from truestep.verify.core.errors import CannotRun


def git(folder, *arguments):
    settings = ["-c", "user.name=t", "-c", "user.email=", "-c", "protocol.file.allow=always"]
    done = subprocess.run(
        ["git", *settings, *arguments], cwd=folder, check=True, capture_output=True, text=True
    )
    return done.stdout.strip()


def commit(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    if not (folder / ".git").exists():
        git(folder, "init", "--initial-branch=main")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "A change")


def files_of(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def origin(tmp_path):
    folder = tmp_path / "origin"
    commit(folder, {"lib/a.py": "old", "suite/b.py": "old"})
    git(folder, "tag", "-a", "v1.0", "-m", "A release")
    commit(folder, {"lib/a.py": "new", "suite/b.py": "new"})
    git(folder, "config", "uploadpack.allowFilter", "true")
    return folder


@pytest.fixture
def sides(tmp_path):
    def check_out(tree, base):
        before = files_of(tree)
        found = revisions.in_work_tree(tree, tmp_path / "mirror", base, None, [])
        for side in revisions.SIDES:
            checkouts.check_out(found, side, tmp_path / side)
        assert files_of(tree) == before
        return tmp_path / "base", tmp_path / "head"

    return check_out


@pytest.mark.parametrize("lacking", ["blob:none", "tree:0"])
def test_a_partial_and_sparse_clone_gives_whole_revisions(origin, sides, lacking, monkeypatch):
    monkeypatch.delenv("GIT_NO_LAZY_FETCH", raising=False)
    git(
        origin.parent,
        "clone",
        f"--filter={lacking}",
        "--sparse",
        origin.as_uri(),
        clone := origin.parent / "clone",
    )
    git(clone, "sparse-checkout", "set", "--sparse-index", "suite")
    (clone / "suite/b.py").write_text("edited")
    base, head = sides(clone, "HEAD~1")
    assert [(x / name).read_text() for x in (base, head) for name in ("lib/a.py", "suite/b.py")] == [
        *("old", "old", "new", "edited")
    ]
    origin.rename(origin.with_name("gone"))  # What was fetched is kept.
    assert (sides(clone, "HEAD~1")[0] / "lib/a.py").read_text() == "old"


def test_a_worktree_has_its_own_changes_and_the_tags(origin, sides):
    git(origin, "worktree", "add", "--detach", linked := origin.parent / "linked", "v1.0")
    (linked / "lib/c.py").write_text("added")
    base, head = sides(linked, "main")
    assert sorted(x.read_text() for x in head.glob("lib/*")) == ["added", "old"]
    assert git(base, "describe").startswith("v1.0-1-g")
    (linked / "lib/c.py").unlink()
    assert git(sides(linked, "main")[1], "describe", "--dirty") == "v1.0"
    assert not (head / "lib/c.py").exists()


def test_a_branch_that_only_the_remote_has_is_found(origin):
    git(origin.parent, "clone", origin, clone := origin.parent / "clone")
    git(clone, "checkout", "--detach", "v1.0")
    git(clone, "branch", "-D", "main")
    assert revisions.named(clone, "main").commit == git(origin, "rev-parse", "main")
    assert revisions.named(clone, "main~1").commit == git(origin, "rev-parse", "main~1")
    with pytest.raises(CannotRun):  # It is not origin/HEAD~1.
        revisions.named(clone, "HEAD~1")


def test_the_advice_for_a_missing_branch_works(origin):
    git(origin, "branch", "feature")
    git(
        origin.parent,
        "clone",
        "--depth=1",
        "-b",
        "feature",
        origin.as_uri(),
        clone := origin.parent / "clone",
    )
    with pytest.raises(CannotRun) as error:
        revisions.named(clone, "main")
    git(clone, *str(error.value).split("`")[1].split()[1:])
    assert revisions.named(clone, "main").commit == git(origin, "rev-parse", "main")
    git(origin, "branch", "-m", "master")
    with pytest.raises(CannotRun, match="give master~1 in place of main~1"):
        revisions.named(origin, "main~1")


@pytest.fixture
def app(tmp_path, origin):
    """Its second commit moves a submodule, whose address is relative."""
    commit(folder := tmp_path / "app", {"README": ""})
    git(folder, "submodule", "add", "../origin", "dep")
    for each in ("v1.0", "main"):
        git(folder / "dep", "checkout", each)
        commit(folder, {})
    return folder


def test_submodules_come_from_the_users_copy(app, origin, sides):
    origin.rename(origin.with_name("gone"))
    assert [(x / "dep/lib/a.py").read_text() for x in sides(app, "HEAD~1")] == ["old", "new"]
    git(app, "worktree", "add", "--detach", linked := app.parent / "linked")
    assert [(x / "dep/lib/a.py").read_text() for x in sides(linked, "HEAD~1")] == ["old", "new"]


def test_a_submodule_that_the_user_lacks_is_found_beside_their_remote(app, origin, sides):
    git(app.parent, "clone", app, clone := app.parent / "far/away")
    assert [(x / "dep/lib/a.py").read_text() for x in sides(clone, "HEAD~1")] == ["old", "new"]
    origin.rename(origin.with_name("gone"))
    with pytest.raises(BuildFailed, match="git submodule update --init"):
        sides(clone, "HEAD~1")
    assert [list((x / "dep").iterdir()) for x in sides(clone, "HEAD")] == [[], []]
