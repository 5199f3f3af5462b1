"""What the pytest source reads from a repository's files, with nothing run."""

import subprocess
from pathlib import PurePath

import pytest

from truestep.bench.gate.sources.pytest import config, projects, suites
from truestep.bench.gate.sources.pytest.outline import Outline
from truestep.bench.gate.sources.pytest.requirements import Declared
from truestep.bench.gate.sources.pytest.worker import items
from truestep.verify.core.errors import CannotRun

TEST = "def test_work(benchmark):\n    benchmark(len, '')\n"


@pytest.fixture
def outline(tmp_path):
    def read(files):
        subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return Outline(tmp_path)

    return read


def test_only_files_that_may_have_a_benchmark_are_chosen(outline):
    chosen = {
        "microbenchmarks.py": TEST,
        "benchmarks/parsing.py": TEST,
        "tests/test_through.py": "def test_a(timed): ...",
        "tests/test_weave.py": "def test_a(benchmark_weave): ...",
        "tests/test_inherits.py": "from base import Base\nclass TestA(Base): ...",
        "tests/test_late.py": "def test_a(request):\n    request.getfixturevalue('benchmark')",
        "tests/test_broken.py": "def test_a(benchmark):\n    (",
        "tests/all/test_plain.py": "def test_a(): ...",
    }
    others = {
        "tests/conftest.py": "@pytest.fixture(name='timed')\ndef _timed(benchmark): ...",
        "tests/all/conftest.py": "@pytest.fixture(autouse=True)\ndef given(timed): ...",
        "tests/base.py": "class Base:\n    def test_a(self, benchmark): ...",
        "tests/test_word.py": "def test_a():\n    benchmark = 1",
        "tests/test_name.py": "@pytest.mark.parametrize('benchmark', 'ab')\ndef test_a(benchmark): ...",
        "tests/test_syntax.py": "# A benchmark.\n(",
        "toy/benchmarks.py": "def benchmark_model(benchmark: str): ...",
        "vendor/other/test_a.py": TEST,
    }
    assert {str(x.path) for x in outline(chosen | others).tests} == set(chosen)


def test_a_pattern_is_refused_only_where_the_files_show_that_it_matches_nothing(outline):
    literal = "@pytest.mark.parametrize('kind', ['small', 'large'])\n" + TEST
    found = outline({"test_a.py": literal, "test_b.py": TEST.replace("work", "other")})
    for pattern in ("large", "test_a.py::test_work[small]", r"work\[(small|large)\]", "^test_a", "w.rk$"):
        assert found.check_patterns([pattern]) == []
        assert PurePath("test_a.py") in [x.path for x in found.matching([pattern])]
    assert [x.path.name for x in found.matching(["test_other"])] == ["test_b.py"]
    with pytest.raises(CannotRun, match="No benchmark matches 'lrage'"):
        found.check_patterns(["lrage"])
    computed = outline({"test_a.py": "@pytest.mark.parametrize('kind', KINDS)\n" + TEST})
    assert "compute" in computed.check_patterns(["lrage"])[0]
    with pytest.raises(CannotRun, match="Did you mean test_work"):
        computed.check_patterns(["test_wrok"])


@pytest.mark.parametrize(
    ("test", "shared", "own"),
    [
        ("tests/speed/test_a.py", "tests/data/big.json", "toy/core.py"),
        ("benchmarks/bench_a.py", "tests/helpers.py", "toy/core.py"),
        ("toy/tests/test_a.py", "toy/tests/helpers.py", "toy/core.py"),
        ("ab_test/tests/test_a.py", "ab_test/tests/helpers.py", "ab_test/core.py"),
        ("toy/test_a.py", "toy/conftest.py", "toy/core.py"),
        ("toy/testing/test_a.py", "conftest.py", "toy/testing/core.py"),
        ("toy_bench/test_a.py", "pytest.ini", "toy_bench/core.py"),
    ],
)
def test_the_projects_own_code_is_never_shared(outline, test, shared, own):
    tests = suites.tests_of(outline({"toy/__init__.py": "", test: TEST, shared: "", own: ""}), {"toy-bench"})
    assert [tests.has(PurePath(x)) for x in (test, shared, own)] == [True, True, False]


