"""The optimizers, with torch.optim's arguments, defaults and state keys. Their arithmetic is in rules.py.

All take `foreach`, `fused` and `differentiable`, which `choose_backend` turns into a back end.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.impl.optim import options, rules
from truestep.impl.optim.base import RuleOptimizer
from truestep.impl.optim.counters import count_dtype
from truestep.impl.optim.plan import initial_state


class Adadelta(RuleOptimizer):
    """As `torch.optim.Adadelta`, and with `fused`. State: step, square_avg, acc_delta."""

    _rule = rules.adadelta

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, _defaults(locals()))


class Adagrad(RuleOptimizer):
    """As `torch.optim.Adagrad`, but a group's own initial_accumulator_value counts. State: step, sum."""

    _rule = rules.adagrad

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, _defaults(locals()))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group and its state, which torch's Adagrad expects to find in a checkpoint."""
        super().add_param_group(param_group)
        program, values = self._first_program(param_group), options.read(param_group, self.defaults)
        for param in param_group["params"]:
            if param.is_floating_point() or param.is_complex():
                count = torch.zeros((), dtype=count_dtype(), device="cpu")
                self.state[param] = {"step": count, **initial_state(program, param, values)}

    def share_memory(self) -> None:
        """Move the accumulators to shared memory."""
        for state in self.state.values():
            state["sum"].share_memory_()


class Adam(RuleOptimizer):
    """As `torch.optim.Adam`. State: step, exp_avg, exp_avg_sq, and with amsgrad max_exp_avg_sq."""

    _rule = rules.adam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(params, _defaults(locals()))


class AdamW(Adam):
    """As `torch.optim.AdamW`: Adam with decoupled weight decay."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, **_defaults(locals()), decoupled_weight_decay=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # Older checkpoints lack the key, and Adam's have it False.
            group["decoupled_weight_decay"] = True


class SGD(RuleOptimizer):
    """As `torch.optim.SGD`, for dense gradients. State, with momentum: momentum_buffer."""

    _rule = rules.sgd
    _counts_steps = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, _defaults(locals()))

    def _check_group(self, group: Mapping[str, Any]) -> None:
        super()._check_group(group)
        if group["nesterov"] and (group["momentum"] <= 0 or group["dampening"] != 0):
            raise ValueError(
                "Nesterov momentum requires a momentum and zero dampening, but momentum is "
                f"{group['momentum']} and dampening is {group['dampening']}. Change them, or drop nesterov."
            )


def _defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's options, from its `locals()`."""
    return {name: value for name, value in arguments.items() if name not in ("self", "params", "__class__")}
