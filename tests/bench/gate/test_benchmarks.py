"""The whole gate, on benchmarks that could make it falsely green or falsely red."""

import pytest

from truestep import cli

ONE = "def time_it(): toy.spend(toy.COST)\n"


def test_coroutines_parameters_and_tracked_values_are_judged_for_what_they_are(toy):
    suite = """
import asyncio, functools

async def time_async():
    await asyncio.sleep(0)
    toy.spend(toy.COST)
def time_wrapped(): return time_async()
async def track_async(): return toy.COST

class Prepared:
    async def setup(self): self.loop = asyncio.get_running_loop()
    async def time_it(self):
        assert self.loop is asyncio.get_running_loop()
        toy.spend(0.01)

class Sets:
    params = [list({"a", "bb", "ccc", "dddd"} - {"a", "bb"}), [functools.partial(toy.spend), toy.Size()]]
    def time_it(self, name, other): toy.spend(len(name) / 100)

def track_rate(): return 1 / toy.COST
track_rate.unit = "jobs/s"
def track_score(): return 1 / toy.COST
track_score.higher_is_better = True
def track_gain(): return toy.COST
track_gain.unit = "MB/s"
def track_unknown(): return 1 / toy.COST
class Both:
    higher_is_better = True
    def peakmem_it(self): b"x" * int(4e9 * toy.COST)
def time_generator(): yield toy.spend(toy.COST)
"""
    size = "\nclass Size:\n    def __repr__(self): return f'Size of {COST}'"
    toy.commit(package="COST = 0.01" + size, suite=suite)
    toy.commit(package="COST = 0.02" + size)
    assert toy.gate("HEAD~1") == 1
    sets = [toy.cases.pop(name) for name in list(toy.cases) if name.startswith("Sets")]
    assert [(x["verdict"], x["ratio"]) for x in sets] == [("pass", pytest.approx(1))] * 4
    assert [x["head"]["value"] for x in sets] == pytest.approx([0.03, 0.03, 0.04, 0.04])
    assert toy.cases.pop("Both.peakmem_it")["verdict"] == "slower"
    assert {name: (x["verdict"], x["ratio"] and round(x["ratio"], 3)) for name, x in toy.cases.items()} == {
        "time_async": ("slower", 2),
        "time_wrapped": ("slower", 2),
        "track_async": ("slower", 2),
        "Prepared.time_it": ("pass", 1),
        "track_rate": ("slower", 0.5),
        "track_score": ("slower", 0.5),
        "track_gain": ("faster", 2),
        "track_unknown": ("undecided", 0.5),
        "time_generator": ("failed", None),
    }
    assert "higher_is_better" in toy.cases["track_unknown"]["reason"]


@pytest.mark.parametrize("checked_out", ["main", pytest.param("main~1", marks=pytest.mark.deep)])
def test_a_benchmark_that_the_head_breaks_is_red_with_its_traceback_and_output(toy, checked_out):
    old = "def time_always(): 1 / 0\n"
    files = {"benchmarks/c.py": "def track_it(): return 1", "benchmarks/optional.py": "import absent"}
    toy.commit(package="COST = 0.01", suite=old + ONE, files=files)
    typo = "def time_it():\n    print('::error::it printed ##[this]')\n    toy.spned(1)\n"
    toy.commit(suite=old + typo, files={"benchmarks/c.py": "def track_it(: return 1"})
    toy.git("checkout", checked_out)
    assert toy.gate("main~1", "main") == 1
    assert {name: (x["verdict"], x["broken_by_head"]) for name, x in toy.cases.items()} == {
        "time_it": ("failed", True),
        "c.track_it": ("failed", True),
        "time_always": ("failed", False),
        "optional": ("failed", False),
    }
    failure = toy.cases["time_it"]["failures"]["head"]
    assert failure["output"] == "::error::it printed ##[this]"
    assert failure["traceback"].splitlines()[1].endswith('b.py", line 5, in time_it')
    for page in (toy.printed, (toy.out / "gate.md").read_text()):
        assert all(x in page for x in ("toy.spned(1)", "it printed", "SyntaxError"))
    assert "##[" not in toy.printed
    assert not any(line.lstrip().startswith("::") for line in toy.printed.splitlines())


def test_benchmarks_that_reach_into_the_working_tree_get_each_revisions_copy(toy):
    reach = f"import sys; sys.path.insert(0, {str(toy.root)!r}); import toy\n{ONE}"
    toy.commit(package="COST = 0.01", files={"benchmarks/b.py": reach, "install.py": ""})
    added = {"extra.py": "", "benchmarks/c.py": f"{reach.replace('import toy', 'import toy, extra')}"}
    toy.write(added, package="COST = 0.02")
    assert (toy.gate("HEAD"), toy.verdicts) == (1, {"time_it": "slower", "c.time_it": "undecided"})
    assert toy.cases["c.time_it"]["presence"] == "new"


