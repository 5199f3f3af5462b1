"""SparseAdam: one rule, on only the elements that a sparse gradient lists."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.impl.errors import StepRefused
from truestep.impl.optim import rules
from truestep.impl.optim.backends.base import Backend
from truestep.impl.optim.backends.rows import Rows
from truestep.impl.optim.base import RuleOptimizer
from truestep.impl.optim.checked_optimizer import defaults_from
from truestep.impl.optim.choice import BackendChoice


class SparseAdam(RuleOptimizer):
    """As `torch.optim.SparseAdam`. State: step, exp_avg, exp_avg_sq."""

    _rule = rules.sparse_adam
    _takes_sparse = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, defaults_from(locals()))

    def backend(self, group: int = 0) -> BackendChoice:
        return BackendChoice("loop", "the gradients are sparse")

    def state_dict(self) -> dict[str, Any]:
        with self.register_state_dict_post_hook(_with_whole_counts, prepend=True):
            return super().state_dict()

    def _check_param(self, param: Tensor) -> None:
        if param.layout != torch.strided:
            raise ValueError("SparseAdam requires dense parameter tensors. Only their gradients are sparse.")
        if param.is_complex():
            raise ValueError("SparseAdam does not support complex parameters. Use Adam.")

    def _backend_for(self, name: str, values: Mapping[str, Any], grad: Tensor) -> type[Backend]:
        if not grad.is_sparse:
            raise StepRefused(
                "SparseAdam does not support dense gradients. Use Adam, or an embedding with sparse=True."
            )
        return Rows


def _with_whole_counts(optimizer: torch.optim.Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """torch's class counts in an int, and given a tensor would work its corrections out in float32."""
    states = {
        index: {key: int(value) if key == "step" else value for key, value in state.items()}
        for index, state in checkpoint["state"].items()
    }
    return {**checkpoint, "state": states}
