"""A small project whose clock is simulated, so that no verdict here depends on the machine."""

import json
import subprocess
import sys
import venv
from pathlib import Path

import asv_runner
import pytest

from truestep import cli
from truestep.bench.gate import rounds

PACKAGE = """
import os
import time

NOW = [0.0]
time.perf_counter = lambda: NOW[0]
os.pread = lambda *arguments: b"0 0 0"


def spend(seconds):
    NOW[0] += seconds

"""
INSTALL = "import shutil, sysconfig; shutil.copy('toy.py', sysconfig.get_path('purelib'))"
CONFIG = """\ufeff// A comment, and a trailing comma.\r
{
    "version": 1, "project": "toy", "repo": ".", "branches": ["main"], "environment_type": "existing",
    "build_command": [], "uninstall_command": [], "install_command": ["python install.py"],
    "default_benchmark_timeout": 30, "env_dir": ENVIRONMENTS,
}"""


class Toy:
    def __init__(self, root, environments, capsys):
        self.root, self.out, self._capsys = root, root.parent / "out", capsys
        self.config = CONFIG.replace("ENVIRONMENTS", json.dumps(str(environments)))
        self._environment = f"--environment=existing:{environments}/bare/bin/python"
        (root / "benchmarks").mkdir(parents=True)
        self.git("init", "--initial-branch=main")
        self.write({"asv.conf.json": self.config, "install.py": INSTALL, "benchmarks/__init__.py": ""})

    def git(self, *arguments):
        command = ["git", "-c", "user.name=toy", "-c", "user.email=", *arguments]
        return subprocess.run(command, cwd=self.root, check=True, capture_output=True, text=True).stdout

    def write(self, files=(), package=None, suite=None):
        files = dict(files)
        if package is not None:
            files["toy.py"] = PACKAGE + package
        if suite is not None:
            files["benchmarks/b.py"] = f"import toy\n{suite}"
        for name, text in files.items():
            (self.root / name).write_text(text, encoding="utf-8")

    def commit(self, message="A change", **changes):
        self.write(**changes)
        self.git("add", ".")
        self.git("commit", "--allow-empty", "-m", message)

    def command(self, *arguments):
        return ["gate", "--out", str(self.out), self._environment, *arguments]

    def gate(self, *arguments):
        """The exit status. The output is kept, and so are the cases by name."""
        self._capsys.readouterr()
        status = cli.main(self.command(*arguments))
        self.printed, self.error = self._capsys.readouterr()
        print(self.error, file=sys.stderr)  # For the report of a test that fails.
        path = self.out / ("calibration.json" if "--calibrate" in arguments else "gate.json")
        self.result = json.loads(path.read_text()) if path.exists() else {"cases": []}
        self.cases = {case["name"].removeprefix("b."): case for case in self.result["cases"]}
        return status

    @property
    def verdicts(self):
        return {name: case["verdict"] for name, case in self.cases.items()}

    def asv(self, *arguments):
        self.write({"asv.conf.json": self.config.lstrip("\ufeff")})
        command = [sys.executable, "-m", "asv", *arguments]
        return subprocess.run(command, cwd=self.root, check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="session")
def environments(tmp_path_factory):
    """With a Python that has asv_runner alone, which reads every installed package's metadata as it loads."""
    folder = tmp_path_factory.mktemp("asv environments")
    venv.create(folder / "bare", symlinks=True)
    (packages,) = folder.glob("bare/lib/*/site-packages")
    (packages / "asv_runner").symlink_to(Path(asv_runner.__file__).parent)
    return folder


@pytest.fixture
def toy(tmp_path, environments, monkeypatch, capsys):
    made = Toy(tmp_path / "my-packages project", environments, capsys)
    monkeypatch.chdir(made.root)
    monkeypatch.setattr(rounds, "_MOST_FORKS", 1)  # A simulated clock has no noise to average.
    return made
