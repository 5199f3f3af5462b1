"""A right rule, with one mistake planted in a back end or in what feeds it, is caught."""

import dataclasses
import functools
from types import SimpleNamespace

import pytest
from planting import edit_function

from truestep.impl import tensors
from truestep.impl.optim import checked_optimizer, checkpoints, options
from truestep.impl.optim.backends import (
    differentiable,
    foreach,
    foreach_schedule,
    fused,
    fused_cpu,
    fused_triton,
    loop,
)
from truestep.impl.optim.step import batch, native_batches, scalar_state, scalar_terms
from truestep.verify import runner
from truestep.verify.core import hypothesis_runner
from truestep.verify.optim.checks import checks_for

C, TRITON = fused_cpu.FusedCpu, fused_triton.FusedTriton
HOST = native_batches.SOURCE


@dataclasses.dataclass
class Mistake:
    name: str
    caught_by: str
    """A claim."""
    where: object
    """A function, a fused back end for its generated source, or the path of the host's C."""
    right: str
    wrong: str
    says: str = "its bound"

    def plant(self, monkeypatch):
        if self.where is HOST:
            source = HOST.read_text(encoding="utf-8")
            assert self.right in source
            edited = SimpleNamespace(read_text=lambda **_: source.replace(self.right, self.wrong))
            monkeypatch.setattr(native_batches, "SOURCE", edited)
            monkeypatch.setattr(
                native_batches, "_library", functools.cache(native_batches._library.__wrapped__)
            )
            return
        if self.where in (C, TRITON):
            monkeypatch.setattr(self.where, "source", staticmethod(self._edited_kernel(self.where.source)))
            return
        edit_function(monkeypatch, self.where, self.right, self.wrong)

    def _edited_kernel(self, source):
        return lambda program, *dtypes: source(program, *dtypes).replace(self.right, self.wrong)


