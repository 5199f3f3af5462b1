"""The storage formats keep their promises, and the C kernel makes the bits of the torch operations."""

import math
import platform
import shutil

import pytest
import torch

from truestep.impl import optim
from truestep.impl.compiler import encodings
from truestep.impl.compiler.encodings import BLOCK

OTHER_COMPILERS = ["cc -mno-avx", pytest.param("cc -mno-avx -DREGISTER_BYTES=64", marks=pytest.mark.deep)]
COMPILERS = ["cc", *(OTHER_COMPILERS if platform.machine() == "x86_64" else [])]
COMPILERS += [pytest.param(x, marks=pytest.mark.deep) for x in ("clang", "clang-14") if shutil.which(x)]
SPECIAL = [
    0.0,
    -0.0,
    math.inf,
    -math.inf,
    math.nan,
    -math.nan,
    1e-45,
    -1e-41,
    2.0**-126,
    2.0**126,
    -3e38,
    65520,
]


def blocks(seed, *, special=False):
    """Of every size and spread, with and without signs and zeros."""
    generator = torch.Generator().manual_seed(seed)
    draw = lambda *shape: torch.rand(shape, generator=generator, dtype=torch.float64)  # noqa: E731
    top, spread = 270 * draw(600, 1) - 145, 45 * draw(600, 1) ** 3
    top[:300] = top[:300] / 8
    values = (2 ** (top - spread * draw(600, BLOCK))).float()
    values = torch.where(draw(600, BLOCK) < draw(600, 1) - 0.5, -values, values)
    values[draw(600, BLOCK) < 3 * draw(600, 1) - 2] = 0
    values[:2] = 0
    if special:
        for row in range(1, 500, 7):
            values[row, row % BLOCK] = SPECIAL[row % len(SPECIAL)]
    return values


def round_trip(values, noise):
    return encodings.decode_blocks(*encodings.encode_blocks(values, noise))


def constant_noise(share):
    return torch.tensor(int(share * 2**32)).int()


def test_a_value_goes_to_a_neighbouring_code():
    values = blocks(0)
    down, up = (round_trip(values, constant_noise(x)).double() for x in (0, 1 - 2**-32))
    exponent, flags = encodings.encode_blocks(values, constant_noise(0))[1].double().split(1, 1)
    reach, size = values.double().abs() + 2 ** (exponent - 127), values.double().abs()
    is_raised = (flags < encodings.SIGNED) & (size < 2 ** (exponent - 127 + flags - 23))
    assert (((down.abs() - size <= reach * 2**-23) | is_raised) & (size - up.abs() <= reach * 2**-23)).all()
    assert ((up - down).abs() <= reach * 2 ** (flags % 32 - 23) * (1 + 2**-19)).all()
    assert ((up == 0) | (up.sign() == values.sign())).all()
    assert (up[values == 0] == 0).all()


def test_a_positive_value_among_others_is_never_stored_as_zero():
    values = blocks(1).abs()
    assert torch.equal(round_trip(values, constant_noise(0)) > 0, values > 0)


def test_no_value_within_reach_of_the_largest_is_zeroed_or_doubled():
    values = blocks(2)[:300]
    within = values.abs() > values.abs().amax(1, keepdim=True) * 2**-17
    assert (round_trip(values, constant_noise(0))[within] != 0).all()
    assert (round_trip(values, constant_noise(1 - 2**-32)).abs() <= 2 * values.abs())[within].all()


def test_the_mean_over_all_noise_is_the_value():
    values = torch.randn(8, BLOCK, generator=torch.Generator().manual_seed(0))
    values[4:] **= 2
    shares = (torch.arange(512) + 0.5).double() / 512
    noise = (shares * 2**32).long().int().repeat_interleave(8).unsqueeze(1)
    results = round_trip(values.repeat(512, 1), noise).view(512, 8, BLOCK).double()
    spacing = results[-1].abs() - results[0].abs()
    assert ((results.mean(0) - values).abs() <= spacing.amax(1, keepdim=True) / 512).all()


def test_a_value_that_is_not_finite_is_kept_and_spares_its_block():
    values = torch.linspace(-1, 1, 2 * BLOCK).view(2, BLOCK).abs() * torch.tensor([[-1], [1]])
    damaged = values.clone()
    damaged[:, 10:12] = torch.tensor([[-math.inf, math.nan], [math.inf, math.nan]])
    noise = constant_noise(0.5)
    expected = torch.where(damaged.isfinite(), round_trip(values, noise), damaged)
    torch.testing.assert_close(round_trip(damaged, noise), expected, rtol=0, atol=0, equal_nan=True)


def test_noise_is_uniform_and_independent_between_places_columns_and_steps():
    steps = torch.arange(1.0, 4097).unsqueeze(1)
    noises = [
        encodings.Noise(steps + later, torch.full((4096, 1), block))
        for later, block in ((0, 0), (0, 1), (1, 0))
    ]
    draws = torch.cat([noises[0].of(0), noises[0].of(2), noises[1].of(0), noises[2].of(0)], 1) / 2**32
    error = 6 / math.sqrt(len(steps))  # Six standard errors of a correlation.
    assert draws.mean(0).abs().max() < error / math.sqrt(12)
    assert (draws.T.corrcoef() - torch.eye(4 * BLOCK)).abs().max() < error


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_compensated_parameter_keeps_all_but_the_last_bit_of_float32(dtype):
    values = torch.randn(100, BLOCK, generator=torch.Generator().manual_seed(0)) * 10.0 ** torch.arange(
        -4, 4
    ).repeat(8)
    param, compensation = encodings.encode_compensated(values, dtype)
    assert torch.equal(param, values.to(dtype))
    error = (encodings.decode_compensated(param, compensation) - values).abs()
    assert (error <= values.abs().clamp(min=2**-14) * 2**-23).all()


@optim.from_rule()
def Delayed(param, grad, state, h):
    """Stores the gradient, and shows in the parameter what the last step stored."""
    return {"param": state["kept"], "kept": grad}


@optim.from_rule()
def Assigned(param, grad, state, h):
    """The reverse."""
    return {"kept": param * 1, "param": grad}


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(
    ("cls", "dtype", "options"),
    [
        (Delayed, torch.float32, {"state_format": "8bit"}),
        (Delayed, torch.float32, {"state_format": "bfloat16"}),
        (Assigned, torch.float16, {"state_format": "float32", "rounding": "stochastic"}),
        (Assigned, torch.float16, {"state_format": "float32", "rounding": "kahan"}),
        (Assigned, torch.bfloat16, {"state_format": "float32", "rounding": "kahan"}),
    ],
)
def test_the_c_kernel_makes_the_same_bits(monkeypatch, compiler, cls, dtype, options):
    monkeypatch.setenv("CC", compiler)

    def results(**flags):
        params = [torch.zeros(size, dtype=dtype) for size in (600 * BLOCK - 7, 5, 19 * BLOCK)]
        optimizer, found = cls(params, **options, **flags), []
        for step in range(3):
            values = blocks(step, special=True).flatten()
            for i, param in enumerate(params):
                param.grad_dtype = torch.float32
                param.grad = values[i * BLOCK :][: param.numel()].clone()
            optimizer.step()
            found += [
                {key: x.clone() for key, x in {"param": p, **optimizer.state[p]}.items()} for p in params
            ]
        assert bool(optimizer.kernel_source()) == bool(flags)
        return found

    torch.testing.assert_close(results(fused=True), results(), rtol=0, atol=0, equal_nan=True)
