"""The two forms of the tables' gradient, neither of which has a table's size, and the step with each.

Every sum over a row's occurrences is left to the back end's own kernel, so it has the same bits whether the
step follows at once or later.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from truestep.impl.embedding import lookups as layouts
from truestep.impl.embedding.backend import Tables, Update, Work
from truestep.impl.embedding.lookups import Integers, Lookups
from truestep.impl.embedding.settings import Settings

_SAFE_SUM = torch.finfo(torch.float32).max / 2


class OutputGradient(NamedTuple):
    """What autograd gives: the gradient of the output of some lookups."""

    lookups: Lookups
    sample_weights: Tensor | None
    values: Tensor
    """Contiguous, in the compute type."""


class RowGradient(NamedTuple):
    """The whole gradient of each row that was looked up."""

    rows: Tensor
    """Distinct and ascending. Rows are numbered through all the tables, one after another."""
    values: Tensor
    """The rows' gradients, end to end, in the compute type."""


def joined(gradients: Sequence[OutputGradient]) -> OutputGradient:
    """As though one call had made all the lookups."""
    if len(gradients) == 1:
        return gradients[0]
    sample_weights = None
    if any(x.sample_weights is not None for x in gradients):
        sample_weights = torch.cat(
            [
                x.values.new_ones(len(x.lookups.indices)) if x.sample_weights is None else x.sample_weights
                for x in gradients
            ]
        )
    values = torch.cat([x.values.view(-1) for x in gradients])
    return OutputGradient(layouts.joined([x.lookups for x in gradients]), sample_weights, values)


def surely_finite(gradient: OutputGradient) -> bool:
    """Whether a bound on every row's sum, which takes one quick pass, rules out infinity and NaN.

    False proves nothing: an empty bag's gradient, for one, reaches no row.
    """
    bound = _norm(gradient.values) * gradient.lookups.indices.numel()
    if gradient.sample_weights is not None:
        bound *= _norm(gradient.sample_weights)
    return bound < _SAFE_SUM


def finite(gradient: RowGradient) -> bool:
    return math.isfinite(_norm(gradient.values)) or bool(gradient.values.isfinite().all())


def summed(tables: Tables, gradient: OutputGradient) -> RowGradient:
    return _summed(tables, tables.settings.max_gradient, gradient)


def added(tables: Tables, gradients: Sequence[RowGradient]) -> RowGradient:
    if len(gradients) == 1:
        return gradients[0]
    return _summed(tables, None, joined([_as_output(tables.settings, x) for x in gradients]))


def step(tables: Tables, gradient: OutputGradient | RowGradient, update: Update) -> None:
    settings = tables.settings
    if isinstance(gradient, RowGradient):  # `max_gradient` had its turn before the sum.
        settings, gradient = dataclasses.replace(settings, max_gradient=None), _as_output(settings, gradient)
    work = Work(settings, tables.weights, tables.state, gradient.lookups, gradient.sample_weights)
    tables.backend.step(work, gradient.values, update)


def _summed(tables: Tables, limit: float | None, gradient: OutputGradient) -> RowGradient:
    """Takes a step of SGD at a rate of -1, on tables of zeros that have only the rows that were looked up."""
    settings = dataclasses.replace(
        tables.settings, optimizer="sgd", weight_decay=0.0, max_norm=None, max_gradient=limit
    )
    lookups = gradient.lookups
    numbers = lookups.indices + lookups.for_each_index(_first_rows(settings))
    rows, places = numbers.unique(return_inverse=True)
    starts = _starts(settings, rows)
    compact = dataclasses.replace(lookups, indices=places - lookups.for_each_index(starts))
    shapes = [(int(count), dim) for count, (_, dim) in zip(np.diff(starts), settings.tables, strict=True)]
    sizes = [count * dim for count, dim in shapes]
    values = gradient.values.new_zeros(sum(sizes))
    sums = [part.view(shape) for part, shape in zip(values.split(sizes), shapes, strict=True)]
    work = Work(settings, sums, [], compact, gradient.sample_weights)
    tables.backend.step(work, gradient.values, Update(settings.scalars(-1.0), None))
    return RowGradient(rows, values)


def _as_output(settings: Settings, gradient: RowGradient) -> OutputGradient:
    """The same gradient, as that of a call which looks up each row once."""
    lookups = layouts.one_to_a_bag(settings, gradient.rows, _starts(settings, gradient.rows))
    indices = gradient.rows - lookups.for_each_index(_first_rows(settings))
    return OutputGradient(dataclasses.replace(lookups, indices=indices), None, gradient.values)


def _first_rows(settings: Settings) -> Integers:
    """The number of each table's first row, and then the number of all rows."""
    return np.array([0, *itertools.accumulate(rows for rows, _ in settings.tables)], np.int64)


def _starts(settings: Settings, rows: Tensor) -> Integers:
    """Where each table's rows begin among `rows`, and then their end."""
    firsts = torch.from_numpy(_first_rows(settings)).to(rows.device)
    return torch.searchsorted(rows, firsts).cpu().numpy()


def _norm(values: Tensor) -> float:
    """A dot product is several times as fast as `isfinite` or `vector_norm`."""
    flat = values.view(-1)
    return math.sqrt(flat.dot(flat).item())
