import functools
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import planted_embedding
import pytest
from hypothesis import given, settings
from planted_embedding import Plain, planted

from truestep import CannotRun, cli
from truestep.impl.embedding import TableBatchedEmbedding
from truestep.impl.runtime import triton_runtime
from truestep.verify import components, report
from truestep.verify.core.errors import Violation
from truestep.verify.core.evidence import Evidence
from truestep.verify.core.hypothesis_runner import quiet_settings
from truestep.verify.core.request import Request
from truestep.verify.core.worker import Limits
from truestep.verify.embedding import EmbeddingCheck, built_in, check, fbgemm, options, strategies
from truestep.verify.embedding.machine_code import compiles_well


def compile_one(inspect, *arguments):
    with mock.patch.object(options, "OPTIMIZERS", ["adagrad"]):
        return inspect(*arguments)


@pytest.mark.parametrize("quick", [True, pytest.param(False, marks=pytest.mark.deep)])
@pytest.mark.parametrize("path", built_in.paths("cpu"))
def test_each_back_end_passes_and_nothing_is_discarded(path, quick, monkeypatch):
    if quick and "triton" in path:  # Compiling is slow. CI's `truestep verify --quick` checks the rest.
        monkeypatch.setattr(check, "PROPERTIES", {"oracle": check.PROPERTIES["oracle"]})
        monkeypatch.setattr(built_in, "_inspect", functools.partial(compile_one, built_in._inspect))
    built_in.examine(path, Request(seed=1, quick=quick), (told := []).append)
    result = told[-1]
    assert (result.verdict, result.discarded) == ("pass", 0), result
    assert not [name for name, tally in result.tallies.items() if tally.gap()]


@pytest.mark.parametrize("name", ["oracle", "machine-code"])
def test_a_built_in_back_ends_reproducer_runs(name, monkeypatch, exit_status):
    pytest.importorskip("triton")
    case = strategies.simplest("adagrad")
    example = case if name == "oracle" else (case, 90)
    script = report.script(repr(components.TARGETS["embedding"]), name, example, backend=built_in.EMULATED)
    assert exit_status(script) == 0
    monkeypatch.setattr(TableBatchedEmbedding, "forward", lambda *_, **__: 1 / 0)
    assert exit_status(script) == 1


def test_an_independent_implementation_passes(monkeypatch):
    monkeypatch.setattr(check, "_EXAMPLES", {"oracle": 10})
    result = EmbeddingCheck(Plain).run()
    assert result.verdict == "pass", result
    assert result.tallies["rounding"].moved == 4


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        ("one by one", "oracle/duplicates"),
        ("shared twice", "oracle/duplicates+shared"),
        ("eps under the root", "oracle/adagrad"),
        ("mean unscaled", "oracle/mean"),
        ("summed in half", "float16"),
        ("neighbour touched", "oracle"),
        ("stale lr", "oracle/lr-change"),
        ("biased rounding", "rounding/bfloat16+stochastic"),
        ("one noise for a row", "rounding/float16+stochastic"),
        ("same noise each step", "rounding/float16+stochastic"),
        ("nearest for tiny values", "rounding/float16+stochastic"),
    ],
)
def test_a_planted_fault_is_caught_and_named(fault, found, monkeypatch):
    name = "rounding" if found.startswith("rounding") else "oracle"
    monkeypatch.setattr(check, "_EXAMPLES", {})
    monkeypatch.setattr(check, "PROPERTIES", {name: check.PROPERTIES[name]})
    monkeypatch.setattr(Plain, "lacks", [x for x in Plain.lacks if x not in ("bad-input", "checkpoint")])
    result = EmbeddingCheck(planted(fault), depth="quick").run()
    assert result.verdict == "fault"
    names = [x.id.replace("adagrad+", "").replace("+sgd", "") for x in result.findings]
    assert any(found in name for name in names), result


def test_forgetting_the_state_and_accepting_bad_input_are_caught(monkeypatch):
    monkeypatch.setattr(check, "_EXAMPLES", {})

    class Careless(TableBatchedEmbedding):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options, fused=False, bad_indices="skip")

        def state_dict(self):
            return {key: x * ("sum" not in key) for key, x in super().state_dict().items()}

    result = EmbeddingCheck(Careless, lacks=["rounding", "rowwise_adagrad"], depth="quick").run()
    assert [x.id for x in result.findings] == ["checkpoint/adagrad", "bad-input"]


