"""The embedding workloads, for `truestep bench` and for asv."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

TABLES, ROWS, BATCH, BAG = 8, 200_000, 2048, 20
OPTIMIZERS = ("adagrad", "rowwise_adagrad", "sgd")
DIMS = (64, 128)
DISTRIBUTIONS = ("uniform", "zipf")


@functools.cache
def batches(distribution: str, device: str = "cpu", seed: int = 0) -> list[tuple[Tensor, Tensor]]:
    """Four batches of indices and offsets. One alone would find its rows in the cache."""
    random, count = np.random.default_rng(seed), TABLES * BATCH * BAG
    odds = np.arange(1, ROWS + 1) ** (-1.05 if distribution == "zipf" else 0.0)
    scattered = random.permutation(ROWS)  # Hashed ids do not put popular rows side by side.
    offsets = torch.arange(0, count + 1, BAG, device=device)
    drawn = scattered[random.choice(ROWS, (4, count), p=odds / odds.sum())]
    return [(torch.tensor(indices, device=device), offsets) for indices in drawn]


def gradient(dim: int, device: str = "cpu") -> Tensor:
    return torch.randn(BATCH, TABLES * dim, generator=torch.Generator().manual_seed(0)).to(device)


def stepper(
    module: Any, dim: int, distribution: str, device: str = "cpu", seed: int = 0
) -> Callable[[], None]:
    """Forward, backward and update, on each batch in turn."""
    inputs, grad = itertools.cycle(batches(distribution, device, seed)), gradient(dim, device)

    def step() -> None:
        module(*next(inputs)).backward(grad)

    return step
