import json
from pathlib import Path

import pytest

from truestep import cli
from truestep.impl.training import Module, PhaseTracker, aggregates, checkpoint, feed, metrics_file
from truestep.verify.core import hypothesis_runner
from truestep.verify.core.request import Request
from truestep.verify.training import built_in


def test_the_training_tools_pass(without_workers, tmp_path):
    assert (
        cli.main(["verify", "truestep.impl.training", "--seed", "3", "--quick", "--out", str(tmp_path)]) == 0
    )
    (subject,) = json.loads((tmp_path / "verify.json").read_text())["subjects"]
    assert [(x["verdict"], x["discarded"]) for x in subject["properties"]] == [("pass", 0)] * 4


def the_step_is_always_trainings(patch):
    patch.setattr(PhaseTracker, "step", property(lambda self: self["train"].steps))


def a_pending_evaluation_is_not_saved(patch):
    save = PhaseTracker.state_dict
    patch.setattr(PhaseTracker, "state_dict", lambda self: save(self) | {"evaluation_pending": False})


def means_are_unweighted(patch):
    add = aggregates.Aggregate.add
    patch.setattr(aggregates.Aggregate, "add", lambda self, value, weight: add(self, value, 1))


def a_resume_repeats_rows(patch):
    def keep_all(self, saved):
        for row in self._read() if self.path.exists() else ():
            self._mark = self._mark.after(row)

    patch.setattr(metrics_file.MetricsFile, "resume", keep_all)


def toggling_freezes_nothing(patch):
    patch.setattr(
        Module, "toggle_optimizer", lambda self, optimizer: setattr(self, "_toggled", (optimizer, []))
    )


def gradients_are_not_saved(patch):
    patch.setattr(checkpoint, "_parameters", lambda loop: [])


def a_resume_skips_no_batch(patch):
    save = feed.Feed.state_dict
    patch.setattr(feed.Feed, "state_dict", lambda self: save(self) | {"taken": 0})


@pytest.mark.parametrize(
    ("plant", "found"),
    [
        (the_step_is_always_trainings, "counters"),
        (a_pending_evaluation_is_not_saved, "counters"),
        (means_are_unweighted, "aggregates"),
        (a_resume_repeats_rows, "resume"),
        (toggling_freezes_nothing, "plain-loop"),
        (gradients_are_not_saved, "resume"),
        (a_resume_skips_no_batch, "resume"),
    ],
)
def test_a_planted_fault_is_caught_and_reproduced(plant, found, monkeypatch, exit_status):
    with monkeypatch.context() as patch:
        patch.setattr(hypothesis_runner, "SHRINK_ATTEMPTS", 1)
        patch.setattr(built_in, "PROPERTIES", {found: built_in.PROPERTIES[found]})
        plant(patch)
        built_in.examine(Request(), (told := []).append)
        (finding,) = told[-1].findings
        assert exit_status(finding.script) == 1
    assert exit_status(finding.script) == 0


@pytest.mark.parametrize(
    ("plant", "name"),
    [
        (the_step_is_always_trainings, "counters"),
        (means_are_unweighted, "aggregates"),
        (toggling_freezes_nothing, "plain-loop"),
        (gradients_are_not_saved, "resume"),
    ],
)
def test_a_reproducer_of_the_first_release_follows_the_fix(plant, name, monkeypatch, exit_status):
    script = (Path(__file__).parents[1] / "data" / f"training-{name}.py.txt").read_text()
    with monkeypatch.context() as patch:
        plant(patch)
        assert exit_status(script) == 1
    assert exit_status(script) == 0
