"""`make gpu-check`: its verdicts, its limit and its files, and that its own checks can fail."""

import importlib
import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import truestep
from truestep.impl.compiler import encodings
from truestep.impl.optim.backends import fused_triton
from truestep.impl.runtime import triton_runtime
from truestep.verify.core.errors import Violation
from truestep.verify.core.evidence import Evidence
from truestep.verify.optim.subject import Subject

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    return lambda name: importlib.import_module(f"gpu_check.{name}")


@pytest.fixture
def run(tool, monkeypatch, tmp_path):
    """Runs stages of `planted_gpu_checks`."""
    command = tool("command")
    names = ("every_ending", "good", "bad", "interrupted")
    monkeypatch.setattr(command, "STAGES", {name: f"planted_gpu_checks:{name}" for name in names})
    monkeypatch.setattr(tool("stage"), "warm_up", None)
    return lambda *arguments: command.main([*arguments, "--device=cpu", "--jobs=1", f"--out={tmp_path}"])


def verdicts(path):
    return {x["name"]: (x["verdict"], x["reason"]) for x in json.loads(path.read_text())["stage_checks"]}


def test_a_stage_outlives_its_checks_and_stops_when_its_time_is_up(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PLANTED_RESULTS", str(path := tmp_path / "every_ending.json"))
    assert run("every_ending") == 1
    found, late = verdicts(path), ("untested", "the stage's time was up before it finished")
    assert found.pop("broken")[1].endswith("KeyError: 'its own mistake'\n")
    assert found == {
        "passes": ("pass", None),
        "fails": ("fault", "It is wrong"),
        "passes_and_crashes": ("fault", "it crashes the process: Bus error"),
        "unavailable": ("untested", "Python.h is missing"),
        "silent": ("untested", "it tested too little"),
        "timed, and crashes": ("untested", "it crashes the process: Bus error"),
        "graph": ("not run", "it needs a GPU"),
        "hangs": late,
        "last": late,
    }
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
    assert [x.read_text() for x in tmp_path.glob("reproducers/*")] == ["print('again')"]
    assert re.search(r"every_ending +1 +2 +6 +1 ", capsys.readouterr().out)

    cut_off = verdicts(tmp_path / "cut-off")
    assert (cut_off["passes"], cut_off["last"]) == (("pass", None), ("untested", "it has not finished"))


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["good"], 0),
        (["bad", "good"], 1),
        (["good", "--seconds=20"], 3),
        (["good", "--only=nothing"], 3),
        (["good", "bad", "--only=passes"], 0),
        (["interrupted", "bad"], 3),
    ],
)
def test_the_exit_status(arguments, status, run, without_workers, tmp_path):
    assert run(*arguments) == status
    assert (tmp_path / f"{arguments[0]}.json").exists()


def test_a_rehearsal_says_so_and_its_file_can_be_reported(run, without_workers, tmp_path, capsys):
    run("good", "bad")
    assert "rehearsal on the CPU, which shows nothing about a GPU" in capsys.readouterr().out
    assert sorted(truestep.read_results(tmp_path)["verdict"]) == ["fault", "pass"]


