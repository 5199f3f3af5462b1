"""Counts the false alarms and catches of the gate, asv and pytest-benchmark on twelve cases.

    python tools/gate_trials.py FOLDER --runs 20 [--busy] [--tool gate] [--slowdown 0] [--threshold 2.5]

Each case does one operation 20 times. The slowed commits do it 21 and 22 times, which is 5% and 10% more.
Runs are added to FOLDER/runs.jsonl, and the table that is printed covers all of them.
"""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import sysconfig
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

WORK = """
import json
import random
import re

import numpy as np
import torch

TIMES = {times}


def operation(name):
    rng, draw = random.Random(0), np.random.default_rng(0).random
    params, grads, first, second = ([torch.ones(4096) for _ in range(4)] for _ in range(4))
    steps = [torch.ones(()) for _ in params]
    adam = dict(lr=1e-9, beta1=0.9, beta2=0.999, weight_decay=0.01, eps=1e-8, amsgrad=False, maximize=False)
    layer, batch = torch.nn.Linear(32, 32), torch.ones(16, 32)
    numbers = [rng.random() for _ in range(200)]
    text, square, vector = json.dumps(numbers), draw((48, 48)), draw(100_000)
    tensor = torch.ones(16_384)
    return {{
        "loop": lambda: [p.add_(g, alpha=1e-9) for p, g in zip(params, grads)],
        "foreach": lambda: torch._foreach_addcdiv_(params, first, second, 1e-9),
        "fused": lambda: torch._fused_adamw_(params, grads, first, second, [], steps, **adam),
        "backward": lambda: torch.autograd.grad(layer(batch).sum(), layer.weight),
        "sum": lambda: sum(x * x for x in numbers),
        "dict": lambda: {{x: str(i) for i, x in enumerate(numbers)}},
        "sort": lambda: sorted(numbers),
        "json": lambda: json.loads(text),
        "regex": lambda: re.findall(r"5\\d+", text),
        "matmul": lambda: square @ square,
        "stream": lambda: np.add(vector, 1e-9, out=vector),
        "allocate": lambda: tensor * 2 + 1,
    }}[name]


def case(name):
    torch.set_num_threads(1)
    once = operation(name)

    def call():
        for _ in range(TIMES):
            once()

    call()
    return call
"""
NAMES = ["loop", "foreach", "fused", "backward"]
NAMES += ["sum", "dict", "sort", "json", "regex", "matmul", "stream", "allocate"]
SUITE = f"""
import functools

import work

case = functools.cache(work.case)


class Work:
    params = {NAMES}

    def setup(self, name):
        self.call = case(name)

    def time_call(self, name):
        self.call()
"""
TEST = f"""
import pytest
import work


@pytest.mark.parametrize("name", {NAMES})
def test_call(benchmark, name):
    benchmark(work.case(name))
"""
CONFIG = {
    "version": 1,
    "project": "work",
    "repo": ".",
    "branches": ["main"],
    "environment_type": "virtualenv",
    "launch_method": "forkserver",
    "build_command": [],
    "uninstall_command": [],
    "install_command": ["python install.py"],
}
# Installs the module, and lends the environment this one's torch and numpy.
INSTALL = f"""
import pathlib, shutil, sysconfig
packages = pathlib.Path(sysconfig.get_path("purelib"))
shutil.copy("work.py", packages)
(packages / "lent.pth").write_text({sysconfig.get_path("purelib")!r})
"""


