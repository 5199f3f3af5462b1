"""`max_grad_norm`, beside `torch.nn.utils.clip_grad_norm_` and in a trainer."""

import math

import pytest
import torch
from stored_runs import (
    FLAGS,
    FORMATS,
    assert_same_bits,
    make,
    new_params,
    options_of,
    params_of,
    run,
    set_grads,
    snapshot,
)

from truestep.impl import optim

WAYS = {
    **FLAGS,
    "capturable": {"capturable": True},
    "fused on the device": {"fused": True, "capturable": True},
    "differentiable": {"differentiable": True},
}
each_way = pytest.mark.parametrize("flags", WAYS.values(), ids=WAYS)


def float32_params():
    return new_params(torch.float32)


@each_way
@pytest.mark.parametrize("limit", [0.5, 1e3, math.inf])
def test_it_steps_as_after_torchs_clipping_and_leaves_the_gradients(flags, limit):
    def groups(params):
        return [{"params": params[:2]}, {"params": params[2:], "lr": 0.02}]

    ours = make("AdamW", groups(float32_params()), eps=0.1, max_grad_norm=limit, **flags)
    theirs = make(torch.optim.AdamW, groups(float32_params()), eps=0.1)
    assert ours.grad_norm is None
    for step, idle in enumerate([(), (), (), (1,), (0, 1, 2), ()]):
        for optimizer in (ours, theirs):
            set_grads(params_of(optimizer), step)
            for i in idle:
                params_of(optimizer)[i].grad = None
        ours.step()
        torch.testing.assert_close(*([x.grad for x in params_of(y)] for y in (ours, theirs)), rtol=0, atol=0)
        torch.testing.assert_close(ours.grad_norm, torch.nn.utils.clip_grad_norm_(params_of(theirs), limit))
        theirs.step()
        torch.testing.assert_close(snapshot(ours), snapshot(theirs))


@each_way
@pytest.mark.parametrize("earlier", [0, 3])
@pytest.mark.parametrize("bad", [math.inf, math.nan, 3e38])
def test_a_norm_that_is_not_finite_changes_nothing(flags, earlier, bad):
    """With 3e38 every gradient is finite, and only their norm is beyond float32."""
    optimizer, twin = (run(make("AdamW", float32_params(), max_grad_norm=1, **flags), earlier) for _ in "ab")
    set_grads(params := params_of(optimizer), 9)
    params[1].grad[-2:] = bad
    optimizer.step()
    assert not optimizer.grad_norm.isfinite()
    assert len(optimizer.state) == len(twin.state)
    assert_same_bits(snapshot(optimizer), snapshot(twin))
    assert_same_bits(snapshot(run(optimizer, 2)), snapshot(run(twin, 2)))
    assert optimizer.grad_norm.isfinite()


@pytest.mark.parametrize("flags", [{}, {"fused": True}, {"capturable": True}])
def test_a_skipped_step_converts_no_state(flags):
    optimizer = run(make("Lamb", new_params(), **FORMATS["8bit+kahan"], **flags), 2)
    for state_format in ("8bit", "float32"):
        optimizer.param_groups[0]["state_format"] = state_format
        before = snapshot(optimizer), options_of(optimizer)
        params_of(optimizer)[0].grad[0, 0] = math.nan
        optimizer.step()
        assert_same_bits(snapshot(optimizer), before[0])
        assert options_of(optimizer) == before[1]


@each_way
@pytest.mark.parametrize("size", [1e30, 1e-30, 0.0])
def test_squares_beyond_float32_give_the_right_norm(flags, size, param):
    weight = param(0.0, size, size=(4,))
    optimizer = make("AdamW", [weight], max_grad_norm=1.0, **flags)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(2 * size, abs=0, rel=1e-6)
    assert optimizer.state[weight]["exp_avg"][0].item() == pytest.approx(
        0.1 * min(size, 0.5), abs=0, rel=1e-5
    )


@each_way
def test_a_step_without_gradients_has_a_norm_of_zero(flags):
    optimizer = make("AdamW", params := float32_params(), max_grad_norm=1.0, **flags)
    for with_gradient in ([], params[-1:], []):  # The last has no elements.
        optimizer.zero_grad()
        set_grads(with_gradient, 0)
        optimizer.step()
        assert optimizer.grad_norm == 0


