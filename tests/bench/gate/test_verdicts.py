"""From what each side does to the table, the JSON and the run's verdict, with stand-ins for the workers."""

import contextlib
import dataclasses
import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest

from truestep.bench.gate import builds, calibration, cases, pairing, pairs, settings
from truestep.bench.gate.cases import Benchmark, Case, Discovery, Listing
from truestep.bench.gate.link import Failed, Skipped
from truestep.bench.gate.outcome import Outcome
from truestep.bench.gate.revisions import SIDES, Revision, Revisions
from truestep.bench.gate.rounds import Rounds
from truestep.reports import gate
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.progress import silent

TREE = Path("/project")
SETTINGS = settings.Settings(TREE, TREE / "benchmarks", TREE / "store", [], [], 1, preload=True)
REVISIONS = Revisions(Revision("main", "a" * 40, 0), Revision("HEAD", "b" * 40, 0), TREE, TREE)
BUILD = builds.Build(None, TREE / "env", TREE / "checkout", SETTINGS.suite, TREE / "calls.py", TREE)
ENVIRONMENT = builds.Environment("", dict.fromkeys(SIDES, BUILD))


class Worker(contextlib.AbstractContextManager):
    """A benchmark's address says what it does: give that value, or act as that word says."""

    def __init__(self, side, running):
        self.side, self._running = side, running

    def __exit__(self, *error):
        pass

    def preload(self, addresses):
        pass

    def forks_safely(self, seconds):
        return True

    @contextlib.contextmanager
    def child(self, seconds, folder, address, **order):
        self._running.append(self.side)
        try:
            yield Child(self.side, address, self._running)
        finally:
            self._running.remove(self.side)


@dataclasses.dataclass
class Child:
    side: str
    does: object
    running: list

    def reply(self):
        if self.does == "raises" or (self.does == "clashes" and len(self.running) == 2):
            raise Failed(self.side, "raises Error")
        if self.does == "skips":
            raise Skipped(self.side, "is skipped")
        if self.does == "interrupts":
            raise KeyboardInterrupt
        return {"timing": None}

    def ask(self, **order):
        if not order:
            return {}
        value = 1 if isinstance(self.does, str) else self.does
        return {"value": value, **dict.fromkeys(("cpu", "own_cpu", "faults", "queued", "elapsed"), 0)}

    def core(self):
        return None

    def pause(self):
        pass


def case(base, head, listed="both", name="it", **traits):
    traits.setdefault("unit", "bytes")
    does = zip(SIDES, (base, head), strict=True)
    return Case(name, 0.05, {side: Benchmark(x, 1, **traits) for side, x in does if x is not None}, listed)


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch, tmp_path):
    running = []
    monkeypatch.setattr(pairing, "Worker", lambda build, side, *more: Worker(side, running))
    monkeypatch.chdir(tmp_path)


def rounds(**options):
    return Rounds({"": pairing.Pairing(ENVIRONMENT, SETTINGS, Path.cwd())}, **options)


def outcome_of(measurement, check=None):
    return Outcome(builds.Builds(REVISIONS, [ENVIRONMENT], {}, []), check, measurement, "", 60, 1, [])


def judge(*chosen, budget=600, check=None):
    return outcome_of(rounds().run(chosen, budget, silent), check)


CLASH = "on the head it raises Error, but only while the other side runs it too, or only now and then"


