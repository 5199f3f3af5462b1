"""Faults that show only in a trainer: under a schedule, between modes, on several ranks, or in memory."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.verify.blackbox.catalogue.adam_bases import AdamW
from truestep.verify.blackbox.catalogue.bases import OptimisticSGD
from truestep.verify.blackbox.catalogue.sound_rounding import StochasticSGD
from truestep.verify.blackbox.catalogue.sound_trainer import (
    AveragingSGD,
    CompiledMomentum,
    CountingMomentum,
    HalvingWrapper,
    PlainMomentum,
)
from truestep.verify.blackbox.catalogue.stepping import Closure, Group, State


class ZeroWeightAveragingSGD(AveragingSGD):
    """Divides by the sum of the squared learning rates, which is zero at the start of a warm-up."""

    def share(self, weight: float, total: float) -> float:
        return weight / total


class BuiltRateDecayAdamW(AdamW):
    """Decays the weights at the learning rate that a group had when it was added."""

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self.param_groups[-1]["decay_lr"] = float(self.param_groups[-1]["lr"])

    def write_weights(self, param: Tensor, weights: Tensor, group: Group) -> None:
        extra = (group["decay_lr"] - group["lr"]) * group["weight_decay"]
        super().write_weights(param, weights - extra * self.read(param), group)


class SharedRateMomentum(PlainMomentum):
    """Turns lr into one tensor that all groups share, so scheduling one group schedules them all."""

    def __init__(self, params: ParamsT, lr: float | Tensor = 0.1) -> None:
        super().__init__(params, torch.as_tensor(lr))


class LeakingOptionSGD(OptimisticSGD):
    """A group with no optimism of its own gets that of the group before it."""

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self.defaults["optimism"] = self.param_groups[-1]["optimism"]


class StaleGroupsWrapper(HalvingWrapper):
    """After loading, its param_groups are no longer those that the wrapped optimizer reads."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)


class ConsumingLoadMomentum(PlainMomentum):
    """Empties the state of the checkpoint that it loads."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        state_dict["state"] = {}


class RoundingSaveMomentum(PlainMomentum):
    """Rounds its live state to bfloat16 after it has copied it into a checkpoint."""

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        saved["state"] = {index: dict(state) for index, state in saved["state"].items()}
        for state in self.state.values():
            state.update({name: x.bfloat16().to(x.dtype) for name, x in state.items()})
        return saved


class MergingLoadMomentum(PlainMomentum):
    """Loading keeps the momentum that it has, so a rollback does not roll it back."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own = dict(self.state)
        super().load_state_dict(state_dict)
        self.state.update(own)


class TogglingEvalSGD(AveragingSGD):
    """Does not look at its mode in eval(), so a second call extrapolates again."""

    def eval(self) -> None:
        for group in self.param_groups:
            self.swap(group, False)


class IdleEvalSGD(AveragingSGD):
    """Its eval() does nothing, so the averaged weights are never evaluated."""

    def eval(self) -> None:
        pass


class SpentGeneratorMomentum(PlainMomentum):
    """Checks its parameters before it hands them on, which uses up a generator."""

    def __init__(self, params: Iterable[Any], lr: float | Tensor = 0.1) -> None:
        if any(param is None for param in params):
            raise TypeError("A parameter is None")
        super().__init__(params, lr)


class FirstParameterMomentum(PlainMomentum):
    """Looks at each group's first parameter, which an empty group lacks."""

    def step(self, closure: Closure | None = None) -> Any:
        self.devices = [group["params"][0].device for group in self.param_groups]
        return super().step(closure)


class RepeatedClosureMomentum(PlainMomentum):
    """Calls the closure, and then passes it on to be called again."""

    def step(self, closure: Closure | None = None) -> Any:
        if closure:
            closure()
        return super().step(closure)


class ReseedingMomentum(PlainMomentum):
    """Seeds torch's global generator in every step, so dropout repeats its masks."""

    def update(self, param: Tensor, direction: Tensor, group: Group) -> None:
        torch.default_generator.manual_seed(0)
        super().update(param, direction, group)


