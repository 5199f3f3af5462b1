"""Which runs make one series."""

import json
import random

import pytest

FOUND = "# A regression in 1 of 1 series"


def write_asv(history, run, date, commit, value, host, cpu, python, kernel):
    facts = {
        "machine": host,
        "cpu": cpu,
        "num_cpu": "4",
        "ram": str(16_000_000 + run),
        "os": f"Linux {kernel}",
    }
    data = {"params": facts, "date": 1_700_000_000_000 + date * 86_400_000, "commit_hash": commit}
    history.add(run, {"time_x": [[value]]}, host, f"py{python}", **data)


def write_pytest(history, run, date, commit, value, host, cpu, python, kernel):
    facts = {"node": host, "python_version": python, "system": "Linux", "release": kernel}
    facts["cpu"] = {"brand_raw": cpu, "count": 4, "hz_actual": [3_000_000_000 + run, 0]}
    data = {"machine_info": facts, "commit_info": {"id": commit}, "datetime": f"{2000 + date}-01-01"}
    data["benchmarks"] = [{"name": "test_x", "stats": {"median": value}}]
    history.write(f"{run}.json", json.dumps(data))


def write_gate(history, run, date, commit, value, host, cpu, python, kernel):
    case = {"name": "x", "verdict": "same", "reason": "-", "unit": "seconds", "version": "", "base": None}
    data = {"format": 1, "command": "gate", "date": f"{2000 + date}-01-01", "check": None}
    data |= {"machine": {"machine": host, "cpu": cpu, "os": f"Linux {kernel}"}, "environment": f"py{python}"}
    data |= {side: {"commit": commit, "subject": ""} for side in ("base", "head")}
    history.write(f"{run}.json", json.dumps(data | {"cases": [case | {"head": {"samples": [value]}}]}))


@pytest.fixture(params=[write_asv, write_pytest, write_gate])
def report(request, history):
    """Reports on runs whose facts are given as lists, which are repeated as often as it takes."""

    def make(values, per_commit=1, **given):
        facts = {"host": ["box"], "cpu": ["EPYC 7763"], "python": ["3.12.3"], "kernel": ["6.5"]} | given
        noise = random.Random(0)
        for run, value in enumerate(values):
            own = {key: each[run % len(each)] for key, each in facts.items()}
            date = run // per_commit
            request.param(history, run, date, f"{date:04}" * 10, value * noise.gauss(1, 0.005), **own)
        return history.report()

    return make


DOUBLING = [1] * 8 + [2] * 8
NEW_HOSTS = [f"runner-{x}" for x in range(32)]


@pytest.mark.parametrize(
    "facts",
    [
        {"host": NEW_HOSTS},
        {"host": ["a", "b", "c", "d"]},
        {"host": NEW_HOSTS, "cpu": ["EPYC 7763 @ 3.24GHz", "EPYC 7763 @ 2.45GHz"]},
        {"python": ["3.12.3"] * 7 + ["3.12.4"] * 9},
    ],
    ids=["new hosts", "a pool", "clocks", "a patch one run earlier"],
)
def test_a_doubling_is_found_across_host_names_and_patch_versions(facts, report):
    summary = report(DOUBLING, **facts)
    assert summary.startswith(FOUND)
    assert "00070007..00080008" in summary
    assert "environment changed" not in summary


@pytest.mark.parametrize(
    ("fact", "old", "new"), [("python", "3.12.3", "3.12.4"), ("host", "old", "new"), ("kernel", "6.5", "6.8")]
)
def test_a_rise_at_a_change_of_environment_is_reported_with_that_change(fact, old, new, report):
    summary = report(DOUBLING, **{fact: [old] * 8 + [new] * 8})
    assert summary.startswith(FOUND)
    said = summary.partition("the environment changed there too: ")[2].partition(" |")[0]
    assert old in said.partition(" to ")[0]
    assert new in said.partition(" to ")[2]


@pytest.mark.parametrize(
    "facts",
    [{"host": ["a", "b"]}, {"python": ["3.12.3", "3.12.4"], "host": NEW_HOSTS}],
    ids=["hosts", "pins"],
)
def test_what_measures_the_same_commits_stays_apart(facts, report):
    values = [x for value in DOUBLING for x in (1, value)]
    assert report(values, per_commit=2, **facts).startswith("# A regression in 1 of 2 series")


@pytest.mark.parametrize("turn", [1, 7])
def test_hosts_of_different_speeds_that_take_turns_stay_apart(turn, report):
    summary = report(([1] * turn + [1.5] * turn) * (16 // turn), host=["fast"] * turn + ["slow"] * turn)
    assert summary.startswith("# Nothing fails, and no regression")
    assert "2 environments" in summary


@pytest.mark.parametrize("cpus", [("EPYC 7763", "Xeon 8370C"), ("Xeon CPU @ 2.20GHz", "Xeon CPU @ 2.00GHz")])
def test_a_pool_has_a_series_for_each_processor(cpus, report):
    summary = report(DOUBLING, host=NEW_HOSTS, cpu=[cpus[0]] * 8 + [cpus[1]] * 8)
    assert summary.startswith("# Nothing fails, and no regression")


def test_truesteps_timings_are_joined_across_torchs_patch_versions(history, make):
    for day, seconds in enumerate(DOUBLING):
        found = make.document("bench", timings=[make.timing("truestep", "loop", seconds, seconds, seconds)])
        found["environment"] |= {"date": f"2026-01-{day + 1:02}", "torch": f"2.13.{day // 8}+cpu"}
        history.write(f"{day}.json", json.dumps(found))
    summary = history.report()
    assert summary.startswith(FOUND)
    assert "torch2.13.0+cpu-cpu to py3.11.2-torch2.13.1+cpu-cpu" in summary


def test_a_second_machine_on_the_only_commit_hides_no_failure(history):
    for host, value in (("a", None), ("b", 1)):
        history.add(1, {"time_x": [[value]]}, host, params={"machine": host, "cpu": "EPYC 7763"})
    assert "fails in every run" in history.report()


@pytest.mark.parametrize("odd", [{"date": None}, {"results": {"time_x": [None]}}, {"results": {"x": [[-1]]}}])
def test_hosts_whose_speeds_cannot_be_compared_are_joined(odd, history):
    for number, host in enumerate("ab" * 4):
        facts = {"results": {"time_x": [[1]]}, "params": {"machine": host, "cpu": "EPYC 7763"}}
        history.add(number, machine=host, **facts | (odd if host == "a" else {}))
    assert "1 environment " in history.report()
