"""Asks Linux for huge pages under a table. With small ones, nearly every looked-up row misses the TLB."""

import ctypes
import sys

from torch import Tensor

_HUGE = 2 << 20
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25


def prefer_huge(tensor: Tensor, *, filled: bool = False) -> Tensor:
    """Only advice: where it is refused, the table works as it is. Filled memory has to be moved to them."""
    if sys.platform == "linux" and tensor.is_cpu and type(tensor) is Tensor and tensor.is_contiguous():
        start = -(-tensor.data_ptr() // _HUGE) * _HUGE
        size = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE * _HUGE
        for advice in (_MADV_HUGEPAGE, _MADV_COLLAPSE)[: (size > 0) * (1 + filled)]:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)
    return tensor
