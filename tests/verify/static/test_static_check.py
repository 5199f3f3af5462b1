import json
from pathlib import Path

import pytest
import torch

from truestep import cli
from truestep.impl.static import backward, derive, recorder
from truestep.verify.core import hypothesis_runner
from truestep.verify.core.request import Request
from truestep.verify.static import built_in


def test_the_helpers_pass(without_workers, tmp_path):
    assert cli.main(["verify", "truestep.impl.static", "--seed", "3", "--quick", "--out", str(tmp_path)]) == 0
    (subject,) = json.loads((tmp_path / "verify.json").read_text())["subjects"]
    assert [(x["verdict"], x["discarded"]) for x in subject["properties"]] == [("pass", 0)] * 3


def detached_results(patch):
    append = recorder.append

    def forgetful(core, op, args, kwargs):
        if op is torch.ops.aten.tanh_backward.default:
            args = (args[0], append(core, torch.ops.aten.detach.default, [args[1]], {}))
        return append(core, op, args, kwargs)

    patch.setattr(recorder, "append", forgetful)


def no_grad_set_ignored(patch):
    patch.setattr(backward, "derive", lambda *given, **more: derive.derive(*given[:3], (), **more))


def only_the_first_target(patch):
    def first(core, seeds, *rest, **more):
        return derive.derive(core, dict([next(iter(seeds.items()))]), *rest, **more)

    patch.setattr(backward, "derive", first)


def masks_drawn_again(patch):
    patch.setattr(derive, "_draws", lambda node: False)


@pytest.mark.parametrize(
    ("plant", "found"),
    [
        (detached_results, {"autograd", "differences"}),
        (no_grad_set_ignored, {"autograd"}),
        (only_the_first_target, {"autograd", "differences"}),
        (masks_drawn_again, {"training"}),
    ],
)
def test_a_planted_fault_is_caught(plant, found, monkeypatch, exit_status):
    with monkeypatch.context() as patch:
        patch.setattr(hypothesis_runner, "SHRINK_ATTEMPTS", 1)
        patch.setattr(built_in, "PROPERTIES", {name: built_in.PROPERTIES[name] for name in sorted(found)})
        plant(patch)
        built_in.examine(Request(), (told := []).append)
        findings = told[-1].findings
        assert {finding.property for finding in findings} == found, told[-1]
        assert exit_status(findings[0].script) == 1
    assert exit_status(findings[0].script) == 0


@pytest.mark.parametrize(
    ("plant", "name"),
    [(detached_results, "autograd"), (detached_results, "differences"), (masks_drawn_again, "training")],
)
def test_a_reproducer_of_the_first_release_follows_the_fix(plant, name, monkeypatch, exit_status):
    script = (Path(__file__).parents[1] / "data" / f"static-{name}.py.txt").read_text()
    with monkeypatch.context() as patch:
        plant(patch)
        assert exit_status(script) == 1
    assert exit_status(script) == 0
