from truestep.reports.run import components


def race(case, threads=1, **times):
    """A time of None is that of a contender with a wrong result."""
    baseline = min((name for name in times if name != "truestep" and times[name]), key=times.get)
    for name, time in times.items():
        row = {"part": "embedding", "case": case, "threads": threads, "contender": name}
        row |= {"counts": name == "truestep", "bytes_per_second": None, "peak_extra_bytes": None}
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
    (section,) = components.sections({"part_timings": [row for rows in races for row in rows]})
    return section.notes


def test_a_mean_keeps_the_cases_in_which_another_rival_was_fastest():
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
