"""Inputs on which released optimizers go wrong, each with its right value.

Every case runs on all of truestep's back ends, and on the path of torch 2.13 that has the fault, where it
must fail. That shows that the case can.
"""

import copy
import math

import pytest
import torch

from truestep.verify.optim.subject import Subject

# With these options, a first step moves an element by exactly -0.5 * sign(gradient).
UNIT_STEP = {
    "SGD": {"lr": 0.5},
    "Adagrad": {"lr": 0.5, "eps": 1e-20},
    "Adam": {"lr": 0.5, "eps": 1e-20, "betas": (0.0, 0.0)},
    "AdamW": {"lr": 0.5, "eps": 1e-20, "betas": (0.0, 0.0), "weight_decay": 0},
}


def half_precision_fills_a_vector(build, param):
    for dtype in (torch.bfloat16, torch.float16):
        build("SGD", [weight := param(size=(64,), dtype=dtype)], lr=0.5).step()
        assert weight.tolist() == [0.5] * 64


def scaler_skips_the_first_step(build, param):
    weight = param(0.0, None, size=(64,))
    optimizer = build("SGD", [weight], lr=0.5, momentum=0.9, dampening=0.5)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    for gradient, expected in ((math.inf, 0.0), (1.0, -0.5)):
        weight.grad = scaler.scale(torch.full((64,), gradient))
        scaler.step(optimizer)
        scaler.update()
        assert weight.tolist() == [expected] * 64


def transposed_gradient(build, param):
    for name, options in UNIT_STEP.items():
        weight = param(torch.zeros(2, 2), torch.tensor([[0.0, 1.0], [0.0, 0.0]]).t())
        build(name, [weight], **options).step()
        assert weight.tolist() == [[0, 0], [-0.5, 0]]


def strided_parameter(build, param):
    for name, options in UNIT_STEP.items():
        memory = torch.zeros(6)
        build(name, [param(memory[::2])], **options).step()
        assert memory.tolist() == [-0.5, 0, -0.5, 0, -0.5, 0]


def resumed_into_channels_last(build, param):
    plain = param(torch.randn(2, 4, 2, 2), torch.randn(2, 4, 2, 2))
    first = build("AdamW", [plain], lr=0.1)
    first.step()
    moved = param(*(x.contiguous(memory_format=torch.channels_last) for x in (plain, plain.grad)))
    second = build("AdamW", [moved], lr=0.1)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    first.step()
    second.step()
    assert torch.equal(plain, moved)


def late_first_gradient(build, param):
    early, late = param(0.0), param(0.0, None)
    optimizer = build("SGD", [early, late], lr=1, momentum=0.5)
    optimizer.step()
    late.grad = torch.ones(3)
    optimizer.step()
    assert (early[0], late[0]) == (-2.5, -1)


def nesterov_leaves_the_gradient(build, param):
    build("SGD", [weight := param()], lr=0.5, momentum=0.5, nesterov=True).step()
    assert (weight[0], weight.grad[0]) == (0.25, 1)


def a_groups_own_accumulator(build, param):
    weight = param(0.0)
    build("Adagrad", [{"params": [weight], "initial_accumulator_value": 3}], lr=1).step()
    assert weight.tolist() == [-0.5] * 3


def zero_gradient_in_float16(build, param):
    for name in ("Adam", "Adagrad", "Adadelta"):
        build(name, [weight := param(1.0, 0.0, dtype=torch.float16)]).step()
        assert weight.tolist() == [1.0] * 3


def an_empty_tensor_ends_no_launch(build, param):
    params = [param(), param(size=(0,)), param(size=(1025,))]
    build("SGD", params, lr=1).step()
    assert not torch.cat(params).any()


def mixed_dtypes_decay_once(build, param):
    params = [param(8.0, 0.0, dtype=dtype) for dtype in (torch.bfloat16, torch.float32)]
    build("AdamW", params, lr=1, weight_decay=0.5).step()
    assert [x.tolist() for x in params] == [[4.0] * 3] * 2


def complex_is_two_reals(build, param):
    for dtype in (torch.complex32, torch.complex64, torch.complex128):
        build("Adagrad", [weight := param(0j, 3 - 4j, dtype=dtype)], **UNIT_STEP["Adagrad"]).step()
        assert torch.view_as_real(weight).tolist() == [[-0.5, 0.5]] * 3


