"""Parameters that one back end steps together."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from truestep.impl.errors import StepRefused
from truestep.impl.optim.backends.base import Backend, Lists, Scalars
from truestep.impl.optim.graph import Program, evaluate, formula
from truestep.impl.optim.tensors import COMPUTE_DTYPE


class Batch:
    """A back end lowered for some lists, and the means to tell whether it still fits. It keeps no tensor."""

    def __init__(self, program: Program, lists: Lists, lower: type[Backend]) -> None:
        self._lazy_grads = any(grad.is_conj() or grad.is_neg() for grad in lists["grad"])
        self._largest = torch.finfo(COMPUTE_DTYPE[lists["param"][0].dtype.to_real()]).max
        self.backend = lower(program, self._resolved(lists))
        self._fingerprints = {
            name: lower.grad_fingerprint(column) if name == "grad" else lower.fingerprint(column)
            for name, column in lists.items()
        }

    def fits(self, lists: Lists) -> bool:
        """Whether `lists` are laid out as the original ones, with all but the gradients in the same place."""
        return all(self._fingerprints[name].fits(column) for name, column in lists.items())

    def prepare(
        self, lists: Lists, options: Mapping[str, Any], counts: NDArray[np.float64]
    ) -> Callable[[], None]:
        """The step that takes each tensor to its entry of `counts`, ready to take."""
        distinct, which = counts[:1], np.zeros(len(counts), np.intp)
        if (counts != counts[0]).any():
            distinct, which = np.unique(counts, return_inverse=True)
        rows = [self._scalars({**options, "step": count}) for count in distinct.tolist()]
        return self.backend.prepare(self._resolved(lists), Scalars(rows, which))

    def _scalars(self, options: Mapping[str, Any]) -> list[Any]:
        values = [evaluate(node, options) for node in self.backend.scalars]
        for node, value in zip(self.backend.scalars, values, strict=True):
            if not abs(value) <= self._largest:
                raise StepRefused(
                    f"{formula(node)} is {value:g}, which is too large for the step's arithmetic. "
                    "Use smaller options, or float64 parameters."
                )
        return values

    def _resolved(self, lists: Lists) -> Lists:
        if not self._lazy_grads:
            return lists
        return {**lists, "grad": [grad.resolve_conj().resolve_neg() for grad in lists["grad"]]}
