"""Reads the addresses and layouts of a whole list of tensors in one native call.

Asking each tensor from Python costs more than stepping it, if it is small. This goes through DLPack's C
exchange API, the stable way in which torch describes a tensor to C.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from truestep.impl.errors import KernelUnavailable
from truestep.impl.runtime import native

_SOURCE = """
#include <stdint.h>

/* DLTensor and DLPackExchangeAPI, as major version 1 of DLPack lays them out. */
typedef struct {
    char *data;
    int32_t device_type, device_id, ndim, dtype;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} Tensor;
typedef struct {
    uint32_t major, minor;
    void *unused[4];
    int (*view)(void *object, Tensor *out);
} Api;

/* Returns the number of words written, or -1 if they do not fit or torch has raised. */
int64_t describe(const Api *api, void *(*item)(void *, intptr_t), void *list, int64_t count, int64_t layouts,
                 int64_t *out, int64_t capacity) {
    int64_t used = 0;
    for (int64_t i = 0; i < count; i++) {
        Tensor t;
        if (api->view(item(list, i), &t) || used + 1 + layouts * (4 + 2 * t.ndim) > capacity) return -1;
        out[used++] = (int64_t)(t.data + t.byte_offset);
        if (!layouts) continue;
        out[used++] = t.device_type, out[used++] = t.device_id, out[used++] = t.dtype, out[used++] = t.ndim;
        for (int d = 0; d < t.ndim; d++) out[used++] = t.shape[d], out[used++] = t.strides[d];
    }
    return used;
}
"""


class Reader:
    """Its methods must be given nothing but tensors."""

    def __init__(self) -> None:
        self._describe = _bind(native.load(_SOURCE))

    def addresses(self, tensors: Sequence[Tensor]) -> NDArray[np.int64]:
        return np.frombuffer(self._read(tensors, False, len(tensors)), np.int64)

    def layouts(self, tensors: Sequence[Tensor], size: int | None = None) -> bytearray:
        """Every address, device, dtype, shape and stride. Empty if that takes more than `size` bytes."""
        words = sum(5 + 2 * tensor.dim() for tensor in tensors) if size is None else size // 8
        return self._read(tensors, True, words)

    def _read(self, tensors: Sequence[Tensor], layouts: bool, words: int) -> bytearray:
        out = bytearray(8 * words)
        items = tensors if isinstance(tensors, list) else list(tensors)
        used = self._describe(items, len(items), layouts, ctypes.byref(ctypes.c_char.from_buffer(out)), words)
        return out if used == words else bytearray()


@functools.cache
def _bind(library: ctypes.CDLL) -> Callable[..., Any]:
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    unwrap = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    capsule = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    api = capsule and unwrap(capsule, b"dlpack_exchange_api")
    if not api or ctypes.c_uint32.from_address(api).value != 1:
        raise KernelUnavailable(
            "Fused kernels need version 1 of DLPack's C exchange API, which this torch lacks. "
            "Use torch 2.11 to 2.14, or leave out fused=True."
        )
    # PYFUNCTYPE keeps the GIL, and raises whatever exception torch has set.
    signature = ctypes.PYFUNCTYPE(
        integer, pointer, pointer, ctypes.py_object, integer, integer, pointer, integer
    )
    return functools.partial(signature(("describe", library)), api, ctypes.pythonapi.PyList_GetItem)
