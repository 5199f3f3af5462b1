"""Real subjects, and those that are awkward to build or step."""

import sys

import pytest
import torch

from truestep.verify.blackbox import setup
from truestep.verify.core.targets import Target

DESCENT = """
class Descent(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1{more}):
        options = {{k: v for k, v in locals().items() if k not in ("self", "params", "__class__")}}
        super().__init__(params, options)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    {update}
"""


def descent(update='p.sub_(group["lr"] * p.grad)', more=""):
    return DESCENT.format(update=update, more=more)


def faults(subject):
    return sorted(finding.id for finding in subject.findings if finding.kind == "fault")


@pytest.mark.skipif(
    not torch.__version__.startswith("2.13.") or "AVX" not in torch.backends.cpu.get_cpu_capability(),
    reason="the faults were recorded with torch 2.13 on x86",
)
def test_each_fault_of_torchs_sgd_is_found_once(examine, status_of):
    subject = examine("torch.optim:SGD")
    assert faults(subject) == [
        "checkpoint/fused+momentum+non-contiguous+resume",
        "derivatives/backward+differentiable+momentum",
        "gradients/edits-grad+foreach+momentum+nesterov",
        "layout/fused+grad-strides",
        "layout/fused+non-contiguous+strided-param",
        "layout/offset-param+sparse",
        "memory/momentum+sparse-growth",
        "paths/fused+half",
        "runs/fused+missing-grad+momentum",
        "scaler/fused+momentum+skipped-step",
    ]
    for script in (finding.script for finding in subject.findings if finding.kind == "fault"):
        fixed = script.replace("from torch.optim import", "from truestep.impl.optim import")
        assert (status_of(script), status_of(fixed)) == (1, 0), script


def test_lbfgs_is_driven_through_its_closure(examine, varying):
    fixed = varying(torch.optim.LBFGS, "max_iter", "history_size")
    subject = examine(
        "torch.optim:LBFGS", "runs", "checkpoint", fixed={**fixed, "max_iter": 2} if fixed else {}
    )
    assert subject.verdict_on("checkpoint")[0] == "pass"
    assert subject.tallies["checkpoint"].moved


def test_a_class_with_no_known_fault_passes_and_its_refusals_are_untested(examine, varying):
    subject = examine("torch.optim:Muon", fixed=varying(torch.optim.Muon))
    assert (subject.verdict, subject.evidence) == ("pass", "self-consistency")
    assert subject.verdict_on("complex")[0] == subject.verdict_on("paths")[0] == "untested"


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (descent("pass", ", first_step=5000"), "no parameter moved"),
        (descent("raise RuntimeError('needs a TPU')"), "RuntimeError: needs a TPU"),
        (descent().replace("lr=0.1", "schedule, lr=0.1"), "needs schedule. Use --set or --factory"),
    ],
)
def test_a_subject_that_cannot_be_moved_is_untested(code, reason, examine, write, monkeypatch):
    monkeypatch.setattr(setup, "_DELAYS", setup._DELAYS[:2])  # Longer waits would only repeat these.
    subject = examine(f"{write(code)}:Descent")
    assert subject.verdict == "untested"
    assert reason in subject.findings[0].summary


def test_state_that_instances_share_is_one_fault(examine, write, status_of):
    code = "CALLS = []\n" + descent("CALLS.append(0); p.sub_(p.grad * (1 + len(CALLS) % 11))")
    subject = examine(f"{write(code)}:Descent")
    assert faults(subject) == ["repeatable"]
    assert status_of(subject.findings[-1].script) == 1


def test_a_fault_of_the_first_call_in_a_process_is_found(examine, write, status_of):
    update = 'p.sub_(group["lr"] * p.grad * (1 if p.numel() in TUNED else TUNED.add(p.numel()) or 3))'
    subject = examine(f"{write('TUNED = set()' + descent(update))}:Descent", "repeatable")
    assert faults(subject) == ["repeatable"]
    script = subject.findings[-1].script
    assert status_of(script) == 1
    write(descent())
    assert status_of(script) == 0


