"""Bad input gets one clear message, and a step that refuses has changed nothing."""

import contextlib
import copy
import inspect
import math

import pytest
import torch

from truestep.impl import optim
from truestep.impl.optim.options import Range
from truestep.impl.runtime import kernel_cache
from truestep.verify.optim.registry import ENTRIES

NUMBERS = [
    (x, name)
    for x in ENTRIES
    for name in inspect.signature(x.cls).parameters
    if isinstance(x.cls._kinds.get(name), Range)
]
ANY_SIGN = {
    ("SGD", "dampening"),
    ("ASGD", "lambd"),
    ("ASGD", "alpha"),
    ("ASGD", "t0"),
    ("ScheduleFreeAdamW", "r"),
}


@contextlib.contextmanager
def refused(optimizer, error, match):
    def held():
        params = [x.detach().clone() for group in optimizer.param_groups for x in group["params"]]
        return [params, copy.deepcopy(optimizer.state_dict()["state"])]

    before = held()
    with pytest.raises(error, match=match):
        yield
    torch.testing.assert_close(held(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("entry", "name"), NUMBERS, ids=[f"{x.name}-{name}" for x, name in NUMBERS])
def test_a_number_out_of_range_is_refused_wherever_it_comes_in(entry, name, param):
    negative = [-1e-3] * ((entry.name, name) not in ANY_SIGN)
    for value in [math.nan, -math.inf if name == "t0" else math.inf, torch.tensor(math.nan), *negative]:
        message = f"Invalid .*{name} must be a"
        with pytest.raises(ValueError, match=message):
            entry.cls([param()], **{name: value})
        with pytest.raises(ValueError, match=message):
            entry.cls([{"params": [param()], name: value}])
        optimizer = entry.cls([{"params": [param()]}, {"params": [param()]}])
        with pytest.raises(ValueError, match=message):
            optimizer.add_param_group({"params": [param()], name: value})
        assert len(optimizer.param_groups) == 2
        if entry.has_modes:
            optimizer.train()
        optimizer.param_groups[1][name] = value
        with refused(optimizer, ValueError, message):
            optimizer.step()


@pytest.mark.parametrize(
    ("cls", "options", "error", "message"),
    [
        (optim.Adam, {"betas": (1.0, 0.9)}, ValueError, r"index 0: 1.0. beta1 must be a number in \[0, 1\)"),
        (optim.AdamW, {"betas": (0.9, math.nan)}, ValueError, "index 1: nan"),
        (optim.Adam, {"betas": 0.9}, ValueError, "Pass a pair"),
        (optim.Adam, {"betas": (0.9, 0.9, 0.9)}, ValueError, "Pass a pair"),
        (optim.Adadelta, {"rho": 1.01}, ValueError, r"rho must be a number in \[0, 1\]"),
        (optim.Adam, {"lr": "1e-3"}, TypeError, "'1e-3' is a str"),
        (optim.Adam, {"lr": None}, TypeError, "learning rate: None"),
        (optim.Adam, {"lr": torch.ones(2)}, ValueError, "must be 1-element"),
        (optim.SGD, {"nesterov": True}, ValueError, "momentum is 0"),
        (optim.SGD, {"nesterov": True, "momentum": 0.9, "dampening": 0.1}, ValueError, "dampening is 0.1"),
        (optim.Rprop, {"etas": (0.5, 1.0)}, ValueError, "eta values: 0.5, 1.0.*above 1"),
        (optim.Rprop, {"etas": 0.5}, ValueError, "Pass a pair"),
        (optim.Adafactor, {"eps": 1e-3}, ValueError, "Pass a pair"),
        (optim.Muon, {"ns_steps": 2.5}, ValueError, "whole number"),
        (optim.Muon, {"ns_coefficients": (1, 2)}, ValueError, "Pass 3 numbers"),
    ],
)
def test_other_bad_options(cls, options, error, message, param):
    with pytest.raises(error, match=message):
        cls([param()], **options)


@pytest.mark.parametrize(
    ("first", "second"), [("fused", "foreach"), ("fused", "differentiable"), ("foreach", "differentiable")]
)
def test_conflicting_flags(entry, first, second, param):
    message = f"`{first}`.*`{second}`.*Pass only one"
    with pytest.raises(RuntimeError, match=message):
        entry.cls([param()], **{first: True, second: True})
    with pytest.raises(RuntimeError, match=message):
        entry.cls([{"params": [param()], first: True}], **{second: True})


def test_a_schedule_may_round_to_just_below_zero(param):
    weight = param()
    optimizer = optim.SGD([weight])
    optimizer.param_groups[0]["lr"] = -1e-17
    optimizer.step()
    assert weight.tolist() == [1.0] * 3


def _sparse_gradient(weight, state):
    weight.grad = weight.grad.to_sparse()


def _moved_state(weight, state):
    state["exp_avg"] = state["exp_avg"].to("meta")


def _expanded_parameter(weight, state):
    weight.data = torch.ones(1).expand(3)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_sparse_gradient, "sparse gradients.*sparse=False"),
        (_moved_state, "is torch.float32 on meta, but the parameter is torch.float32 on cpu"),
        (lambda weight, state: state.update(exp_avg=torch.zeros(3).long()), "is torch.int64 on cpu"),
        (_expanded_parameter, "share memory"),
        (lambda weight, state: state.update(exp_avg=torch.zeros(2)), r"has shape \(2,\)"),
        (lambda weight, state: state.update(exp_avg=[0, 0, 0]), "'exp_avg' is not a dense tensor"),
        (lambda weight, state: state.pop("exp_avg_sq"), "has no 'exp_avg_sq'"),
        (lambda weight, state: state.update(step=torch.tensor(-1.0)), "'step' is .* 0 or more"),
    ],
)
def test_a_bad_tensor_in_the_last_group_stops_all_groups(build, param, spoil, message):
    bad = param()
    optimizer = build("Adam", [{"params": [param()]}, {"params": [param(), bad]}])
    for _ in range(3):
        optimizer.step()
    spoil(bad, optimizer.state[bad])
    with refused(optimizer, optim.StepRefused, f"parameter 1 of group 1.*{message}"):
        optimizer.step()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("cls", [optim.SGD, optim.Adagrad, optim.Adafactor, optim.Muon, optim.SparseAdam])