def a_group_added_later(build, param):
    for name, options in UNIT_STEP.items():
        optimizer = build(name, [param()], **options)
        optimizer.step()
        optimizer.add_param_group({"params": [added := param(0.0)], "lr": 2})
        optimizer.step()
        assert added.tolist() == [-2.0] * 3


def decay_and_update_are_rounded_together(build, param):
    # Each is 3/8 of bfloat16's spacing below 2, and would vanish if it were rounded alone.
    weight = param(2.0, dtype=torch.bfloat16)
    build("AdamW", [weight], lr=3 * 2**-10, weight_decay=0.5).step()
    assert weight.tolist() == [2 - 2**-7] * 3


def _derivative(build, name, gradients, **options):
    gradients = torch.tensor(gradients, dtype=torch.float64, requires_grad=True)
    weight = torch.ones((), dtype=torch.float64, requires_grad=True).clone()
    optimizer = build(name, [weight], **options)
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()
    return torch.autograd.grad(weight, gradients, materialize_grads=True)[0].tolist()


def derivative_through_the_first_momentum(build, param):
    assert _derivative(build, "SGD", [1.0], lr=0.1, momentum=0.9) == [-0.1]


def derivative_through_amsgrad(build, param):
    # The second step divides by the first gradient's size: the sum of the two is -1 - g2 / g1.
    options = {"lr": 1, "betas": (0.0, 0.0), "eps": 0, "amsgrad": True}
    assert _derivative(build, "Adam", [2.0, 1.0], **options) == [0.25, -0.5]


def derivative_at_a_zero_gradient(build, param):
    assert _derivative(build, "Adam", [0.0], lr=1, betas=(0.5, 0.75), eps=0.25) == [-4]


TORCH_FAULTS = [
    (half_precision_fills_a_vector, "fused-cpu", "whole vectors of half precision do not move"),
    (scaler_skips_the_first_step, "fused-cpu", "the momentum is left uninitialised"),
    (transposed_gradient, "fused-cpu", "strides are ignored"),
    (strided_parameter, "fused-cpu", "strides are ignored"),
    (resumed_into_channels_last, "fused-cpu", "the state keeps the checkpoint's layout"),
    (late_first_gradient, "fused-cpu", "raises TypeError"),
    (nesterov_leaves_the_gradient, "foreach", "the momentum is added to .grad"),
    (a_groups_own_accumulator, "loop", "the constructor's value is used"),
    (zero_gradient_in_float16, "loop", "eps underflows"),
    (decay_and_update_are_rounded_together, "loop", "each operation is rounded"),
    (derivative_through_the_first_momentum, "differentiable", "the first buffer is detached"),
    (derivative_through_amsgrad, "differentiable", "raises RuntimeError"),
    (derivative_at_a_zero_gradient, "differentiable", "the root's slope makes NaN"),
]
DERIVATIVES = [case for case, path, _ in TORCH_FAULTS if path == "differentiable"]
VALUES = [
    *(case for case, path, _ in TORCH_FAULTS if path != "differentiable"),
    an_empty_tensor_ends_no_launch,
    mixed_dtypes_decay_once,
    complex_is_two_reals,
    a_group_added_later,
]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("case", VALUES)
def test_the_value_is_right(case, build, param):
    case(build, param)


@pytest.mark.parametrize("backend", ["differentiable"])
@pytest.mark.parametrize("case", DERIVATIVES)
def test_the_derivative_is_right(case, build, param):
    case(build, param)


@pytest.mark.skipif(
    not torch.__version__.startswith("2.13.") or "AVX" not in torch.backends.cpu.get_cpu_capability(),
    reason="the faults were recorded with torch 2.13 on x86",
)
@pytest.mark.parametrize(
    ("case", "path"),
    [
        pytest.param(
            case, path, marks=pytest.mark.xfail(reason=why, raises=(AssertionError, RuntimeError, TypeError))
        )
        for case, path, why in TORCH_FAULTS
    ],
)
def test_torch_has_the_fault(case, path, entries, param):
    case(
        lambda name, params, **options: Subject(entries[name], path, peer=True).build(params, options), param
    )
