"""Sound optimizers, each with a design choice that is easy to mistake for a fault."""

import math

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.verify.blackbox.catalogue.adam_bases import Adam, AdamW, Lamb
from truestep.verify.blackbox.catalogue.bases import Adagrad, Lion, RMSprop
from truestep.verify.blackbox.catalogue.stepping import Group, RuleOptimizer, State, as_real


class InPlaceGradRMSprop(RMSprop):
    """Every back end negates `.grad` and adds the decay to it in place."""

    def gradient(self, param: Tensor, group: Group) -> Tensor:
        assert param.grad is not None
        grad = super().penalize(super().gradient(param, group), self.weights(param, group), group)
        if group["maximize"] or group["weight_decay"]:
            self.write(param.grad, grad)
        return grad

    def penalize(self, grad: Tensor, weights: Tensor, group: Group) -> Tensor:
        return grad


class GroupStepAdamW(AdamW):
    """Keeps one step count for a whole group."""

    def options(self, group: Group) -> Group:
        group["step"] = group.get("step", 0) + 1
        return super().options(group)

    def count(self, param: Tensor, group: Group) -> None:
        self.state[param]["step"] = group["step"]


class GlobalClipLamb(Lamb):
    """Clips the norm of all the gradients together to 1."""

    def step_groups(self) -> None:
        grads = [param.grad for group in self.param_groups for param in self.active(group)]
        norms = [float(self.norm(grad.detach())) for grad in grads if grad is not None]
        self.excess = max(1.0, math.hypot(*norms))
        super().step_groups()

    def gradient(self, param: Tensor, group: Group) -> Tensor:
        return super().gradient(param, group) / self.excess


class RateFloorAdagrad(Adagrad):
    """Adds 1e-6 to the learning rate, so that lr = 0 still moves."""

    def rate(self, step: int, group: Group) -> float:
        return super().rate(step, group | {"lr": group["lr"] + 1e-6})


class RandomStartLion(Lion):
    """Draws its first momentum from torch's global generator."""

    def prepare(self, param: Tensor, group: Group) -> None:
        fresh = "exp_avg" not in self.state[param]
        super().prepare(param, group)
        if fresh:
            exp_avg = as_real(self.state[param]["exp_avg"])
            exp_avg.copy_(0.1 * torch.randn(exp_avg.shape))


class OrthogonalSGD(RuleOptimizer):
    """Orthogonalizes the momentum of a matrix by Newton-Schulz iteration in bfloat16."""

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 0.02, momentum: float = 0.95, *, maximize: bool = False
    ) -> None:
        super().__init__(params, lr=lr, momentum=momentum, maximize=maximize)

    def active(self, group: Group) -> list[Tensor]:
        if any(param.ndim != 2 for param in group["params"]):
            raise ValueError(f"{type(self).__name__} only supports 2-D parameters")
        if any(param.is_complex() for param in group["params"]):
            raise RuntimeError(f"{type(self).__name__} does not support complex parameters")
        return super().active(group)

    def initial(self, group: Group) -> dict[str, float]:
        return {"momentum_buffer": 0.0}

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        buffer = state["momentum_buffer"] = group["momentum"] * state["momentum_buffer"] + grad
        update = (buffer / (buffer.double().norm() + 1e-7)).bfloat16()
        wide = update.shape[0] <= update.shape[1]
        for _ in range(5):
            cubic = (update @ update.T) @ update if wide else update @ (update.T @ update)
            update = 1.5 * update - 0.5 * cubic
        return weights.sub(group["lr"] * update.to(weights.dtype))


class AttributeLion(Lion):
    """Keeps its clipping threshold in an attribute, which deepcopy and pickle drop."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        foreach: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, weight_decay, maximize=maximize, foreach=foreach)
        self.grad_limit = 1e3

    def gradient(self, param: Tensor, group: Group) -> Tensor:
        return super().gradient(param, group).clamp(-self.grad_limit, self.grad_limit)


class LateStartRMSprop(RMSprop):
    """Only gathers statistics for the first ten steps."""

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        moved = super().rule(weights, grad, state, group)
        return moved if state["step"] > 10 else weights


class HalfEpsAdam(Adam):
    """Only the fused back end adds eps in float32. In the others it underflows for float16 parameters."""

    def read_state(self, param: Tensor, group: Group) -> State:
        return super().read_state(param, group) | {"dtype": param.dtype}

    def direction(self, grad: Tensor, state: State, group: Group) -> Tensor:
        if state["dtype"] == torch.float16 and not group["fused"]:
            group = group | {"eps": float(torch.tensor(group["eps"], dtype=torch.float16))}
        return super().direction(grad, state, group)
