"""Ordinary Triton kernels through the real compiler: they give torch's values, and raise no alarm."""

import os

import pytest
import torch

from truestep.verify import ptx

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
libdevice = pytest.importorskip("triton.language.extra.libdevice")

deep = pytest.mark.deep
HALVES = [torch.float16, torch.bfloat16]


@triton.jit
def in_place(x, n, F: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, F(tl.load(x + at, mask=at < n, other=1)), mask=at < n)


@triton.jit
def of_triton(x):
    return tl.exp(x) + tl.log(x) + tl.sqrt(x) + tl.rsqrt(x) + tl.sigmoid(x) + tl.erf(x) + tl.floor(3 * x) % 2


@triton.jit
def of_libdevice(x):
    waves = tl.sin(x * 1048576) + tl.cos(x)  # The first takes the slow path, with its table and its stack.
    return waves + libdevice.pow(x, x) + libdevice.tanh(x) + libdevice.log1p(x) + libdevice.atan2(x, 1 - x)


@triton.jit
def of_rounding(x):
    whole = (
        libdevice.rint(9 * x) + libdevice.llrint(5 * x) + libdevice.round(x) + libdevice.fmod(x, x * 0 + 0.25)
    )
    return whole + libdevice.copysign(x, -x) + libdevice.expm1(x) + libdevice.cbrt(x) + libdevice.isnan(x)


FUNCTIONS = {
    of_triton: lambda x: (
        x.exp() + x.log() + x.sqrt() + x.rsqrt() + x.sigmoid() + x.erf() + (3 * x).floor() % 2
    ),
    of_libdevice: lambda x: (x * 1048576).sin() + x.cos() + x**x + x.tanh() + x.log1p() + x.atan2(1 - x),
    of_rounding: lambda x: (
        (9 * x).round() + (5 * x).round() + x.round() + x % 0.25 - x + x.expm1() + x ** (1 / 3)
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=deep)])
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda x: x.__name__)
def test_mathematical_functions(emulated, function, dtype):
    x = torch.rand(100, dtype=dtype) * 2 + 0.1
    right = FUNCTIONS[function](x)
    emulated(in_place, 4, x, len(x), function, 32)  # Three of its four warps are spare.
    if function is of_triton and dtype == torch.float64:  # Its rsqrt is approximate.
        x, right = x.float(), right.float()
    torch.testing.assert_close(x, right)


@triton.jit
def of_halves(x):
    return tl.maximum(tl.abs(x * x - x), -x) + tl.where(x > 1, x, -x)


@pytest.mark.parametrize("dtype", HALVES)
def test_packed_half_precision(emulated, dtype):
    x = torch.randn(1024).to(dtype)
    right = torch.maximum((x * x - x).abs(), -x) + torch.where(x > 1, x, -x)
    emulated(in_place, 1, x, len(x), of_halves, 1024, enable_fp_fusion=False)
    assert x.equal(right)


@triton.jit
def convert(x, y, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at).to(y.dtype.element_ty))


FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]


@deep
@pytest.mark.parametrize("wide", [torch.float32, *HALVES])
@pytest.mark.parametrize("narrow", [torch.int8, torch.uint8, torch.int64, torch.float64, *HALVES, *FLOAT8])
def test_conversions(emulated, wide, narrow):
    x = (torch.rand(1024) ** 4 * 127).to(wide)
    y, back = torch.empty_like(x, dtype=narrow), torch.empty_like(x)
    emulated(convert, 1, x, y, len(x))
    emulated(convert, 1, y, back, len(x))
    assert y.double().equal(x.to(narrow).double())
    assert back.equal(y.to(wide))


@triton.jit
def of_tile(x, rows, columns, flipped, M: tl.constexpr, N: tl.constexpr):
    i, j = tl.arange(0, M), tl.arange(0, N)
    tile = tl.load(x + i[:, None] * N + j[None, :])
    tl.store(rows + i, tl.sum(tile, 1) + tl.argmax(tile, 1) + tl.min(tile))
    tl.store(columns + j, tl.cumsum(tl.max(tile, 0), 0))
    tl.store(flipped + j[:, None] * M + i[None, :], tl.trans(tile))
    tl.store(x + i[:, None] * N + j[None, :], tile - tl.max(tile, 1)[:, None])


