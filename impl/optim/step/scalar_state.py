"""Reads and advances the numbers in parameters' state: the step count, and any scalars of the rule's own.

The state's tensors are the only copy. Every step reads them and writes them in place, as torch.optim does, so
whoever shares their memory sees each step, and each step sees what others wrote.
"""

import ctypes
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from truestep.impl.optim.step.inputs import ParamState
from truestep.impl.tensors import CPU, capturing, count_dtype, has_memory, is_shared

_LAST_COUNT = {
    **{x: 2 / torch.finfo(x).eps for x in (torch.bfloat16, torch.float16, torch.float32, torch.float64)},
    **{x: torch.iinfo(x).max for x in (torch.int16, torch.int32, torch.int64)},
}
"""The count to which a dtype can no longer add one."""

_IN_C: Mapping[torch.dtype, Any] = {
    torch.float32: ctypes.c_float,
    torch.float64: ctypes.c_double,
    torch.int32: ctypes.c_int32,
    torch.int64: ctypes.c_int64,
}


def can_stay(key: str, number: Any, device: torch.device) -> bool:
    """Whether a step on `device` can write the next value into `number`."""
    if not isinstance(number, Tensor) or number.device != device or number.numel() != 1:
        return False
    if number.is_inference() and not torch.is_inference_mode_enabled():
        return False
    if key != "step":
        return number.is_floating_point()
    if number.is_cpu:
        return 0 <= number.item() < _LAST_COUNT.get(number.dtype, 0)
    return number.dtype == torch.float64 or capturing()


def new_number(key: str, value: Any, device: torch.device) -> Tensor:
    """A tensor of its own for `value`. It has torch's dtype, unless that could keep a count from advancing.

    Nobody can tell when a count on a GPU gets that far, since a CUDA graph runs without the host.
    """
    dtype = count_dtype()
    if key == "step" and (device != CPU or float(value) >= _LAST_COUNT[dtype]):
        dtype = torch.float64
    if isinstance(value, Tensor):
        return value.reshape(()).to(device, value.dtype if value.dtype == torch.float64 else dtype, copy=True)
    if device == CPU:  # Under FakeTensorMode, only a tensor that is made this way keeps its value.
        return torch.tensor(float(value), dtype=dtype, device=CPU)
    return torch.full((), float(value), dtype=dtype, device=device)


def sharing_problem(key: str, number: Any, device: torch.device) -> str | None:
    """Why a number that cannot stay cannot be replaced either: other processes would keep the old one."""
    if not is_shared(number):
        return None
    return (
        f"its state {key!r} is in shared memory, where a step cannot advance a {number.dtype} of "
        f"{number.item():.17g}. Share a float64 tensor on {device} instead"
    )


def last_count(count: Any) -> float:
    """For a count that can stay."""
    return _LAST_COUNT.get(count.dtype, 0) if isinstance(count, Tensor) else math.inf


class Cell(Protocol):
    """One number on the host."""

    value: float


def cells(numbers: Sequence[Any]) -> list[Cell] | None:
    """The numbers through their addresses, if all have one, which is twenty times sooner than through torch.

    They may be touched only in a step that has found the tensors still in their places.
    """
    if all(type(x) is Tensor and x.dtype in _IN_C and has_memory(x) and not x.is_neg() for x in numbers):
        return [_IN_C[x.dtype].from_address(x.data_ptr()) for x in numbers]
    return None


def float_places(found: Sequence[Any]) -> list[int]:
    """The address and the size of each cell that is a floating-point number."""
    floats = (cell for cell in found if isinstance(cell, ctypes.c_float | ctypes.c_double))
    return [word for cell in floats for word in (ctypes.addressof(cell), ctypes.sizeof(cell))]


class Entry:
    """The cell of any other number, such as a Python int. It is `state[param][key]` in the step."""

    def __init__(self, number: Any, state: Mapping[Tensor, ParamState], param: Tensor, key: str) -> None:
        self._number, self._state, self._param, self._key = number, state, param, key

    @property
    def value(self) -> float:
        found: float = self._number if type(self._number) is int else self._number.item()
        return found

    @value.setter
    def value(self, new: float) -> None:
        if type(self._number) is int:
            self._state[self._param][self._key] = new
        else:
            self._number.fill_(new)


def commit_on_host(
    keys: Sequence[str], all_cells: Sequence[Sequence[Cell]], new: Sequence[Sequence[float]], which: list[int]
) -> None:
    """Each parameter has its cells, and a row of `new` for those other than the count."""
    counts_steps = "step" in keys
    if counts_steps:  # From what it is now: another process may have stepped since it was read.
        for own in all_cells:
            own[0].value += 1
    if len(keys) > counts_steps:
        for own, row in zip(all_cells, which, strict=True):
            for cell, value in zip(own[counts_steps:], new[row], strict=True):
                cell.value = value


def read_on_device(numbers: Mapping[str, list[Tensor]], lasts: Sequence[Any]) -> dict[str, Tensor] | None:
    """Each key's numbers as a float64 vector, or None if a count on the CPU is negative or its last.

    They stay on the parameters' device and are worked on there, so that the host need not wait, a CUDA graph
    can replay the step, and autograd can follow a learned option.
    """
    if "step" in numbers and numbers["step"][0].is_cpu:
        for count, last in zip(numbers["step"], lasts, strict=True):
            if not 0 <= count.item() < last:
                return None
    return {
        key: torch.stack([x.reshape(()) if x.dim() else x for x in column]).double()
        for key, column in numbers.items()
    }


def commit_on_device(
    numbers: Mapping[str, list[Tensor]],
    before: Mapping[str, Tensor],
    after: Mapping[str, Tensor],
    state: Mapping[Tensor, ParamState],
    params: Sequence[Tensor],
) -> None:
    copies: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for key, column in numbers.items():
        tracked = after[key].requires_grad
        if key == "step" and not tracked and len({x.dtype for x in column}) == 1:
            advance = after[key][0] - before[key][0]  # 1, or 0 in a step that is skipped.
            torch._foreach_add_(column, advance.to(column[0].dtype), alpha=1)
            continue
        for param, old, new in zip(params, column, after[key].unbind(), strict=True):
            if old.requires_grad or tracked:
                state[param][key] = new.clone() if tracked else new.to(count_dtype(), copy=True)
            else:
                targets, sources = copies[old.dtype]
                targets.append(old)
                sources.append(new)
    for targets, sources in copies.values():
        torch._foreach_copy_(targets, sources)
