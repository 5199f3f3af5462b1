"""What a step checks on the host, in C and in Python."""

import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.impl import optim
from truestep.impl.optim import base
from truestep.impl.optim.choice import FUSED_BY_DEVICE
from truestep.impl.optim.step import member, native_batches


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
