"""Holds a contender's step on the workload itself against the oracle, at a sample of every tensor."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.verify import bounds, oracle
from truestep.verify.bounds import Array, Precision
from truestep.verify.core.errors import Violation, blaming
from truestep.verify.core.evidence import Evidence, flat, real_name
from truestep.verify.optim.subject import Subject

Taken = TypeVar("Taken")

_ENDS = 8
_INSIDE = 48


class Unchecked(Exception):
    """The bounds are too wide here to tell a step from none."""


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
        """One tensor for each parameter. A single number is repeated."""
        pairs = zip(tensors, self._rows, strict=True)
        return flat(torch.cat([x.take(row) if x.dim() else x.expand(len(row)) for x, row in pairs]))

    def locate(self, at: int) -> str:
        return f"tensor {at // self._places.shape[1]}, element {int(self._places.view(-1)[at])}"


class SpotCheck:
    def __init__(self, params: Sequence[Tensor], seed: int) -> None:
        self._params = params
        sampler = Sampler(params, seed)
        self._sample, self._locate = sampler.sample, sampler.locate

    def step(self, subject: Subject, optimizer: Optimizer, count: int, take: Callable[[], Taken]) -> Taken:
        """Call `take` for the optimizer's step number `count`."""
        grad = self._sample(param.grad for param in self._params)
        state = self._values(optimizer)
        param = state.pop("param")
        with blaming(f"step() of {subject}"):
            taken = take()
        seen = self._values(optimizer)
        precision = Precision(real_name(self._params[0].dtype), subject.rounding)
        options: Mapping[str, Any] = optimizer.param_groups[0]
        expected = oracle.step(subject.entry.oracle, param, grad, state, options, count, precision)
        Evidence().judge(seen, expected, self._locate, "the oracle")
        for key, values in seen.items():
            if (broken := np.flatnonzero(~np.isfinite(values))).size:
                raise Violation(f"{key!r} of {self._locate(int(broken[0]))} is {values[broken[0]]}")
        if not (bounds.share(param, expected["param"]) > bounds.LIMIT).any():
            raise Unchecked(f"in {precision.dtype}, the bounds cannot tell this step from none")
        return taken

    def _values(self, optimizer: Optimizer) -> dict[str, Array]:
        states = [optimizer.state.get(param, {}) for param in self._params]
        values = {key: self._sample(state[key] for state in states) for key in states[0] if key != "step"}
        return {"param": self._sample(self._params), **values}
