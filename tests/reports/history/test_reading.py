import csv
import json
import math
from pathlib import Path

import pytest

import truestep
from truestep import cli

STORED = Path(__file__).parents[2] / "data"


def rows(path, *columns):
    table = truestep.read_results(path)[list(columns)].astype(object)
    return [tuple(row) for row in table.where(table.notna(), None).to_numpy()]


def test_version_2_with_parameters_failures_skips_and_short_rows(history):
    params = [["'a'", "'b'"], ["1", "2"]]
    quartiles = [[0.5, None, None, 3.5], [1.5, None, None, 4.5]]
    results = {
        "m.time_x": [[1.0, None, math.nan, 4.0], params, "v", 0, 0, None, None, *quartiles],
        "m.peakmem_y": [None, [["1", "2"]]],
        "m.track_z": [[7]],
        "m.track_nothing": [],
    }
    path = history.add(1, results)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b", ", b",\r\n"))
    history.write("benchmarks.json", json.dumps({"version": 2, "m.track_z": {"unit": "rows"}}))
    assert rows(history.folder, "benchmark", "status", "value", "low", "high", "unit") == [
        ("m.peakmem_y(1)", "failed", None, None, None, "bytes"),
        ("m.peakmem_y(2)", "failed", None, None, None, "bytes"),
        ("m.time_x('a', 1)", "ok", 1, 0.5, 1.5, "seconds"),
        ("m.time_x('a', 2)", "failed", None, None, None, "seconds"),
        ("m.time_x('b', 1)", "skipped", None, None, None, "seconds"),
        ("m.time_x('b', 2)", "ok", 4, 3.5, 4.5, "seconds"),
        ("m.track_nothing", "failed", None, None, None, ""),
        ("m.track_z", "ok", 7, None, None, "rows"),
    ]


def test_version_1_with_bare_numbers_and_with_objects(history):
    stats = [{"q_25": 1, "q_75": 3}, None]
    results = {
        "time_bare": 0.5,
        "time_null": None,
        "time_object": {"result": [2, None], "params": [["1", "2"]], "stats": stats},
        "time_single": {"result": 2, "stats": stats[0]},
    }
    history.add(1, results, version=1, env_name=None, python="2.7", requirements={"numpy": "1.6"})
    assert rows(history.folder, "benchmark", "value", "high", "environment") == [
        (*row, "py2.7-numpy1.6")
        for row in [
            ("time_bare", 0.5, None),
            ("time_null", None, None),
            ("time_object(1)", 2, 3),
            ("time_object(2)", None, None),
            ("time_single", 2, 3),
        ]
    ]


