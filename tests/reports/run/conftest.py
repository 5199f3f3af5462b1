import dataclasses

import pytest

from truestep.bench.measure import environment
from truestep.bench.optim.comparison import Result
from truestep.commands.verifying import _merged
from truestep.verify.core.evidence import Evidence
from truestep.verify.optim import results as verification
from truestep.verify.optim.checks import checks_for


def result(library, backend, *figures):
    return Result(library, backend, "the oracle", *figures)


@pytest.fixture
def results(entries, subject, tmp_path):
    """Makes the contents of a result file for SGD, in which each claim of `failing` has that verdict."""

    def make(failing=(), reason="it went astray", own_timing="pass"):
        outcomes = []
        for check in checks_for(entries["SGD"]):
            verdict = dict(failing).get(str(check.claim), "pass")
            share = {"oracle": 0.75, "loop": 0.25, "torch.optim": 0.5}.get(check.claim.property)
            outcome = verification.Outcome(check.claim, verdict, Evidence(7, 1, 5, 100, 2, share))
            if verdict != "pass":
                outcome = dataclasses.replace(outcome, reason=reason, scenario=check.fixed[0])
            outcomes.append(outcome)
        timed = [
            result("truestep", "fused-cpu", "pass", None, 0.010, 0.009, 0.011, 9, 2.5, 9e9, 10e9, 0, None),
            result("torch", "loop", "pass", None, 1.5, 1.5, 1.5, 3, 0.025 / 1.5, 6e7, 10e9, 4_000_000, None),
            result("torch", "foreach", "pass", None, 0.025, 0.02, 0.03, 9, 1.0, 3.6e9, 10e9, 2_000_000, 3),
            result("torch", "fused", "fault", reason),
        ]
        if own_timing != "pass":
            timed[0] = result("truestep", "fused-cpu", own_timing, reason)
        case = {"optimizer": "SGD", "workload": "resnet50", "dtype": "float32", "threads": 2}
        return {
            "environment": environment.describe("cpu", 4242),
            "subjects": [_merged(subject(target=entries["SGD"].target), outcomes, tmp_path)],
            "checks": list(map(verification.row, outcomes)),
            "timings": [case | dataclasses.asdict(each) for each in timed],
            "cold_start_seconds": {"SGD": 0.31},
        }

    return make