def test_a_missing_gpu_and_an_unknown_stage_cannot_run(tool, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert tool("command").main([]) == 2
    with pytest.raises(SystemExit):
        tool("command").main(["kernel"])
    assert re.search("needs CUDA.*Choose from kernels, capture", capsys.readouterr().err, re.DOTALL)


def test_the_rehearsal_names_every_check_of_a_gpu_and_runs_none_that_needs_one(tool):
    for name in ("kernels", "capture", "rest"):
        plan = getattr(tool("correctness"), name)
        on_gpu, on_cpu = ({x.name: x.call for x in plan(device, 0)} for device in ("cuda:0", "cpu"))
        assert all(map(callable, on_gpu.values()))
        assert on_gpu.keys() <= on_cpu.keys()
        assert any(map(callable, on_cpu.values()))
        if name == "capture":
            assert {on_cpu[check] for check in on_gpu} == {"it needs a GPU"}


def test_a_step_that_follows_the_default_device_is_caught(tool, entries, monkeypatch):
    test, subject = tool("trainer_steps").default_device, Subject(entries["SGD"], "fused-triton")
    test(subject, 0, evidence := Evidence(examples=1))
    assert evidence.gap() is None
    monkeypatch.setattr(
        fused_triton.uploads, "upload", lambda x, _: torch.empty(x.shape).to(x.dtype).copy_(x)
    )
    with pytest.raises(Violation, match="raised"):
        test(subject, 0, Evidence())


@pytest.mark.parametrize(
    "name",
    [
        "side_stream",
        "grad_scaler",
        "far_rows",
        pytest.param("many_groups_in_a_graph", marks=pytest.mark.deep),
    ],
)
def test_a_last_launch_that_is_lost_is_caught(name, tool, entries, monkeypatch):
    test = getattr(tool("trainer_steps"), name)
    subject = ("sgd", "cpu") if name == "far_rows" else Subject(entries["SGD"], "fused-triton")
    launch, count, lost = triton_runtime.launch, 0, None

    def counted(*arguments):
        nonlocal count
        if (count := count + 1) != lost:
            launch(*arguments)

    monkeypatch.setattr(triton_runtime, "launch", counted)
    test(subject, 0, evidence := Evidence(examples=1))
    assert evidence.gap() is None
    count, lost = 0, count
    with pytest.raises(Violation, match="differ"):
        test(subject, 0, Evidence())


@pytest.mark.deep
@pytest.mark.parametrize("stage", ["kernels", "capture", "speed", "embedding", "converge", "rest"])
def test_make_rehearses_a_stage_without_the_packages_that_a_gpu_machine_may_lack(
    stage, tmp_path, monkeypatch
):
    for name in ("asv", "json5", "msgspec", "platformdirs"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    settings = [f"STAGE={stage}", "DEVICE=cpu", f"PYTHON={sys.executable}", f"GPU_OUT={tmp_path}"]
    subprocess.run(["make", "gpu-check", *settings], cwd=ROOT, check=True)
    assert "pass" in {verdict for verdict, _ in verdicts(tmp_path / f"{stage}.json").values()}


@pytest.mark.parametrize("name", ["bits_of_the_cpu", "replayed", "far_blocks"])
def test_a_last_scale_that_is_wrong_is_caught(name, tool, entries, monkeypatch):
    formats, subject = tool("formats"), Subject(entries["AdamW"], "foreach")
    test, given = getattr(formats, name), subject if name == "far_blocks" else (subject, formats.CASES[0])
    encode, count, wrong = encodings.encode_blocks, 0, None

    def counted(values, noise):
        nonlocal count
        codes, scales = encode(values, noise)
        scales[-1, 0] += (count := count + 1) == wrong
        return codes, scales

    monkeypatch.setattr(encodings, "encode_blocks", counted)
    test(given, 0, evidence := Evidence(examples=1))
    assert evidence.gap() is None
    count, wrong = 0, count
    with pytest.raises(Violation, match="differ"):
        test(given, 0, Evidence())


@pytest.mark.parametrize(("seconds", "is_marked"), [(1.2e-3, False), (1.4e-3, True)])
def test_a_format_is_timed_beside_the_plain_step(seconds, is_marked, tool):
    def row(name, seconds, size):
        timing = {"library": "truestep", "backend": "fused-triton", "workload": "gpt2", "dtype": "float32"}
        timing |= {"seconds": seconds, "bytes_per_second": size / seconds, "limit_bytes_per_second": 3e12}
        return SimpleNamespace(
            check=SimpleNamespace(name=name), timings={"timings": [timing]}, verdict="pass"
        )

    rows = [row("AdamW on gpt2, float32", 1e-3, 3e9), row("AdamW on gpt2, float32, x=8bit", seconds, 2e9)]
    stage = SimpleNamespace(name="speed", rows=rows, seconds=1, path="speed.json")
    plain, stored = tool("summary").of([stage], "pass", "cuda").splitlines()[1:3]
    assert plain.endswith("for 3,000.0 MB, 100% of 3,000 GB/s")
    assert f"{seconds * 1e3:.2f} times the plain step" in stored
    assert ("BELOW THE AIM" in stored) == is_marked
