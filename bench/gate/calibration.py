"""Runs the gate on identical code, to show what this machine can resolve."""

import dataclasses
import math
import time
from collections import Counter
from collections.abc import Sequence

import numpy as np

from truestep.bench.gate import decision
from truestep.bench.gate.cases import Case
from truestep.bench.gate.outcome import Calibration, CaseVerdict, Measurement
from truestep.bench.gate.rounds import Rounds
from truestep.verify.core.progress import Progress

_PERCENTS = (0.5, 1, 1.5, 2, 3, 4, 5, 7, 10, 15, 20, 30, 50, 100)
_DRAWS = 100
_POWER = 0.9


def calibrate(rounds: Rounds, cases: Sequence[Case], budget: float, progress: Progress) -> Measurement:
    """Repeats the gate until the budget ends. The cases shown are the first run's, which has all of it."""
    end = time.monotonic() + budget
    runs: list[Measurement] = []
    pooled: dict[str, list[float]] = {case.name: [] for case in cases}
    current = cases
    while not runs or (time.monotonic() < end and any(case.measurable for case in current)):
        run = rounds.run(current, end - time.monotonic(), progress)
        if run.interrupted:
            raise KeyboardInterrupt
        if run.finished or not runs or run.verdict == "fault":
            runs.append(run)
        for case in current:
            pooled[case.name] += case.worsenings()
        current = [dataclasses.replace(case, pairs=[], failures=dict(case.failures)) for case in current]
    verdicts = Counter(run.verdict for run in runs)
    found = Calibration(
        runs=len(runs),
        red=verdicts["fault"],
        passed=verdicts["pass"],
        undecided=verdicts["untested"],
        false_alarms=sum(x.verdict is CaseVerdict.SLOWER for run in runs for x in run.cases),
        smallest_slowdown={name: smallest_slowdown(x, len(cases)) for name, x in pooled.items()},
    )
    return dataclasses.replace(runs[0], calibration=found)


def smallest_slowdown(found: Sequence[float], cases: int) -> float | None:
    """The least share that, with a threshold of its size, is `slower` in nine of ten runs that are drawn
    from these pairs and have as many."""
    if len(found) < decision.LOOKS[0]:
        return None
    draws = np.random.default_rng(0).choice(found, (_DRAWS, len(found)))
    for share in (percent / 100 for percent in _PERCENTS):
        runs = (draws + math.log1p(share)).tolist()
        if sum(decision.decide(run, share, cases).verdict == "slower" for run in runs) >= _POWER * _DRAWS:
            return share
    return None
