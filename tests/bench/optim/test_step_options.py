"""The checks before a time is taken, for storage formats, clipping, reductions and other packages."""

import dataclasses
import json

import pytest
import torch

from truestep import cli
from truestep.bench.measure import harness
from truestep.bench.measure.timing import Duration
from truestep.bench.optim import packages, side_by_side, targets
from truestep.bench.optim.comparison import comparison
from truestep.bench.optim.movement import EXACT, NARROW, Movement
from truestep.bench.optim.spot_check import SpotCheck
from truestep.bench.optim.workload import SharedTensors, Workload
from truestep.bench.suites.cases import NEWER, ready
from truestep.bench.suites.situations import ChangingGradients
from truestep.impl import optim
from truestep.verify.core.errors import Violation

SIZES = (5, 64, 300, 1000, 4096, 20_000)
STOCHASTIC, KAHAN = {"rounding": "stochastic"}, {"rounding": "kahan"}
EIGHT_BIT, CLIPPED = {"state_format": "8bit"}, {"max_grad_norm": 1.0}


@pytest.fixture(autouse=True)
def _untimed(monkeypatch):
    """Everything takes a second."""
    monkeypatch.setattr(harness, "take_turns", lambda calls, **_: dict.fromkeys(calls, Duration(1, 1, 1, 1)))


def shapes():
    return [(size,) for size in SIZES]


def shared(dtype="float32"):
    return SharedTensors(Workload("test", shapes(), dtype, 1), "cpu", 0)


def race(name, options, dtype="float32"):
    (target,) = targets.load([f"truestep.impl.optim:{name}"], options)
    return comparison(target, shared(dtype)).run("cpu", harness.CAREFUL, 0)


@pytest.mark.parametrize(
    ("name", "options", "dtype", "state", "moved"),
    [
        ("AdamW", EIGHT_BIT, "float32", 2 + 4 / 64, 4 + 2 * (4 + 2 + 4 / 64)),
        ("AdamW", KAHAN, "bfloat16", 6, 2 + 2 * 8),
        ("AdamW", CLIPPED, "float32", 8, 4 + 28),
        ("Lamb", {}, "float32", 8, 4 + 16 + 28),
        ("StableAdamW", {}, "float32", 8, 8 + 28),
    ],
)
def test_the_real_bytes_and_passes_are_counted(name, options, dtype, state, moved):
    rows = race(name, options, dtype)
    assert [(row.labels["library"], row.reason) for row in rows] == [("truestep", None)] * 3
    for row in rows:
        assert row.state_bytes_per_parameter == pytest.approx(state, abs=0.02)  # Step counts take the rest.
        assert row.bytes_per_second / sum(SIZES) == pytest.approx(moved, abs=0.01)


@pytest.mark.deep
@pytest.mark.parametrize("name", ["Adagrad", "AdamW", "SGD", *NEWER])
@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, "bfloat16"),
        ({"state_format": "float32"}, "float16"),
        ({"state_format": "bfloat16", **CLIPPED}, "float32"),
        (EIGHT_BIT | STOCHASTIC, "bfloat16"),
        (KAHAN, "bfloat16"),
    ],
)
def test_no_correct_step_is_refused(name, options, dtype):
    if name == "ScheduleFreeAdamW" and options.get("state_format") == "8bit":
        options = STOCHASTIC
    rows = race(name, {"lr": 0.05, **options}, dtype)
    assert [row.reason for row in rows if row.counts] == [None] * 3


@pytest.mark.parametrize(
    ("name", "asked", "built", "dtype"),
    [
        ("AdamW", CLIPPED, {}, "float32"),
        ("AdamW", CLIPPED, {"max_grad_norm": 1.001}, "float32"),
        ("AdamW", EIGHT_BIT, {}, "float32"),
        ("AdamW", EIGHT_BIT, {**EIGHT_BIT, "betas": (0.8, 0.999)}, "float32"),
        ("AdamW", STOCHASTIC, {}, "bfloat16"),
        ("AdamW", KAHAN, STOCHASTIC, "bfloat16"),
    ],
)
def test_a_step_with_other_options_than_were_asked_is_wrong(entries, name, asked, built, dtype):
    check = SpotCheck(shared(dtype), entries[name], asked).check
    with pytest.raises(Violation):
        check(lambda params: getattr(optim, name)(params, **built), "once", count_calls=False)


