"""The optimizers, with torch.optim's arguments, defaults and state keys. Their arithmetic is in rules.py.

All take `foreach`, `fused` and `differentiable`, which `choose_backend` turns into a back end.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.impl.compiler.program import codes_and_scales
from truestep.impl.optim import options, rules
from truestep.impl.optim.base import RuleOptimizer, with_own_options
from truestep.impl.optim.checked_optimizer import defaults_from
from truestep.impl.optim.step.member import initial_state
from truestep.impl.optim.step.scalar_state import new_number
from truestep.impl.tensors import CPU


@with_own_options
class Adadelta(RuleOptimizer, torch.optim.Adadelta):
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
        state_format: str | None = None,
        rounding: str = "nearest",
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, defaults_from(locals()))


@with_own_options
class Adagrad(RuleOptimizer, torch.optim.Adagrad):
    """As `torch.optim.Adagrad`, but a group's own initial_accumulator_value counts. State: step, sum."""

    _rule = rules.adagrad
    _takes_sparse = True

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
        state_format: str | None = None,
        rounding: str = "nearest",
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, defaults_from(locals()))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group and its state, which torch's Adagrad expects to find in a checkpoint."""
        super().add_param_group(param_group)
        if not self._has_own_options(param_group):
            return
        values = self._read_options(param_group)
        program, stored_as = self._first_program(values), self._checked_storage(param_group, values)
        for param in param_group["params"]:
            if (param.is_floating_point() or param.is_complex()) and not self.state.get(param):
                count = new_number("step", 0, CPU)
                self.state[param] = {"step": count, **initial_state(program, param, values, {}, stored_as)}

    def share_memory(self) -> None:
        """Move the accumulators to shared memory."""
        for state in self.state.values():
            for key in state.keys() & {"sum", *codes_and_scales("sum")}:
                state[key].share_memory_()

    def _skips_zero_gradients(self, values: Mapping[str, Any]) -> bool:
        return options.are_off(values, "weight_decay")


@with_own_options
class Adam(RuleOptimizer, torch.optim.Adam):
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
        state_format: str | None = None,
        rounding: str = "nearest",
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, defaults_from(locals()))


class AdamW(Adam, torch.optim.AdamW):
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
        state_format: str | None = None,
        rounding: str = "nearest",
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, **defaults_from(locals()), decoupled_weight_decay=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # Older checkpoints lack the key, and Adam's have it False.
            group["decoupled_weight_decay"] = True


@with_own_options
class Adamax(RuleOptimizer, torch.optim.Adamax):
    """As `torch.optim.Adamax`, and with `fused`. State: step, exp_avg, exp_inf."""

    _rule = rules.adamax

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        fused: bool | None = None,
        state_format: str | None = None,
        rounding: str = "nearest",
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, defaults_from(locals()))


@with_own_options
class ASGD(RuleOptimizer, torch.optim.ASGD):
    """As `torch.optim.ASGD`, and with `fused`. State: step, eta, mu, ax."""

    _rule = rules.asgd
    _kinds = {**options.KINDS, "alpha": options.Range("alpha value", low=-math.inf)}  # noqa: RUF012

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        *,
        fused: bool | None = None,
        state_format: str | None = None,
        rounding: str = "nearest",
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, defaults_from(locals()))


@with_own_options
class Lion(RuleOptimizer):
    """Steps by the sign of a blend of momentum and gradient, with decoupled decay. State: exp_avg."""

    _rule = rules.lion
    _counts_steps = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        state_format: str | None = None,
        rounding: str = "nearest",
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, defaults_from(locals()))


@with_own_options
class NAdam(RuleOptimizer, torch.optim.NAdam):
    """As `torch.optim.NAdam`, and with `fused`. State: step, mu_product, exp_avg, exp_avg_sq."""

    _rule = rules.nadam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_format: str | None = None,
        rounding: str = "nearest",
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, defaults_from(locals()))


@with_own_options
class RAdam(RuleOptimizer, torch.optim.RAdam):
    """As `torch.optim.RAdam`, and with `fused`. State: step, exp_avg, exp_avg_sq."""

    _rule = rules.radam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_format: str | None = None,
        rounding: str = "nearest",
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, defaults_from(locals()))


@with_own_options
class RMSprop(RuleOptimizer, torch.optim.RMSprop):
    """As `torch.optim.RMSprop`, and with `fused`. State: step, square_avg; grad_avg, momentum_buffer."""

    _rule = rules.rmsprop
    _options_added_later = {"momentum": 0}  # noqa: RUF012

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        fused: bool | None = None,
        state_format: str | None = None,
        rounding: str = "nearest",
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, defaults_from(locals()))


@with_own_options
class Rprop(RuleOptimizer, torch.optim.Rprop):
    """As `torch.optim.Rprop`, and with `fused`. State: step, prev, step_size."""

    _rule = rules.rprop

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_format: str | None = None,
        rounding: str = "nearest",
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, defaults_from(locals()))

    def _check_group_options(self, group: Mapping[str, Any]) -> None:
        any_two = dict.fromkeys(("eta1", "eta2"), options.Range("eta value", low=-math.inf))
        shrink, grow = options.read(group, ["etas"], {"etas": any_two}).values()
        if not 0 < shrink < 1 < grow:
            raise ValueError(
                f"Invalid eta values: {shrink}, {grow}. The first must be in (0, 1), and the second above 1."
            )
        super()._check_group_options(group)

    def _state_dtypes(
        self, values: Mapping[str, Any], param: torch.dtype, grad: torch.dtype
    ) -> Mapping[str, torch.dtype]:
        return {"step_size": grad}


@with_own_options
class SGD(RuleOptimizer, torch.optim.SGD):
    """As `torch.optim.SGD`. State, with momentum: momentum_buffer."""

    _rule = rules.sgd
    _takes_sparse = True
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
        state_format: str | None = None,
        rounding: str = "nearest",
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, defaults_from(locals()))

    def _check_defaults(self, defaults: Mapping[str, Any]) -> None:
        super()._check_defaults(defaults)
        momentum, dampening = defaults["momentum"], defaults["dampening"]
        if defaults.get("nesterov") and (momentum <= 0 or dampening != 0):
            raise ValueError(
                "Nesterov momentum requires a momentum and zero dampening, but momentum is "
                f"{momentum} and dampening is {dampening}. Change them, or drop nesterov."
            )

    def _state_dtypes(
        self, values: Mapping[str, Any], param: torch.dtype, grad: torch.dtype
    ) -> Mapping[str, torch.dtype]:
        decays = not options.are_off(values, "weight_decay")
        return {"momentum_buffer": torch.promote_types(param, grad) if decays else grad}

    def _skips_zero_gradients(self, values: Mapping[str, Any]) -> bool:
        return options.are_off(values, "momentum", "weight_decay")