def test_an_option_of_unknown_meaning_is_a_fault_only_if_nothing_reads_it(examine, write):
    update = 'p.sub_(group["lr"] * p.grad * (2 if p.dim() > 5 and group["rare"] else 1))'
    subject = examine(f"{write(descent(update, ', rare=False, forgotten=0.5'))}:Descent", "options")
    assert faults(subject) == ["options/forgotten"]
    assert [x.summary for x in subject.findings if x.kind == "untested"] == [
        "The option rare had no effect in any case that was tried"
    ]


def test_a_crash_on_a_guessed_value_is_no_fault(examine, write):
    update = 'p.sub_(group["lr"] * p.grad * {8: 1, 4: 2}[group["bits"]])'
    subject = examine(f"{write(descent(update, ', bits=8'))}:Descent", "runs")
    assert faults(subject) == []
    assert any("may not be valid: KeyError" in finding.summary for finding in subject.findings)


def test_a_step_that_uses_the_loss_is_a_trait(examine, write):
    code = descent('p.sub_(group["lr"] * p.grad * (2 if loss else 1))').replace(
        "        for group in",
        "        loss = closure and torch.enable_grad()(closure)()\n        for group in",
    )
    subject = examine(f"{write(code + '        return loss')}:Descent", "closure")
    assert [(x.kind, x.summary) for x in subject.findings] == [
        ("trait", "Its step depends on the loss that the closure returns")
    ]


def test_set_fixes_an_option(examine):
    subject = examine("torch.optim:Adagrad", "runs", fixed={"foreach": True})
    assert subject.paths == ["loop"]
    assert "no argument 'typo'" in examine("torch.optim:Adagrad", fixed={"typo": 1}).findings[0].summary


@pytest.mark.parametrize("name", ["LBFGS", "SparseAdam"])
def test_a_closure_or_sparse_gradients_are_supplied(name, examine, varying):
    subject = examine(f"torch.optim:{name}", "repeatable", fixed=varying(getattr(torch.optim, name)))
    assert subject.verdict_on("repeatable") == ("pass", None)


def test_a_model_or_a_wrapped_optimizer_is_supplied(examine, write):
    path = write("""
class OfModel(torch.optim.SGD):
    def __init__(self, model, lr):
        super().__init__(model.parameters(), lr)

class Wrapper(torch.optim.SGD):
    def __init__(self, optimizer):
        super().__init__(optimizer.param_groups)
""")
    for name in ("OfModel", "Wrapper"):
        assert examine(f"{path}:{name}", "checkpoint").verdict_on("checkpoint") == ("pass", None)


def test_a_factory_builds_it_and_goes_into_the_reproducer(examine, write, status_of):
    code = descent('p.sub_(group["schedule"]() * p.grad)', ", weight_decay=0.0").replace("lr=0.1", "schedule")
    path = write(code + "\ndef make(cls, params, **options):\n    return cls(params, lambda: 0.1, **options)")
    subject = examine(f"{path}:Descent", "options", factory=Target(path, "make"))
    assert faults(subject) == ["options/weight_decay"]
    assert status_of(subject.findings[-1].script) == 1


@pytest.mark.parametrize(
    ("asked", "verdict", "evidence"),
    [
        ({"spec": "sgd"}, "pass", "the sgd oracle"),
        ({"against": Target("torch.optim", "SGD")}, "pass", "torch.optim:SGD"),
        ({"against": Target("torch.optim", "Adagrad")}, "fault", "torch.optim:Adagrad"),
        ({"spec": "adam"}, "untested", "self-consistency"),
    ],
)
def test_the_result_says_what_it_rests_on(asked, verdict, evidence, examine, write):
    subject = examine(f"{write(descent())}:Descent", "reference", "finite", "layout", **asked)
    assert (subject.verdict, subject.evidence) == (verdict, evidence)


def test_a_class_with_its_own_backward_is_driven_through_it(examine, write):
    code = descent('p.sub_(group["lr"] * p.grad / self.__dict__.pop(id(p), torch.inf))')
    code += """
    def backward(self, loss):
        (1024 * loss).backward()
        self.__dict__.update({id(p): 1024 for group in self.param_groups for p in group["params"]})
"""
    assert examine(f"{write(code)}:Descent", "checkpoint").verdict_on("checkpoint") == ("pass", None)