@pytest.mark.parametrize(
    ("sides", "run", "label", "verdict", "reason"),
    [
        ((1, 1.02), "pass", "pass", "pass", None),
        ((0, 0), "pass", "pass", "pass", None),
        ((2, 1), "pass", "faster", "faster", None),
        ((1, 1.05), "fault", "slower", "slower", None),
        ((1, 2, "new"), "fault", "slower", "slower", None),
        ((1, "raises"), "fault", "failed", "failed", "on the head it raises Error"),
        ((None, "raises", "new"), "fault", "failed", "failed", "on the head it raises Error"),
        (("raises", 1), "untested", "failed", "failed", "on the base it raises Error"),
        (("raises", "raises"), "untested", "failed", "failed", "on both sides it raises Error"),
        ((1, "clashes"), "untested", "failed", "failed", CLASH),
        ((0, 500), "fault", "slower", "slower", "it rose from 0 to 500"),
        ((-3, 7), "fault", "slower", "slower", "it rose from -3 to 7"),
        ((-100, -90), "fault", "slower", "slower", "it rose from -100 to -90"),
        ((-100, -99), "pass", "pass", "pass", None),
        ((5, 0), "pass", "faster", "faster", "it fell from 5 to 0"),
        ((1, float("inf")), "fault", "slower", "slower", "it rose from 1 to inf"),
        ((1, "skips"), "untested", "undecided", "undecided", "on the head it is skipped"),
        ((1, float("nan")), "untested", "undecided", "undecided", "on the head it is skipped"),
        ((1, None, "gone"), "untested", "gone", "undecided", "it is gone from the head, or renamed"),
        (("skips", "skips"), "pass", "skipped", "undecided", "on both sides it is skipped"),
        (("raises", 1, "new"), "pass", "new", "undecided", "it is new, and the base cannot run it"),
        ((None, 1, "new"), "pass", "new", "undecided", "it is new, and the base cannot run it"),
    ],
)
def test_a_case_beside_one_that_passes(sides, run, label, verdict, reason, capsys):
    outcome = judge(case(*sides), case(1, 1, name="other"))
    stored = json.loads(gate.as_json(outcome))
    found = stored["cases"][0]
    assert (outcome.verdict, stored["verdict"], found["verdict"], found["reason"]) == (
        run,
        run,
        verdict,
        reason,
    )
    assert found["broken_by_head"] == (run == "fault" and verdict == "failed")
    assert found["failed_on"] == [
        x for x, does in zip(SIDES, sides, strict=False) if does in ("raises", "clashes")
    ]
    gate.show(outcome)
    lines = capsys.readouterr().out.splitlines()
    assert [label, "it"] in [line.split()[:2] for line in lines]
    assert lines[-1].startswith(
        {"pass": "No slowdown", "fault": "Regression", "untested": "Not decided"}[run]
    )
    assert f"| {label} | it" in gate.markdown(outcome)


@pytest.mark.parametrize("sides", [("skips", "skips"), (None, 1, "new")])
def test_a_run_that_measures_nothing_is_no_pass(sides):
    assert judge(case(*sides)).verdict == "untested"


def test_a_budget_that_settles_nothing_is_undecided():
    outcome = judge(case(1, 2), budget=0)
    assert (outcome.verdict, outcome.measurement.finished) == ("untested", False)
    assert "there was time for no pair" in gate.markdown(outcome)


def test_a_settled_case_gets_no_more_pairs():
    slower, same = case(1, 2), case(1, 1, name="other")
    judge(slower, same)
    assert (len(slower.pairs), len(same.pairs)) == (4, 4)


def test_the_forks_of_one_interpreter_count_as_one_pair(monkeypatch):
    clock, values = [0], itertools.count(1)

    def start(
        build, side, *more
    ):  # Starting is slow and measuring takes no time, so a round has all eight forks.
        clock[0] += 1
        return Worker(side, [])

    def reading(children, seconds, rng):
        return dict.fromkeys(SIDES, pairs.Reading(next(values), 0, 0))

    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    monkeypatch.setattr(pairs, "measure", reading)
    monkeypatch.setattr(pairing, "Worker", start)
    rounds().run([measured := case(1, 1)], 600, silent)
    assert [pair["head"].value for pair in measured.pairs] == [4.5, 12.5, 20.5, 28.5]


def test_an_interrupted_run_keeps_what_it_has_decided():
    outcome = judge(case(1, "interrupts"), case(1, None, "gone", name="other"))
    assert outcome.measurement.interrupted
    assert gate.headline(outcome) == "Not decided: 1 gone, 1 undecided."


@pytest.mark.parametrize(
    ("check", "head", "verdict"),
    [("pass", 1, "pass"), ("untested", 1, "untested"), ("untested", 3, "fault"), ("fault", 1, "fault")],
)
def test_a_faster_head_passes_only_if_its_check_does(check, head, verdict):
    outcome = judge(case(2, head), check=builds.Check(check, "off by one"))
    assert outcome.verdict == verdict
    assert ("off by one" in gate.markdown(outcome)) == (check != "pass")


def test_the_checks_status_is_read_as_truesteps():
    def python(arguments, folder, defaults):
        command = [sys.executable, "-IS", *arguments]
        return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    def check(status):
        return builds.check(python, ["-c", f"print('off by one'); raise SystemExit({status})"])

    assert list(map(check, (0, 1, 3))) == [
        builds.Check(x, "off by one") for x in ("pass", "fault", "untested")
    ]
    with pytest.raises(CannotRun, match=r"status 7\): off by one"):
        check(7)
    with pytest.raises(CannotRun, match="No module named absent"):
        builds.check(python, ["-m", "absent"])


