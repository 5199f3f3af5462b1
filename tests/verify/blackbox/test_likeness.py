"""Which oracle a subject steps as, and what follows from that."""

import numpy as np
import pytest

from truestep.verify import oracle
from truestep.verify.blackbox.catalogue import CATALOGUE
from truestep.verify.blackbox.likeness import departures, meanings
from truestep.verify.blackbox.likeness.departures import Departure, Variant
from truestep.verify.core import result_file
from truestep.verify.core.targets import Target
from truestep.verify.optim import registry

BY_NAME = {known.cls.__name__: known.cls for known in CATALOGUE}

ADAM = """
class Adam(torch.optim.Optimizer):
    def __init__(self, params, learning_rate=0.1, beta1=0.9, beta2=0.99, epsilon=1e-8{more}):
        super().__init__(params, dict(lr=learning_rate, b=(beta1, beta2), e=epsilon))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            b1, b2 = group["b"]
            for p in (p for p in group["params"] if p.grad is not None):
                s, g = self.state[p], {gradient}
                t = s["step"] = s.get("step", 0) + 1
                m = s["m"] = b1 * s.get("m", 0) + (1 - b1) * g
                v = s["v"] = b2 * s.get("v", 0) + (1 - b2) * g * g
                p -= group["lr"] * {update}
"""
RIGHT = 'm / (1 - b1**t) / ((v / (1 - b2**t)).sqrt() + group["e"])'


@pytest.fixture
def adam(write):
    def target(update=RIGHT, gradient="p.grad", more=""):
        return f"{write(ADAM.format(update=update, gradient=gradient, more=more))}:Adam"

    return target


def faults(subject):
    return [finding for finding in subject.findings if finding.kind == "fault"]


@pytest.mark.parametrize(
    "entry", [x for x in registry.ENTRIES if x.oracle in oracle.NAMES], ids=lambda entry: entry.oracle
)
def test_a_departure_that_changes_nothing_leaves_the_oracles_steps(entry):
    start, *gradients = np.random.default_rng(0).normal(size=(5, 6))
    for given in entry.variants:
        options = {**meanings.NEUTRAL, **meanings.defaults(entry.oracle), **given}
        ours, oracles = (
            list(Variant(entry.oracle, options, x).steps(start, gradients, options))
            for x in ((Departure("nothing"),), ())
        )
        np.testing.assert_allclose(ours, oracles)


def test_a_subjects_own_clipping_is_not_taken_for_an_option_of_lion():
    assert set(meanings.defaults("lion")) == {"lr", "betas", "weight_decay", "maximize"}


def test_no_two_departures_have_the_same_words():
    assert len({x.words for x in departures.KNOWN}) == len(departures.KNOWN)


@pytest.mark.parametrize("spec", [None, pytest.param("adam", marks=pytest.mark.deep)])
def test_options_are_matched_by_meaning(spec, adam, examine, tmp_path):
    subject = examine(adam(), "reference", spec=spec)
    assert result_file.to_json(subject, tmp_path)["matches"] == ["adam", "adamw"]
    assert "It steps as adam does" in str(subject).splitlines()[0]
    assert (subject.findings, subject.verdict_on("reference")[0]) == ([], "pass" if spec else "untested")


@pytest.mark.parametrize(
    ("update", "words"),
    [
        ('m / (v.sqrt() + group["e"])', "as adam does, but without bias correction"),
        (RIGHT.replace(').sqrt() + group["e"])', ' + group["e"]).sqrt())'), "eps inside the square root"),
        (f"{RIGHT} / 10", "as adam does, but with steps that are 0.1 times as long"),
        (f"{RIGHT} * (1 if t < 20 else 2)", "as adam does. It departs from that at step 20"),
        (f"{RIGHT} * (1 if p.numel() < 4096 else 2)", "With a parameter of shape [64, 128], it departs"),
    ],
)
def test_a_departure_is_named_and_is_a_trait(update, words, adam, examine):
    subject = examine(adam(update), "reference")
    assert words in subject.likeness
    assert subject.matches == []
    assert [(x.kind, x.summary) for x in subject.findings] == [("trait", subject.likeness)]


def test_the_nearest_oracle_is_the_one_with_the_same_directions(adam, examine):
    subject = examine(adam(f"{RIGHT} * p.norm() / 9"), "reference")
    assert "no oracle does. The nearest is adam, from which it departs at step 1" in subject.likeness


@pytest.mark.parametrize(
    ("update", "words"),
    [
        ('m / (1 - b2**t) / ((v / (1 - b1**t)).sqrt() + group["e"])', "for the other's beta"),
        ('m / (1 - b1**t) / ((v / (1 - b1**t)).sqrt() + group["e"])', "both moments corrected for beta1"),
        (f'group["lr"] * {RIGHT}', "with lr applied twice"),
        ('m * (1 - b1**t) / ((v * (1 - b2**t)).sqrt() + group["e"])', "multiplied by their bias corrections"),
    ],
)
def test_a_mistake_that_nobody_would_choose_is_a_fault_without_a_reference(
    update, words, adam, examine, status_of
):
    (found,) = faults(examine(adam(update), "reference"))
    assert (found.id, words in found.summary, status_of(found.script)) == ("reference", True, 1)
    adam()
    assert status_of(found.script) == 0


