"""Result files that are built by hand, so that no verifier or benchmark has to run."""

import json

import pytest

from truestep import cli
from truestep.bench import verdict

ENVIRONMENT = {
    "date": "2026-01-02T03:04:05+00:00",
    "seed": 4242,
    "device": "cpu",
    "cpu": "A processor",
    "cores": 2,
    "gpu": None,
    "python": "3.11.2",
    "torch": "2.13.0",
}
DTYPES = ("float32", "float64", "float16", "bfloat16", "complex64", "complex128")
FIGURES = ("seconds", "seconds_low", "seconds_high", "speedup", "bytes_per_second", "peak_extra_bytes")


COLUMNS = ["result", "params", "version", "started_at", "duration", "stats_ci_99_a", "stats_ci_99_b"]
COLUMNS += ["stats_q_25", "stats_q_75"]


class History:
    """A folder of asv results. Commit n's hash is n, repeated."""

    def __init__(self, root):
        self.folder, self.out = root / "my results", root / "out"

    def add(self, number, results, machine="box", env="py3.11", **more):
        data = {
            "version": 2,
            "commit_hash": f"{number:04d}" * 10,
            "date": 1_700_000_000_000 + number * 3_600_000,
            "env_name": env,
            "params": {"machine": machine},
            "result_columns": COLUMNS,
            "results": results,
        }
        return self.write(f"{machine}/{number}-{env}.json", json.dumps(data | more))

    def series(self, values, **where):
        """`values` has a list of results for each benchmark."""
        for number, row in enumerate(zip(*values.values(), strict=True)):
            self.add(number, {name: [[x]] for name, x in zip(values, row, strict=True)}, **where)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def report(self):
        assert cli.main(["report", str(self.folder), "--out", str(self.out)]) == 0
        return (self.out / "summary.md").read_text()


class Build:
    history = History

    @staticmethod
    def document(command="verify", **keys):
        found = {"format": 1, "command": command, "environment": dict(ENVIRONMENT), "interrupted": False}
        found |= keys
        return found | {"verdict": verdict.of_results(found)}

    @staticmethod
    def finding(kind, name, summary, **keys):
        empty = dict.fromkeys(("input", "right", "seen", "reproducer", "script", "accepted"))
        named = {"kind": kind, "property": name, "id": name, "summary": summary, "cause": summary}
        return named | empty | keys

    @staticmethod
    def subject(*findings, target="pkg.a:One", gaps=(), **keys):
        """`gaps` has the reason for each property that was not tested."""
        faults = {x["property"] for x in findings if x["kind"] == "fault" and not x["accepted"]}
        properties = []
        for name in ("runs", "paths", "layout", "half"):
            reason = dict(gaps).get(name)
            outcome = "fault" if name in faults else "untested" if reason else "pass"
            properties.append({"property": name, "verdict": outcome, "reason": reason})
        return {
            "target": target,
            "verdict": "fault" if faults else "pass",
            "evidence": "self-consistency",
            "paths": ["loop"],
            "findings": list(findings),
            "properties": properties,
        } | keys

    @staticmethod
    def timing(library, backend, *figures, **keys):
        """`figures` are in the order of FIGURES."""
        case = {"optimizer": "SGD", "workload": "resnet50", "dtype": "float32", "threads": 2}
        row = {"target": "truestep.impl.optim:SGD", "library": library, "backend": backend}
        row |= {"counts": library == "truestep", "verdict": "pass", "reason": None, "foreach_calls": None}
        row |= dict.fromkeys(FIGURES) | dict(zip(FIGURES, figures, strict=False))
        row["baseline"] = row["speedup"] and "torch foreach"
        return case | row | {"limit_bytes_per_second": 10e9 if figures else None} | keys


def checks(failing, reason):
    claims = [*(("oracle", dtype) for dtype in DTYPES), ("torch.optim", None), ("loop", None)]
    for backend in ("loop", "foreach", "fused-cpu", "fused-triton"):
        for name, dtype in claims[:-1] if backend == "loop" else claims:
            outcome = failing.get(f"SGD ({backend}): {name}" + (f", {dtype}" if dtype else ""), "pass")
            yield {
                "optimizer": "SGD",
                "backend": backend,
                "emulated": backend == "fused-triton",
                "interpreted": False,
                "property": name,
                "dtype": dtype,
                "verdict": outcome,
                "reason": None if outcome == "pass" else reason,
                "worst_share": {"oracle": 0.75, "loop": 0.25, "torch.optim": 0.5}[name],
            } | {"examples": 7, "discarded": 1, "moved": 5, "judged": 100, "unjudged": 2}


@pytest.fixture
def history(tmp_path):
    return History(tmp_path)


@pytest.fixture(scope="session")
def make():
    return Build


@pytest.fixture(scope="session")
def results(make):
    """Makes the result of a `run` of SGD, in which each check of `failing` has that verdict."""

    def run(failing=(), reason="it went astray", own_timing="pass", **keys):
        rows = list(checks(dict(failing), reason))
        failed = [row for row in rows if row["reason"]]
        found = [make.finding(x["verdict"], x["property"], f"SGD ({x['backend']}): {reason}") for x in failed]
        sgd = make.subject(*found, target="truestep.impl.optim:SGD", evidence="its oracle and torch.optim")
        if failed and sgd["verdict"] == "pass":
            sgd["verdict"] = "untested"
        timings = [
            make.timing("truestep", "fused-cpu", 0.010, 0.009, 0.011, 2.5, 9e9, 0),
            make.timing("torch", "loop", 1.5, 1.5, 1.5, 0.025 / 1.5, 6e7, 4_000_000),
            make.timing("torch", "foreach", 0.025, 0.02, 0.03, 1.0, 3.6e9, 2_000_000, foreach_calls=3),
            make.timing("torch", "fused", verdict="fault", reason=reason),
        ]
        if own_timing != "pass":
            timings[0] = make.timing("truestep", "fused-cpu", verdict=own_timing, reason=reason)
        timed = {"timings": timings, "cold_start_seconds": {"SGD": 0.31}}
        return make.document("run", subjects=[sgd], checks=rows, **timed, **keys)

    return run
