"""Storage formats train as float32 does, and one that stalls is told apart."""

import json
from pathlib import Path

import pytest
import torch

import truestep
from truestep import cli
from truestep.bench.converge import model, runs
from truestep.impl import optim

SOURCE = """
import torch

from truestep.impl import optim


class Stalling(optim.AdamW):
    '''Rounds its weights to nearest, and its 8-bit averages stop moving after three steps.'''

    def __init__(self, params, lr=1e-3, state_format=None, rounding="nearest"):
        super().__init__(params, lr, fused=True, state_format=state_format)

    def step(self):
        held = [x for own in self.state.values() if own["step"] > 2 for x in own.values()]
        stuck = [(x, x.clone()) for x in held if x.dtype == torch.uint8]
        super().step()
        for x, old in stuck:
            x.copy_(old)
"""


@pytest.fixture
def converge(tmp_path, monkeypatch):
    """On a smaller model. Returns the status and the results."""
    monkeypatch.chdir(tmp_path)
    for name, value in {"WIDTH": 32, "LAYERS": 1, "CONTEXT": 8}.items():
        monkeypatch.setattr(model, name, value)
    Path("mine.py").write_text(SOURCE)

    def run(*arguments, steps=20):
        status = cli.main(["converge", *arguments, "--steps", str(steps), "--out", "."])
        return status, json.loads(Path("converge.json").read_text())["convergence"]

    return run


def test_compensated_weights_train_as_float32_and_the_control_stalls(converge, capsys):
    status, (found,) = converge("truestep.impl.optim:AdamW", "--set", "rounding='kahan'")
    assert (status, found["reference"], found["formats"]) == (0, "float32", "kahan bfloat16 weights")
    assert [(x["verdict"], x["control"]) for x in found["runs"]] == [("pass", False)] * 4 + [("fault", True)]
    assert "The control, rounded to nearest, diverges at step" in capsys.readouterr().out
    assert "Separately" not in Path("converge.html").read_text()


@pytest.mark.parametrize("option", ["state_format='8bit'", "rounding='stochastic'", "rounding='kahan'"])
def test_a_format_that_stalls_is_a_fault(converge, option):
    status, (found,) = converge("mine.py:Stalling", "--set", option, "--set", "lr=3e-4", steps=30)
    assert status == 1, found["reason"]
    assert "diverges from float32" in found["reason"]


def test_a_run_in_which_the_control_does_not_stall_is_no_pass(converge):
    status, (found,) = converge("mine.py:Stalling", "--set", "rounding='stochastic'", "--set", "lr=0.01")
    assert (status, "was not shown to stall" in found["reason"]) == (3, True)


@pytest.mark.deep
@pytest.mark.parametrize(
    "name", ["AdamW", "AdEMAMix", "CautiousAdamW", "Lamb", "MuonAdamW", "ScheduleFreeAdamW", "StableAdamW"]
)
def test_every_format_trains_as_float32(converge, name):
    status, found = converge(f"truestep.impl.optim:{name}", "--formats", steps=40)
    assert status == 0, [x["reason"] for x in found]
    formats = 3 if name == "ScheduleFreeAdamW" else 4  # It refuses 8 bits.
    assert len(found) == truestep.read_results("converge.json")["benchmark"].nunique() == formats


def test_a_clipped_step_is_compared_with_torchs_clipping(converge):
    status, (found,) = converge("truestep.impl.optim:SGD", "--set", "max_grad_norm=0.5", "--set", "lr=0.1")
    assert (status, found["reference"]) == (0, "torch loop"), found["reason"]


def test_a_schedule_free_model_is_evaluated_at_its_average(converge):
    built = []

    def build(params):
        built.append(optim.ScheduleFreeAdamW(params, lr=0.01))
        built[0].train()
        return built[0]

    (trainer := runs.Trainer(build, "cpu", 0)).take_turn()
    batch = next(model.batches(0, "cpu", held_out=True))
    with torch.no_grad():
        while_training = trainer._task.model(batch).item()
        built[0].eval()
        averaged = trainer._task.model(batch).item()
    assert trainer.held_out_losses[-1] == pytest.approx(averaged)
    assert while_training != pytest.approx(averaged)