@pytest.mark.deep
@pytest.mark.parametrize(
    ("before", "words"),
    [
        ("p.mul_((1 - shrink) ** 2)", "weight decay applied twice"),
        ("p.mul_(shrink or 1)", "multiplied by lr * weight_decay"),
        ("p.mul_(-shrink or 1)", "multiplied by -lr * weight_decay"),
        ("p.sub_(shrink)", "not multiplied by the parameters"),
        ("self.state[p].update(m=0, v=0)", "moments lost after every step"),
        ("(b2 := b1)", "beta1 for both moments"),
        ("(b1 := b2)", "beta2 for both moments"),
    ],
)
def test_a_mistake_in_the_decay_or_the_averages_is_named(before, words, write, examine):
    more, kept = (", weight_decay=0.0", ", w=weight_decay") if "shrink" in before else ("", "")
    code = ADAM.format(update=RIGHT, gradient=f"({before}, p.grad)[1]", more=more)
    code = code.replace("e=epsilon", f"e=epsilon{kept}").replace("shrink", 'group["lr"] * group["w"]')
    found = [x.summary for x in faults(examine(f"{write(code)}:Adam", "reference", "options"))]
    assert [words in summary for summary in found] == [True], found


def test_amsgrad_may_leave_out_the_bias_correction_as_its_paper_does(write, examine):
    peak = 'm / (s.__setitem__("p", v.maximum(s.get("p", v))) or s["p"].sqrt() + group["e"])'
    code = ADAM.format(
        update=f'({peak} if group["amsgrad"] else {RIGHT})', gradient="p.grad", more=", amsgrad=False"
    )
    subject = examine(
        f"{write(code.replace('e=epsilon', 'e=epsilon, amsgrad=amsgrad'))}:Adam", "reference", "options"
    )
    assert (subject.likeness, faults(subject)) == (
        "It steps as adam does, but without bias correction under AMSGrad",
        [],
    )


def test_discounted_sums_are_not_taken_for_a_stuck_step_count(adam, examine):
    subject = examine(adam('m / (1 - b1) / ((v / (1 - b2)).sqrt() + group["e"])'), "reference")
    assert ("stuck at 1" in subject.likeness, faults(subject)) == (True, [])


def test_a_step_may_pull_towards_zero_where_it_has_had_no_gradient(adam, examine):
    assert faults(examine(adam(f"({RIGHT}).where(v > 0, p)"), "options")) == []


def test_choosing_a_back_end_for_complex_parameters_does_not_claim_them(write, examine):
    asks = "def is_plain(p):\n    return not p.is_complex()\n"
    code = ADAM.format(update=RIGHT, gradient="p.grad if is_plain(p) else p.grad.clone()", more="")
    assert [x.kind for x in examine(f"{write(asks + code)}:Adam", "complex").findings] == ["trait"]


@pytest.mark.deep
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("CoupledDecayAdamW", "adam does"),
        ("LateDecayAdamW", "adamw does, but with weight decay applied after the update"),
        ("EarlyEpsAdamW", "adamw does, but with eps added before the bias correction"),
        ("UncorrectedAdam", "adam does, but without bias correction of the second moment"),
        ("StepAheadAdam", "adam does, but with its step count one too high"),
        ("DampedFirstStepSGD", "sgd does, but with the first gradient dampened too"),
        ("CorrectedPeakAdam", "adam does, but with AMSGrad's maximum taken after the bias correction"),
    ],
)
def test_a_convention_is_no_fault_without_a_reference(name, words, examine):
    subject = examine(BY_NAME[name], "reference", "options")
    assert (subject.likeness, faults(subject)) == (f"It steps as {words}", [])


def test_a_switch_that_follows_no_convention_is_a_fault_without_a_reference(examine, varying):
    cls = BY_NAME["SwappedNesterovSGD"]
    subject = examine(cls, "options", fixed=varying(cls, "momentum", "nesterov"))
    assert [x.id for x in faults(subject)] == ["options/momentum+nesterov"]


@pytest.mark.deep
def test_an_ignored_option_is_one_finding_with_a_reference(adam, examine):
    (found,) = faults(examine(adam(more=", amsgrad=False"), "reference", "options", spec="adam"))
    assert "the option amsgrad is ignored" in found.summary


@pytest.mark.deep
def test_float32_inside_is_a_fault_only_if_the_reference_keeps_float64(adam, examine):
    target = adam(gradient="p.grad.float()")
    assert [x.id for x in faults(examine(target, "reference", spec="adam"))] == ["reference/float64"]
    assert faults(examine(target, "reference", against=Target.parse(target))) == []


def test_complex_parameters_are_a_fault_only_if_the_reference_handles_them(adam, examine):
    target = adam()
    for asked, kind in [
        ({}, "trait"),
        ({"against": Target.parse(target)}, "trait"),
        ({"spec": "adam"}, "fault"),
    ]:
        found = examine(target, "complex", **asked).findings
        assert [x.kind for x in found if x.property == "complex"] == [kind]


def test_a_step_that_is_too_large_is_not_taken_for_going_uphill(examine, varying):
    cls = BY_NAME["LongStrideLion"]
    assert examine(cls, "descent", fixed=varying(cls)).findings == []


def test_an_invalid_mix_of_options_is_a_note_and_a_tiny_eps_has_an_effect(examine):
    subject = examine(BY_NAME["FlooredSGD"], "runs", "options")
    assert faults(subject) == []
    assert any("relative=False, lr needs a value" in x.summary for x in subject.findings)


def test_an_option_that_needs_one_that_is_fixed_at_zero_is_no_fault(examine, varying):
    fixed = {**varying(BY_NAME["SGD"], "dampening"), "momentum": 0.0}
    assert faults(examine("torch.optim:SGD", "options", fixed=fixed)) == []


def test_a_step_for_matrices_may_raise_on_a_vector_but_not_on_a_4d_weight(adam, examine):
    target = adam(f"({RIGHT}).flatten(1)")
    (found,) = faults(examine(target, "runs", "layout"))
    assert (found.id, found.summary[:22]) == ("runs", "With a 4-d parameter, ")
