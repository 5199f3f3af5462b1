"""Rules that reduce over a tensor, on every back end and in a trainer."""

import math

import pytest
import torch
from stored_runs import (
    FLAGS,
    assert_same_bits,
    make,
    new_params,
    params_of,
    run,
    set_grads,
    snapshot,
    through_a_file,
)

from truestep.impl import optim
from truestep.impl.optim.step.native_batches import NativeBatches

WAYS = {**FLAGS, "capturable": {"capturable": True}, "differentiable": {"differentiable": True}}
each_way = pytest.mark.parametrize("flags", WAYS.values(), ids=WAYS)
SHAPES = [(3, 64), (67,), (2, 3, 2, 5), ()]


def centred_step(param, grad, lr):
    """Every kind of reduction, and one that waits for another. It takes nodes or tensors."""
    centred = grad - 0.5 * grad.mean()
    return param - lr * centred / (1 + centred.norm() + (-abs(grad)).amax() ** 2) + 1e-3 * param.sum()


@optim.from_rule(lr=0.1)
def centred(param, grad, state, h):
    return {"param": centred_step(param, grad, h.lr)}


@optim.from_rule(lr=0.1)
def layerwise(param, grad, state, h):
    size = 0.9 * state.scalar("size", 1) + 0.1 * grad.norm()
    return {"size": size, "param": param - h.lr * grad / size}


@each_way
def test_reductions_are_over_each_tensor_as_gradients_come_and_go(flags):
    params, expected = new_params(torch.float32, SHAPES), new_params(torch.float64, SHAPES)
    optimizer = make(centred, [{"params": params[:2]}, {"params": params[2:], "lr": 0.3}], **flags)
    for step, idle in enumerate([(1,), (), (), (), (0, 3), (2,), ()]):
        set_grads(params, step)
        for i, (param, right) in enumerate(zip(params, expected, strict=True)):
            right.copy_(param)
            if i in idle:
                param.grad = None
            else:
                right.copy_(centred_step(right, param.grad.double(), 0.05 if i < 2 else 0.3))
        optimizer.step()
        torch.testing.assert_close(params, [x.float() for x in expected])


@pytest.mark.parametrize("name", ["Lamb", pytest.param("CautiousAdamW", marks=pytest.mark.deep)])
def test_native_code_prepares_the_passes_with_the_same_result(name):
    native, in_python = (make(name, new_params(torch.float32), fused=True) for _ in "ab")
    for step in range(5):
        for optimizer in (native, in_python):
            set_grads(params := params_of(optimizer), step)
            params[step % 3].grad = None
            with pytest.MonkeyPatch.context() as patch:
                if optimizer is in_python:
                    patch.setattr("truestep.impl.optim.step.native_batches.fingerprint", lambda tensors: None)
                optimizer.step()
        assert_same_bits(snapshot(native), snapshot(in_python))
    assert [type(x) for x in native._plans.plan._parts] == [NativeBatches]
    assert NativeBatches not in map(type, in_python._plans.plan._parts)


@pytest.mark.parametrize("flags", FLAGS.values(), ids=FLAGS)
def test_threads_make_no_difference(flags):
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(
            snapshot(run(make("Lamb", new_params(torch.float32, [(1031, 257), (5,)]), **flags), 2))
        )
    assert_same_bits(*results)


@each_way
def test_a_nan_reaches_its_own_tensor_only(flags):
    optimizer = make(centred, params := new_params(torch.float32, SHAPES), **flags)
    set_grads(params, 0)
    params[1].grad[-1] = math.nan
    optimizer.step()
    assert [x.isnan().float().mean() for x in params] == [0, 1, 0, 0]


@each_way
def test_a_scalar_of_the_state_follows_a_reduction_through_skips_and_a_resume(flags, param):
    weight = param([1.0, 1.0], [3.0, 4.0], dtype=torch.float32)
    optimizer = layerwise([weight], max_grad_norm=math.inf, **flags)
    optimizer.step()
    torch.testing.assert_close(optimizer.state[weight]["size"], torch.tensor(1.4))
    torch.testing.assert_close(weight, 1 - 0.1 * weight.grad / 1.4)

    before = snapshot(optimizer)
    weight.grad[0] = math.inf
    optimizer.step()
    assert_same_bits(snapshot(optimizer), before)

    successor = layerwise([weight.clone()], **flags)
    successor.load_state_dict(optimizer.state_dict())
    assert_same_bits(snapshot(run(successor, 3)), snapshot(run(optimizer, 3)))


def test_a_scalar_of_the_state_is_not_rounded_to_half_precision_when_it_is_loaded():
    whole = run(layerwise(new_params(torch.bfloat16)), 2)
    successor = layerwise([x.clone() for x in params_of(whole)])
    successor.load_state_dict(through_a_file(whole.state_dict()))
    assert_same_bits(snapshot(successor), snapshot(whole))


@pytest.mark.parametrize("name", ["Lamb", "StableAdamW"])
def test_derivatives_go_through_reductions_and_are_finite_at_a_norm_of_zero(name):
    def stepped(start, grad):
        optimizer = make(name, [param := start.clone()], differentiable=True)
        for size in (1.0, -3.0):
            param.grad = size * grad
            optimizer.step()
        return param

    start, grad = (torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in "ab")
    assert torch.autograd.gradcheck(stepped, (start, grad))
    for sizes in ((0, 0), (0, 1), (1, 0)):
        inputs = [(size * x.detach()).requires_grad_() for size, x in zip(sizes, (start, grad), strict=True)]
        assert all(x.isfinite().all() for x in torch.autograd.grad(stepped(*inputs).sum(), inputs))


@pytest.mark.parametrize("flags", FLAGS.values(), ids=FLAGS)
def test_parameters_that_overlap_are_stepped_one_after_the_other(flags):
    memories = [new_params(torch.float32, [(12,)])[0] for _ in "ab"]
    together = make(centred, [memories[0][:8], memories[0][4:]], **flags)
    apart = [make(centred, [view], **flags) for view in (memories[1][:8], memories[1][4:])]
    for step in range(3):
        for optimizer in (together, *apart):
            run(optimizer, [step])
    assert torch.equal(*memories)
