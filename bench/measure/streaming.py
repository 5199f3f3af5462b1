"""Bare passes over a step's own tensors. The quickest is this machine's streaming limit for that step.

The tensors must be dense. Each pass reads the gradients, reads and writes back everything else, and changes
no value. None shares code with the kernels, since a slow kernel generator would then look perfect.
"""

import ctypes
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from truestep.bench.measure.timing import Call
from truestep.impl.runtime import native

Columns: TypeAlias = Sequence[Sequence[Tensor]]
"""Each has a tensor for every parameter, which is empty if that parameter has none."""

_CHUNK = 1 << 18
"""Bytes of the widest tensor that a thread takes at a time."""
_PREFETCH = (0, 256, 2048)
"""Bytes ahead."""

# The first READ streams are only read. For each unit, stream s has WIDTH[s] bytes.
_SOURCE = """
#include <stdint.h>
#define EACH(name, first, end) _Pragma("GCC unroll 16") for (int name = first; name < end; name++)
typedef uint8_t Line __attribute__((vector_size(32), aligned(1), may_alias));
typedef struct { int64_t units; uint8_t *start[STREAMS]; } Chunk;
typedef struct { const Chunk *chunks; int64_t count, next, zero; } Job;
static const int WIDTH[STREAMS] = {WIDTHS};

void work(Job *job) {
    const uint8_t zero = job->zero;
    Line seen = {0};
    const Line blank = seen | (uint8_t)(READ ? 0 : zero);
    for (int64_t k; (k = __atomic_fetch_add(&job->next, 1, __ATOMIC_RELAXED)) < job->count;) {
        const Chunk chunk = job->chunks[k];
        int64_t i = 0;
        for (; i + 64 <= chunk.units; i += 64) {
            Line low = blank, high = blank;
            EACH(s, 0, STREAMS) EACH(w, 0, WIDTH[s]) {
                Line *line = (Line *)(chunk.start[s] + i * WIDTH[s] + 64 * w);
                if (s < READ) {
                    if (AHEAD) __builtin_prefetch((uint8_t *)line + AHEAD);
                    low |= line[0] & zero;
                    high |= line[1] & zero;
                } else {
                    if (AHEAD) __builtin_prefetch((uint8_t *)line + AHEAD, 1);
                    line[0] ^= low;
                    line[1] ^= high;
                }
            }
            if (READ == STREAMS) seen |= low | high;
        }
        for (; i < chunk.units; i++) {
            uint8_t byte = READ ? 0 : zero;
            EACH(s, 0, STREAMS) EACH(w, 0, WIDTH[s]) {
                if (s < READ) byte |= chunk.start[s][i * WIDTH[s] + w] & zero;
                else chunk.start[s][i * WIDTH[s] + w] ^= byte;
            }
            if (READ == STREAMS) seen |= byte;
        }
    }
    volatile Line kept = seen;
    (void)kept;
}
"""


class StreamingLimit:
    """Several ways to move a step's bytes, since machines differ in which is quickest."""

    def __init__(self, grads: Sequence[Tensor], written: Columns, read_first: Sequence[Columns] = ()) -> None:
        """`read_first` has the columns of each pass that only reads, as one for a norm does."""
        # Aliases keep the memory alive, even if a contender swaps a tensor's `.data`.
        columns, *reading = (
            [[tensor.detach() for tensor in column] for column in each]
            for each in ([grads, *written], *read_first)
        )
        moved = itertools.chain(columns, columns[1:], *reading)
        self.bytes_moved = sum(tensor.nbytes for column in moved for tensor in column)
        """The memory traffic of the step."""
        filled, *first = ([[x for x in xs if x.numel()] for xs in each] for each in (columns, *reading))
        self.passes: dict[str, Call] = {"bare pass in torch": functools.partial(_in_torch, first, *filled)}
        if grads[0].is_cpu:
            jobs = [job for each in reading for job in _jobs(each, len(each))] + list(_jobs(columns, 1))
            for ahead in _PREFETCH:
                loaded = [(native.load(f"{x}#define AHEAD {ahead}{_SOURCE}"), chunks) for x, chunks in jobs]
                self.passes[f"bare pass in C, prefetch {ahead}"] = functools.partial(
                    _in_c, loaded, (columns, reading)
                )
        else:
            source = torch.empty(self.bytes_moved // 2, dtype=torch.uint8, device=grads[0].device)
            self.passes["device copy"] = functools.partial(torch.empty_like(source).copy_, source.random_())


def _jobs(columns: Columns, read: int) -> Iterator[tuple[str, np.ndarray]]:
    """The C definitions and the chunks for each mix of widths. The first `read` columns are only read."""
    chunks: dict[tuple[int, tuple[int, ...]], list[list[int]]] = defaultdict(list)

    def add(tensors: Sequence[Tensor], read: int) -> None:
        units = math.gcd(*(tensor.nbytes for tensor in tensors))
        widths = tuple(tensor.nbytes // units for tensor in tensors)
        for start in range(0, units, size := _CHUNK // max(widths)):
            places = (x.data_ptr() + start * width for x, width in zip(tensors, widths, strict=True))
            chunks[read, widths].append([min(size, units - start), *places])

    for entry in zip(*columns, strict=True):
        present = [(x, index < read) for index, x in enumerate(entry) if x.numel()]
        together = [(x, is_read) for x, is_read in present if not x.nbytes % entry[0].numel()]
        add([x for x, _ in together], sum(is_read for _, is_read in together))
        for x, is_read in present:
            if x.nbytes % entry[0].numel():  # Such as the scales of blocks.
                add([x], int(is_read))
    for (count, widths), rows in chunks.items():
        names = {"READ": count, "STREAMS": len(widths), "WIDTHS": ", ".join(map(str, widths))}
        yield "".join(f"#define {name} {x}\n" for name, x in names.items()), np.array(rows, dtype=np.int64)


def _in_torch(
    read_first: list[list[list[Tensor]]], grads: list[Tensor], params: list[Tensor], *state: list[Tensor]
) -> None:
    for column in filter(None, itertools.chain(*read_first)):
        torch._foreach_max(column)
    torch._foreach_add_(params, grads, alpha=0)
    for column in filter(None, state):
        torch._foreach_mul_(column, 1)


def _in_c(jobs: Sequence[tuple[ctypes.CDLL, np.ndarray]], keep_alive: object) -> None:
    for library, chunks in jobs:
        job = np.array([chunks.ctypes.data, len(chunks), 0, 0], dtype=np.int64)
        native.run_on_threads(library.work, job.ctypes.data, torch.get_num_threads())