def test_a_parameter_listed_twice_is_refused_when_it_is_added(cls, param):
    twice, message = param(size=(2, 2)), "parameter 0 of group . twice.*dict.fromkeys"
    with pytest.raises(ValueError, match=message):
        cls([twice, twice])
    optimizer = cls([param(size=(2, 2))])
    with refused(optimizer, ValueError, message):
        optimizer.add_param_group({"params": [twice, twice]})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("group", [0, 1])
@pytest.mark.parametrize("earlier_steps", [0, 3])
@pytest.mark.parametrize(("cls", "flags"), [(optim.SGD, {}), (optim.Adam, {"fused": True}), (optim.Muon, {})])
def test_a_parameter_that_is_appended_again_is_refused(cls, flags, earlier_steps, group, param):
    optimizer = cls([{"params": [twice := param(size=(2, 2))]}, {"params": [param(size=(2, 2))]}], **flags)
    for _ in range(earlier_steps):
        optimizer.step()
    optimizer.param_groups[group]["params"].append(twice)
    with refused(optimizer, optim.StepRefused, "twice"):
        optimizer.step()


@pytest.mark.parametrize("one_group", [False, True])
@pytest.mark.parametrize(
    ("cls", "flags", "key"),
    [
        (optim.Adam, {}, "step"),
        (optim.Adam, {"fused": True}, "exp_avg"),
        (optim.Adam, {"capturable": True}, "step"),
        (optim.Adafactor, {}, "step"),
    ],
)
def test_one_tensor_in_the_state_of_two_parameters_is_refused(cls, flags, key, one_group, param):
    first, second = param(), param()
    optimizer = cls([first, second] if one_group else [{"params": [first]}, {"params": [second]}], **flags)
    for _ in range(3):
        optimizer.step()
    optimizer.state[second][key] = optimizer.state[first][key]
    with refused(optimizer, optim.StepRefused, rf"'{key}' of .* shares its memory with .*\.clone"):
        optimizer.step()


