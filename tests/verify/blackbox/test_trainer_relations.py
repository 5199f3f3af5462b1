"""Life in a trainer: each planted bug is found by the relation that is about it, with a fair reproducer."""

import pytest
import torch

from truestep.verify.blackbox.catalogue import CATALOGUE

BY_NAME = {known.cls.__name__: known for known in CATALOGUE}

FAULTS = {
    "ZeroWeightAveragingSGD": ("schedule/zero-lr", "ZeroDivisionError"),
    "BuiltRateDecayAdamW": ("schedule/stale-lr", "ignores the schedule"),
    "SharedRateMomentum": ("schedule/shared-lr", "first group's learning rate"),
    "LeakingOptionSGD": ("groups/group-option+optimism", "first group's optimism"),
    "StaleGroupsWrapper": ("checkpoint/resume", "load_state_dict()"),
    "ConsumingLoadMomentum": ("checkpoint/resume", "changes the checkpoint"),
    "RoundingSaveMomentum": ("checkpoint/resume", "state_dict() changes the steps"),
    "MergingLoadMomentum": ("checkpoint/resume", "keeps part of its later state"),
    "TogglingEvalSGD": ("modes/eval", "second eval()"),
    "IdleEvalSGD": ("modes/eval", "leaves the training weights"),
    "SpentGeneratorMomentum": ("protocol/generator", "from a generator"),
    "FirstParameterMomentum": ("protocol/empty-group", "IndexError"),
    "RepeatedClosureMomentum": ("protocol/closure", "twice"),
    "ReseedingMomentum": ("protocol/global-state", "global settings"),
    "RebindingMomentum": ("protocol/rebinds-data", "rebinds"),
    "UncoalescedMomentum": ("memory/sparse-growth", "never coalesced"),
    "LastRowWinsMomentum": ("gradients/uncoalesced", "names a row twice"),
    "HoardingMomentum": ("memory/growth", "grows with every step"),
    "GraphKeepingMomentum": ("memory/kept-graph", "autograd graph"),
    "CyclicMomentum": ("memory/outlives", "not freed"),
    "CastInPlaceMomentum": ("half/half+overwritten-state", "state's own memory"),
    "DefaultDtypeCountMomentum": ("default-dtype/default-bfloat16", "stops at 256"),
    "GlobalDitherSGD": ("distributed/half+replicas", "global random generator"),
    "LocalUpdateMomentum": ("distributed/dtensor", "DTensor"),
    "UntraceableMomentum": ("compiled/compiled", "torch.compile"),
}


def faults(subject):
    return [finding for finding in subject.findings if finding.kind == "fault"]


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_bug(name, examine, status_of, varying):
    cls, (fault_id, words) = BY_NAME[name].cls, FAULTS[name]
    (fault,) = faults(examine(cls, fault_id.partition("/")[0], fixed=varying(cls, "optimism")))
    assert fault.id == fault_id
    assert words in fault.summary
    assert status_of(fault.script) == 1
    sound = cls.__base__
    fixed = fault.script.replace(
        f"from {cls.__module__} import {name}\n",
        f"from {sound.__module__} import {sound.__name__} as {name}\n",
    )
    assert status_of(fixed) == 0


@pytest.mark.parametrize(
    ("name", "tested"),
    [
        ("AveragingSGD", ["modes", "schedule"]),
        ("HalvingWrapper", ["schedule", "checkpoint"]),
        ("PlainMomentum", ["protocol", "memory", "default-dtype", "distributed"]),
        ("CompiledMomentum", ["compiled"]),
    ],
)
def test_a_sound_optimizer_passes(name, tested, examine):
    subject = examine(BY_NAME[name].cls, *tested)
    assert [subject.verdict_on(x) for x in tested] == [("pass", None)] * len(tested)


def test_compilation_is_named_as_switched_off_only_where_it_is_used(examine):
    for name, named in [("CompiledMomentum", True), ("PlainMomentum", False)]:
        switched_off = examine(BY_NAME[name].cls, "compiled").coverage.switched_off
        assert any("torch.compile" in switch for switch in switched_off) == named


def test_a_random_rule_is_a_trait(examine, varying):
    cls = BY_NAME["RandomStartLion"].cls
    subject = examine(cls, "distributed", fixed=varying(cls))
    assert faults(subject) == []
    assert any("replicas need the same seed" in finding.summary for finding in subject.findings)


def test_a_history_that_fills_up_is_no_leak(examine, write):
    path = write("""
from truestep.verify.blackbox.catalogue.sound_trainer import PlainMomentum

class Windowed(PlainMomentum):
    def update(self, param, direction, group):
        self.recent = [*getattr(self, "recent", [])[-50:], direction]
        super().update(param, direction, group)
""")
    assert examine(f"{path}:Windowed", "memory").verdict_on("memory") == ("pass", None)


def test_the_process_is_left_as_it_was(examine):
    examine(BY_NAME["LocalUpdateMomentum"].cls, "default-dtype", "distributed", "memory")
    assert torch.get_default_dtype() == torch.float32
    assert not torch.distributed.is_initialized()


@pytest.mark.deep
@pytest.mark.parametrize(
    ("target", "fault_id"),
    [
        ("Muon", "half/half+huge-grad+nesterov+overwritten-state"),
        ("Adam", "schedule/differentiable+zero-grad+zero-lr"),
        ("SGD", "memory/momentum+sparse-growth"),
    ],
)
@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="These are faults of torch 2.13")
def test_a_fault_of_torch(target, fault_id, examine):
    subject = examine(f"torch.optim:{target}", fault_id.partition("/")[0])
    assert fault_id in [fault.id for fault in faults(subject)]
