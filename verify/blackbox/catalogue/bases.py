"""Sound optimizers outside the Adam family."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.verify.blackbox.catalogue.stepping import Group, RuleOptimizer, State


class SGD(RuleOptimizer):
    """Gradient descent with classical or Nesterov momentum."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool = False,
        fused: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            fused=fused,
            differentiable=differentiable,
        )

    def validate(self, group: Group) -> None:
        super().validate(group)
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("nesterov requires momentum and zero dampening")

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        grad = self.penalize(grad, weights, group)
        if group["momentum"]:
            old = state.get("momentum_buffer")
            new = self.first_buffer(grad, group) if old is None else self.next_buffer(old, grad, group)
            state["momentum_buffer"] = new
            grad = self.look_ahead(grad, new, group) if group["nesterov"] else new
        return weights.sub(group["lr"] * grad)

    def first_buffer(self, grad: Tensor, group: Group) -> Tensor:
        return grad

    def next_buffer(self, buffer: Tensor, grad: Tensor, group: Group) -> Tensor:
        return torch.add(group["momentum"] * buffer, (1 - group["dampening"]) * grad)

    def look_ahead(self, grad: Tensor, buffer: Tensor, group: Group) -> Tensor:
        return grad.add(group["momentum"] * buffer)


class OptimisticSGD(RuleOptimizer):
    """Gradient descent that extrapolates from the previous gradient (Daskalakis et al., 2018)."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        optimism: float = 0.5,
        *,
        maximize: bool = False,
        foreach: bool = False,
    ) -> None:
        super().__init__(params, lr=lr, optimism=optimism, maximize=maximize, foreach=foreach)

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        change = grad - state.get("previous_grad", grad)
        state["previous_grad"] = grad
        return weights.sub(group["lr"] * (grad + group["optimism"] * change))


class Lion(RuleOptimizer):
    """Steps by the sign of an interpolated momentum, with decoupled decay (Chen et al., 2023)."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        foreach: bool = False,
        fused: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            weight_decay=weight_decay,
            maximize=maximize,
            foreach=foreach,
            fused=fused,
        )

    def initial(self, group: Group) -> dict[str, float]:
        return {"exp_avg": 0.0}

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        beta1, beta2 = group["betas"]
        update = self.sign(beta1 * state["exp_avg"] + (1 - beta1) * grad, group)
        state["exp_avg"] = beta2 * state["exp_avg"] + (1 - beta2) * grad
        return self.decay(weights, group).sub(group["lr"] * update)

    def sign(self, blend: Tensor, group: Group) -> Tensor:
        return blend.sign()

    def decay(self, weights: Tensor, group: Group) -> Tensor:
        return weights.mul(1 - group["lr"] * group["weight_decay"])


class RMSprop(RuleOptimizer):
    """Divides by a running root mean square of the gradient or, if centered, by its deviation."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        maximize: bool = False,
        foreach: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            maximize=maximize,
            foreach=foreach,
        )

    def initial(self, group: Group) -> dict[str, float]:
        wanted = {"square_avg": True, "grad_avg": group["centered"], "momentum_buffer": group["momentum"]}
        return {name: 0.0 for name, needed in wanted.items() if needed}

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        alpha = group["alpha"]
        grad = self.penalize(grad, weights, group)
        spread = state["square_avg"] = alpha * state["square_avg"] + (1 - alpha) * grad * grad
        if group["centered"]:
            state["grad_avg"] = alpha * state["grad_avg"] + (1 - alpha) * grad
            spread = self.variance(spread, state["grad_avg"])
        update = grad / (spread.sqrt() + group["eps"])
        if group["momentum"]:
            update = state["momentum_buffer"] = group["momentum"] * state["momentum_buffer"] + update
        return weights.sub(group["lr"] * update)

    def variance(self, square_avg: Tensor, grad_avg: Tensor) -> Tensor:
        # Under a steady gradient the difference cancels, and rounding can take it to zero or below.
        return torch.maximum(square_avg - grad_avg * grad_avg, 1e-4 * square_avg)


class Adagrad(RuleOptimizer):
    """Divides by the root of the sum of all squared gradients (Duchi et al., 2011)."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        foreach: bool = False,
        fused: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            maximize=maximize,
            foreach=foreach,
            fused=fused,
        )

    def initial(self, group: Group) -> dict[str, float]:
        return {"sum": group["initial_accumulator_value"]}

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        grad = self.penalize(grad, weights, group)
        state["sum"] = state["sum"] + grad * grad
        return weights - self.rate(state["step"], group) * self.normalize(grad, state["sum"], group)

    def rate(self, step: int, group: Group) -> float:
        return float(group["lr"] / (1 + (step - 1) * group["lr_decay"]))

    def normalize(self, grad: Tensor, total: Tensor, group: Group) -> Tensor:
        return grad.div(total.sqrt() + group["eps"])


class Adadelta(RuleOptimizer):
    """Scales the gradient by the ratio of two running root mean squares (Zeiler, 2012)."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        foreach: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            rho=rho,
            eps=eps,
            weight_decay=weight_decay,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
        )

    def initial(self, group: Group) -> dict[str, float]:
        return {"square_avg": 0.0, "acc_delta": 0.0}

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        rho, eps = group["rho"], group["eps"]
        grad = self.penalize(grad, weights, group)
        state["square_avg"] = rho * state["square_avg"] + (1 - rho) * grad * grad
        delta = (state["acc_delta"] + eps).sqrt() / (state["square_avg"] + eps).sqrt() * grad
        state["acc_delta"] = self.accumulate(state["acc_delta"], delta, group)
        return weights.sub(group["lr"] * delta)

    def accumulate(self, acc_delta: Tensor, delta: Tensor, group: Group) -> Tensor:
        rho: float = group["rho"]
        return rho * acc_delta + (1 - rho) * delta * delta
