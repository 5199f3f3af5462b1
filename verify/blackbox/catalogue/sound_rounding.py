"""Sound optimizers that round differently from their bases, or from one back end to another."""

import torch
from torch import Tensor

from truestep.verify.blackbox.catalogue.adam_bases import Adam, AdamW
from truestep.verify.blackbox.catalogue.bases import SGD, Adagrad
from truestep.verify.blackbox.catalogue.stepping import HALF, Group, State, as_real


class ReorderedAdamW(AdamW):
    """The fused back end sums the decay and the update before it applies them."""

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        if not group["fused"]:
            return super().rule(weights, grad, state, group)
        update = self.direction(grad, state, group).add(weights, alpha=group["weight_decay"])
        return weights.add(update, alpha=-group["lr"])


class LerpAdam(Adam):
    """The foreach back end interpolates the first moment where the others multiply and add."""

    def first_moment(self, exp_avg: Tensor, grad: Tensor, group: Group) -> Tensor:
        if group["foreach"]:
            return exp_avg.lerp(grad, 1 - group["betas"][0])
        return super().first_moment(exp_avg, grad, group)


class ReciprocalAdagrad(Adagrad):
    """The fused back end multiplies by a reciprocal where the others divide."""

    def normalize(self, grad: Tensor, total: Tensor, group: Group) -> Tensor:
        if group["fused"]:
            return grad * total.sqrt().add(group["eps"]).reciprocal()
        return super().normalize(grad, total, group)


class Float32ScalarsAdamW(AdamW):
    """The foreach back end holds its bias corrections in float32, whatever the parameter's dtype."""

    def correction(self, beta: float, step: int, group: Group) -> float:
        exact = super().correction(beta, step, group)
        return float(torch.tensor(exact, dtype=torch.float32)) if group["foreach"] else exact


class NativeHalfSGD(SGD):
    """Keeps state in the parameter's dtype. Only the fused back end does half-precision maths in float32."""

    def allocate(self, param: Tensor) -> Tensor:
        return torch.zeros_like(param)

    def step_group(self, params: list[Tensor], group: Group) -> None:
        self.widen = bool(group["fused"] or getattr(self, "grad_scale", None) is not None)
        super().step_group(params, group)

    def read(self, tensor: Tensor) -> Tensor:
        return super().read(tensor) if self.widen else as_real(tensor).clone()


class StochasticSGD(SGD):
    """Rounds bfloat16 weights up or down at random, without bias."""

    def write_weights(self, param: Tensor, weights: Tensor, group: Group) -> None:
        if param.dtype == torch.bfloat16:
            exact = weights.detach().float()
            bits = (exact.view(torch.int32) + self.dither(exact)) & -(1 << 16)
            # Adding the rounding error, which is exact, lets derivatives pass straight through.
            weights = weights + (bits.view(torch.float32) - exact)
        super().write_weights(param, weights, group)

    def dither(self, weights: Tensor) -> Tensor:
        """Seeded from the weights, which are the same on every replica and after a resume."""
        generator = torch.Generator().manual_seed(int(weights.view(torch.int32).sum()))
        noise = torch.randint(1 << 16, weights.shape, dtype=torch.int32, generator=generator)
        return noise.to(weights.device)


class KahanAdamW(AdamW):
    """Carries what rounding takes from half-precision weights into the next step."""

    def prepare(self, param: Tensor, group: Group) -> None:
        super().prepare(param, group)
        if param.dtype in HALF and "compensation" not in self.state[param]:
            self.state[param]["compensation"] = self.allocate(param)

    def weights(self, param: Tensor, group: Group) -> Tensor:
        weights = super().weights(param, group)
        return weights.add(self.state[param]["compensation"]) if param.dtype in HALF else weights

    def write_weights(self, param: Tensor, weights: Tensor, group: Group) -> None:
        super().write_weights(param, weights, group)
        if param.dtype in HALF:
            self.state[param]["compensation"].copy_((weights - param.float()).detach())
