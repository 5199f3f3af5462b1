"""The Triton kernel for formats and reductions, emulated or interpreted, against the loop."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from truestep.impl import optim
from truestep.impl.compiler.encodings import BLOCK
from truestep.impl.optim.backends import fused_triton
from truestep.impl.optim.backends.base import Description
from truestep.impl.runtime import triton_runtime
from truestep.verify import ptx  # noqa: F401  With it, Triton kernels are emulated on the CPU.

pytest.importorskip("triton")
deep = pytest.mark.deep

PROGRAM = 2048
FINITE = [0.0, -0.0, 1e-45, -1e-45, -1e-41, 2.0**-126, 2.0**-24, 65520, -65504, 2.0**126 * (1 - 2.0**-24)]
OTHERS = [math.inf, -math.inf, math.nan, -math.nan, 2.0**126, -3.4e38]


@optim.from_rule()
def Delayed(param, grad, state, h):
    """Stores the gradient, and shows in the parameter what the last step stored."""
    return {"param": state["kept"], "kept": grad}


@optim.from_rule()
def Assigned(param, grad, state, h):
    return {"kept": param * 1, "param": grad}


@optim.from_rule()
def Totals(param, grad, state, h):
    """Its first pass reads the state too. The sums of whole numbers are exact in any order."""
    total = grad + state["kept"].sign()  # The kernel's own names must not collide with it.
    mixed = total.sum() + grad.norm() + grad.amax()
    return {"param": torch.where(grad > 0, mixed, grad.amax()), "kept": grad}


def awkward(step, size):
    """Blocks of every size, spread and sign. What is not finite is in one program, and another each step."""
    generator, rows = torch.Generator().manual_seed(step), -(-size // BLOCK)
    draw = lambda width: torch.rand(rows, width, generator=generator, dtype=torch.float64)  # noqa: E731
    top = torch.where(draw(1) < 0.7, 30 * draw(1) - 20, 270 * draw(1) - 145)
    values = (2 ** (top - 40 * draw(1) ** 3 * draw(BLOCK))).float()
    values[draw(BLOCK) < draw(1) - 0.5] *= -1
    values[draw(BLOCK) < 3 * draw(1) - 2] = 0
    values[::17], values[5::17] = 0.0, -0.0
    for row in range(1, rows, 3):
        values[row, row % BLOCK] = FINITE[row % len(FINITE)]
    for i, row in enumerate(range(rows)[32 * step :][:24:2]):
        values[row, row % BLOCK : None if i > 9 else row % BLOCK + 1] = OTHERS[(i + step) % len(OTHERS)]
    return values.flatten()[:size]


def whole_numbers(step, size):
    values = torch.randint(-99, 99, (size,), generator=torch.Generator().manual_seed(step)).float()
    if step == 2:
        values[size // 3 :][:1] = math.nan
    return -values.abs() - 1 if step == 1 else values


def results(cls, dtype, values, **options):
    """The second tensor is not aligned. Signs of zeros count, and those of NaNs do not."""
    sizes = (5 * PROGRAM + 601, PROGRAM + 1, 5, 0)
    params = [torch.zeros(size + i % 2, dtype=dtype)[i % 2 :] for i, size in enumerate(sizes)]
    optimizer, found = cls(params, **options), []
    for step in range(4):
        for param in params:
            param.grad_dtype = torch.float32
            param.grad = values(step, len(param)).clone()
        optimizer.step()
        tensors = [x for param in params for x in (param, *optimizer.state[param].values())]
        found.append([(x.clone(), x.signbit() & ~x.isnan()) for x in tensors])
    assert ("tl.load" in optimizer.kernel_source()) == ("triton" in options)
    return found


@pytest.mark.parametrize("emulated", [True, pytest.param(False, marks=deep)], ids=["emulated", "interpreted"])
@pytest.mark.parametrize(
    ("cls", "dtype", "state_format", "rounding"),
    [
        (Delayed, torch.float32, "8bit", "nearest"),
        (Assigned, torch.float16, "bfloat16", "stochastic"),
        (Assigned, torch.bfloat16, "float32", "kahan"),
        (Totals, torch.float32, "float32", "nearest"),
        pytest.param(Delayed, torch.bfloat16, "8bit", "stochastic", marks=deep),
        pytest.param(Delayed, torch.float16, "8bit", "kahan", marks=deep),
        pytest.param(Assigned, torch.float16, "float32", "kahan", marks=deep),
        pytest.param(Assigned, torch.bfloat16, "float32", "nearest", marks=deep),
        pytest.param(Totals, torch.bfloat16, "8bit", "kahan", marks=deep),
    ],
)
def test_it_makes_the_bits_of_the_loop(cls, dtype, state_format, rounding, emulated, monkeypatch):
    if not emulated:
        monkeypatch.setattr(triton_runtime, "emulator", None)
    values = whole_numbers if cls is Totals else awkward
    options = {"state_format": state_format, "rounding": rounding}
    seen, expected = (results(cls, dtype, values, **options, **flag) for flag in ({"triton": True}, {}))
    torch.testing.assert_close(seen, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("first", [3, 2**31 - 40, 2**32 + 5])
def test_a_shard_draws_the_noise_of_its_place(first, monkeypatch):
    unsharded = results(Delayed, torch.float32, awkward, state_format="8bit")
    monkeypatch.setattr(Description, "first_block", first)
    seen, expected = (
        results(Delayed, torch.float32, awkward, state_format="8bit", **flag)
        for flag in ({"triton": True}, {})
    )
    torch.testing.assert_close(seen, expected, rtol=0, atol=0, equal_nan=True)
    assert not seen[1][0][0].nan_to_num().equal(unsharded[1][0][0].nan_to_num())


@pytest.fixture
def source_of(monkeypatch):
    """AdamW's, with nothing compiled."""
    monkeypatch.setattr(triton_runtime, "launch", lambda *_: None)

    def source(dtype, **options):
        param = torch.ones(3, dtype=dtype)
        param.grad = torch.ones_like(param)
        optimizer = optim.AdamW([param], fused=True, **options)
        optimizer._interpret_triton = True
        optimizer.step()
        return optimizer.kernel_source()

    return source


