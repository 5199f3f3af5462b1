"""The embedding operator beside FBGEMM's, where that is installed, and stock PyTorch."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from truestep.bench.components.timings import comparison
from truestep.bench.measure import footprint
from truestep.bench.measure.harness import Checked, Comparison
from truestep.bench.measure.streaming import StreamingLimit
from truestep.bench.suites import lookups
from truestep.bench.suites.lookups import BAG, BATCH, ROWS, TABLES
from truestep.impl.embedding import TableBatchedEmbedding
from truestep.verify.bounds import Array
from truestep.verify.core.evidence import Evidence
from truestep.verify.embedding import fbgemm
from truestep.verify.embedding.properties import judge
from truestep.verify.embedding.stock import StockTorch
from truestep.verify.oracle import embedding as oracle

_LR = 0.01
_CHECKED = 64
"""Bags, and rows of each table, that are compared with the oracle."""


def comparisons(device: str, seed: int, brief: bool) -> Iterator[Comparison]:
    for optimizer, dim in [("adagrad", 64)] if brief else itertools.product(lookups.OPTIMIZERS, lookups.DIMS):
        builds: dict[str, Callable[..., Any]] = {"truestep": TableBatchedEmbedding}
        if fbgemm.installed():
            builds["FBGEMM"] = fbgemm.Fbgemm
        if optimizer != "rowwise_adagrad" and not (brief and len(builds) > 1):
            builds["torch"] = StockTorch
        settings = oracle.Settings(((ROWS, dim),) * TABLES, tuple(range(TABLES)), optimizer, _LR)
        modules = {
            name: functools.cache(functools.partial(_built, x, settings, device))
            for name, x in builds.items()
        }
        for distribution in lookups.DISTRIBUTIONS[: 1 if brief else None]:
            checks = {
                name: functools.partial(_checked, module, settings, distribution, device, seed)
                for name, module in modules.items()
            }
            limit = functools.partial(_streaming_limit, settings, distribution, device, seed)
            yield comparison("embedding", f"{optimizer}, dim {dim}, {distribution}", checks, limit)


def _built(build: Callable[..., Any], settings: oracle.Settings, device: str) -> Any:
    return build(settings.tables, settings.optimizer, settings.lr, device=device)


def _checked(
    made: Callable[[], Any], settings: oracle.Settings, distribution: str, device: str, seed: int
) -> Checked:
    """Takes one whole step, and compares a sample of its bags and rows with the oracle."""
    module, dim, random = made(), settings.tables[0][1], np.random.default_rng(seed)
    indices, offsets = lookups.batches(distribution, device, seed)[-1]
    bags, grad = indices.cpu().numpy().reshape(TABLES, BATCH, BAG), lookups.gradient(dim, device)
    samples = random.choice(BATCH, _CHECKED, replace=False)
    watched = np.stack([np.isin(table, random.choice(table.ravel(), _CHECKED)) for table in bags])
    # The oracle gets small tables of the rows that it needs, and indices into those.
    kept = [np.union1d(table[samples], table[mask]) for table, mask in zip(bags, watched, strict=True)]
    local = np.stack([np.searchsorted(rows, table) for rows, table in zip(kept, bags, strict=True)])

    def read(name: str) -> list[Array]:
        tensors = [] if (name, settings.optimizer) == ("state", "sgd") else getattr(module, name)
        return [x.detach()[rows].double().cpu().numpy() for x, rows in zip(tensors, kept, strict=False)]

    weights, state = read("weights"), read("state")
    output = module(indices, offsets)
    output.backward(grad)

    evidence = Evidence()
    some = oracle.Batch(local[:, samples].ravel(), np.arange(TABLES * _CHECKED + 1) * BAG)
    seen = output.detach()[samples].double().cpu().numpy()
    judge(evidence, "the output", samples, seen, oracle.forward(settings, weights, some), "the oracle")
    some = oracle.Batch(local[watched], np.concatenate([[0], watched.sum(axis=2).cumsum()]))
    updates, _ = oracle.backward(settings, weights, state or None, some, grad.double().cpu().numpy())
    for name in ("weights", "state"):
        for table, (after, update) in enumerate(zip(read(name), updates, strict=False)):
            rows, right = kept[table][update.rows], getattr(update, name)
            judge(evidence, f"table {table}'s {name}", rows, after[update.rows], right, "the oracle")
    step = lookups.stepper(module, dim, distribution, device, seed)
    return Checked(step, footprint.measure(step, device, count_calls=False))


def _streaming_limit(settings: oracle.Settings, distribution: str, device: str, seed: int) -> StreamingLimit:
    """Each looked-up row is read once in forward, and is read and written in backward, with its state."""
    indices, _ = lookups.batches(distribution, device, seed)[0]
    rows = sum(len(table.unique()) for table in indices.view(TABLES, -1))
    count = 3 if settings.optimizer == "adagrad" else 2
    read, *written = ([torch.zeros(rows, settings.tables[0][1], device=device)] for _ in range(count))
    return StreamingLimit(read, written)
