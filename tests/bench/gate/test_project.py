"""How the gate finds a project's configuration and revisions, and what it says if it cannot."""

import shutil
from pathlib import Path

import pytest

from truestep.bench.gate.sources.asv import config, repository
from truestep.verify.core.errors import CannotRun

ONE = "def time_it(): toy.spend(toy.COST)"


@pytest.mark.parametrize(
    ("arguments", "files", "cause"),
    [
        (["nowhere"], {}, "There is no revision 'nowhere'"),
        (["--", "--all"], {}, "There is no revision '--all'"),
        ([], {}, "Give the BASE"),
        (["HEAD", "--threshold", "nan"], {}, "not a percentage above 0"),
        (["HEAD"], {"asv.conf.json": '{"version": 1, "repo": ".", "env_dir": null}'}, '"env_dir" must be'),
        (["HEAD"], {"asv.conf.json": '{"version": 1, "repo": ".", "install_timeout": NaN}'}, "above 0"),
        (
            ["HEAD"],
            {"asv.conf.json": '{"version": 1, "repo": ".", "benchmark_dir": "x"}'},
            "no Python file",
        ),
        (["HEAD", "--config", "gone.json"], {}, "Cannot read gone.json"),
        (["HEAD", "--environment", "nonsense"], {}, "cannot make the environment nonsense"),
        (["HEAD"], {"asv.conf.json": '{"version": 1,\n"repo": }'}, "Cannot read asv.conf.json: <string>:2"),
    ],
)
def test_a_request_that_cannot_run_exits_2_with_the_cause(toy, arguments, files, cause):
    toy.commit(package="COST = 0.01", suite=ONE)
    toy.write(files)
    assert toy.gate(*arguments) == 2
    assert cause in toy.error
    assert "Traceback" not in toy.error


def test_a_failed_build_names_its_side(toy):
    """`.ci/gate.py` reads the start of this message."""
    toy.commit(package="COST = 0.01", suite=ONE)
    toy.commit(files={"install.py": "exit('no compiler')"})
    assert toy.gate("HEAD", "HEAD~1") == 2
    assert toy.error.startswith("truestep: Building the base, HEAD, failed")
    assert "no compiler" in toy.error


def test_a_missing_configuration_is_named(toy):
    (toy.root / "asv.conf.json").unlink()
    assert toy.gate("HEAD") == 2
    assert "There is no asv.conf.json" in toy.error


def test_a_git_hook_in_a_subfolder_finds_the_configuration(toy, monkeypatch):
    toy.commit(package="", suite=ONE)
    monkeypatch.chdir(toy.root / "benchmarks")
    monkeypatch.setenv("GIT_DIR", str(toy.root / ".git"))  # git would take the subfolder for the top.
    assert toy.gate("nowhere") == 2
    assert f"There is no revision 'nowhere' in {toy.root}." in toy.error


def revisions(base):
    repo = repository.Repository(*config.load(None, []))
    return repo, repo.resolve(base, None, [])


def test_a_project_that_names_itself_by_its_address_has_its_working_tree_judged(toy):
    toy.commit(package="COST = 0.01", suite=ONE)
    toy.git("clone", "--bare", ".", "../origin.git")
    remote = f'"dvcs": "git", "repo": "{(toy.root.parent / "origin.git").as_uri()}"'
    toy.write({"asv.conf.json": toy.config.replace('"repo": "."', remote)}, package="COST = 0.02")
    _, local = revisions("main")
    assert local.head.uncommitted
    shutil.rmtree(toy.root / ".git")  # Now it is a suite that is kept apart.
    _, apart = revisions("main")
    assert (apart.base.commit, apart.head.commit, apart.work_tree) == (
        local.base.commit,
        local.base.commit,
        None,
    )


@pytest.mark.deep
def test_a_suite_that_is_kept_apart_measures_its_remote_project(toy):
    for cost in (0.01, 0.02):
        toy.commit(package=f"COST = {cost}", suite=ONE)
    shutil.move(toy.root / ".git", origin := toy.root.parent / "origin.git")
    toy.write({"asv.conf.json": toy.config.replace('"."', f'"{origin.as_uri()}", "dvcs": "git"')})
    assert toy.gate("main~1") == 1
    assert "not of a checkout here" in toy.printed


def test_a_shallow_clone_works_if_it_has_the_base(toy, monkeypatch):
    for cost in (0.01, 0.01, 0.02):
        toy.commit(package=f"COST = {cost}", suite=ONE)
    toy.git("clone", "--depth=2", toy.root.as_uri(), "../shallow")
    monkeypatch.chdir(toy.root.parent / "shallow/benchmarks")
    assert toy.gate("HEAD~2") == 2
    assert "shallow clone" in toy.error
    repo, _ = revisions("HEAD~1")
    repo.check_out("base", checkout := toy.root.parent / "checkout")
    assert (checkout / "toy.py").read_text().endswith("COST = 0.01")


def test_a_configuration_is_found_under_another_name_or_among_several(toy, monkeypatch):
    (toy.root / "asv.conf.json").unlink()
    toy.write({"asv-results.json": '{"version": 1}'})
    assert config.find() is None
    toy.write({"benchmarks/asv.conf.json.sample": toy.config})
    assert config.find() == Path("benchmarks/asv.conf.json.sample")
    toy.write({"asv.ci.conf.json": toy.config})
    with pytest.raises(CannotRun, match=r"asv\.conf\.json\.sample. Choose one, as with --config asv\.ci"):
        config.find()
    (toy.root / "third_party").mkdir()
    toy.write({"benchmarks/asv.conf.json": toy.config, "third_party/asv.conf.json": toy.config})
    assert config.find() == Path("benchmarks/asv.conf.json")
    (toy.root / "third_party/inner").mkdir()
    monkeypatch.chdir("third_party/inner")
    assert config.find() == Path("../asv.conf.json")


def test_a_sparse_checkout_without_the_benchmarks_is_told_how_to_get_them(toy):
    toy.commit(package="", suite=ONE)
    toy.git("sparse-checkout", "set", "elsewhere")
    assert toy.gate("HEAD") == 2
    toy.git(*toy.error.split("`")[1].split()[1:])
    assert (config.load(None, [])[0].suite / "b.py").exists()


def test_the_environments_are_never_among_the_benchmark_files(toy):
    toy.write({"asv.conf.json": '{"version": 1, "repo": ".", "env_dir": "benchmarks/env"}'})
    settings, _ = config.load(None, [])
    assert not settings.store.is_relative_to(settings.suite)


def test_a_fork_needs_no_copy_of_its_origin(toy):
    conf = toy.config.replace('"."', f'"{(toy.root.parent / "unreachable/toy.git").as_uri()}"')
    toy.commit(files={"asv.conf.json": conf, "setup.cfg": "[metadata]\nname = Toy"})
    assert revisions("main")[1].work_tree == toy.root
    toy.write({"setup.cfg": "[metadata]\nname = toy-benchmarks"})
    with pytest.raises(CannotRun, match="Cannot open"):
        revisions("main")
