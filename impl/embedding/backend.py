"""What a back end is given, and what it must do."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from truestep.impl.embedding.lookups import Integers, Lookups
from truestep.impl.embedding.settings import Settings
from truestep.impl.tensors import COMPUTE_DTYPE


@dataclass(frozen=True)
class Work:
    """Every tensor is contiguous, on one device, and of the size that the settings and lookups say."""

    settings: Settings
    weights: Sequence[Tensor]
    state: Sequence[Tensor]
    """Empty for SGD."""
    lookups: Lookups
    sample_weights: Tensor | None
    """In the compute type, as the state, the output and its gradient are."""

    @property
    def dtype(self) -> torch.dtype:
        return self.weights[0].dtype

    @property
    def device(self) -> torch.device:
        return self.weights[0].device

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=COMPUTE_DTYPE[self.dtype], device=self.device)

    def table_words(self, keys: Sequence[int] | None = None) -> Integers:
        """For each table: the addresses of its weights and state, its rows, its dim and its rounding key."""
        words = np.zeros((len(self.weights), 5), np.int64)
        words[:, 0] = [tensor.data_ptr() for tensor in self.weights]
        words[:, 1] = [tensor.data_ptr() for tensor in self.state] or 0
        words[:, 2:4] = self.settings.tables
        words[:, 4] = keys or 0
        return words


@dataclass(frozen=True)
class Update:
    scalars: Sequence[float]
    """The values of the program's scalar terms."""
    keys: Sequence[int] | None
    """For each table, if rounding is stochastic."""


class Backend(Protocol):
    def forward(self, work: Work) -> Tensor:
        """The pooled output."""

    def backward(self, work: Work, grad: Tensor, update: Update | None, sample_grad: Tensor | None) -> None:
        """Fill `sample_grad`, if given, from the rows as they are. Then take the update, if there is one."""
