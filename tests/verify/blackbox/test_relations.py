"""Each relation catches a planted bug, once, with a reproducer that passes on the sound class.

By default only the options and back ends that matter to a test are varied. The deep tests vary them all, and
`truestep selftest` runs the whole catalogue through every property.
"""

import re

import pytest

from truestep.verify.blackbox.catalogue import CATALOGUE
from truestep.verify.blackbox.examine import RELATIONS
from truestep.verify.core.results import PROPERTIES, Finding

BY_NAME = {known.cls.__name__: known for known in CATALOGUE}

FAULTS = {
    "LateGradientSGD": "runs/fused+missing-grad+momentum",
    "ZeroUpdateLamb": "finite/weight_decay+zero-grad",
    "NegativeVarianceRMSprop": "finite/alpha+centered+steady-grad",
    "EarlyRateDecayAdagrad": "reference/lr_decay",
    "EpsUnderRootAdagrad": "paths/eps+fused",
    "MaximizeStateAdam": "paths/fused+maximize",
    "FirstDtypeSGD": "paths/foreach+half+mixed-dtypes",
    "MaximizeAfterDecayAdadelta": "maximize/maximize+weight_decay",
    "UphillLion": "descent",
    "TurningSGD": "descent/momentum",
    "GrowingLamb": "options/weight_decay",
    "SubtractedEpsAdagrad": "options/eps",
    "RestlessLion": "options/zero-grad",
    "LiteralBetasAdamW": "options/betas",
    "UnrootedCorrectionAdam": "reference",
    "StuckCountAdam": "reference",
    "DoubleDecayAdamW": "options/weight_decay",
    "AddedMeanRMSprop": "options/centered",
    "TroughAdam": "options/amsgrad",
    "DroppedSwitchAdam": "options/bias_correction",
    "MisspeltKeyAdam": "options/bias_correction",
    "ShiftedArgumentsRMSprop": "options/momentum",
    "FixedFloorSGD": "options/eps+tiny-grad",
    "SingleKernelAdamW": "paths/float64+fused",
    "ShiftedStateRMSprop": "paths/foreach+missing-grad",
    "DeadDecayLion": "options/weight_decay",
    "NesterovEditsGradSGD": "gradients/edits-grad+foreach+momentum+nesterov",
    "AliasedMomentumSGD": "gradients/momentum+reused-grad",
    "TensorRateAdagrad": "gradients/lr_decay+tensor-lr",
    "GradStridesAdamW": "layout/fused+grad-strides",
    "LostCopyRMSprop": "layout/foreach+non-contiguous",
    "OverrunLion": "layout/fused+offset-param",
    "LastChunkAdamW": "layout/fused+reversed-elements",
    "MissingGradientEndsRMSprop": "independence/missing-grad",
    "IdleDecayAdamW": "independence/foreach+missing-grad",
    "IdleGroupEndsAdagrad": "groups/missing-grad+two-groups",
    "DefaultBetasAdamW": "groups/betas+group-option",
    "FalsyOptionRMSprop": "groups/group-option+weight_decay",
    "CachedRateLion": "groups/fused+group-option+lr",
    "AddedGroupAdagrad": "groups/added-group",
    "UnsafeCheckpointRMSprop": "checkpoint/weights-only",
    "UnsavedStepAdagrad": "checkpoint/lr_decay+resume",
    "RoundedOnLoadAdamW": "checkpoint/half+resume",
    "StaleOptionsAdadelta": "checkpoint/resume",
    "ComplexSquareAdagrad": "complex/complex",
    "SkipCountsAdamW": "scaler/fused+skipped-step",
    "LostLossAdadelta": "closure/closure",
    "DetachedFirstBufferSGD": "derivatives/backward+differentiable+momentum",
    "RootAtZeroAdam": "derivatives/backward+differentiable+zero-grad",
    "HalfVectorsSGD": "half/fused+half",
    "HalfNormLamb": "half/half+large-tensor",
    "TruncatingSGD": "half/half+rounding",
    "HalfDecayFactorAdamW": "half/fused+half+small-decay",
    "HalfStepCountAdamW": "long-run/half+many-steps",
    "CorrectionTableAdam": "long-run/fused+many-steps",
}
ALSO_VARIED = {"HalfDecayFactorAdamW": ["weight_decay"], "ShiftedArgumentsRMSprop": ["weight_decay"]}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_bug(name, examine, status_of, varying):
    known = BY_NAME[name]
    checked, *trigger = re.split("[/+]", FAULTS[name])
    fixed = varying(known.cls, *trigger, *ALSO_VARIED.get(name, ()))
    subject = examine(known.cls, checked, spec=known.spec, fixed=fixed)
    faults = [finding for finding in subject.findings if finding.kind == "fault"]
    assert [fault.id for fault in faults] == [FAULTS[name]]
    (fault,) = faults
    assert subject.verdict == "fault"
    assert fault.input and fault.right and fault.seen  # noqa: PT018
    assert status_of(fault.script) == 1
    sound = next(
        cls for cls in known.cls.__mro__ if cls.__name__ in BY_NAME and not BY_NAME[cls.__name__].fault
    )
    faulty_import = f"from {known.cls.__module__} import {name}\n"
    on_the_sound_class = fault.script.replace(
        faulty_import, f"from {sound.__module__} import {sound.__name__} as {name}\n"
    )
    assert "truestep" not in fault.script.replace(faulty_import, "")
    assert status_of(on_the_sound_class) == 0


