"""The C conversions that dense and embedding kernels share, with and without the CPU's own instructions."""

import functools
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from truestep.impl.compiler import templates
from truestep.impl.runtime import native

SIXTEEN_LANES = "cc -mno-avx -DREGISTER_BYTES=64"
"""The code of a CPU with AVX-512, without its instructions."""
BF16_MODEL = f"{SIXTEEN_LANES} -D__AVX512BF16__ -D__AVX512DQ__"
NEON = "aarch64-linux-gnu-gcc -static"
X86 = platform.machine() == "x86_64"
DEEP = [pytest.param(x, marks=pytest.mark.deep) for x in ("cc -mno-f16c", SIXTEEN_LANES, NEON)]
COMPILERS = ["cc", *(["cc -mno-avx", BF16_MODEL, *DEEP] if X86 else [])]
MODELS = {
    "vfpclassps $0x20,": """
        subnormal = 0;
        for (int k = 0; k < 16; k++) subnormal |= (!(bits[k] & 0x7f800000) && bits[k] << 9) << k;""",
    "vcvtneps2bf16": """
        for (int k = 0; k < 16; k++) {
            const uint32_t upper = bits[k] >> 16, size = bits[k] & 0x7fffffff;
            if (size < 0x800000) y[k] = upper & 0x8000;
            else if (size > 0x7f800000) y[k] = upper | 0x40;
            else y[k] = upper + ((bits[k] & 0xffff) + (upper & 1) > 0x8000);
        }""",
}
"""What two instructions of AVX-512 do, for the CPUs that lack them."""
PROGRAM = r"""
#include <stdio.h>
#include <string.h>
enum { N = 64 };
/* A pair holds bfloat16's even elements and then its odd ones. */
#define PLACE(k, lane) (EVEN_FIRST ? 2 * lane + k : k * LANES + lane)
#define EACH_LANE for (int k = 0; k < 2; k++) for (int lane = 0; lane < LANES; lane++)
#define ALL(name, from, to, step, ...) \
    if (!strcmp(arguments[1], #name)) while (fread(from, sizeof from, 1, stdin)) { \
        for (int i = 0; i < N; i += step) { __VA_ARGS__; } \
        fwrite(to, sizeof to, 1, stdout); \
    }
int main(int count, char **arguments) {
    stored half[N];
    real full[N];
    Pair x;
    ALL(widen, half, full, LANES, *(vec *)(full + i) = widen(*(stored_vec *)(half + i)))
    ALL(narrow, full, half, LANES, *(stored_vec *)(half + i) = narrow(*(vec *)(full + i)))
    ALL(load_pair, half, full, 2 * LANES,
        x = load_pair(half + i); EACH_LANE full[i + PLACE(k, lane)] = x.of[k][lane])
    ALL(store_pair, full, half, 2 * LANES,
        EACH_LANE x.of[k][lane] = full[i + PLACE(k, lane)]; store_pair(half + i, x))
}
"""
EVERY_HALF = torch.arange(-(2**15), 2**15, dtype=torch.int32)


@pytest.fixture(scope="module", params=COMPILERS)
def convert(request, tmp_path_factory):
    compiler, flags, runner = request.param, native.FLAGS, []
    if compiler == NEON:
        flags, runner = [flag for flag in flags if "native" not in flag], ["qemu-aarch64"]
        if not all(map(shutil.which, [NEON.split()[0], *runner])):
            pytest.skip("It needs Debian's gcc-aarch64-linux-gnu and qemu-user.")

    @functools.cache
    def built(half):
        source = templates.render(Path(templates.__file__).with_name("formats.c.jinja"), half)
        if compiler == BF16_MODEL and half == torch.bfloat16:
            for instruction, model in MODELS.items():
                source, count = re.subn(rf'__asm__\("{re.escape(instruction)}.*', model, source)
                assert count == 1
        path = tmp_path_factory.mktemp("formats") / "convert"
        command = [*compiler.split(), *(flag for flag in flags if flag != "-shared"), "-xc", "-", "-o", path]
        order = f"-DEVEN_FIRST={int(half == torch.bfloat16)}"
        subprocess.run([*command, order], input=source + PROGRAM, text=True, check=True)
        return path

    def call(function, values, dtype):
        command = [*runner, built(values.dtype if dtype == torch.float32 else dtype), function]
        given = values.view(torch.uint8).numpy().tobytes()
        done = subprocess.run(command, input=given, capture_output=True, check=True)
        return torch.frombuffer(bytearray(done.stdout), dtype=dtype)

    return call


def bits(values):
    return values.view(torch.int32) if values.itemsize == 4 else values.view(torch.int16).int() & 0xFFFF


@functools.cache
def around_every_tie():
    """Each sign, exponent and upper mantissa, with lower bits on and beside the ties of both formats."""
    lower = [x + step for x in (0, 0x1000, 0x2000, 0x3000, 0x4000, 0x8000, 0xF000) for step in (-1, 0, 1)]
    words = EVERY_HALF[:, None] << 16 | torch.tensor(lower, dtype=torch.int32) & 0xFFFF
    return words.ravel().view(torch.float32)


@pytest.mark.parametrize("function", ["widen", "load_pair"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_value_widens_exactly(convert, function, dtype):
    values = EVERY_HALF.to(torch.int16).view(dtype)
    if dtype == torch.float16:
        nan = EVERY_HALF & -(2**31) | 0x7FC00000 | (EVERY_HALF & 0x3FF) << 13
    else:
        nan = EVERY_HALF << 16
    expected = torch.where(values.isnan(), nan, bits(values.float()))
    assert torch.equal(bits(convert(function, values, torch.float32)), expected)


@pytest.mark.parametrize("function", ["narrow", "store_pair"])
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