@pytest.mark.parametrize("earlier_steps", [0, 3])
def test_a_freed_gradient_is_refused(build, param, earlier_steps):
    bad = param()
    optimizer = build("Adam", [{"params": [param()]}, {"params": [bad]}])
    for _ in range(earlier_steps):
        optimizer.step()
    bad.grad.untyped_storage().resize_(0)
    with refused(optimizer, optim.StepRefused, "freed"):
        optimizer.step()


@pytest.mark.parametrize("row", [-1, 3])
def test_a_sparse_gradient_cannot_make_sgd_write_outside_the_parameter(param, row):
    optimizer = optim.SGD([param(), bad := param()])
    bad.grad = torch.sparse_coo_tensor([[0, row]], [1.0, 1.0], (3,), check_invariants=False)
    with refused(optimizer, optim.StepRefused, "lists a row outside"):
        optimizer.step()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_sparse_gradient, "sparse gradients"),
        (lambda weight, state: weight.grad.untyped_storage().resize_(4), "freed or shrunk"),
        (lambda weight, state: state.update(variance=torch.zeros(2)), r"has shape \(2,\)"),
        (lambda weight, state: state.update(other=state.pop("variance")), "has no 'variance'"),
        (lambda weight, state: state["step"].fill_(-1), "0 or more"),
    ],
)
def test_adafactor_checks_again_whatever_has_changed(param, spoil, message):
    optimizer = optim.Adafactor([param(), bad := param()])
    for _ in range(3):
        optimizer.step()
    spoil(bad, optimizer.state[bad])
    with refused(optimizer, optim.StepRefused, message):
        optimizer.step()


def test_a_refused_first_step_makes_no_state_and_names_the_parameter(entry, build, param):
    bad = param()
    bad.grad.data = torch.ones(4)
    optimizer = build(entry.name, [("bias", param()), ("table", bad)], **entry.variants[0])
    with refused(optimizer, optim.StepRefused, "parameter 'table'.*has shape"):
        optimizer.step()
    bad.grad = torch.ones(3)
    optimizer.step()
    assert torch.equal(*optimizer.param_groups[0]["params"])
    assert bad[0] != 1


def test_a_scalar_that_overflows_the_arithmetic_is_refused(build, param):
    optimizer = build("SGD", [param()], lr=1e300)
    with refused(optimizer, optim.StepRefused, "lr is .*too large"):
        optimizer.step()


def test_a_differentiable_leaf_is_refused(param):
    optimizer = optim.Adam([param(), param().requires_grad_()], differentiable=True)
    with refused(optimizer, optim.StepRefused, r"leaf.*\.clone\(\)"):
        optimizer.step()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PATH": "", "CC": ""}, "need a C compiler.*apt install gcc"),
        ({"CC": "no-such-cc"}, "CC=no-such-cc was not found.*apt install gcc"),
        ({"CC": "false"}, r"compiler \(false\) built no kernel: exit status 1\. Correct that, (?!.*gcc)"),
        ({"CC": "true"}, r"compiler \(true\) built no kernel"),
    ],
)
def test_without_a_working_compiler_only_fused_refuses(variables, message, param, monkeypatch, tmp_path):
    optimizer = optim.Adam([{"params": [param()]}, {"params": [param()], "fused": True}])
    monkeypatch.setenv(kernel_cache.VARIABLE, str(tmp_path))
    with monkeypatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        with refused(optimizer, optim.StepRefused, message):
            optimizer.step()
        for flags in ({}, {"foreach": True}):
            optim.SGD([weight := param()], lr=1, **flags).step()
            assert not weight.any()
    optimizer.step()
    assert [state["step"] for state in optimizer.state.values()] == [1, 1]
