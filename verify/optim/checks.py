"""Which property is checked on which back end, and on what scenarios."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from hypothesis import strategies as st

from truestep.verify.core.evidence import Evidence
from truestep.verify.core.hypothesis_runner import DEPTHS
from truestep.verify.optim import capture, derivatives, large, machine_code, properties, strategies
from truestep.verify.optim.registry import Entry
from truestep.verify.optim.subject import Subject, backends_on
from truestep.verify.scenario import DTYPES, Param, Scenario

JUDGES: Mapping[str, Callable[[properties.Recording, Evidence], None]] = {
    "oracle": properties.matches_oracle,
    "loop": properties.matches_loop,
    "torch.optim": properties.matches_torch,
}
"""The properties that judge a recording, which they can share."""
PROPERTIES: Mapping[str, Callable[[Subject, Scenario, Evidence], None]] = {
    "first derivatives": derivatives.first_order,
    "second derivatives": derivatives.second_order,
    "capturable": capture.replays,
    "large tensor": large.steps_whole,
    "machine code": machine_code.compiles_well,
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
    subjects = [Subject(entry, backend, device) for backend in backends_on(device)]
    on = {subject.backend: subject for subject in subjects}

    def examples(usual: int) -> int:
        return 0 if depth == "quick" else math.ceil(usual * DEPTHS[depth])

    def share(subject: Subject) -> int:
        return 3 if subject.emulated else 5  # Nearly every drawn scenario compiles a kernel.

    for dtype in DTYPES:
        fixed = [strategies.every_option(entry, dtype), strategies.awkward_tensors(entry, dtype)]
        if dtype == "float32":
            fixed.append(strategies.warming_up(entry))
        drawn = strategies.scenarios(entry, [dtype])
        for subject in subjects:
            big = [strategies.at_scale(entry, dtype)] if dtype in _dtypes_at_scale(subject, depth) else []
            yield Check(Claim(subject, "oracle", dtype), fixed + big, drawn, examples(share(subject)))

    fixed = [strategies.every_option(entry, "float32"), strategies.awkward_tensors(entry, "float64")]
    fixed.append(strategies.warming_up(entry))
    drawn = strategies.scenarios(entry, DTYPES)
    for reference in ("loop", "torch.optim") if entry.peer else ("loop",):
        for subject in subjects:
            if subject.backend != reference:
                yield Check(Claim(subject, reference), fixed, drawn, examples(2 * share(subject)))

    fixed, drawn = derivatives.fixed_scenarios(entry), derivatives.scenarios(entry)
    yield Check(Claim(on["differentiable"], "first derivatives"), fixed, drawn, examples(3))
    fixed = [replace(scenario, random_directions=depth == "quick") for scenario in fixed]
    yield Check(Claim(on["differentiable"], "second derivatives"), fixed, drawn, examples(3))
    for subject in subjects:
        if subject.backend != "differentiable":
            yield Check(Claim(subject, "capturable"), [strategies.replayed(entry)])
    if device != "cpu":
        yield Check(Claim(on["fused-triton"], "large tensor"), [large.scenario(entry)])
    dtypes = DTYPES[:4] if depth == "thorough" else ["float32"]
    capability = 90 if depth == "quick" else None
    fixed = [Scenario(x, (Param((64,)),), (entry.variants[0],), 2, capability=capability) for x in dtypes]
    yield Check(Claim(on["fused-triton"], "machine code"), fixed)


def _dtypes_at_scale(subject: Subject, depth: str) -> Sequence[str]:
    """The dtypes of the large scenario. A differentiable step takes each tensor whole, whatever its size."""
    if depth == "thorough":
        return DTYPES
    if depth == "quick" and (subject.emulated or subject.backend == "differentiable"):
        return ()
    return ("float32",) if (depth, subject.backend) == ("quick", "loop") else ("float32", "bfloat16")
