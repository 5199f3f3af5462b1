"""What holds for every rule: each planted bug is found by the law that it breaks, with a fair reproducer."""

import pytest

from truestep.verify.blackbox.catalogue import adam_bases, faults_laws, sound_laws

FAULTS = {
    "ConstantDecaySoftAdam": "symmetry/negated+weight_decay",
    "OneSidedSoftAdam": "symmetry/negated",
    "KernelScaledSGD": "symmetry/kernel-shape",
    "CorrectedInPlaceSoftAdam": "state/exp_avg",
    "SwappedLerpSoftAdam": "state/exp_avg",
    "UncountedSoftAdam": "state/stuck-count",
    "ReversedFlagSoftAdam": "state/coupled-decay+decoupled",
    "WrongAxisSGD": "symmetry/permuted",
    "OutOfPlaceSoftAdam": "state/never-written",
    "ForgetfulSGD": "state/no-memory",
    "UnclampedClipSGD": "options/max_grad_norm",
    "EarlySquareSoftAdam": "half/half+huge-grad",
    "LostCoupledDecaySoftAdam": "options/decoupled+weight_decay",
    "OneBetaSoftAdam": "options/betas",
    "SquaredRateSoftAdam": "options/lr-squared",
    "DecayBranchSoftAdam": "options/weight_decay",
    "InvertedCorrectionSoftAdam": "descent/diverges",
    "StuckAtZeroLamb": "descent/zero-param",
    "UnderflowSoftAdam": "long-run/late-count",
    "FixedZeroGradSoftAdam": "protocol/zero_grad",
    "IntegerRateSoftAdam": "protocol/integer+lr",
    "SqueezingSGD": "runs/side-of-1",
}
MINE = """
class Mine(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1, weight_decay=0.0, wide=False):
        {constructor}
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, wide=wide))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                update = (p.grad + group["weight_decay"] * p) * (1 + group["wide"])
                {step}
                p.add_(update, alpha=-group["lr"])
"""


def faults(subject):
    return [finding for finding in subject.findings if finding.kind == "fault"]


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_bug(name, examine, status_of):
    cls = getattr(faults_laws, name)
    (fault,) = faults(examine(cls, FAULTS[name].partition("/")[0]))
    assert fault.id == FAULTS[name]
    sound = f"from {cls.__base__.__module__} import {cls.__base__.__name__} as {name}\n"
    fixed = fault.script.replace(f"from {cls.__module__} import {name}\n", sound)
    assert (status_of(fault.script), status_of(fixed)) == (1, 0)


@pytest.mark.parametrize(
    "cls", [sound_laws.FactoredSGD, sound_laws.FlattenedSGD, sound_laws.MultiplicativeSGD, adam_bases.Lamb]
)
def test_an_unusual_rule_breaks_no_law(cls, examine):
    subject = examine(cls, "descent", "state", "symmetry")
    assert not faults(subject)
    assert subject.verdict_on("symmetry") == ("pass", None)


@pytest.mark.parametrize(
    ("constructor", "step", "checked", "found"),
    [
        ("if wide: self.width = width", "", "runs", ["runs/wide"]),
        ("if wide: raise ValueError('not here')", "", "runs", []),
        ("assert not torch.is_tensor(lr) or lr.numel() == 1", "", "protocol", ["protocol/lr+tensor-lr"]),
        ("", "", "protocol", []),
        ("", "if p.dim() == 2: p.grad.data = p.grad.flatten()", "gradients", ["gradients/reshapes"]),
        ("", "if group['weight_decay']: update *= p.norm() / update.norm()", "options", []),
        (
            "",
            "if group['weight_decay']: update *= 2",
            "options",
            ["options/weight_decay"],
        ),
        ("", "if group['wide']: update = 2 * p.grad", "options", []),
        (
            "",
            "update = p.grad / (1 + group['weight_decay'])",
            "options",
            ["options/weight_decay"],
        ),
        ("assert weight_decay > 0, 'Invalid weight_decay'", "", "runs", ["runs/own-defaults"]),
        ("", "if group['wide']: torch.distributed.all_reduce(update)", "runs", []),
        ("", "update = update.relu() + update / 2", "symmetry", []),
    ],
)
def test_a_slip_is_a_fault_and_a_choice_is_none(constructor, step, checked, found, examine, write):
    path = write(MINE.format(constructor=constructor, step=step))
    assert [x.id for x in faults(examine(f"{path}:Mine", checked))][:1] == found


def test_a_guessed_key_that_steps_is_valid_for_a_checkpoint_too(examine, write):
    path = write(MINE.format(constructor="", step="if 'rank' in group: self.state[p]['by'] = object()"))
    (fault,) = faults(examine(f"{path}:Mine", "checkpoint", search=True))
    assert fault.id == "checkpoint/group.rank+weights-only"