def test_code_that_is_only_among_the_tests_stays_its_revisions(outline):
    tests = suites.tests_of(outline({"benchmarks/test_a.py": TEST, "benchmarks/sorting.py": ""}), set())
    assert tests.listed() == [PurePath("benchmarks/test_a.py")]


def test_a_link_among_the_tests_leads_to_the_sides_own_code(outline, tmp_path, tmp_path_factory):
    found = outline({"toy.py": "head", "tests/test_a.py": TEST})
    (tmp_path / "tests/linked.py").symlink_to(tmp_path / "toy.py")
    checkout, suite = tmp_path_factory.mktemp("checkout"), tmp_path_factory.mktemp("suite")
    (checkout / "toy.py").write_text("base")
    suites.lay_out(suite, checkout, {}, suites.tests_of(found, set()), [])
    assert (suite / "tests/linked.py").read_text() == "base"


PYPROJECT = """
[project]
name = "toy"
optional-dependencies = { fast = ["numba"], orjson = ["orjson>=3"], docs = ["sphinx", "PyYAML>=6"] }
[dependency-groups]
test = ["pytest<9", "pytest-cov", "mypy", "toy[fast]", { include-group = "data" }]
data = ["faker"]
dev = ["torch", "pytest-mock", "pytest"]
"""


def test_requirements_are_chosen_narrowly(outline):
    test = "import yaml, toy, undeclared\ndef test_a(benchmark):\n    benchmark(toy.dumps, 'orjson')\n"
    found = outline({"pyproject.toml": PYPROJECT, "toy.py": "import torch", "tests/test_a.py": test})
    first, second, *_, last = Declared(found, [PurePath()]).choices()
    assert first == ["PyYAML>=6", "faker", "numba", "orjson>=3", "pytest-mock", "pytest<9"]
    assert (second, last) == (["PyYAML>=6", "pytest-mock", "pytest<9"], [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pyproject.toml", '[tool.poetry.group.test.dependencies]\nfaker = "^0.2.1"'),
        ("pyproject.toml", '[tool.pdm.dev-dependencies]\nbench = ["faker>=0.2.1,<0.3"]'),
        ("pyproject.toml", '[tool.hatch.envs.test]\ndependencies = ["faker>=0.2.1,<0.3"]'),
        ("setup.cfg", "[options.extras_require]\ntesting =\n  faker>=0.2.1,<0.3"),
        ("tox.ini", "[testenv]\ndeps =\n  faker>=0.2.1,<0.3\n  -r{toxinidir}/absent.txt"),
        ("tests/requirements.txt", "-e .\nfaker>=0.2.1,<0.3 \\\n  --hash=sha256:0  # why"),
        ("requirements/test.in", "faker>=0.2.1,<0.3"),
    ],
)
def test_each_tools_declaration_is_read(outline, name, text):
    found = outline({name: text, "tests/test_a.py": TEST})
    assert Declared(found, [PurePath()]).choices()[0] == ["faker<0.3,>=0.2.1"]


def test_a_monorepos_own_dependencies_are_built_too(outline):
    named = '[project]\nname = "{}"\ndependencies = [{}]'.format
    files = {"a/pyproject.toml": named("a", '"b"'), "b/pyproject.toml": named("b", "")}
    found = outline({**files, "c/pyproject.toml": named("c", ""), "a/tests/test_a.py": TEST})
    assert projects.find(found) == [PurePath("a"), PurePath("b")]


def test_options_that_spoil_timing_are_dropped_with_their_values():
    addopts = "-n auto -ra -m 'not benchmark' --cov toy --ds a.b -pno:benchmark -p pytester tests -Werror"
    assert config.kept_options(addopts) == [["-ra"], ["--ds", "a.b"], ["-p", "pytester"]]


def test_a_parameter_is_matched_by_its_value_before_its_id():
    def cases(*labels):
        return [{"id": f"[size{i}]", "label": x, "inside": "", "letters": x} for i, x in enumerate(labels)]

    assert items.match(cases("a", "b", "c"), cases("b", "a", "changed")) == {0: 1, 1: 0, 2: 2}
    assert items.match([{"id": "[a]"}], [{"id": "[b]"}]) == {}
