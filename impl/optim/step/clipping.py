"""Measures the norm of all gradients, once they are checked and before any scalar is worked out."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from truestep.impl.compiler.tracing import GRAD_CLIP, GRAD_SCALE
from truestep.impl.optim.step.inputs import Inputs, Setting
from truestep.impl.tensors import CPU

Squares: TypeAlias = Callable[[], Tensor]
"""Gives the sum of the squares of each of some gradients, in float64 and over all ranks."""


class Clipping:
    """One step's. The coefficient is `max_grad_norm / (norm + eps)`, and at most 1."""

    def __init__(self, eps: float) -> None:
        self._eps = eps
        self.norm: Tensor | None = None
        self.skips = False
        """Whether the host knows that the norm is not finite."""

    def apply(self, inputs: Inputs, squares: Sequence[Squares], dtype: torch.dtype) -> None:
        """Give each group its coefficient. This may communicate, so it happens once in a step.

        `dtype` is that of the step's arithmetic, in which the norm must be finite.
        """
        if self.norm is not None:
            return
        modes = [setting.mode for setting in inputs.settings]
        tracked = any(mode.tracked for mode in modes)
        stays = not tracked and all(mode.on_device for mode in modes)
        with torch.set_grad_enabled(tracked):
            parts = [measure() for measure in squares] or [torch.zeros(1, dtype=torch.float64, device=CPU)]
            device, scale = parts[0].device, inputs.settings[0].values.get(GRAD_SCALE, 1.0)
            if stays or tracked:
                total = torch.cat([part.to(device) for part in parts]).sum()
            else:
                total = torch.tensor(_exact_sum(parts), dtype=torch.float64, device=CPU)
            # The root's slope at zero is infinite, and autograd would multiply it by zero.
            root = torch.where(total == 0, 0, torch.where(total == 0, 1, total).sqrt()) if tracked else None
            norm = (total.sqrt() if root is None else root) / _beside(total, scale)
            self.norm = norm.detach().to(dtype)
            if stays:
                overflowed = ~self.norm.isfinite()
                earlier = inputs.skip
                inputs.skip = overflowed if earlier is None else overflowed | (earlier.to(device) != 0)
            elif not math.isfinite(self.norm.item()):
                self.skips = True
                return
            distinct = {id(setting): setting for setting in inputs.settings}
            clipped = {key: self._clipped(setting, norm) for key, setting in distinct.items()}
        inputs.settings[:] = [clipped[id(setting)] for setting in inputs.settings]

    def _clipped(self, setting: Setting, norm: Tensor) -> Setting:
        if (limit := setting.max_grad_norm) is None:
            return setting
        coefficient: Tensor | float
        if limit == math.inf:
            coefficient = 1.0
        elif setting.mode.on_device:
            coefficient = limit / (norm + self._eps).nan_to_num(limit).clamp(min=limit)
        else:
            coefficient = limit / max(norm.item() + self._eps, limit)
        return setting._replace(values={**setting.values, GRAD_CLIP: coefficient})


def _exact_sum(parts: Sequence[Tensor]) -> float:
    """The order of the parameters and of their batches makes no difference to it."""
    try:
        return math.fsum(x for part in parts for x in part.tolist())
    except OverflowError:
        return math.inf


def _beside(tensor: Tensor, value: Tensor | float) -> Tensor | float:
    return value.to(tensor.device) if isinstance(value, Tensor) else value
