"""Faults that leave the values right and the derivatives through a step wrong."""

import torch
from torch import Tensor

from truestep.verify.blackbox.catalogue.adam_bases import Adam, AdamW
from truestep.verify.blackbox.catalogue.bases import SGD, Adadelta
from truestep.verify.blackbox.catalogue.stepping import Group, State


class DetachedFirstBufferSGD(SGD):
    """Detaches the first momentum buffer, so the first step has no derivative in the gradient."""

    def first_buffer(self, grad: Tensor, group: Group) -> Tensor:
        return grad.detach()


class DetachedHistoryAdadelta(Adadelta):
    """Detaches the accumulated update, so derivatives through several steps are wrong."""

    def accumulate(self, acc_delta: Tensor, delta: Tensor, group: Group) -> Tensor:
        return super().accumulate(acc_delta, delta, group).detach()


class DetachedDecaySGD(SGD):
    """Takes the decay from `param.data`, so derivatives in the parameter miss it."""

    def penalize(self, grad: Tensor, weights: Tensor, group: Group) -> Tensor:
        return super().penalize(grad, weights.detach(), group)


class InPlacePeakAdamW(AdamW):
    """Overwrites AMSGrad's maximum after autograd has saved it, so backward raises."""

    def peak(self, state: State, group: Group) -> Tensor:
        peak: Tensor = state["max_exp_avg_sq"]
        return peak.copy_(torch.maximum(peak, state["exp_avg_sq"]))


class RootAtZeroAdam(Adam):
    """Differentiates a square root at zero, so a zero gradient has a NaN derivative."""

    def denominator(self, second: Tensor, correction: float, group: Group) -> Tensor:
        return torch.add(second.sqrt() / correction**0.5, group["eps"])
