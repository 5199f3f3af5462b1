"""The fused CPU back end: generated C, on torch's threads.

Backward sorts one table's indices at a time, so that its keys and its bags' gradients stay in the cache, and
then visits each row once, in the order of memory.
"""

import functools
import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.impl.compiler import codegen, templates
from truestep.impl.compiler.tracing import Program
from truestep.impl.embedding import rules
from truestep.impl.embedding.backend import Update, Work
from truestep.impl.embedding.lookups import Integers
from truestep.impl.errors import StepRefused
from truestep.impl.runtime import native

_BAGS_A_TASK = 256
_LARGE_TABLE = 1 << 20
_ELEMENTS_A_THREAD = 1 << 15
"""With less work than this for each, more threads cost more than they save."""


def forward(work: Work) -> Tensor:
    output = work.empty(*work.lookups.shape)
    tables, tasks = work.table_words(), _pieces(work.lookups.segments)
    job = np.array(_batch(work, tables, tasks, output, len(tasks)), np.int64)
    native.run_on_threads(
        native.load(forward_source(work.dtype)).work, job.ctypes.data, _threads(work, len(tasks))
    )
    return output


def backward(work: Work, grad: Tensor, update: Update | None, sample_grad: Tensor | None) -> None:
    lookups, settings = work.lookups, work.settings
    if not len(lookups.indices):
        return
    worker = native.load(backward_source(settings.program, work.dtype, _large_dims(settings.tables))).work
    tables = work.table_words(update.keys if update else None)
    order = np.argsort(lookups.segments["table"], kind="stable")
    segments, (begins, ends) = lookups.segments[order], lookups.spans()
    used, firsts, runs = np.unique(segments["table"], return_index=True, return_counts=True)
    counts, bags = (np.add.reduceat(x, firsts) for x in ((ends - begins)[order], segments["bags"]))
    rows, widths = tables[used, 2], _rounded_up(tables[used, 3], 16)
    if (2.0 * rows * counts >= 2.0**63).any():
        raise StepRefused("A table's rows times its indices in one batch must stay under 2**62.")

    # A table is split only if it is more than one thread's share. The largest tasks go first.
    threads, cost = _threads(work, len(lookups.indices)), counts * widths
    parts = np.ceil(cost * threads / cost.sum() / (1 if threads == 1 else 0.75)).astype(np.int64)
    largest_first = np.argsort(-cost / np.maximum(parts, 1), kind="stable")
    tasks = np.array(
        [(firsts[t], runs[t], k, parts[t]) for t in largest_first for k in range(parts[t])], np.int64
    )

    most = int(_rounded_up(counts.max() + 1, 8))
    packed = int(((np.minimum(bags, counts) + 1) * widths).max()) * grad.itemsize
    each = most * (16 if work.sample_weights is None else 32) + packed
    scratch = torch.empty(threads * each, dtype=torch.uint8, device="cpu")
    limit = settings.max_gradient or math.inf
    scalars = torch.tensor([limit, *(update.scalars if update else ())], dtype=grad.dtype, device="cpu")
    words = [*_batch(work, tables, segments, grad, len(tasks)), tasks.ctypes.data, scalars.data_ptr()]
    words += [_address(sample_grad), update is not None, bool(update and update.keys)]
    job = np.array([*words, scratch.data_ptr(), each, most, 0], np.int64)
    native.run_on_threads(worker, job.ctypes.data, threads)


@functools.cache
def forward_source(dtype: torch.dtype) -> str:
    return templates.render(Path(__file__).with_name("forward.c.jinja"), dtype)


@functools.cache
def backward_source(program: Program, dtype: torch.dtype, dims: tuple[int, ...]) -> str:
    """The kernel takes any dimension, and has code of its own for each of `dims`."""
    return codegen.render(
        Path(__file__).with_name("backward.c.jinja"),
        program,
        dtype,
        per_row=rules.per_row(program),
        c_vectors=True,
        rowwise=rules.ROW_STATE in program.state_keys,
        dims=dims,
    )


@functools.lru_cache
def _large_dims(tables: tuple[tuple[int, int], ...]) -> tuple[int, ...]:
    """The commonest among the large tables. Each saves a tenth of their time, and adds to the compiler's."""
    counts = Counter(dim for rows, dim in tables if rows * dim >= _LARGE_TABLE and dim <= 512)
    return tuple(sorted(dim for dim, _ in counts.most_common(3)))


def _batch(work: Work, tables: Integers, segments: NDArray[Any], pooled: Tensor, tasks: int) -> list[int]:
    """The words of the kernels' `Batch`. The caller keeps the arrays alive."""
    tensors = (work.lookups.indices, work.lookups.offsets, work.sample_weights, pooled)
    mean = work.settings.pooling == "mean"
    return [tables.ctypes.data, segments.ctypes.data, *map(_address, tensors), mean, tasks, 0]


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _pieces(segments: NDArray[Any]) -> NDArray[Any]:
    """The same bags, in segments short enough for threads to share evenly."""
    counts = -(-segments["bags"] // _BAGS_A_TASK)
    pieces = np.repeat(segments, counts)
    skipped = (np.arange(len(pieces)) - np.repeat(counts.cumsum() - counts, counts)) * _BAGS_A_TASK
    pieces["first_bag"] += skipped
    pieces["place"] += skipped * pieces["stride"]
    pieces["bags"] = np.minimum(pieces["bags"] - skipped, _BAGS_A_TASK)
    return pieces


def _threads(work: Work, most: int) -> int:
    elements = len(work.lookups.indices) * max(work.settings.feature_dims)
    return max(1, min(torch.get_num_threads(), most, elements // _ELEMENTS_A_THREAD))


def _rounded_up(x: Any, multiple: int) -> Any:
    return -(-x // multiple) * multiple