@pytest.mark.parametrize("flags", FLAGS.values(), ids=FLAGS)
def test_each_group_has_its_own_limit_on_the_one_norm(flags, param):
    weights = [param([0.0], [x]) for x in (2.0, 3.0, 6.0)]
    groups = [{"params": [x], "max_grad_norm": y} for x, y in zip(weights, (0.7, None, 3.5), strict=True)]
    optimizer = optim.SGD(groups, lr=1.0, **flags)
    optimizer.step()
    torch.testing.assert_close(torch.cat(weights), torch.tensor([-0.2, -3.0, -3.0]))
    optimizer.param_groups[0]["max_grad_norm"] = 7.0
    optimizer.step()
    torch.testing.assert_close(torch.cat(weights), torch.tensor([-2.2, -6.0, -6.0]))


@pytest.mark.parametrize(
    "flags", [{}, {"foreach": True}, pytest.param({"fused": True}, marks=pytest.mark.deep)]
)
def test_the_norm_is_over_every_kind_of_gradient(flags):
    dtypes = [torch.float32, torch.float16, torch.complex64, torch.float64, torch.bfloat16, torch.float32]
    params = [new_params(dtype, [(5, 3)])[0] for dtype in dtypes]
    params[4].grad_dtype = torch.float32
    set_grads(params, 0)
    params[0].grad, params[2].grad = params[0].grad.T.contiguous().T, params[2].grad.conj()
    params[5].grad = torch.sparse_coo_tensor([[1, 3, 1]], torch.randn(3, 3), (5, 3), check_invariants=True)
    optimizer = optim.SGD(params, lr=1.0, max_grad_norm=1.0, **flags)
    before = params[5].clone()
    optimizer.step()
    norm = torch.cat([x.grad.to_dense().to(torch.complex128) for x in params]).norm()
    torch.testing.assert_close(optimizer.grad_norm, norm)
    torch.testing.assert_close(params[5], before - params[5].grad.to_dense() / norm.item())


@pytest.mark.parametrize("flags", [{}, {"fused": True}, {"fused": True, "capturable": True}])
def test_under_a_scaler_it_clips_the_unscaled_gradients(flags):
    scaled, plain = (make("AdamW", float32_params(), max_grad_norm=1.0, **flags) for _ in "ab")
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step, overflows in enumerate([True, False, False, True, False]):
        set_grads(params := params_of(scaled), step)
        for param in params:
            param.grad = scaler.scale(param.grad) * (math.inf if overflows else 1)
        scaler.step(scaled)
        scaler.update()
        if not overflows:
            assert scaled.grad_norm is not None
            assert scaled.grad_norm == run(plain, [step]).grad_norm
        elif flags:  # Otherwise the scaler does not call step().
            assert not scaled.grad_norm.isfinite()
        assert_same_bits(snapshot(scaled), snapshot(plain))


@pytest.mark.parametrize("limit", [0.5, 100.0])
def test_derivatives_go_through_the_norm(limit):
    def stepped(*grads):
        params = new_params(torch.float64, [(3,), (2,)])
        optimizer = optim.SGD(params, lr=0.1, momentum=0.5, max_grad_norm=limit, differentiable=True)
        for _ in range(2):
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad * 1
            optimizer.step()
        return torch.cat(params)

    for size in (1.0, 0.0):
        grads = [(size * torch.randn(n, dtype=torch.float64)).requires_grad_() for n in (3, 2)]
        assert torch.autograd.gradcheck(stepped, grads)


@pytest.mark.parametrize("limit", [0, -1, False, -math.inf])
def test_other_libraries_ways_to_turn_clipping_off_are_pointed_to_none(limit):
    with pytest.raises(ValueError, match=r"above 0\. For no clipping, pass None"):
        make("SGD", new_params(), max_grad_norm=limit)


@pytest.mark.parametrize("limit", [0, -1.0, math.nan, "1", torch.ones(2)])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises((ValueError, TypeError), match="max_grad_norm"):
        make("SGD", new_params(), max_grad_norm=limit)
    optimizer = run(make("SGD", new_params(), max_grad_norm=1.0), 2)
    before, optimizer.param_groups[0]["max_grad_norm"] = snapshot(optimizer), limit
    with pytest.raises((ValueError, TypeError), match="max_grad_norm"):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


def test_a_checkpoints_limit_counts_if_it_has_one():
    optimizer = make("AdamW", new_params(), max_grad_norm=2.0)
    optimizer.load_state_dict(torch.optim.AdamW(new_params()).state_dict())
    assert optimizer.param_groups[0]["max_grad_norm"] == 2.0
    optimizer.load_state_dict(make("AdamW", new_params(), max_grad_norm=3.0).state_dict())
    assert optimizer.param_groups[0]["max_grad_norm"] == 3.0


def test_a_norm_that_was_kept_stays_as_it_was():
    optimizer = make("AdamW", float32_params(), max_grad_norm=1.0, fused=True)
    norms = [run(optimizer, [step]).grad_norm for step in range(4)]
    assert len({x.item() for x in norms}) == 4
