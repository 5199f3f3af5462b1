"""Loading and saving. `truestep verify` also swaps checkpoints with torch.optim at every step."""

import copy
import inspect
from pathlib import Path

import pytest
import torch

from truestep.impl import optim

STORED = sorted((Path(__file__).parents[1] / "data").glob("checkpoints-*.pt"))


def stepped(optimizer, steps=2):
    for _ in range(steps):
        optimizer.step()
    return optimizer


def test_a_stored_checkpoint_opens_whole_and_goes_on_as_it_did(entry, build, param):
    """The files have two steps of each optimizer, and the parameter after a third. Never rewrite them."""
    (stored,) = (found[entry.name] for found in map(torch.load, STORED) if entry.name in found)
    weight = param(stored["param"], stored["grad"])
    optimizer = build(entry.name, [weight])
    optimizer.load_state_dict(stored["checkpoint"])
    torch.testing.assert_close(optimizer.state_dict()["state"], stored["checkpoint"]["state"], rtol=0, atol=0)
    optimizer.step()
    assert torch.equal(weight.float(), stored["next"].float())  # Back ends differ in float64's last bits.


@pytest.mark.parametrize("name", ["Adafactor", "Muon", "SparseAdam"])
def test_a_stored_checkpoint_of_the_others_opens_whole_and_goes_on(name, param):
    (stored,) = (found[name] for found in map(torch.load, STORED) if name in found)
    optimizer = getattr(optim, name)([weight := param(stored["param"], stored["grad"])])
    optimizer.load_state_dict(stored["checkpoint"])
    torch.testing.assert_close(optimizer.state_dict()["state"], stored["checkpoint"]["state"], rtol=0, atol=0)
    optimizer.step()
    torch.testing.assert_close(weight, stored["next"])


def test_resuming_equals_not_stopping(entry, build, param, tmp_path):
    def fresh():
        weight = param([1.0, -2.0, 0.0], [0.3, 0.1, -0.7], dtype=torch.bfloat16)
        return weight, build(entry.name, [weight], **entry.variants[0])

    (whole, optimizer), (resumed, successor) = fresh(), fresh()
    torch.save(stepped(optimizer).state_dict(), tmp_path / "checkpoint")
    stepped(successor, 3)  # It has a plan of its own, which must not outlast the load.
    resumed.copy_(whole)
    successor.load_state_dict(torch.load(tmp_path / "checkpoint", weights_only=True))
    stepped(optimizer), stepped(successor)
    assert torch.equal(whole, resumed)
    torch.testing.assert_close(optimizer.state[whole], successor.state[resumed], rtol=0, atol=0)


@pytest.mark.parametrize("flags", [{}, {"foreach": True}, {"fused": True}])
def test_every_path_of_torch_goes_on_from_a_checkpoint(paired, param, flags):
    if not flags.keys() <= inspect.signature(paired.peer).parameters.keys():
        flags = {}
    weight = param(dtype=torch.float64)
    ours = stepped(paired.cls([weight], **paired.variants[0], **flags))
    twin = param(weight.clone())
    theirs = paired.peer([twin])
    theirs.load_state_dict(copy.deepcopy(ours.state_dict()))
    stepped(ours), stepped(theirs)
    assert torch.equal(weight.float(), twin.float())


def test_a_loaded_checkpoint_is_not_written_to(build, param):
    checkpoint = stepped(optim.Adam([param()])).state_dict()
    before = copy.deepcopy(checkpoint["state"])
    optimizer = build("Adam", [param()])
    optimizer.load_state_dict(checkpoint)
    stepped(optimizer)
    torch.testing.assert_close(checkpoint["state"], before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saved", "asked", "backend_name"),
    [
        ({"foreach": True}, {"fused": True}, "fused-cpu"),
        ({"fused": True}, {"foreach": False}, "loop"),
        ({"fused": True}, {}, "fused-cpu"),
        ({"capturable": True}, {}, "loop"),
    ],
)
def test_a_flag_that_was_given_outlasts_the_checkpoints(saved, asked, backend_name, param):
    optimizer = optim.Adam([param()], **asked)
    optimizer.load_state_dict(torch.optim.Adam([param()], **saved).state_dict())
    assert stepped(optimizer).backend().name == backend_name


