"""What must hold of an implementation on one case. Each raises a Violation where it does not."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import torch
from hypothesis.errors import UnsatisfiedAssumption
from numpy.typing import NDArray

from truestep.verify.bounds import Array, Bounded
from truestep.verify.core.devices import using_threads
from truestep.verify.core.errors import Violation, blaming
from truestep.verify.core.evidence import Evidence
from truestep.verify.embedding.case import Case
from truestep.verify.embedding.driver import Build, EmbeddingDriver, Step, bits, same_bits
from truestep.verify.embedding.stock import StockTorch
from truestep.verify.oracle import embedding as oracle

Rows: TypeAlias = NDArray[np.int64] | None


def matches_oracle(build: Build, device: str, case: Case, evidence: Evidence) -> None:
    """Each step from the subject's own tables is within the bounds, and other rows keep every bit."""
    driver, moved = EmbeddingDriver(build, case, device), False
    for number in range(case.steps):
        step = driver.step(number)
        for what, rows, seen, right in compared(step):
            judge(evidence, f"in step {number + 1}, {what}", rows, seen, right, "the oracle")
        moved |= step.moved
    evidence.moved += moved


def matches_torch(build: Build, device: str, case: Case, evidence: Evidence) -> None:
    """The same, with the values of `nn.EmbeddingBag` and `torch.optim` in float64."""
    driver, moved = EmbeddingDriver(build, case, device), False
    for number in range(case.steps):
        step = driver.step(number)
        theirs = compared(_by_torch(step))
        for (what, rows, seen, right), (_, _, value, _) in zip(compared(step), theirs, strict=True):
            expected = Bounded(value, right.error)
            judge(evidence, f"in step {number + 1}, {what}", rows, seen, expected, "stock PyTorch")
        moved |= step.moved
    evidence.moved += moved


def repeatable(build: Build, device: str, case: Case, evidence: Evidence) -> None:
    """Every bit is the same in another run, and on any number of threads."""
    runs = {}
    for threads in (1, 2, 5):
        with using_threads(threads):
            torch.manual_seed(0)
            driver = EmbeddingDriver(build, case, device)
            runs[threads] = [driver.step(number) for number in range(case.steps)]
        for first, again in zip(runs[1], runs[threads], strict=True):
            _require_same(first, again, evidence, f"between runs on 1 and on {threads} threads")
    evidence.moved += runs[1][0].moved


def resumes(build: Build, device: str, case: Case, evidence: Evidence) -> None:
    """A new module that has loaded a `state_dict` takes the step that the old one does."""
    old, new = (
        EmbeddingDriver(build, case, device),
        EmbeddingDriver(build, replace(case, seed=case.seed + 1), device),
    )
    if not hasattr(old.module, "state_dict"):
        raise UnsatisfiedAssumption("it has no state_dict")
    old.step(0)
    with blaming("saving and loading the state_dict"):
        new.module.load_state_dict(copy.deepcopy(old.module.state_dict()))
    new.case = case
    _require_same(step := old.step(1), new.step(1), evidence, "after loading a state_dict")
    evidence.moved += step.moved


def refuses_bad_input(build: Build, device: str, case: Case, evidence: Evidence) -> None:
    """It raises, changes no row, leaves the caller's tensors as they are, and goes on working."""
    driver = EmbeddingDriver(build, case, device)
    before = driver.tables()
    for what, batch in _spoilt(case).items():
        given = driver.arguments(batch)
        try:
            output = driver.call(given)
            output.backward(torch.ones_like(output))
        except Exception:
            evidence.judged += 1
        else:
            raise Violation(f"it accepts {what}")
        if not same_bits(before, driver.tables()):
            raise Violation(f"it refuses {what}, but only after a row has changed")
        if any(given[name].tolist() != getattr(batch, name).tolist() for name in ("indices", "offsets")):
            raise Violation(f"given {what}, it rewrites the caller's tensors")
    evidence.moved += driver.step(0).moved


