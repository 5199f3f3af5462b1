"""A step reuses the last one's plan. Whatever the user changes in between must be noticed."""

import collections
import copy

import pytest
import torch

from truestep.impl import optim
from truestep.impl.optim.backends import fused_cpu
from truestep.impl.optim.step import member


def _move_parameter(optimizer, weight):
    weight.data = weight.clone()


def _transpose_parameter(optimizer, weight):
    weight.data = weight.t()


def _transpose_gradient(optimizer, weight):
    weight.grad = weight.grad.t()


def _broadcast_gradient(optimizer, weight):
    weight.grad = weight.grad[:1].expand(4, 4)


def _negated_view_as_gradient(optimizer, weight):
    weight.grad = torch._neg_view(weight.grad)


def _replace_moment(optimizer, weight):
    optimizer.state[weight]["exp_avg"] = torch.full((4, 4), 3.0)


def _move_moment(optimizer, weight):
    optimizer.state[weight]["exp_avg"].data = torch.full((4, 4), 3.0)


def _replace_count(optimizer, weight):
    optimizer.state[weight]["step"] = torch.tensor(50.0)


def _count_as_a_number(optimizer, weight):
    optimizer.state[weight]["step"] = 50


def _rewind_count(optimizer, weight):
    optimizer.state[weight]["step"].zero_()


def _swap_states(optimizer, weight):
    other = optimizer.param_groups[0]["params"][1]
    optimizer.state[weight], optimizer.state[other] = optimizer.state[other], optimizer.state[weight]


def _state_in_a_mapping_that_is_no_dict(optimizer, weight):
    optimizer.state[weight] = collections.UserDict(optimizer.state[weight])


def _swap_parameter(optimizer, weight):
    other = weight * 2
    other.grad = weight.grad * 3
    torch.utils.swap_tensors(weight, other)


def _rate_falls_to_zero(optimizer, weight):
    optimizer.param_groups[0]["lr"] = 0.0


def _decay_begins(optimizer, weight):
    optimizer.param_groups[0]["weight_decay"] = 0.5


def _clear_state(optimizer, weight):
    optimizer.state.clear()


def _reverse_parameters(optimizer, weight):
    optimizer.param_groups[0]["params"].reverse()


def _another_gradient_is_missing(optimizer, weight):
    weight.grad, optimizer.param_groups[0]["params"][2].grad = None, weight.grad


def _convert_everything(optimizer, weight):
    state = optimizer.state[weight]
    for tensor in (weight, weight.grad, state["exp_avg"], state["exp_avg_sq"]):
        tensor.data = tensor.double()


def _shrink_everything(optimizer, weight):
    state = optimizer.state[weight]
    for tensor in (weight, weight.grad, state["exp_avg"], state["exp_avg_sq"]):
        tensor.data = tensor[:2]


OTHER_BACKENDS = ("foreach", "differentiable", "fused-triton")
CHANGES = [value for name, value in list(globals().items()) if name[0] == "_" and callable(value)]


@pytest.mark.parametrize(
    "backend",
    # The others tell that a plan still fits as one of these two does.
    ["loop", "fused-cpu", *(pytest.param(x, marks=pytest.mark.deep) for x in OTHER_BACKENDS)],
    indirect=True,
)
@pytest.mark.parametrize("change", CHANGES)
def test_a_kept_plan_steps_as_a_new_one_does(build, param, change):
    def run(keep_plan):
        torch.manual_seed(0)
        params = [param(torch.randn(4, 4), torch.randn(4, 4) if i < 2 else None) for i in range(3)]
        optimizer = build("Adam", list(params), lr=0.1)
        for step in range(5):
            if step == 3:
                old_memory = [x.detach() for x in (params[0], *optimizer.state[params[0]].values())]
                change(optimizer, params[0])
            if not keep_plan:
                optimizer._plans.clear()
            optimizer.step()
        return [params, [optimizer.state.get(x, {}) for x in params], old_memory[0], old_memory[2:]]

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_the_plan_is_kept_when_only_gradients_are_new(build, param):
    params = [param(), param(dtype=torch.float64)]
    optimizer = build("Adam", params)
    plans = []
    for _ in range(4):
        for weight in params:
            weight.grad = torch.randn_like(weight)
        optimizer.step()
        plans.append(optimizer._plans.plan)
    assert plans[1] is plans[2] is plans[3]


def test_a_count_that_the_user_holds_goes_on_counting(build, param):
    first, late = param(), param(grad=None)
    optimizer = build("Adam", [first, late])
    optimizer.step()
    count, snapshot = optimizer.state[first]["step"], copy.deepcopy(optimizer.state_dict())
    late.grad = torch.ones(3)
    optimizer.step()
    assert (count, optimizer.state[late]["step"], snapshot["state"][0]["step"]) == (2, 1, 1)


def test_parameters_that_overlap_are_stepped_in_turn(build, param):
    memory = torch.full((6,), 16.0)
    optimizer = build("SGD", [param(memory[:4], 0.0), param(memory[2:], 0.0)], lr=1, weight_decay=0.5)
    optimizer.step()
    optimizer.step()
    assert memory.tolist() == [4, 4, 1, 1, 4, 4]


