import numpy as np
import pytest

from truestep.reports.history import shifts


def noisy(values, size=0.01, seed=0):
    return np.array(values) * np.exp(np.random.default_rng(seed).normal(0, size, len(values)))


def starts(values):
    return [level.first for level in shifts.levels(values, np.arange(len(values)))][1:]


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
    ],
    ids=lambda values: str(len(values)),
)
def test_lasting_shifts_are_found_where_they_begin(values, expected):
    assert starts(noisy(values)) == expected


def test_noise_alone_has_no_shift():
    assert not any(starts(noisy([1] * count, 0.1, seed)) for count in (8, 20, 80) for seed in range(30))


def test_the_summary_gives_the_range_of_a_regression_that_holds(history):
    history.series(
        {
            "time_rises": noisy([1] * 10 + [1.5] * 10),
            "time_fixed": noisy([1] * 6 + [2] * 7 + [1] * 7),
            "time_jumps": noisy([1] * 19 + [2]),
            "time_breaks": [1] * 18 + [None] * 2,
        }
    )
    sections = dict(part.split("\n", 1) for part in history.report().split("\n## "))
    assert "# 1 problem in the latest results, and a regression in 1 of 4 series" in sections
    assert "00090009..00100010" in sections["Regressions"]
    assert "fixed" not in sections["Regressions"]
    assert "fails since 00180018" in sections["Problems in the latest results"]
    assert "jumps" in sections["Changes too recent to confirm"]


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
