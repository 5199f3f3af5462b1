import json

import numpy as np
import pytest
import simulated_histories as simulated

from truestep.reports.history import shifts


def noisy(values, size=0.01, seed=0):
    return np.array(values) * np.exp(np.random.default_rng(seed).normal(0, size, len(values)))


def found(values):
    return shifts.find(np.asarray(values, dtype=float), np.arange(len(values)))[1]


def sections(history):
    return dict(part.partition("\n")[::2] for part in history.report().split("\n## "))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1] * 20 + [1.1] * 20, [20]),
        ([1] * 5 + [2] * 3, [5]),
        ([1] * 15 + [100] * 15 + [1] * 15 + [1.2] * 15, [15, 30, 45]),
        ([1] * 20 + [3] + [1] * 20, []),
        ([1] * 20 + [3] * 2, []),
        ([1] * 50 + [1.02] * 50, []),
        ([1] * 1500 + [1.2] * 700, [1500]),
        ([0] * 10 + [5] * 10, [10]),
        ([0] * 10, []),
        ([-5] * 10 + [-2] * 10, [10]),
        ([1] * 20 + [0.5] * 4 + [1] * 20, []),
        ([1] * 20 + [0.5] * 9 + [1] * 20, [20, 29]),
        ([1] * 99 + [0.7, 0.7, 0.7, 1, 0.7, 0.7, 1] * 6 + [1] * 40, []),
    ],
    ids=lambda values: str(len(values)),
)
def test_lasting_shifts_are_found_where_they_begin(values, expected):
    assert [(x.start + 1, x.end) for x in found(noisy(values))] == [(x, x) for x in expected]


@pytest.mark.parametrize(
    ("places", "values"),
    [
        ([0, 99], [1, 2]),
        ([0, 7], [1, 2]),
        ([0, 40, 60, 99], [1, 1, 1.3, 1.3]),
        ([0, 40, 46, 99], [1, 1, 2, 2]),
        ([0, 80, 99], [1, 1, 1.3]),
        ([0, 29, 30, 99], [2, 2, 1, 1.3]),
        ([0, 40, 99], [2, 1, 1.5]),
        ([0, 1499], [1, 1.2]),
    ],
    ids=str,
)
@pytest.mark.parametrize("noise", [0, 0.01])
def test_a_gradual_rise_is_one_shift_with_its_extent_and_size(places, values, noise):
    at = int(np.diff(values).argmax())
    (rise,) = simulated.regressions(noisy(np.interp(np.arange(places[-1] + 1), places, values), noise))
    assert rise.gradual
    assert [rise.start, rise.end] == pytest.approx(places[at : at + 2], abs=4)
    assert [rise.before, rise.after] == pytest.approx(values[at : at + 2], rel=0.04)


def test_each_step_of_a_staircase_is_found():
    steps = found(noisy(np.repeat(1.1 ** np.arange(10), 10)))
    for step, first in zip(steps, range(10, 100, 10), strict=True):
        assert first - 2 <= step.start < first <= step.end <= first + 1
        assert (step.gradual, step.holds, step.ratio) == (False, True, pytest.approx(1.1, abs=0.02))


def test_the_latest_step_of_a_staircase_gives_the_total(history):
    history.series({"time_x": [1] * 4 + [2] * 4 + [3] * 4})
    assert "+50.0% (2 s to 3 s); 3× in 2 shifts since 00030003 |" in history.report()


def test_steps_that_are_each_too_small_add_up():
    (rise,) = found(np.repeat(1.02 ** np.arange(6), 30))
    assert (rise.gradual, rise.start, rise.end, rise.ratio) == (True, 29, 150, pytest.approx(1.02**5))


def test_an_outlier_just_before_a_step_puts_no_blame_on_the_wrong_commit():
    (rise,) = found(noisy([1] * 12 + [2, 1, 1] + [2] * 16))
    assert rise.start < 15 <= rise.end


def test_false_alarms_are_under_one_in_a_hundred():
    kinds = [x for x in simulated.NOISES if "0.9" not in x]
    for size, trials in ((8, 40), (20, 30), (100, 15)):
        assert np.mean([simulated.false_alarms(x, size, trials) for x in kinds]) < 0.01


