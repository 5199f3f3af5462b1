"""Adafactor: Shazeer and Stern 2018, arXiv:1804.04235, with torch's use of lr and its floors."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.impl.optim.batched import BatchedOptimizer
from truestep.impl.optim.checked_optimizer import defaults_from
from truestep.impl.optim.options import KINDS, Kind, Range

_KINDS: Mapping[str, Kind] = {
    "lr": Range("learning rate", opening="Learning rate should be >= 0 but is"),
    "beta2_decay": Range("beta2_decay", -math.inf, 0, True, opening="beta2_decay should be <= 0 but is"),
    "eps": {
        "eps1": Range("epsilon1", optional=True, opening="epsilon1 should be >= 0 but is"),
        "eps2": Range("epsilon2", opening="epsilon2 should be >= 0 but is"),
    },
    "d": Range("d", low=1, high_allowed=True, opening="Clipping threshold d should be >= 1 but is"),
    "weight_decay": Range("weight_decay", opening="weight_decay should be >= 0 but is"),
    "maximize": KINDS["maximize"],
}


class Adafactor(BatchedOptimizer, torch.optim.Adafactor):
    """As `torch.optim.Adafactor`. State: step, with row_var and col_var, or for a vector variance."""

    _kinds = _KINDS
    _counts_steps = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, defaults_from(locals()))

    def _state_shapes(self, param: Tensor) -> dict[str, tuple[int, ...]]:
        if param.dim() < 2:
            return {"variance": tuple(param.shape)}
        *others, rows, columns = param.shape
        return {"row_var": (*others, rows, 1), "col_var": (*others, 1, columns)}

    def _update_stack(self, stack: Mapping[str, Tensor], h: Mapping[str, Any]) -> None:
        if stack["param"].dim() == 1:  # A reduction over no dimension would be over the whole stack.
            stack = {name: tensor.unsqueeze(1) for name, tensor in stack.items()}
        param, grad = stack["param"], stack["grad"]
        # Norms stand for root mean squares, and their factor joins the options, which saves calls.
        dims, root_size = tuple(range(1, param.dim())), math.sqrt(param.shape[1:].numel())
        floor = torch.finfo(h["dtype"]).eps if h["eps1"] is None else h["eps1"]
        weight = h["step"] ** h["beta2_decay"]
        work = torch.mul(param, param, out=param.new_empty(param.shape))  # The one temporary of full size.
        squares = work.sum(dims, keepdim=True)

        torch.mul(grad, grad, out=work)
        if "variance" in stack:
            torch.clamp_min(stack["variance"].lerp_(work, weight), floor**2, out=work)
        else:
            rows = stack["row_var"].lerp_(work.mean(-1, keepdim=True), weight)
            columns = stack["col_var"].lerp_(work.mean(-2, keepdim=True), weight)
            torch.mul(rows / rows.mean(-2, keepdim=True).clamp_(min=floor), columns, out=work)
            work.clamp_(min=floor**2)
        update = work.rsqrt_().mul_(grad)
        size = torch.linalg.vector_norm(update, dim=dims, keepdim=True)
        if h["weight_decay"]:
            param.mul_(1 - h["lr"] * h["weight_decay"])
        relative_rate = min(h["lr"], h["step"] ** -0.5) / root_size
        factor = relative_rate if h["maximize"] else -relative_rate
        least_norm, largest_size = h["eps2"] * root_size, h["d"] * root_size
        if size.numel() == 1 and size.is_cpu and type(size) is Tensor:  # Python is sooner with one number.
            norm, excess = max(math.sqrt(squares.item()), least_norm), max(size.item() / largest_size, 1)
            param.add_(update, alpha=factor * norm / excess)
        else:
            rate = squares.sqrt_().clamp_(min=least_norm).div_(size.div_(largest_size).clamp_(min=1))
            param.addcmul_(update, rate, value=factor)
