"""Muon: Jordan et al. 2024, with the learning-rate scaling of Liu et al. 2025, arXiv:2502.16982."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.impl.optim.batched import BatchedOptimizer
from truestep.impl.optim.checked_optimizer import defaults_from
from truestep.impl.optim.options import KINDS, Kind, Range

MUON_KINDS: Mapping[str, Kind] = {
    "lr": Range("learning rate", opening="Learning rate should be >= 0 but is"),
    "weight_decay": Range("weight_decay", opening="weight decay should be >= 0 but is"),
    "momentum": Range("momentum", opening="momentum should be >= 0 but is"),
    "nesterov": KINDS["nesterov"],
    "ns_coefficients": dict.fromkeys("abc", Range("Newton–Schulz coefficient", low=-math.inf)),
    "eps": KINDS["eps"],
    "ns_steps": Range("number of Newton–Schulz steps", high=100),
}
LR_SCALES: Mapping[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}
_FEW_PRODUCTS = 1 << 13
"""With no more multiplications in a matrix product, conversions cost more than they save."""


class Muon(BatchedOptimizer, torch.optim.Muon):
    """As `torch.optim.Muon`, and with `foreach`, which batches equal shapes. State: momentum_buffer."""

    _kinds = MUON_KINDS
    _counts_steps = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        foreach: bool | None = None,
    ) -> None:
        super().__init__(params, defaults_from(locals()))

    def _read_options(self, group: Mapping[str, Any], **how: bool) -> dict[str, Any]:
        values = super()._read_options(group, **how)
        return values | read_lr_scale(group, values) if how.get("checked", True) else values

    def _check_new_param(self, param: Tensor) -> None:
        if param.dim() != 2:
            raise ValueError(
                f"Muon only supports 2D parameters, and one has shape {tuple(param.shape)}. "
                "Give the others to an optimizer such as AdamW."
            )

    def _stepping_problem(self, param: Tensor) -> str | None:
        return "it is no longer a matrix" if param.dim() != 2 else super()._stepping_problem(param)

    def _state_shapes(self, param: Tensor) -> dict[str, tuple[int, ...]]:
        return {"momentum_buffer": tuple(param.shape)}

    def _update_stack(self, stack: Mapping[str, Tensor], h: Mapping[str, Any]) -> None:
        step_matrices(stack, h)


def read_lr_scale(group: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, bool]:
    """`adjust_lr_fn` as a switch for each of its choices. This checks what no range can."""
    if (adjustment := group.get("adjust_lr_fn")) not in (None, *LR_SCALES):
        raise ValueError(
            f"Adjust learning rate function {adjustment} is not supported. Use {', '.join(LR_SCALES)}."
        )
    if not values["ns_steps"].is_integer():
        raise ValueError(f"Invalid ns_steps: {values['ns_steps']}. It must be a whole number.")
    return {name: name == (adjustment or "original") for name in LR_SCALES}


def step_matrices(stack: Mapping[str, Tensor], h: Mapping[str, Any]) -> None:
    """Step "param" and "momentum_buffer" in place. Dimensions after the rows are flattened into columns."""
    param, grad = stack["param"], stack["grad"]
    direction = stack["momentum_buffer"].lerp_(grad, 1 - h["momentum"])
    if h["nesterov"]:
        direction = grad.lerp(direction, h["momentum"])
    direction = direction.flatten(2)
    rows, columns = direction.shape[1:]
    update = _orthogonalised(direction.mT, h).mT if rows > columns else _orthogonalised(direction, h)
    if h["weight_decay"]:
        param.mul_(1 - h["lr"] * h["weight_decay"])
    (lr_scale,) = (scale(rows, columns) for name, scale in LR_SCALES.items() if h[name])
    param.add_(update.reshape(param.shape), alpha=-h["lr"] * lr_scale)


def _orthogonalised(wide: Tensor, h: Mapping[str, Any]) -> Tensor:
    """Newton–Schulz in bfloat16, as in torch, on a stack of matrices with no more rows than columns."""
    # A CPU without bfloat16 instructions gets the same roundings sooner from its float32 products.
    products = wide.numel() * wide.shape[1]
    emulated = wide.is_cpu and products > _FEW_PRODUCTS and not torch.cpu._is_avx512_bf16_supported()

    def rounded(x: Tensor) -> Tensor:
        return x.bfloat16().float() if emulated else x.bfloat16()

    x = rounded(wide).contiguous()
    x = rounded(x / rounded(torch.linalg.matrix_norm(x, keepdim=True).clamp_(min=h["eps"])))
    for _ in range(int(h["ns_steps"])):
        gram = rounded(torch.bmm(x, x.mT))
        polynomial = rounded(torch.baddbmm(gram, gram, gram, beta=h["b"], alpha=h["c"]))
        x = rounded(torch.baddbmm(x, polynomial, x, beta=h["a"]))
    return x
