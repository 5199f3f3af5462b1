"""From what happened in a check to its verdict, its finding and its reproducer."""

import dataclasses
import importlib.util
import re
import runpy

import pytest
from hypothesis import reject
from hypothesis import strategies as st

from truestep.impl import optim
from truestep.verify import runner
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.evidence import Evidence
from truestep.verify.optim import checks, registry, results, strategies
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
    monkeypatch.setitem(checks.PROPERTIES, "oracle", lambda *_: reject())
    drawn = st.integers(0, 20).map(lambda seed: Scenario("float32", (), seed=seed))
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
    assert (outcome.verdict, len(outcome.scenario.params), outcome.scenario.steps) == ("fault", 1, 1)
    if not drawn:
        assert re.match(
            r"'param' of tensor 0 at \[\d\] \(float32, step 1\) is .* error .* bound", outcome.reason
        )


def test_a_reproducer_exits_1_until_the_fault_is_fixed(claim, monkeypatch, tmp_path):
    def status(script):
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(script)
        return ended.value.code

    claims = [
        dataclasses.replace(claim, subject=Subject(claim.subject.entry, x)) for x in ("loop", "foreach")
    ]
    with monkeypatch.context() as patch:
        patch.setattr(optim.SGD, "_rule", ascends)
        outcomes = [
            runner.run(Check(x, [strategies.every_option(x.subject.entry, "float32")])) for x in claims
        ]
        (finding,) = results.findings(outcomes, tmp_path)
        assert status(finding["reproducer"]) == 1
    assert status(finding["reproducer"]) == 0
    assert (finding["kind"], finding["property"]) == ("fault", "oracle")
    assert finding["summary"].endswith("2 checks, on loop, foreach")


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        (["pass", "pass"], "pass"),
        (["pass", "untested"], "untested"),
        (["untested", "fault", "pass"], "fault"),
        ([], "untested"),
    ],
)
def test_the_overall_verdict(verdicts, expected):
    assert results.overall(verdicts) == expected


def test_an_infinite_error_is_valid_json(claim):
    outcome = results.Outcome(claim, "fault", Evidence(worst_share=float("inf")), "NaN")
    assert results.row(outcome)["worst_share"] is None


def test_targets():
    names = ["Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD"]
    names += ["Lion", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"]
    for targets in ([], ["truestep.impl.optim"], ["truestep.impl.optim", "truestep.impl.optim:SGD"]):
        assert [entry.name for entry in registry.select(targets)] == names
    assert [entry.name for entry in registry.select(["truestep.impl.optim:Adam"])] == ["Adam"]
    with pytest.raises(CannotRun, match=r"Try truestep\.impl\.optim:Adagrad"):
        registry.select(["Adagard"])
