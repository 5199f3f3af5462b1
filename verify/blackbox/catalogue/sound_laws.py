"""Sound optimizers whose rules are no oracle's."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.verify.blackbox.catalogue.adam_bases import Moments
from truestep.verify.blackbox.catalogue.stepping import Group, RuleOptimizer, State


class SoftAdam(Moments):
    """Adam, with each element of the update passed through tanh."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        decoupled: bool = True,
    ) -> None:
        options = {"betas": betas, "weight_decay": weight_decay, "decoupled": decoupled}
        super().__init__(params, lr=lr, eps=1e-8, maximize=False, **options)

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        if group["decoupled"]:
            weights = self.decayed(weights, group)
        else:
            grad = self.penalize(grad, weights, group)
        return weights.sub(group["lr"] * self.softened(self.direction(grad, state, group), group))

    def decayed(self, weights: Tensor, group: Group) -> Tensor:
        return weights.mul(1 - group["lr"] * group["weight_decay"])

    def softened(self, update: Tensor, group: Group) -> Tensor:
        return update.tanh()


class FlattenedSGD(RuleOptimizer):
    """Takes a longer step for a tall matrix, and takes a convolution's weight as a matrix."""

    def __init__(self, params: ParamsT, lr: float | Tensor = 0.02) -> None:
        super().__init__(params, lr=lr, maximize=False)

    def active(self, group: Group) -> list[Tensor]:
        if any(param.is_complex() for param in group["params"]):
            raise ValueError(f"{type(self).__name__} does not support complex parameters")
        return super().active(group)

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        is_matrix = weights.dim() > 1 and weights.numel() > 1
        return weights.sub(group["lr"] * max(1, self.aspect(weights) if is_matrix else 1) ** 0.5 * grad)

    def aspect(self, weights: Tensor) -> float:
        rows, columns = weights.flatten(1).shape
        return rows / columns


class FactoredSGD(RuleOptimizer):
    """Clips the gradient's norm, divides each row by its mean magnitude, and keeps a momentum."""

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 0.01, momentum: float = 0.9, max_grad_norm: float = 10.0
    ) -> None:
        super().__init__(params, lr=lr, momentum=momentum, max_grad_norm=max_grad_norm, maximize=False)

    def active(self, group: Group) -> list[Tensor]:
        if any(param.is_complex() for param in group["params"]):
            raise ValueError(f"{type(self).__name__} does not support complex parameters")
        return super().active(group)

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        grad = grad * self.clip_factor(group["max_grad_norm"] / (grad.norm() + 1e-6))
        if grad.dim() == 2:
            grad = grad / (1 + self.row_means(grad.abs()))
        return weights.sub(group["lr"] * self.velocity(grad, state, group))

    def clip_factor(self, ratio: Tensor) -> Tensor:
        return ratio.clamp(max=1)

    def row_means(self, magnitudes: Tensor) -> Tensor:
        return magnitudes.mean(1, keepdim=True)

    def velocity(self, grad: Tensor, state: State, group: Group) -> Tensor:
        state["velocity"] = velocity = grad.lerp(state.get("velocity", 0 * grad), group["momentum"])
        return velocity


class MultiplicativeSGD(RuleOptimizer):
    """Changes each weight by a factor, so a weight of zero stays zero."""

    def __init__(self, params: ParamsT, lr: float | Tensor = 0.01) -> None:
        super().__init__(params, lr=lr, maximize=False)

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        return weights.sub(group["lr"] * weights.abs().tanh() * grad.tanh())
