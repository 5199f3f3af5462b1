"""Formats, clipping and reductions under the modes, tensors and edits that trainers bring."""

import contextlib
import copy

import pytest
import torch
from stored_runs import FLAGS, assert_same_bits, make, new_params, params_of, run, set_grads, snapshot
from torch._subclasses.fake_tensor import FakeTensorMode

from truestep.impl import optim

EVERYTHING = {"state_format": "8bit", "rounding": "kahan", "max_grad_norm": 1.0}
loop_and_kernel = pytest.mark.parametrize("flags", [{}, {"fused": True}], ids=["loop", "fused"])


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    yield
    torch.set_default_dtype(torch.float32)


MODES = {
    "autocast": lambda: torch.autocast("cpu", dtype=torch.float16),
    "inference": torch.inference_mode,
    "float64 by default": lambda: default_dtype(torch.float64),
    "bfloat16 by default": lambda: default_dtype(torch.bfloat16),
    "meta by default": lambda: torch.device("meta"),
}


@pytest.mark.parametrize("flags", [{}, {"fused": True}, {"capturable": True}])
@pytest.mark.parametrize("mode", MODES)
def test_torchs_modes_make_no_difference(mode, flags):
    def trained():
        optimizer = run(make("Lamb", new_params(), **flags), 0)
        optimizer.load_state_dict(copy.deepcopy(checkpoint))
        optimizer.param_groups[0].update(EVERYTHING)
        return [x | {"step": int(x["step"])} for x in snapshot(run(optimizer, 3))]

    checkpoint = run(make("Lamb", new_params(), **flags), 1).state_dict()
    with MODES[mode]():
        actual = trained()
    assert_same_bits(actual, trained())


@pytest.mark.deep
@loop_and_kernel
def test_torch_compile_around_the_step_makes_no_difference(flags):
    compiled, eager = (make("Lamb", new_params(), **EVERYTHING, **flags) for _ in "ab")

    @torch.compile(backend="eager")
    def step():
        compiled.step()
        return compiled.grad_norm * 2

    for i in range(3):
        set_grads(params_of(compiled), i)
        assert step() == run(eager, [i]).grad_norm * 2
    assert_same_bits(snapshot(compiled), snapshot(eager))


@pytest.mark.parametrize("mode", [lambda: torch.device("meta"), FakeTensorMode], ids=["meta", "fake"])
@pytest.mark.parametrize("options", [{}, EVERYTHING])
def test_tensors_without_values_get_the_state_that_real_ones_would(mode, options):
    """As in an estimate of a model's memory."""

    def kinds():
        params = [torch.zeros(shape, dtype=torch.bfloat16) for shape in ((3, 64), (67,))]
        optimizer = optim.Lamb(params, **options)
        for _ in range(2):
            for param in params:
                param.grad = torch.ones_like(param)
            optimizer.step()
        return [{key: (x.shape, x.dtype) for key, x in optimizer.state[param].items()} for param in params]

    with mode():
        without_values = kinds()
    assert without_values == kinds()


@loop_and_kernel
def test_a_tensor_rate_is_followed(flags):
    rate = torch.tensor(0.5)
    with_tensor, with_float = (make("AdamW", new_params(), lr=x, **EVERYTHING, **flags) for x in (rate, 0.5))
    for step in range(3):
        with_float.param_groups[0]["lr"] = rate.mul_(0.5).item()
        assert_same_bits(snapshot(run(with_tensor, [step])), snapshot(run(with_float, [step])))


@pytest.mark.parametrize("flags", [{}, pytest.param({"fused": True}, marks=pytest.mark.deep)])
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128, torch.complex32])
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_complex_parameter_is_stored_as_its_pairs_of_reals(dtype, flags):
    params = new_params(dtype)
    pairs = [torch.view_as_real(x.clone()) for x in params]
    optimizers = [make("Lamb", x, **EVERYTHING, **flags) for x in (params, pairs)]
    for step in range(3):
        set_grads(params, step)
        for param, pair in zip(params, pairs, strict=True):
            pair.grad = torch.view_as_real(param.grad)
        for optimizer in optimizers:
            optimizer.step()
    actual = [x | {"param": torch.view_as_real(x["param"])} for x in snapshot(optimizers[0])]
    assert_same_bits(actual, snapshot(optimizers[1]))


@loop_and_kernel
def test_a_tensor_under_the_rules_key_replaces_the_codes(flags):
    edited = run(make("AdamW", params := new_params(), **EVERYTHING, **flags), 3)
    zeroed = copy.deepcopy(edited)
    edited.state[params[0]]["exp_avg"] = torch.zeros_like(params[0])
    zeroed.state[params_of(zeroed)[0]]["exp_avg_codes"].zero_()
    assert_same_bits(snapshot(run(edited, 2)), snapshot(run(zeroed, 2)))


@loop_and_kernel
def test_state_that_two_parameters_share_is_refused(flags):
    optimizer = run(make("AdamW", params := new_params(shapes=[(5,), (5,)]), **EVERYTHING, **flags), 2)
    first, second = map(optimizer.state.get, params)
    for key in ("exp_avg_codes", "exp_avg_sq_scales", "param_compensation"):
        own, second[key] = second[key], first[key]
        with pytest.raises(optim.StepRefused, match=f"{key!r} of .* shares its memory"):
            optimizer.step()
        second[key] = own


@pytest.mark.parametrize("flags", FLAGS.values(), ids=FLAGS)
def test_autograd_sees_that_a_parameter_was_written(flags):
    params = [x.requires_grad_() for x in new_params()[:2]]
    optimizer = run(make("Lamb", params, **EVERYTHING, **flags), 2)
    losses = [(x * x).sum() for x in params]
    optimizer.step()
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_adagrad_shares_its_8_bit_state_also_after_loading():
    optimizer = make(
        "Adagrad", params := new_params()[:2], state_format="8bit", initial_accumulator_value=0.5
    )
    optimizer.share_memory()
    optimizer.load_state_dict(optimizer.state_dict())
    state = run(optimizer, 2).state[params[0]]
    assert state["sum_codes"].is_shared()
    assert state["sum_scales"].is_shared()


@pytest.mark.parametrize("name", ["Adagrad", optim.SGD])
def test_a_sparse_gradient_steps_as_its_dense_twin(name):
    sparse, dense = (make(name, new_params(shapes=[(6, 40)]), **EVERYTHING) for _ in "ab")
    for step in range(3):
        grad = torch.zeros(6, 40, dtype=torch.bfloat16)
        grad[step : step + 2].normal_()
        params_of(sparse)[0].grad, params_of(dense)[0].grad = grad.to_sparse(1), grad
        sparse.step(), dense.step()
    assert_same_bits(snapshot(sparse), snapshot(dense))
