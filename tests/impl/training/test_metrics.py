import contextlib
import cProfile
import csv
import gc
import math
import tracemalloc
import weakref
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from truestep.bench.suites import logged
from truestep.impl.training import MetricLog, PhaseTracker, aggregates, values


class Run:
    def __init__(self, path, every=1):
        self.tracker, self.path = PhaseTracker(), path
        self.metrics = MetricLog(self.tracker, path, every_n_steps=every)

    def step(self, values, **settings):
        with self.tracker.in_phase("train"), self.tracker.in_step(torch.zeros(2)):
            for name, value in values.items():
                self.metrics.log(name, value, **settings)

    def end(self):
        with self.tracker.in_phase("train"):
            self.tracker.end_epoch()

    def saved(self):
        return self.tracker.state_dict(), self.metrics.state_dict()

    def load(self, saved):
        self.metrics.load_state_dict(saved[1])
        self.tracker.load_state_dict(saved[0])
        return self

    def lines(self):
        return self.path.read_text(encoding="utf-8").splitlines()


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "logs" / "metrics.csv")


@given(
    st.lists(st.tuples(st.floats(allow_nan=False, allow_infinity=False), st.integers(1, 10**9)), min_size=1)
)
def test_a_mean_is_the_nearest_float_to_the_true_one_however_it_is_split(pairs):
    parts = [aggregates.Aggregate("mean") for _ in range(3)]
    for number, pair in enumerate(pairs):
        parts[number % 3].add(*pair)
    exact = sum(Fraction(value) * weight for value, weight in pairs) / sum(weight for _, weight in pairs)
    assert aggregates.merged([aggregates.Aggregate.loaded(x.saved()) for x in parts]).value() == float(exact)


def test_a_late_metric_gets_its_column_and_no_row_is_lost(run):
    run.step({"z": 1})
    run.step({"z": np.float32(2), "a": torch.tensor([True])})
    assert run.lines() == ["a,epoch,step,z", ",0,0,1.0", "1.0,0,1,2.0"]


@pytest.mark.parametrize("reduce_fx", ["mean", "sum", "max", "min"])
def test_nan_stays_nan_and_is_pointed_out_once(run, reduce_fx):
    with pytest.warns(RuntimeWarning, match="'loss' is nan at train step 1") as caught:
        [run.step({"loss": x}, on_epoch=True, reduce_fx=reduce_fx) for x in (1.0, math.nan, math.nan, 2.0)]
    run.end()
    assert (len(caught), run.metrics.not_finite) == (1, {"loss": "nan at train step 1"})
    assert (run.lines()[2], run.lines()[-1]) == ("0,,nan,1", "0,nan,,3")


@pytest.mark.parametrize("name", ["=1+1", "+x", "-x", "@SUM(A1)", " =x", '=a,"b'])
def test_a_name_is_never_a_formula(run, name):
    run.step({name: -1.0})
    Run(run.path).load(run.saved()).step({name: 2.0, "é, ü": 3})
    rows = list(csv.DictReader(run.lines()))
    assert ([row[f"'{name}"] for row in rows], rows[1]["é, ü"]) == (["-1.0", "2.0"], "3.0")


def test_no_graph_is_held(run):
    hidden = torch.ones(1, requires_grad=True).exp()
    alive = weakref.ref(loss := hidden.sum())
    run.step({"loss": loss}, on_epoch=True)
    del loss
    assert alive() is None
    assert not values.scalar("x", hidden.to("meta")).requires_grad


def test_a_value_on_a_device_is_read_only_for_a_row(tmp_path, monkeypatch):
    reads = []

    class OnDevice:
        def __float__(self):
            reads.append(self)
            return 1.0

    monkeypatch.setattr(values, "scalar", lambda name, value: value)
    run = Run(tmp_path / "metrics.csv", every=3)
    counts = [run.step({"x": OnDevice()}, prog_bar=True) or (len(reads), run.metrics.shown) for _ in range(4)]
    assert counts == [(0, {}), (0, {}), (3, {"x": 1}), (3, {"x": 1})]


def test_a_step_that_fails_leaves_nothing(run):
    with pytest.raises(ValueError, match="one real number"):
        run.step({"loss": 100, "other": "text"}, on_epoch=True)
    run.step({"loss": 1}, on_epoch=True)
    run.end()
    assert (run.tracker["train"].steps, run.metrics.latest["loss_epoch"]) == (1, 1)


