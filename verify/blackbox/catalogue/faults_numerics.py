"""Faults of number formats, degenerate values and long runs."""

import torch
from torch import Tensor

from truestep.verify.blackbox.catalogue.adam_bases import Adam, AdamW, Lamb
from truestep.verify.blackbox.catalogue.bases import SGD, Adagrad, Lion, RMSprop
from truestep.verify.blackbox.catalogue.sound_rounding import KahanAdamW, StochasticSGD
from truestep.verify.blackbox.catalogue.stepping import HALF, Group, as_real


def _rounded(value: float, param: Tensor) -> float:
    return float(torch.tensor(value, dtype=as_real(param).dtype))


class ComplexSquareAdagrad(Adagrad):
    """Squares a complex gradient whole, not its real and imaginary parts."""

    def read(self, tensor: Tensor) -> Tensor:
        return tensor.clone() if tensor.is_complex() else super().read(tensor)


class ComplexSignLion(Lion):
    """The foreach back end steps a complex parameter by z / |z|, not by the sign of each part."""

    def foreach_step(self, params: list[Tensor], group: Group) -> None:
        super().foreach_step(params, group | {"complex": params[0].is_complex()})

    def sign(self, blend: Tensor, group: Group) -> Tensor:
        if group.get("complex"):
            return as_real(torch.complex(*blend.unbind(-1)).sgn())
        return super().sign(blend, group)


class TruncatingSGD(SGD):
    """Converts to bfloat16 by dropping bits, which always rounds towards zero."""

    def write_weights(self, param: Tensor, weights: Tensor, group: Group) -> None:
        if param.dtype == torch.bfloat16:
            exact = weights.detach().float()
            weights = weights + ((exact.view(torch.int32) & -(1 << 16)).view(torch.float32) - exact)
        super().write_weights(param, weights, group)


class ShortDitherSGD(StochasticSGD):
    """Stochastic rounding draws 15 random bits for the 16 it drops, which biases it towards zero."""

    def dither(self, weights: Tensor) -> Tensor:
        return super().dither(weights) >> 1


class UncompensatedDecayAdamW(KahanAdamW):
    """Applies decay outside its Kahan summation, so small decay vanishes in bfloat16."""

    def step_group(self, params: list[Tensor], group: Group) -> None:
        for param in params:
            self.write(param, self.decay(self.read(param), group))
        super().step_group(params, group | {"weight_decay": 0.0})


class HalfDecayFactorAdamW(KahanAdamW):
    """The fused back end rounds 1 - lr * weight_decay to the parameter's dtype, often to 1 in bfloat16."""

    def fused_step(self, params: list[Tensor], group: Group) -> None:
        if params[0].dtype in HALF and group["lr"]:
            factor = _rounded(1 - group["lr"] * group["weight_decay"], params[0])
            group = group | {"weight_decay": (1 - factor) / group["lr"]}
        super().fused_step(params, group)


class HalfBetasAdam(Adam):
    """The fused back end rounds betas to the parameter's dtype, and 0.999 is 1 in bfloat16."""

    def fused_step(self, params: list[Tensor], group: Group) -> None:
        if params[0].dtype in HALF:
            group = group | {"betas": tuple(_rounded(beta, params[0]) for beta in group["betas"])}
        super().fused_step(params, group)


class HalfNormLamb(Lamb):
    """Sums squared weights in their own dtype, which overflows in float16 at a norm of 256."""

    def weights(self, param: Tensor, group: Group) -> Tensor:
        self.param_dtype = param.dtype
        return super().weights(param, group)

    def norm(self, tensor: Tensor) -> Tensor:
        return tensor.double().square().sum().to(self.param_dtype).double().sqrt()


class HalfStepCountAdamW(AdamW):
    """Counts steps in the parameter's dtype, so the count stops at 256 in bfloat16."""

    def count(self, param: Tensor, group: Group) -> None:
        self.state[param]["step"] = int(_rounded(self.state[param]["step"] + 1, param))


class CorrectionTableAdam(Adam):
    """The fused back end looks bias corrections up in a table, and reuses its last entry after step 400."""

    def correction(self, beta: float, step: int, group: Group) -> float:
        return super().correction(beta, min(step, 400) if group["fused"] else step, group)


class ByteStepAdagrad(Adagrad):
    """The fused back end passes the step count in one byte, so lr_decay starts again after 256 steps."""

    def rate(self, step: int, group: Group) -> float:
        return super().rate((step - 1) % 256 + 1 if group["fused"] else step, group)


class ZeroSignLion(Lion):
    """Computes a sign as x / |x|, which is NaN where the gradient has always been zero."""

    def sign(self, blend: Tensor, group: Group) -> Tensor:
        return blend / blend.abs()


class ZeroUpdateLamb(Lamb):
    """Guards the trust ratio against zero weights but not against a zero update, which gives NaN."""

    def trust(self, weight_norm: Tensor, update_norm: Tensor) -> Tensor:
        return torch.where(weight_norm > 0, weight_norm / update_norm, 1.0)


class NegativeVarianceRMSprop(RMSprop):
    """The centered variance can round below zero under a steady gradient, which gives NaN."""

    def variance(self, square_avg: Tensor, grad_avg: Tensor) -> Tensor:
        return square_avg - grad_avg * grad_avg
