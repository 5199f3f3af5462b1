"""Someone else's optimizer, through the command line, the function and the pytest plugin."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

import truestep
from truestep import cli
from truestep.commands import selftest
from truestep.verify.blackbox import recording
from truestep.verify.blackbox.catalogue import CATALOGUE, KnownOptimizer
from truestep.verify.core.errors import CannotRun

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


def test_a_fault_is_found_accepted_mended_and_then_stale(python, capsys):
    command = ["verify", "mine.py", "--shard", "2/2", "--json", "found.json", "--baseline", "known.txt"]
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
    assert python(fault["reproducer"]).returncode == 1

    assert cli.main([*command, "--accept", "to be mended"]) == 0
    assert (
        Path("known.txt").read_text() == "# Ours.\nmine.py:Forgetful options/weight_decay  # to be mended\n"
    )

    Path("mine.py").write_text(MINE.replace("return 0", 'return group["weight_decay"]'))
    assert python(fault["reproducer"]).returncode == 0
    capsys.readouterr()
    assert cli.main(command) == 0
    assert "line 2: mine.py:Forgetful no longer has options/weight_decay" in capsys.readouterr().out
    assert not Path("__pycache__").exists()


def test_a_misspelt_argument_is_refused(capsys):
    assert cli.main(["verify", "mine.py:Descent", "--set", "weight_deacy=0.1"]) == 2
    assert "Did you mean weight_decay?" in capsys.readouterr().err


def test_changes_since_a_stored_record(capsys):
    """The file was recorded from MINE by version 0.1. Never rewrite it."""
    shutil.copy(Path(__file__).parents[1] / "data" / "record-1.json", "record.json")
    upgraded = MINE.replace("return 0", 'return group["weight_decay"]') + "\nclass Novel(Descent): ..."
    Path("mine.py").write_text(upgraded)
    assert cli.main(["changes", "record.json", "--json", "changes.json"]) == 1
    same, changed, new = json.loads(Path("changes.json").read_text())["subjects"]
    assert [row["verdict"] for row in (same, changed, new)] == ["same", "changed", "new"]
    assert [change["what"] for change in changed["changes"]] == ["weight_decay=0.1"]
    assert "weight_decay=0.1: by " in capsys.readouterr().out


def test_a_new_record_shows_no_change():
    assert cli.main(["record", "mine:Descent", "--json", "record.json"]) == 0
    assert cli.main(["changes", "record.json"]) == 0


def test_a_class_with_no_finite_run_does_not_spoil_a_record():
    found = json.loads((Path(__file__).parents[1] / "data" / "record-1.json").read_text())
    found["subjects"]["mine.py:Descent"]["runs"] = []
    Path("record.json").write_text(json.dumps(found))
    subjects = recording.read(Path("record.json"))["subjects"]
    assert ["untested" in old for old in subjects.values()] == [True, False]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "has format 2"),
        ('"command": "record"', '"command": "verify"', "not written by"),
        ('"shapes": [[4, 3]', '"shapes": [[4, 4]', "damaged at mine.py:Descent: the updates do not fit"),
        ('"runs"', '"nurs"', "there is no 'runs'"),
        ('{"lr": 0.05}', '{"lr=exit(), x": 1}', "a name is not valid"),
    ],
)
def test_a_damaged_record_is_refused(old, new, message):
    text = (Path(__file__).parents[1] / "data" / "record-1.json").read_text()
    Path("record.json").write_text(text.replace(old, new), encoding="utf-8-sig")
    with pytest.raises(CannotRun, match=message):
        recording.read(Path("record.json"))


def test_selftest_scores_both_kinds_of_mistake(monkeypatch, capsys):
    faulty = next(x.cls for x in CATALOGUE if x.cls.__name__ == "EmptyMeanLamb")
    sound = next(x.cls for x in CATALOGUE if x.cls.__name__ == "Lion")
    mislabelled = [
        KnownOptimizer(faulty, "planted"),
        KnownOptimizer(faulty, None),
        KnownOptimizer(sound, "not really"),
    ]
    monkeypatch.setattr(selftest, "CATALOGUE", mislabelled)
    assert cli.main(["selftest"]) == 1
    assert "Caught 1 of 2 planted faults, missed 1. False alarms: 1 of 1" in capsys.readouterr().out


def test_the_plugin_gives_a_test_for_each_property_under_xdist(python):
    Path("test_mine.py").write_text(f"""import pytest
{MINE}
@pytest.mark.truestep(target=Forgetful)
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


def test_the_plugin_loads_no_torch(python):
    Path("test_nothing.py").write_text("""import sys
def test(check=None):
    assert "truestep.pytest_plugin" in sys.modules and "torch" not in sys.modules
""")
    assert python("-m", "pytest", "test_nothing.py").returncode == 0


def test_a_class_that_no_worker_could_import_is_refused():
    class Local: ...

    with pytest.raises(truestep.CannotRun, match="top level of a file"):
        truestep.check(Local)