class RebindingMomentum(PlainMomentum):
    """Assigns a new tensor to `.data`, so a flat buffer never sees the update."""

    def update(self, param: Tensor, direction: Tensor, group: Group) -> None:
        param.data = param.data.clone()
        super().update(param, direction, group)


class UncoalescedMomentum(PlainMomentum):
    """Never coalesces its sparse momentum, which grows with every step."""

    def compact(self, buffer: Tensor) -> Tensor:
        return buffer


class LastRowWinsMomentum(PlainMomentum):
    """Assigns the rows of a sparse update, so of a row that is named twice only one part counts."""

    def update(self, param: Tensor, direction: Tensor, group: Group) -> None:
        if direction.is_sparse and param.dim():
            param[direction._indices()[0]] -= direction._values() * float(group["lr"])
        else:
            super().update(param, direction, group)


class HoardingMomentum(PlainMomentum):
    """Appends every update to a list that it never reads."""

    def update(self, param: Tensor, direction: Tensor, group: Group) -> None:
        vars(self).setdefault("updates", []).append(direction)
        super().update(param, direction, group)


class GraphKeepingMomentum(PlainMomentum):
    """Updates its momentum with autograd on, so it holds the graph of every gradient that has one."""

    def momentum(self, grad: Tensor, state: State) -> Tensor:
        with torch.enable_grad():
            return super().momentum(grad, state)


class CyclicMomentum(PlainMomentum):
    """Stores one of its bound methods, so dropping it does not free its state."""

    def __init__(self, params: ParamsT, lr: float | Tensor = 0.1) -> None:
        super().__init__(params, lr)
        self.apply_update = self.update


class CastInPlaceMomentum(PlainMomentum):
    """Scales a cast of its momentum in place, which in bfloat16 is the momentum itself."""

    def update(self, param: Tensor, direction: Tensor, group: Group) -> None:
        if direction.dtype == torch.bfloat16:
            param.sub_(self.state[param]["momentum_buffer"].bfloat16().mul_(float(group["lr"])))
        else:
            super().update(param, direction, group)


class SignInPlaceMomentum(PlainMomentum):
    """Takes the sign of its momentum in place, so the next step starts from the sign."""

    def update(self, param: Tensor, direction: Tensor, group: Group) -> None:
        super().update(param, direction if direction.is_sparse else direction.sgn_(), group)


class SharedZerosMomentum(PlainMomentum):
    """Starts the momentum of all parameters of one shape from the same tensor, and updates it in place."""

    def momentum(self, grad: Tensor, state: State) -> Tensor:
        if grad.is_sparse:
            return super().momentum(grad, state)
        zeros = vars(self).setdefault("zeros", {}).setdefault(grad.shape, torch.zeros_like(grad))
        state.setdefault("momentum_buffer", zeros)
        return torch.add(state["momentum_buffer"].mul_(0.9), grad, out=state["momentum_buffer"])


class DefaultDtypeCountMomentum(CountingMomentum):
    """Counts its steps in a tensor of the default dtype."""

    def counter(self) -> Tensor:
        return torch.zeros(())


class GlobalDitherSGD(StochasticSGD):
    """Rounds with the global generator, so replicas with their own seeds drift apart."""

    def dither(self, weights: Tensor) -> Tensor:
        return torch.randint(1 << 16, weights.shape, dtype=torch.int32, device=weights.device)


class LocalUpdateMomentum(PlainMomentum):
    """Unwraps the update of a DTensor, and not the parameter that it is subtracted from."""

    def update(self, param: Tensor, direction: Tensor, group: Group) -> None:
        super().update(param, direction.to_local() if hasattr(direction, "to_local") else direction, group)


class GlobalShapeMomentum(PlainMomentum):
    """Works on a DTensor's shard in a buffer of the whole parameter's shape."""

    def update(self, param: Tensor, direction: Tensor, group: Group) -> None:
        if hasattr(direction, "to_local"):
            direction.to_local().add_(torch.zeros(param.shape, device=param.device))
        super().update(param, direction, group)


class UntraceableMomentum(CompiledMomentum):
    """Its compiled helper branches on a tensor's value, which fullgraph=True does not allow."""

    def limit(self, direction: Tensor) -> Tensor:
        size = direction.abs().sum()
        return direction / size if size > 1 else direction
