"""The ordinary situations of a trainer, away from large float32 tensors: for `truestep bench` and for asv."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.impl import optim

from .cases import OPTIMIZERS, ready
from .workloads import WORKLOADS, Shape, parameters

USUAL_OPTIMIZERS = ("AdamW", "Adagrad")


@dataclass(frozen=True)
class Situation:
    title: str
    flag: str | None
    shapes: Sequence[Shape]
    dtype: str = "float32"
    group_each: bool = False
    """Whether every tensor is a parameter group of its own."""
    share_with_gradient: float = 1.0

    def build(self, cls: Callable[..., Any], options: Mapping[str, Any], params: Sequence[Tensor]) -> Any:
        groups = [{"params": [param]} for param in params] if self.group_each else params
        return ready(cls(groups, **options, **({self.flag: True} if self.flag else {})))


_LAYERS = ((1024, 1024), (1024,)) * 8
_SMALL = WORKLOADS["many-small"]
_CUT = [tuple(min(size, 2) for size in shape) for shape in WORKLOADS["resnet50"]]

SITUATIONS: Mapping[str, Situation] = {
    "no-flag-large": Situation("no flag, 8 × 1024² with biases", None, _LAYERS),
    "no-flag-small": Situation("no flag, 1,000 × 256", None, _SMALL),
    "foreach-bfloat16": Situation("foreach, bfloat16", "foreach", _LAYERS, "bfloat16"),
    "fused-float16": Situation("fused, float16", "fused", _LAYERS, "float16"),
    "fused-bfloat16": Situation("fused, bfloat16", "fused", _LAYERS, "bfloat16"),
    "fused-one-tensor": Situation("fused, one tensor of 64", "fused", [(64,)]),
    "fused-groups": Situation("fused, 300 groups of one tensor", "fused", _SMALL[:300], group_each=True),
    "fused-changing": Situation(
        "fused, another 60% of 600 gradients", "fused", _SMALL[:600], share_with_gradient=0.6
    ),
    "fused-small": Situation("fused, 1,000 × 256", "fused", _SMALL),
    "fused-host": Situation("fused, ResNet-50 cut to 2 a dimension", "fused", _CUT),
}


class ChangingGradients:
    """Gives a share of the parameters their gradients, and the others none. No choice is used twice."""

    def __init__(self, params: Sequence[Tensor], share: float, seed: int = 0) -> None:
        self._params, self._count = params, round(share * len(params))
        self._grads = [param.grad for param in params]
        self._random = np.random.default_rng(seed)

    def draw(self) -> NDArray[np.bool_]:
        """Returns which parameters now have one."""
        chosen = self._random.permutation(len(self._params)) < self._count
        for param, grad, has_one in zip(self._params, self._grads, chosen.tolist(), strict=True):
            param.grad = grad if has_one else None
        return chosen

    def give_all(self) -> None:
        for param, grad in zip(self._params, self._grads, strict=True):
            param.grad = grad


@functools.lru_cache(maxsize=1)
def _steady(name: str, key: str) -> Callable[[], object]:
    """Cached, because asv calls `setup` before every sample."""
    situation = SITUATIONS[key]
    params = parameters(situation.shapes, getattr(torch, situation.dtype))
    optimizer = situation.build(getattr(optim, name), OPTIMIZERS[name], params)
    gradients = ChangingGradients(params, situation.share_with_gradient)

    def step() -> None:
        if situation.share_with_gradient < 1:
            gradients.draw()  # asv has no way to keep this off the clock.
        optimizer.step()

    optimizer.step()
    step()
    return step


class Step:
    version = "1"
    params, param_names = (list(USUAL_OPTIMIZERS), list(SITUATIONS)), ("optimizer", "situation")
    repeat = (3, 10, 3.0)

    def setup(self, optimizer: str, situation: str) -> None:
        self.step = _steady(optimizer, situation)

    def time_step(self, *case: str) -> None:
        self.step()
