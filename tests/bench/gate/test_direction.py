import pytest

from truestep.bench.gate.direction import higher_is_better

RATES = [
    "jobs/s",
    "per second",
    "Tokens / sec",
    "MB/s",
    "items_per_second",
    "steps a minute",
    "s^-1",
    "GFLOPS",
]
COSTS = [
    "seconds",
    "bytes",
    "ms",
    "µs/op",
    "MiB",
    "seconds per step",
    "ms/s",
    "bytes/sample",
    "s/s",
    "Seconds (lower is better)",
]
UNKNOWN = [None, "", "unit", "percent", "accuracy", "GFLOPs", "queries", "tokens/step", "ops", "items/sample"]


@pytest.mark.parametrize(("units", "expected"), [(RATES, True), (COSTS, False), (UNKNOWN, None)])
def test_a_unit_tells_the_direction_unless_the_benchmark_states_it(units, expected):
    assert {unit: higher_is_better(unit, None) for unit in units} == dict.fromkeys(units, expected)
    for stated in (True, False):
        assert {higher_is_better(unit, stated) for unit in units} == {stated}
