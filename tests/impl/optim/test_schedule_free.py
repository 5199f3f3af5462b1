"""ScheduleFreeAdamW's train() and eval()."""

import copy
import io

import pytest
import torch
from torch.distributed.checkpoint import state_dict as dcp

from truestep.impl.optim import ScheduleFreeAdamW, StepRefused
from truestep.impl.optim.step.storage import read_param

in_every_format = pytest.mark.parametrize(
    ("dtype", "options"),
    [
        pytest.param(
            dtype,
            {"state_format": state_format, "rounding": rounding},
            marks=[pytest.mark.deep] if dtype == torch.float16 else [],
        )
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
        for state_format in (None, "float32", "bfloat16")
        for rounding in ("nearest", "stochastic", "kahan")[: 1 if dtype == torch.float32 else 3]
    ],
    ids=str,
)


def go_on(weight, optimizer, steps=range(6)):
    optimizer.train()
    for step in steps:
        weight.grad = (torch.arange(len(weight)) * 0.7 + step / 5).sin().to(weight.dtype) + 2
        optimizer.step()
    return weight


def trained(dtype=torch.float64, **options):
    weight = torch.linspace(1, 3, 70).to(dtype).requires_grad_()
    go_on(weight, optimizer := ScheduleFreeAdamW([weight], lr=0.05, **options))
    return weight, optimizer


@in_every_format
def test_eval_gives_the_average_and_train_comes_back(dtype, options):
    weight, optimizer = trained(dtype, **options)
    state = optimizer.state[weight]
    y = read_param(weight.detach(), state).double()
    x = (y - 0.1 * state["z"].double()) / 0.9
    spacing = 2 * torch.finfo(torch.float32 if options["rounding"] == "kahan" else dtype).eps
    for _ in range(20):  # No error may build up, and a second call changes nothing.
        for switch, expected in [(optimizer.eval, x)] * 2 + [(optimizer.train, y)] * 2:
            switch()
            assert (read_param(weight.detach(), state) - expected).abs().max() <= 2 * spacing


@in_every_format
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_resume_is_exact_in_either_mode(dtype, options, mode):
    weight, optimizer = trained(dtype, **options)
    getattr(optimizer, mode)()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    fresh = ScheduleFreeAdamW([twin := weight.detach().clone()])
    fresh.train()
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert fresh.param_groups[0]["train_mode"] == (mode == "train")
    assert torch.equal(go_on(twin, fresh, [6, 7]), go_on(weight, optimizer, [6, 7]))


def test_8_bits_cannot_hold_z():
    with pytest.raises(ValueError, match="'z' holds weights"):
        trained(state_format="8bit")


def test_a_beta1_that_changes_in_eval_mode_keeps_the_average():
    weight, optimizer = trained()
    optimizer.eval()
    average = weight.detach().clone()
    optimizer.param_groups[0]["betas"] = 0.5, 0.999
    optimizer.train()
    torch.testing.assert_close(weight, (average + optimizer.state[weight]["z"]) / 2)
    optimizer.eval()
    torch.testing.assert_close(weight, average)


@pytest.mark.parametrize(("mode", "call"), [("eval", "train"), ("train", "eval"), ("train", "step")])
@pytest.mark.parametrize("beta1", [0.0, float("nan")])
def test_a_beta1_that_would_lose_the_average_is_refused(mode, call, beta1):
    weight, optimizer = trained()
    getattr(optimizer, mode)()
    before = weight.detach().clone()
    optimizer.param_groups[0]["betas"] = beta1, 0.999
    with pytest.raises(ValueError, match="beta parameter at index 0"):
        getattr(optimizer, call)()
    assert torch.equal(weight, before)


def test_a_step_in_eval_mode_is_refused():
    weight, optimizer = trained()
    optimizer.eval()
    optimizer.param_groups[0]["lr"] = 0.0
    for refusing in (optimizer, ScheduleFreeAdamW([weight])):
        with pytest.raises(StepRefused, match=r"optimizer\.train\(\)"):
            refusing.step()


def test_torchs_distributed_checkpoint_loads_into_a_new_optimizer():
    model = torch.nn.ParameterList([torch.linspace(1, 3, 70)])
    go_on(model[0], optimizer := ScheduleFreeAdamW(model.parameters(), lr=0.05))
    optimizer.eval()
    saved, twin = copy.deepcopy([dcp.get_optimizer_state_dict(model, optimizer), model])
    twin.zero_grad()
    dcp.set_optimizer_state_dict(twin, fresh := ScheduleFreeAdamW(twin.parameters()), saved)
    assert torch.equal(go_on(twin[0], fresh), go_on(model[0], optimizer))