@pytest.mark.parametrize(
    ("logged", "settings", "said"),
    [
        ({"x": torch.ones(2)}, {}, r"'x' must be .* tensor of shape \[2\]"),
        ({"x": torch.tensor(1j)}, {}, "complex64"),
        ({"x": np.ones(0)}, {}, "array of shape"),
        ({"x": "1.0"}, {}, "the str '1.0'"),
        ({"x": {"a": 1}}, {}, "the dict"),
        ({"x": None}, {}, "NoneType"),
        ({"loss": 1}, {}, "'loss' was logged with on_epoch=True, and now with False"),
        ({"loss": 1}, {"on_epoch": True, "reduce_fx": torch.max}, "reduce_fx='mean', and now with 'max'"),
        ({"loss_step": 1}, {}, "needs the column 'loss_step', which 'loss' fills"),
        ({"x": 1}, {"on_step": False}, "both on_step and on_epoch off"),
        ({"x": 1}, {"reduce_fx": torch.median}, "must be one of mean, sum, max, min"),
        ({"x": 1}, {"batch_size": -1}, "batch_size must be 0 or more"),
        ({"step": 1}, {}, "not empty, 'epoch' or 'step'"),
        ({"a\n=b": 1}, {}, "printable"),
        ({"\ud800": 1}, {}, "printable"),
        ({"x" * 200_000: 1}, {}, "at most 100,000 characters"),
        ({"x": torch.ones(1, device="meta")}, {}, "meta device"),
    ],
)
def test_what_cannot_be_logged_is_named(run, logged, settings, said):
    run.step({"loss": 1}, on_epoch=True)
    before = run.metrics.state_dict()
    with pytest.raises(ValueError, match=said):
        run.step(logged, **settings)
    assert run.metrics.state_dict() == before


def test_a_mean_is_never_weighted_by_a_guess(run):
    with run.tracker.in_phase("evaluate"), run.tracker.in_step(["some", "text"]):
        with pytest.raises(ValueError, match="Give batch_size"):
            run.metrics.log("x", 1)
        run.metrics.log("x", 1, batch_size=2)
    with pytest.raises(RuntimeError, match="logged in no phase"):
        run.metrics.log("x", 1)


def test_rows_that_a_resume_or_a_new_run_replaces_are_kept_aside(run):
    run.step({"x": 1})
    saved = run.saved()
    run.step({"x": 2, "y": 2})
    with run.path.open("a") as file:
        file.write("0,2,3")  # Half a row.
    before = run.path.read_text()
    resumed = Run(run.path).load(saved)
    assert run.path.read_text() == before
    resumed.step({"x": 3})
    assert run.lines() == ["epoch,step,x", "0,0,1.0", "0,1,3.0"]
    Run(run.path).step({"x": 4})
    assert run.lines() == ["epoch,step,x", "0,0,4.0"]
    assert [x.read_text().count("\n") for x in sorted(run.path.parent.glob("*.old*"))] == [3, 3]
    assert (run.path.parent / "metrics.csv.old1").read_text() == before


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "does not begin with the 1 rows"),
        ("epoch,step,x\n", "does not begin with the 1 rows"),
        ("epoch,step,x\n0,0,9.0\n", "does not begin with the 1 rows"),
        ("\0\xff", "Line 1 of .*metrics.csv is not UTF-8"),
        ("epoch,step,x,caf\xe9\n0,0,1.0,\n", "Line 1 of .*metrics.csv is not UTF-8"),
        ("epoch,step,x\n0,\r0,1.0\n", "Line 2 of .*metrics.csv is not CSV"),
    ],
)
def test_another_runs_file_is_refused_and_left_alone(run, text, said):
    run.step({"x": 1})
    saved = run.saved()
    run.path.write_bytes(text.encode("latin-1"))
    with pytest.raises(ValueError, match=said):
        Run(run.path).load(saved)
    assert run.path.read_bytes() == text.encode("latin-1")


