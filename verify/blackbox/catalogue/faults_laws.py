"""Faults in rules that no oracle knows, which still break what holds for every rule."""

from typing import Any

import torch
from torch import Tensor

from truestep.verify.blackbox.catalogue.adam_bases import Lamb
from truestep.verify.blackbox.catalogue.sound_laws import FactoredSGD, FlattenedSGD, SoftAdam
from truestep.verify.blackbox.catalogue.stepping import Group, State


class ConstantDecaySoftAdam(SoftAdam):
    """Leaves the parameter out of the decoupled decay."""

    def decayed(self, weights: Tensor, group: Group) -> Tensor:
        return weights.sub(group["lr"] * group["weight_decay"])


class OneSidedSoftAdam(SoftAdam):
    """Limits the update from above only."""

    def softened(self, update: Tensor, group: Group) -> Tensor:
        return update.clamp(max=0.5)


class CorrectedInPlaceSoftAdam(SoftAdam):
    """Stores the first moment with its bias correction."""

    def direction(self, grad: Tensor, state: State, group: Group) -> Tensor:
        update = super().direction(grad, state, group)
        state["exp_avg"] = state["exp_avg"] / self.correction(group["betas"][0], state["step"], group)
        return update


class SwappedLerpSoftAdam(SoftAdam):
    """Gives the weight beta1 to the gradient, and not to the average."""

    def first_moment(self, exp_avg: Tensor, grad: Tensor, group: Group) -> Tensor:
        return exp_avg.lerp(grad, group["betas"][0])


class OneBetaSoftAdam(SoftAdam):
    """Has beta2 written into its code."""

    def options(self, group: Group) -> Group:
        return super().options(group) | {"betas": (group["betas"][0], 0.999)}


class UncountedSoftAdam(SoftAdam):
    """Works out the next step count, and does not store it."""

    def count(self, param: Tensor, group: Group) -> None:
        pass

    def correction(self, beta: float, step: int, group: Group) -> float:
        return super().correction(beta, step + 1, group)


class ReversedFlagSoftAdam(SoftAdam):
    """Decouples the decay when it is asked not to."""

    def options(self, group: Group) -> Group:
        return super().options(group) | {"decoupled": not group["decoupled"]}


class LostCoupledDecaySoftAdam(SoftAdam):
    """Adds the coupled decay to a copy of the gradient, which it then drops."""

    def penalize(self, grad: Tensor, weights: Tensor, group: Group) -> Tensor:
        return grad


class SquaredRateSoftAdam(SoftAdam):
    """Multiplies by the learning rate in two places."""

    def softened(self, update: Tensor, group: Group) -> Tensor:
        return super().softened(update, group).mul(group["lr"])


class DecayBranchSoftAdam(SoftAdam):
    """Its branch for no weight decay leaves out the softening."""

    def softened(self, update: Tensor, group: Group) -> Tensor:
        return super().softened(update, group) if group["weight_decay"] else update


class InvertedCorrectionSoftAdam(SoftAdam):
    """Divides its update by beta1**step, so that it grows without bound."""

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        growth = torch.tensor(group["betas"][0], dtype=torch.float64) ** (-state["step"] / 2)
        return weights.add((super().rule(weights, grad, state, group) - weights) * growth)


class UnderflowSoftAdam(SoftAdam):
    """Writes the bias correction with a division by beta**step, which underflows late in training."""

    def correction(self, beta: float, step: int, group: Group) -> float:
        return (1 / beta**step - 1) * beta**step if beta else 1.0


class FixedZeroGradSoftAdam(SoftAdam):
    """Its zero_grad takes no argument."""

    def zero_grad(self) -> None:  # type: ignore[override]
        super().zero_grad()


class IntegerRateSoftAdam(SoftAdam):
    """Keeps its learning rate in a tensor, which an integer makes one of integers."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if isinstance(lr := self.param_groups[-1]["lr"], int):
            self.param_groups[-1]["lr"] = torch.tensor(lr)


class OutOfPlaceSoftAdam(SoftAdam):
    """Works out the second moment in a new tensor, and does not store it."""

    def write_state(self, param: Tensor, state: State, group: Group) -> None:
        super().write_state(param, {key: x for key, x in state.items() if key != "exp_avg_sq"}, group)


class EarlySquareSoftAdam(SoftAdam):
    """Squares a float16 gradient before it is cast to the float32 of the state."""

    def single_step(self, param: Tensor, group: Group) -> None:
        super().single_step(param, group | {"dtype": param.dtype})

    def square(self, grad: Tensor, group: Group) -> Tensor:
        return grad.half().square().float() if group["dtype"] == torch.float16 else grad * grad


class UnclampedClipSGD(FactoredSGD):
    """Scales small gradients up to the limit of their norm."""

    def clip_factor(self, ratio: Tensor) -> Tensor:
        return ratio


class WrongAxisSGD(FactoredSGD):
    """Broadcasts the means of a square matrix's rows along its columns."""

    def row_means(self, magnitudes: Tensor) -> Tensor:
        means = super().row_means(magnitudes)
        return means.T if len(magnitudes) == len(magnitudes.T) else means


class ForgetfulSGD(FactoredSGD):
    """Never stores its momentum."""

    def velocity(self, grad: Tensor, state: State, group: Group) -> Tensor:
        return super().velocity(grad, dict(state), group)


class StuckAtZeroLamb(Lamb):
    """Its trust ratio is zero for a parameter that starts at zero."""

    def trust(self, weight_norm: Tensor, update_norm: Tensor) -> Tensor:
        return weight_norm / (update_norm + 1e-30)


class KernelScaledSGD(FlattenedSGD):
    """Takes the aspect ratio from the last two dimensions, and not from the flattened matrix."""

    def aspect(self, weights: Tensor) -> float:
        return weights.shape[-2] / weights.shape[-1]


class SqueezingSGD(FlattenedSGD):
    """Squeezes away every dimension of size 1 before it reads the number of rows and columns."""

    def aspect(self, weights: Tensor) -> float:
        return super().aspect(weights.squeeze())


class FlatGradientSGD(FlattenedSGD):
    """Leaves a convolution's gradient flattened."""

    def gradient(self, param: Tensor, group: Group) -> Tensor:
        grad = super().gradient(param, group)
        if param.grad is not None and param.dim() > 2:
            param.grad.data = param.grad.flatten(1)
        return grad
