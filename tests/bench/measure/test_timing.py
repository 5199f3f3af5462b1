"""The timer, on a clock that the test drives."""

import gc
import itertools

import pytest

from truestep.bench.measure.timing import take_turns


class Machine:
    """Work is queued, as on a GPU, and takes its time only when it is waited for."""

    def __init__(self, slowdown=lambda now: 1):
        self.now, self.queued, self.log, self.slowdown = 0.0, 0.0, [], slowdown

    def call(self, name, seconds):
        def run():
            assert not gc.isenabled()
            self.queued += seconds * self.slowdown(self.now)
            self.log.append(name)

        return run

    def synchronise(self):
        self.now, self.queued = self.now + self.queued, 0.0

    def time(self, **costs):
        calls = {name: self.call(name, seconds) for name, seconds in costs.items()}
        return take_turns(
            calls, seconds_each=1.0, least_samples=5, synchronise=self.synchronise, clock=lambda: self.now
        )


def test_each_contender_gets_its_own_time_and_enough_samples():
    durations = Machine().time(quick=0.001, slow=2.0)
    assert [durations[name].median for name in ("quick", "slow")] == pytest.approx([0.001, 2.0])
    assert (durations["quick"].samples, durations["slow"].samples) == (50, 5)
    assert gc.isenabled()


def test_a_machine_that_slows_down_midway_slows_both_alike_and_shows_in_the_spread():
    durations = Machine(slowdown=lambda now: 1 if now < 0.8 else 3).time(one=0.02, other=0.02)
    assert durations["one"].median == pytest.approx(durations["other"].median)
    assert (durations["one"].low, durations["one"].high) == pytest.approx((0.02, 0.06))


def test_a_slow_contenders_samples_are_spread_over_the_whole_run():
    machine = Machine()
    machine.time(quick=0.02, slow=1.0)
    turns = [i for i, name in enumerate(machine.log) if name == "slow"]
    assert max(later - earlier for earlier, later in itertools.pairwise(turns)) < len(machine.log) / 2
    assert turns[-1] >= len(machine.log) - 2
