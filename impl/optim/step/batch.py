"""Parameters that one back end steps together."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from truestep.impl.compiler.graph import Node
from truestep.impl.compiler.terms import evaluate, formula
from truestep.impl.compiler.tracing import Program, held_name
from truestep.impl.errors import StepRefused
from truestep.impl.optim.backends.base import Backend, Lists, Scalars
from truestep.impl.optim.step.fingerprint import SparseFingerprint
from truestep.impl.optim.tensors import COMPUTE_DTYPE


class Batch:
    """A back end lowered for some lists, and the means to tell whether it still fits. It keeps no tensor."""

    def __init__(self, program: Program, lists: Lists, lower: type[Backend]) -> None:
        sparse = lists["grad"][0].is_sparse
        self._densify = sparse and not lower.takes_sparse
        self._lazy_grads = any(grad.is_conj() or grad.is_neg() for grad in lists["grad"])
        self.device, self.dtype = lists["param"][0].device, COMPUTE_DTYPE[lists["param"][0].dtype.to_real()]
        self._largest = torch.finfo(self.dtype).max
        self.backend = lower(program, self._resolved(lists))
        for_grads = SparseFingerprint if sparse else lower.grad_fingerprint
        self._fingerprints = {
            name: for_grads(column) if name == "grad" else lower.fingerprint(column)
            for name, column in lists.items()
        }

    def fits(self, lists: Lists) -> bool:
        """Whether `lists` are laid out as the original ones, with all but the gradients in the same place."""
        return all(self._fingerprints[name].fits(column) for name, column in lists.items())

    def terms(self, options: Mapping[str, Any], held: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The back end's scalar terms, and what becomes of the numbers that a parameter's state holds."""
        count = held.get("step", 0) + 1
        values = {**options, **{held_name(key): x for key, x in held.items()}, "step": count}
        known: dict[Node, Any] = {}
        new = {key: self._value(node, values, known) for key, node in self.backend.program.numbers.items()}
        return [self._value(x, values, known) for x in self.backend.scalars], {**held, **new, "step": count}

    def prepare(self, lists: Lists, scalars: Scalars) -> Callable[[], None]:
        return self.backend.prepare(self._resolved(lists), scalars)

    def _value(self, node: Node, options: Mapping[str, Any], known: dict[Node, Any]) -> Any:
        try:
            value = size = evaluate(node, options, known)
        except (ArithmeticError, ValueError) as error:
            raise StepRefused(f"{formula(node)} has no value with these options: {error}.") from None
        if isinstance(value, Tensor):
            size = float(value.detach().double().abs().max()) if value.is_cpu else 0.0
        if abs(size) <= self._largest:
            return value
        if node in self.backend.program.limits and not math.isnan(size):
            return value if isinstance(value, Tensor) else math.copysign(math.inf, value)
        raise StepRefused(
            f"{formula(node)} is {size:g}, which is too large for the step's arithmetic. "
            "Use smaller options, or float64 parameters."
        )

    def _resolved(self, lists: Lists) -> Lists:
        if self._densify:
            return {**lists, "grad": [grad.to_dense() for grad in lists["grad"]]}
        if not self._lazy_grads:
            return lists
        return {**lists, "grad": [grad.resolve_conj().resolve_neg() for grad in lists["grad"]]}
