"""`truestep record` and `truestep changes`. Version 0.1 wrote the records in data/: never rewrite them."""

import json
from pathlib import Path

import pytest

from truestep import cli
from truestep.verify.blackbox import record_file, recording
from truestep.verify.blackbox.record_file import Asked, NotRecorded, Recorded
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.request import Request, assignments
from truestep.verify.core.targets import Target

DATA = Path(__file__).parent / "data"
STORED = DATA / "record-1.json"
"""Recorded from MINE."""

MINE = """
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
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def changes_since(path):
    """What `truestep changes` would find, in this process."""
    asked, subjects = record_file.read(path)
    request, told = Request(fixed=assignments(asked.set)), []
    for name, recorded in subjects.items():
        recording.compare(Target.parse(name), request, recorded, told.append, lambda attempt: None)
    return told


def test_changes_since_a_stored_record(write, capsys, without_workers):
    write(MINE.replace("return 0", 'return group["weight_decay"]') + "\nclass Novel(Descent): ...")
    assert cli.main(["changes", str(STORED), "--json", "changes.json"]) == 1
    same, changed, new = json.loads(Path("changes.json").read_text())["subjects"]
    assert [row["verdict"] for row in (same, changed, new)] == ["same", "changed", "new"]
    assert [change["what"] for change in changed["changes"]] == ["weight_decay=0.1"]
    assert "weight_decay=0.1: by " in capsys.readouterr().out


def test_a_stored_record_with_back_ends_and_infinity_opens_whole():
    path = DATA / "record-3420aac.json"
    assert "Infinity" in path.read_text()
    assert record_file.text(*record_file.read(path)) == path.read_text()
    assert changes_since(path) == [[]]


def test_a_new_record_shows_no_change(write, without_workers):
    write(MINE)
    assert cli.main(["record", "mine.py:Descent", "--json", "record.json"]) == 0
    assert changes_since(Path("record.json")) == [[]]


@pytest.mark.parametrize("text", ["inf", "[1, 2]", "{1, 2}", "1j"])
def test_a_value_from_set_comes_back_as_it_was_typed(text, write):
    check = f"extra=None):\n        assert extra == eval({text!r}, {{'inf': torch.inf}})"
    name, told = f"{write(MINE.replace('=0.0):', f'=0.0, {check}'))}:Descent", []
    asked = Asked([name], [f"extra={text}"])
    recording.record(
        Target.parse(name), Request(fixed=assignments(asked.set)), told.append, lambda attempt: None
    )
    Path("record.json").write_text(record_file.text(asked, {name: told[-1]}))
    assert changes_since(Path("record.json")) == [[]]


def test_a_class_with_no_finite_run_does_not_spoil_a_record():
    found = json.loads(STORED.read_text())
    found["subjects"]["mine.py:Descent"]["runs"] = []
    Path("record.json").write_text(json.dumps(found))
    _, subjects = record_file.read(Path("record.json"))
    assert list(map(type, subjects.values())) == [NotRecorded, Recorded]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "has format 2"),
        ('"format": 1', '"format": "1"', r"Expected `int`, got `str` - at `\$.format`"),
        ('"command": "record"', '"command": "verify"', "not written by"),
        ('"shapes": [[4, 3]', '"shapes": [[4, 4]', "damaged at mine.py:Descent: the updates do not fit"),
        ('"runs"', '"nurs"', "damaged at mine.py:Descent: .*missing required field `runs`"),
        ('{"lr": 0.05}', '{"lr=exit(), x": 1}', "cannot be the name of an option"),
        ('{"lr": 0.05}', '{"class": 1}', "'class' cannot be the name of an option"),
        ("-0.343516", "NaN", "a number is not finite"),
        ("-0.343516", '"-0,343516"', r"Expected `float`, got `str` - at `\$.runs\[0\].updates\[0\]\[0\]`"),
        ('"delay": 0', '"delay": -20', r">= 0 - at `\$.delay`"),
        ('"set": []', '"set": [1]', r"Expected `str`, got `int` - at `\$.set\[0\]`"),
        ('["mine.py"]', "[]", r"length >= 1 - at `\$.targets`"),
        ('"subjects": {', '"subjects": ', "is not JSON"),
    ],
)
def test_a_damaged_record_is_refused(old, new, message):
    Path("record.json").write_text(STORED.read_text().replace(old, new), encoding="utf-8-sig")
    with pytest.raises(CannotRun, match=message):
        record_file.read(Path("record.json"))
