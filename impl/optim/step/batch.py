"""Parameters that one back end steps together. Here options and counts become the back end's scalars."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from truestep.impl.compiler.graph import Node
from truestep.impl.compiler.terms import evaluate, formula
from truestep.impl.compiler.tracing import Program, state_scalar_name
from truestep.impl.errors import StepRefused
from truestep.impl.optim.backends.base import Backend, Lists, Scalars
from truestep.impl.optim.backends.fingerprint import SparseFingerprint
from truestep.impl.optim.backends.loop import Loop
from truestep.impl.optim.step.scalar_state import Counts


class Batch:
    """A back end lowered for some lists, and the means to tell whether it still fits. It keeps no tensor."""

    def __init__(self, program: Program, lists: Lists, lower: type[Backend]) -> None:
        if not lower.mixes_dtypes and len({column[0].dtype for column in lists.values()}) > 1:
            lower = Loop
        sparse = lists["grad"][0].is_sparse
        self._densify = sparse and not lower.takes_sparse
        self._lazy_grads = any(grad.is_conj() or grad.is_neg() for grad in lists["grad"])
        self.backend = lower(program, self._resolved(lists))
        self.device, self.dtype = lists["param"][0].device, self.backend.compute_dtype
        self._largest = torch.finfo(self.dtype).max
        for_grads = SparseFingerprint if sparse else lower.grad_fingerprint
        self._fingerprints = {
            name: for_grads(column) if name == "grad" else lower.fingerprint(column)
            for name, column in lists.items()
        }

    def fits(self, lists: Lists) -> bool:
        """Whether `lists` are laid out as the original ones, with all but the gradients in the same place."""
        return all(self._fingerprints[name].fits(column) for name, column in lists.items())

    def prepare(self, lists: Lists) -> Lists:
        return self.backend.prepare(self._resolved(lists))

    def scalars_on_host(self, options: Mapping[str, Any], counts: Counts) -> tuple[Scalars, Counts]:
        """The back end's scalar terms, and the counts after the step."""
        rows, after = zip(*[self._terms(options, numbers) for numbers in counts.rows], strict=True)
        return Scalars(rows, counts.which), Counts(after, counts.which)

    def scalars_on_device(
        self, options: Mapping[str, Any], counts: Counts, skip: Tensor | None
    ) -> tuple[Scalars, Counts]:
        """The same as tensors, without reading any. Where `skip` is nonzero, the counts stay as they are."""
        (before,), size = counts.rows, len(counts.which)
        moved = {name: x.to(self.device) if isinstance(x, Tensor) else x for name, x in options.items()}
        terms, new = self._terms(moved, before)
        after = {key: self._vector(new[key], size) for key in before}
        if skip is not None:
            skip = skip.to(self.device).reshape(()) != 0
            after = {key: torch.where(skip, before[key], x) for key, x in after.items()}
        rows = torch.empty((size, 0), device=self.device)
        if terms:
            rows = torch.stack([self._vector(term, size) for term in terms], dim=1)
        return Scalars(rows.to(self.dtype), counts.which, skip), Counts([after], counts.which)

    def _terms(
        self, options: Mapping[str, Any], numbers: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        count = numbers.get("step", 0) + 1
        values = {**options, **{state_scalar_name(key): x for key, x in numbers.items()}, "step": count}
        known: dict[Node, Any] = {}
        new = {key: self._value(node, values, known) for key, node in self.backend.program.numbers.items()}
        terms = [self._value(node, values, known) for node in self.backend.scalars]
        return terms, {**numbers, **new, "step": count}

    def _vector(self, value: Any, size: int) -> Tensor:
        if isinstance(value, Tensor):
            return value.double().expand(size)
        return torch.full((size,), value, dtype=torch.float64, device=self.device)

    def _value(self, node: Node, options: Mapping[str, Any], known: dict[Node, Any]) -> Any:
        try:
            value = size = evaluate(node, options, known)
        except (ArithmeticError, ValueError) as error:
            raise StepRefused(f"{formula(node)} has no value with these options: {error}.") from None
        if type(value) is not float and isinstance(value, Tensor):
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
