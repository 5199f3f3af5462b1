"""SparseAdam: one rule, on only the elements that a sparse gradient lists."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.impl.compiler.program import Program
from truestep.impl.errors import StepRefused
from truestep.impl.optim import rules
from truestep.impl.optim.backends.base import Backend
from truestep.impl.optim.backends.rows import Rows
from truestep.impl.optim.base import RuleOptimizer, with_own_options
from truestep.impl.optim.checked_optimizer import Group, defaults_from
from truestep.impl.optim.choice import BackendChoice
from truestep.impl.optim.step.storage import Storage
from truestep.impl.tensors import is_shared


@with_own_options
class SparseAdam(RuleOptimizer, torch.optim.SparseAdam):
    """As `torch.optim.SparseAdam`. State: step, exp_avg, exp_avg_sq."""

    _rule = rules.sparse_adam
    _counts_in_ints = True
    _takes_sparse = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        state_format: str | None = None,
        rounding: str = "nearest",
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, defaults_from(locals()))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """torch's class counts in an int, and given a tensor would work its corrections out in float32."""
        super().__setstate__(state)
        for group in self.param_groups:
            for own in filter(None, map(self.state.get, group["params"])):
                if isinstance(own.get("step"), Tensor) and not is_shared(own["step"]):
                    own["step"] = int(own["step"])

    def _choose_backend(self, group: Group) -> BackendChoice:
        return BackendChoice("loop", "the gradients are sparse")

    def _checked_storage(self, group: Mapping[str, Any], values: Mapping[str, Any]) -> Storage:
        found = super()._checked_storage(group, values)
        if found.state_format == "8bit":
            raise ValueError(
                'SparseAdam cannot use state_format="8bit": it steps only the listed elements, and those '
                'share their scales with others. Use "bfloat16".'
            )
        return found

    def _check_new_param(self, param: Tensor) -> None:
        super()._check_new_param(param)
        if param.layout != torch.strided:
            raise ValueError("SparseAdam requires dense parameter tensors. Only their gradients are sparse.")
        if param.is_complex():
            raise ValueError("SparseAdam does not support complex parameters. Use Adam.")

    def _backend_for(
        self, name: str, values: Mapping[str, Any], grad: Tensor, program: Program
    ) -> type[Backend]:
        if not grad.is_sparse:
            raise StepRefused(
                "SparseAdam does not support dense gradients. Use Adam, or an embedding with sparse=True."
            )
        return Rows
