"""The random generators that a run may draw from, as data that a checkpoint can hold."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def capture(batches: Any = None) -> dict[str, Any]:
    """The global generators, and any that the loader has of its own."""
    numpy: Any = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (numpy[0], numpy[1].tolist(), *numpy[2:]),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "loader": [generator.get_state() for generator in _generators(batches)],
    }


def restore(state: Mapping[str, Any], batches: Any = None) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
    restore_loader(state["loader"], batches)


def restore_loader(states: list[torch.Tensor], batches: Any) -> None:
    for generator, state in zip(_generators(batches), states, strict=False):
        generator.set_state(state)


def _generators(batches: Any) -> list[torch.Generator]:
    found = (getattr(x, "generator", None) for x in (batches, *samplers(batches)))
    return [x for x in found if isinstance(x, torch.Generator)]


def samplers(batches: Any) -> list[Any]:
    return [getattr(x, "sampler", None) for x in (batches, getattr(batches, "batch_sampler", None))]