def run(folder: Path, *command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def make_project(folder: Path) -> None:
    (folder / "benchmarks").mkdir(parents=True)
    files = {
        "benchmarks/__init__.py": "",
        "benchmarks/suite.py": SUITE,
        "test_work.py": TEST,
        "install.py": INSTALL,
        "asv.conf.json": json.dumps(CONFIG),
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    git = ("git", "-c", "user.name=trials", "-c", "user.email=")
    run(folder, *git, "init", "--initial-branch=main").check_returncode()
    for tag, times in (("base", 20), ("plus-0", 20), ("plus-5", 21), ("plus-10", 22)):
        (folder / "work.py").write_text(WORK.format(times=times))
        for step in (("add", "."), ("commit", "--allow-empty", "-m", tag), ("tag", tag)):
            run(folder, *git, *step).check_returncode()
    if not Path("~/.asv-machine.json").expanduser().exists():
        run(folder, sys.executable, "-m", "asv", "machine", "--yes").check_returncode()


def gate(folder: Path, head: str, options: argparse.Namespace) -> list[str]:
    limits = (f"--budget={options.budget}", f"--threshold={options.threshold}")
    done = run(folder, sys.executable, "-m", "truestep", "gate", "base", head, *limits)
    if done.returncode not in (0, 1, 3):
        sys.exit(done.stderr)
    return [case["verdict"] for case in json.loads((folder / "truestep-out/gate.json").read_text())["cases"]]


def asv(folder: Path, head: str, options: argparse.Namespace) -> list[str]:
    factor = f"--factor={1 + options.threshold / 100}"
    done = run(folder, sys.executable, "-m", "asv", "continuous", factor, "base", head)
    if not re.search("SOME BENCHMARKS HAVE CHANGED|NOT SIGNIFICANTLY CHANGED|PERFORMANCE", done.stdout):
        sys.exit(done.stdout + done.stderr)
    slower = len(re.findall(r"^\| \+ .*time_call", done.stdout, re.MULTILINE))
    return ["slower"] * slower + ["pass"] * (len(NAMES) - slower)


def pytest_benchmark(folder: Path, head: str, options: argparse.Namespace) -> list[str]:
    """The rule is that of `--benchmark-compare-fail=min:PCT%`."""
    least = []
    for revision in ("base", head):
        run(folder, "git", "checkout", "--quiet", revision).check_returncode()
        arguments = ("-B", "-m", "pytest", "test_work.py", "--benchmark-json=times.json")
        run(folder, sys.executable, *arguments).check_returncode()
        least.append(
            [x["stats"]["min"] for x in json.loads((folder / "times.json").read_text())["benchmarks"]]
        )
    factor = 1 + options.threshold / 100
    return ["slower" if new > factor * old else "pass" for old, new in zip(*least, strict=True)]


TOOLS = {"gate": gate, "asv": asv, "pytest-benchmark": pytest_benchmark}


@contextlib.contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: sum(range(10**5))"]) as process:
        try:
            yield
        finally:
            process.kill()


def print_table(log: Path) -> None:
    groups = defaultdict(list)
    for each in map(json.loads, log.read_text().splitlines()):
        groups[each["busy"], each["threshold"], each["slowdown"], each["tool"]].append(each)
    print("| Machine | Threshold | Slowdown | Tool | Runs | Red | Passed | Cases slower | passed | Seconds |")
    for (busy, threshold, slowdown, tool), runs in sorted(groups.items()):
        cases = Counter(verdict for each in runs for verdict in each["verdicts"])
        red = sum(bool({"slower", "failed"} & {*each["verdicts"]}) for each in runs)
        passed = sum({*each["verdicts"]} <= {"pass", "faster"} for each in runs)
        counts = [f"{x} of {cases.total()}" for x in (cases["slower"], cases["pass"] + cases["faster"])]
        seconds = round(sum(each["seconds"] for each in runs) / len(runs))
        row = ["busy" if busy else "quiet", f"{threshold:g}%", f"{slowdown}%", tool, len(runs), red, passed]
        row += [*counts, seconds]
        print(f"| {' | '.join(map(str, row))} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--threshold", type=float, default=2.5, help="in percent (default: 2.5)")
    parser.add_argument("--budget", type=float, default=90, help="the gate's, in seconds (default: 90)")
    parser.add_argument("--busy", action="store_true", help="with a process that keeps one core busy")
    parser.add_argument("--tool", action="append", choices=TOOLS, help="default: all")
    parser.add_argument("--slowdown", action="append", type=int, choices=(0, 5, 10), help="default: all")
    options = parser.parse_args()
    project, log = options.folder.absolute() / "project", options.folder / "runs.jsonl"
    if not project.exists():
        make_project(project)
    log.touch()
    with busy_core() if options.busy else contextlib.nullcontext():
        for _ in range(options.runs):
            for slowdown in options.slowdown or (0, 5, 10):
                for tool in options.tool or TOOLS:
                    began = time.monotonic()
                    verdicts = TOOLS[tool](project, f"plus-{slowdown}", options)
                    found = {"tool": tool, "busy": options.busy, "slowdown": slowdown, "verdicts": verdicts}
                    found |= {"threshold": options.threshold, "seconds": time.monotonic() - began}
                    with log.open("a") as file:
                        print(json.dumps(found), file=file)
    print_table(log)


if __name__ == "__main__":
    main()