# fmt: off
MISTAKES = [
    Mistake("half precision rounded at each operation", "AdamW (loop): oracle, bfloat16",
            loop.Loop._step_widened,
            "map(self._widen, tensors)", "tensors"),
    Mistake("one step count for all", "Adam (loop): oracle, float32", batch.Batch._on_host,
            "(id(setting), *numbers)", "id(setting)"),
    Mistake("one step count for all rows", "Adam (fused-cpu): oracle, float32", HOST,
            "read_number(member->numbers", "read_number(job->members->numbers"),
    Mistake("one group's options for all", "Adam (fused-cpu): oracle, float32",
            native_batches.NativeBatches._finish, "settings[int(group)]", "settings[0]"),
    Mistake("complex values squared whole", "Adagrad (loop): oracle, complex64", tensors.real,
            "torch.view_as_real(tensor) if tensor.is_complex() else tensor",
            "torch.view_as_real(tensor)[..., 0] if tensor.is_complex() else tensor"),
    Mistake("the last piece of a large tensor is lost", "Adagrad (loop): oracle, float32", tensors.pieces,
            "tensor.split(rows, dim)", "tensor.split(rows, dim)[:-1]"),
    Mistake("a count that does not advance", "Adadelta (loop): oracle, float32",
            scalar_state.commit_on_host, "value += 1", "value = 1", "but its count is 1"),
    Mistake("a count that C does not advance", "Adadelta (fused-cpu): oracle, float32", HOST,
            "read_number(number) + 1", "1", "but its count is 1"),
    Mistake("a count on the device that does not advance", "Adam (fused-cpu): capturable",
            scalar_state.commit_on_device, "- before[key][0]", "- after[key][0]",
            "count is 0"),
    Mistake("scalars on the device through half precision", "NAdam (foreach): capturable",
            scalar_terms.ScalarTerms.on_device, "rows.to(", "rows.half().to("),
    Mistake("the constructor drops an argument", "SGD (loop): oracle, float32",
            checked_optimizer.defaults_from,
            "name: value for", "name: value and name != 'maximize' and value for"),
    Mistake("a checkpoint is rounded on loading", "Adam (fused-cpu): torch.optim", checkpoints.fit_state,
            "value.to_dense()", "value.bfloat16()", "changed in a checkpoint"),
    Mistake("lerp from the wrong end", "Adam (fused-cpu): loop", foreach_schedule._Matcher._sum,
            '"lerp", start', '"lerp", term; factors = [start]'),
    Mistake("alpha dropped", "SGD (foreach): loop", foreach._call, ", alpha=scalar", ""),
    Mistake("the gradient as a temporary", "Adadelta (foreach): oracle, float32", foreach._call,
            "'_' * call.in_place}\")", "'_' * call.in_place}\"); "
            "call.op == 'neg' and torch._foreach_zero_(operands[0])", "changed the gradient"),
    Mistake("state not narrowed again", "Adam (foreach): oracle, float16", foreach.Foreach._run_widened,
            "in self.program.outputs", "in ['param']"),
    Mistake("a detached input", "SGD (differentiable): first derivatives",
            differentiable.Differentiable.step, "real(tensor).to(",
            "real(tensor.detach() if name == 'momentum_buffer' else tensor).to(", "finite differences"),
    Mistake("a detached learning rate", "Adam (differentiable): first derivatives",
            options._number, "(value if learned else value.detach())", "value.detach()",
            "finite differences"),
    Mistake("an unguarded root", "Adam (differentiable): first derivatives", differentiable._sqrt,
            "torch.where(zero, 0, torch.where(zero, 1, x).sqrt())", "x.sqrt()", "not finite"),
    Mistake("a root that is right to first order", "Adagrad (differentiable): second derivatives",
            differentiable._sqrt, "torch.where(zero, 1, x).sqrt())",
            "x.detach().sqrt() + (x - x.detach()) / (2 * torch.where(zero, 1, x).detach().sqrt()))",
            "finite differences"),
    Mistake("a root guarded by adding to it", "Adam (differentiable): loop", differentiable._sqrt,
            "torch.where(zero, 0, torch.where(zero, 1, x).sqrt())", "(x + 1e-24).sqrt()"),
    Mistake("strides ignored", "AdamW (fused-cpu): oracle, float32", tensors.is_flat,
            "all(map(Tensor.is_contiguous, tensors))", "True", "outside|its bound"),
    Mistake("the gradient's strides ignored", "SGD (fused-cpu): loop", tensors.is_flat,
            "first = tensors[0]", "first = tensors[0]; tensors = [first]"),
    Mistake("copies not written back", "Adam (fused-cpu): oracle, float32", fused.Fused.step,
            "name in self.program.written", "name == 'param'"),
    Mistake("no new version", "SGD (fused-cpu): oracle, float32", HOST,
            "abi->bump_version(param)", "{}", "_version"),
    Mistake("no new version after copies", "SGD (fused-cpu): oracle, float32", fused.Fused.step,
            'increment_version(lists["param"])', "increment_version([])", "_version"),
    Mistake("scalars through float32", "Adam (fused-cpu): oracle, float64", fused.Fused._fill_table,
            "np.array(rows)", "np.array(rows, np.float32)"),
    Mistake("scalars through float32 in C", "Adam (fused-cpu): oracle, float64", HOST,
            "batch->real_bytes, *value++", "batch->real_bytes, (float)*value++"),
    Mistake("the scalar tail is lost", "SGD (fused-cpu): oracle, float32", C, "(rest > 0)", "(0)"),
    Mistake("one element too many", "Adagrad (fused-cpu): oracle, float64", C,
            ", rest);", ", rest + 1);", "outside"),
    Mistake("a claim overlaps the next", "SGD (fused-cpu): oracle, float32", C,
            "from + CLAIM * BLOCK", "from + CLAIM * BLOCK + 1"),
    Mistake("bfloat16 truncated", "AdamW (fused-cpu): oracle, bfloat16", C,
            "upper + (carry >> 15)", "upper"),
    Mistake("float16 subnormals flushed", "Adam (fused-cpu): oracle, float16", C, "narrow(vec x) {",
            "narrow(vec x) { x = (vec)((words)x & ~(words)((x < 0x1p-14f) & (x > -0x1p-14f)));"),
    Mistake("a single-precision root", "Adadelta (fused-cpu): oracle, float64", C,
            "root(vec x) {",
            "root(vec x) { for (int k = 0; k < LANES; k++) x[k] = __builtin_sqrtf(x[k]); return x;"),
    Mistake("a mask one too long", "SGD (fused-triton): oracle, float32", TRITON,
            "offsets < n", "offsets <= n", "outside"),
    Mistake("every block is the first", "Adam (fused-triton): oracle, float32", TRITON,
            "offsets = offset + ", "offsets = 0 * offset + ", "race"),
    Mistake("a minimum for AMSGrad", "Adam (fused-triton): loop", TRITON, "> max_exp_avg_sq",
            "< max_exp_avg_sq"),
    Mistake("an approximate root", "Adagrad (fused-triton): machine code", TRITON, "tl.sqrt_rn", "tl.sqrt",
            "sqrt.approx"),
    Mistake("an approximate quotient", "Adagrad (fused-triton): machine code", TRITON, "tl.div_rn", "tl.fdiv",
            "div.full"),
    Mistake("alignment not declared", "SGD (fused-triton): machine code", TRITON, ", 16) + offsets",
            ", 4) + offsets", "128-bit"),
]
# fmt: on


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake.name)
def test_a_wrong_lowering_is_caught(mistake, entries, monkeypatch):
    if "triton" in mistake.caught_by:
        pytest.importorskip("triton")
    mistake.plant(monkeypatch)
    monkeypatch.setattr(loop, "schedule", functools.cache(foreach_schedule.schedule.__wrapped__))
    monkeypatch.setattr(hypothesis_runner, "SHRINK_ATTEMPTS", 1)
    entry = entries[mistake.caught_by.split()[0]]
    (check,) = (x for x in checks_for(entry, depth="quick") if str(x.claim) == mistake.caught_by)
    outcome = runner.run(check)
    assert outcome.verdict == "fault"
    assert any(words in outcome.reason for words in mistake.says.split("|")), outcome.reason
