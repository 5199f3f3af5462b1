"""From what happened in a check to its verdict, its finding and its reproducer."""

import dataclasses
import importlib.util
import re

import pytest
from hypothesis import reject
from hypothesis import strategies as st

from truestep.impl import optim
from truestep.verify import runner, verification
from truestep.verify.core.errors import CannotRun, Violation
from truestep.verify.core.evidence import Evidence
from truestep.verify.core.hypothesis_runner import Failure
from truestep.verify.core.request import Request
from truestep.verify.core.results import Result
from truestep.verify.core.targets import Target
from truestep.verify.optim import checks, outcomes, properties, registry, strategies
from truestep.verify.optim.checks import Check, Claim
from truestep.verify.optim.subject import Subject
from truestep.verify.scenario import Param, Scenario


@pytest.fixture
def claim(entries):
    return Claim(Subject(entries["SGD"], "loop"), "oracle", "float32")


def ascends(param, grad, state, h):
    return {"param": param + h.lr * grad}


@pytest.mark.parametrize(
    ("scenarios", "reason"),
    [
        ([], "no example applies"),
        ([Scenario("float32", (Param((5,)),), ({"lr": 0.0},))], "no parameter moved"),
        ([Scenario("float32", (Param((0,)), Param((5,), missing=(0, 1, 2))))], "no parameter moved"),
        ([Scenario("float16", (Param((500,), grads="ordinary"),), ({"lr": 1e9},))], "could be judged"),
    ],
)
def test_a_check_that_tested_nothing_is_no_pass(claim, scenarios, reason):
    outcome = runner.run(Check(claim, scenarios))
    assert outcome.verdict == "untested"
    assert reason in outcome.reason


def test_a_check_that_discards_everything_is_no_pass(claim, monkeypatch):
    monkeypatch.setitem(checks.JUDGES, "oracle", lambda *_: reject())
    drawn = st.integers(0, 20).map(lambda seed: Scenario("float32", (Param((2,)),), seed=seed))
    outcome = runner.run(Check(claim, [], drawn, 5))
    assert outcome.verdict == "untested"
    assert outcome.evidence.discarded == outcome.evidence.examples > 0


