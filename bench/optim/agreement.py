"""Holds a path that has no oracle against a plainer one, on the workload itself."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.bench.optim.contenders import Build, Path
from truestep.bench.optim.spot_check import Sampler, Unchecked
from truestep.bench.suites.workloads import randomise
from truestep.impl.errors import KernelUnavailable
from truestep.verify.bounds import Array
from truestep.verify.core.errors import Violation

STEPS = 3
_ROUNDINGS = 8
"""Of the parameter, and of the update."""
_LEAST_SHARE = 1e-3
"""Of the update, since a path may work its scalars out in float32."""


class Agreement:
    def __init__(self, params: Sequence[Tensor], seed: int) -> None:
        self._params, self._seed = params, seed
        self._sampler, self._eps = Sampler(params, seed), torch.finfo(params[0].dtype).eps
        self._references: dict[Build, tuple[Array, Array]] = {}

    def warm_up(self, path: Path) -> tuple[Optimizer, Callable[[], object]]:
        """The optimizer and its step, once a few steps have agreed with its reference's."""
        if path.reference not in self._references:
            self._references[path.reference] = self._measure(path.reference)
        right, allowed = self._references[path.reference]
        optimizer, step = self._train(path.build, compiled=path.compiled)
        seen = self._values()
        if not np.isfinite(seen).all():
            raise Violation(f"{self._sampler.locate(int(np.argmin(np.isfinite(seen))))} is not finite")
        if self._is_wrong(off := np.abs(seen - right) > allowed):
            at = int(np.argmax(off))
            raise Violation(
                f"after {STEPS} steps {self._sampler.locate(at)} is {seen.flat[at]:.9g}, where the plainest "
                f"path has {right.flat[at]:.9g}"
            )
        return optimizer, step

    def _measure(self, reference: Build) -> tuple[Array, Array]:
        """Its values, and how far another path may be from them.

        A second run, with another seed and gradients moved by a rounding, shows how much of that is noise.
        """
        self.reset()
        start = self._values()
        self._train(reference)
        right = self._values()
        self._train(reference, disturbed=True)
        again = self._values()
        if not np.isfinite(right + again).all():
            raise Violation(f"the plainest path's values are not finite after {STEPS} steps")
        update = np.abs(right - start).max(axis=1, keepdims=True)
        noise = np.quantile(np.abs(again - right) / np.where(update > 0, update, np.inf), 0.99)
        share = max(_LEAST_SHARE, _ROUNDINGS * self._eps, 4 * float(noise))
        allowed = share * update + _ROUNDINGS * self._eps * np.abs(right)
        if not self._is_wrong(np.abs(right - start) > allowed):
            raise Unchecked("its step cannot be told from none, or from its own noise. Try --set lr=VALUE")
        return right, allowed

    def _is_wrong(self, off: Any) -> bool:
        """A rounding may turn a sign or a threshold, so a few elements may be far off."""
        return bool(off.sum() > 1 + 4 * self._eps * off.size or off.mean(axis=1).max() > 0.25)

    def _train(
        self, build: Build, *, compiled: bool = False, disturbed: bool = False
    ) -> tuple[Optimizer, Callable[[], object]]:
        self.reset()
        if disturbed:
            torch._foreach_mul_(self._grads(), 1 + self._eps)
        torch.manual_seed(self._seed + disturbed)
        try:
            optimizer = build(self._params)
            optimizer.step()  # Makes the state, so that one compilation serves all later steps.
            step: Callable[[], object] = optimizer.step
            if compiled:
                step = torch.compile(step)
            for _ in range(STEPS - 1):
                step()
        except KernelUnavailable:
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].removesuffix(".")
            raise Unchecked(f"it raised {type(error).__name__}: {cause}") from None
        if any(param.grad is None for param in self._params):
            raise Unchecked("its step clears .grad, so repeated steps would have nothing to do")
        return optimizer, step

    def reset(self) -> None:
        randomise([*self._params, *self._grads()], self._seed)

    def _grads(self) -> list[Tensor]:
        for param in self._params:
            if param.grad is None:  # A contender has cleared it.
                param.grad = torch.empty_like(param)
        return [param.grad for param in self._params if param.grad is not None]

    def _values(self) -> Array:
        return self._sampler.sample(self._params).reshape(len(self._params), -1)
