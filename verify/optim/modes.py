"""Checks `eval()` and `train()` of an optimizer whose parameters are not the weights to evaluate."""

import functools
from collections.abc import Callable

from truestep.verify.bounds import Bounded, Precision, average, exact
from truestep.verify.core.errors import blaming
from truestep.verify.core.evidence import Evidence
from truestep.verify.optim.properties import Recording
from truestep.verify.optim.subject import Subject
from truestep.verify.oracle import averaged, storage
from truestep.verify.scenario import Scenario


def switches(subject: Subject, scenario: Scenario, evidence: Evidence) -> None:
    """`eval()` gives the average x, and `train()` the point y at which gradients are taken."""
    recording = Recording(subject, scenario, checkpoints=False)
    recorder = recording.recorder
    moves: dict[str, Callable[[Bounded, Bounded, float], Bounded]] = {
        "eval": averaged.schedule_free_average,
        "train": average,
    }
    for mode, move in moves.items():
        before = recorder.snapshots()
        with blaming(f"{mode}() of {subject}"):
            for _ in range(2):  # The second call must change nothing.
                getattr(recorder.optimizer, mode)()
        for i, (old, new) in enumerate(zip(before, recorder.snapshots(), strict=True)):
            options, dtype = recorder.options_of(i), recorder.dtype_of(i)
            expected = {key: exact(values, Precision(dtype)) for key, values in old.values.items()}
            if "z" in expected:
                moved = move(expected["param"], expected["z"], options["betas"][0])
                expected["param"] = storage.of_param(dtype, options).stored(moved)
            evidence.judge(new.values, expected, functools.partial(_locate, i, mode), "the oracle")
    evidence.moved += recording.moved


def _locate(index: int, mode: str, at: int) -> str:
    return f"tensor {index} at {at} after {mode}()"
