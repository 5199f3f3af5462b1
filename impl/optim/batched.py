"""The base of the optimizers that are not elementwise. Their arithmetic is written for a stack of parameters.

The loop gives it stacks of one, and `foreach=True` stacks of parameters that have the same shape.
"""

import abc
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from truestep.impl.errors import StepRefused
from truestep.impl.optim.checked_optimizer import CheckedOptimizer, Group, describe
from truestep.impl.optim.checkpoints import Layout
from truestep.impl.optim.choice import BackendChoice, choose_backend
from truestep.impl.optim.step import operands, overlap, scalar_state, sharding
from truestep.impl.tensors import CPU, capturing, compute_dtype

# The elements in a stack. Stacking copies, which on a CPU pays only while the calls cost more than that.
STACK_CPU = 1 << 18
STACK_GPU = 1 << 25


class BatchedOptimizer(CheckedOptimizer):
    _counts_steps: ClassVar[bool]

    @abc.abstractmethod
    def _update_stack(self, stack: Mapping[str, Tensor], h: Mapping[str, Any]) -> None:
        """Step "param" and the state in place, and leave "grad" alone. Each has a leading axis for the stack.

        `h` has the options, the parameters' own "dtype", and "step" if steps are counted.
        """

    @abc.abstractmethod
    def _state_shapes(self, param: Tensor) -> dict[str, tuple[int, ...]]: ...

    def _state_layouts(self, group: Group) -> Callable[[Tensor, torch.dtype], Layout]:
        def layout(param: Tensor, grad_dtype: torch.dtype) -> Layout:
            shapes = self._state_shapes(param)
            return Layout(["step"] * self._counts_steps, shapes, dict.fromkeys(shapes, grad_dtype))

        return layout

    def _choose_backend(self, group: Group) -> BackendChoice:
        return choose_backend({param.device for param in group["params"]}, foreach=group.get("foreach"))

    def _prepare_and_step(self) -> None:
        if self._counts_steps and capturing():
            raise StepRefused(f"A CUDA graph would replay {type(self).__name__}'s step count for ever.")
        scale, skip = self._loss_scale_and_skip()
        if skip:
            return
        steps, written = [], []
        for index, group in enumerate(self.param_groups):
            values = self._read_options(group, stepping=True)
            batched = self._choose_backend(group).name == "foreach"
            params = [param for param in group["params"] if param.grad is not None]
            turns, spans = defaultdict(list), [overlap.span(sharding.local(x)) for x in params]
            for param, turn in zip(params, overlap.turns(spans), strict=True):
                if problem := self._stepping_problem(param):
                    raise StepRefused(f"Cannot step {describe(index, group, param)}: {problem}.")
                turns[turn].append(param)
                written += [param, *(x for x in self.state.get(param, {}).values() if isinstance(x, Tensor))]
            steps += [(turns[i], values, batched) for i in sorted(turns)]
        if len(set(places := overlap.places(written))) < len(places):
            self._refuse_double_writes()
        for params, values, batched in steps:
            for param in params if scale is not None else ():
                param.grad.div_(scale)
            self._step_turn(params, values, batched)

    def _stepping_problem(self, param: Tensor) -> str | None:
        if param.is_complex():
            return f"{type(self).__name__} does not support complex parameters"
        assert param.grad is not None
        shapes, state = self._state_shapes(param), self.state.get(param, {})
        problem = (
            operands.param_problem(param)
            or operands.grad_problem(param, param.grad)
            or operands.state_problem(param, state, ["step"] * self._counts_steps, [*shapes], shapes)
        )
        if not problem and self._counts_steps and not scalar_state.can_stay("step", state.get("step"), CPU):
            return scalar_state.sharing_problem("step", state.get("step"), CPU)
        return problem

    def _step_turn(self, params: Sequence[Any], values: Mapping[str, Any], batched: bool) -> None:
        alike = defaultdict(list)
        for param in params:
            state, shapes, grad = self.state.setdefault(param, {}), self._state_shapes(param), param.grad
            count = 0.0
            if self._counts_steps:
                if not scalar_state.can_stay("step", state.get("step"), CPU):
                    state["step"] = scalar_state.new_number("step", state.get("step", 0), CPU)
                count = state["step"].item() + 1
                state["step"].fill_(count)
            for key, shape in shapes.items():
                if key not in state and shape == param.shape:
                    state[key] = torch.zeros_like(param, dtype=grad.dtype)
                elif key not in state:
                    state[key] = param.new_zeros(shape, dtype=grad.dtype)
            if param.numel():
                entry = {"param": param, "grad": grad, **{key: state[key] for key in shapes}}
                dtypes = tuple([x.dtype for x in entry.values()])
                alike[param.shape, dtypes, param.device, count].append(entry)
        for (shape, dtypes, device, count), entries in alike.items():
            room = STACK_CPU if device.type == "cpu" else STACK_GPU
            size = max(1, room // shape.numel()) if batched else 1
            h, wide = {**values, "step": count, "dtype": dtypes[0]}, compute_dtype(set(dtypes))
            for start in range(0, len(entries), size):
                self._step_stack(entries[start : start + size], h, wide)

    def _step_stack(
        self, entries: Sequence[Mapping[str, Any]], h: Mapping[str, Any], wide: torch.dtype
    ) -> None:
        """A sharded tensor is gathered, so every rank does the whole of the work and keeps its own part."""
        columns = {name: [entry[name] for entry in entries] for name in entries[0]}
        sharded = sharding.any_sharded(columns["param"])
        if len(entries) == 1 and not sharded and all(x.dtype == wide for x in entries[0].values()):
            self._update_stack({name: tensor.unsqueeze(0) for name, tensor in entries[0].items()}, h)
            return
        stack = {
            name: torch.stack([*map(sharding.whole, column)] if sharded else column).to(wide)
            for name, column in columns.items()
        }
        self._update_stack(stack, h)
        del columns["grad"]
        for name, column in columns.items():
            if sharded:
                for tensor, new in zip(column, stack[name], strict=True):
                    tensor.copy_(sharding.like(new, tensor))
            else:
                torch._foreach_copy_(column, stack[name].unbind())
