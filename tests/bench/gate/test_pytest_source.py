"""The gate on toy projects with pytest benchmarks. Their clock is simulated, and they need no network."""

import importlib.metadata
import venv
from pathlib import Path

import pytest
from pytest_projects import CLOCK, FAST, PACKAGE, SLOW, TEST, Project, wheel

from truestep.bench.gate import rounds
from truestep.impl.runtime import kernel_cache


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """With pytest, pytest-benchmark and the clock, and no other plugin to load."""
    folder = tmp_path_factory.mktemp("python")
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for name in ("pytest", "pytest-benchmark", "pluggy", "iniconfig", "packaging", "pygments"):
        distribution = importlib.metadata.distribution(name)
        for top in {x.parts[0] for x in distribution.files} - {"..", "__pycache__"}:
            (packages / top).symlink_to(distribution.locate_file(top))
    (packages / "clock.py").write_text(CLOCK)
    return folder / "bin/python"


@pytest.fixture
def project(tmp_path, python, monkeypatch, capsys):
    made = Project(tmp_path / "my project", python, capsys)
    monkeypatch.chdir(made.root)
    monkeypatch.setenv(kernel_cache.VARIABLE, str(python.parents[1] / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setattr(rounds, "_MOST_FORKS", 1)  # A simulated clock has no noise to average.
    return made


HOSTILE = """
[pytest]
testpaths = tests
pythonpath = .
required_plugins = pytest-absent
filterwarnings = error
addopts = --benchmark-skip --benchmark-disable --benchmark-autosave --cov toy -n auto
    -m "not benchmark" -W error --doctest-modules --strict-markers --strict-config
    --absent value -p absent_plugin --scale 3 --ignore=bench
"""
CONFTEST = """
import pytest

def pytest_addoption(parser):
    parser.addoption("--scale", type=int, default=1)
    parser.addoption("--run-benchmarks", action="store_true")

def pytest_collection_modifyitems(config, items):
    for item in [] if config.getoption("--run-benchmarks") else items:
        item.add_marker(pytest.mark.skip)

@pytest.fixture(scope="session")
def scale(request):
    return request.config.getoption("--scale")
"""
SIZES = """
import pathlib, warnings, pytest, toy

class Size:
    def __init__(self, size):
        self.size = size

@pytest.mark.unknown
@pytest.mark.parametrize("size", [Size(int(x)) for x in {"1", "2"}], ids=lambda x: f"{x!r}")
def test_work(benchmark, size, scale):
    warnings.warn("deprecated")
    pathlib.Path("written.txt").write_text("")
    pathlib.Path(__file__).resolve().with_name("beside.txt").write_text("")
    assert benchmark(toy.work, size=size.size * scale) == size.size * 3
"""


def test_a_slowdown_is_found_whatever_the_options_and_the_parameters_order(project):
    unrelated = {"tests/test_other.py": "import absent\n", "tests/conftest.py": "raise SystemExit\n"}
    project.commit({"toy.py": FAST, "pytest.ini": HOSTILE, "conftest.py": CONFTEST, **unrelated})
    project.commit({"bench/bench_sizes.py": SIZES})
    project.write({"toy.py": SLOW})
    assert project.gate("main") == 1
    assert all(x["name"].startswith("bench/bench_sizes.py::test_work[") for x in project.cases.values())
    assert list(project.verdicts.values()) == ["slower", "slower"]
    found = sorted((x["base"]["samples"], x["head"]["samples"]) for x in project.cases.values())
    for (base, head), seconds in zip(found, (0.03, 0.06), strict=True):
        assert base == pytest.approx([seconds] * len(base))
        assert head == pytest.approx([2 * seconds] * len(head))
    assert not any("traced" in note for note in project.result["notes"])


WHOLE = """
import asyncio, os, unittest, pytest, toy

@pytest.fixture(scope="module")
def resource():
    yield
    open(os.environ["TORN_DOWN"], "w").close()

@pytest.mark.benchmark(group="g", disable_gc=True)
def test_decorator(benchmark, resource, tmp_path):
    assert not list(tmp_path.iterdir())
    benchmark.extra_info["size"] = 1
    @benchmark
    def result():
        return toy.work()
    assert (result, benchmark.group, benchmark.name) == (1, "g", "test_decorator")
    assert benchmark.stats["mean"] == benchmark.stats.stats.max == pytest.approx(0.01)

def test_once(benchmark):
    left = [2]
    assert benchmark.pedantic(lambda: toy.work(left.pop()), rounds=1) == 2

def test_rounds(benchmark):
    log = []
    def setup():
        log.append("setup")
        toy.work(100)
        return (3,), {}
    benchmark.pedantic(toy.work, setup=setup, teardown=log.append, rounds=200, warmup_rounds=1)
    assert log == ["setup", 3] * 201

def test_iterations(benchmark):
    log = []
    benchmark.pedantic(lambda size: log.append(toy.work(size)), kwargs={"size": 4}, rounds=30, iterations=5)
    assert len(log) == 151

def test_coroutine(benchmark):
    async def target():
        await asyncio.sleep(0)
        return toy.work(5)
    async def test():
        return await benchmark(target)
    assert asyncio.run(test()) == 5

class Suite(unittest.TestCase):
    @pytest.fixture(autouse=True)
    def given(self, benchmark):
        self.benchmark = benchmark
    def test_method(self):
        self.assertEqual(self.benchmark(toy.work, 6), 6)
    def test_ordinary(self):
        pass

def test_codspeed(codspeed_benchmark):
    codspeed_benchmark(toy.work, 7)

@pytest.mark.benchmark
def test_marked(resource):
    toy.work(8)

@pytest.mark.skip
def test_skipped(benchmark):
    benchmark(toy.work)

@pytest.mark.xfail
def test_expected(benchmark):
    benchmark(lambda: 1 / 0)

@pytest.mark.parametrize("benchmark", ["a name"])
def test_parameter(benchmark):
    pass
"""


def test_the_whole_fixture_works(project, tmp_path, monkeypatch):
    monkeypatch.setenv("TORN_DOWN", str(tmp_path / "torn down"))
    project.commit(
        {"src/toy.py": FAST, "tests/test_speed.py": WHOLE, "requirements-ci.txt": "pytest-codspeed"}
    )
    assert project.gate("main") == 0
    timed = ["decorator", "once", "rounds", "iterations", "coroutine", "method", "codspeed", "marked"]
    cases = {name.rpartition("test_")[2]: x for name, x in project.cases.items()}
    assert [cases.pop(x)["head"]["value"] for x in timed] == pytest.approx([x / 100 for x in range(1, 9)])
    skipped = dict.fromkeys(["ordinary", "skipped", "expected"], "neither")
    assert {name: x["presence"] for name, x in cases.items()} == skipped
    assert (tmp_path / "torn down").exists()


FAILING = """
import toy

def test_result(benchmark):
    assert benchmark(toy.work) == 1, "the wrong size"

def test_unused(benchmark):
    toy.work()

def test_swallowed(benchmark):
    try:
        benchmark(lambda: toy.work() / 0)
    except ZeroDivisionError:
        pass
"""


def test_failures_are_no_pass_and_each_revision_tells_what_is_new(project):
    files = {"toy.py": FAST, "tests/test_a.py": FAILING, "tests/test_gone.py": TEST.replace("_work", "_gone")}
    project.commit({**files, "tests/test_import.py": "import absent\n" + TEST})
    (project.root / "tests/test_gone.py").unlink()
    added = "import toy\ndef test_new(benchmark):\n    benchmark(toy.added)\n"
    project.write({"toy.py": FAST.replace("return size", "return 0\nadded = work"), "tests/test_b.py": added})
    assert project.gate("main") == 1
    cases = project.cases
    assert (cases["test_result"]["failed_on"], cases["test_result"]["broken_by_head"]) == (["head"], True)
    assert "the wrong size" in cases["test_result"]["reason"]
    assert "never calls" in cases["test_unused"]["reason"]
    assert "ZeroDivisionError" in cases["test_swallowed"]["reason"]
    assert 'requirements = ["absent"]' in cases["tests/test_import.py"]["reason"]
    assert (cases["test_gone"]["presence"], cases["test_new"]["presence"]) == ("gone", "new")


def test_each_folder_has_its_own_configuration_and_modules(project):
    nested = {
        "c/pytest.ini": "[pytest]\npython_functions = check\n",
        "c/test_c.py": TEST.replace("test_", "check_"),
    }
    broken = {"d/conftest.py": "1 / 0\n", "d/test_d.py": TEST}
    plain = {
        "e/bench_e.py": TEST.replace("test_", "bench_"),
        "e/pytest.ini": "[pytest]\naddopts = --tb=absent",
    }
    project.commit({"toy.py": FAST, "a/test_x.py": TEST, "b/test_x.py": TEST, **nested, **broken, **plain})
    assert project.gate("--list") == 0
    assert project.printed.split() == [
        *("a/test_x.py::test_work", "b/test_x.py::test_work"),
        *("c/test_c.py::check_work", "e/bench_e.py::bench_work"),
    ]
    assert "d/test_d.py cannot be imported: its module raises ZeroDivisionError" in project.error


def test_no_benchmark_and_a_mistyped_name_cost_no_build(project, monkeypatch, tmp_path):
    monkeypatch.setenv(kernel_cache.VARIABLE, str(tmp_path / "cache"))
    project.commit(
        {"toy.py": "def run(benchmark):\n    benchmark()\n", "tests/test_a.py": "def test_a(): pass\n"}
    )
    assert project.gate("main") == 2
    assert "no test that uses" in project.error
    project.write({"tests/test_speed.py": TEST})
    assert project.gate("main", "--bench", "test_wrok") == 2
    assert "Did you mean test_work?" in project.error
    project.write({"pyproject.toml": "[tool.truestep]\nthreshold = 3\n"})
    assert project.gate("main") == 2
    assert "Did you mean thresholds?" in project.error
    assert not (tmp_path / "cache").exists()


@pytest.mark.deep
def test_tests_inside_a_package_get_their_sides_built_files(project):
    inside = {
        "src/toy/tests/__init__.py": "",
        "src/toy/tests/test_speed.py": TEST.replace("work)", "work, 1)"),
    }
    project.commit({**PACKAGE, **inside, "pytest.ini": "[pytest]\npythonpath = src\n"})
    project.write(
        {"core.in": SLOW, "src/toy/tests/test_speed.py": TEST.replace("work) == 1", "work, 2) == 2")}
    )
    assert project.gate("main") == 1
    (case,) = project.result["cases"]
    assert case["name"] == "src/toy/tests/test_speed.py::test_work"
    assert (case["base"]["value"], case["head"]["value"]) == pytest.approx((0.02, 0.04))
    project.write({"backend.py": "1 / 0"})
    assert project.gate("main") == 2
    assert "Building the head" in project.error


@pytest.mark.deep
def test_the_profile_has_repository_paths(project):
    work = "from clock import spend\ndef work():\n    spend({0} / 1000)\n    for _ in range({0}0_000): pass\n"
    test = "import toy\ndef test_work(benchmark):\n    benchmark(lambda: [toy.work(), sum(range(200_000))])\n"
    project.commit({**PACKAGE, "src/toy/__init__.py": work.format(1), "tests/test_speed.py": test})
    project.write({"src/toy/__init__.py": work.format(9)})
    assert project.gate("main") == 1
    profile = project.cases["test_work"]["profile"]
    assert (profile[0]["file"], profile[0]["line"]) == ("src/toy/__init__.py", 2)
    assert not any(Path(x["file"]).is_absolute() for x in profile)


@pytest.mark.deep
def test_declared_packages_are_installed_at_one_version_for_both(project, tmp_path, monkeypatch):
    for name, version in [("helper", 1), ("helper", 2), ("hidden", 1)]:
        wheel(tmp_path / "wheels", name, version, f"VERSION = {version}\n")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "wheels"))
    test = "import helper\n__import__('hid' + 'den')\nassert helper.VERSION == 1\n" + TEST
    groups = PACKAGE["pyproject.toml"] + '[dependency-groups]\ndocs = ["hidden", "unobtainable"]\n'
    project.commit(
        {**PACKAGE, "pyproject.toml": groups, "needs": "Requires-Dist: helper\n", "test_a.py": test}
    )
    project.write({"needs": "Requires-Dist: helper<2\n"})
    assert project.gate("main") == 0


