import math
from collections import Counter

import numpy as np
import pytest
from scipy.stats import mstats

from truestep.bench.gate import calibration, decision

NOISES = {
    "normal": lambda rng, size: rng.normal(0, 0.02, size),
    "heavy tails": lambda rng, size: 0.01 * rng.standard_t(2, size),
    "wild pairs": lambda rng, size: rng.normal(0, 0.01, size) + rng.choice([0] * 18 + [-0.53, 0.53], size),
}


def verdicts(noise, ratio, pairs=50, runs=1500):
    draws = noise(np.random.default_rng(0), (runs, pairs)) + math.log(ratio)
    return Counter(decision.decide(logs, 0.05, 12).verdict for logs in draws.tolist())


@pytest.mark.parametrize("count", [3, 7, 20, 41])
def test_the_interval_is_scipys(count):
    logs = np.random.default_rng(count).normal(size=count)
    centre, reach = decision.interval(logs, 0.001)
    cut = (int(decision.TRIM * count) + 0.01) / count
    theirs = mstats.trimmed_mean_ci(logs, (cut, cut), alpha=0.002)
    assert centre == pytest.approx(theirs.mean())
    assert reach == pytest.approx((theirs[1] - theirs[0]) / 2, rel=0.06)


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_identical_code_passes_and_a_slowdown_of_the_threshold_is_caught(noise):
    same, slowed = verdicts(noise, 1), verdicts(noise, 1.05)
    assert max(same["slower"], slowed["pass"]) <= same.total() * decision.RUN_ERROR / 12
    assert same["pass"] > 0.97 * same.total()
    assert slowed["slower"] > 0.97 * slowed.total()


@pytest.mark.parametrize("runs", [1500, pytest.param(5000, marks=pytest.mark.deep)])
def test_great_noise_is_undecided_and_no_alarm(runs):
    found = verdicts(lambda rng, size: rng.normal(0, 0.5, size), 1, runs=runs)
    assert found["slower"] <= found.total() * decision.RUN_ERROR / 12
    assert found["undecided"] > 0.99 * found.total()


def test_a_slowdown_well_under_the_threshold_is_no_alarm():
    found = verdicts(NOISES["normal"], 1.02, pairs=200)
    assert found["pass"] > 0.995 * found.total()


def test_two_pairs_decide_nothing():
    assert decision.decide([1.0, 1.0], 0.05, 1) == decision.Decision("undecided", math.e)


def test_the_smallest_slowdown_that_is_seen_grows_with_the_noise():
    noise = np.random.default_rng(0).normal(0, 1, 25)
    quiet, loud = (calibration.smallest_slowdown((size * noise).tolist(), 12) for size in (0.01, 0.1))
    assert 0.01 <= quiet <= 0.03
    assert 0.1 <= loud <= 0.3
