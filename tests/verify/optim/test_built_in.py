"""Every check of `truestep verify` passes, on a seed other than the command's default."""

import dataclasses

import pytest

from truestep.impl.optim.backends.fused import Fused
from truestep.verify import runner
from truestep.verify.core.errors import Violation
from truestep.verify.core.evidence import Evidence
from truestep.verify.core.results import FURTHER_PROPERTIES
from truestep.verify.optim import large, machine_code, step_options
from truestep.verify.optim.checks import JUDGES, PROPERTIES, checks_for
from truestep.verify.optim.registry import ENTRIES, LIMITED
from truestep.verify.optim.subject import FLAGS, Subject
from truestep.verify.scenario import DTYPES, Param, Scenario


def failures(checks):
    return [f"{x.claim}: {x.reason}\n{x.failure}" for x in runner.run_all(checks, 1) if x.verdict != "pass"]


def test_the_fixed_scenarios_pass(entry):
    """Back ends know no optimizer by name. So AdamW takes every check, and the others those of their rule.

    CI's `truestep verify --quick` and the deep test below run every check on every optimizer.
    """
    checks = list(checks_for(entry, depth="quick"))
    further = [x for x in checks if x.claim.property in (*step_options.NAMES, "eval and train")]
    if entry.name == "AdamW":  # The emulated kernels of the formats are left to the tests of the back ends.
        emulated = [x for x in further if x.claim.subject.emulated and x.claim.property != "8-bit state"]
        checks = [check for check in checks if check not in emulated]
    elif entry.sampled_in:
        checks = [x for x in checks if x.claim.property == "oracle" and not x.claim.subject.emulated]
        checks = [dataclasses.replace(check, fixed=check.fixed[:2]) for check in checks]
    else:
        other_dtype = DTYPES[1 + ENTRIES.index(entry) % (len(DTYPES) - 1)]
        wanted = [
            *(f"({backend}): oracle, float32" for backend in FLAGS),
            f"(fused-cpu): oracle, {other_dtype}",
            *("(fused-cpu): torch.optim", "(fused-cpu): capturable", "(differentiable): first derivatives"),
        ]
        checks = [
            dataclasses.replace(check, fixed=check.fixed[: 1 if check.claim.subject.emulated else 3])
            for check in checks
            if str(check.claim).endswith(tuple(wanted))
        ]
        assert len(checks) == len(wanted) - (not entry.peer)
    if entry.name != "AdamW":
        checks += [x for x in further if x.claim.subject.backend == "loop"]
    assert failures(checks) == []


@pytest.mark.parametrize("depth", ["quick", pytest.param("usual", marks=pytest.mark.deep)])
@pytest.mark.parametrize("limited", LIMITED, ids=lambda entry: entry.name)
def test_the_limited_optimizers_pass(limited, depth):
    checks = list(checks_for(limited, depth=depth))
    assert {check.claim.subject.backend for check in checks} == set(limited.backends)
    assert {"oracle", "torch.optim"} <= {check.claim.property for check in checks}
    assert failures(checks) == []


def test_drawn_scenarios_pass(entries):
    checks = [
        x for x in checks_for(entries["Adam"]) if x.drawn is not None and x.claim.dtype in (None, "float32")
    ]
    assert failures([dataclasses.replace(check, fixed=[], examples=2) for check in checks]) == []


@pytest.mark.deep
def test_every_check_passes(entry):
    assert failures(list(checks_for(entry))) == []


def test_every_property_and_back_end_is_checked(entry):
    claims = [check.claim for check in checks_for(entry)]
    quick = [check.claim for check in checks_for(entry, depth="quick")]
    shared = [claim for claim in claims if claim.property not in (*step_options.NAMES, "eval and train")]
    assert len(shared) == (46 if entry.peer else 41)
    assert all(claim in quick for claim in shared) or entry.sampled_in
    assert {x.subject.backend for x in quick if x.property == "oracle"} == set(FLAGS)
    wanted = {*JUDGES, *PROPERTIES}
    assert wanted <= set(FURTHER_PROPERTIES)
    wanted -= {"torch.optim"} if not entry.peer else set()
    wanted -= {"eval and train"} if not entry.has_modes else set()
    wanted -= {"8-bit state"} if entry.name in ("ASGD", "ScheduleFreeAdamW") else set()
    assert {check.claim.property for check in checks_for(entry, "cuda", "thorough")} == wanted
    left_out = set(step_options.NAMES) if entry.name != "AdamW" else set()
    assert wanted - {claim.property for claim in claims} - left_out == {"large tensor"}
    for reference in wanted & {"oracle", "torch.optim"}:
        assert {claim.subject.backend for claim in claims if claim.property == reference} == set(FLAGS)
    assert {claim.subject.backend for claim in claims if claim.subject.emulated} == {"fused-triton"}
    assert not any(check.claim.subject.emulated for check in checks_for(entry, "cuda"))


@pytest.mark.parametrize("name", ["CautiousAdamW", "Lamb", "ScheduleFreeAdamW", "StableAdamW"])
def test_equal_rows_step_as_one_does_with_reductions_and_scalar_state(name, entries):
    arguments = (Subject(entries[name], "loop"), large.scenario(entries[name], 10_000))
    large.steps_whole(*arguments, evidence := Evidence(examples=1))
    assert evidence.gap() is None


def test_the_check_of_a_large_tensor_notices_a_length_that_wraps(entries, monkeypatch):
    arguments = (Subject(entries["Adam"], "fused-cpu"), large.scenario(entries["Adam"], 100_000))
    large.steps_whole(*arguments, evidence := Evidence(examples=1))
    assert evidence.gap() is None
    blocks = Fused.blocks

    def wrapped(self, table):
        table["numel"] %= 2**16
        return blocks(self, table)

    monkeypatch.setattr(Fused, "blocks", wrapped)
    with pytest.raises(Violation, match=r"'param' is wrong .* from 32,672 on"):
        large.steps_whole(*arguments, Evidence())
    assert large.scenario(entries["Adam"]).params[0].shape[0] * 1021 > 2**31


@pytest.mark.parametrize("backend", ["fused-triton"], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "capability"),
    [
        *(("float64", 80), ("float16", 90), ("bfloat16", 100)),
        *(pytest.param(x, None, marks=pytest.mark.deep) for x in ("float64", "float16", "bfloat16")),
    ],
)
def test_machine_code_is_wide_and_exact_in_the_other_dtypes(entries, backend, dtype, capability):
    entry, evidence = entries["Adam"], Evidence()
    scenario = Scenario(dtype, (Param((64,)),), (entry.variants[0],), steps=1, capability=capability)
    machine_code.compiles_well(Subject(entry, backend), scenario, evidence)
    assert machine_code.CAPABILITIES == (80, 90, 100)
    assert evidence.judged == (1 if capability else 3)
