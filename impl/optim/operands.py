"""Refuses the tensors that no back end could step, before anything has changed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.impl.optim.tensors import DTYPES, extent, has_memory


def param_problem(param: Tensor) -> str | None:
    if param.dtype not in DTYPES:
        return f"it is {param.dtype}. Use float64, float32, float16, bfloat16 or a complex dtype"
    if param.layout != torch.strided or param.is_nested:
        return "it is not a dense tensor. Convert it with .to_dense()"
    return _write_problem("it", param)


def grad_problem(param: Tensor, grad: Tensor) -> str | None:
    if grad.layout != torch.strided:
        return (
            "this optimizer does not support sparse gradients. Build the embedding with sparse=False, "
            "or set .grad = .grad.to_dense()"
        )
    return _mismatch("its gradient", grad, param) or _memory_problem("its gradient", grad)


def state_problem(param: Tensor, state: Mapping[str, Any], keys: Sequence[str]) -> str | None:
    """What is wrong with the entries under `keys`, which must be there either all or not at all."""
    missing = [key for key in keys if key not in state]
    if len(missing) == len(keys):
        return None
    if missing:
        return (
            f"its state has no {missing[0]!r}. Use the options that the state was made with, "
            "or clear this parameter's state"
        )
    for key in keys:
        what, value = f"its state {key!r}", state[key]
        if key == "step":
            if not _is_count(value):
                return f"{what} is {value!r}. It must be one number, 0 or more"
        elif not isinstance(value, Tensor) or value.layout != torch.strided:
            return f"{what} is not a dense tensor. Convert it, or clear this parameter's state"
        elif problem := _mismatch(what, value, param) or _write_problem(what, value):
            return problem
    return None


def _is_count(value: Any) -> bool:
    try:
        return 0 <= float(value) < math.inf
    except (TypeError, ValueError, RuntimeError):
        return False


def _mismatch(what: str, tensor: Tensor, param: Tensor) -> str | None:
    if tensor.shape != param.shape:
        return (
            f"{what} has shape {tuple(tensor.shape)}, not the parameter's {tuple(param.shape)}. "
            "Check that it was made for this model"
        )
    if tensor.dtype != param.dtype or tensor.device != param.device:
        return (
            f"{what} is {tensor.dtype} on {tensor.device}, but the parameter is {param.dtype} on "
            f"{param.device}. Convert it, or convert the model before building the optimizer"
        )
    return None


def _write_problem(what: str, tensor: Tensor) -> str | None:
    if tensor.is_conj() or tensor.is_neg():
        return f"{what} is a lazily conjugated or negated view. Pass a .clone() of it"
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return f"{what} was made in inference mode, so it cannot be updated outside. Pass a .clone() of it"
    if not tensor.is_contiguous() and _shares_elements(tensor):
        return f"{what} has elements that share memory, as after .expand(). Pass a .clone() of it"
    return _memory_problem(what, tensor)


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
    if has_memory(tensor) and tensor.numel():
        needed = int(tensor.storage_offset()) * tensor.itemsize + extent(tensor)
        if tensor.untyped_storage().nbytes() < needed:
            return f"the memory of {what} has been freed or shrunk. Restore it before the step"
    return None
