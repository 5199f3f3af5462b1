"""Schedule-free AdamW, whose parameters are one point while it trains and another while it is evaluated."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.impl.errors import StepRefused
from truestep.impl.optim import other_checkpoints, rules
from truestep.impl.optim.base import with_own_options
from truestep.impl.optim.checked_optimizer import defaults_from
from truestep.impl.optim.options import KINDS, Range
from truestep.impl.optim.other_checkpoints import ReadsOtherCheckpoints
from truestep.impl.optim.step import sharding, storage


@with_own_options
class ScheduleFreeAdamW(ReadsOtherCheckpoints):
    """As schedulefree's `AdamWScheduleFree`. State: step, lr_max, weight_sum, z, exp_avg_sq.

    Call `train()` before stepping, and `eval()` before evaluating or saving the model.
    """

    _rule = rules.schedule_free_adamw
    _other_packages = other_checkpoints.SCHEDULE_FREE_ADAMW
    _kinds = {  # noqa: RUF012
        **KINDS,
        "warmup_steps": Range("warmup_steps value"),
        "r": Range("r value", low=-math.inf),
        "weight_lr_power": Range("weight_lr_power value"),
    }
    _keeps_float64_numbers = True  # The weights' sum would stop growing in float32.

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2.5e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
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
        super().__init__(params, defaults_from(locals()))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """A new group is in the mode of the others."""
        super().add_param_group(param_group)
        param_group["train_mode"] = self.param_groups[0].get("train_mode", False)

    def train(self) -> None:
        """Set the parameters to where gradients are taken."""
        self._switch(True, lambda beta1: 1 - beta1)

    def eval(self) -> None:
        """Set the parameters to the average of the iterates, which is the trained model."""
        self._switch(False, lambda beta1: 1 - 1 / beta1)

    def _read_options(self, group: Mapping[str, Any], **how: bool) -> dict[str, Any]:
        values = super()._read_options(group, **how)
        beta1 = values["beta1"]
        if how.get("checked", True) and (not isinstance(beta1, Tensor) or beta1.is_cpu) and not beta1:
            raise ValueError(
                "Invalid beta parameter at index 0: 0. It must be above 0, or the parameters would keep "
                "nothing of the average that eval() restores."
            )
        return values

    def _prepare_and_step(self) -> None:
        in_train_mode = all(group.get("train_mode") for group in self.param_groups)
        # torch.distributed.checkpoint makes the state by a first step with lr=0, which suits either mode.
        if not in_train_mode and (any(self.state.values()) or any(x["lr"] for x in self.param_groups)):
            raise StepRefused(
                "ScheduleFreeAdamW is not in train mode. Call optimizer.train() before training, and "
                "optimizer.eval() before evaluating or saving the model."
            )
        super()._prepare_and_step()

    def _switch(self, training: bool, weight_of: Callable[[Any], Any]) -> None:
        """Move each parameter along the line through it and z."""
        groups = [group for group in self.param_groups if bool(group.get("train_mode")) != training]
        weights = [weight_of(self._read_options(group, stepping=True)["beta1"]) for group in groups]
        for group, weight in zip(groups, weights, strict=True):
            with torch.set_grad_enabled(bool(group.get("differentiable"))):
                for param in group["params"]:
                    if (z := (state := self.state.get(param, {})).get("z")) is not None:
                        y = storage.read_param(param, state)
                        storage.write_param(param, state, y + weight * (sharding.local(z).to(y.dtype) - y))
            group["train_mode"] = training
