"""Which property is checked on which back end, and on what scenarios."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from hypothesis import strategies as st

from truestep.verify.core.evidence import Evidence
from truestep.verify.core.hypothesis_runner import DEPTHS
from truestep.verify.optim import (
    capture,
    derivatives,
    large,
    limited,
    machine_code,
    modes,
    properties,
    step_options,
    strategies,
    unbiased,
)
from truestep.verify.optim.registry import Entry
from truestep.verify.optim.subject import Subject, backends_on
from truestep.verify.scenario import DTYPES, Param, Scenario

JUDGES: Mapping[str, Callable[[properties.Recording, Evidence], None]] = {
    "oracle": properties.matches_oracle,
    "loop": properties.matches_loop,
    "torch.optim": properties.matches_torch,
    **dict.fromkeys(step_options.FORMATS, properties.stores_as_specified),
    step_options.CLIPPING: properties.matches_oracle,
}
"""The properties that judge a recording, which they can share."""
PROPERTIES: Mapping[str, Callable[[Subject, Scenario, Evidence], None]] = {
    "first derivatives": derivatives.first_order,
    "second derivatives": derivatives.second_order,
    "capturable": capture.replays,
    "large tensor": large.steps_whole,
    "machine code": machine_code.compiles_well,
    "eval and train": modes.switches,
    step_options.UNBIASED: unbiased.rounds_fairly,
}
"""Those that step the subject in a way of their own."""


@dataclass(frozen=True)
class Claim:
    """That a subject has a property."""

    subject: Subject
    property: str
    dtype: str | None = None
    """None if the claim spans several."""

    def __str__(self) -> str:
        return f"{self.subject}: {self.property}" + (f", {self.dtype}" if self.dtype else "")


@dataclass(frozen=True)
class Check:
    """A claim and the scenarios that test it."""

    claim: Claim
    fixed: Sequence[Scenario]
    drawn: st.SearchStrategy[Scenario] | None = None
    examples: int = 0
    """How many scenarios to draw."""


def checks_for(entry: Entry, device: str = "cpu", depth: str = "usual") -> Iterator[Check]:
    """Everything that is checked of one optimizer, property by property. Quick checks draw no scenarios."""
    subjects = [Subject(entry, backend, device) for backend in entry.backends or backends_on(device)]
    if entry.backends:
        yield from _of_limited(entry, subjects, depth)
        return
    checks = _of_rule(entry, subjects, depth)
    yield from filter(None, map(_sampled, checks)) if depth == "quick" and entry.sampled_in else checks
    yield from _of_step_options(entry, subjects, depth)


def _sampled(check: Check) -> Check | None:
    """What a quick run keeps of a check. It tests the rule, and leaves the back ends to other rules."""
    subject, name, dtype = check.claim.subject, check.claim.property, check.claim.dtype
    if name == "oracle" and dtype == "float32":
        every, awkward, late, *large = check.fixed
        large = large if (subject.entry.name, subject.backend) == ("Lamb", "fused-cpu") else []
        fixed = [awkward] if subject.emulated else [every, awkward, late, *large]
    elif name == "oracle":
        wanted = dtype == subject.entry.sampled_in and subject.backend in ("loop", "fused-cpu")
        fixed = [check.fixed[1]] if wanted else []
    elif name in ("machine code", "large tensor") or subject.emulated:
        fixed = []
    elif name.endswith("derivatives"):
        fixed = [check.fixed[1]]
    else:
        fixed = list(check.fixed[:1] if name == "loop" else check.fixed)
    return replace(check, fixed=fixed) if fixed else None


def _examples(subject: Subject, depth: str, times: float = 1) -> int:
    usual = times * (3 if subject.emulated else 5)  # Nearly every drawn scenario compiles a kernel.
    return 0 if depth == "quick" else math.ceil(usual * DEPTHS[depth])


def _of_rule(entry: Entry, subjects: Sequence[Subject], depth: str) -> Iterator[Check]:
    on, further = {subject.backend: subject for subject in subjects}, step_options.checked_of(entry, depth)
    for dtype in DTYPES:
        fixed = [strategies.every_option(entry, dtype), strategies.awkward_tensors(entry, dtype)]
        if dtype == "float32":
            fixed.append(strategies.warming_up(entry))
        drawn = strategies.scenarios(entry, [dtype])
        for subject in subjects:
            big = [strategies.at_scale(entry, dtype)] if dtype in _dtypes_at_scale(subject, depth) else []
            yield Check(Claim(subject, "oracle", dtype), fixed + big, drawn, _examples(subject, depth))

    fixed = [strategies.every_option(entry, "float32"), strategies.awkward_tensors(entry, "float64")]
    fixed.append(strategies.warming_up(entry))
    drawn = strategies.scenarios(entry, DTYPES)
    for reference in ("loop", "torch.optim") if entry.peer else ("loop",):
        for subject in subjects:
            if subject.backend != reference:
                yield Check(Claim(subject, reference), fixed, drawn, _examples(subject, depth, 2))

    fixed, drawn = derivatives.fixed_scenarios(entry), derivatives.scenarios(entry)
    if step_options.CLIPPING in further:
        fixed.append(step_options.with_options(fixed[1], {"max_grad_norm": 0.5}))
    examples = _examples(on["differentiable"], depth, 0.6)
    yield Check(Claim(on["differentiable"], "first derivatives"), fixed, drawn, examples)
    fixed = [replace(scenario, random_directions=depth == "quick") for scenario in fixed]
    yield Check(Claim(on["differentiable"], "second derivatives"), fixed, drawn, examples)
    for subject in subjects:
        if subject.backend != "differentiable":
            more = step_options.replayed(entry, [x for x in further if _takes(subject, x, depth)])
            yield Check(Claim(subject, "capturable"), [strategies.replayed(entry), *more])
    if entry.has_modes:
        fixed = [strategies.every_option(entry, "float32"), strategies.awkward_tensors(entry, "complex128")]
        fixed.append(step_options.stored_in(entry, "kahan rounding", "bfloat16"))
        yield Check(Claim(on["loop"], "eval and train"), fixed)
    if not on["fused-triton"].emulated:
        yield Check(Claim(on["fused-triton"], "large tensor"), [large.scenario(entry)])
    dtypes = DTYPES[:4] if depth == "thorough" else ["float32"]
    capability = 90 if depth == "quick" else None
    fixed = [Scenario(x, (Param((64,)),), (entry.variants[0],), 2, capability=capability) for x in dtypes]
    if depth != "quick":
        fixed += step_options.compiled(
            replace(fixed[0], capability=None if depth == "thorough" else 90), further
        )
    yield Check(Claim(on["fused-triton"], "machine code"), fixed)


def _of_step_options(entry: Entry, subjects: Sequence[Subject], depth: str) -> Iterator[Check]:
    for name in step_options.checked_of(entry, depth):
        if name == step_options.UNBIASED:  # The other back ends are held to the same bits.
            fastest = next(x for x in subjects if x.backend.startswith("fused"))
            yield Check(Claim(fastest, name), step_options.for_statistics(entry))
            continue
        drawn = step_options.scenarios(entry, name)
        for subject in (x for x in subjects if _takes(x, name, depth)):
            every_dtype = depth == "thorough" or not (depth == "quick" or subject.emulated)
            if name == step_options.CLIPPING:
                dtypes = DTYPES if depth == "thorough" else DTYPES[: 1 if subject.emulated else 2]
                fixed = [step_options.clipped(entry, dtype) for dtype in dtypes]
            elif subject.backend == "differentiable":
                continue
            else:
                dtypes = step_options.FORMATS[name].dtypes[: None if every_dtype else 1]
                fixed = [step_options.stored_in(entry, name, dtype) for dtype in dtypes]
                if every_dtype and entry.name == "AdamW":
                    fixed.append(step_options.stored_at_scale(entry, name))
            yield Check(Claim(subject, name), fixed, drawn, _examples(subject, depth, 0.6))


def _takes(subject: Subject, name: str, depth: str) -> bool:
    """Each option is another kernel to compile, so a quick run emulates each encoder once."""
    if depth != "quick" or not subject.emulated:
        return True
    return subject.entry.name == "AdamW" and name in ("8-bit state", "kahan rounding", step_options.CLIPPING)


def _of_limited(entry: Entry, subjects: Sequence[Subject], depth: str) -> Iterator[Check]:
    for dtype in ("float32", "bfloat16") if depth == "quick" else limited.DTYPES:
        fixed, drawn = limited.fixed(entry, dtype), limited.scenarios(entry, [dtype])
        for subject in subjects:
            yield Check(Claim(subject, "oracle", dtype), fixed, drawn, _examples(subject, depth))
    fixed, drawn = limited.fixed(entry, "float32"), limited.scenarios(entry, limited.DTYPES)
    for subject in subjects[1:]:
        yield Check(Claim(subject, "loop"), fixed, drawn, _examples(subject, depth, 2))
    # Not in half precision, where torch's Muon without `nesterov` normalises its own buffer.
    fixed = limited.fixed(entry, "float32", for_torch=True)
    drawn = limited.scenarios(entry, ["float32", "float64"], for_torch=True)
    for subject in subjects:
        yield Check(Claim(subject, "torch.optim"), fixed, drawn, _examples(subject, depth, 2))


def _dtypes_at_scale(subject: Subject, depth: str) -> Sequence[str]:
    """The dtypes of the large scenario. A differentiable step takes each tensor whole, whatever its size."""
    if depth == "thorough":
        return DTYPES
    if depth == "quick" and (subject.emulated or subject.backend == "differentiable"):
        return ()
    return ("float32",) if (depth, subject.backend) == ("quick", "loop") else ("float32", "bfloat16")
