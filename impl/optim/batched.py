"""The base of the optimizers that are not elementwise. Their arithmetic is written for a stack of parameters.

The loop gives it stacks of one, and `foreach=True` stacks of parameters that have the same shape.
"""

import abc
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from truestep.impl.errors import StepRefused
from truestep.impl.optim.checked_optimizer import CheckedOptimizer, Group, describe
from truestep.impl.optim.choice import BackendChoice, choose_backend
from truestep.impl.optim.step import operands, overlap, sharding
from truestep.impl.tensors import COMPUTE_DTYPE, capturing, count_dtype

# The elements in a stack. Stacking copies, which on a CPU pays only while the calls cost more than that.
STACK_CPU = 1 << 18
STACK_GPU = 1 << 25


class BatchedOptimizer(CheckedOptimizer):
    _counts_steps: ClassVar[bool]

    @abc.abstractmethod
    def _update(self, stack: Mapping[str, Tensor], h: Mapping[str, Any]) -> None:
        """Step "param" and the state in place, and leave "grad" alone. Each has a leading axis for the stack.

        `h` has the options, the parameters' own "dtype", and "step" if steps are counted.
        """

    def backend(self, group: int = 0) -> BackendChoice:
        """The back end that steps `param_groups[group]`, and why."""
        found = self.param_groups[group]
        return choose_backend({param.device for param in found["params"]}, foreach=found.get("foreach"))

    def _prepare_groups(self) -> list[Callable[[], None]]:
        if self._counts_steps and capturing():
            raise StepRefused(f"A CUDA graph would replay {type(self).__name__}'s step count for ever.")
        steps: list[Callable[[], None]] = []
        for index, group in enumerate(self.param_groups):
            values, batched = self._read(group, stepping=True), self.backend(index).name == "foreach"
            params = [param for param in group["params"] if param.grad is not None]
            turns = defaultdict(list)
            for param, turn in zip(params, overlap.turns([*map(sharding.local, params)]), strict=True):
                if problem := self._problem(group, param):
                    raise StepRefused(f"Cannot step {describe(index, group, param)}: {problem}.")
                turns[turn].append(param)
            steps += [
                functools.partial(self._step_turn, group, turns[i], values, batched) for i in sorted(turns)
            ]
        return steps

    def _problem(self, group: Group, param: Tensor) -> str | None:
        if param.is_complex():
            return f"{type(self).__name__} does not support complex parameters"
        assert param.grad is not None
        layout, state = self._layout(group, param), self.state.get(param, {})
        return (
            operands.param_problem(param)
            or operands.grad_problem(param, param.grad)
            or operands.state_problem(param, state, layout.numbers, [*layout.shapes], layout.shapes)
        )

    def _step_turn(
        self, group: Group, params: Sequence[Tensor], values: Mapping[str, Any], batched: bool
    ) -> None:
        alike = defaultdict(list)
        for param in params:
            state, shapes = self.state[param], self._layout(group, param).shapes
            for key, shape in shapes.items():
                if key not in state:
                    state[key] = torch.zeros_like(param) if shape == param.shape else param.new_zeros(shape)
            count = float(state.get("step", 0)) + 1
            if self._counts_steps:
                state["step"] = torch.tensor(count, dtype=count_dtype(), device="cpu")
            if param.numel():
                entry = {"param": param, "grad": param.grad, **{key: state[key] for key in shapes}}
                alike[param.shape, param.dtype, param.device, count].append(entry)
        for (shape, dtype, device, count), entries in alike.items():
            room = STACK_CPU if device.type == "cpu" else STACK_GPU
            size = max(1, room // shape.numel()) if batched else 1
            for start in range(0, len(entries), size):
                self._step_stack(entries[start : start + size], {**values, "step": count, "dtype": dtype})

    def _step_stack(self, entries: Sequence[Mapping[str, Any]], h: Mapping[str, Any]) -> None:
        """A sharded tensor is gathered, so every rank does the whole of the work and keeps its own part."""
        columns = {name: [entry[name] for entry in entries] for name in entries[0]}
        sharded, wide = sharding.any_sharded(columns["param"]), COMPUTE_DTYPE[h["dtype"]]
        if len(entries) == 1 and wide == h["dtype"] and not sharded:
            self._update({name: tensor.unsqueeze(0) for name, tensor in entries[0].items()}, h)
            return
        stack = {
            name: torch.stack([*map(sharding.whole, column)] if sharded else column).to(wide)
            for name, column in columns.items()
        }
        self._update(stack, h)
        del columns["grad"]
        for name, column in columns.items():
            if sharded:
                for tensor, new in zip(column, stack[name], strict=True):
                    tensor.copy_(sharding.like(new, tensor))
            else:
                torch._foreach_copy_(column, stack[name].unbind())
