"""The whole gate, on a small project. Its verdicts on each kind of case are in test_verdicts.py."""

import errno
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import truestep
from truestep import cli
from truestep.bench.gate import link
from truestep.impl import files
from truestep.reports import console

ROOT = Path(__file__).parents[3]
STORED = Path(__file__).with_name("data")
ONE = "def time_it(): toy.spend(toy.COST)"


def files_of(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_each_kind_of_benchmark_gets_its_ratio_and_verdict(toy):
    suite = """
import itertools, sys, types

class Costs:
    params = ["same", "plus2", "plus5", "half", "=lenient|"]
    def time_it(self, name): toy.spend(toy.COSTS.get(name, 1) / 100)

CALLS = itertools.count(1)
def time_periodic(): toy.spend(0.0001 * (1 + toy.HEAVY * (next(CALLS) % 40 == 0)))

class Prepared:
    def setup_cache(self): return 0.01
    def setup(self, cost):
        toy.spend(toy.HEAVY / 1000)
        self.stack = [cost]
    def time_it(self, cost): toy.spend(self.stack.pop())

class Event:
    def __init__(self, enable_timing): pass
    def record(self): self.at = Cuda.clock
    def synchronize(self): pass
    def elapsed_time(self, end): return 1000 * (end.at - self.at)

class Cuda:
    clock = 0
    def setup(self):
        cuda = types.SimpleNamespace(is_initialized=lambda: True, device_count=lambda: 2, Event=Event)
        cuda.synchronize, self.queued = self.synchronize, [0, 0]
        sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
    def time_launch(self):
        toy.spend(0.01)
        self.queued = [1, toy.HEAVY]
    def synchronize(self, device):
        Cuda.clock += self.queued[device]
        self.queued[device] = 0

def peakmem_it(): b"x" * toy.BYTES
def track_zero(): return 0
"""
    toy.commit(package="COSTS = {}; HEAVY = 0; BYTES = 1", suite=suite)
    costs = {"plus2": 1.02, "plus5": 1.05, "half": 0.5, "=lenient|": 1.1}
    toy.commit("<b>@someone | `x`", package=f"COSTS = {costs}; HEAVY = 20; BYTES = 40_000_000")
    assert toy.gate("HEAD~1", "HEAD", "--threshold", "lenient=20", "--threshold", "5") == 1
    assert toy.verdicts == {
        "Costs.time_it('same')": "pass",
        "Costs.time_it('plus2')": "pass",
        "Costs.time_it('plus5')": "slower",
        "Costs.time_it('half')": "faster",
        "Costs.time_it('=lenient|')": "pass",
        "time_periodic": "slower",
        "Prepared.time_it": "pass",
        "Cuda.time_launch": "slower",
        "peakmem_it": "slower",
        "track_zero": "pass",
    }
    slowed = toy.cases["Costs.time_it('plus5')"]
    assert [slowed[key] for key in ("low", "ratio", "high")] == pytest.approx([1.05] * 3)
    assert (slowed["base"]["value"], slowed["head"]["value"]) == pytest.approx((0.01, 0.0105))
    assert toy.cases["time_periodic"]["ratio"] == pytest.approx(1.5, abs=0.03)
    assert toy.cases["peakmem_it"]["head"]["page_faults"] > toy.cases["peakmem_it"]["base"]["page_faults"]
    assert toy.cases["Cuda.time_launch"]["head"]["value"] == pytest.approx(21)
    stored = json.loads((STORED / "gate.json").read_text())
    assert stored.keys() == toy.result.keys()
    assert stored["cases"][0].keys() <= slowed.keys()
    markdown = (toy.out / "gate.md").read_text()
    assert r"lenient\|" in markdown
    assert "<b>" not in markdown
    assert "@someone" not in markdown

    compared = toy.asv("compare", "HEAD~1", "HEAD", "--factor", "1.04")
    assert any("1.05" in line and "plus5" in line for line in compared.splitlines())
    toy.asv("publish")
    assert list((toy.root / "html/graphs").rglob("b.Costs.time_it.json"))
    table = truestep.read_results(toy.out / "gate.json").query("benchmark == @slowed['name']")
    assert sorted(table["value"]) == pytest.approx([0.01, 0.0105])


def test_what_fails_on_one_side_is_named_and_never_a_pass(toy):
    suite = """
import os, time

def on(side): return toy.SIDE == side
def time_raises(): toy.spend(0.01 / on("base"))
def time_raised(): toy.spend(0.01 / on("head"))
def time_segfaults(): os.kill(os.getpid(), 11) if on("head") else toy.spend(0.01)
def time_exits(): os._exit(0) if on("head") else toy.spend(0.01)
def time_hangs(): time.sleep(999) if on("head") else toy.spend(0.01)
time_hangs.timeout = 2
def track_nan(): return float("nan") if on("head") else 1
def track_from_zero(): return int(on("head"))

class Skipped:
    params = ["head", "both"]
    def setup(self, where):
        if where == "both" or on(where): raise NotImplementedError
    def time_it(self, where): toy.spend(0.01)
"""
    module = {"benchmarks/other.py": "from toy import OLD\ndef track_it(): return OLD"}
    toy.commit(package="SIDE = 'base'; OLD = 1", suite=suite + "def track_old(): return 1", files=module)
    toy.commit(package="SIDE = 'head'", suite=suite + "def track_renamed(): return 1")
    assert toy.gate("HEAD~1") == 1
    unimportable, place = toy.cases.pop("other.track_it"), "on the head it cannot be imported: its module"
    assert (unimportable["verdict"], unimportable["presence"]) == ("failed", "both")
    assert unimportable["reason"].startswith(
        f"{place} raises ImportError: cannot import name 'OLD' from 'toy'"
    )
    assert {name: (x["verdict"], x["presence"], x["reason"]) for name, x in toy.cases.items()} == {
        "time_raises": ("failed", "both", "on the head it raises ZeroDivisionError: float division by zero"),
        "time_raised": ("failed", "both", "on the base it raises ZeroDivisionError: float division by zero"),
        "time_segfaults": ("failed", "both", "on the head it crashes: Segmentation fault"),
        "time_exits": ("failed", "both", "on the head it exits with status 0"),
        "time_hangs": ("failed", "both", "on the head it hangs for more than 2 s"),
        "track_nan": ("undecided", "both", "on the head it is skipped"),
        "track_from_zero": ("slower", "both", "it rose from 0 to 1"),
        "Skipped.time_it('head')": ("undecided", "both", "on the head it is skipped"),
        "Skipped.time_it('both')": ("undecided", "neither", "on both sides it is skipped"),
        "track_old": ("undecided", "gone", "it is gone from the head, or renamed"),
        "track_renamed": ("pass", "new", None),
    }


def test_in_a_git_hook_the_working_tree_is_judged_and_nothing_of_the_users_changes(toy, monkeypatch):
    threaded = """
from concurrent.futures import ThreadPoolExecutor
POOL = ThreadPoolExecutor(1)
POOL.submit(int).result()
def track_a_thread_from_import(): return POOL.submit(int, "1").result(5)
"""
    toy.commit(package="COST = 0.01", suite=threaded + ONE)
    assert toy.gate("HEAD", "HEAD", "--budget", "1e-9") == 3
    assert "are the same commit" in toy.printed
    toy.write({"staged.txt": "staged"})
    toy.git("add", "staged.txt")
    toy.write({"benchmarks/added.py": "import toy\ndef track_it(): return toy.NEW"})
    toy.write(package="COST = 0.02; NEW = 1")
    # As in truestep's own repository, the worker's script is among the files that have changed.
    monkeypatch.setattr(
        link, "_SCRIPT", shutil.copytree(link._SCRIPT.parent, toy.root / "worker") / "main.py"
    )
    monkeypatch.setenv("GIT_DIR", str(toy.root / ".git"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(toy.root / ".git/index"))
    before = files_of(toy.root)
    assert toy.gate("HEAD") == 1
    assert files_of(toy.root) == before
    assert toy.verdicts == {
        "time_it": "slower",
        "track_a_thread_from_import": "pass",
        "added.track_it": "undecided",
    }
    assert toy.cases["added.track_it"]["presence"] == "new"
    assert "keeps its own" in toy.printed


def test_a_head_that_is_wrong_is_red_and_not_timed(toy):
    check = '"truestep": {"check": ["-c", "import toy; exit(toy.SAYS)"]}, "repo"'
    toy.commit(package="COST = 0.02", suite=ONE, files={"asv.conf.json": toy.config.replace('"repo"', check)})
    toy.write(package="COST = 0.01; SAYS = 'off by one'")
    assert (toy.gate("HEAD"), toy.cases) == (1, {})
    assert "off by one" in toy.printed


def test_a_full_disk_loses_neither_the_table_nor_an_earlier_file(toy, monkeypatch):
    def flush(path):
        if path.parent == earlier.parent:
            raise OSError(errno.ENOSPC, "No space left on device")

    toy.commit(package="COST = 0.01", suite=ONE)
    (earlier := toy.root.parent / "out/gate.json").parent.mkdir()
    earlier.write_text('{"cases": []}')
    monkeypatch.setattr(files, "flush", flush)
    assert toy.gate("HEAD", "--budget", "1e-9") == 2
    assert ["undecided", "b.time_it"] in [line.split()[:2] for line in toy.printed.splitlines()]
    assert toy.error.startswith(f"truestep: Cannot write {earlier}: No space left on device.")
    assert earlier.read_text() == '{"cases": []}'


def test_a_closed_pipe_loses_no_file(toy, monkeypatch):
    def print_table(*table):
        raise BrokenPipeError

    toy.commit(package="COST = 0.01", suite=ONE)
    monkeypatch.setattr(console, "print_table", print_table)
    toy.gate("HEAD", "--budget", "1e-9")
    assert toy.verdicts == {"time_it": "undecided"}
    assert (toy.out / "gate.md").exists()
    assert (toy.out / "asv/benchmarks.json").exists()


@pytest.mark.deep
def test_what_the_head_drops_or_adds_is_named_whatever_is_checked_out(toy):
    toy.commit(package="", suite="def track_old(): return 1")
    toy.commit(suite="def track_new(): return 1")
    toy.git("checkout", "HEAD~1")
    assert toy.gate("HEAD", "main") == 3
    assert {name: x["presence"] for name, x in toy.cases.items()} == {"track_old": "gone", "track_new": "new"}


@pytest.mark.deep
def test_calibration_leaves_the_projects_results_alone(toy):
    toy.commit(package="COST = 0.01", suite=ONE)
    assert toy.gate("--calibrate", "--budget", "1e-9") == 3
    assert toy.result["calibration"]["runs"] == toy.result["calibration"]["undecided"] == 1
    assert not (toy.root / "results").exists()


@pytest.mark.deep
def test_the_loser_of_a_race_between_the_sides_is_not_blamed(toy, tmp_path):
    suite = f"""
import fcntl
def setup():
    global HELD
    HELD = open({str(tmp_path / "lock")!r}, "w")
    fcntl.flock(HELD, fcntl.LOCK_EX | fcntl.LOCK_NB)
def teardown(): HELD.close()
def track_a(): return 1
def track_b(): return 1
def track_c(): return 1
"""
    toy.commit(package="", suite=suite)
    assert toy.gate("HEAD") == 3
    assert all("only while the other side runs" in case["reason"] for case in toy.cases.values())


@pytest.mark.parametrize(
    "number",
    [signal.SIGKILL, *(pytest.param(x, marks=pytest.mark.deep) for x in (signal.SIGINT, signal.SIGTERM))],
)
def test_no_worker_outlives_the_gate(toy, tmp_path, number):
    begun = tmp_path / "begun"
    toy.commit(package="", suite=f"import time\ndef time_it(): open({str(begun)!r}, 'w'); time.sleep(999)")
    before = files_of(toy.root)
    command = [sys.executable, "-m", "truestep", *toy.command("HEAD")]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as gate:
        while not begun.exists() and gate.poll() is None:
            time.sleep(0.05)
        workers = psutil.Process(gate.pid).children(recursive=True)
        gate.send_signal(number)
    assert gate.returncode == (-number if number == signal.SIGKILL else 2)
    assert len(workers) == 5  # With the warden.
    _, left = psutil.wait_procs(workers, timeout=3)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in left)
    assert files_of(toy.root) == before


def test_this_repositorys_configuration_loads_with_what_the_action_installs(python):
    code = f"""
import pathlib, sys
sys.modules.update(dict.fromkeys(["torch", "triton", "hypothesis", "msgspec", "pandas", "safetensors"]))
import asv.machine
from truestep.commands import gate
print(gate.choose(pathlib.Path({str(ROOT / "asv.conf.json")!r}), [], None).settings.check[-2:])
print(bool(asv.machine.Machine.load(_path="machine.json", machine="box").gpu))
"""
    done = python("-c", code)
    assert done.stdout.splitlines()[-2:] == ["['verify', '--quick']", "True"], done.stderr


def test_the_first_releases_files_open(tmp_path):
    def rows(path, *columns):
        table = truestep.read_results(STORED / path).fillna({"value": 0})
        return sorted(table[["benchmark", *columns]].itertuples(index=False, name=None))

    same, double = "b.Costs.time_it('same')", "b.Costs.time_it('double')"
    timed = [(double, "ok", 1 / 64), (double, "ok", 1 / 32), (same, "ok", 1 / 64), (same, "ok", 1 / 64)]
    assert rows("gate.json", "status", "value")[:5] == [*timed, ("b.time_raises", "failed", 0)]
    assert rows("asv", "status", "value")[:5] == [*timed, ("b.time_raises", "failed", 0)]
    assert rows("calibration.json", "status", "value") == timed[2:]
    verdicts = {name: verdict for name, verdict in rows("gate.json", "verdict") if verdict}
    assert verdicts == {
        same: "pass",
        double: "slower",
        "b.time_raises": "failed",
        "b.track_old": "undecided",
        "correctness check": "pass",
    }
    assert cli.main(["report", str(STORED), "--out", str(tmp_path)]) != cli.COULD_NOT_RUN
    assert "time_raises" in next(tmp_path.glob("*.html")).read_text()


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGHUP, marks=pytest.mark.deep)])
def test_no_build_outlives_the_gate(toy, tmp_path, number):
    slow = f"import os, time\nopen({str(tmp_path)!r} + f'/{{os.getpid()}}.pid', 'w')\ntime.sleep(99)"
    toy.commit(package="", suite=ONE, files={"install.py": slow})
    with subprocess.Popen([sys.executable, "-m", "truestep", *toy.command("HEAD")]) as gate:
        while len(list(tmp_path.glob("*.pid"))) < 2 and gate.poll() is None:
            time.sleep(0.05)
        builds = [psutil.Process(int(path.stem)) for path in tmp_path.glob("*.pid")]
        gate.send_signal(number)
    _, left = psutil.wait_procs(builds, timeout=3)
    assert len(builds) == 2
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in left)
