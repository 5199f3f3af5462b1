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
from torch._C._dynamo.guards import TensorGuards

from truestep.impl.errors import StepRefused
from truestep.impl.optim.checked_optimizer import CheckedOptimizer, Group, describe
from truestep.impl.optim.checkpoints import Layout
from truestep.impl.optim.choice import BackendChoice, choose_backend
from truestep.impl.optim.step import operands, overlap, scalar_state, sharding
from truestep.impl.tensors import CPU, capturing, compute_dtype, has_memory

# The elements in a stack. Stacking copies, which on a CPU pays only while the calls cost more than that.
STACK_CPU = 1 << 18
STACK_GPU = 1 << 25

_compute_dtype = functools.cache(compute_dtype)


class _LastCheck:
    """The tensors that last passed the checks, none of which it keeps. A copy or a pickle knows of none."""

    def __init__(self) -> None:
        self._guards: TensorGuards | None = None
        self._shape: object = None
        self._found: object = None
        self.turns: list[list[int]] = []

    def note(self, shape: object, written: list[Tensor], grads: list[Tensor], turns: list[list[int]]) -> None:
        self._guards, self.turns = None, turns
        if all(map(has_memory, tensors := written + grads)):
            self._guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            self._shape, self._found = shape, self._places(written, grads)

    def holds_for(self, shape: object, written: list[Tensor], grads: list[Tensor]) -> bool:
        if self._guards is None or shape != self._shape or not self._guards.check(*written, *grads):
            return False
        return self._places(written, grads) == self._found

    @staticmethod
    def _places(written: list[Tensor], grads: list[Tensor]) -> object:
        """A gradient may move, but its storage must reach as far."""
        room = [grad.untyped_storage().nbytes() - grad.storage_offset() * grad.itemsize for grad in grads]
        return list(map(Tensor.data_ptr, written)), room

    def __reduce__(self) -> tuple[type["_LastCheck"], tuple[()]]:
        return _LastCheck, ()


class BatchedOptimizer(CheckedOptimizer):
    _counts_steps: ClassVar[bool]

    @functools.cached_property
    def _last_check(self) -> _LastCheck:
        return _LastCheck()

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
        settings = [self._read_options(group, stepping=True) for group in self.param_groups]
        stepped = [
            [param for param in group["params"] if param.grad is not None] for group in self.param_groups
        ]
        steps = []
        for group, values, params, turns in zip(
            self.param_groups, settings, stepped, self._checked_turns(stepped), strict=True
        ):
            batched = self._choose_backend(group).name == "foreach"
            by_turn = defaultdict(list)
            for param, turn in zip(params, turns, strict=True):
                by_turn[turn].append(param)
            steps += [(by_turn[i], values, batched) for i in sorted(by_turn)]
        with torch._C._DisableAutocast():  # It would refuse to stack some dtypes, and change Muon's products.
            for params, values, batched in steps:
                for param in params if scale is not None else ():
                    param.grad.div_(scale)
                self._step_turn(params, values, batched)

    def _checked_turns(self, stepped: Sequence[Sequence[Any]]) -> list[list[int]]:
        """Check each group's parameters, unless all are as in the last step, and order those that overlap."""
        params = [param for group in stepped for param in group]
        grads, states = [param.grad for param in params], [self.state.get(param, {}) for param in params]
        written = [*params, *(x for state in states for x in state.values() if isinstance(x, Tensor))]
        kinds = [(key, type(x)) for state in states for key, x in state.items()]
        shape = list(map(len, stepped)), list(map(len, states)), kinds, torch.is_inference_mode_enabled()
        last = self._last_check
        counts = (state.get("step") for state in states if self._counts_steps)
        if last.holds_for(shape, written, grads) and all(
            scalar_state.can_stay("step", x, CPU) for x in counts
        ):
            return last.turns
        for index, (group, own) in enumerate(zip(self.param_groups, stepped, strict=True)):
            for param in own:
                if problem := self._stepping_problem(param):
                    raise StepRefused(f"Cannot step {describe(index, group, param)}: {problem}.")
        if len(set(places := overlap.places(written))) < len(places):
            self._refuse_double_writes()
        turns = [overlap.turns([overlap.span(sharding.local(x)) for x in group]) for group in stepped]
        last.note(shape, written, grads, turns)
        return turns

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
        alike, sharded = defaultdict(list), sharding.any_sharded(params)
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
            h, wide = {**values, "step": count, "dtype": dtypes[0]}, _compute_dtype(dtypes)
            in_place = not sharded and {*dtypes} == {wide}
            for start in range(0, len(entries), size):
                if len(stacked := entries[start : start + size]) == 1 and in_place:
                    self._update_stack({name: x.unsqueeze(0) for name, x in stacked[0].items()}, h)
                else:
                    self._step_stack(stacked, h, wide)

    def _step_stack(
        self, entries: Sequence[Mapping[str, Any]], h: Mapping[str, Any], wide: torch.dtype
    ) -> None:
        """A sharded tensor is gathered, so every rank does the whole of the work and keeps its own part."""
        columns = {name: [entry[name] for entry in entries] for name in entries[0]}
        sharded = sharding.any_sharded(columns["param"])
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
