"""`.ci/run` in a small repository, with stand-ins for make and truestep."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TRUESTEP = f"""#!{sys.executable} -IS
import json, os, sys
if sys.argv[1:] == ["verify", "--quick"]:
    sys.exit(int(os.environ.get("VERIFY_STATUS", 0)))
print("called:", *sys.argv[1:4])
status, cases, error = json.loads(os.environ["ANSWERS"])[sys.argv[2] if sys.argv[1] == "gate" else "selftest"]
if cases is not None:
    open("truestep-out/gate.json", "w").write(json.dumps({{"cases": cases}}))
print(error, file=sys.stderr)
sys.exit(status)
"""


def answer(status, *cases, error=""):
    described = [
        {"name": "b.time_it", "verdict": x, "pairs": pairs, "failed_on": on} for x, pairs, *on in cases
    ]
    return status, described or None, error


PASSES = answer(0, ("pass", 4))
UNDECIDED = answer(3, ("pass", 4), ("undecided", 2))
NOTHING = answer(3, ("undecided", 0))
BASE_FAILS = answer(3, ("pass", 4), ("failed", 0, "base"))
BASE_UNBUILT = answer(2, error="truestep: Building the base, HEAD~1, failed: no compiler")


@pytest.fixture
def ci(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / ".ci", tmp_path / ".ci")
    (tools := tmp_path / ".venv/bin").mkdir(parents=True)
    scripts = dict.fromkeys(("make", "cc", "chromium"), "#!/bin/sh\n") | {"truestep": TRUESTEP}
    for name, text in scripts.items():
        (tools / name).write_text(text)
        (tools / name).chmod(0o755)
    (tmp_path / "truestep-out").mkdir()
    (tmp_path / "truestep-out/gate.json").write_text(json.dumps({"cases": UNDECIDED[1]}))  # An earlier run's.

    def git(*arguments):
        command = ["git", "-c", "user.name=ci", "-c", "user.email=", *arguments]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    def run(parent=PASSES, itself=PASSES, selftest=0, commits=2):
        """Whether it is green, what truestep was called with, and the commit."""
        git("init")
        for _ in range(commits):
            git("commit", "--allow-empty", "-m", "A change")
        answers = json.dumps({"HEAD~1": parent, "HEAD": itself, "selftest": answer(selftest)})
        variables = os.environ | {"PATH": f"{tools}:{os.environ['PATH']}", "ANSWERS": answers}
        done = subprocess.run(["bash", tmp_path / ".ci/run"], env=variables, capture_output=True, text=True)
        calls = [line.split()[1:] for line in done.stdout.splitlines() if line.startswith("called:")]
        return done.returncode == 0, calls, git("rev-parse", "HEAD")

    return run


@pytest.mark.parametrize(
    ("parent", "green"),
    [
        pytest.param(PASSES, True, id="pass"),
        pytest.param(UNDECIDED, True, id="undecided"),
        pytest.param(answer(1, ("slower", 4)), False, id="slower"),
        pytest.param(answer(1, ("failed", 0, "head")), False, id="the head breaks a benchmark"),
        pytest.param(answer(3, ("pass", 4), ("failed", 0, "base", "head")), False, id="its file is broken"),
        pytest.param(answer(3, ("pass", 4), ("failed", 1, "head")), False, id="it fails now and then"),
        pytest.param(answer(2, error="Traceback (most recent call last):"), False, id="crash"),
        pytest.param(answer(2, error="truestep: Building the head, HEAD, failed"), False, id="no build"),
        pytest.param(answer(137), False, id="killed"),
        pytest.param(answer(3), False, id="no result file"),
    ],
)
def test_only_a_pass_or_an_undecided_measurement_is_green(ci, parent, green):
    found, calls, _ = ci(parent)
    assert (found, [call[1] for call in calls]) == (green, ["--shard", "HEAD~1"])


@pytest.mark.parametrize("parent", [NOTHING, BASE_FAILS, BASE_UNBUILT], ids=["nothing", "fails", "unbuilt"])
def test_a_broken_parent_is_no_alarm_if_the_head_works(ci, parent):
    green, calls, _ = ci(parent)
    assert (green, [call[1] for call in calls]) == (True, ["--shard", "HEAD~1", "HEAD"])
    assert not ci(parent, itself=parent)[0]


def test_without_a_parent_the_head_must_still_be_measured(ci):
    green, calls, _ = ci(commits=1)
    assert (green, [call[1] for call in calls]) == (True, ["--shard", "HEAD"])
    assert not ci(itself=NOTHING, commits=0)[0]


@pytest.mark.parametrize("status", [1, 2, 3])
def test_a_share_of_the_selftest_is_chosen_by_the_commit_and_must_pass(ci, status):
    green, [(command, _, shard)], commit = ci(selftest=status, commits=status)
    index, count = map(int, shard.split("/"))
    assert (green, command, index) == (False, "selftest", int(commit[:7], 16) % count + 1)


@pytest.mark.parametrize("status", ["1", "3"])
def test_the_built_in_checks_must_pass(ci, status, monkeypatch):
    monkeypatch.setenv("VERIFY_STATUS", status)
    assert not ci()[0]
