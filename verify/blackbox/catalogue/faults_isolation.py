"""Faults by which one parameter's step depends on the others, or on which gradients are there."""

from collections.abc import Hashable
from itertools import takewhile

import torch
from torch import Tensor

from truestep.verify.blackbox.catalogue.adam_bases import Adam, AdamW, Lamb
from truestep.verify.blackbox.catalogue.bases import SGD, Adagrad, Lion, RMSprop
from truestep.verify.blackbox.catalogue.stepping import Group, State, as_real


class DecayPerDtypeLion(Lion):
    """The foreach back end decays the whole group once for each dtype in it."""

    def foreach_step(self, params: list[Tensor], group: Group) -> None:
        for param in self.active(group):
            self.write(param, self.decay(self.read(param), group))
        super().foreach_step(params, group | {"weight_decay": 0.0})


class FirstDtypeSGD(SGD):
    """The foreach back end casts every gradient to the dtype of the group's first parameter."""

    def gradient(self, param: Tensor, group: Group) -> Tensor:
        grad = super().gradient(param, group)
        return grad.to(as_real(group["params"][0]).dtype).to(grad.dtype) if group["foreach"] else grad


class FirstStepCountAdamW(AdamW):
    """The fused back end uses the first parameter's step count for all."""

    def progress(self, param: Tensor) -> Hashable:
        return frozenset(self.state[param])


class LateGradientSGD(SGD):
    """The fused back end assumes that all parameters have a momentum buffer or that none has."""

    def progress(self, param: Tensor) -> Hashable:
        return None


class MissingGradientEndsRMSprop(RMSprop):
    """Stops at the first parameter without a gradient, where it should pass over it."""

    def active(self, group: Group) -> list[Tensor]:
        leading = takewhile(lambda param: param.grad is not None, group["params"])
        return super().active(group | {"params": list(leading)})


class IdleDecayAdamW(AdamW):
    """The foreach back end also decays parameters that have no gradient."""

    def step_group(self, params: list[Tensor], group: Group) -> None:
        super().step_group(params, group)
        for param in group["params"]:
            if group["foreach"] and param.grad is None:
                self.write(param, self.decay(self.read(param), group))


class ZeroGradientSkippedAdam(Adam):
    """The fused back end treats an all-zero gradient as missing, so momentum stops."""

    def active(self, group: Group) -> list[Tensor]:
        params = super().active(group)
        return [param for param in params if self.gradient(param, group).any()] if group["fused"] else params


class PooledTrustLamb(Lamb):
    """The multi-tensor back end takes one trust ratio for all its tensors."""

    def foreach_step(self, params: list[Tensor], group: Group) -> None:
        self.fused_step(params, group)


class IdleGroupEndsAdagrad(Adagrad):
    """Returns at a group with no gradients, so later groups do not step."""

    def step_groups(self) -> None:
        with torch.no_grad():
            for group in takewhile(self.active, self.param_groups):
                self.step_group(self.active(group), self.options(group))


class StateByShapeLion(Lion):
    """The foreach back end looks momentum up by shape, so parameters of one shape read the first one's."""

    def read_state(self, param: Tensor, group: Group) -> State:
        if group["foreach"]:
            alike = (p for p in self.active(group) if (p.shape, p.dtype) == (param.shape, param.dtype))
            param = next(alike)
        return super().read_state(param, group)
