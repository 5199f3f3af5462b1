"""Compares a back end that has no oracle with a reference back end, on the workload itself.

Every sampled element must meet its bound, which is a few roundings of the parameter plus the largest of:

- a few roundings of its tensor's update;
- the reference's own noise, from a run with another seed and gradients that are one rounding larger;
- the jump that this element makes when each gradient is moved up, or down, by a few roundings. Only an
  element on the edge of a sign, a threshold or an underflow has one, and there a correct back end may fall
  on either side.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.bench.measure import footprint, state
from truestep.bench.measure.harness import Checked
from truestep.bench.measure.timing import Call
from truestep.bench.optim.workload import SharedTensors
from truestep.impl.errors import KernelUnavailable
from truestep.verify.bounds import Array
from truestep.verify.core.build import Build
from truestep.verify.core.errors import CannotRun, Violation

STEPS = 3
_ROUNDINGS = 8
"""Of the parameter, and of the update."""
_LEAST_SHARE = 1e-3
"""Of the update, since a back end may work its scalars out in float32."""
_NOISE_MARGIN = 4
"""Times the noise's 99th percentile, which for normal noise is ten standard deviations."""


class Agreement:
    def __init__(self, tensors: SharedTensors, reference: Build, reference_name: str) -> None:
        self._tensors, self._reference, self._name = tensors, reference, reference_name
        self._eps = torch.finfo(tensors.params[0].dtype).eps
        self.passed: Optimizer | None = None
        """The first correct contender."""

    def check(
        self, build: Build, *, count_calls: bool, compiled: bool = False, other_library: bool = False
    ) -> Checked:
        """A back end of an `other_library` than the reference's is not blamed for the reference's faults."""
        try:
            if self._expected is None:
                error = CannotRun if other_library else Violation
                raise error(f"the values of {self._name} are not finite after {STEPS} steps")
            expected, allowed = self._expected
            self._tensors.randomise()
            optimizer, step, restore = self._train(build, compiled=compiled)
            self._judge(self._values(), expected, allowed)
        except (Violation, CannotRun):
            self._tensors.randomise()  # It may have left anything in the shared tensors.
            raise
        self.passed = self.passed or optimizer
        found = footprint.measure(step, self._tensors.device, count_calls=count_calls)
        if restore:
            restore()
        return Checked(step, found, restore, state.bytes_per_parameter(optimizer))

    def _judge(self, actual: Array, expected: Array, allowed: Array) -> None:
        if (wrong := np.flatnonzero(~(np.abs(actual - expected) <= allowed))).size:
            at = int(wrong[0])
            raise Violation(
                f"after {STEPS} steps {self._tensors.sampler.locate(at)} is {actual.flat[at]:.9g}, where "
                f"{self._name} has {expected.flat[at]:.9g} and rounding explains {allowed.flat[at]:.2g}"
            )

    @functools.cached_property
    def _expected(self) -> tuple[Array, Array] | None:
        """The reference's values and how far another back end may be from each, if they are finite."""
        self._tensors.randomise()
        start = self._values()
        share = max(_LEAST_SHARE, _ROUNDINGS * self._eps)
        expected = self._reference_values()
        reseeded = self._reference_values(lambda grad: grad.mul_(1 + self._eps), reseed=True)
        nudged = [self._reference_values(functools.partial(_nudge, by)) for by in (share / 2, -share / 2)]
        if not np.isfinite([expected, reseeded]).all():
            return None

        update = np.abs(expected - start).max(axis=1, keepdims=True)
        noise = float(np.quantile(np.abs(reseeded - expected) / np.where(update > 0, update, np.inf), 0.99))
        # Twice what half the share gives, so an element that follows its gradient smoothly gains nothing.
        # A nudge that breaks the reference, as a zero may, allows nothing.
        jump = 2 * np.nan_to_num(np.abs(nudged - expected), posinf=0).max(axis=0)
        allowed = np.maximum(max(share, _NOISE_MARGIN * noise) * update, jump)
        allowed += _ROUNDINGS * self._eps * np.abs(expected)
        if (np.abs(expected - start) <= allowed).all():
            raise CannotRun("its step cannot be told from none, or from its own noise. Try --set lr=VALUE")
        return expected, allowed

    def _reference_values(
        self, disturb: Callable[[Tensor], object] | None = None, *, reseed: bool = False
    ) -> Array:
        self._tensors.randomise()
        if disturb:
            torch.manual_seed(self._tensors.seed)
            for grad in self._tensors.grads:
                disturb(grad)
        self._train(self._reference, reseed=reseed)
        return self._values()

    def _train(
        self, build: Build, *, compiled: bool = False, reseed: bool = False
    ) -> tuple[Optimizer, Call, Call | None]:
        """Every step gets the same gradients. The last result puts them back, if the step overwrites them."""
        tensors = self._tensors
        saved = [grad.clone() for grad in tensors.grads]

        def restore() -> None:
            for param, grad in zip(tensors.params, saved, strict=True):
                if param.grad is not None:
                    param.grad.copy_(grad)

        torch.manual_seed(tensors.seed + reseed)
        overwrites = False
        try:
            optimizer = build(tensors.params)
            step: Call = torch.compile(optimizer.step) if compiled else optimizer.step
            # The first makes the state, so that one compilation serves all later steps.
            calls: list[Call] = [optimizer.step, *[step] * (STEPS - 1)]
            for call in calls:
                call()
                pairs = zip(tensors.params, saved, strict=True)
                if not all(param.grad is None or param.grad.equal(grad) for param, grad in pairs):
                    overwrites = True
                    restore()
        except KernelUnavailable:
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].removesuffix(".")
            raise CannotRun(f"it raised {type(error).__name__}: {cause}") from None
        if any(param.grad is None for param in tensors.params):
            raise CannotRun("its step clears .grad, so repeated steps would have nothing to do")
        return optimizer, step, restore if overwrites else None

    def _values(self) -> Array:
        """A row for each tensor."""
        params = self._tensors.params
        return self._tensors.sampler.sample(params).reshape(len(params), -1)


def _nudge(share: float, grad: Tensor) -> None:
    """Move each element by `share` of itself, up or down as the seed decides.

    One whose square underflows, as happens in float16, is instead raised until it does not, or is lost.
    """
    number = torch.finfo(grad.dtype)
    least = number.tiny**0.5 * number.eps**0.5
    moved = grad.addcmul(grad, torch.empty_like(grad).bernoulli_().sub_(0.5), value=2 * share)
    grad.copy_(moved.where(grad.abs() >= least, grad.sign() * (least if share > 0 else 0)))
