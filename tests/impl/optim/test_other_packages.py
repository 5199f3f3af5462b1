"""The newer optimizers beside runs of their usual packages, recorded by tools/record_other_packages.py."""

import copy
from pathlib import Path

import pytest
import torch

from truestep.impl import optim

RECORDED = torch.load(Path(__file__).parents[1] / "data" / "other-packages-1.pt", weights_only=True)
INPUTS, RUNS, OTHERS = RECORDED["inputs"], RECORDED["runs"], RECORDED["others"]


def built(name, values, **options):
    params = [x.clone() for x in values.split(INPUTS["sizes"])]
    groups = [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.0}]
    return params, getattr(optim, name)(groups, **options)


def loaded(run):
    params, optimizer = built(run["class"], run["saved"])
    optimizer.load_state_dict(run["checkpoint"])
    return params, optimizer


def assert_ends_as(run, params, optimizer, first):
    """Each step may round a weight differently."""
    getattr(optimizer, "train", lambda: None)()
    for grads, rate in zip(INPUTS["grads"][first:], INPUTS["rates"][first:], strict=True):
        for group in optimizer.param_groups:
            group["lr"] = rate
        for param, grad in zip(params, grads.split(INPUTS["sizes"]), strict=True):
            param.grad = grad.to(param.dtype)
        optimizer.step()
    getattr(optimizer, "eval", lambda: None)()
    bound = len(INPUTS["rates"]) * torch.finfo(run["end"].dtype).eps * run["end"].abs().max()
    assert (torch.cat(params) - run["end"]).abs().max() <= bound


@pytest.mark.parametrize("name", RUNS)
def test_the_steps_are_the_usual_packages(name):
    run = RUNS[name]
    assert_ends_as(run, *built(run["class"], INPUTS["start"].to(run["end"].dtype), **run["options"]), 0)


@pytest.mark.parametrize("name", RUNS)
def test_its_checkpoint_goes_on_with_the_same_steps(name):
    run = copy.deepcopy(RUNS[name])
    params, optimizer = loaded(run)
    assert str(run["checkpoint"]) == str(RUNS[name]["checkpoint"])
    assert optimizer.param_groups[0].keys() == built(run["class"], run["saved"])[1].param_groups[0].keys()
    optimizer.load_state_dict(optimizer.state_dict())
    assert_ends_as(run, params, optimizer, INPUTS["saved_at"])


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("Lamb", "caution", True),
        ("Lamb", "bias_correction", False),
        ("Lamb", "grad_averaging", False),
        ("Lamb", "decoupled_decay", True),
        ("CautiousAdamW", "caution", False),
        ("CautiousAdamW", "amsgrad", True),
        ("CautiousAdamW", "corrected_weight_decay", True),
        ("CautiousAdamW", "clipping_threshold", 1.0),
        ("StableAdamW", "decouple_lr", True),
        ("AdEMAMix", "weight_decouple", False),
        ("AdEMAMix", "stable_adamw", True),
        ("ScheduleFreeAdamW", "silent_sgd_phase", False),
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(name, option, value):
    run = copy.deepcopy(RUNS[f"{name}, options"])
    run["checkpoint"]["param_groups"][0][option] = value
    _, optimizer = built(name, run["saved"])
    with pytest.raises(ValueError, match=f"has {option}={value}, which {name} does not support"):
        optimizer.load_state_dict(run["checkpoint"])
    assert not optimizer.state
    del run["checkpoint"]["param_groups"][0][option]
    optimizer.load_state_dict(run["checkpoint"])
    assert optimizer.state


def test_state_that_we_do_not_keep_is_refused_by_name():
    with pytest.raises(ValueError, match="'weight_norm', which Lamb does not keep"):
        loaded(OTHERS["another Lamb"])


def test_a_users_own_keys_are_left_alone():
    params, optimizer = loaded(RUNS["Lamb, defaults"])
    optimizer.param_groups[0] |= {"step": 3, "caution": True}
    optimizer.state[params[0]]["note"] = 7
    params, fresh = built("Lamb", INPUTS["start"])
    fresh.load_state_dict(optimizer.state_dict())
    assert (fresh.param_groups[0]["step"], fresh.state[params[0]]["note"]) == (3, 7)


def test_bitsandbytes_8_bit_state_is_decoded():
    (params, narrow), (others, wide) = loaded(OTHERS["8 bits"]), loaded(RUNS["AdEMAMix, defaults"])
    for key, value in wide.state[others[0]].items():
        assert (narrow.state[params[0]][key] - value).norm() < 0.1 * value.norm()


def test_optimis_kahan_sums_go_on_as_ours():
    assert loaded(OTHERS["kahan"])[1].param_groups[0]["rounding"] == "kahan"
    assert "rounding" not in loaded(RUNS["StableAdamW, defaults"])[1].param_groups[0]


def test_adamws_averages_lose_their_bias_on_the_way_into_stable_adamw():
    param = torch.ones(3)
    param.grad = torch.full((3,), 2.0)
    (adamw := torch.optim.AdamW([param])).step()
    (stable := optim.StableAdamW([param])).load_state_dict(adamw.state_dict())
    stable.load_state_dict(stable.state_dict())
    state = stable.state[param]
    torch.testing.assert_close([state["exp_avg"], state["exp_avg_sq"]], [param.grad, param.grad**2])
