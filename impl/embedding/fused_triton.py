"""The fused CUDA back end: Triton kernels over all tables at once. On the CPU, the verifier emulates them.

Backward sorts the lookups by row with torch's stable sort, and gives each row to one program. There are no
atomic operations, so the order of every sum is fixed.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from truestep.impl.compiler import codegen, templates
from truestep.impl.compiler.program import Program
from truestep.impl.embedding import rules
from truestep.impl.embedding.backend import Update, Work
from truestep.impl.runtime import triton_runtime
from truestep.impl.runtime.uploads import upload

_TILE = 2048
"""Elements that a program holds at a time: sixteen for each thread."""
_LONG_RUN = 32
"""A row with more occurrences than this gets a program of its own, which adds many of them at a time."""


class Launch(NamedTuple):
    source: str
    programs: int
    arguments: tuple[Any, ...]


def forward(work: Work) -> Tensor:
    output = work.empty(*work.lookups.shape)
    _run_by_bags(work, "forward.triton.jinja", output)
    return output


def sample_gradient(work: Work, grad: Tensor) -> Tensor:
    result, limit = work.empty(len(work.lookups.indices)), _scalars(work, grad, ())
    _run_by_bags(work, "sample_gradient.triton.jinja", grad, limit, result)
    return result


def step(work: Work, grad: Tensor, update: Update) -> None:
    launches = _step_launches(work, grad, update)
    if work.device.type != "cpu":  # Compiles both first, so that a failure comes before any row has changed.
        _run(work, [launch._replace(programs=0) for launch in launches])
    _run(work, launches)


def _run_by_bags(work: Work, template: str, pooled: Tensor, *more: Tensor) -> None:
    if count := len(work.lookups.offsets) - 1:
        tile = _tile(work, pooled, steps=1 if len(work.lookups.indices) < 2 * count else 4)
        arguments = (*_shared_arguments(work, None, pooled), count, *more)
        _run(work, [Launch(_source(template, work.dtype, **tile), -(-count // tile["items"]), arguments)])


def _step_launches(work: Work, grad: Tensor, update: Update) -> list[Launch]:
    lookups, settings = work.lookups, work.settings
    if not len(lookups.indices):
        return []
    shared = _shared_arguments(work, update, grad)
    owners = torch.repeat_interleave(lookups.offsets.diff(), output_size=len(lookups.indices))
    rows = shared[0][:, 2]
    keys = (rows.cumsum(0) - rows)[shared[1][:, 0]][owners] + lookups.indices
    if sum(rows for rows, _ in settings.tables) < 2**31:  # Half the passes of a radix sort.
        keys = keys.int()
    keys, order = keys.sort(stable=True)
    counts = keys.unique_consecutive(return_counts=True)[1]
    ends = counts.cumsum(0)
    runs, long = torch.stack([ends - counts, ends], dim=1), counts > _LONG_RUN

    scalars = _scalars(work, grad, update.scalars)
    launches = []
    for chosen, steps in ((runs[long], _TILE), (runs[~long], 1)):
        if len(chosen):
            tile = _tile(work, grad, steps)
            source = _backward_source(settings.program, work.dtype, **tile, stochastic=bool(update.keys))
            arguments = (*shared, len(chosen), chosen, order, owners, scalars)
            launches.append(Launch(source, -(-len(chosen) // tile["items"]), arguments))
    return launches


def _run(work: Work, launches: list[Launch]) -> None:
    for source, programs, arguments in launches:
        triton_runtime.launch(source, work.device, programs, *arguments)


def _scalars(work: Work, grad: Tensor, of_rule: Sequence[float]) -> Tensor:
    """The limit on the gradient comes first."""
    values = [work.settings.max_gradient or 0.0, *of_rule]
    return upload(torch.tensor(values, dtype=grad.dtype, device="cpu"), work.device)


def _shared_arguments(work: Work, update: Update | None, pooled: Tensor) -> tuple[Tensor, ...]:
    """The tables; each bag's table and place in the output; and the batch."""
    lookups = work.lookups
    tables = upload(torch.from_numpy(work.table_words(update.keys if update else None)), work.device)
    segments = upload(torch.from_numpy(lookups.segments.view(np.int64).reshape(-1, 5).copy()), work.device)
    count = len(lookups.offsets) - 1
    segment_of_bag = segments.repeat_interleave(segments[:, 2], 0, output_size=count)
    table, first, _, place, stride = segment_of_bag.unbind(1)
    bags = torch.stack([table, place + (torch.arange(count, device=work.device) - first) * stride], dim=1)
    weights = pooled if work.sample_weights is None else work.sample_weights  # Unread if there are none.
    return tables, bags, lookups.indices, lookups.offsets, weights, pooled


def _tile(work: Work, pooled: Tensor, steps: int) -> dict[str, Any]:
    """What every template is told. A program takes `items` bags or rows, and `steps` entries of each."""
    dims = work.settings.feature_dims
    width = 1 << (max(dims) - 1).bit_length()
    steps = max(1, min(steps, 64, _TILE // width))
    # The table of addresses hides alignment from the compiler, which would then move one element at a time.
    vector = 16 // work.dtype.itemsize
    aligned = not any(x.data_ptr() % 16 for x in (*work.weights, *work.state, pooled))
    return {
        "width": width,
        "steps": steps,
        "items": max(1, min(128, _TILE // (steps * width))),
        "vector": vector if aligned and not any(dim % vector for dim in dims) else 1,
        "weighted": work.sample_weights is not None,
        "clipped": bool(work.settings.max_gradient),
        "mean": work.settings.pooling == "mean",
    }


@functools.cache
def _source(template: str, dtype: torch.dtype, **values: Any) -> str:
    return templates.render(Path(__file__).with_name(template), dtype, kernel=triton_runtime.KERNEL, **values)


@functools.cache
def _backward_source(program: Program, dtype: torch.dtype, **values: Any) -> str:
    return codegen.render(
        Path(__file__).with_name("backward.triton.jinja"),
        program,
        dtype,
        per_row=rules.per_row(program),
        kernel=triton_runtime.KERNEL,
        rowwise=rules.ROW_STATE in program.state_keys,
        **values,
    )
