"""Whatever a subject does to its process, the other tasks go on."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from truestep.verify.blackbox.task import task
from truestep.verify.core import discovery
from truestep.verify.core.pool import Pool
from truestep.verify.core.request import Request
from truestep.verify.core.targets import Target
from truestep.verify.core.tasks import TaskQueue
from truestep.verify.core.worker import Limits

UNRULY = """
import ctypes, os, pathlib, subprocess, sys, time

class _Descent(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        print("chatter")
        for p in (p for group in self.param_groups for p in group["params"]):
            if p.numel() == 0:
                self.misbehave()
            if p.grad is not None:
                p.sub_(p.grad)

class Crashes(_Descent):
    def misbehave(self):
        ctypes.string_at(0)

class Eats(_Descent):
    def misbehave(self):
        hoard = []
        while True:
            hoard.append(torch.ones(2**24))

class Exits(_Descent):
    def misbehave(self):
        sys.exit(0)

class Hangs(_Descent):
    def misbehave(self):
        child = subprocess.Popen(["sleep", "600"])
        pathlib.Path(__file__).with_name("pid").write_text(str(child.pid))
        time.sleep(600)

class _ExitsAtOnce(_Descent):
    def step(self):
        sys.exit(0)

class Sound(_Descent):
    def misbehave(self):
        pass
"""


@pytest.fixture
def write(tmp_path):
    def run(code, name="mine.py"):
        (tmp_path / name).write_text(f"import torch\n{code}")
        return str(tmp_path / name)

    return run


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("then_fix", [False, pytest.param(True, marks=pytest.mark.deep)])
def test_each_death_is_a_finding_about_its_subject(then_fix, write, python, tmp_path):
    path = write(UNRULY)
    with Pool(1, Limits()) as pool:
        discovery.resolve(pool, [Target(path)], Request())
        # A worker's size, and not that of this process, which earlier tests may have grown by gigabytes.
        size = max(psutil.Process(worker.pid).memory_info().rss for worker in pool._workers.values())
        pool.limits = Limits(seconds=3, memory_bytes=size + (1 << 29))
        targets = discovery.resolve(
            pool, [Target(write("import os; os.abort()", "early.py")), Target(path)], Request()
        )
        early, *dead, sound = TaskQueue(
            pool,
            [
                task(target, Request(quick=target.name == "Sound", first_fault=target.name != "Exits"))
                for target in targets
            ],
        ).run()
    assert sound.finished
    assert early.findings[0].summary == "It crashes the process: Aborted, as it is imported"
    assert is_gone(int((tmp_path / "pid").read_text()))
    said = [
        "It crashes the process: Segmentation fault",
        "It takes more than",
        "It exits the",
        "It hangs for",
    ]
    for subject, start in zip(dead, said, strict=True):
        assert (subject.verdict, subject.findings[-1].summary[: len(start)]) == ("fault", start)
        assert "float32 [0]" in subject.findings[-1].input
    assert dead[2].finished
    assert dead[2].verdict_on("checkpoint") == ("pass", None)

    (tmp_path / "reproducer.py").write_text(dead[2].findings[-1].script)
    assert python("reproducer.py").returncode == 1
    if then_fix:
        write(UNRULY.replace("sys.exit(0)", "pass"))
        assert python("reproducer.py").returncode == 0


@pytest.mark.deep
def test_a_large_input_that_takes_too_long_is_untested(write):
    path = write(UNRULY.replace("p.numel() == 0", "p.numel() > 4000"))
    with Pool(1, Limits(seconds=3)) as pool:
        (subject,) = TaskQueue(pool, [task(Target(path, "Hangs"), Request())]).run()
    assert subject.verdict == "pass"
    assert "inputs of that size were left out" in subject.findings[-1].summary


@pytest.mark.parametrize("how", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.deep)])
def test_an_interrupted_run_leaves_no_process_and_ctrl_c_keeps_the_results(how, write, tmp_path):
    path = write(UNRULY)
    command = [
        sys.executable,
        "-m",
        "truestep",
        "verify",
        f"{path}:_ExitsAtOnce",
        f"{path}:Hangs",
        "--jobs",
        "1",
    ]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not (tmp_path / "pid").exists():
            time.sleep(0.1)
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, how)  # As a terminal does.
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline and not all(is_gone(member.pid) for member in family):
        time.sleep(0.1)
    assert len(family) == 3
    assert all(is_gone(member.pid) for member in family)
    if how == signal.SIGINT:
        found = json.loads((tmp_path / "truestep-out/verify.json").read_text())
        assert (process.returncode, found["interrupted"]) == (2, True)
        assert [subject["verdict"] for subject in found["subjects"]] == ["fault", "untested"]
