"""Optimizers that launch Triton kernels, as the black-box verifier sees them."""

import sys
import types
from pathlib import Path

import pytest
import torch

from truestep.impl.optim import from_rule
from truestep.impl.runtime import triton_runtime
from truestep.verify import ptx
from truestep.verify.blackbox import recording, runner
from truestep.verify.blackbox.reach.tracer import LineTracer
from truestep.verify.core import targets
from truestep.verify.core.request import Request
from truestep.verify.core.targets import Target

pytest.importorskip("triton")

FAULTY, SOUND = (f"truestep.verify.blackbox.catalogue.{x}_kernels" for x in ("faults", "sound"))
SUBJECT = """
import os
import triton
import triton.language as tl

PROCESSORS = torch.cuda.get_device_properties(0).multi_processor_count
assert triton.runtime.driver.active.get_current_target().backend == "cuda"

@triton.jit
def descend(p, g, n, LARGE: tl.constexpr):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    grad = tl.load(g + at, mask=at < n)
    if LARGE:
        {when_large}
    tl.store(p + at, tl.load(p + at, mask=at < n) - 0.1 * grad, mask=at < n)

class Mine(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {{}})

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and torch.enable_grad()(closure)()
        for p in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            assert p.is_cuda or os.environ.get("TRITON_INTERPRET") == "1", "needs a GPU"
            assert p.is_contiguous() and p.grad.is_contiguous(), "needs contiguous tensors"
            try:
                descend[(triton.cdiv(p.numel(), 128),)](p, p.grad, p.numel(), p.numel() >= {large})
            except (AssertionError, RuntimeError):
                p.sub_(p.grad, alpha=0.1)
        return loss
"""
UNKNOWN = 'grad = tl.inline_asm_elementwise("sad.u32 $0, $1, 0, 0;", "=r,r", [grad], tl.float32, True, 1)'


def faults(result):
    return [finding for finding in result.findings if finding.kind == "fault"]


@pytest.mark.parametrize(
    ("faulty", "twin", "name", "line"),
    [
        ("CountsWithoutABarrier", "CountsAfterABarrier", "kernels/race", "step = tl.load(count) + 1"),
        *(
            pytest.param(*row, marks=pytest.mark.deep)
            for row in [
                ("LoadsPastTheEnd", "MasksItsLastBlock", "kernels/overrun", "grad = tl.load(g + at"),
                ("LosesPartialSums", "SumsAtomically", "kernels/race", "tl.store(total"),
                ("AssumesAlignment", "ChecksAlignment", "kernels/misaligned+offset-param", "grad = tl.load("),
                ("ReadsUnwrittenSharedMemory", "FillsItsSharedMemory", "kernels/unwritten", "staged = "),
            ]
        ),
    ],
)
def test_a_fault_has_its_line_and_a_reproducer_that_its_twin_passes(
    examine, status_of, faulty, twin, name, line
):
    (fault,) = faults(examine(f"{FAULTY}:{faulty}", "kernels", first_fault=True))
    assert fault.id == name
    assert f"(`{line}" in fault.summary
    assert status_of(fault.script) == 1
    assert status_of(fault.script.replace(FAULTY, SOUND).replace(faulty, twin)) == 0


def test_a_fault_counts_even_if_the_subject_falls_back(examine, status_of, write):
    path = write(SUBJECT.format(when_large="grad = tl.load(g + at)", large=0))
    (fault,) = faults(examine(f"{path}:Mine", "kernels"))
    assert fault.id == "kernels/overrun"
    assert status_of(fault.script) == 1


@pytest.mark.parametrize("large", [0, pytest.param(5000, marks=pytest.mark.deep)])
def test_an_unknown_instruction_is_named_and_nothing_makes_up_for_it(examine, write, large):
    result = examine(f"{write(SUBJECT.format(when_large=UNKNOWN, large=large))}:Mine", quick=True)
    assert result.verdict == "untested"
    assert any("sad.u32 (mine.py:15)" in x.summary for x in result.findings if x.kind == "untested")


@pytest.mark.deep
def test_a_fault_that_needs_two_options_is_not_taken_for_a_refusal_of_the_pair(examine, write):
    code = SUBJECT.format(when_large="grad = tl.load(g + at)", large="0 and self.both")
    code = code.replace("(self, params):", "(self, params, nesterov=False, amsgrad=False):")
    code = code.replace("params, {})", "params, {}); self.both = nesterov and amsgrad")
    (fault,) = faults(examine(f"{write(code)}:Mine", "kernels"))
    assert fault.id == "kernels/amsgrad+nesterov+overrun"