def test_the_8_bit_source_reads_as_its_snapshot(source_of):
    """Set TRUESTEP_UPDATE_SNAPSHOTS=1 to accept a change."""
    source = source_of(torch.float32, state_format="8bit")
    snapshot = Path(__file__).with_name("snapshots") / "adamw_8bit.py"
    if os.environ.get("TRUESTEP_UPDATE_SNAPSHOTS"):
        snapshot.write_text(source, encoding="utf-8")
    assert source == snapshot.read_text(encoding="utf-8")


@deep
@pytest.mark.parametrize(
    ("dtype", "state_format", "rounding"),
    [(torch.float32, "8bit", "nearest"), (torch.bfloat16, "float32", "kahan")],
)
def test_tensors_of_different_widths_need_no_shared_memory_and_no_spill(
    dtype, state_format, rounding, source_of, tmp_path
):
    """All that the four warps share is whether everything is finite."""
    from triton import knobs

    source = source_of(dtype, state_format=state_format, rounding=rounding)
    kernel = triton_runtime.compile_for(source, fused_triton.signature(source), 90)
    (path := tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    assert kernel.metadata.shared <= 16
    assert re.findall(r"STACK:(\d+)", usage) == ["0"]


@deep
def test_it_compiles_and_runs_in_a_process_that_has_asked_for_the_interpreter(tmp_path):
    """Triton's own library functions, such as tl.sum, cannot be compiled there."""
    (script := tmp_path / "script.py").write_text(
        """
import torch, triton.language
from truestep.impl import optim
from truestep.impl.optim.backends import fused_triton
from truestep.impl.runtime import triton_runtime

param = torch.ones(3000)
param.grad = torch.ones(3000)
optimizer = optim.Lamb([param], state_format="8bit", fused=True)
optimizer._interpret_triton = True
optimizer.step()
assert (param < 1).all()
for batch in optimizer._plans.plan.batches:
    for source in batch.backend.kernels:
        triton_runtime.compile_for(source(), fused_triton.signature(source()), 90)
""",
        encoding="utf-8",
    )
    subprocess.run([sys.executable, script], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)
