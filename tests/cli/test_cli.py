import errno
import functools
import io
import json
import os
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
import torch

from truestep import cli, commands
from truestep.bench.converge import model
from truestep.commands import timing, verifying
from truestep.reports import console
from truestep.verify import components, runner, verification
from truestep.verify.blackbox import examine, task
from truestep.verify.core.results import Finding
from truestep.verify.optim import registry
from truestep.verify.optim.checks import checks_for

SGD = "truestep.impl.optim:SGD"


@pytest.fixture(autouse=True)
def _outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.deep)])
def test_run_verifies_times_and_reports(whole, entries, request, monkeypatch, capfd):
    if not whole:
        request.getfixturevalue("without_workers")
        for name, value in {"WIDTH": 32, "LAYERS": 1, "CONTEXT": 8}.items():
            monkeypatch.setattr(model, name, value)
        monkeypatch.setattr(
            runner, "checks_for", lambda entry, *_: list(checks_for(entry, depth="quick"))[5:10]
        )
        monkeypatch.setattr(
            examine, "RELATIONS", [x for x in examine.RELATIONS if x.name in ("runs", "layout")]
        )
    monkeypatch.setattr(registry, "ENTRIES", [entries["SGD"]])
    monkeypatch.setattr(registry, "LIMITED", ())
    monkeypatch.setattr(registry, "COMPOSED", ())
    monkeypatch.setattr(components, "TARGETS", {})
    assert cli.main(["run", "--workload", "many-small", "--seed", "7", "--out", "new/folder"]) == 0
    shown = capfd.readouterr()
    assert sorted(shown.err.splitlines()) == [
        "fault    torch.optim:SGD (for comparison; it does not count)",
        f"pass     {SGD}",
    ]
    assert shown.out.splitlines()[-2:] == ["No fault was found in truestep.", "Report: new/folder/index.html"]
    assert "fused-triton (emulated)" in shown.out
    written = sorted(path.name for path in Path("new/folder").iterdir())
    assert written == ["index.html", "reproducers", "run.json", "run.md", "run.xml"]
    assert [path.name for path in Path().iterdir()] == ["new"]
    found = json.loads(Path("new/folder/run.json").read_text())
    assert (found["format"], found["environment"]["seed"]) == (1, 7)
    ((ours,), (theirs,)) = found["subjects"], found["peers"]
    assert (ours["target"], ours["verdict"]) == ("truestep.impl.optim:SGD", "pass")
    assert (theirs["target"], theirs["verdict"]) == ("torch.optim:SGD", "fault")
    assert [row["backend"] for row in found["timings"] if row["seconds"]] == [
        "fused-cpu",
        "fused",
    ]
    sizes = {row["contender"]: round(row["state_bytes_per_parameter"]) for row in found["part_timings"]}
    assert (sizes["truestep float32"], sizes["truestep 8bit"], sizes["truestep kahan"]) == (8, 2, 6)
    assert list(found["cold_start_seconds"]) == ["SGD"]
    assert [(x["verdict"], x["steps"]) for x in found["convergence"]] == [("pass", 30)] * 2
    assert "Training loss" in Path("new/folder/index.html").read_text()


@pytest.mark.parametrize(("flags", "count", "sample"), [([], 2, 5), (["--all-torch"], 14, 1)])
def test_torchs_full_sweep_is_behind_a_flag(flags, count, sample, without_workers, monkeypatch):
    samples = {}
    monkeypatch.setattr(task, "examine", lambda target, request, *_: samples.update({target: request.sample}))
    monkeypatch.setattr(runner, "_examine", lambda *_: None)
    monkeypatch.setattr(components, "TARGETS", {})
    verifying.Verification(cli._parser().parse_args(["run", *flags])).run()
    assert [x for target, x in samples.items() if target.source == "torch.optim"] == [sample] * count
    assert [x for target, x in samples.items() if target.source != "torch.optim"] == [5] * 16


def test_a_later_stage_that_fails_does_not_lose_the_findings(subject, monkeypatch, capsys):
    def fill_up(self):
        raise OSError(errno.ENOSPC, "No space left on device")

    found = verification.Results([subject(Finding("fault", "runs", "It is wrong"))], [], False, None, [])
    monkeypatch.setattr(verification, "verify", lambda *_: found)
    monkeypatch.setattr(timing.Timing, "run", fill_up)
    assert cli.main(["run"]) == 2
    shown = capsys.readouterr()
    assert "It is wrong" in shown.out
    assert shown.err == "truestep: [Errno 28] No space left on device\n"
    assert json.loads(Path("truestep-out/run.json").read_text())["interrupted"]


def _closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return os.fdopen(writer, "w", buffering=1)