@pytest.mark.parametrize(
    ("name", "properties", "trait"),
    [
        ("InPlaceGradRMSprop", ["gradients"], "modifies .grad in place, on every back end"),
        ("GroupStepAdamW", ["independence", "groups"], "one step count for a whole group"),
        ("GlobalClipLamb", ["independence", "groups"], "a statistic over all parameters"),
        ("RateFloorAdagrad", ["runs"], "the parameters still move"),
        ("RandomStartLion", ["runs", "repeatable", "layout", "checkpoint"], "draws random numbers"),
        ("OrthogonalSGD", ["runs", "layout", "half"], "bfloat16 internally"),
        ("AttributeLion", ["runs"], "deepcopy and pickle lose"),
        ("LateStartRMSprop", ["runs", "options"], "barely move at first"),
        ("HalfEpsAdam", ["finite", "half"], "eps underflow"),
        ("Float32ScalarsAdamW", ["paths"], "float32 scalars"),
    ],
)
def test_a_design_choice_is_a_trait_and_no_fault(name, properties, trait, examine, varying):
    cls = BY_NAME[name].cls
    findings = examine(cls, *properties, fixed=varying(cls, "foreach", "weight_decay")).findings
    assert [finding.summary for finding in findings if finding.kind == "fault"] == []
    assert sum(finding.kind == "trait" and trait in finding.summary for finding in findings) == 1


@pytest.mark.parametrize("name", ["StochasticSGD", "KahanAdamW"])
def test_other_fair_roundings_pass(name, examine, varying):
    cls = BY_NAME[name].cls
    subject = examine(cls, "half", seed=3, fixed=varying(cls, "fused", "weight_decay"))
    assert subject.verdict_on("half") == ("pass", None)


def test_a_back_end_that_is_always_wrong_is_one_finding(examine, varying):
    cls = BY_NAME["PooledTrustLamb"].cls
    subject = examine(cls, "paths", "independence", "groups", fixed=varying(cls, "multi_tensor"))
    assert [finding.id for finding in subject.findings if finding.kind == "fault"] == ["paths/multi_tensor"]


def test_the_same_seed_gives_the_same_result(examine, varying):
    cls = BY_NAME["DeadNesterovSGD"].cls
    fixed = varying(cls, "fused", "momentum", "nesterov")
    first, again, other = (examine(cls, "paths", seed=seed, fixed=fixed) for seed in (4, 4, 5))
    assert first == again != other
    assert [finding.id for finding in first.findings] == [finding.id for finding in other.findings]


def test_every_property_has_a_relation():
    assert list(dict.fromkeys(kind.name for kind in RELATIONS)) == list(PROPERTIES)


def test_a_general_fault_replaces_its_special_case(subject):
    special, other = (
        Finding("fault", "paths", "", ("fused", "lr")),
        Finding("fault", "half", "", ("fused", "half")),
    )
    found = subject(special, other)
    found.add(general := Finding("fault", "paths", "", ("fused",)))
    assert found.findings == [other, general]
