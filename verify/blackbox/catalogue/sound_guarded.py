"""Sound optimizers with code behind a size, a shape, a string, a key in a group or a period."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.verify.blackbox.catalogue.stepping import Group, RuleOptimizer, State


class GuardedSGD(RuleOptimizer):
    """Momentum with a special case for each way in which real optimizers hide code."""

    least_scaled_size = 3000
    restart_period = 48

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.01,
        momentum: float = 0.9,
        shaping: str = "none",
        *,
        maximize: bool = False,
    ) -> None:
        if shaping not in ("none", "tanh"):
            raise ValueError(f"Invalid shaping: {shaping}")
        super().__init__(params, lr=lr, momentum=momentum, shaping=shaping, maximize=maximize)

    def initial(self, group: Group) -> dict[str, float]:
        return {"momentum_buffer": 0.0}

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        if state["step"] % self.restart_period == 0:
            state["momentum_buffer"] = self.restarted(state["momentum_buffer"], group)
        update = state["momentum_buffer"] = group["momentum"] * state["momentum_buffer"] + grad
        if group["shaping"] == "tanh":
            update = self.shaped(update, group)
        if update.dim() >= 5:
            update = self.for_volumes(update, group)
        if "limit" in group:
            update = self.limited(update, group["limit"] * group["slack"], group)
        rate = self.rate_of_large(group) if weights.numel() >= self.least_scaled_size else group["lr"]
        return weights.sub(rate * update)

    def restarted(self, buffer: Tensor, group: Group) -> Tensor:
        return buffer / 2

    def shaped(self, update: Tensor, group: Group) -> Tensor:
        return update.tanh()

    def for_volumes(self, update: Tensor, group: Group) -> Tensor:
        return update / 2

    def limited(self, update: Tensor, limit: float, group: Group) -> Tensor:
        return update / (1 + update.abs() / limit)

    def rate_of_large(self, group: Group) -> float:
        return float(group["lr"]) / 2


class BlockSGD(RuleOptimizer):
    """SGD with momentum, which a large tensor keeps in 8 bits."""

    least_quantised_size = 1024

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.01,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr=lr, momentum=momentum, weight_decay=weight_decay, maximize=maximize)

    def initial(self, group: Group) -> dict[str, float]:
        return {}

    def read_state(self, param: Tensor, group: Group) -> State:
        return dict(self.state[param])

    def write_state(self, param: Tensor, state: State, group: Group) -> None:
        self.state[param].update(state)

    def restore(self, param: Tensor, saved: Tensor) -> Tensor:
        return saved.to(param.device, copy=True)

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        large = weights.numel() >= self.least_quantised_size
        grad = grad + (self.decay_of_large(group) if large else group["weight_decay"]) * weights
        momentum = group["momentum"] * state.get("scale", 1.0) * state.get("codes", 0.0) + grad
        state["codes"] = momentum
        if large:
            state["scale"] = (momentum.abs().max() / 127).clamp(min=1e-30)
            state["codes"] = (momentum / state["scale"]).round().to(torch.int8)
        return weights.sub(group["lr"] * momentum)

    def decay_of_large(self, group: Group) -> float:
        return float(group["weight_decay"])


class RotatedAdam(RuleOptimizer):
    """Takes Adam's step on a matrix in the eigenbasis of its rows' covariance, renewed now and then."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-3,
        period: int = 10,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, period=period, maximize=maximize)

    def active(self, group: Group) -> list[Tensor]:
        if any(param.ndim != 2 or param.is_complex() for param in group["params"]):
            raise ValueError(f"{type(self).__name__} only supports real matrices")
        return super().active(group)

    def initial(self, group: Group) -> dict[str, float]:
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0}

    def write_state(self, param: Tensor, state: State, group: Group) -> None:
        self.state[param].update(state)  # Not every entry has the parameter's shape.

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        (beta1, beta2), identity = group["betas"], torch.eye(len(grad), dtype=grad.dtype)
        basis = state.get("basis", identity)
        rotated = basis.T @ grad
        first = state["exp_avg"] = state["exp_avg"].lerp(rotated, 1 - beta1)
        second = state["exp_avg_sq"] = state["exp_avg_sq"].lerp(rotated.square(), 1 - beta2)
        state["covariance"] = state.get("covariance", identity).lerp(grad @ grad.T, 1 - beta2)
        if state["step"] % group["period"] == 0:
            state["basis"] = torch.linalg.qr(state["covariance"] @ basis).Q
            state["exp_avg"] = self.carried_over(first, basis, state["basis"])
        return weights.sub(group["lr"] * (basis @ (first / (second.sqrt() + group["eps"]))))

    def carried_over(self, momentum: Tensor, old: Tensor, new: Tensor) -> Tensor:
        return new.T @ (old @ momentum)
