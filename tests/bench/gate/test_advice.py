"""What an undecided case says."""

import re

import numpy as np
import pytest

from truestep.bench.gate import advice, decision, outcome
from truestep.bench.gate.cases import Benchmark, Case
from truestep.bench.gate.pairs import Reading
from truestep.bench.gate.revisions import SIDES


def measured(ratios, contention=0):
    case = Case("it", 0.05, dict.fromkeys(SIDES, Benchmark(0, 1, "seconds")))
    case.pairs = [{"base": Reading(1, 1, 0), "head": Reading(x, 1, 0, contention)} for x in ratios]
    return case


def look(case, start_up=1, pair=1):
    costs = advice.Costs(len(case.pairs) * (start_up + pair), start_up, {"it": pair})
    return outcome.last_look(case, 1, [case], costs)


NOISE = np.random.default_rng(0).normal(size=200)


@pytest.mark.parametrize(
    ("case", "costs", "cause", "cure"),
    [
        (measured([1]), {"start_up": 20}, "only 1 pair, since its imports take 20 s", "--budget 510 "),
        (measured([1, 2]), {"pair": 30}, "only 2 pairs, since one takes 30 s", "--budget 410 "),
        (measured(np.exp(0.08 * NOISE[:12])), {}, "its pairs differ by about 6%", "--budget"),
        (
            measured(np.exp(0.5 * NOISE[:40])),
            {},
            "its pairs differ",
            "No budget is likely to settle it, but --thr",
        ),
        (measured([1, 3, 0.5, 2], contention=0.8), {}, "waited for a core for 40%", "OMP_NUM_THREADS=1"),
    ],
)
def test_it_gives_its_cause_and_a_cure(case, costs, cause, cure):
    found = look(case, **costs)
    assert found.verdict is outcome.CaseVerdict.UNDECIDED
    assert cause in found.reason
    assert cure in found.reason


def test_an_interval_that_says_nothing_is_not_shown():
    found = look(measured([0.5, 1, 2.5]))
    assert (found.low, found.high, found.resolution) == (None, None, None)
    assert not re.search(r"\d{5}", found.reason)


def test_the_pairs_that_it_asks_for_mostly_do_settle_a_case():
    settled = []
    for logs in np.random.default_rng(1).normal(0, 0.06, (200, 200)).tolist():
        if decision.decide(logs[:9], 0.05, 12).verdict == "undecided":
            needed = decision.pairs_needed(logs[:9], 0.05, 12)
            settled += [decision.decide(logs[:needed], 0.05, 12).verdict == "pass"] if needed else []
    assert len(settled) > 100
    assert np.mean(settled) > 0.75
