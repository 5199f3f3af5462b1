from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("scenario", "count"),
    [
        ("unequal_batches", 2),
        ("generated_runs", 2),
        ("one_rank_alone", 2),
        ("mistakes", 2),
        ("saving", 2),
        *(pytest.param("more_generated_runs", count, marks=pytest.mark.deep) for count in (2, 3)),
    ],
)
def test_across_gloo_ranks(scenario, count, forked):
    script = Path(__file__).with_name("on_each_rank.py")
    assert forked(script, *([scenario, rank, count] for rank in range(count))) == [0] * count
