"""What a back end is given, and what it must do."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from truestep.impl.embedding.lookups import Integers, Lookups
from truestep.impl.embedding.settings import Settings
from truestep.impl.tensors import COMPUTE_DTYPE


@dataclass(frozen=True)
class Work:
    """Every tensor is contiguous, on one device, and of the size that the settings and lookups say.

    Only a table may have fewer rows than the settings say, if no index goes past them.
    """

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

    def sample_gradient(self, work: Work, grad: Tensor) -> Tensor:
        """The gradient of the per-sample weights, from that of the output."""

    def step(self, work: Work, grad: Tensor, update: Update) -> None:
        """Sum each row's gradient, from that of the output, and update the row."""


class Tables(NamedTuple):
    """A module's tensors, once they have been found to be as the kernels assume."""

    settings: Settings
    weights: list[Tensor]
    state: list[Tensor]
    backend: Backend