def test_without_triton_its_checks_are_untested(entries, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    outcome = runner.run(Check(Claim(Subject(entries["SGD"], "fused-triton"), "oracle"), []))
    assert (outcome.verdict, outcome.reason[:23]) == ("untested", "Triton is not installed")


def test_the_seed_decides_the_inputs(claim):
    check = Check(claim, [], strategies.scenarios(claim.subject.entry, ["float32"]), 8)
    assert runner.run(check, 5) == runner.run(check, 5) != runner.run(check, 6)


def test_a_crash_of_the_subject_is_a_fault(claim, monkeypatch):
    monkeypatch.setattr(optim.SGD, "_rule", lambda *_: 1 / 0)
    outcome = runner.run(Check(claim, [Scenario("float32", (Param((5,)),))]))
    assert outcome.verdict == "fault"
    assert "step() of SGD (loop) raised ZeroDivisionError" in outcome.reason


@pytest.mark.parametrize("drawn", [False, True])
def test_a_fault_is_shrunk_and_located(claim, monkeypatch, drawn):
    monkeypatch.setattr(optim.SGD, "_rule", ascends)
    strategy = strategies.scenarios(claim.subject.entry, ["float32"])
    large = Scenario("float32", (Param((5,)),) * 9)
    outcome = runner.run(Check(claim, [], strategy, 20) if drawn else Check(claim, [large]))
    scenario = outcome.failure.example
    assert (outcome.verdict, len(scenario.params), scenario.steps) == ("fault", 1, 1)
    if not drawn:
        assert re.match(
            r"'param' of tensor 0 at \[\d\] \(float32, step 1\) is .* error .* bound", outcome.reason
        )


def test_a_finding_keeps_only_the_option_that_it_needs(claim, monkeypatch):
    rule = optim.SGD._rule

    def wrong_with_dampening(param, grad, state, h):
        return rule(param, 2 * grad if h.dampening else grad, state, h)

    monkeypatch.setattr(optim.SGD, "_rule", wrong_with_dampening)
    outcome = runner.run(Check(claim, [strategies.every_option(claim.subject.entry, "float32")]))
    assert outcome.failure.example.describe() == "dampening=0.3; float32 [4]; 1 step"


def test_a_scenario_is_recorded_once_for_all_its_judges(entries, monkeypatch):
    recorded = []
    monkeypatch.setattr(
        runner, "Recording", lambda *x, **y: recorded.append(x[1]) or properties.Recording(*x, **y)
    )
    subject, scenario = Subject(entries["SGD"], "foreach"), strategies.every_option(entries["SGD"], "float32")
    found = runner.run_all(
        [Check(Claim(subject, name), [scenario]) for name in ("oracle", "loop", "torch.optim")]
    )
    assert [outcome.verdict for outcome in found] == ["pass"] * 3
    assert recorded == [scenario]


@pytest.mark.parametrize("reference", ["loop", "torch.optim"])
def test_a_checkpoint_that_is_not_loaded_is_a_fault(reference, entries, monkeypatch):
    monkeypatch.setattr(optim.Adam, "load_state_dict", lambda self, state_dict: None)
    claim = Claim(Subject(entries["Adam"], "foreach"), reference)
    outcome = runner.run(Check(claim, [Scenario("float32", (Param((5,)),), steps=1)]))
    assert "state changed in a checkpoint" in outcome.reason


def test_a_finding_has_its_values_and_a_reproducer_that_follows_the_fix(claim, monkeypatch, exit_status):
    claims = [
        dataclasses.replace(claim, subject=Subject(claim.subject.entry, x)) for x in ("loop", "foreach")
    ]
    result = Result("target")
    with monkeypatch.context() as patch:
        patch.setattr(optim.SGD, "_rule", ascends)
        scenario = strategies.every_option(claim.subject.entry, "float32")
        outcomes.add(result, list(runner.run_all([Check(x, [scenario]) for x in claims])))
        (finding,) = result.findings
        assert exit_status(finding.script) == 1
    assert exit_status(finding.script) == 0
    assert re.findall(r"^(?:from|import) .*", finding.script, re.MULTILINE) == ["import truestep"]
    assert (finding.kind, finding.id) == ("fault", "oracle")
    assert finding.summary.endswith("2 checks, on loop, foreach")
    assert finding.input == "default options; float32 [4]; 1 step"
    assert finding.seen in finding.summary
    assert f"the oracle has {finding.right.partition(',')[0]}:" in finding.summary


@pytest.mark.parametrize(
    ("failing", "ids"),
    [
        (["loop float16"], ["oracle/float16+loop"]),
        (["loop float16", "loop float32"], ["oracle/loop"]),
        (["loop float16", "foreach float16"], ["oracle/float16"]),
        (["loop float16", "foreach float32"], ["oracle/float16+loop", "oracle/float32+foreach"]),
    ],
)
def test_an_id_names_where_the_fault_shows(failing, ids, entries):
    failure = Failure(Scenario("float32", (Param((5,)),)), Violation("it is wrong"))
    found = [
        outcomes.Outcome(
            Claim(Subject(entries["SGD"], backend), "oracle", dtype),
            Evidence(examples=1, moved=1, judged=1),
            failure if f"{backend} {dtype}" in failing else None,
        )
        for dtype in ("float16", "float32")
        for backend in ("loop", "foreach")
    ]
    outcomes.add(result := Result("target"), found)
    assert [finding.id for finding in result.findings] == ids


def test_one_untested_check_keeps_its_subject_from_passing(claim):
    tested = outcomes.Outcome(claim, Evidence(examples=50, moved=50, judged=50))
    result = Result("target", finished=True)
    outcomes.add(result, [tested, tested])
    assert result.verdict == "pass"
    outcomes.add(result, [tested, outcomes.Outcome(claim, Evidence(examples=1, judged=1)), tested])
    assert (result.verdict, result.verdict_on("oracle")[1]) == ("untested", "no parameter moved")


def test_an_infinite_error_is_valid_json(claim):
    outcomes.add(result := Result("target"), [outcomes.Outcome(claim, Evidence(worst_share=float("inf")))])
    assert result.checks[0]["worst_share"] is None


def test_every_built_in_optimizer_is_a_target():
    classes = [name for name in optim.__all__ if hasattr(getattr(optim, name), "backend")]
    assert sorted(registry.targets()) == sorted(f"truestep.impl.optim:{name}" for name in classes)
    with pytest.raises(CannotRun, match=r"Did you mean truestep\.impl\.optim:Adagrad"):
        registry.find("truestep.impl.optim:Adagard")


@pytest.mark.parametrize(("brief", "tasks"), [(False, 2), (True, 1)])
def test_a_brief_run_says_where_it_leaves_out_the_black_box(brief, tasks):
    target = Target.parse("truestep.impl.optim:Lamb")
    found = verification._optimizer_tasks(target, Request(quick=True, brief=brief))
    assert len(found) == tasks
    assert ["black-box" in x.summary for x in found[0].empty.findings] == [True] * brief
