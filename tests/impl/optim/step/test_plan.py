"""A step reuses the last one's plan. Whatever the user changes in between must be noticed."""

import collections
import copy
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.impl import optim
from truestep.impl.optim import base
from truestep.impl.optim.backends import fused_cpu
from truestep.impl.optim.choice import FUSED_BY_DEVICE
from truestep.impl.optim.step import member, native_batches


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


def stepped(optimizer_class, params, steps=3, **options):
    optimizer = optimizer_class(params, **options)
    for _ in range(steps):
        optimizer.step()
    return optimizer


def test_a_fused_step_is_prepared_in_c_and_gives_the_same_bits_without(param, monkeypatch):
    """The first half fails on a torch that lacks one of the functions in `torch_abi`."""
    start = torch.randn(2, 70)
    in_c, in_python = (param(*start.clone()) for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr(member.Member, "fitting_tensors", None)
        first = stepped(optim.NAdam, [in_c], fused=True)
    monkeypatch.setattr(native_batches, "_library", lambda: None)
    second = stepped(optim.NAdam, [in_python], fused=True)
    torch.testing.assert_close(
        [in_c, first.state[in_c]], [in_python, second.state[in_python]], rtol=0, atol=0
    )


def test_a_step_keeps_no_reference(param):
    optimizer = stepped(optim.Adam, [weight := param(), idle := param()], fused=True)
    idle.grad = None
    watched = [weight, weight.grad, *optimizer.state[weight].values(), optimizer.state[weight]]
    before, nones = list(map(sys.getrefcount, watched)), sys.getrefcount(None)
    for _ in range(500):
        optimizer.step()
    assert list(map(sys.getrefcount, watched)) == before
    assert abs(sys.getrefcount(None) - nones) < 250


def test_a_subclass_that_overrides_grad_is_asked_for_it():
    class Doubled(torch.nn.Parameter):
        grad = property(lambda self: 2 * torch.Tensor.grad.__get__(self))

    weight = Doubled(torch.zeros(3))
    torch.Tensor.grad.__set__(weight, torch.ones(3))
    stepped(optim.SGD, [weight], lr=1, fused=True)
    assert weight.tolist() == [-6] * 3


def shrink_the_gradients_storage(weight, state):
    weight.grad.untyped_storage().resize_(4)


def conjugate_the_state(weight, state):
    state["exp_avg"] = state["exp_avg"].conj()


def make_the_state_sparse(weight, state):
    state["exp_avg"] = state["exp_avg"].to_sparse()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shrink_the_gradients_storage, "freed or shrunk"),
        (conjugate_the_state, "lazily conjugated"),
        (make_the_state_sparse, "not a dense tensor"),
    ],
)
def test_c_notices_what_no_kernel_could_step(param, spoil, message):
    optimizer = stepped(optim.Adam, [weight := param(dtype=torch.complex64)], fused=True)
    before = weight.clone()
    spoil(weight, optimizer.state[weight])
    with pytest.raises(optim.StepRefused, match=message):
        optimizer.step()
    assert (weight.equal(before), optimizer.state[weight]["step"]) == (True, 3)


@pytest.mark.parametrize("flags", [{}, {"fused": True}])
def test_an_inference_tensor_is_stepped_only_in_inference_mode(param, flags):
    with torch.inference_mode():
        optimizer = stepped(optim.SGD, [weight := param()], lr=1, **flags)
    with pytest.raises(optim.StepRefused, match="inference mode"):
        optimizer.step()
    assert weight.tolist() == [-2] * 3


@pytest.mark.parametrize("on_device", [False, True])
def test_a_capture_copies_no_count_from_the_host(monkeypatch, on_device):
    """The meta device stands for a GPU, and the loop for its kernel."""

    class NoCopies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert not (function is torch.ops.aten._to_copy.default and args[0].is_cpu and result.is_meta)
            return result

    monkeypatch.setitem(FUSED_BY_DEVICE, "meta", "loop")
    weight = torch.ones(3, device="meta")
    weight.grad = torch.ones_like(weight)
    optimizer = optim.Adagrad([weight], fused=True)
    if on_device:
        optimizer.param_groups[0]["lr"] = torch.ones((), device="meta")
    optimizer.step()
    count = optimizer.state[weight]["step"]
    monkeypatch.setattr(base, "capturing", lambda: True)
    with NoCopies():
        if on_device:
            optimizer.step()
        else:
            with pytest.raises(optim.StepRefused, match=r"'step' is not a tensor on meta.*lr as a tensor"):
                optimizer.step()
    assert optimizer.state[weight]["step"] is count
    assert count.is_meta if on_device else count == 1


def test_a_parameter_that_has_no_version_is_refused(build):
    with torch.inference_mode():
        weight = torch.nn.Parameter(torch.ones(3))
    weight.data, weight.grad = weight.detach().clone(), torch.ones(3)
    optimizer = build("Adam", [weight])
    with pytest.raises(optim.StepRefused, match="made in inference mode"):
        optimizer.step()
    assert (weight.tolist(), optimizer.state) == ([1] * 3, {})


@pytest.mark.parametrize(("offset", "bytes_left"), [(3, 0), (3, 20), (0, 8)])
@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("flags", [{}, {"foreach": True}, {"fused": True}])
def test_a_gradient_whose_buffer_has_shrunk_is_refused(param, flags, steps, offset, bytes_left):
    optimizer = optim.SGD([weight := param()], lr=1, **flags)
    weight.grad = torch.ones(6)[offset : offset + 3]
    for _ in range(steps):
        optimizer.step()
    weight.grad.untyped_storage().resize_(bytes_left)
    with pytest.raises(optim.StepRefused, match="freed or shrunk"):
        optimizer.step()


@pytest.mark.parametrize("name", ["Adam", "Adafactor", "Muon"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_does_not_change_a_step(name, dtype):
    def run(enabled):
        torch.manual_seed(0)
        weights = [torch.randn(24, 24, dtype=x) for x in (torch.float16, torch.bfloat16, torch.float32) * 2]
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        with torch.autocast("cpu", dtype, enabled):
            getattr(optim, name)(weights, lr=0.1, foreach=True).step()
        return weights

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_members_are_checked_all_at_once_while_the_same_ones_have_a_gradient(param, monkeypatch):
    optimizer = stepped(optim.Adam, [weight := param(), other := param()])
    looks, look = [], member.Member.fitting_tensors
    monkeypatch.setattr(member.Member, "fitting_tensors", lambda *x: (looks.append(1), look(*x))[1])
    grad, seen = other.grad, []
    for other.grad in (grad.clone(), None, None, None, grad):
        looks.clear()
        optimizer.step()
        seen.append(len(looks))
    assert seen == [0, 1, 1, 0, 2]
    assert [optimizer.state[x]["step"] for x in (weight, other)] == [8, 5]


@pytest.mark.parametrize("flags", [{}, {"fused": True}])
def test_a_rate_that_is_a_tensor_is_read_and_checked_at_every_step(param, flags):
    optimizer = optim.SGD([weight := param()], lr=(lr := torch.tensor(1.0)), **flags)
    for rate in (1, 2, 0, 4, 1):
        lr.numpy()[...] = rate
        optimizer.step()
    lr.fill_(-1)
    with pytest.raises(ValueError, match="Invalid learning rate"):
        optimizer.step()
    assert (weight.tolist(), optimizer.param_groups[0]["lr"] is lr) == ([-7] * 3, True)
