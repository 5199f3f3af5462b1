"""Table-batched embeddings in float64, with a bound on how far a correct implementation can be from them.

The layout and the updates are those of FBGEMM's training operator. Here weight decay and `max_norm` apply to
every optimizer, and mean pooling divides by the bag's length in both passes. Arithmetic and optimizer state
are float32, or float64 for float64 weights, and a result is rounded to a narrower type once, when stored.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from truestep.verify.bounds import (
    Array,
    Bounded,
    Precision,
    by_sign,
    either,
    exact,
    product,
    scalar,
    spread,
    stored_as,
    summed,
)

_Integers: TypeAlias = NDArray[np.int64]

_BLOCK = 2**14
"""Elements worked on at a time. A bound takes hundreds of passes over them, so they should stay in cache."""


@dataclass(frozen=True)
class Settings:
    tables: tuple[tuple[int, int], ...]  # (rows, dim)
    feature_table_map: tuple[int, ...]
    optimizer: str = "sgd"  # sgd | adagrad | rowwise_adagrad
    lr: float = 0.01
    eps: float = 1e-8
    pooling: str = "sum"  # sum | mean | none
    weight_decay: float = 0.0
    weight_decay_mode: str = "l2"  # l2 | decoupled
    max_norm: float | None = None
    max_gradient: float | None = None
    dtype: str = "float32"  # of the weights
    output_dtype: str = "float32"
    stochastic_rounding: bool = False

    def __post_init__(self) -> None:
        for name, choices in (
            ("optimizer", ("sgd", "adagrad", "rowwise_adagrad")),
            ("pooling", ("sum", "mean", "none")),
            ("weight_decay_mode", ("l2", "decoupled")),
        ):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")


@dataclass(frozen=True)
class Batch:
    indices: NDArray[np.int64]  # all valid
    offsets: NDArray[np.int64]
    per_sample_weights: Array | None = None
    feature_requires_grad: Sequence[bool] | None = None
    batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None


@dataclass(frozen=True)
class TableUpdate:
    rows: NDArray[np.int64]  # the looked-up rows, sorted, each once
    weights: Bounded  # [len(rows), dim], as stored
    unrounded: Bounded  # the same before it is rounded to the weights' dtype
    state: Bounded | None  # [len(rows), dim] for adagrad, [len(rows)] for rowwise_adagrad


def forward(settings: Settings, weights: Sequence[Array], batch: Batch) -> Bounded:
    """The output, as stored in `output_dtype`. `weights` holds the exact stored values of whole tables."""
    bags = _Bags(settings, batch)
    output = _zeros((math.prod(bags.shape),), settings.output_dtype)
    for table, (_, dim) in enumerate(settings.tables):
        own = np.flatnonzero(bags.table == table)
        lookups = bags.lookups(table)
        for some, span in _blocks(bags.length[own], dim):
            rows = exact(weights[table][batch.indices[lookups[span]]], bags.precision)
            pooled = summed(bags.scaled(lookups[span], rows), bags.length[own[some]])
            _put(output, bags.places(own[some], dim), stored_as(pooled, settings.output_dtype))
    return Bounded(output.value.reshape(bags.shape), output.error.reshape(bags.shape), output.precision)


def backward(
    settings: Settings,
    weights: Sequence[Array],
    state: Sequence[Array] | None,
    batch: Batch,
    grad_output: Array,
) -> tuple[list[TableUpdate], Bounded | None]:
    """One step from `weights` and `state`: each table's update, and the per-sample weights' gradient.

    A `state` of None stands for zeros.
    """
    bags = _Bags(settings, batch)
    if grad_output.shape != bags.shape:
        raise ValueError(f"grad_output has shape {grad_output.shape}, but the output has shape {bags.shape}")
    flat = grad_output.reshape(-1)
    updates = [
        _update(bags, table, weights[table], None if state is None else state[table], flat)
        for table in range(len(settings.tables))
    ]
    return updates, None if batch.per_sample_weights is None else _sample_gradient(bags, weights, flat)


class _Bags:
    """Each bag's table, length and place in the flattened output. A lookup is a position in `indices`."""

    def __init__(self, settings: Settings, batch: Batch) -> None:
        self.settings, self.batch = settings, batch
        self.precision = Precision("float64" if settings.dtype == "float64" else "float32")
        tables = np.array(settings.feature_table_map)
        dims = np.array([settings.tables[table][1] for table in tables])
        features, size = len(tables), (len(batch.offsets) - 1) // len(tables)
        self.length: _Integers = np.diff(batch.offsets).astype(np.int64)
        self.shape: tuple[int, ...]

        # `turn` sorts the bags into the order of the output. Ties keep the order of the input.
        if batch.batch_size_per_feature_per_rank is not None:
            sizes = np.array(batch.batch_size_per_feature_per_rank, dtype=np.int64)
            self.feature, turn = (np.repeat(each, sizes.ravel()) for each in np.indices(sizes.shape))
            self.shape = (int(dims[self.feature].sum()),)
        elif settings.pooling == "none":
            # Each lookup is a bag of its own.
            self.feature = turn = np.repeat(np.repeat(np.arange(features), size), self.length)
            self.length = np.ones(len(batch.indices), dtype=np.int64)
            self.shape = (len(batch.indices), int(dims[0]))
        else:
            self.feature, turn = np.indices((features, size)).reshape(2, -1)
            self.shape = (size, int(dims.sum()))
        if len(self.feature) != len(self.length) or self.length.sum() != len(batch.indices):
            raise ValueError("the offsets do not match the features, the batch sizes or the indices")

        order = np.argsort(turn, kind="stable")
        widths = dims[self.feature[order]]
        self.start = np.empty_like(order)
        self.start[order] = np.cumsum(widths) - widths
        self.table = tables[self.feature]
        self.of_lookup = np.repeat(np.arange(len(self.length)), self.length)

    def lookups(self, table: int) -> _Integers:
        return np.flatnonzero(self.table[self.of_lookup] == table)

    def places(self, bags: _Integers, dim: int) -> _Integers:
        return self.start[bags, None] + np.arange(dim)

    def divisors(self, lookups: _Integers) -> list[Bounded]:
        lengths = self.length[self.of_lookup[lookups], None]
        return [exact(lengths, self.precision)] if self.settings.pooling == "mean" else []

    def scaled(self, lookups: _Integers, rows: Bounded) -> Bounded:
        """Each lookup's row, times its per-sample weight and, for a mean, over its bag's length."""
        given, over = self.batch.per_sample_weights, self.divisors(lookups)
        factors = [] if given is None else [exact(given[lookups, None], self.precision)]
        return product(rows, *factors, over=over) if factors or over else rows

    def gradient(self, lookups: _Integers, dim: int, grad_output: Array) -> Bounded:
        """The clipped gradient of each lookup's bag."""
        grad = exact(grad_output[self.places(self.of_lookup[lookups], dim)], self.precision)
        if self.settings.output_dtype == "float64":
            grad = stored_as(grad, self.precision.dtype)
        limit = self.settings.max_gradient
        return grad if limit is None else grad.maximum(-limit).minimum(limit)