def test_momentum_that_is_kept_in_the_gradient_is_a_trait(examine, write):
    code = descent('p.sub_(group["lr"] * p.grad); p.grad.mul_(group["momentum"])', ", momentum=0.9")
    subject = examine(f"{write(code)}:Descent", "options")
    assert [x.kind for x in subject.findings if "momentum" in x.summary] == ["trait"]


def test_an_option_that_needs_a_scheduler_is_untested(examine, write):
    update = 'p.sub_(p.grad * (group["initial_lr"] if group["steady"] else group["lr"]))'
    subject = examine(f"{write(descent(update, ', steady=False'))}:Descent", "runs")
    assert faults(subject) == []
    assert any("the step needs a scheduler" in x.summary for x in subject.findings)
    broken = descent(update.replace("initial_lr", "first_lr"), ", steady=False")
    assert faults(examine(f"{write(broken, 'other.py')}:Descent", "runs")) == ["runs/steady"]


def test_an_option_that_overrides_another_in_the_constructor_is_no_fault(examine, write):
    code = descent('p.sub_(group["lr"] * group["scale"] * p.grad)', ", scale=1.0, old_scale=False")
    code = code.replace("        options =", "        scale = 3.0 if old_scale else scale\n        options =")
    assert faults(examine(f"{write(code)}:Descent", "groups")) == []


def test_a_faint_statistic_over_all_parameters_is_a_trait(examine, write):
    others = 'sum(q.grad.norm() for q in group["params"] if q.grad is not None)'
    update = f'p.sub_(group["lr"] * p.grad * (1 + 1e-6 * {others}))'
    subject = examine(f"{write(descent(update))}:Descent", "independence")
    assert [x.kind for x in subject.findings] == ["trait"]
    assert "uses a statistic over all parameters" in subject.findings[0].summary


ORTHOGONAL = "(p.grad if p.is_complex() else p.grad - p * (p * p.grad).sum() / (p * p).sum())"


@pytest.mark.parametrize(
    ("direction", "kind"),
    [
        ("p.grad.sgn()", "trait"),
        (ORTHOGONAL, "trait"),
        ("p.grad / (1 + p.grad * p.grad.conj()).sqrt()", "trait"),
        ("p.grad.sgn() / (1 + p.grad * p.grad).sqrt()", "fault"),
        ("p.grad.real", "fault"),
        ("p.grad / (1 + p.grad * p.grad).sqrt()", "trait"),
        ("(p.grad + (0 if p.is_complex() else 0.1 * p))", "fault"),
    ],
)
def test_a_complex_convention_is_told_from_a_mistake(direction, kind, examine, write):
    subject = examine(f"{write(descent(f'p.sub_(0.1 * {direction})'))}:Descent", "complex")
    assert [x.kind for x in subject.findings] == [kind]


def test_a_reproducer_passes_when_the_fix_removes_the_state(examine, write, status_of):
    update = (
        'p.sub_(0.1 * (p.grad + self.state[p].get("last", 0))); '
        'self.state[p]["last"] = p.grad * (2 if group["foreach"] else 1)'
    )
    (found,) = examine(f"{write(descent(update, ', foreach=False'))}:Descent", "paths").findings
    assert found.seen.startswith("'last' of parameter 0")
    assert status_of(found.script) == 1
    write(descent(more=", foreach=False"))
    assert status_of(found.script) == 0


@pytest.mark.parametrize(("default", "kind"), [("None", "trait"), ("0.1", "fault")])
def test_an_unused_lr_is_a_trait_only_if_it_defaults_to_none(default, kind, examine, write):
    code = descent("p.sub_(0.1 * p.grad)").replace("lr=0.1", f"lr={default}")
    assert [x.kind for x in examine(f"{write(code)}:Descent", "options").findings] == [kind]


def test_a_class_with_slow_steps_still_gets_each_plain_layout(examine, write):
    code = descent("[p + 1 for _ in range(500)]; p.view(-1).sub_(0.1 * p.grad.flatten())")
    subject = examine(f"{write(code)}:Descent", "layout")
    assert [x.property for x in subject.findings if x.kind == "fault"] == ["runs"]