def test_declining_is_counted_and_is_no_pass(monkeypatch):
    monkeypatch.setattr(check, "_EXAMPLES", {"oracle": 5})

    def picky(tables, **options):
        if options["pooling"] == "mean":
            raise NotImplementedError
        return Plain(tables, **options)

    result = EmbeddingCheck(picky, lacks=Plain.lacks, depth="quick").run()
    assert (result.verdict, result.discarded > 0) == ("untested", True)
    assert "Every case with mean raised" in str(result)
    result = EmbeddingCheck(picky, lacks=[*Plain.lacks, "mean"], depth="quick").run()
    assert (result.verdict, result.discarded) == ("pass", 0)
    with pytest.raises(CannotRun, match="Did you mean max_norm"):
        EmbeddingCheck(Plain, lacks=["maxnorm"])


@settings(quiet_settings(), max_examples=50)
@given(strategies.cases(options.OPTIMIZERS, []))
def test_dropping_an_option_takes_it_away_and_adds_none(case):
    for name in options.of(case) & options.OPTIONS.keys():
        simpler = options.OPTIONS[name].drop(case)
        assert options.of(simpler) <= options.of(case) - {name}


def test_inexact_machine_code_is_caught(monkeypatch):
    pytest.importorskip("triton")
    compile_for = triton_runtime.compile_for
    monkeypatch.setattr(
        triton_runtime, "compile_for", lambda x, *rest: compile_for(x.replace("sqrt_rn", "sqrt"), *rest)
    )

    def build(*arguments, **given):
        return built_in.build(built_in.EMULATED, *arguments, **given)

    with pytest.raises(Violation, match=r"sqrt\.approx"):
        compiles_well(build, "cpu", strategies.simplest("adagrad"), 90, Evidence())


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (lambda: os.kill(os.getpid(), 9), "crashes the process: Killed"),
        (lambda: os.read(os.pipe()[0], 1), "hangs for more than 1 s"),
    ],
)
def test_a_crash_or_a_hang_is_a_finding(end, message):
    with pytest.raises(Violation, match=message):
        check._isolated(lambda evidence: end(), Evidence(), Limits(1 if "hangs" in message else 60, 1 << 40))


def test_the_command_checks_a_users_class_and_its_reproducer_follows_the_fix(exit_status, tmp_path):
    source = Path(shutil.copy(planted_embedding.__file__, tmp_path / "mine.py"))
    sound = source.read_text()
    # In deterministic mode, no check could show that a class is not repeatable.
    guard = "assert not torch.are_deterministic_algorithms_enabled()\n"
    source.write_text(sound.replace("fault = None", "fault = 'mean unscaled'") + guard)
    assert cli.main(["verify", "--embedding", f"{source}:Plain", "--quick", "--out", str(tmp_path)]) == 1
    (subject,) = json.loads((tmp_path / "verify.json").read_text())["subjects"]
    (finding,) = subject["findings"]
    assert (finding["id"], exit_status(finding["script"])) == ("oracle/mean", 1)
    source.write_text(sound)
    assert exit_status(finding["script"]) == 0


@pytest.mark.skipif(not fbgemm.installed(), reason="FBGEMM is not installed")
def test_fbgemms_known_cpu_faults_are_found(tmp_path, exit_status):
    """And the baseline that the first release wrote for them still accepts each."""
    stored = ["--baseline", str(Path(__file__).parents[1] / "data" / "baseline-1.txt")]
    assert cli.main(["verify", "--embedding", "fbgemm", "--quick", "--out", str(tmp_path), *stored]) == 0
    (subject,) = json.loads((tmp_path / "verify.json").read_text())["subjects"]
    found = {finding["id"] for finding in subject["findings"]}
    assert found >= {f"oracle/{x}" for x in ("l2", "decoupled", "max_norm", "bfloat16", "mean+weighted")}
    assert "rounding/float16+stochastic" in found
    assert any("shared-apart" in name for name in found)
    assert exit_status(next(x["script"] for x in subject["findings"] if x["id"] == "oracle/l2")) == 1
