"""What a module's `state_dict` holds beside its tables. Every entry is a tensor, as safetensors needs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

FORMAT = 1


class Progress(NamedTuple):
    lr: float
    seed: int
    updates: int
    """How many have been taken. With the seed, it decides the next one's rounding."""


KEYS = ("format", *Progress._fields)


def entries(progress: Progress) -> dict[str, Tensor]:
    return {
        key: torch.tensor(value, dtype=torch.float64 if key == "lr" else torch.int64, device="cpu")
        for key, value in zip(KEYS, (FORMAT, *progress), strict=True)
    }


def problems(saved: Mapping[str, Any], own: Mapping[str, Tensor], prefix: str) -> list[str]:
    """Why `saved` cannot be loaded into a module whose own entries are `own`. A missing key is no reason."""
    found = []
    for key, value in saved.items():
        if key in own and not (isinstance(value, Tensor) and value.shape == own[key].shape):
            given = (
                f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            )
            found.append(
                f"{prefix}{key} must have shape {tuple(own[key].shape)}, but the checkpoint has {given}"
            )
        elif key == "format" and value.item() != FORMAT:
            return [f"{prefix}format is {value.item()}, and this release reads {FORMAT}. Upgrade truestep"]
    kinds = [sorted({key.rpartition("_")[0] for key in keys if "sum_" in key}) for keys in (saved, own)]
    if all(kinds) and kinds[0] != kinds[1]:
        found.append(f"{prefix}{kinds[0][0]}_0 is another optimizer's state: this one keeps {kinds[1][0]}_0")
    return found
