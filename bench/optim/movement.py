"""Checks an optimizer whose state the oracle cannot read, by how far it moves the parameters."""

import functools
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.bench.measure import footprint, state
from truestep.bench.measure.harness import Checked
from truestep.bench.optim.workload import SharedTensors
from truestep.bench.suites.workloads import parameters, randomise
from truestep.impl.errors import KernelUnavailable
from truestep.verify import bounds
from truestep.verify.bounds import Array
from truestep.verify.core.build import Build
from truestep.verify.core.errors import CannotRun, Violation

EXACT, NARROW = 0.002, 0.1
"""The share of a tensor's movement by which another package may differ: with float32 state, whose norms it
may sum in float32, and with state or matrix products in 8 or 16 bits."""
_SCALES = (1, 4, 0.5)
"""Of each step's new gradients. With steady ones Adam steps by their sign, whatever its state or clipping."""


class Movement:
    """Compares three steps with those that a reference takes in float32 from the same values."""

    def __init__(self, tensors: SharedTensors, reference: Build, reference_name: str) -> None:
        self._tensors, self._reference, self.reference = tensors, reference, reference_name

    def check(self, build: Build, share: float) -> Checked:
        tensors, (start, expected) = self._tensors, self._expected
        try:
            tensors.randomise()
            optimizer = self._train(build, tensors.params)
            self._judge(self._values(tensors.params), start, expected, share)
            tensors.randomise()
            grads = tensors.sampler.sample(tensors.grads)
            found = footprint.measure(optimizer.step, tensors.device, count_calls=False)
            overwrites = (tensors.sampler.sample(tensors.grads) != grads).any()
        finally:
            tensors.randomise()  # For the other contenders.
        restore = functools.partial(randomise, tensors.grads, tensors.seed + 1) if overwrites else None
        return Checked(optimizer.step, found, restore, state.bytes_per_parameter(optimizer))

    def _judge(self, actual: Array, start: Array, expected: Array, share: float) -> None:
        """Each step may also lose one spacing of the parameter, as stochastic rounding can."""
        moved, largest = expected - start, np.abs(start) + 2 * np.abs(expected - start)
        rounding = len(_SCALES) * bounds.spacing(largest, self._tensors.workload.dtype)
        if (np.abs(moved) <= rounding).all():
            raise CannotRun("its steps cannot be told from none")
        excess = np.maximum(np.abs(actual - expected) - rounding, 0)
        errors, sizes = np.linalg.norm(excess, axis=1), np.linalg.norm(moved, axis=1)
        if (wrong := np.flatnonzero(~(errors <= share * sizes))).size:
            at = int(wrong[0])
            raise Violation(
                f"after {len(_SCALES)} steps tensor {at} differs from {self.reference}'s by "
                f"{errors[at] / sizes[at]:.2%} of its movement, where {share:.1%} is allowed"
            )

    @functools.cached_property
    def _expected(self) -> tuple[Array, Array]:
        """The values before and after."""
        tensors = self._tensors
        tensors.randomise()
        params = tensors.params
        if params[0].dtype != torch.float32:
            params = parameters(tensors.workload.shapes, torch.float32, tensors.device)
            torch._foreach_copy_([x.detach() for x in params], [x.detach() for x in tensors.params])
        start = self._values(params)
        self._train(self._reference, params)
        return start, self._values(params)

    def _train(self, build: Build, params: Sequence[Tensor]) -> Optimizer:
        tensors = self._tensors
        torch.manual_seed(tensors.seed)
        try:
            with warnings.catch_warnings(action="ignore"):  # Packages announce what they deprecate.
                optimizer = build(params)
                for count, scale in enumerate(_SCALES, 1):
                    randomise(tensors.grads, tensors.seed + count)
                    for param, grad in zip(params, tensors.grads, strict=True):
                        param.grad = grad.mul_(scale).to(param.dtype)
                    optimizer.step()
        except KernelUnavailable:
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].removesuffix(".")
            raise CannotRun(f"it raised {type(error).__name__}: {cause}") from None
        return optimizer

    def _values(self, params: Sequence[Tensor]) -> Array:
        """A row for each tensor."""
        return self._tensors.sampler.sample(params).reshape(len(params), -1)
