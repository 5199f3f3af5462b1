"""Faults towards the training loop: its gradients, learning rate, closure and GradScaler."""

from typing import Any

import torch
from torch import Tensor

from truestep.verify.blackbox.catalogue.adam_bases import Adam, AdamW
from truestep.verify.blackbox.catalogue.bases import SGD, Adadelta, Adagrad, Lion, OptimisticSGD, RMSprop
from truestep.verify.blackbox.catalogue.stepping import HALF, Closure, Group, State


class NesterovEditsGradSGD(SGD):
    """With nesterov and no decay, the foreach back end adds the momentum to `.grad` in place."""

    def foreach_step(self, params: list[Tensor], group: Group) -> None:
        super().foreach_step(params, group)
        if group["nesterov"] and group["momentum"] and not (group["weight_decay"] or group["maximize"]):
            for param in params:
                assert param.grad is not None
                param.grad.add_(self.state[param]["momentum_buffer"], alpha=group["momentum"])


class MaximizeEditsGradLion(Lion):
    """The foreach back end negates `.grad` in place for maximize."""

    def gradient(self, param: Tensor, group: Group) -> Tensor:
        grad = super().gradient(param, group)
        if group["foreach"] and group["maximize"] and param.grad is not None:
            param.grad.neg_()
        return grad


class AliasedHistorySGD(OptimisticSGD):
    """Keeps `.grad` itself as the previous gradient, so a reused buffer overwrites it."""

    def write_state(self, param: Tensor, state: State, group: Group) -> None:
        grad = self.allocate(param)
        self.write(grad, state["previous_grad"])
        unconverted = not group["maximize"] and param.dtype not in HALF
        self.state[param]["previous_grad"] = param.grad if unconverted else grad


class AliasedMomentumSGD(SGD):
    """Takes the first gradient as its momentum buffer without copying it."""

    def write_state(self, param: Tensor, state: State, group: Group) -> None:
        converted = group["maximize"] or group["weight_decay"] or group["fused"] or param.dtype in HALF
        if "momentum_buffer" in state and not converted and not group["differentiable"]:
            self.state[param].setdefault("momentum_buffer", param.grad)
        super().write_state(param, state, group)


class TensorRateAdagrad(Adagrad):
    """Applies lr_decay with `/=`, which changes a tensor learning rate for good."""

    def options(self, group: Group) -> Group:
        return dict(group)

    def rate(self, step: int, group: Group) -> float:
        rate = group["lr"]
        rate /= 1 + (step - 1) * group["lr_decay"]
        return float(rate)


class AutotunedLion(Lion):
    """The fused back end's autotuning repeats the in-place update on a parameter's first step."""

    def fused_step(self, params: list[Tensor], group: Group) -> None:
        for _ in range(2 if self.state[params[0]]["step"] == 1 else 1):
            super().fused_step(params, group)


class NoGradClosureRMSprop(RMSprop):
    """Calls the closure with autograd off, so its backward pass raises."""

    def evaluate(self, closure: Closure) -> Any:
        with torch.no_grad():
            return closure()


class LostLossAdadelta(Adadelta):
    """Does not return the closure's loss."""

    def evaluate(self, closure: Closure) -> Any:
        super().evaluate(closure)


class LateClosureAdam(Adam):
    """Calls the closure after the update, and so steps by stale gradients."""

    def step(self, closure: Closure | None = None) -> Any:
        super().step()
        return None if closure is None else self.evaluate(closure)


class SkipCountsAdamW(AdamW):
    """On the fused back end, a step that GradScaler skips still advances the step count."""

    def skip(self) -> None:
        for group in self.param_groups:
            for param in self.active(group):
                self.prepare(param, group)
                self.count(param, group)


class SkipSeedsMomentumSGD(SGD):
    """On the fused back end, a skipped first step leaves the overflowed gradient as the momentum."""

    def skip(self) -> None:
        for group in self.param_groups:
            for param in self.active(group):
                if group["momentum"] and "momentum_buffer" not in self.state[param]:
                    self.write_state(param, {"momentum_buffer": self.gradient(param, group)}, group)


class StillScaledSGD(SGD):
    """The fused back end takes over unscaling from GradScaler and does not do it."""

    def unscale(self, grad: Tensor) -> Tensor:
        return grad
