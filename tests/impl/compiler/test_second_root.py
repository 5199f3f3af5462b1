"""The root by multiplying has the bits of the CPU's own, on whichever vectors this CPU has."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from truestep.impl.compiler import templates
from truestep.impl.runtime import native

PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
int main(int count, char **arguments) {
    const uint64_t from = atoll(arguments[1]), to = atoll(arguments[2]), stride = atoll(arguments[3]);
    long wrong = 0;
    for (uint64_t first = from; first < to; first += LANES * stride) {
        words x;
        for (int k = 0; k < LANES; k++) x[k] = first + k * stride;
        const words ours = (words)second_root((vec)x), exact = (words)root((vec)x);
        for (int k = 0; k < LANES; k++) wrong += ours[k] != exact[k];
    }
    printf("%ld", wrong);
}
"""
ONE, FOUR = 0x3F800000, 0x40800000


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("It needs x86's fused multiply-add.")
    code, folder = SimpleNamespace(second_roots=[1]), Path(templates.__file__).parent
    parts = (
        templates.render(folder / f"{x}.c.jinja", torch.float32, code=code) for x in ("formats", "operations")
    )
    path = tmp_path_factory.mktemp("root") / "root"
    command = [
        "cc",
        *(x for x in native.FLAGS if x != "-shared"),
        "-DROOT_BY_MULTIPLYING",
        "-xc",
        "-",
        "-o",
        path,
    ]
    subprocess.run(command, input="\n".join([*parts, PROGRAM]), text=True, check=True)
    return path


@pytest.mark.parametrize(
    "numbers",
    [(ONE, FOUR, 1), (0, 2**32, 509), pytest.param((0, 2**32, 1), marks=pytest.mark.deep)],
    ids=["every mantissa", "every exponent", "every number"],
)
def test_no_bit_differs(program, numbers):
    assert subprocess.check_output([program, *map(str, numbers)]) == b"0"