@pytest.mark.parametrize(
    ("shape", "dtype", "warps"),
    [
        ((32, 64), torch.float32, 4),
        *(
            pytest.param(shape, dtype, warps, marks=deep)
            for shape, warps in [((2, 4), 4), ((4, 256), 8), ((64, 64), 4), ((128, 2), 1)]
            for dtype in (torch.float64, torch.float16, torch.int32, torch.int8)
        ),
    ],
)
def test_reductions_scans_and_changes_of_layout(emulated, shape, dtype, warps):
    x = torch.randint(-3, 4, shape).to(dtype)
    given, rows, columns, flipped = (
        x.clone(),
        torch.empty(shape[0]),
        torch.empty(shape[1]),
        x.T.contiguous() * 0,
    )
    emulated(of_tile, 1, given, rows, columns, flipped, *shape, num_warps=warps)
    assert rows.equal((x.sum(1) + x.argmax(1) + x.min()).float())
    assert columns.equal(x.amax(0).cumsum(0).float())
    assert flipped.equal(x.T)
    assert given.equal(x - x.amax(1, keepdim=True))


@triton.jit
def welford(mean, squares, count, other_mean, other_squares, other_count):
    gap, share = other_mean - mean, other_count / (count + other_count)
    return mean + gap * share, squares + other_squares + gap * gap * count * share, count + other_count


