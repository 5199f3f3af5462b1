"""The elements of a workload that a check looks at."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.impl.compiler.program import COMPENSATION
from truestep.verify.bounds import Array
from truestep.verify.bounds.formats import BLOCK
from truestep.verify.core.evidence import flat, real_name
from truestep.verify.oracle import storage

_ENDS = 8
_INSIDE = 48


class Sampler:
    """Looks at both ends of each tensor, where vector loops go wrong, and at random places between.

    With `in_blocks` it takes whole blocks of the 8-bit format: the first, the last and one between.
    """

    def __init__(self, params: Sequence[Tensor], seed: int, *, in_blocks: bool = False) -> None:
        rng = np.random.default_rng(seed)
        places = []
        for size in (param.numel() for param in params):
            if in_blocks:
                starts = np.array([[0], [rng.integers(size)], [size - 1]]) // BLOCK * BLOCK
                # A short block repeats its elements, which leaves its largest and smallest as they are.
                places.append((starts + np.arange(BLOCK) % (size - starts)).ravel())
            else:
                places.append(np.r_[np.arange(-_ENDS, _ENDS) % size, rng.integers(size, size=_INSIDE)])
        self.places = torch.from_numpy(np.stack(places)).to(params[0].device).unbind()
        """For each tensor."""
        self._indices: Sequence[int] = range(len(params))

    def of(self, indices: Sequence[int]) -> "Sampler":
        """For some of the tensors."""
        part = copy.copy(self)
        part.places, part._indices = tuple(self.places[i] for i in indices), indices
        return part

    @torch.no_grad()
    def sample(self, tensors: Iterable[Any]) -> Array:
        """Takes one tensor for each parameter. A single number is repeated."""
        pairs = zip(tensors, self.places, strict=True)
        return flat(torch.cat([x.take(row) if x.dim() else x.expand(len(row)) for x, row in pairs]))

    def values(self, params: Sequence[Tensor], states: Sequence[Mapping[str, Tensor]]) -> dict[str, Array]:
        """The parameters and their state as a rule sees them, read with the oracle's decoders."""
        found = {"param": self.sample(params)}
        for key in states[0]:
            column = [state[key] for state in states]
            if key == COMPENSATION:
                dropped, dtype = self._pairs(column, 1), real_name(params[0].dtype)
                found["param"] = storage.decode_compensated(found["param"], dropped, dtype)
            elif (name := key.removesuffix("_codes")) != key:
                scales = self._pairs([state[f"{name}_scales"] for state in states], BLOCK)
                found[name] = storage.decode_blocks(self.sample(column).astype(np.uint8), scales)
            elif key != "step" and not key.endswith("_scales"):
                found[key] = self.sample(column)
        return found

    def locate(self, at: int) -> str:
        tensor, place = divmod(at, len(self.places[0]))
        return f"tensor {self._indices[tensor]}, element {int(self.places[tensor][place])}"

    def _pairs(self, column: Sequence[Tensor], every: int) -> storage.Bytes:
        """Of tensors that have two bytes for `every` so many elements."""
        pairs = zip(column, self.places, strict=True)
        return torch.cat([x.view(-1, 2)[row[::every] // every] for x, row in pairs]).cpu().numpy()
