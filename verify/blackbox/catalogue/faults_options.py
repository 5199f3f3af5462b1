"""Faults in how options are honoured: by groups, by schedulers and by each back end."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.verify.blackbox.catalogue.adam_bases import Adam, AdamW
from truestep.verify.blackbox.catalogue.bases import SGD, Adadelta, Adagrad, Lion, OptimisticSGD, RMSprop
from truestep.verify.blackbox.catalogue.stepping import Group, State


class DefaultBetasAdamW(AdamW):
    """Reads betas from the constructor's defaults, not from the group."""

    def options(self, group: Group) -> Group:
        return super().options(group) | {"betas": self.defaults["betas"]}


class DefaultAccumulatorAdagrad(Adagrad):
    """Ignores a group's own initial_accumulator_value."""

    def initial(self, group: Group) -> dict[str, float]:
        return super().initial(self.defaults)


class FalsyOptionRMSprop(RMSprop):
    """A group's weight_decay of 0 falls back to the constructor's value."""

    def options(self, group: Group) -> Group:
        decay = group["weight_decay"] or self.defaults["weight_decay"]
        return super().options(group) | {"weight_decay": decay}


class CachedRateLion(Lion):
    """The fused back end keeps the learning rate of its first step, so schedulers have no effect."""

    def options(self, group: Group) -> Group:
        options = super().options(group)
        if group["fused"]:
            options["lr"] = group.setdefault("kernel_lr", options["lr"])
        return options


class CachedMomentumSGD(SGD):
    """Keeps the momentum of its first step, so a scheduler cannot cycle it."""

    def options(self, group: Group) -> Group:
        return super().options(group) | {"momentum": group.setdefault("first_momentum", group["momentum"])}


class AddedGroupAdagrad(Adagrad):
    """Creates state only for the groups it was constructed with."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        weight_decay: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        foreach: bool = False,
    ) -> None:
        super().__init__(params, lr, weight_decay=weight_decay, eps=eps, maximize=maximize, foreach=foreach)
        for group in self.param_groups:
            for param in group["params"]:
                super().prepare(param, group)

    def prepare(self, param: Tensor, group: Group) -> None:
        pass


class DeadDecayLion(Lion):
    """Accepts weight_decay and never applies it."""

    def decay(self, weights: Tensor, group: Group) -> Tensor:
        return weights


class DeadNesterovSGD(SGD):
    """The fused back end ignores nesterov."""

    def look_ahead(self, grad: Tensor, buffer: Tensor, group: Group) -> Tensor:
        return buffer if group["fused"] else super().look_ahead(grad, buffer, group)


class CenteredMomentumRMSprop(RMSprop):
    """The foreach back end ignores centered when there is momentum."""

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        if group["foreach"] and group["momentum"]:
            group = group | {"centered": False}
        return super().rule(weights, grad, state, group)


class UnstoredPeakAdamW(AdamW):
    """The foreach back end computes AMSGrad's maximum and does not store it."""

    def peak(self, state: State, group: Group) -> Tensor:
        return super().peak(dict(state) if group["foreach"] else state, group)


class EpsUnderRootAdagrad(Adagrad):
    """The fused back end adds eps under the square root."""

    def normalize(self, grad: Tensor, total: Tensor, group: Group) -> Tensor:
        if group["fused"]:
            return grad / total.add(group["eps"]).sqrt()
        return super().normalize(grad, total, group)


class MaximizeRateAdamW(AdamW):
    """Maximizes by negating the learning rate, which turns decay into growth."""

    def options(self, group: Group) -> Group:
        options = super().options(group)
        return options | {"lr": -options["lr"], "maximize": False} if group["maximize"] else options


class MaximizeAfterDecayAdadelta(Adadelta):
    """Negates the gradient for maximize after adding the decay to it."""

    def penalize(self, grad: Tensor, weights: Tensor, group: Group) -> Tensor:
        return super().penalize(grad, -weights if group["maximize"] else weights, group)


class MaximizeHistorySGD(OptimisticSGD):
    """Remembers the previous gradient as it was before maximize negated it."""

    def write_state(self, param: Tensor, state: State, group: Group) -> None:
        raw = self.gradient(param, group | {"maximize": False})
        super().write_state(param, state | {"previous_grad": raw}, group)


class MaximizeStateAdam(Adam):
    """Under maximize the fused back end stores exp_avg with the opposite sign to the other back ends."""

    def fused_step(self, params: list[Tensor], group: Group) -> None:
        if group["maximize"]:
            flipped = {"maximize": False, "lr": -group["lr"], "weight_decay": -group["weight_decay"]}
            group = group | flipped
        super().fused_step(params, group)