@pytest.mark.parametrize(
    ("default", "step", "checked", "found"),
    [
        ("0", "if group['wide'] > 1: self.state[p]['filtered']", "runs", ["runs/wide"]),
        ("0", "if group['wide'] > 1: update = update.view(7, -1)", "runs", []),
        ("5", "if group['wide'] == 3: update = -update", "descent", ["descent/wide"]),
        (
            "0",
            "assert torch.zeros(()).dtype == torch.float32, 'mixed'",
            "default-dtype",
            ["default-dtype/default-dtype"],
        ),
        ("0", "update = update / (update * update.conj()).real.sqrt()", "complex", []),
    ],
)
def test_a_guessed_count_excuses_only_what_it_could_cause(default, step, checked, found, examine, write):
    code = MINE.format(constructor="", step=step).replace("wide=False", f"wide: int = {default}")
    subject = examine(write(code.replace(' * (1 + group["wide"])', "")) + ":Mine", checked)
    assert [x.id for x in faults(subject)] == found


def test_a_slow_subject_still_gets_its_options_beside_a_missing_gradient(examine, write):
    step = "update = sum(update / 200 for _ in range(200))"
    code = MINE.format(constructor="", step=step).replace(" if p.grad is not None", "")
    code = code.replace("(p.grad +", "((0 if p.grad is None else p.grad) +")
    (fault,) = faults(examine(f"{write(code)}:Mine", "independence"))
    assert "never had a gradient" in fault.summary


def test_a_count_that_defaults_to_zero_gets_a_whole_number(examine, write):
    code = MINE.format(constructor="", step="if group['wide'] >= 1: self.state[p]['filtered']")
    code = code.replace("wide=False", "wide=0").replace("wide", "after_step")
    assert [x.id for x in faults(examine(f"{write(code)}:Mine", "runs"))] == ["runs/after_step"]


def test_a_capped_learning_rate_has_an_effect(examine, write):
    capped = MINE.replace("lr=0.1", "lr=0.001").format(constructor="lr = min(lr, 0.001)", step="")
    assert not faults(examine(f"{write(capped)}:Mine", "options"))


@pytest.mark.parametrize(("store", "found"), [("p.copy_(exact)", 1), ("p.copy_(exact * (1 + 2**-8))", 0)])
def test_a_switch_for_rounding_must_show_in_bfloat16(store, found, examine, write):
    step = f"exact = p.float(); group['wide'] and p.dtype == torch.bfloat16 and {store}"
    code = MINE.format(constructor="", step=step).replace(' * (1 + group["wide"])', "")
    assert len(faults(examine(f"{write(code.replace('wide', 'kahan_sum'))}:Mine", "options"))) == found


def test_a_decay_that_one_kind_of_decay_loses(examine, write):
    code = MINE.format(constructor="", step="if group['wide']: update = 2 * p.grad")
    (fault,) = faults(examine(f"{write(code.replace('wide', 'decoupled'))}:Mine", "options"))
    assert fault.id == "options/decoupled+weight_decay"


@pytest.mark.parametrize(
    ("step", "checked"),
    [
        ("if p.grad is None or group['wide'] == 'spectral': rows, columns = p.shape", "runs"),
        ("if 'method' in group and p.dtype == torch.float64: group['reset']", "runs"),
        ("if p.dtype == torch.bfloat16 and not p.is_contiguous(): update *= 1.01", "checkpoint"),
    ],
    ids=["a vector for a rule of matrices", "a key that a guessed key needs", "rounding by layout"],
)
def test_opened_code_raises_no_false_alarm(step, checked, examine, write):
    code = MINE.format(constructor="", step=step).replace("wide=False", "wide='plain'")
    subject = examine(write(code.replace(' * (1 + group["wide"])', "")) + ":Mine", checked, search=True)
    assert not faults(subject)
    assert subject.coverage.reached > 5


def test_a_copy_in_one_run_does_not_break_the_class_for_the_next(examine, write):
    code = MINE.format(constructor="", step="").replace(
        "super().__init__(params, dict(lr=lr, weight_decay=weight_decay, wide=wide))",
        "self.defaults, self.state = dict(lr=lr, weight_decay=weight_decay, wide=wide), {}\n"
        "        self.param_groups = torch.optim.SGD(params).param_groups\n"
        "        [group.update(self.defaults) for group in self.param_groups]",
    )
    assert not faults(examine(f"{write(code)}:Mine", "runs", "finite"))


def test_groups_are_not_given_in_place_of_a_model(examine, write):
    code = MINE.format(constructor="", step="").replace("(self, params,", "(self, model, params,")
    subject = examine(f"{write(code)}:Mine", "groups")
    assert not faults(subject)


def test_a_string_that_acts_only_beside_another_option_is_reached(examine, write):
    step = "if group['weight_decay'] and group['wide'] == 'direct':\n                    update = -update"
    code = MINE.format(constructor="", step=step).replace("wide=False", "wide='grad'")
    subject = examine(write(code.replace(' * (1 + group["wide"])', "")) + ":Mine", "runs", search=True)
    assert subject.coverage.reached == subject.coverage.lines