@pytest.mark.parametrize("name", ["CautiousAdamW", "StableAdamW"])
def test_a_rule_without_its_reduction_is_wrong_although_the_loop_agrees(entries, name):
    def without(params, foreach=False, **options):
        return optim.AdamW(params, **{**entries[name].defaults, **options})

    check = SpotCheck(shared(), dataclasses.replace(entries[name], cls=without), {}).check
    with pytest.raises(Violation):
        check(without, "once", count_calls=False)


def test_a_norm_that_is_slightly_wrong_only_in_a_large_tensor_is_found(entries):
    class Longer(optim.Lamb):
        @torch.no_grad()
        def step(self):
            largest = max(self.param_groups[0]["params"], key=torch.numel)
            before = largest.clone()
            super().step()
            if largest.numel() == SIZES[-1]:
                largest.add_(largest - before, alpha=0.001)

    with pytest.raises(Violation, match="'param' of tensor 5"):
        SpotCheck(shared(), entries["Lamb"], {}).check(Longer, "once", count_calls=False)


def test_reductions_and_clipping_are_checked_while_gradients_come_and_go(entries):
    tensors = shared()
    gradients = ChangingGradients(tensors.params, 0.6)
    checked = SpotCheck(tensors, entries["Lamb"], {}).check_changing(optim.Lamb, "once", gradients, 2)
    assert checked.restore == gradients.draw


def _signs(params):
    """What Adam does while its gradients are steady."""
    return optim.AdamW(params, betas=(0.0, 0.0))


@pytest.mark.parametrize(
    ("reference", "build", "share", "is_right"),
    [
        ({}, torch.optim.AdamW, EXACT, True),
        ({}, lambda params: optim.AdamW(params, **EIGHT_BIT), NARROW, True),
        ({}, _signs, NARROW, False),
        ({}, lambda params: torch.optim.AdamW(params, lr=1.01e-3), EXACT, False),
        (CLIPPED, packages.CLIPPING[0].build, EXACT, True),
        (CLIPPED, torch.optim.AdamW, EXACT, False),
    ],
)
def test_another_package_is_judged_by_how_far_it_moves(reference, build, share, is_right):
    movement = Movement(shared(), lambda params: ready(optim.AdamW(params, **reference)), "AdamW")
    if is_right:
        assert movement.check(build, share).state_bytes_per_parameter > 2
    else:
        with pytest.raises(Violation, match="of its movement"):
            movement.check(build, share)


def test_gradients_that_a_package_overwrites_are_put_back_between_steps():
    tensors = shared()
    checked = Movement(tensors, lambda x: optim.AdamW(x, **CLIPPED), "").check(
        packages.CLIPPING[0].build, EXACT
    )
    checked.call()
    checked.restore()
    assert torch.nn.utils.get_total_norm(tensors.grads) > 4


def test_a_package_that_is_not_installed_is_absent(monkeypatch, tmp_path, capsys):
    missing = packages.Peer("theirs", "no-such-package", "no_such_package:AdamW")
    monkeypatch.setattr(
        side_by_side, "_OPTIONS", [dataclasses.replace(side_by_side._OPTIONS[2], peers=[missing])]
    )
    monkeypatch.setattr(side_by_side, "_CLASSES", [])
    monkeypatch.setattr(side_by_side, "SMALL_TRANSFORMER", [(16, 32), (16,)])
    (tmp_path / "model.py").write_text("def shapes(): return [(300,), (70,)]")
    workload = f"{tmp_path / 'model.py'}:shapes"
    assert cli.main(["bench", "--packages", "--workload", workload, "--out", str(tmp_path)]) == 0
    rows = json.loads((tmp_path / "bench.json").read_text())["part_timings"]
    assert [(row["subject"], row["contender"]) for row in rows if not row["seconds"]] == [
        ("max_grad_norm", "theirs")
    ]
    assert "no-such-package is not installed." in capsys.readouterr().out
    assert ">absent<" in (tmp_path / "bench.html").read_text()