def compared(step: Step) -> Iterator[tuple[str, Rows, Array, Bounded]]:
    """What a step made: its name, the rows that it stands for, its values, and the oracle's."""
    settings, before, after = step.settings, step.before, step.after
    yield "the output", None, step.output, oracle.forward(settings, before.weights, step.batch)
    updates, sample_grad = oracle.backward(
        settings, before.weights, before.state or None, step.batch, step.gradient
    )
    if sample_grad is not None and step.sample_grad is not None:
        yield "the per-sample weights' gradient", None, step.sample_grad, sample_grad
    for table, update in enumerate(updates):
        for name, right in (("state", update.state), ("weights", update.weights)):
            if right is not None:
                old, new = getattr(before, name)[table], getattr(after, name)[table]
                changed = (bits(old) != bits(new)).reshape(len(old), -1).any(axis=1)
                changed[update.rows] = False
                if changed.any():
                    raise Violation(
                        f"row {changed.argmax()} of table {table} was not looked up, but its {name} changed"
                    )
                yield f"table {table}'s {name}", update.rows, new[update.rows], right


def judge(evidence: Evidence, what: str, rows: Rows, seen: Array, right: Bounded, reference: str) -> None:
    if seen.shape != right.value.shape:
        raise Violation(f"{what} has shape {seen.shape}, where {reference} has {right.value.shape}")

    def locate(at: int) -> str:
        first, *rest = map(int, np.unravel_index(at, seen.shape))
        return f"{what} at {[first if rows is None else int(rows[first]), *rest]}"

    evidence.compare(seen.ravel(), Bounded(right.value.ravel(), right.error.ravel()), locate, reference)


def _by_torch(step: Step) -> Step:
    found, batch = step.settings, step.batch
    options = (
        found.optimizer,
        found.lr,
        found.eps,
        found.pooling,
        found.feature_table_map,
        found.max_gradient,
    )
    wide = Case(replace(found, dtype="float64", output_dtype="float64"))
    driver = EmbeddingDriver(
        lambda tables, **_: StockTorch(tables, *options, dtype=torch.float64), wide, "cpu"
    )
    driver.fill(step.before.weights)
    for tensor, values in zip(driver.module.state, step.before.state, strict=True):
        tensor.copy_(torch.from_numpy(values))
    return driver.step(0, batch, step.gradient)


def _require_same(a: Step, b: Step, evidence: Evidence, when: str) -> None:
    pairs = {"the output": [(a.output, b.output)], "the per-sample weights' gradient": []}
    if a.sample_grad is not None and b.sample_grad is not None:
        pairs["the per-sample weights' gradient"].append((a.sample_grad, b.sample_grad))
    pairs["the optimizer's state"] = list(zip(a.after.state, b.after.state, strict=True))
    pairs["a table"] = list(zip(a.after.weights, b.after.weights, strict=True))
    for what, arrays in pairs.items():
        for x, y in arrays:
            if differing := np.count_nonzero(bits(x) != bits(y)):
                raise Violation(f"{what} differs in {differing} of {x.size} elements {when}")
            evidence.judged += x.size


def _spoilt(case: Case) -> Mapping[str, oracle.Batch]:
    """The fault comes last, so that a subject that checks as it goes has changed rows by then."""
    batch, rows = case.inputs(0), case.settings.tables[case.settings.feature_table_map[-1]][0]

    def edited(name: str, at: int, value: int) -> oracle.Batch:
        values = getattr(batch, name).copy()
        values[at] = value
        return replace(batch, **{name: values})

    return {
        "an index one past the last row": edited("indices", -1, rows),
        "a negative index": edited("indices", -1, -1),
        "an offset that decreases": edited("offsets", -2, batch.offsets[-3] - 1),
        "an offset past the last index": edited("offsets", -1, len(batch.indices) + 1),
        "too few per-sample weights": replace(batch, per_sample_weights=np.ones(len(batch.indices) - 1)),
    }
