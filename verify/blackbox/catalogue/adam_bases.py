"""Sound optimizers that keep two moments with bias correction."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.verify.blackbox.catalogue.stepping import Group, RuleOptimizer, State, safe_sqrt


class Moments(RuleOptimizer):
    """The bias-corrected moments of Kingma and Ba (2015), with AMSGrad's maximum as an option."""

    def initial(self, group: Group) -> dict[str, float]:
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0} | ({"max_exp_avg_sq": 0.0} if group.get("amsgrad") else {})

    def direction(self, grad: Tensor, state: State, group: Group) -> Tensor:
        beta1, beta2 = group["betas"]
        state["exp_avg"] = self.first_moment(state["exp_avg"], grad, group)
        state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * self.square(grad, group)
        second = self.peak(state, group) if group.get("amsgrad") else state["exp_avg_sq"]
        first: Tensor = state["exp_avg"] / self.correction(beta1, state["step"], group)
        return first / self.denominator(second, self.correction(beta2, state["step"], group), group)

    def first_moment(self, exp_avg: Tensor, grad: Tensor, group: Group) -> Tensor:
        beta1: float = group["betas"][0]
        return beta1 * exp_avg + (1 - beta1) * grad

    def square(self, grad: Tensor, group: Group) -> Tensor:
        return grad * grad

    def peak(self, state: State, group: Group) -> Tensor:
        peak = state["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], state["exp_avg_sq"])
        return peak

    def correction(self, beta: float, step: int, group: Group) -> float:
        return 1 - beta**step

    def denominator(self, second: Tensor, correction: float, group: Group) -> Tensor:
        return torch.add(safe_sqrt(second) / correction**0.5, group["eps"])


class AdamW(Moments):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool = False,
        fused: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            fused=fused,
            differentiable=differentiable,
        )

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        return torch.sub(self.decay(weights, group), group["lr"] * self.direction(grad, state, group))

    def decay(self, weights: Tensor, group: Group) -> Tensor:
        return weights.mul(1 - group["lr"] * group["weight_decay"])


class Adam(Moments):
    """Adam, with weight decay added to the gradient."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool = False,
        fused: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            fused=fused,
            differentiable=differentiable,
        )

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        return weights.sub(group["lr"] * self.direction(self.penalize(grad, weights, group), state, group))


class Lamb(Moments):
    """AdamW's update, scaled for each tensor by a trust ratio (You et al., 2020)."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        multi_tensor: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            maximize=maximize,
            multi_tensor=multi_tensor,
        )

    def active(self, group: Group) -> list[Tensor]:
        if any(param.is_complex() for param in group["params"]):
            raise RuntimeError(f"{type(self).__name__} does not support complex parameters")
        return super().active(group)

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        update = self.direction(grad, state, group) + group["weight_decay"] * weights
        return weights.sub(group["lr"] * self.trust(self.norm(weights), self.norm(update)) * update)

    def norm(self, tensor: Tensor) -> Tensor:
        return tensor.double().square().sum().sqrt()

    def trust(self, weight_norm: Tensor, update_norm: Tensor) -> Tensor:
        return torch.where((weight_norm > 0) & (update_norm > 0), weight_norm / update_norm, 1.0)