def test_a_record_has_the_steps_of_a_triton_kernel():
    told = []
    recording.record(Target(SOUND, "MasksItsLastBlock"), Request(), told.append, lambda attempt: None)
    assert any(told[0].runs[0].updates[0])


def test_a_class_without_kernels_has_nothing_to_test(examine):
    result = examine("torch.optim:SGD", "kernels")
    assert result.verdict_on("kernels") == ("untested", "it launches no Triton kernel")
    assert not result.tallies["kernels"].required


def test_outside_the_verifier_the_interpreter_gives_the_emulators_bfloat16(monkeypatch):
    def rule(param, grad, state, h):
        return {"param": param - h.lr * grad}

    def stepped():
        torch.manual_seed(0)
        param = torch.randn(100).bfloat16()
        param.grad = torch.randn(100).bfloat16()
        from_rule(lr=0.1)(rule)([param], triton=True).step()
        return param

    emulated = stepped()
    monkeypatch.setattr(triton_runtime, "emulator", None)
    assert stepped().equal(emulated)


@pytest.mark.deep
def test_a_dtype_for_which_the_kernel_does_not_compile_is_untested(examine, write):
    path = write(SUBJECT.format(when_large="grad = tl.sqrt_rn(grad * grad)", large=0))
    result = examine(f"{path}:Mine", "runs")
    assert not faults(result)
    assert any("float64" in x.summary and "Triton cannot compile" in x.summary for x in result.findings)


@pytest.mark.deep
def test_a_kernel_that_does_not_compile_for_one_element_is_at_fault(examine, write):
    path = write(SUBJECT.format(when_large="grad /= n.to(tl.float32)", large=0))  # Triton makes 1 a constant.
    assert "runs/0-d+one-element" in [x.id for x in faults(examine(f"{path}:Mine", "runs"))]


@pytest.mark.deep
def test_runs_that_are_slow_to_emulate_are_left_to_the_kernels_own_check(examine, monkeypatch):
    monkeypatch.setattr(runner, "MOST_EMULATED", 500)
    result = examine(f"{SOUND}:MasksItsLastBlock", "layout")
    assert runner.SLOW_TO_EMULATE in [x.summary for x in result.findings if x.kind == "untested"]
    assert faults(examine(f"{FAULTY}:LosesPartialSums", "kernels", first_fault=True))


MULTIPLIES = """side = tl.arange(0, 16)
        square = (side[:, None] + side[None, :]) * tl.max(grad.to(tl.float32))
        grad += (1e-6 * tl.sum(tl.dot(square, square).sum(0))).to(grad.dtype)"""


def test_a_kernel_with_a_matrix_product_is_interpreted_and_cannot_pass(examine, write):
    result = examine(
        f"{write(SUBJECT.format(when_large=MULTIPLIES, large=0))}:Mine", "repeatable", quick=True
    )
    assert result.verdict == "untested"
    assert result.verdict_on("repeatable")[0] == "pass"
    assert any("mma.sync" in x.summary and "interpreter" in x.summary for x in result.findings)


@pytest.mark.deep
def test_a_fault_of_an_interpreted_kernel_has_a_reproducer(examine, status_of, write):
    code = SUBJECT.format(when_large=MULTIPLIES, large=0)
    contiguous = "p.is_contiguous() and p.grad.is_contiguous()"
    result = examine(f"{write(code.replace(contiguous, 'True'))}:Mine", "layout", first_fault=True)
    script = faults(result)[0].script
    assert status_of(script) == 1
    copying = "p.data, p.grad = p.data.contiguous(), p.grad.contiguous(); assert True"
    write(code.replace(f"assert {contiguous}", copying))
    assert status_of(script) == 0


@pytest.mark.deep
def test_bfloat16_is_not_left_to_the_interpreter(write):
    with ptx.emulating(or_interpreting=True):
        cls = targets.load(Target(write(SUBJECT.format(when_large=MULTIPLIES, large=0)))).Mine
    param = torch.ones(8, dtype=torch.bfloat16)
    param.grad = torch.ones_like(param)
    with pytest.raises(ptx.NotEmulated, match=r"mma\.sync"), ptx.emulating(or_interpreting=True):
        cls([param]).step()


def test_the_emulator_is_not_the_subjects_code_even_inside_its_folder(monkeypatch):
    module = types.ModuleType("beside_the_checkout")
    module.__file__ = str(Path(ptx.__file__).parents[4] / "mine.py")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    tracer = LineTracer()
    tracer.follow(type("Mine", (), {"__module__": module.__name__}))
    assert tracer.owns(module.__file__)
    assert not tracer.owns(ptx.__file__)
