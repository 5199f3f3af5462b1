"""Which memory a kernel may touch."""

import bisect
import gc
import itertools
import weakref
from typing import Any, TypeAlias

import torch
from torch import Tensor

from truestep.verify.ptx.errors import NotEmulated

Extent: TypeAlias = tuple[int, int]
"""The address of the first byte, and the one after the last."""


def extent(argument: Any) -> Extent:
    """From a tensor's first element to its last, so that of a view is not the whole buffer's."""
    start = argument.data_ptr()
    tensor = argument if isinstance(argument, Tensor) else argument.base  # As `triton.reinterpret` gives.
    if not (tensor.is_cpu or tensor.is_meta):
        raise NotEmulated(f"a kernel that is given a tensor on {tensor.device.type} cannot be emulated")
    if tensor.numel() and (tensor.is_meta or not start):
        raise TypeError(f"A kernel is given a {type(tensor).__name__}, which has no memory of its own.")
    if tensor.is_contiguous() or not tensor.numel():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


class LiveStorages:
    """Finds the storage that has an address. This is for kernels that read addresses from a table."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        """Sorted."""
        self._storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def find(self, address: int) -> Extent:
        """An empty extent if there is none. New tensors are among the collector's youngest objects."""
        for generation in range(3):
            if found := self._known(address):
                return found
            self._collect(generation)
        return self._known(address) or (0, 0)

    def _known(self, address: int) -> Extent | None:
        """This forgets the storages that it finds to be freed or moved."""
        while at := bisect.bisect_right(self._starts, address):
            start = self._starts[at - 1]
            storage = self._storages[start]()
            if storage is not None and storage.data_ptr() == start:
                return (start, end) if address < (end := start + storage.nbytes()) else None
            del self._starts[at - 1], self._storages[start]
        return None

    def _collect(self, generation: int) -> None:
        # Not isinstance, which would run the code of proxies.
        objects = gc.get_objects(generation)
        kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, Tensor)}
        tensors = itertools.compress(objects, map(kinds.__contains__, map(type, objects)))
        with torch._C.DisableTorchFunction():
            storages = [x.untyped_storage() for x in tensors if _has_host_memory(x)]
        for storage in sorted(storages, key=lambda x: x.nbytes()):
            if start := storage.data_ptr():
                if start not in self._storages:
                    bisect.insort(self._starts, start)
                self._storages[start] = weakref.ref(storage)


def _has_host_memory(tensor: Tensor) -> bool:
    keys = torch._C._dispatch_keys(tensor)
    wrappers = (torch._C.DispatchKey.Python, torch._C.DispatchKey.Functionalize)
    is_plain = keys.has(torch._C.DispatchKey.CPU) and not any(map(keys.has, wrappers))
    # The `.data` of a wrapper subclass looks plain, but its storage has no address.
    address = torch._C._data_address  # type: ignore[attr-defined]
    return is_plain and torch._C._has_storage(tensor) and bool(address(tensor))
