"""Measures the norm of all gradients, once they are checked and before any scalar is worked out."""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from truestep.impl.compiler.tracing import GRAD_CLIP, GRAD_SCALE
from truestep.impl.optim.backends import differentiable
from truestep.impl.optim.step.batch import grad_mode
from truestep.impl.optim.step.inputs import Inputs, Setting
from truestep.impl.tensors import CPU

Squares: TypeAlias = Callable[[], Tensor]
"""Gives a row with the sum of the squares of each of some gradients, in float64 and over all ranks."""

_LARGEST = {dtype: torch.finfo(dtype).max for dtype in (torch.float32, torch.float64)}
_is_tracked, _is_on_device = attrgetter("tracked"), attrgetter("on_device")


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
        distinct = {id(setting): setting for setting in inputs.settings}
        modes = [setting.mode for setting in distinct.values()]
        tracked = any(map(_is_tracked, modes))
        stays = not tracked and all(map(_is_on_device, modes))
        scale = inputs.settings[0].values.get(GRAD_SCALE, 1.0)
        norm: Tensor | float
        with grad_mode(tracked):
            parts = [part for measure in squares if _has_values(part := measure())]
            if stays or tracked:
                norm = _norm_as_tensor(parts, scale)
                self.norm = norm.detach().to(dtype)
                is_finite = stays or math.isfinite(self.norm.item())
            else:
                norm = math.sqrt(_sum_on_host(parts)) / float(scale)
                is_finite = norm <= _LARGEST[dtype]
                self.norm = torch.scalar_tensor(
                    norm if is_finite else norm * math.inf, dtype=dtype, device=CPU
                )
            if stays:
                overflowed, earlier = ~self.norm.isfinite(), inputs.skip
                inputs.skip = overflowed if earlier is None else overflowed | earlier.to(overflowed)
            elif not is_finite:
                self.skips = True
                return
            clipped = {key: self._clipped(setting, norm) for key, setting in distinct.items()}
        inputs.settings[:] = [clipped[id(setting)] for setting in inputs.settings]

    def _clipped(self, setting: Setting, norm: Tensor | float) -> Setting:
        values, mode, limit = setting
        if limit is None or limit == math.inf:
            return setting
        coefficient: Tensor | float
        if isinstance(norm, Tensor) and mode.on_device:
            coefficient = limit / (norm + self._eps).nan_to_num(limit).clamp(min=limit)
        else:
            number = norm.item() if isinstance(norm, Tensor) else norm
            coefficient = limit / max(number + self._eps, limit)
        return Setting({**values, GRAD_CLIP: coefficient}, mode, limit)


def joined(parts: Sequence[Tensor]) -> Tensor:
    """On the first one's device, so that the host waits for them once at most."""
    return parts[0] if len(parts) == 1 else torch.cat([part.to(parts[0].device) for part in parts], 1)


def _has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def _norm_as_tensor(parts: Sequence[Tensor], scale: Tensor | float) -> Tensor:
    parts = parts or [torch.zeros((1, 1), dtype=torch.float64, device=CPU)]
    total = joined(parts).sum()
    root = differentiable.OPERATIONS["sqrt"](total) if total.requires_grad else total.sqrt()
    norm: Tensor = root / (scale.to(total.device) if isinstance(scale, Tensor) else scale)
    return norm


def _sum_on_host(parts: Sequence[Tensor]) -> float:
    """From the least up, so that neither the order of the parameters nor idle ones make a difference."""
    if not parts:
        return 0.0
    terms = np.sort(joined(parts).numpy(force=True), None)
    if terms[-1] < _LARGEST[torch.float64] / len(terms):
        return float(terms.cumsum()[-1])
    return sum(terms.tolist())  # It may overflow, of which numpy would warn.
