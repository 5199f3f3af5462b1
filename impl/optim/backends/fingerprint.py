"""Quick ways to tell that a list holds tensors like an earlier one's. None keeps a tensor alive."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from truestep.impl.runtime import dlpack
from truestep.impl.tensors import has_memory


class Fingerprint:
    """Type, dispatch keys, dtype, device, sizes and strides, which torch's guards compare in one call."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._guards = None
        if all(map(has_memory, tensors)):
            self._guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def fits(self, tensors: Sequence[Any]) -> bool:
        """`tensors` must be as many as the original ones, and may be anything."""
        return self._guards is not None and bool(self._guards.check(*tensors))


class PlacedFingerprint(Fingerprint):
    """Those, and the addresses."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__(tensors)
        self._places = self._guards and self._places_of(tensors)

    def fits(self, tensors: Sequence[Any]) -> bool:
        return super().fits(tensors) and self._places == self._places_of(tensors)

    def _places_of(self, tensors: Sequence[Tensor]) -> list[int]:
        return list(map(Tensor.data_ptr, tensors))


class MovableFingerprint(PlacedFingerprint):
    """Any addresses will do, but the memory must not have been freed."""

    def _places_of(self, tensors: Sequence[Tensor]) -> list[int]:
        return list(map(bool, map(Tensor.data_ptr, tensors)))


class SparseFingerprint(Fingerprint):
    """For sparse gradients, whose number of entries may change."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._kinds = [(x.layout, x.shape, x.dtype, x.device) for x in tensors]

    def fits(self, tensors: Sequence[Any]) -> bool:
        return SparseFingerprint(tensors)._kinds == self._kinds


class NativeFingerprint(Fingerprint):
    """Layouts and addresses, several times sooner, for back ends that have a C compiler anyway."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._reader = dlpack.Reader()
        self._types = list(map(type, tensors))
        self._layouts = self._reader.layouts(tensors)

    def fits(self, tensors: Sequence[Any]) -> bool:
        if list(map(type, tensors)) != self._types:
            return False
        try:
            return self._reader.layouts(tensors, len(self._layouts)) == self._layouts
        except (RuntimeError, BufferError):  # Now sparse, or otherwise without memory.
            return False
