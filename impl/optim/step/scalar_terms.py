"""Turns a group's options and a parameter's step count into the scalars that a back end is called with."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.impl.compiler import terms
from truestep.impl.compiler.graph import Node
from truestep.impl.compiler.program import Program
from truestep.impl.compiler.tracing import state_scalar_name
from truestep.impl.errors import StepRefused


class ScalarTerms:
    """`nodes` are the back end's, and `keys` name the state's numbers, with any step count first."""

    def __init__(
        self, program: Program, nodes: Sequence[Node], keys: Sequence[str], dtype: torch.dtype
    ) -> None:
        self._program, self._nodes, self._keys, self._dtype = program, nodes, keys, dtype
        self._largest = torch.finfo(dtype).max
        self._own = {
            key: program.numbers.get(key, Node("option", name=state_scalar_name(key)))
            for key in keys
            if key != "step"
        }
        given = {state_scalar_name(key): f"numbers[{i}]" for i, key in enumerate(keys)}
        given["step"] = "numbers[0] + 1.0" if "step" in keys else "1.0"
        self._compiled = terms.compiled([*nodes, *self._own.values()], given, self._largest, program.limits)

    def on_host(self, options: Mapping[str, Any], numbers: Sequence[float]) -> Sequence[float]:
        """The scalars, and then the new values of the numbers other than the count."""
        if (found := self._compiled(options, numbers)) is not None:
            return found
        scalars, after = self._evaluate(options, dict(zip(self._keys, map(float, numbers), strict=False)))
        return (*scalars, *(after[key] for key in self._own))

    def on_device(
        self,
        options: Mapping[str, Any],
        before: Mapping[str, Tensor],
        size: int,
        device: torch.device,
        skip: Tensor | None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """A row of scalars for each of `size` parameters, and their numbers after the step, or with `skip`
        the same as before it."""

        def vector(value: Any) -> Tensor:
            if isinstance(value, Tensor):
                return value.double().expand(size)
            return torch.full((size,), value, dtype=torch.float64, device=device)

        moved = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in options.items()}
        scalars, new = self._evaluate(moved, before)
        after = {key: vector(new[key]) for key in before}
        if skip is not None:
            after = {key: torch.where(skip, before[key], x) for key, x in after.items()}
        rows = torch.empty((size, 0), device=device)
        if scalars:
            rows = torch.stack(list(map(vector, scalars)), dim=1)
        return rows.to(self._dtype), after

    def _evaluate(
        self, options: Mapping[str, Any], numbers: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        count = numbers.get("step", 0) + 1
        values = {**options, **{state_scalar_name(key): x for key, x in numbers.items()}, "step": count}
        known: dict[Node, Any] = {}
        new = {key: self._value(node, values, known) for key, node in self._own.items()}
        return [self._value(node, values, known) for node in self._nodes], {**new, "step": count}

    def _value(self, node: Node, options: Mapping[str, Any], known: dict[Node, Any]) -> Any:
        try:
            value = size = terms.evaluate(node, options, known)
        except (ArithmeticError, ValueError) as error:
            raise StepRefused(f"{terms.formula(node)} has no value with these options: {error}.") from None
        if type(value) is not float and isinstance(value, Tensor):
            size = float(value.detach().double().abs().max()) if value.is_cpu else 0.0
        if abs(size) <= self._largest:
            return value
        if node in self._program.limits and not math.isnan(size):
            return value if isinstance(value, Tensor) else math.copysign(math.inf, value)
        raise StepRefused(
            f"{terms.formula(node)} is {size:g}, which is too large for the step's arithmetic. "
            "Use smaller options, or float64 parameters."
        )


scalar_terms = functools.cache(ScalarTerms)