def _update(bags: _Bags, table: int, weights: Array, state: Array | None, grad_output: Array) -> TableUpdate:
    settings, precision, indices = bags.settings, bags.precision, bags.batch.indices
    dim = settings.tables[table][1]
    stochastic = settings.stochastic_rounding and settings.dtype != precision.dtype
    lookups = bags.lookups(table)
    lookups = lookups[np.argsort(indices[lookups])]
    rows, counts = np.unique(indices[lookups].astype(np.int64), return_counts=True)

    stored, unrounded = _zeros((len(rows), dim), settings.dtype), _zeros((len(rows), dim), settings.dtype)
    totals = _zeros((len(rows), dim) if settings.optimizer == "adagrad" else (len(rows),), precision.dtype)
    for some, span in _blocks(counts, dim):
        terms = bags.scaled(lookups[span], bags.gradient(lookups[span], dim, grad_output))
        held = exact(0.0 if state is None else state[rows[some]], precision)
        new, total = _step(settings, exact(weights[rows[some]], precision), held, summed(terms, counts[some]))
        if settings.max_norm is not None:
            new = _limited(new, settings.max_norm)
        _put(unrounded, some, new)
        _put(stored, some, stored_as(new, settings.dtype, stochastic=stochastic))
        if total is not None:
            _put(totals, some, total.stored())
    return TableUpdate(rows, stored, unrounded, None if settings.optimizer == "sgd" else totals)