@pytest.mark.parametrize("name", ["stdout", "stderr"])
@pytest.mark.parametrize("broken", [_closed_pipe, lambda: None], ids=["pipe", "closed"])
def test_a_stream_that_cannot_be_written_changes_no_status_and_no_file(name, broken, subject, monkeypatch):
    def verify(request, progress, show):
        progress("One", 0, 1)
        show(subject())
        return verification.Results([subject()], [], False, None, [])

    def status(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(sys, name, broken())
            found = cli.main(arguments)
            getattr(sys, name).close()  # This fails if Python's flush at exit would.
        return found

    monkeypatch.setattr(verification, "verify", verify)
    monkeypatch.setattr(console, "LOG_INTERVAL_SECONDS", 0)
    assert status("verify", "pkg.a:One", "pkg.a:Two") == 0
    assert json.loads(Path("truestep-out/verify.json").read_text())["verdict"] == "pass"
    assert status("verify", "--set", "lr") == 2


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's /dev/full")
@pytest.mark.parametrize(("argument", "status"), [("--version", 0), ("fly", 2)])
def test_a_full_log_does_not_give_pythons_status_120(argument, status):
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "truestep", argument]
        variables = os.environ | {"PYTHONUNBUFFERED": ""}
        assert subprocess.run(command, stdout=full, stderr=full, env=variables).returncode == status


def test_progress_shows_in_a_log(monkeypatch, capsys):
    clock = iter([0, 4, 11, 12, 22])
    monkeypatch.setattr(console, "LOG_INTERVAL_SECONDS", 10)
    monkeypatch.setattr(console, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    with console.progress("verify") as progress:
        for done in range(4):
            progress("AdamW", done, 4)
    assert capsys.readouterr().err == "verify: 1/4 after 11 s  AdamW\nverify: 3/4 after 22 s  AdamW\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "--workload", "resnet"], "Unknown workload 'resnet'. Did you mean resnet50? Choose from"),
        (["run", "--workload", "llama"], "Choose from resnet50, gpt2, many-small, or give a"),
        (["run", "--device", "cuda"], "Use --device cpu"),
        (["verify", "--device", "tpu"], "Unknown device 'tpu'. Use cpu, cuda or cuda:N."),
        (["verify", "--device", "cuda:x"], "Unknown device"),
        (["bench", "truestep.impl.optim:Adamw"], "Did you mean AdamW"),
        (["verify", "my opt:Lion"], "is no target"),
        (["verify", "--set", "lr"], "NAME=VALUE"),
        (["verify", "--spec", "adamww"], "Did you mean adamw?"),
        (["verify", "--spec", "sgd", "--against", "torch.optim:SGD"], "one reference"),
        (["verify", "--against", "torch.optim"], "is a module"),
        (["verify", "--baseline", "absent.txt"], "--accept makes one"),
        (["verify", "--baseline", "file"], "file, line 1"),
        (["verify", "--accept", "known"], "--baseline"),
        (["changes", "file"], "is not JSON"),
        (["verify", "--out", "file"], "a file is in the way"),
        (["verify", "--json", "."], "it is a folder"),
        (["verify", "--json", "truestep-out/verify.html"], "Two outputs"),
    ],
)
def test_a_bad_request_gets_one_line_before_any_work(arguments, message, monkeypatch, capsys):
    Path("file").write_text("mine")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cli.main(arguments) == 2
    shown = capsys.readouterr()
    assert (shown.out, shown.err.count("\n")) == ("", 1)
    assert message in shown.err
    assert Path("file").read_text() == "mine"


def test_a_missing_compiler_is_named_before_any_work(monkeypatch, capsys):
    monkeypatch.setenv("CC", "no-such-cc")
    assert cli.main(["run"]) == 2
    assert "CC=no-such-cc was not found. Install gcc or clang" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["fly"],
        ["run", "--seed", "-1"],
        ["bench", "--threads", "0"],
        ["run", "--jobs", "²"],
        ["verify", "--shard", "0/2"],
    ],
)
def test_malformed_arguments(arguments):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)


def test_an_ascii_terminal_does_not_change_the_status(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True))
    monkeypatch.setattr(commands, "execute", lambda options: print("2×") or "pass")
    assert cli.main(["verify"]) == 0
    assert sys.stdout.buffer.getvalue() == b"2\\xd7\n"


def test_a_crash_of_our_own_is_no_verdict(monkeypatch, capsys):
    monkeypatch.setattr(commands, "execute", lambda options: 1 / 0)
    assert cli.main(["verify"]) == 2
    assert "ZeroDivisionError" in capsys.readouterr().err


def _workers(process):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return [int(pid) for pid in children if b"core.worker" in Path(f"/proc/{pid}/cmdline").read_bytes()]


@pytest.mark.skipif(
    not Path(f"/proc/self/task/{os.getpid()}/children").exists(), reason="needs Linux's /proc"
)
@pytest.mark.parametrize("victim", ["worker", pytest.param("group", marks=pytest.mark.deep)])
def test_a_killed_worker_or_ctrl_c_is_no_verdict_and_leaves_no_process(victim):
    command = [sys.executable, "-m", "truestep", "verify", SGD, "--jobs", "1"]
    heeding = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job ignores it.
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True, preexec_fn=heeding
    ) as process:
        while process.poll() is None and not (workers := _workers(process)):
            time.sleep(0.1)
        time.sleep(0.5)
        if victim == "worker":
            os.kill(workers[0], signal.SIGKILL)
        else:
            os.killpg(process.pid, signal.SIGINT)
        _, errors = process.communicate(timeout=300)
    assert process.returncode == 2
    assert "Traceback" not in errors
    assert ("worker process died" if victim == "worker" else "interrupted") in errors.splitlines()[-1]
    assert not Path(f"/proc/{workers[0]}").exists()
