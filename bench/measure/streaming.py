"""Bare passes over a step's own tensors. The quickest is this machine's streaming limit for that step.

Each reads the gradients, reads and writes back everything else, and changes no value. None shares code
with the kernels, since a slow kernel generator would then look perfect.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from truestep.impl.runtime import native

_PART = 1 << 18
"""Bytes of each tensor that a thread takes at a time."""

_SOURCE = """
#include <stdint.h>
typedef uint8_t Line __attribute__((vector_size(32), aligned(1), may_alias));
typedef struct { int64_t bytes; uint8_t *read, *written[WRITTEN]; } Part;
typedef struct { const Part *parts; int64_t count, next, zero; } Job;

void work(Job *job) {
    const uint8_t zero = job->zero;
    for (int64_t k; (k = __atomic_fetch_add(&job->next, 1, __ATOMIC_RELAXED)) < job->count;) {
        const Part part = job->parts[k];
        int64_t i = 0;
        for (; i + 64 <= part.bytes; i += 64) {
            if (AHEAD) __builtin_prefetch(part.read + i + AHEAD);
            const Line *read = (const Line *)(part.read + i);
            const Line low = read[0] & zero, high = read[1] & zero;
            for (int s = 0; s < WRITTEN; s++) {
                if (AHEAD) __builtin_prefetch(part.written[s] + i + AHEAD, 1);
                Line *line = (Line *)(part.written[s] + i);
                line[0] ^= low;
                line[1] ^= high;
            }
        }
        for (; i < part.bytes; i++)
            for (int s = 0; s < WRITTEN; s++) part.written[s][i] ^= part.read[i] & zero;
    }
}
"""


def bytes_moved(grads: Sequence[Tensor], written: Sequence[Sequence[Tensor]]) -> int:
    """The least memory traffic of a step."""
    return sum(grad.nbytes for grad in grads) * (1 + 2 * len(written))


def bare_passes(
    grads: Sequence[Tensor], written: Sequence[Sequence[Tensor]]
) -> dict[str, Callable[[], object]]:
    """Several ways to move the bytes, since machines differ in which is quickest. Tensors must be dense."""
    # Aliases keep the memory alive, even if a contender swaps a tensor's `.data`.
    grads, *written = ([tensor.detach() for tensor in column] for column in (grads, *written))

    @torch.no_grad()
    def with_torch() -> None:
        torch._foreach_add_(list(written[0]), list(grads), alpha=0)
        for column in written[1:]:
            torch._foreach_mul_(list(column), 1)

    passes: dict[str, Callable[[], object]] = {"torch": with_torch}
    if grads[0].is_cpu:
        parts = np.array(
            [
                [min(_PART, entry[0].nbytes - start), *(tensor.data_ptr() + start for tensor in entry)]
                for entry in zip(grads, *written, strict=True)
                for start in range(0, entry[0].nbytes, _PART)
            ],
            dtype=np.int64,
        )
        for name, ahead in (("C", 0), ("C with near prefetch", 256), ("C with prefetch", 2048)):
            library = native.load(f"#define WRITTEN {len(written)}\n#define AHEAD {ahead}{_SOURCE}")
            passes[name] = functools.partial(_in_c, library, parts, (grads, written))
    else:
        source = torch.empty(bytes_moved(grads, written) // 2, dtype=torch.uint8, device=grads[0].device)
        passes["device copy"] = functools.partial(torch.empty_like(source).copy_, source.random_())
    return passes


def _in_c(library: ctypes.CDLL, parts: np.ndarray, keep_alive: object) -> None:
    job = np.array([parts.ctypes.data, len(parts), 0, 0], dtype=np.int64)
    native.run_on_threads(library.work, job.ctypes.data, torch.get_num_threads())
