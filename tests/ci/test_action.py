"""The scripts of action.yml, with a stand-in for truestep."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
INSTALL, GATE = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]
TRUESTEP = f"""#!{sys.executable} -IS
import json, os, sys
status, cases = json.loads(os.environ["ANSWER"])
json.dump(sys.argv[3:], open("arguments.json", "w"))
if cases is not None:
    json.dump({{"cases": cases}}, open(sys.argv[2].removeprefix("--out=") + "/gate.json", "w"))
print("::error::printed by the project", flush=True)
print("::add-mask::with no end of line", end="", file=sys.stderr)
sys.exit(status)
"""


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def action(tmp_path):
    program(tmp_path / "truestep/bin/truestep", TRUESTEP)
    (tmp_path / "truestep/bin/python").symlink_to(sys.executable)
    program(tmp_path / "system/bin/python", "")

    def run(status=0, cases=(), **variables):
        """The step's exit status, and the commands that the runner would obey."""
        described = cases and [{"verdict": x, "failed_on": on} for x, *on in map(str.split, cases)]
        variables = {
            **dict.fromkeys(GATE["env"], ""),
            **dict.fromkeys(("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY"), str(tmp_path / "output")),
            "RUNNER_TEMP": str(tmp_path),
            "PATH": f"{tmp_path}/system/bin:{os.defpath}",
            "ANSWER": json.dumps([status, described]),
            **variables,
        }
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", GATE["run"]]
        done = subprocess.run(
            command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        heeded = re.sub(r"(?ms)^::stop-commands::(\w{32})$.*^::\1::$", "", done.stdout)
        return done.returncode, re.findall(r"::([\w-]+)::", heeded)

    return run


@pytest.mark.parametrize(
    ("status", "cases", "strict", "expected"),
    [
        (0, ["pass"], "true", (0, [])),
        (1, ["slower"], "false", (1, [])),
        (2, None, "false", (2, [])),
        (3, ["pass", "undecided"], "false", (0, ["warning"])),
        (3, ["pass", "undecided"], "true", (3, ["error"])),
        (3, ["faster", "failed base"], "false", (0, ["warning"])),
        (3, ["pass", "failed base head"], "false", (3, ["error"])),
        (3, ["pass", "failed head"], "false", (3, ["error"])),
        (3, ["undecided", "failed base"], "false", (3, ["error"])),
        (3, [], "false", (3, ["error"])),
        (3, None, "false", (3, [])),
    ],
)
def test_it_is_green_only_if_something_passed_and_the_head_broke_nothing(
    action, status, cases, strict, expected
):
    assert action(status, cases, GATE_STRICT=strict) == expected


def test_existing_is_the_jobs_own_environment(action, tmp_path):
    def chosen(spec="existing", **variables):
        action(GATE_ENVIRONMENT=spec, **variables)
        return json.loads((tmp_path / "arguments.json").read_text())[0].removeprefix("--environment=")

    def virtualenv(name):
        program(tmp_path / name / "bin/python", "")
        (tmp_path / name / "pyvenv.cfg").touch()
        return tmp_path / name

    assert chosen() == f"existing:{tmp_path}/system/bin/python"
    program(tmp_path / "system/bin/poetry", f"#!/bin/sh\necho '{virtualenv('of poetry')}'")
    assert chosen() == f"existing:{tmp_path}/of poetry/bin/python"
    virtualenv(".venv")
    assert chosen("existing[N=1]") == "existing:.venv/bin/python[N=1]"
    assert chosen(PATH=f"{virtualenv('added')}/bin:{os.defpath}") == f"existing:{tmp_path}/added/bin/python"
    assert chosen(VIRTUAL_ENV=str(virtualenv("active"))) == f"existing:{tmp_path}/active/bin/python"
    assert chosen("existing:python3") == "existing:python3"


def test_it_installs_what_the_gate_imports_in_the_packages_own_ranges(python):
    stated = set(re.findall(r'"([\w-]+>=[^"]*)"', (ROOT / "pyproject.toml").read_text()))
    installed = set(re.findall(r"'([\w-]+>=[^']*)'", INSTALL["run"]))
    assert installed <= stated
    absent = {x.partition(">")[0] for x in stated - installed} - {"numpy", "markupsafe"}  # These come along.
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import truestep.commands.gate"
    done = python("-c", code)
    assert done.returncode == 0, done.stderr
