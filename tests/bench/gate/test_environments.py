"""Choosing a Python, the matrix, and what pip is asked for."""

import shlex
import sys
import threading
import time
from pathlib import Path

import pytest
from asv.config import Config

from truestep.bench.gate import builds, pythons, virtualenvs
from truestep.bench.gate.sources.asv import matrix, requirements
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.progress import silent

RUNNING = "{}.{}".format(*sys.version_info)


@pytest.mark.parametrize(
    ("name", "text", "allowed"),
    [
        ("pyproject.toml", "[project]\nrequires-python = '>=3.10,!=3.11.*'", [10, 12]),
        ("pyproject.toml", "[tool.poetry.dependencies]\npython = '^3.10'", [10, 11, 12]),
        ("pyproject.toml", "[tool.poetry.dependencies]\npython = '~3.10'", [10]),
        ("pyproject.toml", "[tool.poetry.dependencies]\npython = '~2.7 || >=3.9 <3.11'", [9, 10]),
        ("setup.cfg", "[options]\npython_requires = >= 3.11", [11, 12]),
        ("setup.py", "setup(python_requires='>=3.7,<3.10')", [9]),
        ("pyproject.toml", "not toml", [9, 10, 11, 12]),
    ],
)
def test_the_projects_files_say_which_pythons_it_allows(name, text, allowed):
    versions = pythons.requires_python({name: text})
    assert [x for x in range(9, 13) if f"3.{x}.1" in versions] == allowed


@pytest.fixture
def pyenv(tmp_path, monkeypatch):
    """It has shims for 3.20 and 3.21, which do not run, and has 3.21 and 3.25 installed."""

    def program(path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)

    for minor in (20, 21):
        program(tmp_path / f"shims/python3.{minor}", "exit 127")
    for minor in (21, 25):
        path = tmp_path / f"versions/3.{minor}.0/bin/python3.{minor}"
        program(path, f"""echo '["{path}", [3, {minor}, 0], "3.{minor}", [], ""]'""")
    monkeypatch.setenv("PATH", str(tmp_path / "shims"))
    for name in ("PYENV_ROOT", "UV_PYTHON_INSTALL_DIR", "RUNNER_TOOL_CACHE"):
        monkeypatch.setenv(name, str(tmp_path))


@pytest.mark.parametrize(
    ("wanted", "allowed", "chosen", "note"),
    [
        ([], "", RUNNING, ""),
        (["3.21", "3.25"], "", "3.21", ""),
        (["3.20", "3.25", "3.21"], "", "3.25", "3.20 is not installed, or does not run"),
        (["3.21"], ">=3.22", "3.25", "3.21 is not allowed by the project, which requires >=3.22"),
        (["2.7"], "", RUNNING, "2.7 is not installed, or does not run"),
        (["3.24"], "", "3.25", "3.24 is not installed, or does not run"),
    ],
)
def test_the_first_python_that_runs_and_is_allowed_is_chosen(pyenv, wanted, allowed, chosen, note):
    python, notes = pythons.choose(wanted, pythons.Allowed(allowed))
    assert (python.name, notes) == (chosen, [f"Python {chosen} was used: {note}."] if note else [])


def test_with_no_allowed_python_the_message_says_how_to_get_one(pyenv):
    with pytest.raises(CannotRun, match=r"uv python install 3\.27"):
        pythons.choose([], pythons.Allowed(">=3.27"))
    with pytest.raises(CannotRun, match=r"requires >=3\.25. With --environment virtualenv"):
        pythons.existing("", pythons.Allowed(">=3.25"))


def test_a_relative_environment_is_anchored_with_its_label(tmp_path, monkeypatch):
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/python").symlink_to(sys.executable)
    monkeypatch.chdir(tmp_path)
    for given in (".venv", ".venv/bin/python"):
        assert pythons.anchored(f"existing:{given}[A=x/y]") == f"existing:{tmp_path}/.venv/bin/python[A=x/y]"
    assert pythons.anchored("virtualenv:3.12[A=x/y]") == "virtualenv:3.12[A=x/y]"


def settings(**stated):
    conf = Config.from_json({"repo": ".", "pythons": ["3.12", "3.13"], **stated})
    return matrix.labelled(matrix.settings(conf, "virtualenv", "3.12"))


