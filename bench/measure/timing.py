"""Times contenders in turns, so that a noisy machine slows them all alike."""

import contextlib
import gc
import math
import random
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

Call: TypeAlias = Callable[[], object]

SLICE = 0.02
"""Seconds for which a quick contender is called again and again, to make one sample."""


@dataclass(frozen=True)
class Duration:
    """Seconds a call: the median of the samples, and their quartiles."""

    median: float
    low: float
    high: float
    samples: int


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def take_turns(
    calls: Mapping[str, Call],
    *,
    seconds_each: float,
    least_samples: int,
    synchronise: Callable[[], None],
    seed: int = 0,
    restores: Mapping[str, Call] | None = None,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, Duration]:
    """Time calls that have been warmed up, in shuffled rounds.

    Each gets about `seconds_each`. A slow one sits some rounds out, so that its few samples are spread
    over the same period as a quick one's many. One that has an entry in `restores` is followed by that,
    off the clock, after every call.
    """

    def sample(key: str, repeats: int) -> float:
        if not (restores and key in restores):
            return timed(calls[key], repeats)
        total = 0.0
        for _ in range(repeats):
            total += timed(calls[key], 1)
            restores[key]()
        return total / repeats

    def timed(call: Call, repeats: int) -> float:
        synchronise()
        start = clock()
        for _ in range(repeats):
            call()
        synchronise()
        return max(clock() - start, 1e-9) / repeats

    with collector_paused():
        first = {key: sample(key, 1) for key in calls}
        repeats = {key: math.ceil(SLICE / first[key]) for key in calls}
        wanted = {key: max(least_samples, round(seconds_each / (first[key] * repeats[key]))) for key in calls}
        # A call that fills a slice alone has just given a sample like any other.
        samples = {key: [first[key]] if repeats[key] == 1 else [] for key in calls}
        order, shuffler = list(calls), random.Random(seed)
        rounds = max(wanted.values(), default=0)
        for finished in range(1, rounds + 1):
            shuffler.shuffle(order)
            for key in order:
                if len(samples[key]) < wanted[key] * finished // rounds:
                    samples[key].append(sample(key, repeats[key]))
    durations = {}
    for key, taken in samples.items():
        median, low, high = np.quantile(taken, [0.5, 0.25, 0.75]).tolist()
        durations[key] = Duration(median, low, high, len(taken))
    return durations
