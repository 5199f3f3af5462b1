"""Step counts in one buffer, so that a thousand of them advance in one operation."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.impl.optim.fingerprint import Fingerprint


def count_dtype() -> torch.dtype:
    """The dtype that torch.optim gives to `state["step"]`."""
    return torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32


class Counters:
    """The `state["step"]` tensors of some parameters, which all point into `values`.

    Each tensor has a storage of its own, so it is saved and copied as torch.optim's would be.
    """

    def __init__(self, states: Sequence[dict[str, Any]], fingerprint: type[Fingerprint]) -> None:
        counts = [float(state.get("step", 0)) for state in states]
        self.values = np.array(counts, dtype=f"f{count_dtype().itemsize}")
        self._tensors = [torch.from_numpy(self.values[i, ...]) for i in range(len(states))]
        self._fingerprint = fingerprint(self._tensors)

    def install(self, states: Iterable[dict[str, Any]]) -> None:
        """Point each state's counter into the buffer, keeping the tensor object where there is one."""
        for counter, state in zip(self._tensors, states, strict=True):
            old = state.get("step")
            if type(old) is Tensor and old.is_cpu and not (old.requires_grad or old.is_inference()):
                old.data = counter
            else:
                state["step"] = counter

    def are_in(self, states: Sequence[dict[str, Any]]) -> bool:
        """Whether the states' counters still point into the buffer."""
        return self._fingerprint.fits([state["step"] for state in states])