def cancelling(more):
    """Its foreach back end keeps the step count in a tensor of the default dtype, as torch's classes do."""
    update = f"""count = self.state[p]["count"] = self.state[p].get("count", 0) + 1
                    count = torch.tensor(float(count)) if group["foreach"] else count
                    rate = group["lr"] * (1999 - 2 * count * 0.999**count / (1 - 0.999**count)) / count
                    p.sub_(rate * p.grad * ({more}))"""
    return descent(update, ", foreach=False, decay=0.999")


@pytest.mark.parametrize(
    ("factor", "expected"),
    [("1", []), ('1.02 if group["foreach"] and p.dtype == torch.float32 else 1', ["paths/foreach"])],
)
def test_float32_scalars_excuse_only_what_they_cause(factor, expected, examine, write):
    subject = examine(f"{write(cancelling(factor))}:Descent", "paths", fixed={"decay": 0.999, "lr": 0.1})
    assert faults(subject) == expected
    assert expected or any("float32 scalars" in x.summary for x in subject.findings)


def test_float32_scalars_excuse_no_more_than_their_rounding_can_cause(examine, write):
    """The learning rate is off by 1.6% in float32, and no decay near 1 accounts for that."""
    rate = '(torch.tensor(1e5) + group["lr"] - 1e5 if group["foreach"] else group["lr"])'
    path = write(descent(f"p.sub_({rate} * p.grad)", ", foreach=False"))
    assert faults(examine(f"{path}:Descent", "paths", fixed={"lr": 0.1})) == ["paths/foreach"]


def test_the_float32_scalars_of_torchs_capturable_radam_are_a_trait(examine, varying, monkeypatch):
    """Its rectification cancels the most of any class in torch. It is let onto the CPU here."""
    monkeypatch.setattr(
        sys.modules["torch.optim.radam"], "_get_capturable_supported_devices", lambda **_: ["cpu"]
    )
    fixed = varying(torch.optim.RAdam, "capturable")
    (found,) = examine("torch.optim:RAdam", "paths", fixed=fixed).findings
    assert found.kind == "trait"
    assert "float32 scalars" in found.summary


def test_a_finding_and_its_reproducer_say_what_was_run_expected_and_seen(examine, write):
    code = descent('p.fill_(3 if group["foreach"] else 2)', ", foreach=False")
    (found,) = examine(f"{write(code)}:Descent", "paths").findings
    assert found.summary == "On the foreach back end, the step differs from the step on the loop back end"
    assert found.input == "foreach=True; one parameter, float32 [2]; 1 step"
    assert found.right == "parameter 0 at [0] is 2 (on the loop back end)"
    assert found.seen == "parameter 0 at [0] is 3 (on the foreach back end)"
    heading = [
        f"{found.summary}.",
        f"Input: {found.input}",
        f"Expected: {found.right}",
        f"Actual: {found.seen}",
    ]
    assert found.script.splitlines()[:4] == [f"# {line}" for line in heading]


@pytest.mark.parametrize(("holder", "traits"), [("group", 0), ("self.defaults", 1)])
def test_an_option_for_all_parameters_is_tried_on_a_single_group(holder, traits, examine, write):
    norm = 'sum(q.grad.norm() for g in self.param_groups for q in g["params"] if q.grad is not None)'
    path = write(descent(f'p.sub_(0.1 * p.grad * {holder}["limit"] / {norm})', ", limit=1.0"))
    findings = examine(f"{path}:Descent", "groups", fixed={"lr": 0.1}).findings
    assert [x.kind for x in findings] == ["trait"] * traits
    assert all("is not read from the group" in x.summary for x in findings)


def test_a_step_may_label_itself_for_the_profiler(examine, write):
    record_function = torch.autograd.profiler.record_function
    update = 'with torch.autograd.profiler.record_function("update"): p.sub_(0.1 * p.grad)'
    assert examine(f"{write(descent(update))}:Descent", "repeatable").verdict == "pass"
    assert torch.autograd.profiler.record_function is record_function
