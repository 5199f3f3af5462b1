"""Building an asv project. pip's index is a folder of wheels that the test makes."""

import json
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from truestep.bench.gate import builds
from truestep.bench.gate.revisions import SIDES
from truestep.bench.gate.sources.asv.source import AsvSource
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.progress import silent

BACKEND = """
import pathlib, zipfile

def wheel(folder, name, version, code="", needs=()):
    path, info = pathlib.Path(folder, f"{name}-{version}-py3-none-any.whl"), f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{name}.py", f"VERSION = {version!r}\\n{code}")
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", "Provides-Extra: more"]
        archive.writestr(f"{info}/METADATA", "\\n".join([*lines, *(f"Requires-Dist: {x}" for x in needs)]))
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any")
        archive.writestr(f"{info}/RECORD", "")
    return path.name

def build_wheel(folder, *others, **options):
    return wheel(folder, "toy", "1", open("toy.py").read(), open("needs.txt").read().splitlines())
"""
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
exec(BACKEND, backend := {})


@pytest.fixture
def project(toy, tmp_path, monkeypatch):
    """Commits a base and a head that build wheels."""
    (index := tmp_path / "index").mkdir()
    for name in ("asv_runner", "pympler", "build", "wheel", "setuptools", "dep", "other"):
        for version in "12":
            backend["wheel"](index, name, version)
    (tmp_path / "pip.conf").write_text(f"[global]\nno-index = true\nfind-links = {index}")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)

    def make(needs="", **stated):
        conf = json.dumps({"version": 1, "project": "toy", "repo": ".", **stated})
        files = {
            "asv.conf.json": conf,
            "backend.py": BACKEND,
            "pyproject.toml": PYPROJECT,
            "needs.txt": needs,
        }
        for side in SIDES:
            toy.commit(files={**files, "toy.py": f"SIDE = {side!r}"})

    return make


def build(environment=None, base="HEAD~1", head="HEAD", sides=SIDES):
    source = AsvSource(None, [], environment)
    with builds.locked(source.settings):
        source.resolve(base, head, [])
        return source.build(sides, silent)


def ask(built, code, side="head", index=0):
    process = built.environments[index].builds[side].python(["-c", code], Path("/"), {})
    return process.communicate()[0].decode().strip()


def bare(environments):
    return f"existing:{environments}/bare"


def test_a_commit_is_built_once_and_leaves_nothing_to_the_next(toy, environments, tmp_path):
    log = tmp_path / "log"
    install = f"""
import glob, os, shutil, sysconfig
for name in glob.glob("m_*.py"): shutil.copy(name, sysconfig.get_path("purelib"))
print(os.environ["ASV_COMMIT"], file=open({str(log)!r}, "a"))
assert not os.path.exists("broken")
"""
    toy.commit(files={"install.py": install})
    toy.commit(files={"m_dropped.py": ""})
    assert ask(build(bare(environments)), "import m_dropped") == ""
    toy.git("mv", "m_dropped.py", "m_kept.py")
    toy.commit()
    for _ in range(2):
        assert "No module named 'm_dropped'" in ask(
            build(bare(environments), "HEAD~2"), "import m_kept, m_dropped"
        )
    assert len(log.read_text().split()) == len({*log.read_text().split()}) == 3

    toy.commit(files={"broken": "", "m_broken.py": ""})
    with pytest.raises(builds.BuildFailed):
        build(bare(environments), "HEAD~3")
    built = build(bare(environments), "HEAD~3", "HEAD~1")
    assert "No module named 'm_broken'" in ask(built, "import m_kept, m_broken")
    assert not (built.environments[0].builds["head"].checkout / "broken").exists()


def test_a_full_disk_is_not_the_revisions_fault(toy, environments):
    toy.commit(files={"install.py": "raise OSError(28, 'No space left on device')"})
    with pytest.raises(CannotRun, match="cannot be built here") as error:
        build(bare(environments), "HEAD")
    assert not isinstance(error.value, builds.BuildFailed)


def test_every_setting_is_measured_with_its_variables(toy):
    conf = toy.config.replace('"repo"', '"matrix": {"env_nobuild": {"MODE": ["plain", "heavy"]}}, "repo"')
    suite = "import os\ndef track_it(): return toy.COSTS[os.environ['MODE']]"
    toy.commit(package="COSTS = {'plain': 1, 'heavy': 2}", suite=suite, files={"asv.conf.json": conf})
    toy.commit(package="COSTS = {'plain': 1, 'heavy': 4}")
    assert toy.gate("HEAD~1", "HEAD") == 1
    assert toy.verdicts == {"track_it [MODE=plain]": "pass", "track_it [MODE=heavy]": "slower"}
    stored = [json.loads(x.read_text()) for x in toy.out.glob("asv/*/*-existing*.json")]
    values = sorted((x["env_vars"]["MODE"], *x["results"]["b.track_it"][0]) for x in stored)
    assert values == [("heavy", 2), ("heavy", 4), ("plain", 1), ("plain", 1)]