def test_what_pytest_benchmark_writes(python, tmp_path):
    (tmp_path / "test_it.py").write_text("def test_sum(benchmark): benchmark.pedantic(sum, [[1]], rounds=9)")
    arguments = ("-m", "pytest", "-p", "pytest_benchmark.plugin", "test_it.py", "--benchmark-json=b.json")
    assert python(*arguments, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").returncode == 0
    stats = json.loads((tmp_path / "b.json").read_text())["benchmarks"][0]["stats"]
    assert rows(tmp_path / "b.json", "benchmark", "value", "low", "high") == [
        ("test_it.py::test_sum", stats["median"], stats["q1"], stats["q3"])
    ]


def test_truesteps_own_results(results, history):
    found = results()
    history.write("run.json", json.dumps(found))
    table = truestep.read_results(history.folder)
    assert sorted(table["value"].dropna()) == sorted(x["seconds"] for x in found["timings"] if x["seconds"])
    assert table["benchmark"].str.startswith("verify ").sum() == len(found["subjects"]) > 0


def test_results_that_the_first_release_wrote_still_open(history, capsys):
    """run-1.json is cut down to SGD's entries and the components'."""
    history.folder = Path(__file__).parents[1] / "data"
    summary = history.report()
    assert capsys.readouterr().err == ""
    assert "| verify lion.py:Lion | fault: Maximizing with negated gradients does not mirror" in summary
    table = truestep.read_results(history.folder)
    for name, count, benchmark in [
        ("run", 17, "FBGEMM embedding(adagrad, dim 64, uniform, threads=2)"),
        ("verify", 1, "verify lion.py:Lion"),
        ("bench", 6, "torch SGD fused(many-small, float32, threads=1)"),
        ("converge", 1, "converge torch.optim:SGD"),
    ]:
        path = history.folder / f"{name}-1.json"
        stored, own = json.loads(path.read_text()), table[table["file"] == str(path)]
        times = [row["seconds"] for key in ("timings", "part_timings") for row in stored.get(key, [])]
        assert (len(own), sorted(own["value"].dropna())) == (count, sorted(times))
        assert benchmark in set(own["benchmark"])


def test_a_gate_file_of_format_1_still_opens():
    assert rows(STORED / "gate-1.json", "benchmark", "message", "verdict", "value") == [
        ("b.time_it", "Start", "", pytest.approx(0.01)),
        ("b.time_it", "Slow down", "slower", pytest.approx(0.02)),
    ]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ('{"commit_hash": "ab', "cut short"),
        (b"\xff\x00\x12", "not JSON"),
        ("[1]", "no result file"),
        ("[" * 200_000, "nested too deeply"),
        ({"version": 3}, "format version 3"),
        ({"results": {"time_x": [["fast"]]}}, "'fast' stands where a number belongs"),
        ({"results": {"time_x": [[1, 2]]}}, "2 results for 1 cases"),
        ({"results": {"time_x": [None, [list(range(99))] * 9]}}, "more than 200,000 results"),
        ({"results": 5}, "damaged"),
        ('{"format": 2, "command": "gate"}', "needs a later release"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_and_the_rest_is_reported(text, why, history, capsys):
    history.add(1, {"time_x": [[1]]})
    if isinstance(text, dict):
        bad = history.add(2, **{"results": {}} | text)
    else:
        bad = history.write("bad.json", text)
    assert "1 result" in history.report()
    error = capsys.readouterr().err
    assert str(bad) in error
    assert why in error
    with pytest.warns(UserWarning, match=why):
        assert len(truestep.read_results(history.folder)) == 1


def test_nothing_to_read_exits_2_and_keeps_the_last_report(history, capsys):
    good = history.add(1, {"time_x": [[1]]})
    before = history.report()
    good.write_text("{")
    for path, why in ((history.folder, "No results were found"), (good / "gone", "There is no file")):
        assert cli.main(["report", str(path), "--out", str(history.out)]) == 2
        assert why in capsys.readouterr().err
    assert (history.out / "summary.md").read_text() == before


def test_a_red_gate_is_a_problem_even_if_its_head_is_the_older_commit(history):
    found = json.loads((STORED / "gate-1.json").read_text())
    found["head"]["date"] = found["base"]["date"] - 10**12
    history.write("gate.json", json.dumps(found))
    (history.folder / "loop.json").symlink_to("loop.json")
    assert "slower: 2×" in history.report()


def test_the_first_fault_is_listed_until_a_later_run_passes(history, make):
    def report_after(day, subject):
        found = make.document(subjects=[subject])
        found["environment"]["date"] = f"2026-01-0{day}T00:00:00+00:00"
        history.write(f"{day}.json", json.dumps(found))
        return history.report()

    faults = [make.finding("fault", name, f"Wrong {name}") for name in ("paths", "layout", "half")]
    listed = "| verify pkg.a:One | fault: Wrong paths (and 2 more faults) |"
    assert "Problems" not in report_after(1, make.subject(verdict="untested"))
    assert listed in report_after(2, make.subject(*faults))
    assert listed in report_after(3, make.subject(verdict="untested"))
    report_after(4, make.subject())
    assert "Problems" not in report_after(5, make.subject(verdict="untested"))


def test_a_file_that_is_named_twice_counts_once(history):
    assert len(truestep.read_results(history.add(1, {"time_x": [[1]]}), history.folder)) == 1


def test_names_stay_text_in_the_csv_and_the_markdown(history):
    names = ["=cmd|' /C calc'!A0", " +1", "@x\r\n-2", "<b>[a](b)\ud800"]
    history.add(1, {**{name: [None] for name in names}, "track": [[-1.5]]})
    summary = history.report()
    assert r"\<b\>\[a\](b)" in summary
    assert r"=cmd\|" in summary
    with (history.out / "results.csv").open(newline="", encoding="utf-8") as file:
        cells = {row["benchmark"]: row["value"] for row in csv.DictReader(file)}
    assert cells == {**{f"'{x}": "" for x in names[:3]}, "<b>[a](b)\\ud800": "", "track": "-1.5"}
