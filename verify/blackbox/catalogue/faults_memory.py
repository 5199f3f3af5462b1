"""Faults that depend on a tensor's size or layout. None reaches outside a tensor's storage."""

import math
from itertools import takewhile

import torch
from torch import Tensor

from truestep.verify.blackbox.catalogue.adam_bases import Adam, AdamW, Lamb
from truestep.verify.blackbox.catalogue.bases import SGD, Adagrad, Lion, RMSprop
from truestep.verify.blackbox.catalogue.stepping import HALF, Group, tensors


def _reinterpreted(tensor: Tensor, like: Tensor) -> Tensor:
    """The elements of `tensor` in the order they lie in memory, indexed by the layout of `like`."""
    return tensor.clone().as_strided(like.shape, torch.empty_like(like).stride())


class GradStridesAdamW(AdamW):
    """The fused back end assumes that a gradient is laid out like its parameter."""

    def gradient(self, param: Tensor, group: Group) -> Tensor:
        grad = super().gradient(param, group)
        return _reinterpreted(grad, self.read(param)) if group["fused"] else grad


class StateStridesAdam(Adam):
    """The fused back end assumes that loaded state is laid out like its parameter."""

    def prepare(self, param: Tensor, group: Group) -> None:
        super().prepare(param, group)
        if group["fused"]:
            for name, value in tensors(self.state[param]).items():
                self.state[param][name] = _reinterpreted(value, param)


class GapsSGD(SGD):
    """The fused back end writes a parameter as if its elements had no gaps between them."""

    def write_weights(self, param: Tensor, weights: Tensor, group: Group) -> None:
        if group["fused"]:
            param = param.as_strided(param.shape, torch.empty_like(param).stride())
        super().write_weights(param, weights, group)


class OffsetAdagrad(Adagrad):
    """The fused back end reads a parameter from the start of its storage, ignoring its offset."""

    def weights(self, param: Tensor, group: Group) -> Tensor:
        return self.read(param.as_strided(param.shape, param.stride(), 0) if group["fused"] else param)


class OverrunLion(Lion):
    """The fused back end stores whole vectors of 8, which zeroes what follows a parameter in its buffer."""

    def write_weights(self, param: Tensor, weights: Tensor, group: Group) -> None:
        super().write_weights(param, weights, group)
        if group["fused"] and param.numel() and param.is_contiguous():
            end = int(param.storage_offset()) + param.numel()
            room = param.untyped_storage().nbytes() // param.element_size() - end
            param.as_strided((min(-param.numel() % 8, room),), (1,), end).zero_()


class LostCopyRMSprop(RMSprop):
    """The foreach back end updates a temporary copy of a parameter that is not contiguous."""

    def write_weights(self, param: Tensor, weights: Tensor, group: Group) -> None:
        super().write_weights(param.contiguous() if group["foreach"] else param, weights, group)


class ViewLamb(Lamb):
    """Flattens with `view`, which raises for channels_last and transposed parameters."""

    def norm(self, tensor: Tensor) -> Tensor:
        return super().norm(tensor.view(-1))


class HalfVectorsSGD(SGD):
    """The fused back end stores only the scalar tail of a half-precision parameter, not its vectors of 16."""

    def write_weights(self, param: Tensor, weights: Tensor, group: Group) -> None:
        if group["fused"] and param.dtype in HALF:
            body = param.numel() // 16 * 16
            weights = torch.cat([param.flatten()[:body], weights.flatten()[body:]]).view(param.shape)
        super().write_weights(param, weights, group)


class LastChunkAdamW(AdamW):
    """The fused back end rounds its count of 2048-element chunks down, so a large tensor's tail stays put."""

    def write_weights(self, param: Tensor, weights: Tensor, group: Group) -> None:
        if group["fused"]:
            done = max(1, weights.numel() // 2048) * 2048
            untouched = self.read(param).flatten()[done:]
            weights = torch.cat([weights.flatten()[:done], untouched]).view(weights.shape)
        super().write_weights(param, weights, group)


class FullLaunchLion(Lion):
    """The foreach back end drops the tensor that overflows a launch of 24."""

    def foreach_step(self, params: list[Tensor], group: Group) -> None:
        for start in range(0, len(params), 25):
            super().foreach_step(params[start : start + 24], group)


class EmptyEndsLaunchAdam(Adam):
    """An empty tensor ends a foreach launch, so the parameters after it stay put."""

    def foreach_step(self, params: list[Tensor], group: Group) -> None:
        super().foreach_step(list(takewhile(Tensor.numel, params)), group)


class EmptyMeanLamb(Lamb):
    """Divides by the number of elements, which raises for an empty parameter."""

    def norm(self, tensor: Tensor) -> Tensor:
        return super().norm(tensor) * (1 / math.sqrt(tensor.numel()))


class ScalarSkippedRMSprop(RMSprop):
    """The foreach back end takes a 0-d parameter for an empty one and skips it."""

    def foreach_step(self, params: list[Tensor], group: Group) -> None:
        super().foreach_step([param for param in params if min(param.shape, default=0)], group)
