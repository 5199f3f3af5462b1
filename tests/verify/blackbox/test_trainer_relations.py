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
    "SignInPlaceMomentum": ("memory/overwritten-state", "corrupts that average"),
    "SharedZerosMomentum": ("memory/aliased-state", "the same memory"),
    "GlobalShapeMomentum": ("distributed/dtensor", "two ranks"),
    "DefaultDtypeCountMomentum": ("default-dtype/default-bfloat16", "stops at 256"),
    "GlobalDitherSGD": ("distributed/half+replicas", "global random generator"),
    "LocalUpdateMomentum": ("distributed/dtensor", "DTensor"),
    "UntraceableMomentum": ("compiled/compiled", "torch.compile"),
}


def faults(subject):
    return [finding for finding in subject.findings if finding.kind == "fault"]


ONE_OF_EACH_PROPERTY = {fault_id.partition("/")[0]: name for name, (fault_id, _) in FAULTS.items()}.values()


@pytest.mark.parametrize(
    "name", [x if x in ONE_OF_EACH_PROPERTY else pytest.param(x, marks=pytest.mark.deep) for x in FAULTS]
)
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


@pytest.mark.parametrize(
    ("rule", "verdict"),
    [
        ("m.lerp_(g * g, 0.1); p.addcdiv_(g, m.sqrt_(), value=-lr)", "fault"),
        ("m.mul_(0.9).add_(g); p.sub_(m.mul_(lr))", "fault"),
        ("m.lerp_(g, 0.1); p.sub_(m.div_(1 - 0.9**step), alpha=lr)", "fault"),
        ("torch._foreach_lerp_([m], [g], 0.1); torch._foreach_div_([m], [g.abs()]); p.sub_(lr * m)", "fault"),
        ("m.lerp_(g * g, 0.1); p.addcdiv_(g, m.sqrt_(), value=-lr); m.square_()", "pass"),
        ("m.square_().lerp_(g * g, 0.1).sqrt_(); p.addcdiv_(g, m, value=-lr)", "pass"),
        ("m.div_(lr).mul_(0.9).add_(g).mul_(lr); p.sub_(m)", "pass"),
        ("m.lerp_(g, 0.1); p.sub_(m, alpha=lr); m.mul_(m * g > 0)", "pass"),
    ],
)
def test_an_average_may_change_in_place_unless_the_update_is_left_in_it(rule, verdict, examine, write):
    path = write(f"""
class InPlace(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {{"lr": 0.25}})

    @torch.no_grad()
    def step(self):
        lr = self.param_groups[0]["lr"]
        for p in self.param_groups[0]["params"]:
            state, g = self.state[p], p.grad
            m = state.setdefault("m", torch.zeros_like(p))
            step = state["step"] = state.get("step", 0) + 1
            {rule}
""")
    assert examine(f"{path}:InPlace", "memory").verdict_on("memory") == (verdict, None)


def test_a_subject_that_steps_in_the_backward_pass_is_examined(examine, write):
    path = write("""
class InBackward(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})
        for p in self.param_groups[0]["params"]:
            p.register_post_accumulate_grad_hook(self.update)

    def update(self, p):
        p.data.sub_(p.grad, alpha=self.param_groups[0]["lr"])
""")
    assert examine(f"{path}:InBackward", "protocol").tallies["protocol"].examples


def test_state_that_holds_a_rounding_error_is_not_called_overwritten(examine, write):
    path = write("""
from truestep.verify.blackbox.catalogue.sound_trainer import PlainMomentum

class Residual(PlainMomentum):
    def momentum(self, grad, state):
        state["residual"] = grad / 3 / 7 * 21 - grad
        return grad + 300 * state["residual"]
""")
    assert not any("overwritten-state" in x.id for x in faults(examine(f"{path}:Residual", "half")))


def test_a_wrapper_that_only_stores_its_first_argument_is_built(examine, write):
    path = write("""
class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def step(self):
        self.inner.step()
""")
    assert examine(f"{path}:Wrapper", "runs").verdict_on("runs") == ("pass", None)


def test_a_subject_is_not_blamed_for_torchs_sparse_add(examine):
    subject = examine(BY_NAME["PlainMomentum"].cls, "layout", search=True)
    assert subject.verdict_on("layout") == ("pass", None)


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
