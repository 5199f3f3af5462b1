"""The elements of a workload that a check looks at."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.verify.bounds import Array
from truestep.verify.core.evidence import flat

_ENDS = 8
_INSIDE = 48


class Sampler:
    """Looks at both ends of each tensor, where vector loops go wrong, and at random places between."""

    def __init__(self, params: Sequence[Tensor], seed: int) -> None:
        rng = np.random.default_rng(seed)
        places = []
        for size in (param.numel() for param in params):
            places.append(np.r_[np.arange(-_ENDS, _ENDS) % size, rng.integers(size, size=_INSIDE)])
        self._places = torch.from_numpy(np.stack(places)).to(params[0].device)
        self._rows = self._places.unbind()

    @torch.no_grad()
    def sample(self, tensors: Iterable[Any]) -> Array:
        """Takes one tensor for each parameter. A single number is repeated."""
        pairs = zip(tensors, self._rows, strict=True)
        return flat(torch.cat([x.take(row) if x.dim() else x.expand(len(row)) for x, row in pairs]))

    def locate(self, at: int) -> str:
        return f"tensor {at // self._places.shape[1]}, element {int(self._places.view(-1)[at])}"
