"""Which property is checked on which back end, and on what scenarios."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from hypothesis import strategies as st

from truestep.verify.core.evidence import Evidence
from truestep.verify.optim import capture, derivatives, large, machine_code, properties, strategies
from truestep.verify.optim.registry import Entry
from truestep.verify.optim.subject import Subject, backends_on
from truestep.verify.scenario import DTYPES, Param, Scenario

PROPERTIES: Mapping[str, Callable[[Subject, Scenario, Evidence], None]] = {
    "oracle": properties.matches_oracle,
    "loop": properties.matches_loop,
    "torch.optim": properties.matches_torch,
    "first derivatives": derivatives.first_order,
    "second derivatives": derivatives.second_order,
    "capturable": capture.replays,
    "large tensor": large.steps_whole,
    "machine code": machine_code.compiles_well,
}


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


DEPTHS = {"fixed": 0, "quick": 0.4, "usual": 1, "thorough": 20}
"""How many examples are drawn, as a multiple of the usual number."""


def _at_scale(subject: Subject, depth: str) -> tuple[str, ...]:
    """The dtypes of the large scenario. A differentiable step takes each tensor whole, whatever its size."""
    if subject.interpreted or (depth, subject.backend) == ("fixed", "differentiable"):
        return ()
    return ("float32",) if (depth, subject.backend) == ("fixed", "loop") else ("float32", "bfloat16")


def checks_for(entry: Entry, device: str = "cpu", depth: str = "usual") -> Iterator[Check]:
    """Everything that is checked of one optimizer."""
    thorough = depth == "thorough"
    for backend in backends_on(device):
        subject = Subject(entry, backend, device)
        # The interpreter takes milliseconds for every block.
        examples = math.ceil(DEPTHS[depth] * (3 if subject.interpreted else 5))
        for dtype in DTYPES:
            fixed = [strategies.every_option(entry, dtype), strategies.awkward_tensors(entry, dtype)]
            if dtype == "float32":
                fixed.append(strategies.warming_up(entry))
            if thorough or (dtype in _at_scale(subject, depth)):
                fixed.append(strategies.at_scale(entry, dtype))
            yield Check(
                Claim(subject, "oracle", dtype), fixed, strategies.scenarios(entry, [dtype]), examples
            )

        fixed = [strategies.every_option(entry, "float32"), strategies.awkward_tensors(entry, "float64")]
        fixed.append(strategies.warming_up(entry))
        for witness in ("loop", "torch.optim"):
            if witness != backend and (witness == "loop" or entry.peer):
                yield Check(Claim(subject, witness), fixed, strategies.scenarios(entry, DTYPES), 2 * examples)

        if backend == "differentiable":
            for order in ("first derivatives", "second derivatives"):
                yield Check(
                    Claim(subject, order),
                    derivatives.fixed_scenarios(entry),
                    derivatives.scenarios(entry),
                    math.ceil(3 * DEPTHS[depth]),
                )
        else:
            yield Check(Claim(subject, "capturable"), [strategies.replayed(entry)])
        if backend == "fused-triton" and device != "cpu":
            yield Check(Claim(subject, "large tensor"), [large.scenario(entry)])
        if backend == "fused-triton":
            dtypes = DTYPES[:4] if thorough else ["float32"]
            one = 90 if depth == "fixed" else None
            fixed = [Scenario(x, (Param((64,)),), (entry.variants[0],), 2, capability=one) for x in dtypes]
            yield Check(Claim(subject, "machine code"), fixed)
