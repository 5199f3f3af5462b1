"""A mistake planted in a reduction, a storage format, clipping or a class without a rule is caught."""

import dataclasses

import pytest
from planting import edit_function

from truestep.impl import optim
from truestep.impl.compiler import encodings, rounding
from truestep.impl.optim import muon
from truestep.impl.optim.backends import reducing
from truestep.impl.optim.step import clipping, storage
from truestep.verify import runner
from truestep.verify.core import hypothesis_runner
from truestep.verify.optim import registry
from truestep.verify.optim.checks import checks_for

BOUND, BITS, BIASED = "its bound", "does not have the bits", "is biased"
NOISE = "noise >> 32 - shift & (1 << shift) - 1"

# fmt: off
# Under the claim that must catch it: the mistake, the function, its text and the edit, and what is reported.
MISTAKES = {
    "Lamb (loop): oracle, float32": [
        ("two norms swapped", reducing.Reducing._learn, "totals.unbind()", "totals.flip(0).unbind()", BOUND),
    ],
    "CautiousAdamW (foreach): oracle, float32": [
        ("one tensor's size for all", reducing.Reducing._given, "self._lengths[i]",
         "self._lengths[0]", BOUND),
    ],
    "CautiousAdamW (loop): oracle, complex64": [
        ("a mean over one too many", reducing.Reducing._given, "self._lengths[i]",
         "self._lengths[i] + 1", BOUND),
    ],
    "AdamW (loop): float32 state": [
        ("the format ignored", storage.Storage.dtype, "_DTYPES[self.state_format]", "None", "torch.float32"),
    ],
    "AdamW (loop): bfloat16 state": [
        ("three spacings of noise", rounding.with_noise, "+ (noise >>", "+ 3 * (noise >>", BOUND),
    ],
    "AdamW (fused-cpu): stochastic rounding": [
        ("another step's noise", encodings.Noise.__init__, "step.long()", "step.long() + 1", BITS),
    ],
    "AdamW (loop): kahan rounding": [
        ("the compensation is not read", encodings.decode_compensated, "wide + ", "wide + 0 * ", BOUND),
        ("a compensation of 12 bits", encodings.encode_compensated, "units.to(torch.int16)",
         "(units.to(torch.int16) & -16)", BOUND),
    ],
    "AdamW (loop): 8-bit state": [
        ("the coarsest coding for all", encodings.encode_blocks, "spread > x", "spread > x - 99", BOUND),
        ("a scale that is too large", encodings.encode_blocks, "top + 2 -", "top + 5 -", BOUND),
        ("a small value vanishes", encodings.encode_blocks, "size.clamp_(max=1)", "size.clamp_(max=0)",
         "no negative value"),
        ("no sign", encodings.encode_blocks, "alpha=128", "alpha=0", BOUND),
    ],
    "AdamW (fused-cpu): 8-bit state": [
        ("each column has the same noise", encodings.Noise.of, "BLOCK * column", "0", BITS),
    ],
    "AdamW (loop): unbiased": [
        ("halves to nearest", rounding.with_noise, "(noise >> 32 - dropped & (1 << dropped) - 1)",
         "(1 << dropped - 1)", BIASED),
        ("half the noise", rounding.with_noise, "(1 << dropped) - 1", "(1 << dropped - 1) - 1", BIASED),
        ("codes to nearest", encodings.encode_blocks, NOISE, "1 << shift - 1", BIASED),
        ("codes truncated", encodings.encode_blocks, NOISE, "0", BIASED),
        ("codes one too high", encodings.encode_blocks, NOISE, f"({NOISE}) + (1 << shift - 1)",
         "not next to"),
        ("noise that stalls", encodings.Noise.__init__, "step.long()", "0 * step.long()",
         "neighbouring steps"),
        ("one noise for a block", encodings.Noise.of, "(places + BLOCK * column)",
         "(0 * places + column)", "neighbouring elements"),
        ("one noise for all columns", encodings.Noise.of, "BLOCK * column", "0", "' and '"),
    ],
    "AdamW (loop): clipping": [
        ("no margin", clipping.Clipping._clipped, "number + self._eps", "number", BOUND),
        ("small gradients scaled up", clipping.Clipping._clipped, "self._eps, limit)",
         "self._eps, 0)", BOUND),
        ("a batch left out", clipping._sum_on_host, "joined(parts)", "joined(parts[:1])", "grad_norm is"),
        ("a step with an infinity", clipping.Clipping.apply, "self.skips = True", "pass", "is not finite"),
    ],
    "AdamW (foreach): capturable": [
        ("no clipping on the device", clipping.Clipping._clipped, ".clamp(min=limit)",
         ".clamp(max=limit)", BOUND),
    ],
    "ScheduleFreeAdamW (loop): eval and train": [
        ("the average on the wrong side", optim.ScheduleFreeAdamW.eval, "1 - 1 / beta1", "1 - beta1", BOUND),
        ("train() moves nothing", optim.ScheduleFreeAdamW.train, "1 - beta1", "0", BOUND),
    ],
    "Adafactor (foreach): oracle, float32": [
        ("a stack has one size", optim.Adafactor._update_stack, "work.sum(dims, keepdim=True)",
         "work.sum(dims, keepdim=True).mean(0, keepdim=True).repeat_interleave(len(work), 0)", BOUND),
        ("no cap on the rate", optim.Adafactor._update_stack, '** -0.5', "** 0", BOUND),
        ("the floor not squared", optim.Adafactor._update_stack, "floor**2", "floor", BOUND),
        ("no clipping of the update", optim.Adafactor._update_stack, 'h["d"]', "1e9", BOUND),
    ],
    "Muon (foreach): oracle, float32": [
        ("an iteration too few",
         muon._orthogonalised, 'int(h["ns_steps"])', 'min(4, int(h["ns_steps"]))', BOUND),
        ("a coefficient off by 0.1%", muon._orthogonalised, 'h["a"]', '1.001 * h["a"]', BOUND),
        ("no floor under the norm", muon._orthogonalised, 'h["eps"]', "1e-7", BOUND),
        ("the sides confused", muon.step_matrices, "scale(rows, columns)", "scale(columns, rows)", BOUND),
        ("no look ahead", muon.step_matrices, 'if h["nesterov"]', "if False", BOUND),
    ],
}
# fmt: on


@pytest.mark.parametrize(
    ("claim", "function", "right", "wrong", "says"),
    [pytest.param(claim, *edit, id=name) for claim, rows in MISTAKES.items() for name, *edit in rows],
)
def test_the_mistake_is_caught(claim, function, right, wrong, says, monkeypatch):
    edit_function(monkeypatch, function, right, wrong)
    monkeypatch.setattr(hypothesis_runner, "SHRINK_ATTEMPTS", 1)
    entry = registry.find(f"truestep.impl.optim:{claim.split()[0]}")
    checks = {str(check.claim): check for check in map(on_the_loop, checks_for(entry, depth="quick"))}
    outcome = runner.run(checks[claim])
    assert outcome.verdict == "fault"
    assert says in outcome.reason, outcome.reason


def on_the_loop(check):
    """The statistics are taken of a kernel, which has the loop's bits. These mistakes are the loop's."""
    if check.claim.property != "unbiased":
        return check
    subject = dataclasses.replace(check.claim.subject, backend="loop")
    return dataclasses.replace(check, claim=dataclasses.replace(check.claim, subject=subject))