@pytest.mark.parametrize(
    "call",
    [
        "subprocess.run([sys.executable, '-BSm', 'toy'], cwd=ROOT)",
        pytest.param("subprocess.run([sys.executable, '-BS', ROOT / 'toy.py'])", marks=pytest.mark.deep),
        pytest.param("runpy.run_path(ROOT / 'toy.py')", marks=pytest.mark.deep),
    ],
)
def test_benchmarks_that_run_the_working_tree_by_its_path_are_refused(toy, call):
    suite = "import pathlib, runpy, subprocess, sys\nROOT = pathlib.Path(__file__).parents[1]\n"
    toy.commit(package="COST = 1", suite=f"{suite}def track_it(): {call}; return 1")
    toy.write(package="COST = 2")
    assert toy.gate("HEAD") == 2
    assert "runs code from" in toy.error


def test_a_benchmark_that_the_head_newly_skips_is_no_pass_and_paths_are_no_new_parameters(toy):
    kept = "def track_file(path): return 1\ntrack_file.params = [__file__]\n"
    toy.commit(package="", suite=kept + "def track_it(): return 1")
    toy.commit(suite=kept + "def track_it(): return float('nan')")
    assert toy.gate("HEAD~1") == 3
    assert toy.verdicts == {"track_file('b.py')": "pass", "track_it": "undecided"}
    assert toy.cases["track_it"]["reason"] == "on the head it is skipped"


def test_a_run_in_which_both_sides_import_one_copy_is_refused(toy, tmp_path):
    reach = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import toy\n{ONE}"
    toy.commit(package="COST = 0.01", files={"benchmarks/b.py": reach})
    toy.write(package="COST = 0.02")
    (tmp_path / "toy.py").write_text((toy.root / "toy.py").read_text())
    assert toy.gate("HEAD") == 2
    assert "both sides would run the same code" in toy.error


def test_list_prints_names_and_imports_only_what_can_match(toy, tmp_path, capsys):
    other = f"open({str(tmp_path / 'imported')!r}, 'w')\ndef time_other(): pass"
    toy.commit(
        package="", suite="def time_it(n): pass\ntime_it.params = [1, 2]", files={"benchmarks/c.py": other}
    )
    assert cli.main(toy.command("--list", "--bench", "time_it")) == 0
    assert capsys.readouterr().out == "b.time_it(1)\nb.time_it(2)\n"
    assert not (tmp_path / "imported").exists()
    toy.write({"install.py": "exit('it is built')"})
    assert toy.gate("HEAD", "--bench", "time_ti") == 2
    assert "Did you mean time_it?" in toy.error


def test_a_slower_case_names_the_function_that_takes_the_added_time(toy):
    package = """
class Parser:
    def parse(self):
        spend(0.05 * {cost})
        {added}
def wait(): [time.sleep(0.02) for _ in "x"]
"""
    suite = "def time_it(): toy.Parser().parse()"
    toy.commit(package=package.format(cost=1, added=""), suite=suite)
    toy.commit(package="\n" + package.format(cost=2, added="wait()"))
    assert toy.gate("HEAD~1") == 1
    line = (toy.root / "toy.py").read_text().splitlines().index(
        'def wait(): [time.sleep(0.02) for _ in "x"]'
    ) + 1
    first, changed = toy.cases["time_it"]["profile"][0], toy.cases["time_it"]["changed_functions"]
    assert (first["function"], first["file"], first["line"]) == ("wait", "toy.py", line)
    assert [x["qualified_name"] for x in changed] == ["Parser.parse"]
    assert all(f"wait  toy.py:{line}" in page for page in (toy.printed, (toy.out / "gate.md").read_text()))


def test_a_suite_without_init_and_a_build_script_that_is_gone_do_not_stop_it(toy):
    config = toy.config.replace('"build_command": []', '"build_command": ["python make_version.py"]')
    (toy.root / "benchmarks/__init__.py").unlink()
    toy.commit(package="COST = 0.01", suite=ONE, files={"asv.conf.json": config})
    toy.write(package="COST = 0.02")
    before = toy.git("status", "--short")
    assert cli.main(["gate", *toy.command("HEAD")[3:]]) == 1
    assert toy.git("status", "--short").replace("?? results/\n", "") == before
    assert "there is no such script" in (toy.root / "truestep-out/gate.md").read_text()
