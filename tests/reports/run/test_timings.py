import pytest

from truestep.reports.run import timings


def race(case, threads=1, **times):
    """A time of None is that of a contender with a wrong result."""
    baseline = min((name for name in times if name != "truestep" and times[name]), key=times.get)
    for name, time in times.items():
        row = {"part": "embedding", "case": case, "threads": threads, "contender": name}
        row |= {
            "counts": name == "truestep",
            **dict.fromkeys(("bytes_per_second", "peak_extra_bytes", "foreach_calls")),
        }
        row |= dict.fromkeys(("seconds", "seconds_low", "seconds_high"), time)
        if time is None:
            yield row | {"verdict": "fault", "reason": "it is wrong", "baseline": None, "speedup": None}
        else:
            yield row | {
                "verdict": "pass",
                "reason": None,
                "baseline": baseline,
                "speedup": times[baseline] / time,
            }


def notes(*races):
    ((_, lines),) = timings.of_components({"part_timings": [row for rows in races for row in rows]})
    return lines


def test_a_mean_keeps_the_cases_in_which_another_peer_was_fastest():
    good = [race(case, truestep=1, FBGEMM=4, torch=8) for case in "abc"]
    assert notes(*good, race("d", truestep=4, FBGEMM=1, torch=0.5)) == [
        "On 1 thread, truestep is 2.00× as fast as FBGEMM in the geometric mean of 4 cases, "
        "and 0.25× at least.",
        "On 1 thread, truestep is 2.83× as fast as torch in the geometric mean of 4 cases, "
        "and 0.12× at least.",
    ]


def test_a_mean_is_over_one_thread_count_and_the_cases_that_both_got_right():
    one = [race(case, truestep=1, FBGEMM=2, torch=8) for case in "abc"]
    two = [race(case, 2, truestep=1, FBGEMM=3, torch=8) for case in "abc"]
    assert notes(*one, *two, race("d", 2, truestep=None, FBGEMM=3, torch=8)) == [
        "No time for truestep on d: it is wrong.",
        "On 1 thread, truestep is 2.00× as fast as FBGEMM in the geometric mean of 3 cases, "
        "and 2.00× at least.",
        "On 2 threads, truestep is 3.00× as fast as FBGEMM in the geometric mean of 3 cases, "
        "and 3.00× at least.",
    ]


@pytest.mark.parametrize(
    ("second", "ending"),
    [
        ((0.02, 0.019, 0.021), "at 10 ms, 2.00× as fast as torch loop."),
        ((0.012, 0.0105, 0.013), "at 10 ms, but torch loop is too close to tell apart."),
    ],
)
def test_a_lead_is_claimed_only_if_the_quartiles_are_apart(make, second, ending):
    rows = [make.timing("torch", "loop", *second), make.timing("truestep", "foreach", 0.01, 0.009, 0.011)]
    (line,) = timings.fastest(timings.of_optimizers({"timings": rows}))
    assert line.endswith(f"2 threads: the fastest correct back end is truestep foreach {ending}")


def test_two_targets_of_one_name_are_not_compared(make):
    rows = [make.timing(name, "loop", 1, 1, 1, target=f"{name}:SGD") for name in ("one", "two")]
    lines = timings.fastest(timings.of_optimizers({"timings": rows}))
    assert [line.split()[0] for line in lines] == ["one:SGD", "two:SGD"]


def test_the_mean_speedup_says_how_many_optimizers_it_covers(make):
    speedups = {"SGD": 2, "Adam": 8, "Lion": None}
    rows = [
        make.timing(
            library, "fused", 1, 1, 1, speedup and (speedup if library == "truestep" else 1), optimizer=name
        )
        for name, speedup in speedups.items()
        for library in (("truestep", "torch") if speedup else ("truestep",))
    ]
    found = timings.mean_speedups(timings.of_optimizers({"timings": rows}))
    assert found == {"resnet50, 2 optimizers": pytest.approx(4)}


def test_bytes_of_state_stand_beside_the_time_if_the_file_has_them(make):
    rows = [make.timing("truestep", "fused", 1, 1, 1, state_bytes_per_parameter=2.0625)]
    table = timings.case_table(timings.of_optimizers({"timings": rows}))
    assert (table.columns[2:], table.rows[0][3]) == (["time", "state B/param"], "2.06")
    older = timings.of_optimizers({"timings": [make.timing("truestep", "fused", 1, 1, 1)]})
    assert timings.case_table(older).columns[2:] == ["time"]
