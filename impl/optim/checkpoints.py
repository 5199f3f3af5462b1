"""Fits a checkpoint's groups and state to an optimizer, once torch has matched them with its parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from truestep.impl.optim import options
from truestep.impl.optim.step import operands, scalar_state, sharding, storage
from truestep.impl.tensors import is_shared


@dataclass(frozen=True)
class Layout:
    """The state that a parameter has once it has been stepped."""

    numbers: list[str]
    shapes: Mapping[str, tuple[int, ...]]
    """Of the tensors."""
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)
    """Of the tensors that need not start in the parameter's."""
    others: Sequence[str] = ()
    """The keys of tensors that a rule or a format may add, which are checked apart."""


def without_repeats(saved: dict[str, Any], size: int) -> dict[str, Any]:
    """A saved group that lists a parameter twice, for a group of `size` that lists it once."""
    indices = saved["params"]
    if len(indices) == size or len(set(indices)) != size:
        return saved
    first = sorted({index: place for place, index in reversed(list(enumerate(indices)))}.values())
    return saved | {key: [saved[key][i] for i in first] for key in saved.keys() & {"params", "param_names"}}


def fit_group(group: dict[str, Any], own: Mapping[str, Any], added_later: Mapping[str, Any]) -> None:
    """Keep the flags that were asked for, and fill in the options that an older torch did not save."""
    asked = options.flags(own) != options.BACKEND_FLAGS
    for name in own.keys() & options.BACKEND_FLAGS.keys():
        group[name] = own[name] if asked else group.get(name, options.BACKEND_FLAGS[name])
    if "capturable" in own:
        group["capturable"] = own["capturable"] or group.get("capturable", False)
    for name, value in added_later.items():
        group.setdefault(name, value)


def without_encoded(states: Mapping[Any, Any]) -> dict[Any, Any]:
    """For torch's part of the loading, which would convert them all to their parameters' dtypes at once."""
    return {
        key: {name: x for name, x in state.items() if not storage.is_encoded(name, x)}
        if isinstance(state, dict) and any(map(storage.is_encoded, state, state.values()))
        else state
        for key, state in states.items()
    }


def fit_state(
    state: dict[str, Any], saved: Mapping[str, Any], layout: Layout, param: Tensor, numbers_on: torch.device
) -> None:
    """Make the state's tensors copies in the parameter's layout, which is flat for the kernels.

    One in shared memory stays the same tensor, as in torch. torch has rounded `state` to the parameter's
    dtype, so whatever is kept in another comes from `saved`.
    """
    _refuse_two_formats(saved)
    for key, value in saved.items():
        if storage.is_encoded(key, value) or (key in layout.others and isinstance(value, Tensor)):
            stays = is_shared(value) and param.is_cpu
            state[key] = value if stays else value.to(param.device, copy=True).contiguous()
        if storage.is_encoded(key, value) and not value.dim() and not sharding.placement(value):
            state[key] = sharding.like(state[key], param)  # set_state_dict leaves a 0-d tensor plain.
    for key in state.keys() & layout.numbers:
        value = saved[key] if isinstance(saved.get(key), Tensor) else state[key]
        if is_shared(value) and scalar_state.can_stay(key, value, numbers_on):
            state[key] = value
        elif operands.is_number(value):
            state[key] = scalar_state.new_number(key, value, numbers_on)
    for key, shape in layout.shapes.items():
        if not isinstance(value := state.get(key), Tensor) or value.shape != shape:
            continue
        if (dtype := layout.dtypes.get(key, param.dtype)) != param.dtype:
            value = saved.get(key, value)
        if is_shared(value) and (value.dtype, value.device) == (dtype, param.device):
            state[key] = value
        elif value.is_complex() == param.is_complex():
            fresh = torch.empty_like(param if shape == param.shape else state[key], dtype=dtype)
            state[key] = fresh.copy_(value.to_dense())


def _refuse_two_formats(saved: Mapping[str, Any]) -> None:
    """`set_state_dict` merges a full checkpoint into the optimizer's own state, and may show the keys that it
    adds to one rank only. Whichever tensor were taken, some rank could go on with the wrong one."""
    for key, value in saved.items():
        if isinstance(value, Tensor) and storage.is_coded(saved, key):
            raise ValueError(
                f"The checkpoint has the state {key!r} both in 8 bits and not, as set_state_dict leaves it "
                "with full_state_dict=True if the optimizer has another state_format than the checkpoint. "
                "Build the optimizer with the checkpoint's, load, and then set state_format in its groups."
            )
