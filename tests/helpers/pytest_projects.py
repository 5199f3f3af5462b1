"""Toy projects with pytest benchmarks and a simulated clock."""

import json
import subprocess
import sys
import zipfile

from truestep import cli

CLOCK = """
import os
import time

NOW = [0.0]
time.perf_counter = lambda: NOW[0]
os.pread = lambda *arguments: b"0 0 0"


def spend(seconds):
    NOW[0] += seconds
"""
WORK = "from clock import spend\n\n\ndef work(size=1):\n    spend({} * size)\n    return size\n"
FAST, SLOW = WORK.format(0.01), WORK.format(0.02)
TEST = "import toy\n\ndef test_work(benchmark):\n    assert benchmark(toy.work) == 1\n"
BACKEND = '''
import pathlib, zipfile

def build_wheel(folder, *arguments, **options):
    """The wheel has a module that the repository has not, as it would have a compiled one."""
    name, info = "toy-1-py3-none-any.whl", "toy-1.dist-info"
    files = {str(x.relative_to("src")): x.read_text() for x in pathlib.Path("src").rglob("*.py")}
    files["toy/core.py"] = pathlib.Path("core.in").read_text()
    files[f"{info}/METADATA"] = "Metadata-Version: 2.1\\nName: toy\\nVersion: 1\\n" + open("needs").read()
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
    with zipfile.ZipFile(f"{folder}/{name}", "w") as wheel:
        for path, text in {**files, f"{info}/RECORD": ""}.items():
            wheel.writestr(path, text)
    return name
'''
PACKAGE = {
    "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
    "backend.py": BACKEND,
    "needs": "",
    "core.in": FAST,
    "src/toy/__init__.py": "from toy.core import work\n",
}


class Project:
    def __init__(self, root, python, capsys):
        self.root, self.out, self._python, self._capsys = root, root.parent / "out", python, capsys
        root.mkdir()
        self.git("init", "--initial-branch=main")

    def git(self, *arguments):
        command = ["git", "-c", "user.name=toy", "-c", "user.email=", *arguments]
        return subprocess.run(command, cwd=self.root, check=True, capture_output=True, text=True).stdout

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    def commit(self, files):
        self.write(files)
        self.git("add", ".")
        self.git("commit", "-m", "A change")

    def gate(self, *arguments):
        before = self.git("status", "--short", "--ignored", "--untracked-files=all")
        status = cli.main(["gate", f"--out={self.out}", f"--environment=existing:{self._python}", *arguments])
        self.printed, self.error = self._capsys.readouterr()
        print(self.printed, self.error, file=sys.stderr)  # For the report of a test that fails.
        path = self.out / "gate.json"
        self.result = json.loads(path.read_text()) if path.exists() else {"cases": []}
        self.cases = {x["name"].partition("::")[2] or x["name"]: x for x in self.result["cases"]}
        self.verdicts = {name: x["verdict"] for name, x in self.cases.items()}
        assert self.git("status", "--short", "--ignored", "--untracked-files=all") == before
        return status


def wheel(folder, name, version, text):
    folder.mkdir(exist_ok=True)
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{name}.py", text)
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