@pytest.mark.parametrize("rise", simulated.RISES)
def test_every_kind_of_rise_is_found_and_no_commit_is_blamed_for_a_gradual_one(rise):
    share, blamed = simulated.found(rise, 0.01, 10)
    assert (share, blamed) == (1, 0 if simulated.RISES[rise][1] else 1)


@pytest.mark.filterwarnings("error")
def test_shifts_are_in_order_and_apart_whatever_the_values():
    random = np.random.default_rng(0)
    for _ in range(150):
        size = random.integers(6, 80)
        moves = random.normal(0, 0.3, size) * (random.random(size) < 0.2) + random.normal(0, 0.03, size)
        values = noisy(np.exp(moves.cumsum()), 0.03) - random.integers(2)
        each = found(values * random.choice([1, 1e-300, 1e300]))
        ends = [end for x in each for end in (x.start, x.end)]
        assert ends == sorted(ends)
        assert all(0 <= x.start < x.end < size for x in each)


def test_a_gradual_rise_is_described_as_one_everywhere(history, capsys):
    history.series({"time_creeps": [1] * 10 + list(np.geomspace(1, 2, 21))})
    said = "gradually over 20 results"
    assert f"| time\\_creeps | 2× (1 s to 2 s), {said} | 00100010..00300030 |" in history.report()
    assert f"time_creeps: 2× (1 s to 2 s) in 00100010..00300030, {said}" in capsys.readouterr().out
    assert said in (history.out / "index.html").read_text()


@pytest.mark.parametrize(
    ("about", "rise", "fall"),
    [
        ({"unit": "seconds"}, "Regressions", "Improvements"),
        ({"unit": "ops/s"}, "Improvements", "Regressions"),
        ({"unit": "score", "higher_is_better": True}, "Improvements", "Regressions"),
        ({"unit": "errors per second", "higher_is_better": False}, "Regressions", "Improvements"),
        ({"unit": "unit"}, "Regressions", "Falls that may be better or worse"),
    ],
    ids=str,
)
def test_the_unit_or_the_benchmark_says_which_way_is_worse(about, rise, fall, history):
    history.series({"track_up": [1] * 5 + [2] * 5, "track_down": [2] * 5 + [1] * 5})
    history.write("benchmarks.json", json.dumps({"version": 2, "track_up": about, "track_down": about}))
    listed = sections(history)
    assert "# A regression in 1 of 2 series" in listed
    assert ("_up" in listed[rise], "_down" in listed[fall]) == (True, True)


def test_the_summary_gives_the_range_of_a_regression_that_holds(history):
    history.series(
        {
            "time_rises": noisy([1] * 10 + [1.5] * 10),
            "time_fixed": noisy([1] * 6 + [2] * 7 + [1] * 7),
            "time_jumps": noisy([1] * 19 + [2]),
            "time_breaks": [1] * 18 + [None] * 2,
        }
    )
    listed = sections(history)
    assert "# 1 problem in the latest results, and a regression in 1 of 4 series" in listed
    assert "00090009..00100010" in listed["Regressions"]
    assert "fixed" not in listed["Regressions"]
    assert "fails since 00180018" in listed["Problems in the latest results"]
    assert "jumps" in listed["Changes too recent to confirm"]


@pytest.mark.parametrize(
    "later",
    [
        {"machine": "other"},
        {"env": "py3.12"},
        {"params": {"machine": "box", "cpu": "a new one"}},
        {"requirements": {"torch": "2.13"}},
        {"results": {"time_x": [[2], [], "edited"]}},
    ],
    ids=str,
)
def test_nothing_is_compared_across_machines_environments_or_versions(later, history):
    for number in range(10):
        history.add(number, {"time_x": [[1], [], "first"]})
        history.add(10 + number, **{"results": {"time_x": [[2], [], "first"]}} | later)
    assert history.report().startswith("# Nothing fails, and no regression was found")


def test_a_run_of_part_of_the_suite_hides_no_failure(history):
    history.series({"time_a": [1] * 4, "time_b": [1, 1, None, None]})
    history.add(4, {"time_a": [[1]]})
    assert "fails since 00020002" in history.report()
