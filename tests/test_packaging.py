import shutil
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
FOLDERS = ("bench", "impl", "reports", "verify")


def test_a_wheel_built_from_the_sdist_has_every_source_file(python, tmp_path):
    copy, litter = tmp_path / "checkout", shutil.ignore_patterns("__pycache__", "*.egg-info")
    for name in (*FOLDERS, "src"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=litter)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    sources = [
        *(copy / "src/truestep").rglob("*"),
        *(x for name in FOLDERS for x in (copy / name).rglob("*")),
    ]
    names = (path.relative_to(copy).as_posix() for path in sources if path.is_file())
    expected = {"truestep/" + name.removeprefix("src/truestep/") for name in names}

    built = python("-m", "build", "--no-isolation", "--outdir", "dist", copy)
    assert built.returncode == 0, built.stdout + built.stderr
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_the_package_and_its_help_load_without_torch(python):
    run = python("-X", "importtime", "-m", "truestep", "verify", "--help")
    assert "--thorough" in run.stdout
    assert "truestep.cli" in run.stderr
    assert "torch" not in run.stderr


def test_the_optimizers_load_without_the_tools_that_check_them(python):
    heavy = "{'hypothesis', 'pandas', 'rich', 'truestep.verify.oracle'}"
    run = python("-c", f"import sys, truestep.impl.optim; print({heavy} & sys.modules.keys())")
    assert run.stdout == "set()\n"


def test_what_gpu_check_runs_needs_no_asv(python, tmp_path):
    (tmp_path / "mine.py").write_text("def model():\n    return [(64, 64)]\n")
    absent = ["asv", "json5", "msgspec", "platformdirs", "safetensors", "scipy"]
    hidden = f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    brief = "from truestep.bench.measure import harness; harness.CAREFUL = harness.Effort(0.01, 1)"
    bench = "['bench', 'truestep.impl.optim:Lion', '--workload', 'mine.py:model', '--threads', '1']"
    done = python("-c", f"{hidden}; {brief}; from truestep.cli import main; sys.exit(main({bench}))")
    assert done.returncode == 0, done.stderr