@pytest.mark.parametrize(("head", "verdict", "count"), [(1, "pass", "passed"), (2, "fault", "red")])
def test_calibration_counts_runs_until_the_budget_ends(head, verdict, count, monkeypatch):
    started = []

    def progress(what, done, total):
        started.extend([what] * (what == "it"))

    monkeypatch.setattr("time.monotonic", lambda: len(started))  # A pair takes a second, and a run four.
    outcome = outcome_of(calibration.calibrate(rounds(), [case(1, head)], 14, progress))
    found = json.loads(gate.as_json(outcome))["calibration"]
    assert outcome.verdict == verdict
    assert found["runs"] == found[count] == 3
    assert found["false_alarms"] == found["red"]
    assert found["smallest_slowdown"] == {"it": 0.005}


def listing(*names, **broken):
    return Listing(
        {name: Benchmark(1, 1) for name in names}, {x: Failed("head", y) for x, y in broken.items()}
    )


def select(tree, before=None, after=None, bench=(), thresholds=()):
    found = Discovery(dict.fromkeys(SIDES, tree), {"base": before or tree, "head": after or tree})
    own = dataclasses.replace(SETTINGS, thresholds=settings.thresholds(thresholds))
    return {x.name: x for x in cases.select([(ENVIRONMENT, found)], own, bench)}


def test_what_the_head_drops_or_adds_is_named_whatever_is_checked_out():
    old, new = listing("b.old", "b.kept"), listing("b.new", "b.kept")
    for tree in (old, new):
        found = {name: x.presence for name, x in select(tree, old, new).items()}
        assert found == {"b.old": "gone", "b.new": "new", "b.kept": "both"}


def test_a_module_that_cannot_be_imported_fails_its_own_cases_only():
    found = select(listing("bb.it", b="raises Error", c="raises Error"), before=listing("b.it", "bb.it"))
    assert {name: list(x.failures) for name, x in found.items()} == {
        "b.it": [*SIDES],
        "bb.it": [],
        "c": [*SIDES],
    }


def test_patterns_choose_cases_and_thresholds():
    found = select(listing("b.a(1)", "b.c", "b.d"), bench=["b.a(1)", "c$"], thresholds=["c=20", "2.5%"])
    assert {name: x.threshold for name, x in found.items()} == {"b.a(1)": 0.025, "b.c": 0.2}
    tests = listing("t.py::it[1-s]", "t.py::items", "t.py::it[2-s]")
    assert list(select(tests, bench=["it[1-s]"])) == ["t.py::it[1-s]"]
    assert [x.threshold for x in select(tests, thresholds=["it[1-s]=50"]).values()] == [0.5, 0.05, 0.05]
    assert list(select(listing("b.a(1)", "b.a(2)"), bench=["a(1"])) == ["b.a(1)"]


@pytest.mark.parametrize(
    ("tree", "options", "cause"),
    [
        (listing("b.it"), {"bench": ["time_other"]}, "No benchmark matches 'time_other'"),
        (listing("b.it"), {"bench": ["("]}, "No benchmark matches"),
        (listing("b.it"), {"thresholds": ["typo=9"]}, "No benchmark matches 'typo'"),
        (listing(b="raises No module named 'absent'"), {}, "No module named 'absent'"),
        (listing(), {}, "There is no benchmark in"),
    ],
)
def test_nothing_to_measure_is_refused_with_the_cause(tree, options, cause):
    with pytest.raises(CannotRun, match=cause):
        select(tree, **options)


def test_the_summary_fits_a_comment_whatever_the_names_and_messages():
    failing = [case(1, 1, name=f"{index}{'_*' * 2000}") for index in range(400)]
    for index, each in enumerate(failing):
        each.failures["head"] = Failed(
            "head", f"raises {index}{'<é>' * 999}", f"{index}{'`' * 9000}", "x" * 9000
        )
    page = gate.markdown(judge(*failing, check=builds.Check("untested", "`" * 50_000)))
    assert len(page) < 65_536
    assert page.startswith("## truestep gate: Regression: 400 failed.")
    assert "The JSON file has the rest." in page


def test_a_default_budget_stretches_until_a_case_with_costly_imports_has_enough_pairs(monkeypatch):
    clock = [0]

    def start(build, side, *more):
        clock[0] += 20
        return Worker(side, [])

    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    monkeypatch.setattr(pairing, "Worker", start)
    (short,) = rounds().run([case(1, 2)], 100, silent).cases
    assert short.reason.startswith("there was time for only 2 pairs, since its imports take 40 s")
    assert rounds(overtime=300).run([case(1, 2)], 100, silent).verdict == "fault"
