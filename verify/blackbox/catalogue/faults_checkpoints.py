"""Faults that show when a run is saved and resumed."""

from collections import deque
from typing import Any

from torch import Tensor

from truestep.verify.blackbox.catalogue.adam_bases import Adam, AdamW
from truestep.verify.blackbox.catalogue.bases import SGD, Adadelta, Adagrad, Lion, RMSprop
from truestep.verify.blackbox.catalogue.stepping import Group


def _without(name: str, checkpoint: dict[str, Any]) -> dict[str, Any]:
    states = checkpoint["state"].items()
    return checkpoint | {
        "state": {key: {k: v for k, v in state.items() if k != name} for key, state in states}
    }


class UnsavedStepAdagrad(Adagrad):
    """Leaves the step count out of checkpoints, so lr_decay starts again."""

    def state_dict(self) -> dict[str, Any]:
        return _without("step", super().state_dict())


class UnsavedPeakAdam(Adam):
    """Leaves AMSGrad's maximum out of checkpoints."""

    def state_dict(self) -> dict[str, Any]:
        return _without("max_exp_avg_sq", super().state_dict())


class UnsavedWarmupLion(Lion):
    """Counts its warm-up steps in an attribute, which no checkpoint holds."""

    steps_taken = 0

    def step_groups(self) -> None:
        self.steps_taken += 1
        super().step_groups()

    def options(self, group: Group) -> Group:
        options = super().options(group)
        return options | {"lr": options["lr"] * min(1.0, self.steps_taken / 5)}


class RoundedOnLoadAdamW(AdamW):
    """Loading rounds the float32 moments of a half-precision parameter to its dtype."""

    def restore(self, param: Tensor, saved: Tensor) -> Tensor:
        return super().restore(param, saved.to(param.dtype))


class UnsafeCheckpointRMSprop(RMSprop):
    """Keeps a deque in its groups, so a checkpoint does not load with weights_only=True."""

    def options(self, group: Group) -> Group:
        options = super().options(group)
        group.setdefault("recent_lrs", deque(maxlen=8)).append(options["lr"])
        return options


class StaleOptionsAdadelta(Adadelta):
    """Loading keeps the constructor's options and drops the saved ones, such as a scheduled lr."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pairs = zip(self.param_groups, state_dict["param_groups"], strict=True)
        groups = [own | {"params": saved["params"]} for own, saved in pairs]
        super().load_state_dict(state_dict | {"param_groups": groups})


class ReseededMomentumSGD(SGD):
    """Knows its first step by an attribute, so it overwrites loaded momentum with the gradient."""

    started = False

    def step_groups(self) -> None:
        if not self.started:
            for state in self.state.values():
                state.pop("momentum_buffer", None)
        self.started = True
        super().step_groups()
