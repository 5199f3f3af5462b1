"""Sound optimizers whose options or steps look like those in `faults_meaning`."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.verify.blackbox.catalogue.adam_bases import Adam, Moments
from truestep.verify.blackbox.catalogue.bases import Lion
from truestep.verify.blackbox.catalogue.stepping import Group, RuleOptimizer, State


class SwitchedAdam(Moments):
    """Its bias correction can be switched off."""

    def __init__(self, params: ParamsT, lr: float = 1e-3, bias_correction: bool = True) -> None:
        super().__init__(params, lr=lr, betas=(0.9, 0.999), eps=1e-8, debias=bias_correction, maximize=False)

    def correction(self, beta: float, step: int, group: Group) -> float:
        return super().correction(beta, step, group) if group["debias"] else 1.0

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        return weights.sub(group["lr"] * self.direction(grad, state, group))


class FlooredSGD(RuleOptimizer):
    """Its eps matters only at gradients near 1e-15, and with relative=False it needs a learning rate."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        eps: tuple[float, float] = (1e-30, 1e-16),
        relative: bool = True,
    ) -> None:
        if relative and lr is not None:
            raise ValueError("relative=True chooses its own learning rate")
        super().__init__(params, lr=lr, eps=eps, relative=relative, maximize=False)

    def options(self, group: Group) -> Group:
        return super().options(group | {"lr": 0.05} if group["relative"] else group)

    def floor(self, group: Group) -> float:
        return float(group["eps"][0])

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        return weights.sub(group["lr"] * grad * (grad * grad + self.floor(group)).rsqrt())


class LongStrideLion(Lion):
    """Its learning rate is in other units, so that 0.1 takes it far past any minimum."""

    def sign(self, blend: Tensor, group: Group) -> Tensor:
        return 1e4 * super().sign(blend, group)


class CorrectedPeakAdam(Adam):
    """Takes AMSGrad's maximum after the bias correction."""

    def peak(self, state: State, group: Group) -> Tensor:
        correction = self.correction(group["betas"][1], state["step"], group)
        peak = state["max_exp_avg_sq"] = torch.maximum(
            state["max_exp_avg_sq"], state["exp_avg_sq"] / correction
        )
        return peak * correction
