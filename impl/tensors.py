"""What code generation and the back ends need to know about a tensor's dtype and memory."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

COMPUTE_DTYPE = {
    torch.float64: torch.float64,
    torch.float32: torch.float32,
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
}
"""The arithmetic for each real dtype. Half precision is rounded once, when it is stored."""

DTYPES = (*COMPUTE_DTYPE, torch.complex128, torch.complex64, torch.complex32)

CPU = torch.device("cpu")

# A new plan asks `has_memory` a dozen times for each parameter, so these are looked up once.
_PLAIN_DISPATCH = Tensor.__torch_dispatch__
_has_storage = torch._C._has_storage
_is_functorchs = torch._C._functorch.is_functorch_wrapped_tensor


def compute_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """The arithmetic for tensors of these dtypes together."""
    return max((COMPUTE_DTYPE[dtype.to_real()] for dtype in dtypes), key=lambda dtype: dtype.itemsize)


def count_dtype() -> torch.dtype:
    """The dtype that torch.optim gives to `state["step"]`."""
    return torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32


def capturing() -> bool:
    """Whether work on the current stream is going into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def real(tensor: Tensor) -> Tensor:
    """A complex tensor steps as pairs of independent reals."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def real_shape(tensor: Tensor) -> tuple[int, ...]:
    """That of `real(tensor)`, which a DTensor cannot give."""
    return (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)


def has_memory(tensor: Tensor) -> bool:
    """Whether `data_ptr` leads to the tensor's values, which it does not for wrappers and meta tensors."""
    return (
        type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH
        and not tensor.is_meta
        and _has_storage(tensor)
        and not _is_functorchs(tensor)
    )


def is_shared(value: object) -> bool:
    """Whether it is a tensor in the CPU's memory that other processes can map, as after `share_memory_`."""
    return isinstance(value, Tensor) and value.is_cpu and has_memory(value) and bool(value.is_shared())


def extent(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def is_flat(tensors: Sequence[Tensor]) -> bool:
    """Whether one flat index finds the same element in all `tensors`, and reaches nothing else."""
    if all(map(Tensor.is_contiguous, tensors)):
        return True
    first = tensors[0]
    expected = 1
    for dim in sorted(range(first.dim()), key=first.stride):
        if first.size(dim) > 1 and any(tensor.stride(dim) != expected for tensor in tensors):
            return False
        expected *= first.size(dim)
    return True


def pieces(tensors: Sequence[Tensor], limit: int) -> Iterator[Sequence[Tensor]]:
    """Cut same-shaped tensors alike into views of at most `limit` elements, along the first one's memory."""
    first = tensors[0]
    if first.numel() <= limit or not has_memory(first):
        yield tensors
        return
    dim = max((dim for dim in range(first.dim()) if first.size(dim) > 1), key=first.stride)
    rows = max(1, limit // (first.numel() // first.size(dim)))
    for piece in zip(*(tensor.split(rows, dim) for tensor in tensors), strict=True):
        yield from pieces(piece, limit)
