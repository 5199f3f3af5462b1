"""The kernels' own exp, log, powers and the like: near the true value, and the same bits everywhere."""

import numpy as np
import pytest
import torch

from truestep.impl import optim
from truestep.impl.compiler.elementary import ARITY
from truestep.impl.compiler.elementary_code import IN_TORCH
from truestep.impl.runtime import triton_runtime

TRUE = {"sigmoid": lambda x: 1 / (1 + np.exp(-x)), "round": np.rint, "pow": np.power, "atan2": np.arctan2}
EXACT = ("floor", "ceil", "trunc", "round", "copysign")
UNITS = 3
"""What docs/own-rule.md promises."""
NEAREST_TO_A_QUARTER_TURN = [16367173 * 2.0**72, 6381956970095103 * 2.0**797]
"""Among all of float32 and of float64."""


@pytest.fixture(autouse=True)
def _any_value_may_come_out():
    with np.errstate(all="ignore"):
        yield


def arguments(dtype, count):
    """Pairs of every size, of ordinary sizes, with powers all over the range, and of special values."""
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    special = [0, 0.5, 1, 1.5, 2, 3, np.pi, 1 + limits.eps, 1 - limits.epsneg, 1 / limits.eps + 1, np.inf]
    special += [limits.max, np.log(limits.max), limits.tiny, limits.smallest_subnormal]
    special = np.array([*special, *NEAREST_TO_A_QUARTER_TURN], dtype)
    grid = [x.ravel() for x in np.meshgrid(*[np.r_[special, -special, np.nan]] * 2)]
    anything = rng.integers(0, 256, (2, count * limits.bits // 8), dtype=np.uint8).view(dtype)
    anything[np.isnan(anything)] = np.nan
    ordinary = rng.normal(size=(2, count)) * 10 ** rng.uniform(-3, 3, (2, count))
    bases = rng.uniform(0.5, 2, count)
    powers = [bases, rng.uniform(-1.1, 1.1, count) * np.log(limits.max) / np.log(bases)]
    return np.concatenate([grid, anything, ordinary, powers], axis=1).astype(dtype)


def assert_same_bits(found, expected, name):
    """Of a NaN, any will do."""
    found, expected = (np.where(np.isnan(x), np.nan, x) for x in (np.asarray(found), np.asarray(expected)))
    np.testing.assert_array_equal(found, expected, err_msg=name)
    np.testing.assert_array_equal(np.signbit(found), np.signbit(expected), err_msg=name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("op", ARITY)
def test_it_is_near_the_true_value(op, dtype):
    if np.finfo(np.longdouble).nmant < np.finfo(dtype).nmant + 8:
        pytest.skip("This machine has no wider type to compare with.")
    args = arguments(dtype, 4000)[: ARITY[op]]
    found = IN_TORCH[op](*torch.from_numpy(args)).numpy()
    true = (TRUE.get(op) or getattr(np, op))(*args.astype(np.longdouble))
    rounded = true.astype(dtype)
    exact = ~np.isfinite(rounded) | (true == 0) | (op in EXACT)
    assert_same_bits(found[exact], rounded[exact], op)
    unit = np.spacing(np.minimum(abs(rounded), np.finfo(dtype).max / 2))
    assert (abs(found - true) / unit)[~exact].max(initial=0) <= UNITS


@optim.from_rule(scale=1.5)
def Everything(param, grad, state, h):
    new = {op: getattr(torch, op)(*(param, grad)[:count]) for op, count in ARITY.items()}
    return {**new, "param": param, "of_number": h.scale**param, "to_number": param**h.scale}


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.deep)])
@pytest.mark.parametrize(
    "kernel", ["c", *(pytest.param(x, marks=pytest.mark.deep) for x in ("interpreted", "emulated"))]
)
def test_a_kernel_has_the_same_bits(kernel, dtype, param, monkeypatch):
    if kernel != "c":
        pytest.importorskip("triton")
        pytest.importorskip("truestep.verify.ptx")
    if kernel == "interpreted":
        monkeypatch.setattr(triton_runtime, "emulator", None)
    x, y = torch.from_numpy(arguments(dtype, 300))
    optimizer = Everything([weight := param(x.clone(), y)], **{"fused" if kernel == "c" else "triton": True})
    optimizer.step()
    expected = {op: IN_TORCH[op](*(x, y)[:count]) for op, count in ARITY.items()}
    scale = torch.full_like(x, 1.5)
    expected |= {"of_number": IN_TORCH["pow"](scale, x), "to_number": IN_TORCH["pow"](x, scale)}
    for key, values in expected.items():
        assert_same_bits(optimizer.state[weight][key], values, key)


@optim.from_rule(lr=0.1, power=0.25)
def Partial(param, grad, state, h):
    second = state["second"].lerp(grad * grad, 0.1)
    return {"second": second, "param": param - h.lr * torch.atan2(grad.tanh(), second**h.power)}


@pytest.mark.parametrize("flag", ["foreach", "capturable", pytest.param("triton", marks=pytest.mark.deep)])
def test_with_a_format_every_back_end_has_the_kernels_bits(flag, param):
    start, grad = torch.randn(2, 1000)
    weights = [param(start.clone(), grad) for _ in range(2)]
    for weight, chosen in zip(weights, ["fused", flag], strict=True):
        optimizer = Partial([weight], state_format="8bit", **{chosen: True})
        optimizer.step()
        optimizer.step()
    assert torch.equal(*weights)
    assert (weights[0] != start).all()


def test_a_root_of_zero_has_a_finite_derivative():
    grad = torch.tensor([0.0, 2.0], requires_grad=True)
    rule = optim.from_rule(power=0.25)(lambda p, g, state, h: {"param": p - g / ((g * g) ** h.power + 1)})
    weight = torch.zeros(2, requires_grad=True).clone()
    weight.grad = grad.clone()
    rule([weight], differentiable=True).step()
    root = 2**0.5
    slope = torch.tensor([-1, -(root / 2 + 1) / (root + 1) ** 2])
    torch.testing.assert_close(torch.autograd.grad(weight.sum(), grad)[0], slope)
