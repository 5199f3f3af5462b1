"""Compares `metrics.csv` with what pandas makes of the raw values."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from hypothesis import strategies as st

from truestep.impl.training import MetricLog, PhaseTracker
from truestep.verify.bounds import REORDERING_ERROR
from truestep.verify.core.errors import Violation, blaming
from truestep.verify.core.evidence import Evidence

_REDUCTIONS = ("mean", "sum", "max", "min")
Run = dict[str, Any]
"""Its "epochs" are lists of steps. A step is a batch's size and calls of (reduction, value, batch_size)."""


def runs() -> st.SearchStrategy[Run]:
    values = st.floats(-1e12, 1e12) | st.floats(-1, 1, width=32)
    call = st.tuples(st.sampled_from(_REDUCTIONS), values, st.none() | st.integers(1, 1000))
    step = st.tuples(st.integers(1, 9), st.lists(call, max_size=5))
    first = st.tuples(st.integers(1, 9), st.lists(call, min_size=1, max_size=5))
    epoch = st.builds(lambda head, rest: [head, *rest], first, st.lists(step, max_size=6))
    resumes = st.lists(st.integers(1, 12), max_size=2)
    return st.fixed_dictionaries(
        {"epochs": st.lists(epoch, min_size=1, max_size=3), "every": st.integers(1, 3), "resumes": resumes}
    )


def matches_pandas(run: Run, evidence: Evidence) -> None:
    with tempfile.TemporaryDirectory() as folder, blaming("logging"):
        raw, steps = _logged(run, path := Path(folder, "metrics.csv"))
        table = pd.read_csv(path, dtype=object).astype(float)  # Older pandas reads floats inexactly.
    evidence.moved += 1
    for name, calls in raw.groupby("name"):
        by_epoch = calls.assign(weighted=calls["value"] * calls["weight"]).groupby("epoch")
        right = by_epoch["value"].agg(str(name))
        if name == "mean":
            right = by_epoch["weighted"].sum() / by_epoch["weight"].sum()
        slack = REORDERING_ERROR * calls["value"].abs().max() + np.finfo(float).tiny
        _compare(evidence, table, f"{name}_epoch", "epoch", right, slack)
        latest = steps["step"].map(calls.groupby("step")["value"].last()).groupby(steps["epoch"]).ffill()
        _compare(
            evidence,
            table,
            f"{name}_step",
            "step",
            latest[(steps["step"] + 1) % run["every"] == 0].dropna(),
            0,
        )


def _logged(run: Run, path: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Every call and every step, after a run that is resumed now and then."""
    log = MetricLog(tracker := PhaseTracker("train"), path, every_n_steps=run["every"])
    calls, steps = [], list[tuple[int, int]]()
    for epoch, batches in enumerate(run["epochs"]):
        for size, own in batches:
            with tracker.in_phase("train"), tracker.in_step({"x": [torch.empty(size, 2)]}):
                for name, value, given in own:
                    tensor = torch.tensor(value, dtype=torch.float64)
                    log.log(
                        name, tensor if size % 2 else value, on_epoch=True, reduce_fx=name, batch_size=given
                    )
                    calls.append((epoch, len(steps), name, value, given or size))
            steps.append((epoch, len(steps)))
            if len(steps) in run["resumes"]:
                saved = tracker.state_dict(), log.state_dict()
                with tracker.in_phase("train"):  # Work that the interruption throws away.
                    tracker.end_epoch()
                log = MetricLog(tracker := PhaseTracker("train"), path, every_n_steps=run["every"])
                tracker.load_state_dict(saved[0])
                log.load_state_dict(saved[1])
        with tracker.in_phase("train"):
            tracker.end_epoch()
    columns = ["epoch", "step", "name", "value", "weight"]
    return pd.DataFrame(calls, columns=columns), pd.DataFrame(steps, columns=columns[:2])


def _compare(evidence: Evidence, table: pd.DataFrame, column: str, by: str, right: Any, slack: float) -> None:
    seen = table.reindex(columns=[by, column]).dropna().set_index(by)[column]
    if list(seen.index) != list(right.index):
        raise Violation(
            f"{column} is there for the {by}s {list(map(int, seen.index))}, and not {list(right.index)}"
        )
    evidence.judged += len(right)
    for at, ours, theirs in zip(right.index, seen, right, strict=True):
        if not abs(ours - theirs) <= slack:
            actual = f"{column} of {by} {at} is {ours!r}"
            raise Violation(f"{actual}, where pandas has {theirs!r}", repr(theirs), actual)
