"""Faults in the direction of the step, and in what an option means or where it ends up."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.verify.blackbox.catalogue.adam_bases import Adam, AdamW, Lamb
from truestep.verify.blackbox.catalogue.bases import SGD, Adagrad, Lion, OptimisticSGD, RMSprop
from truestep.verify.blackbox.catalogue.sound_meaning import FlooredSGD, SwitchedAdam
from truestep.verify.blackbox.catalogue.stepping import Group, State


class UphillLion(Lion):
    """Adds the update where it should subtract it."""

    def sign(self, blend: Tensor, group: Group) -> Tensor:
        return -super().sign(blend, group)


class TurningSGD(SGD):
    """Subtracts every gradient but the first from the momentum, so it turns uphill after a right step."""

    def next_buffer(self, buffer: Tensor, grad: Tensor, group: Group) -> Tensor:
        return super().next_buffer(buffer, -grad, group)


class GrowingLamb(Lamb):
    """Its weight decay has the wrong sign."""

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        return super().rule(weights, grad, state, group | {"weight_decay": -group["weight_decay"]})


class SubtractedEpsAdagrad(Adagrad):
    """Subtracts eps from the root."""

    def normalize(self, grad: Tensor, total: Tensor, group: Group) -> Tensor:
        return super().normalize(grad, total, group | {"eps": -group["eps"]})


class RestlessLion(Lion):
    """Takes the sign of zero to be -1."""

    def sign(self, blend: Tensor, group: Group) -> Tensor:
        return (blend > 0).to(blend.dtype).mul(2).sub(1)


class LiteralBetasAdamW(AdamW):
    """Corrects the bias for the default betas, whichever are given."""

    def correction(self, beta: float, step: int, group: Group) -> float:
        return super().correction(0.9 if beta == group["betas"][0] else 0.999, step, group)


class UnrootedCorrectionAdam(Adam):
    """Divides the root of the second moment by a bias correction that is not rooted."""

    def denominator(self, second: Tensor, correction: float, group: Group) -> Tensor:
        return super().denominator(second, correction**2, group)


class StuckCountAdam(Adam):
    """Never counts beyond its first step."""

    def count(self, param: Tensor, group: Group) -> None:
        self.state[param]["step"] = 1


class DoubleDecayAdamW(AdamW):
    """Adds its weight decay to the gradient too."""

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        return super().rule(weights, self.penalize(grad, weights, group), state, group)


class AddedMeanRMSprop(RMSprop):
    """Adds the squared mean where centering should subtract it."""

    def variance(self, square_avg: Tensor, grad_avg: Tensor) -> Tensor:
        return square_avg + grad_avg * grad_avg


class TroughAdam(Adam):
    """AMSGrad keeps the minimum."""

    def peak(self, state: State, group: Group) -> Tensor:
        peak = state["max_exp_avg_sq"] = torch.minimum(state["max_exp_avg_sq"], state["exp_avg_sq"])
        return peak


class DroppedSwitchAdam(SwitchedAdam):
    """Accepts bias_correction, and does not pass it to its parent."""

    def __init__(self, params: ParamsT, lr: float = 1e-3, bias_correction: bool = True) -> None:
        super().__init__(params, lr)


class SwallowedKeywordsSGD(OptimisticSGD):
    """Accepts its parent's optimism through **kwargs, and does not pass it on."""

    def __init__(self, params: ParamsT, lr: float = 1e-2, **kwargs: Any) -> None:
        kept = {name: kwargs[name] for name in ("maximize", "foreach") if name in kwargs}
        super().__init__(params, lr, **kept)


class MisspeltKeyAdam(SwitchedAdam):
    """Stores bias_correction under a key that its step does not read."""

    def __init__(self, params: ParamsT, lr: float = 1e-3, bias_correction: bool = True) -> None:
        super().__init__(params, lr)
        for group in (self.defaults, *self.param_groups):
            group["bias_corection"] = bias_correction


class ShiftedArgumentsRMSprop(RMSprop):
    """Passes momentum and weight_decay to its parent in each other's position."""

    def __init__(
        self, params: ParamsT, lr: float = 1e-2, momentum: float = 0.0, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, lr, 0.99, 1e-8, momentum, weight_decay)


class FixedFloorSGD(FlooredSGD):
    """Ignores its tiny eps."""

    def floor(self, group: Group) -> float:
        return 1e-30


class SingleKernelAdamW(AdamW):
    """The fused back end rounds float64 gradients to float32."""

    def gradient(self, param: Tensor, group: Group) -> Tensor:
        grad = super().gradient(param, group)
        return grad.float().to(grad.dtype) if group["fused"] else grad


class ShiftedStateRMSprop(RMSprop):
    """The foreach back end pairs the parameters of one shape that have gradients with the state of all."""

    def step_groups(self) -> None:
        for group in self.param_groups:
            for param in group["params"] if group["foreach"] else ():
                self.prepare(param, group)
        super().step_groups()

    def _owner(self, param: Tensor, group: Group) -> Tensor:
        if not group["foreach"]:
            return param
        alike: list[Tensor] = [x for x in group["params"] if (x.shape, x.dtype) == (param.shape, param.dtype)]
        return alike[[id(x) for x in alike if x.grad is not None].index(id(param))]

    def read_state(self, param: Tensor, group: Group) -> State:
        return super().read_state(self._owner(param, group), group)

    def write_state(self, param: Tensor, state: State, group: Group) -> None:
        super().write_state(self._owner(param, group), state, group)
