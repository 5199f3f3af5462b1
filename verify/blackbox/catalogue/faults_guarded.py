"""Faults in code that small tensors, default options and a few steps never run."""

from torch import Tensor

from truestep.verify.blackbox.catalogue.sound_guarded import BlockSGD, GuardedSGD, RotatedAdam
from truestep.verify.blackbox.catalogue.stepping import Group


class LargeDefaultRateSGD(GuardedSGD):
    """A large tensor takes the constructor's learning rate, and not its group's."""

    def rate_of_large(self, group: Group) -> float:
        return float(self.defaults["lr"]) / 2


class VolumeCrashSGD(GuardedSGD):
    """Takes a parameter of five dimensions for one of four."""

    def for_volumes(self, update: Tensor, group: Group) -> Tensor:
        return update.permute(0, 1, 2, 3) / 2


class ShapedMaximizeSGD(GuardedSGD):
    """Under one value of a string option, the gradient is negated a second time for maximize."""

    def shaped(self, update: Tensor, group: Group) -> Tensor:
        return -update.tanh() if group["maximize"] else update.tanh()


class SharedLimitSGD(GuardedSGD):
    """With a limit in its group, halves it for whichever parameter happens to be stepped first."""

    def limited(self, update: Tensor, limit: float, group: Group) -> Tensor:
        limit, self.has_limited = limit if hasattr(self, "has_limited") else limit / 2, True
        return super().limited(update, limit, group)


class UnsavedRestartsSGD(GuardedSGD):
    """Counts its periodic restarts in an attribute, which no checkpoint has."""

    restarts = 0

    def restarted(self, buffer: Tensor, group: Group) -> Tensor:
        self.restarts = 1
        return buffer / 2

    def options(self, group: Group) -> Group:
        options = super().options(group)
        return options | {"lr": options["lr"] / (1 + self.restarts)}


class LargeUndecayedSGD(BlockSGD):
    """The code for tensors with quantised state leaves out the weight decay."""

    def decay_of_large(self, group: Group) -> float:
        return 0.0


class StaleBasisAdam(RotatedAdam):
    """Leaves the momentum in the old basis when it changes to a new one."""

    def carried_over(self, momentum: Tensor, old: Tensor, new: Tensor) -> Tensor:
        return momentum
