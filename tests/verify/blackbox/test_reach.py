"""Code behind a size, a shape, a string, a key or a period is opened, and what stays shut is named."""

import json

import pytest
import torch

from truestep import cli
from truestep.verify.blackbox.catalogue import faults_guarded, sound_guarded
from truestep.verify.core.results import Coverage, Result

PLANTED = {
    "LargeDefaultRateSGD": "groups/group-option+large+lr",
    "VolumeCrashSGD": "runs/many-dimensions",
    "ShapedMaximizeSGD": "maximize/maximize+shaping",
    "SharedLimitSGD": "independence/group.limit+group.slack",
    "UnsavedRestartsSGD": "checkpoint/late+resume",
    "LargeUndecayedSGD": "options/large+weight_decay",
    "StaleBasisAdam": "options/basis",
}
MINE = """
LEAST = 5000

def on_a_gpu(p):
    p.mul_(2)
    return p

class Mine(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1, mode="plain"):
        super().__init__(params, dict(lr=lr, mode=mode))

    @torch.no_grad()
    def step(self):
        "Not counted, and neither is the refusal."
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is None or p.is_complex():
                    continue
                if p.is_nested:
                    message = "nested"
                    raise ValueError(message)
                if p.device.type == "xpu":
                    on_a_gpu(p)
                update = p.grad
                if {opens}:
                    update = update / 2
                p.sub_(group["lr"] * update)
"""


def faults(subject):
    return [finding for finding in subject.findings if finding.kind == "fault"]


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.deep] * x.startswith(("Shaped", "Unsaved"))) for x in PLANTED],
)
def test_a_bug_in_guarded_code_is_one_finding_with_a_reproducer(name, examine, status_of):
    cls, checked = getattr(faults_guarded, name), PLANTED[name].partition("/")[0]
    (found,) = faults(examine(cls, checked, search=True))
    assert found.id == PLANTED[name]
    sound = f"from {sound_guarded.__name__} import {cls.__base__.__name__} as {name}"
    fixed = found.script.replace(f"from {cls.__module__} import {name}", sound)
    assert (status_of(found.script), status_of(fixed)) == (1, 0)


@pytest.mark.parametrize(
    "condition",
    [
        "p.numel() > LEAST",
        "p.numel() >= LEAST and p.numel() % 256 == 0",
        "p.dim() == 2 and min(p.shape) >= 2 * 32",
        "p.dim() == 3",
        "group['mode'].lower() in {'halved', 'other'}",
        "group.get('halve') and p.dim() == 4",
        "(n := self.state[p].update(n=self.state[p].get('n', 0) + 1)) or self.state[p]['n'] > 100",
    ],
)
def test_the_lines_are_counted_and_only_the_impossible_stay_shut(condition, examine, write):
    path = write(MINE.format(opens=condition))
    coverage = examine(f"{path}:Mine", "runs", search=True).coverage
    assert (coverage.lines, coverage.reached) == (13, 10)
    assert [(x.file, x.first, x.last, x.condition) for x in coverage.unreached] == [
        (path, 6, 7, "p.device.type == 'xpu'"),
        (path, 24, 24, "p.device.type == 'xpu'"),
    ]


@pytest.mark.parametrize(("scale", "wrong"), [(1, False), (2, True)])
def test_quantised_state_is_no_fault_against_a_reference_but_a_wrong_step_is(scale, wrong, examine, write):
    path = write(
        f"from {sound_guarded.__name__} import BlockSGD\n"
        "class Mine(BlockSGD):\n"
        "    def rule(self, weights, grad, state, group):\n"
        f"        grad = grad * ({scale} if weights.numel() >= self.least_quantised_size else 1)\n"
        "        return super().rule(weights, grad, state, group)\n"
    )
    fixed = {"maximize": False, "weight_decay": 0.0}
    subject = examine(f"{path}:Mine", "reference", search=True, spec="sgd", fixed=fixed)
    assert [x.id for x in faults(subject)] == ["reference/large"] * wrong
    assert wrong or any("quantised" in x.summary for x in subject.findings)


def test_a_group_key_gets_the_keys_and_strings_that_it_needs(examine, write):
    path = write(MINE.format(opens="'rank' in group and {'left': 0, 'right': 1}[group['side']]"))
    assert examine(f"{path}:Mine", "runs", search=True).coverage.reached == 10


def test_a_quick_run_does_not_search_and_says_so(examine, write):
    subject = examine(
        f"{write(MINE.format(opens='p.numel() > LEAST'))}:Mine", "runs", search=True, quick=True
    )
    assert "p.numel() > LEAST" in [x.condition for x in subject.coverage.unreached]
    assert any("--quick" in name for name in subject.coverage.switched_off)


def test_the_check_of_rounding_gives_a_preconditioner_no_long_vector(examine, write, monkeypatch):
    sides, eye = [], torch.eye
    monkeypatch.setattr(torch, "eye", lambda n, **more: sides.append(n) or eye(n, **more))
    rule = "p.dim() == 1 and (torch.eye(len(p)) @ torch.eye(len(p))).any()"
    assert not faults(examine(f"{write(MINE.format(opens=rule))}:Mine", "half"))
    assert 0 < max(sides) < 2000


def test_a_rule_with_a_matrix_for_each_side_gets_no_huge_side(examine, monkeypatch):
    sides, eye = [], torch.eye
    monkeypatch.setattr(torch, "eye", lambda n, **more: sides.append(n) or eye(min(n, 3000), **more))
    subject = examine(sound_guarded.RotatedAdam, "layout")
    assert not faults(subject)
    assert max(sides) < 2000
    assert any("largest tensors were left out" in x.summary for x in subject.findings)


@pytest.mark.parametrize(
    ("coverage", "required", "verdict"),
    [
        (Coverage(10, 9), 90, "pass"),
        (Coverage(1000, 899), 90, "untested"),
        (Coverage(0, 0), 1, "untested"),
        (None, 1, "untested"),
        (None, 0, "pass"),
    ],
)
def test_too_little_coverage_is_no_pass(coverage, required, verdict, subject):
    tallies = subject().tallies
    result = Result("a:B", tallies=tallies, finished=True, coverage=coverage, required_coverage=required)
    assert result.verdict == verdict


def test_the_command_shows_and_requires_coverage(write, tmp_path, capsys, without_workers):
    target, out = f"{write(MINE.format(opens='p.dim() == 1'))}:Mine", tmp_path / "out"
    assert cli.main(["verify", target, "--quick", "--require-coverage", "80", "--out", str(out)]) == 3
    printed = capsys.readouterr().out
    assert "Only 10 of the step's 13 lines ran, and 80% are required" in printed
    assert "p.device.type == 'xpu'  (mine.py:6-7, mine.py:24)" in printed
    (entry,) = json.loads((out / "verify.json").read_text())["subjects"]
    assert (entry["coverage"]["lines"], entry["coverage"]["reached"]) == (13, 10)
    assert set(entry["coverage"]["unreached"][0]) == {"file", "first", "last", "condition"}