def test_only_a_build_variable_needs_a_build_of_its_own(toy, environments):
    stated = '"matrix": {"env": {"OPT": ["0", "3"]}, "env_nobuild": {"N": ["1", "2"]}}, "repo"'
    install = (
        "import os, site; open(site.getsitepackages()[0] + '/opt.py', 'w').write('AT=' + os.environ['OPT'])"
    )
    toy.commit(files={"asv.conf.json": toy.config.replace('"repo"', stated), "install.py": install})
    built = build(bare(environments), "HEAD", sides=["head"])
    assert len({x.builds["head"].prefix for x in built.environments}) == 2
    seen = [ask(built, "import opt, os; print(opt.AT, os.environ['N'])", index=x) for x in range(4)]
    assert seen == ["0 1", "0 2", "3 1", "3 2"]


@pytest.mark.deep
@pytest.mark.parametrize(
    "install",
    ["python -m pip install {wheel_file}", "in-dir={env_dir} pip install --find-links {build_cache_dir} toy"],
)
def test_an_existing_python_needs_no_pip_and_its_copy_of_the_project_is_passed_over(
    project, tmp_path, install
):
    project("dep", install_command=[install])
    venv.create(tmp_path / "own", symlinks=True)
    (packages,) = tmp_path.glob("own/lib/*/site-packages")
    zipfile.ZipFile(tmp_path / backend["wheel"](tmp_path, "toy", "1", "SIDE = 'outer'")).extractall(packages)
    before = sorted(packages.rglob("*"))
    built = build("existing:../own")
    assert [ask(built, "import asv_runner, dep, toy; print(toy.SIDE)", x) for x in SIDES] == [*SIDES]
    assert sorted(packages.rglob("*")) == before


@pytest.mark.deep
def test_an_existing_environment_builds_with_the_pins(project, tmp_path):
    commands = ["python -c 'import dep; assert int(dep.VERSION) == 1'"]
    project(matrix={"dep": ["1"]}, build_command=commands)
    venv.create(tmp_path / "own", symlinks=True)
    zipfile.ZipFile(tmp_path / "index/dep-2-py3-none-any.whl").extractall(
        *tmp_path.glob("own/lib/*/site-packages")
    )
    assert ask(build("existing:../own", sides=["head"]), "import toy; print(toy.SIDE)") == "head"


@pytest.mark.deep
def test_an_old_templates_commands_work_and_keep_the_pins(project, toy):
    project(
        "dep\nother; extra == 'more'",
        matrix={"dep": ["1"]},
        build_command=["python setup.py build", "python -mpip wheel -w {build_cache_dir} {build_dir} other"],
        install_command=["in-dir={env_dir} python -mpip install {wheel_file}[more] --force-reinstall"],
    )
    built = build()
    assert ask(built, "import dep, other, toy; print(dep.VERSION, toy.SIDE)") == "1 head"
    assert ask(built, "import other; print(other.__file__)") == ask(
        built, "import other; print(other.__file__)", "base"
    )
    assert toy.git("status", "--short") == ""


@pytest.mark.deep
def test_each_commit_has_its_own_dependencies(project, toy):
    project("dep")
    toy.commit(files={"needs.txt": "dep<2"})
    assert "The base and the head have different dependencies: dep 2 and 1." in build().notes
    assert ask(build(None, "HEAD~2", "HEAD~1"), "import dep; print(dep.VERSION)") == "2"
    toy.commit(files={"needs.txt": "dep>2"})
    with pytest.raises(builds.BuildFailed, match="dep>2"):
        build()


@pytest.mark.deep
def test_a_kept_environment_follows_a_new_constraint(project, tmp_path, monkeypatch):
    project("dep")
    monkeypatch.setenv("PIP_CONSTRAINT", str(file := tmp_path / "constraints.txt"))
    for version in "21":
        file.write_text(f"dep=={version}")
        assert ask(build(sides=["head"]), "import dep; print(dep.VERSION)") == version


@pytest.mark.deep
def test_a_conda_that_fails_gives_way_to_a_virtualenv(project, toy, monkeypatch):
    monkeypatch.setenv("CONDA_EXE", "/bin/false")
    toy.write({"environment.yml": "dependencies:\n- python=3.6\n- other=1\n- only-in-conda"})
    project(environment_type="conda", pythons=["3.29"], matrix={"pip+dep": ["7"], "hdf5": []})
    built = build(sides=["head"])
    assert ask(built, "import dep, other; print(dep.VERSION, other.VERSION)") == "2 1"
    assert [x.partition(":")[0] for x in built.notes[:1]] == ["A virtualenv was used in place of conda"]
    assert built.notes[2:] == [
        "pip cannot install only-in-conda, so that was left out.",
        "pip cannot install dep==7, so another version was used.",
    ]
    with pytest.raises(CannotRun, match="Try --environment virtualenv"):
        build("conda")


@pytest.mark.deep
def test_a_pin_that_cannot_be_had_is_not_the_revisions_fault(project):
    project(matrix={"dep": ["1", "7"]})
    with pytest.raises(CannotRun, match=r"Making the environment failed.*dep==7") as error:
        build()
    assert not isinstance(error.value, builds.BuildFailed)
    for narrowed in ("[dep=1]", "virtualenv-py{}.{}-dep1".format(*sys.version_info)):
        assert ask(build(narrowed, sides=["head"]), "import dep; print(dep.VERSION)") == "1"
