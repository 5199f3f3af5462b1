"""Refuses the tensors that no back end could step, before anything has changed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.impl.tensors import DTYPES, extent, has_memory


def param_problem(param: Tensor) -> str | None:
    if param.dtype not in DTYPES:
        return f"it is {param.dtype}. Use float64, float32, float16, bfloat16 or a complex dtype"
    if param.layout != torch.strided or param.is_nested:
        return "it is not a dense tensor. Convert it with .to_dense()"
    return write_problem("it", param)


def grad_problem(param: Tensor, grad: Tensor, *, sparse: bool = False) -> str | None:
    """`sparse` is whether the optimizer takes sparse gradients."""
    if grad.layout != torch.strided and not (sparse and grad.is_sparse):
        return (
            f"this optimizer does not support sparse gradients{f' in {grad.layout}' * sparse}. Build the "
            "embedding with sparse=False, or set .grad = .grad.to_dense()"
        )
    return _mismatch("its gradient", grad, param) or _memory_problem("its gradient", grad)


def state_problem(
    param: Tensor,
    state: Mapping[str, Any],
    numbers: Sequence[str],
    tensors: Sequence[str],
    shapes: Mapping[str, tuple[int, ...]] | None = None,
    elsewhere: Sequence[str] = (),
) -> str | None:
    """What is wrong with these entries, which must be there either all or not at all.

    A tensor has the parameter's shape, unless `shapes` gives another. Of the keys that are checked
    `elsewhere`, those among `tensors` are there under other names, and the rest must only be there.
    """
    keys = dict.fromkeys([*numbers, *tensors, *elsewhere])
    missing = [key for key in keys if key not in state and not (key in elsewhere and key in tensors)]
    if len(missing) == len(keys):
        return None
    if missing:
        return (
            f"its state has no {missing[0]!r}. Use the options that the state was made with, "
            "or clear this parameter's state"
        )
    for key in numbers:
        if not is_number(state[key], 0 if key == "step" else -math.inf):
            return (
                f"its state {key!r} is {state[key]!r}. It must be one number{', 0 or more' * (key == 'step')}"
            )
    for key in (key for key in tensors if key not in elsewhere):
        what, value = f"its state {key!r}", state[key]
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return f"{what} is not a dense tensor. Convert it, or clear this parameter's state"
        if problem := _mismatch(what, value, param, (shapes or {}).get(key)) or write_problem(what, value):
            return problem
    return None


def is_number(value: Any, least: float = -math.inf) -> bool:
    try:
        if isinstance(value, Tensor):
            if not value.is_cpu:  # Reading it would wait for the device.
                return value.numel() == 1
            value = value.item()
        return math.isfinite(number := float(value)) and number >= least
    except (TypeError, ValueError, RuntimeError):
        return False


def _mismatch(what: str, tensor: Tensor, param: Tensor, shape: tuple[int, ...] | None = None) -> str | None:
    if tensor.shape != (wanted := param.shape if shape is None else shape):
        return (
            f"{what} has shape {tuple(tensor.shape)}, where the parameter needs {tuple(wanted)}. "
            "Check that it was made for this model"
        )
    # Another precision will do, as in torch: the step computes in the widest, and each tensor keeps its own.
    dtype = tensor.dtype
    alike = dtype is param.dtype or (dtype in DTYPES and dtype.is_complex == param.dtype.is_complex)
    if not alike or tensor.device != param.device:
        return (
            f"{what} is {tensor.dtype} on {tensor.device}, but the parameter is {param.dtype} on "
            f"{param.device}. Convert it, or convert the model before building the optimizer"
        )
    return None


def write_problem(what: str, tensor: Tensor) -> str | None:
    if tensor.is_conj() or tensor.is_neg():
        return f"{what} is a lazily conjugated or negated view. Pass a .clone() of it"
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return f"{what} was made in inference mode, so it cannot be updated outside. Pass a .clone() of it"
    if not (torch.is_inference_mode_enabled() or _has_version(tensor)):
        return f"{what} was made in inference mode, and new .data does not change that. Make a new tensor"
    if not tensor.is_contiguous() and _shares_elements(tensor):
        return f"{what} has elements that share memory, as after .expand(). Pass a .clone() of it"
    return _memory_problem(what, tensor)


def _has_version(tensor: Tensor) -> bool:
    """Advancing a version that is missing throws, which from C would end the process."""
    try:
        return tensor._version >= 0
    except RuntimeError:
        return False


def _shares_elements(tensor: Tensor) -> bool:
    dims = sorted(
        (stride, size) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1
    )
    reach = 0
    for stride, size in dims:
        if stride <= reach:  # The dimensions interleave, as after .unfold(): only counting can tell.
            offsets = torch.arange(extent(tensor) // tensor.itemsize, device="cpu")
            return bool(offsets.as_strided(tensor.shape, tensor.stride()).unique().numel() < tensor.numel())
        reach += stride * (size - 1)
    return False


def _memory_problem(what: str, tensor: Tensor) -> str | None:
    if has_memory(tensor) and (needed := extent(tensor)):
        if offset := tensor.storage_offset():
            needed += int(offset) * tensor.itemsize
        if tensor.untyped_storage().nbytes() < needed:
            return f"the memory of {what} has been freed or shrunk. Restore it before the step"
    return None