def test_config_chooses_pytest_beside_asv_and_the_check_runs_on_the_head(project):
    settings = '[tool.truestep]\ncheck = ["-m", "pytest", "{project}/test_a.py", "--benchmark-disable"]\n'
    project.commit({"toy.py": FAST, "test_a.py": TEST, "pyproject.toml": settings, "asv.conf.json": "{}"})
    project.write({"toy.py": FAST.replace("return size", "return 0")})
    assert project.gate("main", "--config", "pyproject.toml") == 1
    assert "assert 0 == 1" in project.result["check"]["output"]


def test_paths_in_parameters_in_pythonpath_and_to_data_lead_to_each_sides_own(project, monkeypatch):
    module = """
import pathlib, clock
COST = float((pathlib.Path(__file__).resolve().parents[1] / "config/cost").read_text())
def work(path): clock.spend(COST * len(open(path).read()))
"""
    test = """
import pathlib, pytest, toy
FILES = set(pathlib.Path(__file__).parent.glob("*.txt"))
@pytest.mark.parametrize("path", [*FILES, str(min(FILES))])
def test_work(benchmark, path): benchmark(toy.work, path)
"""
    data = {f"tests/{name}.txt": name for name in ("a", "bbb", "ccccccc")}
    project.commit({"code/toy.py": module, "config/cost": "0.01", "tests/test_a.py": test, **data})
    project.write({"config/cost": "0.02"})
    monkeypatch.setenv("PYTHONPATH", "code")
    assert project.gate("HEAD") == 1
    assert [x["ratio"] for x in project.cases.values()] == pytest.approx([2] * 4)
    assert sorted(x["base"]["value"] for x in project.cases.values()) == pytest.approx(
        [0.01, 0.01, 0.03, 0.07]
    )


@pytest.mark.deep
def test_an_unchanged_project_beside_it_that_does_not_build_is_installed_as_released(
    project, tmp_path, monkeypatch
):
    wheel(tmp_path / "index", "native", "1", "SIZE = 1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    unbuildable = '[build-system]\nrequires = []\nbuild-backend = "absent"\n[project]\nname = "native"\n'
    project.commit(
        {**PACKAGE, "native/pyproject.toml": unbuildable, "tests/test_a.py": f"import native\n{TEST}"}
    )
    project.write({"core.in": SLOW})
    assert (project.gate("HEAD"), project.verdicts) == (1, {"test_work": "slower"})
    assert "so its release was used" in project.printed
    project.write({"native/lib.rs": "changed"})
    assert project.gate("HEAD") == 2