def test_damage_after_the_saved_rows_is_kept_aside_and_stops_no_resume(run):
    run.step({"x": 1})
    saved = run.saved()
    run.path.write_bytes(damaged := run.path.read_bytes() + b"0,1,\xff\xfe")
    Run(run.path).load(saved).step({"x": 2})
    assert run.lines() == ["epoch,step,x", "0,0,1.0", "0,1,2.0"]
    assert run.path.with_suffix(".csv.old1").read_bytes() == damaged


def test_a_row_that_is_damaged_during_the_run_is_not_copied(run):
    run.step({"x": 1})
    run.path.write_bytes(damaged := run.path.read_bytes().replace(b"1.0", b"1\xff0"))
    with pytest.raises(ValueError, match=r"Line 2 .* is not UTF-8"):
        run.step({"x": 2, "late": 1})
    assert run.path.read_bytes() == damaged


@pytest.mark.parametrize("steps", [3000, pytest.param(20_000, marks=pytest.mark.deep)])
def test_memory_does_not_grow_with_the_steps(steps, tmp_path, monkeypatch):
    """The asv suite has a million."""
    held, log_three = [], logged.log_three
    count = iter(range(10**6))

    def measuring(log):
        if next(count) in (1000, 1000 + steps):
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
        log_three(log)

    monkeypatch.setattr(logged, "log_three", measuring)
    tracemalloc.start()
    try:
        logged.in_the_loop(1001 + steps, tmp_path)
    finally:
        tracemalloc.stop()
    assert held[1] - held[0] < steps  # Less than a byte a step.


def evaluation(tracker, metrics, value, *, in_step):
    with tracker.in_phase("evaluate"), tracker.in_step() if in_step else contextlib.nullcontext():
        metrics.log("x", value, batch_size=1)


@pytest.mark.parametrize("in_step", [True, False])
@pytest.mark.parametrize("entry_point", ["fit", "evaluate"])
def test_an_evaluation_that_was_not_ended_is_never_mixed_into_the_next(entry_point, in_step):
    metrics = MetricLog(tracker := PhaseTracker(entry_point))
    evaluation(tracker, metrics, 1.0, in_step=in_step)
    before = metrics.state_dict(), tracker["train"], tracker["evaluate"]
    with pytest.raises(RuntimeError, match=r"has not ended.*end_epoch"):
        evaluation(tracker, metrics, 5.0, in_step=in_step)
    if entry_point == "fit":
        with tracker.in_phase("train"), pytest.raises(RuntimeError, match="has not ended"):
            tracker.in_step()
    assert (metrics.state_dict(), tracker["train"], tracker["evaluate"]) == before
    for value in (1.0, 5.0):
        with tracker.in_phase("evaluate"):
            tracker.end_epoch()
        assert metrics.latest == {"x": value}
        evaluation(tracker, metrics, 5.0, in_step=in_step)


def test_a_new_name_costs_the_same_however_many_there_are(tmp_path):
    def calls(names):
        run, profile = Run(tmp_path / f"{names}.csv"), cProfile.Profile()
        with profile:
            run.step({f"norm/{index}": 1.0 for index in range(names)}, on_epoch=True)
            with run.tracker.in_phase("evaluate"):
                for index in range(names):
                    with run.tracker.in_step():
                        run.metrics.log(f"class/{index}", 1.0, batch_size=1)
                run.tracker.end_epoch()
            Run(run.path).load(run.saved()).end()
        assert len(run.lines()[0].split(",")) == 3 * names + 2
        return sum(x.callcount for x in profile.getstats())

    assert calls(400) < 10 * calls(40)


def test_a_state_with_half_a_steps_values_is_refused(run, monkeypatch):
    def add_one_and_stop(self, value, weight):
        monkeypatch.setattr(aggregates.Aggregate, "add", interrupt)

    def interrupt(*_):
        raise KeyboardInterrupt

    run.step({"a": 1, "b": 1}, on_epoch=True)
    saved = run.saved()
    monkeypatch.setattr(aggregates.Aggregate, "add", add_one_and_stop)
    with pytest.raises(KeyboardInterrupt):
        run.step({"a": 2, "b": 2}, on_epoch=True)
    for owner in (run.tracker, run.metrics):
        with pytest.raises(RuntimeError, match="holds only part of it"):
            owner.state_dict()
    assert run.load(saved).metrics.state_dict() == saved[1]