def _step(settings: Settings, w: Bounded, held: Bounded, grad: Bounded) -> tuple[Bounded, Bounded | None]:
    """The new rows and their new state."""
    assert w.precision is not None
    # A kernel may round these two before it combines them.
    lr, decay = (spread(scalar(each), (), w.precision) for each in (settings.lr, settings.weight_decay))
    mode = settings.weight_decay_mode if settings.weight_decay else None
    g = grad + decay * w if mode == "l2" else grad

    total, over = None, []
    if settings.optimizer == "adagrad":
        total = held + g * g
        over = [total.sqrt() + settings.eps]
    elif settings.optimizer == "rowwise_adagrad":
        total = held + summed(product(g, g, over=[exact(w.value.shape[1], w.precision)]))
        over = [total.sqrt()[:, None] + settings.eps]
    step = product(lr, g, over=over)

    if mode == "decoupled":
        loss = product(lr, decay, w)
        return either(w * (1 - lr * decay) - step, w - loss - step, w - (loss + step)), total
    if mode == "l2" and settings.optimizer != "adagrad":
        # Where a whole row has one rate, the penalty can be folded into a factor on the row.
        return either(w - step, w * (1 - product(lr, decay, over=over)) - product(lr, grad, over=over)), total
    return w - step, total


def _limited(rows: Bounded, max_norm: float) -> Bounded:
    norm = summed(rows * rows).sqrt()[:, None]
    return by_sign(norm - max_norm, negative=rows, zero=rows, positive=product(rows, max_norm, over=[norm]))


def _sample_gradient(bags: _Bags, weights: Sequence[Array], grad_output: Array) -> Bounded:
    indices, wanted = bags.batch.indices, bags.batch.feature_requires_grad
    result = _zeros((len(indices),), bags.precision.dtype)
    for table, (_, dim) in enumerate(bags.settings.tables):
        lookups = bags.lookups(table)
        if wanted is not None:
            lookups = lookups[np.array(wanted, dtype=bool)[bags.feature[bags.of_lookup[lookups]]]]
        for _, span in _blocks(np.ones_like(lookups), dim):
            some = lookups[span]
            rows = exact(weights[table][indices[some]], bags.precision)
            terms = product(bags.gradient(some, dim, grad_output), rows, over=bags.divisors(some))
            _put(result, some, summed(terms).stored())
    return result


def _blocks(lengths: _Integers, dim: int) -> Iterator[tuple[slice, slice]]:
    """Consecutive runs, grouped into about `_BLOCK` elements: the slice of runs, and that of their terms."""
    edges = np.concatenate([[0], np.cumsum(lengths)])
    firsts = np.flatnonzero(np.diff(edges[:-1] * dim // _BLOCK, prepend=-1))
    for first, last in pairwise([*firsts, len(lengths)]):
        yield slice(first, last), slice(edges[first], edges[last])


def _zeros(shape: tuple[int, ...], dtype: str) -> Bounded:
    return Bounded(np.zeros(shape), np.zeros(shape), Precision(dtype))


def _put(whole: Bounded, where: slice | _Integers, part: Bounded) -> None:
    whole.value[where], whole.error[where] = part.value, part.error
