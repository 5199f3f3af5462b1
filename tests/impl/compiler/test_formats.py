"""The C conversions that dense and embedding kernels share, with and without the CPU's own instructions."""

import ctypes
import functools
import platform
from pathlib import Path

import pytest
import torch

from truestep.impl.compiler import templates
from truestep.impl.errors import KernelUnavailable
from truestep.impl.runtime import native

X86 = platform.machine() == "x86_64"
WITH_FLOAT16_TYPE = "cc -mno-avx -D__ARM_FP16_FORMAT_IEEE"
"""Takes ARM's branch, for which the compiler then converts in software."""
COMPILERS = ["cc", *(["cc -mno-f16c", "cc -mno-avx", WITH_FLOAT16_TYPE] if X86 else [])]
LOOPS = """
void widen_all(const stored *from, real *to, int64_t n) {
    for (int64_t i = 0; i < n; i += LANES) *(vec *)(to + i) = widen(*(const stored_vec *)(from + i));
}
void narrow_all(const real *from, stored *to, int64_t n) {
    for (int64_t i = 0; i < n; i += LANES) *(stored_vec *)(to + i) = narrow(*(const vec *)(from + i));
}
void load_all(const stored *from, real *to, int64_t n) { while (n--) to[n] = load(from[n]); }
void store_all(const real *from, stored *to, int64_t n) { while (n--) to[n] = store(from[n]); }
"""
EVERY_HALF = torch.arange(-(2**15), 2**15, dtype=torch.int32)


@pytest.fixture(params=COMPILERS)
def convert(request, monkeypatch):
    monkeypatch.setenv("CC", request.param)
    if request.param == WITH_FLOAT16_TYPE:
        try:
            native.load("_Float16 x;")
        except KernelUnavailable:
            pytest.skip("This compiler has no _Float16.")

    def call(function, values, dtype):
        half = values.dtype if dtype == torch.float32 else dtype
        source = templates.render(Path(templates.__file__).with_name("formats.c.jinja"), half, lanes=8)
        result = torch.empty_like(values, dtype=dtype)
        pointers = (ctypes.c_void_p(x.data_ptr()) for x in (values, result))
        getattr(native.load(source + LOOPS), f"{function}_all")(*pointers, ctypes.c_int64(len(values)))
        return result

    return call


def bits(values):
    return values.view(torch.int32) if values.itemsize == 4 else values.view(torch.int16).int() & 0xFFFF


@functools.cache
def around_every_tie():
    """Each sign, exponent and upper mantissa, with lower bits on and beside the ties of both formats."""
    lower = [x + step for x in (0, 0x1000, 0x2000, 0x3000, 0x4000, 0x8000, 0xF000) for step in (-1, 0, 1)]
    words = EVERY_HALF[:, None] << 16 | torch.tensor(lower, dtype=torch.int32) & 0xFFFF
    return words.ravel().view(torch.float32)


@pytest.mark.parametrize("function", ["widen", "load"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_value_widens_exactly(convert, function, dtype):
    values = EVERY_HALF.to(torch.int16).view(dtype)
    if dtype == torch.float16:
        nan = EVERY_HALF & -(2**31) | 0x7FC00000 | (EVERY_HALF & 0x3FF) << 13
    else:
        nan = EVERY_HALF << 16
    expected = torch.where(values.isnan(), nan, bits(values.float()))
    assert torch.equal(bits(convert(function, values, torch.float32)), expected)


@pytest.mark.parametrize("function", ["narrow", "store"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_tie_and_its_neighbours_round_to_nearest_even(convert, function, dtype):
    values = around_every_tie()
    upper = bits(values) >> 16 & 0xFFFF
    if dtype == torch.float16:
        nan = upper & 0x8000 | 0x7E00 | bits(values) >> 13 & 0x3FF
    elif function == "narrow":
        nan = upper | 0x40
    else:  # It is given only NaNs that bfloat16 can hold.
        values, nan = torch.where(values.isnan(), (upper << 16).view(torch.float32), values), upper
    expected = torch.where(values.isnan(), nan, bits(values.to(dtype)))
    assert torch.equal(bits(convert(function, values, dtype)), expected)
