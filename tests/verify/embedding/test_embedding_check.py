import json
import os
import shutil
from pathlib import Path

import planted_embedding
import pytest
from hypothesis import given, settings
from planted_embedding import Plain, planted

from truestep import CannotRun, cli
from truestep.impl.embedding import TableBatchedEmbedding
from truestep.impl.runtime import triton_runtime
from truestep.verify.core.errors import Violation
from truestep.verify.core.evidence import Evidence
from truestep.verify.core.hypothesis_runner import quiet_settings
from truestep.verify.embedding import EmbeddingCheck, built_in, fbgemm, options, strategies
from truestep.verify.embedding.machine_code import compiles_well
from truestep.verify.forked import forked


@pytest.mark.parametrize("path", built_in.paths("cpu"))
def test_each_back_end_passes_and_nothing_is_discarded(path):
    report = built_in.examine(path, "cpu", 1, "fixed" if "triton" in path else "quick")
    assert (report.verdict, report.discarded) == ("pass", 0), report
    assert not [name for name, tally in report.tallies.items() if tally.gap()]


def test_an_independent_implementation_passes():
    report = EmbeddingCheck(Plain).run()
    assert report.verdict == "pass", report
    assert report.tallies["rounding"].moved == 4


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
def test_a_planted_fault_is_caught_and_named(fault, found):
    report = EmbeddingCheck(planted(fault), depth="quick").run()
    assert report.verdict == "fault"
    names = [x.id.replace("adagrad+", "").replace("+sgd", "") for x in report.findings]
    assert any(found in name for name in names), report


def test_forgetting_the_state_and_accepting_bad_input_are_caught():
    class Careless(TableBatchedEmbedding):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options, fused=False, bad_indices="skip")

        def state_dict(self):
            return {key: x * ("sum" not in key) for key, x in super().state_dict().items()}

    report = EmbeddingCheck(Careless, lacks=["rounding", "rowwise_adagrad"], depth="fixed").run()
    assert [x.id for x in report.findings] == ["checkpoint/adagrad", "bad-input"]


def test_declining_is_counted_and_is_no_pass():
    def picky(tables, **options):
        if options["pooling"] == "mean":
            raise NotImplementedError
        return Plain(tables, **options)

    report = EmbeddingCheck(picky, lacks=Plain.lacks, depth="fixed").run()
    assert (report.verdict, report.discarded > 0) == ("untested", True)
    assert "Every case with mean raised" in str(report)
    report = EmbeddingCheck(picky, lacks=[*Plain.lacks, "mean"], depth="quick").run()
    assert (report.verdict, report.discarded) == ("pass", 0)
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
        return built_in.build(built_in.INTERPRETED, *arguments, **given)

    with pytest.raises(Violation, match=r"sqrt\.approx"):
        compiles_well(build, "cpu", strategies.plainest("adagrad"), 90, Evidence())


@pytest.mark.parametrize(
    ("end", "message"),
    [(lambda: os.kill(os.getpid(), 9), "died of SIGKILL"), (lambda: os.read(os.pipe()[0], 1), "within 1 s")],
)
def test_a_crash_or_a_hang_is_a_finding(end, message):
    with pytest.raises(Violation, match=message):
        forked(lambda evidence: end(), Evidence(), 1 if "within" in message else 60)


def test_the_command_checks_a_users_class_and_its_reproducer_follows_the_fix(python, tmp_path):
    source = Path(shutil.copy(planted_embedding.__file__, tmp_path / "mine.py"))
    sound = source.read_text()
    source.write_text(sound.replace("fault = None", "fault = 'mean unscaled'"))
    assert cli.main(["verify", "--embedding", f"{source}:Plain", "--quick", "--out", str(tmp_path)]) == 1
    (subject,) = json.loads((tmp_path / "verify.json").read_text())["subjects"]
    (finding,) = subject["findings"]
    assert (finding["id"], python(finding["reproducer"]).returncode) == ("oracle/mean", 1)
    source.write_text(sound)
    assert python(finding["reproducer"]).returncode == 0


@pytest.mark.skipif(not fbgemm.installed(), reason="FBGEMM is not installed")
def test_fbgemms_known_cpu_faults_are_found(tmp_path):
    assert cli.main(["verify", "--embedding", "fbgemm", "--quick", "--out", str(tmp_path)]) == 1
    (subject,) = json.loads((tmp_path / "verify.json").read_text())["subjects"]
    found = {finding["id"] for finding in subject["findings"]}
    assert found >= {f"oracle/{x}" for x in ("l2", "decoupled", "max_norm", "bfloat16", "mean+weighted")}
    assert "rounding/float16+stochastic" in found
    assert any("shared-apart" in name for name in found)
