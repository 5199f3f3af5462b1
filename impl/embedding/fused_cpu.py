"""The fused CPU back end: generated C, on torch's threads.

Backward sorts one table's indices at a time, so that its keys and its bags' gradients stay in the cache, and
then visits each row once, in the order of memory.
"""

import functools
import math
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.impl.compiler import codegen, templates
from truestep.impl.compiler.program import Program
from truestep.impl.embedding import rules
from truestep.impl.embedding.backend import Update, Work
from truestep.impl.embedding.lookups import SEGMENT, Integers
from truestep.impl.errors import StepRefused
from truestep.impl.runtime import native

_BAGS_A_TASK = 256
_LARGE_TABLE = 1 << 20
_ELEMENTS_A_THREAD = 1 << 15
"""With less work than this for each, more threads cost more than they save."""


def forward(work: Work) -> Tensor:
    output = work.empty(*work.lookups.shape)
    _run_by_bags(work, _library(forward_source(work.dtype)).work, output)
    return output


def sample_gradient(work: Work, grad: Tensor) -> Tensor:
    result, limit = work.empty(len(work.lookups.indices)), _scalars(work, ())
    worker = _library(forward_source(work.dtype)).sample_gradient
    _run_by_bags(work, worker, grad, limit.ctypes.data, result.data_ptr())
    return result


def step(work: Work, grad: Tensor, update: Update) -> None:
    lookups, settings = work.lookups, work.settings
    if not len(lookups.indices):
        return
    worker = _library(backward_source(settings.program, work.dtype, _large_dims(settings.tables))).work
    tables = work.table_words(update.keys)
    order, segments, used, firsts, runs, bags = _by_table(lookups.segments.tobytes())
    begins, ends = lookups.spans()
    counts = np.add.reduceat((ends - begins)[order], firsts)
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
    scalars = _scalars(work, update.scalars)
    words = [*_batch(work, tables, segments, grad, len(tasks)), tasks.ctypes.data, scalars.ctypes.data]
    job = np.array([*words, bool(update.keys), scratch.data_ptr(), each, most, 0], np.int64)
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
        rowwise=rules.ROW_STATE in program.state_keys,
        dims=dims,
    )


@functools.lru_cache
def _large_dims(tables: tuple[tuple[int, int], ...]) -> tuple[int, ...]:
    """The commonest among the large tables. Each saves a tenth of their time, and adds to the compiler's."""
    counts = Counter(dim for rows, dim in tables if rows * dim >= _LARGE_TABLE and dim <= 512)
    return tuple(sorted(dim for dim, _ in counts.most_common(3)))


def _library(source: str) -> Any:
    """`native.load` looks for the cache's folder at each call, which takes as long as a small batch does."""
    return _loaded(source, os.environ.get("CC"))


@functools.cache
def _loaded(source: str, compiler: str | None) -> Any:
    return native.load(source)


def _run_by_bags(work: Work, worker: Any, pooled: Tensor, *more_words: int) -> None:
    tables, tasks = work.table_words(), _pieces(work.lookups.segments.tobytes())
    job = np.array([*_batch(work, tables, tasks, pooled, len(tasks)), *more_words], np.int64)
    native.run_on_threads(worker, job.ctypes.data, _threads(work, len(tasks)))


def _scalars(work: Work, of_rule: Sequence[float]) -> NDArray[Any]:
    """The limit on the gradient comes first."""
    values = [work.settings.max_gradient or math.inf, *of_rule]
    with np.errstate(over="ignore"):
        return np.array(values, np.float64 if work.dtype == torch.float64 else np.float32)


def _batch(work: Work, tables: Integers, segments: NDArray[Any], pooled: Tensor, tasks: int) -> list[int]:
    """The words of the kernels' `Batch`. The caller keeps the arrays alive."""
    tensors = (work.lookups.indices, work.lookups.offsets, work.sample_weights, pooled)
    mean = work.settings.pooling == "mean"
    return [tables.ctypes.data, segments.ctypes.data, *map(_address, tensors), mean, tasks, 0]


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


# These two take the segments as bytes, to be cached: the segments change only with the batch's size.
@functools.lru_cache(maxsize=32)
def _by_table(layout: bytes) -> tuple[NDArray[Any], ...]:
    """The order that sorts the segments by table, and its result. Then the tables that have any, each one's
    first segment, and its numbers of segments and of bags.
    """
    segments = np.frombuffer(layout, SEGMENT)
    order = np.argsort(segments["table"], kind="stable")
    segments = segments[order]
    used, firsts, runs = np.unique(segments["table"], return_index=True, return_counts=True)
    return order, segments, used, firsts, runs, np.add.reduceat(segments["bags"], firsts)


@functools.lru_cache(maxsize=32)
def _pieces(layout: bytes) -> NDArray[Any]:
    """The same bags, in segments short enough for threads to share evenly."""
    segments = np.frombuffer(layout, SEGMENT)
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