def test_a_checkpoint_from_an_old_torch_loads(param):
    group = {"lr": 1.0, "betas": (0.0, 0.0), "eps": 0.0, "weight_decay": 0.5, "params": [0]}
    state = {"step": 7, "exp_avg": torch.zeros(3), "exp_avg_sq": torch.zeros(3)}
    optimizer = optim.AdamW([weight := param(8.0)], fused=True)
    optimizer.load_state_dict({"state": {0: state}, "param_groups": [group]})
    optimizer.step()
    assert (weight[0], optimizer.state[weight]["step"]) == (3, 8)


def test_an_empty_momentum_buffer_is_no_buffer(build, param):
    optimizer = build("SGD", [weight := param(0.0)], lr=1, momentum=0.5, dampening=0.5)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: {"momentum_buffer": None}}})
    optimizer.step()
    assert weight[0] == -1


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda param: optim.Adam([param(size=(4,))]), r"does not fit parameter 0 of group 0.*shape \(4,\)"),
        (lambda param: optim.SGD([param()]), "no 'betas'.*another kind of optimizer"),
        (lambda param: optim.Adam([param(), param()]), "doesn't match the size"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_loses_nothing(other, message, param):
    optimizer = stepped(optim.Adam([param()], lr=0.25, fused=True), 3)
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(stepped(other(param)).state_dict())
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adafactor", "Muon"])
def test_a_finished_schedule_loads_and_a_new_one_goes_on(name, param):
    weight, cls = param(size=(2, 2)), getattr(optim, name)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        finished := cls([weight]), 1e-3, total_steps=10, anneal_strategy="linear", cycle_momentum=False
    )
    for _ in range(10):
        finished.step()
        schedule.step()
    resumed = cls([weight])
    resumed.load_state_dict(finished.state_dict())
    assert resumed.param_groups[0]["lr"] == schedule.get_last_lr()[0] < -1e-6
    before = weight.clone()
    with pytest.raises(ValueError, match="past its end"):
        resumed.step()
    resumed.param_groups[0]["lr"] = 0.1
    resumed.step()
    assert (weight < before).all()


@pytest.mark.parametrize(("saved", "asked"), [(True, False), (False, True), (False, False)])
def test_a_loaded_optimizer_is_capturable_if_either_was(saved, asked, param):
    optimizer = optim.Adam([param()], capturable=asked)
    optimizer.load_state_dict(torch.optim.Adam([param()], capturable=saved).state_dict())
    assert stepped(optimizer).param_groups[0]["capturable"] == (saved or asked)


def test_muon_loads_the_rate_that_is_not_clamped(param):
    clamped, unclamped = (param(0.0, torch.eye(2, 8), size=(2, 8)) for _ in range(2))
    checkpoint = (optimizer := optim.Muon([unclamped])).state_dict()
    checkpoint["param_groups"][0]["adjust_lr_fn"] = "spectral_unclamped"
    optimizer.load_state_dict(checkpoint)
    optimizer.step()
    optim.Muon([clamped]).step()
    assert clamped.any()
    assert torch.equal(unclamped, clamped * (2 / 8) ** 0.5)


def test_an_rmsprop_checkpoint_from_before_momentum_loads(param):
    group = {"lr": 1.0, "alpha": 0.0, "eps": 0.0, "weight_decay": 0, "params": [0]}
    optimizer = optim.RMSprop([weight := param(8.0)], momentum=0.5)
    optimizer.load_state_dict({"state": {}, "param_groups": [group]})
    assert stepped(optimizer).param_groups[0]["momentum"] == 0
    assert weight.tolist() == [6] * 3


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_checkpoint_that_lists_a_parameter_twice_loads_where_it_is_listed_once(param):
    named = [("twice", param()), ("once", param())]
    checkpoint = stepped(torch.optim.Adam([*named, named[0]])).state_dict()
    optimizer = optim.Adam(named)
    optimizer.load_state_dict(checkpoint)
    assert optimizer.param_groups[0]["param_names"] == ["twice", "once"]
    assert [optimizer.state[x]["step"] for _, x in named] == [4, 2]


def test_a_checkpoint_that_is_mapped_from_its_file_is_copied(param, tmp_path):
    torch.save(stepped(optim.Adam([param()])).state_dict(), tmp_path / "checkpoint")
    checkpoint = torch.load(tmp_path / "checkpoint", mmap=True)
    before = copy.deepcopy(checkpoint["state"])
    optimizer = optim.Adam([param()])
    optimizer.load_state_dict(checkpoint)
    stepped(optimizer)
    torch.testing.assert_close(checkpoint["state"], before, rtol=0, atol=0)
