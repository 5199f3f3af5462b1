"""Bare passes over a step's own tensors. The quickest is this machine's streaming limit for that step.

The tensors must be dense. Each pass reads the gradients, reads and writes back everything else, and changes
no value. None shares code with the kernels, since a slow kernel generator would then look perfect.
"""

import ctypes
import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from truestep.bench.measure.timing import Call
from truestep.impl.runtime import native

_CHUNK = 1 << 18
"""Bytes of each tensor that a thread takes at a time."""
_PREFETCH = (0, 256, 2048)
"""Bytes ahead."""

_SOURCE = """
#include <stdint.h>
typedef uint8_t Line __attribute__((vector_size(32), aligned(1), may_alias));
typedef struct { int64_t bytes; uint8_t *read, *written[WRITTEN]; } Chunk;
typedef struct { const Chunk *chunks; int64_t count, next, zero; } Job;

void work(Job *job) {
    const uint8_t zero = job->zero;
    for (int64_t k; (k = __atomic_fetch_add(&job->next, 1, __ATOMIC_RELAXED)) < job->count;) {
        const Chunk chunk = job->chunks[k];
        int64_t i = 0;
        for (; i + 64 <= chunk.bytes; i += 64) {
            if (AHEAD) __builtin_prefetch(chunk.read + i + AHEAD);
            const Line *read = (const Line *)(chunk.read + i);
            const Line low = read[0] & zero, high = read[1] & zero;
            for (int s = 0; s < WRITTEN; s++) {
                if (AHEAD) __builtin_prefetch(chunk.written[s] + i + AHEAD, 1);
                Line *line = (Line *)(chunk.written[s] + i);
                line[0] ^= low;
                line[1] ^= high;
            }
        }
        for (; i < chunk.bytes; i++)
            for (int s = 0; s < WRITTEN; s++) chunk.written[s][i] ^= chunk.read[i] & zero;
    }
}
"""


class StreamingLimit:
    """Several ways to move a step's bytes, since machines differ in which is quickest."""

    def __init__(self, grads: Sequence[Tensor], written: Sequence[Sequence[Tensor]]) -> None:
        self.bytes_moved = sum(grad.nbytes for grad in grads) * (1 + 2 * len(written))
        """The least memory traffic of the step."""
        # Aliases keep the memory alive, even if a contender swaps a tensor's `.data`.
        columns = [[tensor.detach() for tensor in column] for column in (grads, *written)]
        self.passes: dict[str, Call] = {"bare pass in torch": functools.partial(_in_torch, *columns)}
        if grads[0].is_cpu:
            chunks = np.array(
                [
                    [min(_CHUNK, entry[0].nbytes - start), *(tensor.data_ptr() + start for tensor in entry)]
                    for entry in zip(*columns, strict=True)
                    for start in range(0, entry[0].nbytes, _CHUNK)
                ],
                dtype=np.int64,
            )
            for ahead in _PREFETCH:
                library = native.load(f"#define WRITTEN {len(written)}\n#define AHEAD {ahead}{_SOURCE}")
                self.passes[f"bare pass in C, prefetch {ahead}"] = functools.partial(
                    _in_c, library, chunks, columns
                )
        else:
            source = torch.empty(self.bytes_moved // 2, dtype=torch.uint8, device=grads[0].device)
            self.passes["device copy"] = functools.partial(torch.empty_like(source).copy_, source.random_())


def _in_torch(grads: list[Tensor], params: list[Tensor], *state: list[Tensor]) -> None:
    torch._foreach_add_(params, grads, alpha=0)
    for column in state:
        torch._foreach_mul_(column, 1)


def _in_c(library: ctypes.CDLL, chunks: np.ndarray, keep_alive: object) -> None:
    job = np.array([chunks.ctypes.data, len(chunks), 0, 0], dtype=np.int64)
    native.run_on_threads(library.work, job.ctypes.data, torch.get_num_threads())
