"""Someone else's optimizer, through the command line, the function and the pytest plugin."""

import importlib.util
import json
import resource
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import truestep
from truestep import cli, pytest_plugin
from truestep.verify.blackbox import examine

MINE = """
import torch

class Descent(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    p.data.sub_(group["lr"] * (p.grad + self.decay(group) * p.data))

    def decay(self, group):
        return group["weight_decay"]

class Forgetful(Descent):
    def decay(self, group):
        return 0
"""


@pytest.fixture(autouse=True)
def _with_my_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(MINE)


def test_a_fault_is_found_accepted_fixed_and_then_stale(without_workers, exit_status, capsys):
    command = [
        "verify",
        "mine.py",
        "--quick",
        "--shard",
        "2/2",
        "--json",
        "found.json",
        "--baseline",
        "known.txt",
    ]
    Path("known.txt").write_text("# Ours.\n")
    assert cli.main(command) == 1
    (subject,) = json.loads(Path("found.json").read_text())["subjects"]
    (fault,) = (finding for finding in subject["findings"] if finding["kind"] == "fault")
    assert (subject["target"], subject["verdict"], fault["property"]) == (
        "mine.py:Forgetful",
        "fault",
        "options",
    )
    assert fault["reproducer"] in capsys.readouterr().out
    assert len(ElementTree.parse("truestep-out/verify.xml").findall(".//failure")) == 1
    assert exit_status(Path(fault["reproducer"]).read_text()) == 1

    assert cli.main([*command, "--accept", "to be fixed"]) == 0
    assert Path("known.txt").read_text() == "# Ours.\nmine.py:Forgetful options/weight_decay  # to be fixed\n"

    Path("mine.py").write_text(MINE.replace("return 0", 'return group["weight_decay"]'))
    assert exit_status(Path(fault["reproducer"]).read_text()) == 0
    capsys.readouterr()
    assert cli.main(command) == 0
    assert "line 2: mine.py:Forgetful no longer has options/weight_decay" in capsys.readouterr().out
    assert not Path("__pycache__").exists()


def test_a_full_disk_loses_no_finding_and_no_earlier_file(without_workers, capsys):
    command = ["verify", "mine.py:Forgetful", "--quick", "--baseline", "known.txt"]
    Path("known.txt").write_text("# " + "A long comment. " * 100)
    assert cli.main(command) == 1
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert any(path.parent.name == "reproducers" for path in before)
    capsys.readouterr()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        status = cli.main([*command, "--accept", "known"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    shown = capsys.readouterr()
    assert (status, shown.err.count("\n")) == (2, 1)
    assert "Cannot write" in shown.err
    assert "options/weight_decay" in shown.out
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


def test_a_misspelt_argument_is_refused(without_workers, capsys):
    assert cli.main(["verify", "mine.py:Descent", "--set", "weight_deacy=0.1"]) == 2
    assert "Did you mean weight_decay?" in capsys.readouterr().err


def test_the_plugin_gives_a_test_for_each_property_under_xdist(python):
    Path("test_mine.py").write_text("""import pytest
@pytest.mark.truestep(target="mine.py:Forgetful")
def test_mine(check_property):
    check_property()
""")
    run = python("-m", "pytest", "-n", "2", "--strict-markers", "--junitxml", "out.xml")
    cases = {
        case.get("name"): [x.tag for x in case] for case in ElementTree.parse("out.xml").iter("testcase")
    }
    assert [name for name, tags in cases.items() if "failure" in tags] == ["test_mine[options]"], run.stdout
    assert (cases["test_mine[layout]"], cases["test_mine[paths]"]) == ([], ["skipped"])
    assert "reproducer: " in run.stdout


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        (pytest.mark.truestep("a:B", specc="adam"), "there is no argument 'specc'. Did you mean spec?"),
        (pytest.mark.truestep(traget="a:B"), "there is no argument 'traget'. Did you mean target?"),
        (pytest.mark.truestep(spec="adam"), "missing a required argument: 'target'."),
        (pytest.mark.truestep("a:B", "adam"), "too many positional arguments."),
    ],
)
def test_a_mistake_in_the_marker_gets_one_line(marker, message, request, tmp_path_factory):
    request.applymarker(marker)
    run = pytest_plugin.check_property.__wrapped__(request, tmp_path_factory, "runs")
    with pytest.raises(pytest.fail.Exception) as failure:
        run()
    assert (failure.value.msg, failure.value.pytrace) == (f"@pytest.mark.truestep: {message}", False)


def test_the_plugin_loads_no_torch(python):
    Path("test_nothing.py").write_text("""import sys
def test(check=None):
    assert "truestep.pytest_plugin" in sys.modules and "torch" not in sys.modules
""")
    assert python("-m", "pytest", "test_nothing.py").returncode == 0


def test_a_class_is_checked_by_its_file(without_workers, monkeypatch, tmp_path):
    monkeypatch.setattr(examine, "RELATIONS", [x for x in examine.RELATIONS if x.name == "options"])
    spec = importlib.util.spec_from_file_location("own_optimizers", tmp_path / "mine.py")
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    (result,) = truestep.check(module.Forgetful)
    assert (result.target, result.verdict) == (f"{tmp_path}/mine.py:Forgetful", "fault")


def test_a_class_that_no_worker_could_import_is_refused():
    class Local: ...

    with pytest.raises(truestep.CannotRun, match="top level of a file"):
        truestep.check(Local)
