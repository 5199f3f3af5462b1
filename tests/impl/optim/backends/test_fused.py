"""The two kernels, bit for bit. Triton's is emulated."""

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from truestep.bench.measure import footprint
from truestep.impl import optim
from truestep.impl.optim.backends import fused_cpu, fused_triton
from truestep.impl.runtime import native
from truestep.verify import oracle
from truestep.verify.core.devices import using_threads
from truestep.verify.optim.registry import ENTRIES
from truestep.verify.optim.step_recorder import StepRecorder
from truestep.verify.optim.strategies import every_option
from truestep.verify.optim.subject import Subject
from truestep.verify.scenario import DTYPES

both_kernels = pytest.mark.parametrize("backend", ["fused-cpu", "fused-triton"], indirect=True)


def every_optimizer_in(dtypes, stride=1):
    """By default every `stride`-th optimizer takes one of them, in turn."""
    usual = {(x.name, dtypes[i % len(dtypes)]) for i, x in enumerate(ENTRIES[::stride])}
    return [
        pytest.param(
            x, dtype, id=f"{x.name}-{dtype}", marks=[] if (x.name, dtype) in usual else pytest.mark.deep
        )
        for x in ENTRIES
        for dtype in dtypes
    ]


def assert_same(seen, expected):
    torch.testing.assert_close(seen, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("backend", ["fused-triton"], indirect=True)
@pytest.mark.parametrize(("kind", "dtype"), every_optimizer_in(DTYPES[:4]))
def test_the_kernels_agree_bit_for_bit(kind, backend, dtype):
    def run(name):
        trial = StepRecorder(Subject(kind, name), every_option(kind, dtype))
        for step in range(2):
            trial.set_up(step)
            trial.step()
        return [trial.params, trial.optimizer.state_dict()["state"]]

    assert_same(run(backend), run("fused-cpu"))


@both_kernels
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("lr", [0.0, 0.25, 0.5, 0.5 + 2**-12, 0.75])
def test_every_half_precision_value_is_rounded_to_nearest_even(build, param, dtype, lr):
    """Moves each of the 65,536 values by a share of the way to the next, which includes every tie."""
    bits = torch.arange(-(2**15), 2**15).to(torch.int16)
    values, following = bits.view(dtype), (bits + 1).view(dtype)
    grad = (values.float() - following.float()).nan_to_num(0, 0, 0).to(dtype)
    grad[following.isinf()] = grad.roll(1)[following.isinf()]  # Half a spacing above the largest is infinite.
    weight = param(values.clone(), grad)
    build("SGD", [weight], lr=lr).step()
    assert_same(weight, (values.float() - lr * grad.float()).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_shows_and_does_not_spread(build, param, dtype, bad):
    weight = param(size=(40,), dtype=dtype)
    weight.grad[5] = bad
    optimizer = build("Adam", [weight], amsgrad=True)
    optimizer.step()
    for tensor in (weight, optimizer.state[weight]["max_exp_avg_sq"]):
        assert (~tensor.isfinite()).nonzero().tolist() == [[5]]


@both_kernels
def test_all_tensors_of_all_groups_take_one_launch(build, param, monkeypatch):
    launches = []
    for cls in (fused_cpu.FusedCpu, fused_triton.FusedTriton):

        def bind(self, table, original=cls.bind):
            call = original(self, table)
            return lambda *given: (launches.append((table["numel"] > 0).sum()), call(*given))

        monkeypatch.setattr(cls, "bind", bind)
    params = [param(size=(i,)) for i in range(1, 20)] + [param(torch.ones(2, 3).t(), torch.ones(2, 3).t())]
    optimizer = build("AdamW", [{"params": params[:5]}, {"params": params[5:], "lr": 0.5}])
    optimizer.step()
    params[0].grad = None  # The step counts now differ between tensors.
    optimizer.step()
    params[0].grad = torch.ones(1)
    optimizer.step()
    assert launches == [20, 19, 20]


@pytest.mark.parametrize(
    ("entry", "dtype"), every_optimizer_in([torch.float32, torch.bfloat16, torch.complex64], stride=4)
)
def test_no_temporary(entry, param, dtype):
    images = torch.ones(8, 8, 8, 8, dtype=dtype).contiguous(memory_format=torch.channels_last)
    params = [param(size=(10_000,), dtype=dtype), param(images, images.clone())]
    optimizer = entry.cls(params, fused=True, **entry.variants[0])
    if entry.has_modes:
        optimizer.train()
    for _ in range(2):
        optimizer.step()
    # A rule with reductions works out a few dozen numbers for each tensor.
    allowed = 0 if oracle.is_elementwise(entry.oracle, entry.variants[0]) else 64 * 8 * len(params)
    assert footprint.measure(optimizer.step, "cpu").peak_extra_bytes <= allowed


@pytest.mark.skipif(platform.machine() != "x86_64", reason="It turns off x86 extensions.")
@pytest.mark.parametrize(
    "flags",
    [
        "-mno-avx",
        *(
            pytest.param(x, marks=pytest.mark.deep)
            for x in ("-mno-f16c -mno-avx2", "-mno-avx -DREGISTER_BYTES=64")
        ),
    ],
)
@pytest.mark.parametrize(("name", "dtype"), [("Adadelta", torch.float16), ("Rprop", torch.bfloat16)])
def test_every_vector_width_steps_alike(param, monkeypatch, name, dtype, flags):
    values = torch.arange(-(2**15), 2**15 - 3).to(torch.int16).view(dtype)
    grads = [values[torch.randperm(len(values))] for _ in range(2)]

    def stepped(compiler):
        monkeypatch.setenv("CC", compiler)
        optimizer = getattr(optim, name)([weight := param(values.clone(), grads[0])], lr=0.1, fused=True)
        for weight.grad in grads:
            optimizer.step()
        return weight, optimizer.state[weight]

    assert_same(stepped(f"cc {flags}"), stepped("cc"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_elements_step_depends_on_no_length_and_touches_no_neighbour(param, dtype):
    """Short tensors end before the kernel's pipeline has filled."""
    values, grads = torch.randn(2, 140, dtype=dtype)
    memory = values.repeat(len(values) + 1, 1)
    params = [param(row[:size], grads[:size]) for size, row in enumerate(memory)]
    optim.AdamW(params, lr=0.5, fused=True).step()
    assert (params[-1] != values).all()
    for size, weight in enumerate(params):
        assert weight.data_ptr() == memory[size].data_ptr() or not size
        assert_same(memory[size], torch.cat([params[-1][:size], values[size:]]))


@both_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_adadeltas_two_roots_are_exact_where_their_quotient_would_overflow(build, param, dtype):
    number = torch.finfo(dtype)
    sizes = torch.tensor(
        [number.tiny, 2.0**-100, 2.0**-50, 0.3, 1, 2.0**50, 2.0**100, number.max / 2], dtype=dtype
    )
    above, below = torch.cartesian_prod(sizes, sizes).T.contiguous()
    grad = below.sqrt()  # With rho at 0, the new average is its square.
    weight = param(torch.zeros_like(grad), grad)
    optimizer = build("Adadelta", [weight], lr=1, rho=0, eps=0)
    optimizer.state[weight] = {"step": torch.tensor(1.0), "square_avg": below, "acc_delta": above.clone()}
    optimizer.step()
    below, above, grad = (x.numpy() for x in (grad * grad, above, grad))  # NumPy's root is correctly rounded.
    ratio = np.sqrt(above) / np.sqrt(below)
    assert_same(weight, torch.from_numpy(-ratio * grad))
    assert (weight.isfinite() & (weight != 0)).all()


@both_kernels
@pytest.mark.parametrize("bound", [torch.maximum, torch.minimum])
def test_a_nan_on_either_side_of_a_bound_shows(backend, param, bound):
    @optim.from_rule(lr=1.0)
    def Bounded(param, grad, state, h):
        return {"param": bound(h.lr, bound(param, grad))}

    values, grads = torch.cartesian_prod(*[torch.tensor([torch.nan, -torch.inf, -2, 0.5, 3])] * 2).T
    weight = param(values.contiguous(), grads.contiguous())
    Bounded([weight], **{"fused" if backend == "fused-cpu" else "triton": True}).step()
    assert_same(weight, bound(torch.ones(()), bound(values, grads)))


def test_a_new_learning_rate_builds_no_new_kernel(param, monkeypatch):
    optimizer = optim.SGD([weight := param(0.0)], lr=1, fused=True)
    optimizer.step()
    monkeypatch.setattr(native, "load", None)
    optimizer.param_groups[0]["lr"] = 2
    optimizer.step()
    assert weight[0] == -3


def test_a_kernel_that_is_loaded_is_not_looked_for_again(monkeypatch):
    library = native.load(source := "void work(void *job) {}")
    monkeypatch.setattr(native.kernel_cache, "directory", None)
    assert native.load(source) is library


@pytest.mark.parametrize("openmp", [True, False])
def test_threads_share_the_work_and_change_no_result(param, openmp, monkeypatch):
    if not openmp:
        monkeypatch.setattr(native, "_torch_openmp", lambda: None)
    used, original = [], native.run_on_threads
    monkeypatch.setattr(native, "run_on_threads", lambda *x: (used.append(x[2]), original(*x)))
    sizes = [3, fused_cpu.CLAIM - 1, 65, 3 * fused_cpu.CLAIM + 1, fused_cpu.CLAIM, *[100] * 700]
    starts = [torch.randn(2, size) for size in sizes]

    def run(threads):
        params = [param(*start.clone()) for start in starts]
        with using_threads(threads):
            optim.SGD(params, lr=0.5, fused=True).step()
        return torch.cat(params)

    for threads in (1, 2, 5):
        assert_same(run(threads), torch.cat([start[0] - 0.5 * start[1] for start in starts]))
    assert used == [1, 2, 5]


@both_kernels
def test_the_generated_source_reads_as_its_snapshot(build, backend, param):
    """Set TRUESTEP_UPDATE_SNAPSHOTS=1 to accept a change."""
    optimizer = build("AdamW", [param()])
    optimizer.step()
    snapshot = Path(__file__).with_name("snapshots") / ("adamw.c" if backend == "fused-cpu" else "adamw.py")
    if os.environ.get("TRUESTEP_UPDATE_SNAPSHOTS"):
        snapshot.write_text(optimizer.kernel_source(), encoding="utf-8")
    assert optimizer.kernel_source() == snapshot.read_text(encoding="utf-8")


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("gcc"), reason="It reads gcc's x86 code."
)
@pytest.mark.parametrize(
    ("cpu", "register"), [pytest.param("haswell", "ymm", marks=pytest.mark.deep), ("skylake-avx512", "zmm")]
)
@pytest.mark.parametrize(
    ("entry", "dtype"), every_optimizer_in([torch.float32, torch.bfloat16, torch.float16], stride=2)
)
def test_all_arithmetic_fills_the_widest_registers(entry, dtype, param, cpu, register):
    optimizer = entry.cls([param(dtype=dtype)], **entry.variants[0], fused=True)
    if entry.has_modes:
        optimizer.train()
    for _ in range(2):
        optimizer.step()
    command = ["gcc", *native.FLAGS, f"-march={cpu}", "-S", "-o", "-", "-xc", "-"]
    writing = re.split(r"(?m)^(?=/\* .*generated by truestep)", optimizer.kernel_source())[-1]
    code = subprocess.run(command, input=writing, capture_output=True, text=True, check=True)
    found = re.findall(
        r"\tv(?:add|sub|mul|div|sqrt|u?comi|cmp[a-z_]*)([sp])s\s.*%(.mm)\d+$", code.stdout, re.M
    )
    assert set(found) == {("p", register)}
