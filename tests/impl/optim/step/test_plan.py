"""A step reuses the last one's plan. Whatever the user changes in between must be noticed."""

import copy

import pytest
import torch

from truestep.impl import optim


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
