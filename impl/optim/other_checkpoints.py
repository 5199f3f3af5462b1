"""Reads the checkpoints of the packages that people use for the optimizers that torch.optim lacks.

Most keep one count for a group, where each parameter here has its own. A checkpoint that needs an option
or a tensor that the class lacks is refused, since its run would go on with other steps.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer

from truestep.impl.optim.base import RuleOptimizer
from truestep.impl.optim.checked_optimizer import Group
from truestep.impl.optim.step.inputs import ParamState


class OtherPackages(NamedTuple):
    fixed: dict[str, Any]
    """Their options that the class lacks, each with the value at which it takes the same steps, or None
    if there is no such value."""
    translate: Callable[[Group, list[ParamState]], None]
    """Changes a group, and those of its parameters' states that are not empty, into the class's."""


class ReadsOtherCheckpoints(RuleOptimizer):
    _other_packages: ClassVar[OtherPackages]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self.register_load_state_dict_pre_hook(self._translated):  # It runs after the user's hooks.
            super().load_state_dict(state_dict)

    def _translated(self, optimizer: Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        groups, states = [dict(group) for group in checkpoint["param_groups"]], dict(checkpoint["state"])
        for index, (group, own) in enumerate(zip(groups, self.param_groups, strict=False)):
            # Every group saved here has "fused". So has torch's AdamW's, which also has "amsgrad".
            if "fused" in group and ("amsgrad" in own or "amsgrad" not in group):
                continue
            if not self._has_own_options(own):
                continue
            self._refuse_other_options(index, group, own)
            copies = {key: dict(states[key]) for key in group["params"] if states.get(key)}
            self._other_packages.translate(group, [*copies.values()])
            for name in (_ANY_ADAM | self._other_packages.fixed).keys() - own.keys():
                group.pop(name, None)
            self._refuse_other_state(copies, own)
            states |= copies
        return {**checkpoint, "param_groups": groups, "state": states}

    def _refuse_other_options(self, index: int, group: Group, own: Group) -> None:
        for name, value in (_ANY_ADAM | self._other_packages.fixed).items():
            if name not in group or name in own or (name in _OF_DECAY and not group.get("weight_decay")):
                continue
            if (group[name] or False) != value:
                raise ValueError(
                    f"The checkpoint has {name}={group[name]!r}, which {type(self).__name__} does not "
                    "support, so the run would go on with other steps. To load it anyway, delete "
                    f'checkpoint["param_groups"][{index}][{name!r}].'
                )

    def _refuse_other_state(self, states: Mapping[Any, ParamState], own: Group) -> None:
        program = self._first_program(self._read_options(own, checked=False))
        known = {"step", *program.state_keys, *program.numbers}
        for key, state in states.items():
            if other := [name for name, value in state.items() if name not in known and value is not None]:
                raise ValueError(
                    f"The checkpoint's state has {other[0]!r}, which {type(self).__name__} does not keep, so "
                    f'it is from an optimizer that takes other steps. See checkpoint["state"][{key!r}].'
                )


_ANY_ADAM: dict[str, Any] = {
    **dict.fromkeys(["amsgrad", "caution", "cautious", "clipping_threshold"], False),
    **dict.fromkeys(["corrected_weight_decay", "decouple_lr", "fixed_decay"], False),
    **dict.fromkeys(["decoupled_weight_decay", "weight_decouple"], True),
}
_OF_DECAY = {
    *("corrected_weight_decay", "decay_at_y", "decouple_lr", "decoupled_decay", "decoupled_weight_decay"),
    *("fixed_decay", "weight_decouple"),
}
"""The options that make no difference to a group without weight decay."""

_BITSANDBYTES_TENSORS, _BITSANDBYTES_BLOCK = "__bnb_optimizer_quant_state__", 256


def _share_out(group: Group, states: list[ParamState], name: str, key: str) -> None:
    """Move a number from the group into each state that has none."""
    if (value := group.pop(name, None)) is not None:
        for state in states:
            state.setdefault(
                key, float(value) if key == "step" else torch.tensor(float(value), dtype=torch.float64)
            )


def _adam(group: Group, states: list[ParamState]) -> None:
    """timm's Lamb and AdamWLegacy."""
    _share_out(group, states, "step", "step")
    group.pop("max_lr_snapshot", None)


def _stable_adamw(group: Group, states: list[ParamState]) -> None:
    """optimi's and pytorch-optimizer's, and AdamW's, whose averages still have their bias."""
    if "beta1" in group:
        group["betas"] = group.pop("beta1"), group.pop("beta2")
    _adam(group, states)
    for state in states:
        for key, beta in zip(("exp_avg", "exp_avg_sq"), group.get("betas", ()), strict=False):
            if "amsgrad" in group and key in state and state.get("step"):
                state[key] = state[key] / (1 - float(beta) ** float(state["step"]))
        # What it holds is under half the parameter's spacing, and the parameter may not be loaded yet.
        if isinstance(dropped := state.pop("kahan_comp", None), Tensor) and dropped.is_floating_point():
            group["rounding"] = "kahan"
        for key in ("eps_sq", "mean_square", "group"):
            state.pop(key, None)
    for name in ("setup", "triton", "kahan_sum", "gradient_release", "max_lr"):
        group.pop(name, None)


def _ademamix(group: Group, states: list[ParamState]) -> None:
    """bitsandbytes', in 32 or 8 bits, and pytorch-optimizer's."""
    if "t_alpha_beta3" in group:
        group["t_alpha"] = group["t_beta3"] = group.pop("t_alpha_beta3")
    _adam(group, states)
    for state in states:
        state |= state.pop(_BITSANDBYTES_TENSORS, {})
        if "t_alpha" in group and "state1" in state:
            state["exp_avg"], state["exp_avg_slow"] = _dequantized(state, 1).unbind()
            state["exp_avg_sq"] = _dequantized(state, 2)


def _dequantized(state: ParamState, number: int) -> Tensor:
    codes, table, scales = (state.pop(f"{name}{number}", None) for name in ("state", "qmap", "absmax"))
    values: Tensor = codes
    if table is not None:
        values = table[codes.int()].reshape(*scales.shape[:-1], -1)
        values = values * scales.repeat_interleave(_BITSANDBYTES_BLOCK, -1)[..., : values.shape[-1]]
    return values.reshape(codes.shape)


def _schedule_free_adamw(group: Group, states: list[ParamState]) -> None:
    """schedulefree's AdamWScheduleFree."""
    if "k" in group:
        for name, key in [("k", "step"), ("lr_max", "lr_max"), ("weight_sum", "weight_sum")]:
            _share_out(group, states, name, key)
    group.pop("scheduled_lr", None)


ADEMAMIX = OtherPackages({"stable_adamw": False}, _ademamix)
CAUTIOUS_ADAMW = OtherPackages({"caution": True, "cautious": True, "kahan_sum": False}, _adam)
LAMB = OtherPackages(
    {
        **dict.fromkeys(["bias_correction", "grad_averaging"], True),
        **dict.fromkeys(["decoupled_decay", "weight_decouple", "rectify", "adam", "adanorm"], False),
    },
    _adam,
)
SCHEDULE_FREE_ADAMW = OtherPackages(
    {"decay_at_y": True, "inner_momentum": False, "silent_sgd_phase": None}, _schedule_free_adamw
)
STABLE_ADAMW = OtherPackages({}, _stable_adamw)