@triton.jit
def standardise(x, means, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(x + at)
    mean, squares, count = tl.reduce((row, row * 0, row * 0 + 1), 0, welford)
    tl.store(means + tl.program_id(0), mean)
    tl.store(x + at, (row - mean) * tl.rsqrt(squares / count))


@pytest.mark.parametrize("size", [64, *(pytest.param(x, marks=deep) for x in (8, 32, 1024))])
def test_a_reduction_that_rounds_differently_in_each_lane(emulated, size):
    x = torch.randn(3, size)
    emulated(standardise, 3, given := x.clone(), means := torch.empty(3), size)
    torch.testing.assert_close((given, means), (torch.layer_norm(x, [size], eps=0), x.mean(1)))


@triton.jit
def of_order(x, ordered, counts, uniform, normal, seed):
    at = tl.arange(0, 512)
    tl.store(ordered + at, tl.sort(tl.load(x + at)))
    tl.store(counts + tl.arange(0, 16), tl.histogram(tl.load(x + at), 16))
    tl.store(uniform + at, tl.randint(seed, at))
    tl.store(normal + at, tl.randn(seed, at) + tl.rand(seed + 1, at))


@deep
def test_sorting_counting_and_random_numbers(emulated):
    x, normal = torch.randint(16, (512,), dtype=torch.int32), torch.empty(512)
    ordered, counts, uniform = torch.empty_like(x), x[:16].clone(), torch.empty_like(x)
    emulated(of_order, 1, x, ordered, counts, uniform, normal, 0)
    assert ordered.equal(x.sort().values)
    assert counts.tolist() == x.bincount().tolist()
    assert uniform[0] == 0x6627E8D5  # Philox's first word for a key and a counter of zero.
    assert (round(normal.mean().item() * 2), round(normal.std().item())) == (1, 1)


@triton.jit
def accumulate(x, each, total, largest, n):
    at = tl.arange(0, 256)
    sums = tl.zeros([256], tl.float32)
    for start in tl.range(tl.program_id(0) * 256, n, tl.num_programs(0) * 256, num_stages=3):
        sums += tl.load(x + start + at, mask=start + at < n, other=0)
    tl.atomic_add(each + at, sums.to(each.dtype.element_ty))
    tl.atomic_add(total, tl.sum(sums))
    tl.atomic_max(largest, tl.max(sums))


@pytest.mark.parametrize("dtype", [torch.float32, *(pytest.param(x, marks=deep) for x in HALVES)])
def test_atomics_after_a_pipelined_loop(emulated, dtype):
    x, each, (total, largest) = (
        torch.randint(-9, 9, (8, 2, 256)).float(),
        torch.zeros(256, dtype=dtype),
        torch.zeros(2),
    )
    emulated(accumulate, 2, x, each, total, largest, x.numel())
    assert each.float().equal(x.sum((0, 1)))
    assert (total, largest) == (x.sum(), x.sum(0).max())


@triton.jit
def last_block_sums(x, partials, ticket, total, TICKET: tl.constexpr):
    block = tl.program_id(0)
    tl.store(partials + block, tl.sum(tl.load(x + block * 256 + tl.arange(0, 256))))
    if (tl.atomic_add(ticket, 1) if TICKET else block) == tl.num_programs(0) - 1:
        tl.store(total, tl.sum(tl.load(partials + tl.arange(0, 8))))
        tl.store(ticket, 0)


@triton.jit
def sum_under_a_lock(x, sums, lock):
    at = tl.arange(0, 256)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(sums + at, tl.load(sums + at) + tl.load(x + tl.program_id(0) * 256 + at))
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@triton.jit
def centre_after_waiting(x, total, arrived):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.atomic_add(total, tl.sum(tl.load(x + at)))
    tl.atomic_add(arrived, 1)
    while tl.atomic_add(arrived, 0) < tl.num_programs(0):
        pass
    tl.store(x + at, tl.load(x + at) - tl.load(total))


def test_blocks_may_order_themselves_with_atomics(emulated):
    x, total, word = torch.randint(9, (8, 256)).float(), torch.zeros(()), torch.zeros((), dtype=torch.int32)
    emulated(last_block_sums, 8, x, torch.zeros(8), word, total, True)
    assert total == x.sum()
    with pytest.raises(
        ptx.KernelFault, match=r"race between blocks at test_triton.py:\d+ \(`tl.store\(total"
    ):
        emulated(last_block_sums, 8, x, torch.zeros(8), word, total, False)
    emulated(sum_under_a_lock, 8, x, sums := torch.zeros(256), word)
    assert sums.equal(x.sum(0))
    emulated(centre_after_waiting, 8, centred := x.clone(), total.zero_(), word)
    assert centred.equal(x - x.sum())


@triton.jit
def with_arguments(out, pair, wide: tl.float64, flag, large, nothing):
    at = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * 2 + tl.program_id(0)
    tl.device_assert(large > 0, "large is positive")
    tl.store(out + at, tl.where(flag, wide, 0) + tl.load(pair[0]) * pair[1] + large + at)


def test_every_kind_of_argument_and_three_dimensions_of_blocks(emulated):
    out, pair = torch.zeros(24, dtype=torch.float64), (torch.tensor(3.0), 0.5)
    emulated(
        with_arguments, (2, 3, 4), out, pair, 0.1, True, 2**40, None, debug=True, sanitize_overflow=False
    )
    assert out.tolist() == [0.1 + 1.5 + 2**40 + i for i in range(24)]
    with pytest.raises(ptx.KernelFault, match=r"fails an assertion at .*large is positive"):
        emulated(with_arguments, 1, out, pair, 0.1, True, -(2**40), None, debug=True, sanitize_overflow=False)


@triton.jit
def square(x):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(x + at, tl.dot(tl.load(x + at), tl.load(x + at)))


def test_an_error_that_the_caller_swallows_still_comes_out_and_the_process_is_as_before():
    before = dict(os.environ), torch.cuda.synchronize, triton.runtime.driver._active

    def step():
        with ptx.emulating(), torch.cuda.device(torch.device("cpu")):
            torch.cuda.synchronize()
            try:
                square[(1,)](torch.ones(16, 16))
            except RuntimeError:
                return

    with pytest.raises(ptx.NotEmulated, match=r"instruction mma\.sync.*\(test_triton.py:\d+\)"):
        step()
    assert (dict(os.environ), torch.cuda.synchronize, triton.runtime.driver._active) == before
