"""Runs the gate on the last commit, and lets through only a pass or an undecided measurement.

    python3 .ci/gate.py TRUESTEP [ARGUMENT...]

A parent that is missing, or that cannot be built or run, is not this commit's fault. The commit is then
compared with itself, which still shows that the gate and the benchmarks work.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

RESULT = Path("truestep-out/gate.json")


class BaseUnusable(Exception):
    pass


def failure(truestep: str, base: str, arguments: list[str]) -> str | None:
    """Why CI must fail, if it must."""
    RESULT.unlink(missing_ok=True)
    with subprocess.Popen([truestep, "gate", base, *arguments], stderr=subprocess.PIPE, text=True) as gate:
        errors = ""
        for line in gate.stderr:
            sys.stderr.write(line)
            errors += line
    if gate.returncode == 0:
        return None
    if gate.returncode == 2 and re.search("^truestep: Building the base", errors, re.MULTILINE):
        raise BaseUnusable("cannot be built")
    if gate.returncode != 3 or not RESULT.exists():
        return f"The gate ended with status {gate.returncode}."
    cases = json.loads(RESULT.read_text())["cases"]
    failed = [case for case in cases if case["verdict"] == "failed"]
    if on_head := [case["name"] for case in failed if case.get("failed_on") != ["base"]]:
        return f"{on_head[0]} fails."
    if failed:
        raise BaseUnusable(f"fails {failed[0]['name']}")
    if not any(case.get("pairs") for case in cases):
        raise BaseUnusable("gave no measurement")
    print("The gate measured, and could not decide every case. That does not fail CI.")
    return None


def main(truestep: str, *arguments: str) -> str | None:
    try:
        if subprocess.run(
            ["git", "rev-parse", "--verify", "HEAD~1^{commit}"], capture_output=True
        ).returncode:
            raise BaseUnusable("is not in this clone")
        return failure(truestep, "HEAD~1", list(arguments))
    except BaseUnusable as why:
        print(f"HEAD~1 {why}, so HEAD is compared with itself.", flush=True)
    try:
        return failure(truestep, "HEAD", list(arguments))
    except BaseUnusable as why:
        return f"HEAD {why}."


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
