"""The reference back end: ordinary torch operations, table by table."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from truestep.impl.compiler import eager, rounding
from truestep.impl.embedding.backend import Update, Work
from truestep.impl.embedding.rules import ROW_STATE


class _Segment(NamedTuple):
    table: int
    positions: slice
    lengths: Tensor
    bags: Tensor
    """A view of the output or of its gradient, with a row for each bag."""


def forward(work: Work) -> Tensor:
    output = work.empty(*work.lookups.shape)
    for table, positions, lengths, bags in _segments(work, output):
        rows = work.weights[table][work.lookups.indices[positions]].to(output.dtype)
        bags.copy_(_scaled(work, _sums(_weighted(work, rows, positions), lengths), lengths))
    return output


def sample_gradient(work: Work, grad: Tensor) -> Tensor:
    result = work.empty(len(work.lookups.indices))
    for table, positions, each in _row_gradients(work, grad):
        result[positions] = (each * work.weights[table][work.lookups.indices[positions]]).sum(1)
    return result


def step(work: Work, grad: Tensor, update: Update) -> None:
    looked_up: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for table, positions, each in _row_gradients(work, grad):
        looked_up[table].append((work.lookups.indices[positions], _weighted(work, each, positions)))
    for table, parts in looked_up.items():
        indices, grads = (torch.cat(column) for column in zip(*parts, strict=True))
        indices, order = indices.sort(stable=True)
        rows, counts = indices.unique_consecutive(return_counts=True)
        _step_rows(work, update, table, rows, _sums(grads[order], counts))


def _row_gradients(work: Work, grad: Tensor) -> Iterator[tuple[int, slice, Tensor]]:
    """For each segment: its table, its indices' positions, and each one's gradient before any weight."""
    if limit := work.settings.max_gradient:
        grad = grad.clamp(-limit, limit)
    for table, positions, lengths, bags in _segments(work, grad):
        yield table, positions, _scaled(work, bags, lengths).repeat_interleave(lengths, 0)


def _step_rows(work: Work, update: Update, table: int, rows: Tensor, grad: Tensor) -> None:
    program, weights = work.settings.program, work.weights[table]
    inputs = {"param": weights[rows].to(grad.dtype), "grad": grad}
    state = {program.state_keys[0]: work.state[table]} if work.state else {}
    if ROW_STATE in state:
        state[ROW_STATE] = state[ROW_STATE][:, None]
    new = eager.run(program, inputs | {key: x[rows] for key, x in state.items()}, update.scalars)
    if update.keys:
        new["param"] = rounding.dithered(new["param"], weights.dtype, update.keys[table], rows)
    for key, tensor in {"param": weights, **state}.items():
        tensor[rows] = new[key].to(tensor.dtype)


def _segments(work: Work, output: Tensor) -> Iterator[_Segment]:
    lookups = work.lookups
    for (table, first, bags, place, stride), *span in zip(
        lookups.segments.tolist(), *lookups.spans(), strict=True
    ):
        view = output.view(-1)[place:].as_strided((bags, work.settings.tables[table][1]), (stride, 1))
        yield _Segment(table, slice(*map(int, span)), lookups.offsets[first : first + bags + 1].diff(), view)


def _sums(rows: Tensor, lengths: Tensor) -> Tensor:
    """Unlike `index_add_`, this adds in one order on a GPU too."""
    if not len(rows):
        return rows.new_zeros(len(lengths), rows.shape[1])
    return torch.segment_reduce(rows, "sum", lengths=lengths, initial=0)


def _weighted(work: Work, rows: Tensor, positions: slice) -> Tensor:
    return rows if work.sample_weights is None else rows * work.sample_weights[positions, None]


def _scaled(work: Work, bags: Tensor, lengths: Tensor) -> Tensor:
    return bags / lengths.clamp(min=1)[:, None] if work.settings.pooling == "mean" else bags
