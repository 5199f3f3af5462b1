"""A statistical test of stochastic rounding.

Where the exact result lies a share p of the way between two neighbours, the upper one must be taken with
probability p. So each residual, 1 or 0 less p, has mean zero, and so has the product of two of them.
Bernstein's inequality bounds their sums whatever the p, so under one run in a million has a false alarm.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from truestep.verify import bounds
from truestep.verify.bounds import Array
from truestep.verify.core.errors import Violation
from truestep.verify.core.evidence import Evidence
from truestep.verify.embedding.case import Case
from truestep.verify.embedding.driver import Build, EmbeddingDriver
from truestep.verify.oracle import embedding as oracle

_SURPRISE = math.log(2 / 1e-10)
"""Each sum may pass its limit with a probability of 1e-10."""
_SHARES = (0, 0.03, 0.15, 0.35, 0.5, 0.65, 0.85, 0.97, 1)
_KNOWN_TO = 1 / 256
"""An element counts if the oracle knows its p this well."""


def case_for(optimizer: str, dtype: str, seed: int) -> Case:
    settings = oracle.Settings(
        ((192, 64),) * 2, (0, 1), optimizer, 1.0, 1.0, dtype=dtype, stochastic_rounding=True
    )
    return Case(settings, batch=192, steps=3, seed=seed)


def unbiased(build: Build, device: str, case: Case, evidence: Evidence) -> None:
    """Results fall on the two neighbours only, without bias, and independently of each other."""
    values, shares, doubts, ups = _observed(EmbeddingDriver(build, case, device))
    known = doubts < _KNOWN_TO
    if stray := np.count_nonzero(
        known & ((ups < -1 * (shares <= doubts)) | (ups > 1 + (1 - shares <= doubts)))
    ):
        raise Violation(f"{stray} of {known.sum()} results are not next to the exact value")
    residuals, variances, doubts = (
        np.where(known, x, 0) for x in (ups - shares, shares * (1 - shares), doubts)
    )

    for what, chosen in _groups(values, shares):
        if not _plausible(residuals[chosen], variances[chosen] + doubts[chosen], doubts[chosen]):
            count = np.count_nonzero(known & chosen)
            raise Violation(
                f"rounding is biased for {what}: {ups[known & chosen].mean():.1%} of {count} went away from "
                f"zero, where {shares[known & chosen].mean():.1%} should"
            )
    # Noise may push away from zero, upward, or to the further neighbour. Seen another way, it would cancel.
    for direction in (1, np.sign(values), np.sign(0.5 - shares)):
        for axis, what in enumerate(("steps", "tables", "rows", "columns")):
            r, v, d = (np.moveaxis(x, axis, 0) for x in (direction * residuals, variances + doubts, doubts))
            if not _plausible(r[:-1] * r[1:], v[:-1] * v[1:], d[:-1] * d[1:], overlapping=True):
                raise Violation(f"rounding is not independent: neighbouring {what} get related noise")
    evidence.judged += int(known.sum())
    evidence.unjudged += int((~known).sum())
    evidence.moved += bool(ups[known].any())


def _observed(driver: EmbeddingDriver) -> tuple[Array, Array, Array, Array]:
    """By step, table, row and column: the exact results, their p and its error, and the steps up taken."""
    case, found = driver.case, []
    (rows, dim), tables = case.settings.tables[0], len(case.settings.tables)
    random, dtype = np.random.default_rng(case.seed), case.settings.dtype
    # One row in four is among float16's subnormal numbers.
    sizes = np.where(np.arange(rows) % 4, 2.0 ** random.integers(-8, 3, rows), 2.0**-17)[:, None]
    driver.fill([sizes * random.uniform(1, 2, (rows, dim)) * random.choice([-1, 1], (rows, dim))] * tables)
    batch = oracle.Batch(np.tile(np.arange(rows), tables), np.arange(rows * tables + 1))
    for number in range(case.steps):
        gradient = bounds.spacing(sizes, dtype) * random.uniform(-1.5, 1.5, (rows, tables * dim))
        step = driver.step(number, batch, gradient)
        updates, _ = oracle.backward(
            step.settings, step.before.weights, step.before.state or None, batch, step.gradient
        )
        exact = [(x.unrounded.value, x.unrounded.error) for x in updates]
        found.append([(*pair, after) for pair, after in zip(exact, step.after.weights, strict=True)])
    values, errors, seen = np.moveaxis(np.array(found), 2, 0)
    gaps = bounds.spacing(values, dtype)
    below = np.floor(np.abs(values) / gaps)
    ups = np.nan_to_num(seen * np.sign(values) / gaps - below, nan=np.inf)
    return values, np.abs(values) / gaps - below, bounds.LIMIT * errors / gaps, ups


def _groups(values: Array, shares: Array) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """A bias in one of them could cancel that in another."""
    tiny = np.abs(values) < 2.0**-14
    for kind, among in {
        "positive": values > 0,
        "negative": values < 0,
        "tiny": tiny,
        "all": values != 0,
    }.items():
        yield f"{kind} values", among
        for low, high in itertools.pairwise(_SHARES):
            yield (
                f"{kind} values {low:.0%} to {high:.0%} of the way",
                among & (low <= shares) & (shares < high),
            )


def _plausible(terms: Array, variances: Array, doubts: Array, *, overlapping: bool = False) -> bool:
    """Neighbouring pairs share an element, so they count as two independent halves."""
    reach = _SURPRISE / 3
    limit = reach + math.sqrt(reach**2 + 2 * _SURPRISE * variances.sum() / (1 + overlapping))
    return bool(abs(terms.sum()) <= (1 + overlapping) * limit + doubts.sum())
