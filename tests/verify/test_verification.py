"""The command, `truestep.check` and the pytest plugin see the same faults in a built-in optimizer."""

import errno
import functools
import json
import os
from pathlib import Path

import pytest

import truestep
from truestep import cli, pytest_plugin
from truestep.impl import optim
from truestep.verify import components, runner, verification
from truestep.verify.blackbox.task import task
from truestep.verify.core import hypothesis_runner, worker
from truestep.verify.core.pool import Pool
from truestep.verify.core.request import Request
from truestep.verify.core.results import PROPERTIES
from truestep.verify.core.targets import Target
from truestep.verify.core.tasks import Task, TaskQueue
from truestep.verify.optim import registry
from truestep.verify.optim.checks import Check, checks_for

SGD = "truestep.impl.optim:SGD"
UNLIMITED = worker.Limits(memory_bytes=1 << 40)


def ascends(param, grad, state, h):
    return {"param": param + h.lr * grad}


def supervised(pool, jobs, heard):
    """In place of `Pool.run`. The children are forked from this process, and see what a test has patched."""
    for job in jobs:
        job.ended = worker.supervise(job.call, pool.limits, functools.partial(setattr, job, "told"))


@pytest.fixture(autouse=True)
def _few_checks(without_workers, subject, monkeypatch, tmp_path):
    """Two oracle checks run. The black-box checks pass, as they do when all back ends share a wrong rule."""

    def passing(target, request):
        result = subject(target=str(target))
        return Task(result, lambda tell, announce: tell(result))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hypothesis_runner, "SHRINK_ATTEMPTS", 1)
    monkeypatch.setattr(verification, "black_box_task", passing)
    monkeypatch.setattr(runner, "checks_for", lambda entry, *_: list(checks_for(entry, depth="quick"))[1:3])


@pytest.mark.parametrize(("verdict", "status"), [("pass", 0), ("fault", 1), ("untested", 3)])
def test_the_command_and_the_function_give_one_verdict(verdict, status, monkeypatch):
    if verdict == "fault":
        monkeypatch.setattr(optim.SGD, "_rule", ascends)
    if verdict == "untested":
        monkeypatch.setattr(
            runner, "checks_for", lambda entry, *_: [Check(next(checks_for(entry)).claim, [])]
        )
    assert cli.main(["verify", SGD, "--json", "found.json"]) == status
    (printed,) = json.loads(Path("found.json").read_text())["subjects"]
    for target in (SGD, optim.SGD):
        (result,) = truestep.check(target)
        assert (result.target, result.verdict, printed["verdict"]) == (SGD, verdict, verdict)
        assert [x.summary for x in result.findings] == [x["summary"] for x in printed["findings"]]
        assert result.evidence == "its oracle and torch.optim"


def test_the_plugin_fails_one_test_for_an_oracle_finding(monkeypatch, tmp_path):
    monkeypatch.setattr(optim.SGD, "_rule", ascends)
    (result,) = truestep.check(SGD)
    assert [name for name in PROPERTIES if pytest_plugin._problems(result, name, tmp_path)] == ["reference"]


def test_a_baseline_accepts_an_oracle_finding_and_no_other(monkeypatch, capsys):
    command = ["verify", SGD, "--baseline", "known.txt"]
    with monkeypatch.context() as patch:
        patch.setattr(optim.SGD, "_rule", ascends)
        Path("known.txt").write_text(f"{SGD} oracle/foreach  # on one back end\n")
        assert cli.main(command) == 1
        Path("known.txt").unlink()
        assert cli.main([*command, "--accept", "known"]) == 0
        assert Path("known.txt").read_text() == f"format 1\n{SGD} oracle  # known\n"
        assert cli.main(command) == 0
        (result,) = truestep.check(SGD, baseline="known.txt")
        assert (result.verdict, result.findings[0].accepted) == ("pass", "known")
    capsys.readouterr()
    assert cli.main(command) == 0
    assert "no longer has oracle" in capsys.readouterr().out


def test_a_crash_in_a_built_in_check_is_a_finding_with_a_reproducer(monkeypatch, exit_status):
    monkeypatch.setattr(worker, "Limits", lambda: UNLIMITED)  # This process may have grown by gigabytes.
    queue = TaskQueue(Pool(1, UNLIMITED), [runner.task(registry.find(SGD), Request())])
    with monkeypatch.context() as patch:
        patch.setattr(Pool, "run", supervised)
        patch.setattr(optim.SGD, "step", lambda self: os._exit(7))
        ((finding,),) = (result.findings for result in queue.run())
        assert exit_status(finding.script) == 1
    assert (finding.id, finding.seen) == ("oracle/fatal+foreach", "it exits the process, with status 7")
    assert exit_status(finding.script) == 0


@pytest.mark.parametrize(
    "make", [lambda x: runner.task(registry.find(SGD), x), lambda x: task(Target.parse(SGD), x)]
)
def test_a_full_disk_is_not_blamed_on_the_subject(make, monkeypatch):
    def fill_up(self):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(optim.SGD, "step", fill_up)
    monkeypatch.setattr(Pool, "run", supervised)
    (result,) = TaskQueue(Pool(1, UNLIMITED), [make(Request())]).run()
    assert result.verdict == "untested"
    assert result.findings[-1].summary.endswith("here. [Errno 28] No space left on device")


def test_shards_split_the_subjects_and_keep_each_ones_tasks(monkeypatch):
    monkeypatch.setattr(TaskQueue, "run", lambda *_: None)
    shards = [verification.verify(Request(shard=(i, 3))).subjects for i in (1, 2, 3)]
    found = [result for shard in shards for result in shard]
    assert sorted(x.target for x in found) == sorted([*registry.targets(), *components.TARGETS.values()])
    assert {x.target for x in found if "oracle" in x.properties} >= {x.target for x in registry.ENTRIES}


def test_each_subject_is_announced_once_and_whole():
    announced = []
    request = Request(targets=tuple(map(Target.parse, [SGD, "torch.optim:SGD"])))
    results = verification.verify(request, finished=announced.append)
    assert announced == results.subjects[::-1]
