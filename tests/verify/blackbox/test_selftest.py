"""`truestep selftest`: its scores, its exit status and its shards."""

import json
from argparse import Namespace

import pytest

from truestep import cli
from truestep.commands import selftest as command
from truestep.commands import workers
from truestep.verify.blackbox import selftest
from truestep.verify.blackbox.catalogue import CATALOGUE, KnownOptimizer
from truestep.verify.blackbox.catalogue.bases import OptimisticSGD
from truestep.verify.blackbox.catalogue.faults_isolation import LateGradientSGD
from truestep.verify.blackbox.catalogue.faults_memory import EmptyMeanLamb

SOUND = sum(known.fault is None for known in CATALOGUE)


def test_a_false_alarm_fails_the_command(monkeypatch, capsys, tmp_path, without_workers):
    mislabelled = [KnownOptimizer(EmptyMeanLamb, "planted"), KnownOptimizer(LateGradientSGD, None)]
    monkeypatch.setattr(command, "CATALOGUE", mislabelled)
    assert cli.main(["selftest", "--json", str(tmp_path / "scores.json")]) == 1
    assert "Caught 1 of 1 planted bugs, missed 0. False alarms: 1 of 1" in capsys.readouterr().out
    rows = json.loads((tmp_path / "scores.json").read_text())["specimens"]
    assert [row["result"] for row in rows] == ["caught", "false alarm"]
    assert list(rows[0]) == ["name", "planted", "result", "found"]


def test_a_planted_bug_with_no_finding_is_missed(examine):
    result = examine(OptimisticSGD, "repeatable")
    missed, passed = (selftest.score(KnownOptimizer(OptimisticSGD, bug), result) for bug in ("planted", None))
    assert (missed.result, passed.result) == ("missed", "passed")
    assert "Caught 0 of 1 planted bugs, missed 1. False alarms: 0 of 1" in selftest.summary([missed, passed])


@pytest.mark.parametrize(
    ("results", "verdict"),
    [
        (["caught", "passed"], "pass"),
        (["caught", "passed", "missed"], "fault"),
        (["caught", "passed", "false alarm"], "fault"),
        (["caught", "passed", "untested"], "untested"),
        ([], "untested"),
    ],
)
def test_only_a_run_without_a_mistake_passes(results, verdict):
    assert selftest.verdict([selftest.Score("Name", None, result, []) for result in results]) == verdict


def test_shards_mix_both_kinds_and_together_cover_the_catalogue():
    for count in range(1, SOUND + 1):
        shards = [workers.shard(Namespace(shard=(i + 1, count)), CATALOGUE) for i in range(count)]
        assert all({known.fault is None for known in shard} == {True, False} for shard in shards)
        names = sorted(known.cls.__name__ for shard in shards for known in shard)
        assert names == sorted(known.cls.__name__ for known in CATALOGUE)