def test_a_label_has_only_what_varies():
    found = settings(
        matrix={"req": {"numpy": ["1.26", None], "six": []}, "env_nobuild": {"N": [1, 2], "SEED": "0"}},
        exclude=[{"python": "3.12", "req": {"numpy": None}, "env_nobuild": {"N": 2}}],
        include=[
            {"python": x, "req": {"six": ""}, "env_nobuild": {"N": x, "SEED": "0"}} for x in ("3.12", "3.13")
        ],
    )
    assert [x.label for x in found] == [
        "numpy=1.26, N=1",
        "numpy=1.26, N=2",
        "no numpy, N=1",
        "no numpy, N=3.12",
    ]
    assert found[0].name("virtualenv", "3.12") == "virtualenv-py3.12-numpy1.26-six-N1-SEED0"
    assert matrix.narrowed(found, "N=1", "") == [found[0], found[2]]
    with pytest.raises(CannotRun, match=r"no setting with N=3\. It has: numpy"):
        matrix.narrowed(found, "N=3", "")


def test_a_huge_matrix_is_refused_with_a_flag_that_narrows_it():
    found = settings(matrix={"env": {name: ["0", "1", "2"] for name in "ABC"}})
    with pytest.raises(CannotRun, match="27 settings") as error:
        matrix.narrowed(found, "", "existing")
    flag = shlex.split(str(error.value).partition("--environment")[2].partition(". Part")[0])[0]
    spec, label = pythons.split_label(flag)
    assert (spec, matrix.narrowed(found, label, spec)) == ("existing", found[:1])


def test_condas_requirements_become_pips(tmp_path):
    stated = {
        "pytorch": "2.1",
        "pip+emcee": "3.1",
        "libblas": "",
        "cxx-compiler": "",
        "zope.interface": ">=5",
    }
    assert requirements.from_matrix(stated, conda=True) == ["torch==2.1.*", "emcee==3.1", "zope.interface>=5"]
    assert requirements.from_matrix({"graphviz": "", "a": "--pre"}, conda=False) == ["graphviz", "a --pre"]
    (file := tmp_path / "env.yml").write_text(
        "dependencies:\n- python=3.9\n- pip\n- conda-forge::numpy=1.26=py39_0\n- scipy >=1.1,<2\n- hdf5\n"
        "- pip:\n  - -e .\n  - six==1.16\n  - -r more.txt"
    )
    assert requirements.from_environment_file(
        Config.from_json({"repo": ".", "conda_environment_file": file})
    ) == [*("numpy==1.26.*", "scipy>=1.1,<2", "six==1.16", f"-r {tmp_path}/more.txt")]


def test_a_side_that_fails_stops_the_other():
    started, ended = threading.Event(), []

    def build(side, say):
        if side == "head":
            started.wait()
            raise CannotRun("no compiler")
        started.set()
        try:
            virtualenvs.run(["sleep", "999"])
        except virtualenvs.CommandFailed as error:
            ended.append(str(error))
        say("the next command")
        time.sleep(999)

    with pytest.raises(CannotRun, match="no compiler"):
        builds.at_once(["base", "head"], build, silent)
    assert "status -9" in ended[0]


def test_a_program_of_a_layer_behind_runs_in_the_overlay(tmp_path):
    below = virtualenvs.overlay(tmp_path / "be low", pythons.existing("", pythons.Allowed()))
    (below.own_packages / "lent.py").write_text("")
    (below.prefix / "bin/where").write_text(f"#!{below.executable}\nimport lent, sys; print(sys.prefix)")
    above = virtualenvs.overlay(tmp_path / "ab ove", below)
    assert Path(above.run(["where"]).strip()) == above.prefix


@pytest.mark.deep
def test_a_python_that_virtualenv_refuses_gets_pip_from_venv(tmp_path, monkeypatch):
    python = pythons.existing("", pythons.Allowed())
    monkeypatch.setattr(sys, "executable", "/bin/false")
    env = virtualenvs.shared(tmp_path, python, [])
    assert str(env.prefix) in env.run(["pip", "--version"])
