"""Faults in the rule itself. All back ends share them, so only a reference can show them."""

import torch
from torch import Tensor

from truestep.verify.blackbox.catalogue.adam_bases import Adam, AdamW
from truestep.verify.blackbox.catalogue.bases import SGD, Adadelta, Adagrad
from truestep.verify.blackbox.catalogue.stepping import Group, State, safe_sqrt


class CoupledDecayAdamW(AdamW):
    """Adds the decay to the gradient, where AdamW decouples it."""

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        return super().rule(
            weights, self.penalize(grad, weights, group), state, group | {"weight_decay": 0.0}
        )


class LateDecayAdamW(AdamW):
    """Applies the decay after the update."""

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        return self.decay(weights - group["lr"] * self.direction(grad, state, group), group)


class EarlyEpsAdamW(AdamW):
    """Adds eps before the second moment's bias correction."""

    def denominator(self, second: Tensor, correction: float, group: Group) -> Tensor:
        return torch.div(safe_sqrt(second) + group["eps"], correction**0.5)


class UncorrectedAdam(Adam):
    """Leaves out the second moment's bias correction."""

    def denominator(self, second: Tensor, correction: float, group: Group) -> Tensor:
        return super().denominator(second, 1.0, group)


class StepAheadAdam(Adam):
    """Corrects the bias for one step more than it has taken."""

    def correction(self, beta: float, step: int, group: Group) -> float:
        return super().correction(beta, step + 1, group)


class ShortPeakAdam(Adam):
    """AMSGrad stores the latest second moment, not the maximum, so a peak lasts one step."""

    def peak(self, state: State, group: Group) -> Tensor:
        peak = super().peak(state, group)
        state["max_exp_avg_sq"] = state["exp_avg_sq"]
        return peak


class DampedFirstStepSGD(SGD):
    """Dampens the first gradient too."""

    def first_buffer(self, grad: Tensor, group: Group) -> Tensor:
        return grad.mul(1 - group["dampening"])


class SwappedNesterovSGD(SGD):
    """Nesterov's look-ahead scales the gradient by the momentum, where it should scale the buffer."""

    def look_ahead(self, grad: Tensor, buffer: Tensor, group: Group) -> Tensor:
        return super().look_ahead(buffer, grad, group)


class EarlyRateDecayAdagrad(Adagrad):
    """Starts lr_decay one step early."""

    def rate(self, step: int, group: Group) -> float:
        return super().rate(step + 1, group)


class ScaledDeltaAdadelta(Adadelta):
    """Accumulates the update after scaling it by lr, which is right only at the default of 1."""

    def accumulate(self, acc_delta: Tensor, delta: Tensor, group: Group) -> Tensor:
        return super().accumulate(acc_delta, group["lr"] * delta, group)
