"""What one step of a built-in optimizer must leave at the sampled places."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.bench.optim.sampler import Sampler
from truestep.impl.optim.options import STEP_OPTIONS
from truestep.verify import bounds, oracle
from truestep.verify.bounds import Array, Bounded, Precision
from truestep.verify.core.errors import Violation
from truestep.verify.core.evidence import flat
from truestep.verify.optim import snapshots
from truestep.verify.optim.registry import Entry
from truestep.verify.oracle import storage

WHOLE = 5000
"""The most elements of a tensor that the oracle is given whole."""
_WHOLE_TENSORS = 8
_BATCH = 1 << 18
"""Tensors are copied for the loop about so many elements at a time."""
_NUDGE = 64
"""Roundings by which the loop's gradients are moved up, and down."""
_ROUNDINGS = 8
_SURE = 30
"""So many expected events all fail to happen with a probability below 1e-13."""

States = Sequence[Mapping[str, Tensor]]


class Expectation:
    def __init__(self, entry: Entry, asked: Mapping[str, Any]) -> None:
        self._entry, self._asked = entry, asked
        # Never the contender's own param_groups: one that changed an option would agree with itself.
        self.options = {**entry.defaults, **asked}
        self.reduces = not oracle.is_elementwise(entry.oracle, {})
        """Whether an element's step depends on the rest of its tensor."""

    def norm(self, params: Sequence[Tensor], precision: Precision) -> Bounded | None:
        """That of all their gradients, if the step clips by it."""
        if self.options.get("max_grad_norm") is None:
            return None
        pieces = (x for param in params if param.grad is not None for x in param.grad.view(-1).split(_BATCH))
        norms = torch.stack([torch.linalg.vector_norm(x, dtype=torch.float64) for x in pieces])
        # A piece's norm stands for its elements, whose squares have the same relative error. The sum's
        # bound must still count them all.
        found = oracle.grad_norm([(flat(norms), precision)])
        additions = sum(param.numel() for param in params)
        return Bounded(found.value, found.error + additions * 2.0**-53 * found.value, floor=0.0)

    def of_step(
        self,
        params: Sequence[Tensor],
        states: States,
        sampler: Sampler,
        count: int,
        precision: Precision,
        norm: Bounded | None,
    ) -> dict[str, Bounded]:
        """Call it before step number `count`.

        The oracle takes seconds for a million elements. So where a rule needs whole tensors and they are
        many or large, it gives the state, and truestep's loop the parameters.
        """

        def step(values: Mapping[str, Array], grad: Array) -> dict[str, Bounded]:
            state = {key: x for key, x in values.items() if key != "param"}
            given = (values["param"], grad, state, self.options, count, precision)
            return oracle.step(self._entry.oracle, *given, norm=norm)

        if self.reduces and len(params) <= _WHOLE_TENSORS and max(map(Tensor.numel, params)) <= WHOLE:
            each = [
                step(snapshots.take(param, state, self.options).values, flat(_grad(param)))
                for param, state in zip(params, states, strict=True)
            ]
            return {key: _sampled([x[key] for x in each], sampler) for key in each[0]}
        before = sampler.values(params, states)
        expected = step(before, sampler.sample(map(_grad, params)))
        if self.reduces:
            eps = torch.finfo(torch.promote_types(params[0].dtype, torch.float32)).eps
            low, high = self._by_the_loop(params, states, sampler, count, norm, _NUDGE * eps)
            value = (low + high) / 2
            error = np.abs(high - low) + _ROUNDINGS * eps * np.abs(value - before["param"])
            if norm is not None:  # The clipped gradients are no better than their norm.
                error += float(norm.error / norm.value) * np.abs(value - before["param"])
            unrounded = Bounded(value, error + 2 * eps * np.abs(value), precision)
            expected["param"] = oracle.stored("param", unrounded, self.options, precision)
        return expected

    def check_rounding(self, seen: Array, expected: Bounded, dtype: str) -> None:
        """Rounding to nearest is within stochastic rounding's bound, and takes less time."""
        if storage.of_param(dtype, self.options).encoding != "stochastic":
            return
        distance = np.abs(seen - expected.value) / bounds.spacing(expected.value, dtype)
        farther = np.minimum(distance, 1 - distance)  # The chance of the farther neighbour.
        clear = (farther > 0) & (farther < 0.4)
        if farther[clear].sum() > _SURE and (distance[clear] < 0.5).all():
            raise Violation(f"all {clear.sum()} parameters that would show it were rounded to nearest")

    def _by_the_loop(
        self,
        params: Sequence[Tensor],
        states: States,
        sampler: Sampler,
        count: int,
        norm: Bounded | None,
        nudge: float,
    ) -> tuple[Array, Array]:
        """With smaller and with larger gradients, which put an element on either side of a threshold."""
        options = {key: x for key, x in self._asked.items() if key not in STEP_OPTIONS}
        scale = 1.0 if norm is None else min(1.0, self.options["max_grad_norm"] / float(norm.value))
        ends = itertools.accumulate(map(Tensor.numel, params))
        results: tuple[list[Array], list[Array]] = [], []
        for _, batch in itertools.groupby(enumerate(ends), lambda pair: pair[1] // _BATCH):
            indices = [index for index, _ in batch]
            decoded = [self._decoded(params[i], states[i]) for i in indices]
            for result, factor in zip(results, (1 - nudge, 1 + nudge), strict=True):
                copies = [{key: x.clone() for key, x in each.items()} for each in decoded]
                weights = [each.pop("param") for each in copies]
                optimizer = self._entry.cls(weights, **options, max_grad_norm=None, foreach=False)
                for index, weight, state in zip(indices, weights, copies, strict=True):
                    weight.grad = _grad(params[index]).to(weight.dtype) * (scale * factor)
                    if count > 1:
                        optimizer.state[weight] = {**state, "step": torch.tensor(count - 1.0)}
                optimizer.step()
                result.append(sampler.of(indices).sample(weights))
        return np.concatenate(results[0]), np.concatenate(results[1])

    def _decoded(self, param: Tensor, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        found = {"param": param.detach(), **{key: x for key, x in state.items() if key != "step"}}
        if any(x.dtype == torch.uint8 for x in found.values()):
            values = snapshots.take(param, state, self.options).values
            found = {key: torch.from_numpy(x).view(param.shape) for key, x in values.items()}
        dtype = torch.promote_types(param.dtype, torch.float32)
        return {key: x.to(param.device, dtype) for key, x in found.items()}


def _grad(param: Tensor) -> Tensor:
    assert param.grad is not None
    return param.grad


def _sampled(wholes: Sequence[Bounded], sampler: Sampler) -> Bounded:
    pairs = list(zip(wholes, (row.cpu().numpy() for row in sampler.places), strict=True))
    errors = [np.broadcast_to(x.error, x.value.shape)[row] for x, row in pairs]
    return Bounded(np.concatenate([x.value[row] for x, row in pairs]), np.concatenate(errors))