def test_a_gradient_that_becomes_a_conjugate_view_is_resolved(build, param):
    weight = param(0j, 1 + 2j, dtype=torch.complex64)
    optimizer = build("SGD", [weight], lr=1)
    optimizer.step()
    optimizer.step()
    weight.grad = weight.grad.conj()
    optimizer.step()
    assert weight.tolist() == [-3 - 2j] * 3


def test_a_step_with_no_gradient_or_no_element_does_nothing(entry, build, param):
    idle, empty = param(grad=None), param(size=(0, 2))
    optimizer = build(entry.name, [{"params": [idle]}, {"params": [empty]}, {"params": []}])
    for _ in range(3):
        optimizer.step()
    assert idle.tolist() == [1.0] * 3
    assert optimizer.state.get(idle, {}).get("step", 0) == 0


def test_a_tensor_without_memory_is_refused_by_fused_only():
    weight = torch.ones(3, device="meta")
    weight.grad = torch.ones_like(weight)
    optimizer = optim.Adam([weight])
    optimizer.step()
    assert optimizer.state[weight]["exp_avg"].is_meta
    with pytest.raises(optim.StepRefused, match="on meta"):
        optim.Adam([weight], fused=True).step()


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("backend", ["loop", "foreach", "fused-cpu", "fused-triton"], indirect=True)
def test_the_plan_is_kept_when_gradients_come_and_go(build, backend, param, capturable):
    """Each parameter steps as it does in an optimizer of its own."""
    large = 3000 if backend == "fused-triton" else 2 * fused_cpu.CLAIM + 70
    starts = [torch.randn(5), torch.randn(large), torch.randn(8)[::2], torch.randn(70), torch.randn(0)]
    together, alone = ([param(x.clone(), None) for x in starts] for _ in range(2))
    together[2] = param(starts[2], None)
    rates = [0.1, 0.1, 0.2, 0.3, 0.3]
    groups = [
        {"params": together[:2]},
        {"params": together[2:3], "lr": 0.2},
        {"params": together[3:], "lr": 0.3},
    ]
    optimizer = build("NAdam", groups, lr=0.1, capturable=capturable)
    others = [build("NAdam", [x], lr=lr, capturable=capturable) for x, lr in zip(alone, rates, strict=True)]
    plans = set()
    for having in ([0, 1, 2, 3, 4], [0, 3], [1, 2], [], [4], [0, 1, 3]):
        for i, (own, twin) in enumerate(zip(together, alone, strict=True)):
            own.grad = twin.grad = torch.randn(own.shape) if i in having else None
        versions = [x._version for x in together]
        for each in (optimizer, *others):
            each.step()
        plans.add(optimizer._plans.plan)
        assert [i for i in range(4) if together[i]._version != versions[i]] == [i for i in having if i < 4]
    assert len(plans) == 1
    expected = [alone, [each.state[x] for each, x in zip(others, alone, strict=True)]]
    exactly = {"rtol": 0, "atol": 0} if backend.startswith("fused") else {}
    torch.testing.assert_close([together, [optimizer.state[x] for x in together]], expected, **exactly)


def test_a_first_gradient_has_only_its_own_parameter_checked_in_full(build, param, monkeypatch):
    params = [param(), param(), param(grad=None)]
    optimizer = build("Adam", params)
    optimizer.step()
    checked, original = [], member.operands.param_problem
    monkeypatch.setattr(member.operands, "param_problem", lambda x: checked.append(id(x)) or original(x))
    params[0].grad, params[2].grad = None, params[0].grad
    optimizer.step()
    params[0].grad = torch.ones(3)
    optimizer.step()
    assert checked == [id(params[2])]
    assert [optimizer.state[x]["step"] for x in params] == [2, 3, 2]


@pytest.mark.parametrize("backend", ["loop", "fused-cpu"], indirect=True)
def test_what_changes_while_a_parameter_is_idle_is_noticed(build, param):
    idle, busy = param(), param()
    optimizer = build("Adam", [idle, busy])
    optimizer.step()
    idle.grad = None
    optimizer.state[idle]["exp_avg"] = optimizer.state[busy]["exp_avg"]
    optimizer.step()
    idle.grad = torch.ones(3)
    with pytest.raises(optim.StepRefused, match="shares its memory"):
        optimizer.step()


@pytest.mark.parametrize("backend", ["loop", "fused-cpu"], indirect=True)
def test_parameters_of_two_groups_that_overlap_are_stepped_in_their_order(build, param):
    memory = torch.full((6,), 16.0)
    groups = [
        {"params": [param(memory[:4], 2.0)]},
        {"params": [param(memory[2:], 0.0)], "weight_decay": 0.75},
    ]
    optimizer = build("SGD", groups, lr=1, weight_decay=0.5)
    optimizer.step()
    assert memory.tolist() == [6, 6, 1.5, 1.5, 4, 4]
