"""One parameter of a plan: its checks, its first state, and the quick test that it is still the same."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from truestep.impl.compiler.program import Program, codes_and_scales
from truestep.impl.compiler.terms import evaluate
from truestep.impl.compiler.tracing import Rule, trace
from truestep.impl.errors import StepRefused
from truestep.impl.optim.backends.base import Backend
from truestep.impl.optim.backends.fused import Fused
from truestep.impl.optim.backends.loop import Loop
from truestep.impl.optim.step import operands, overlap, scalar_state, sharding, storage
from truestep.impl.optim.step.inputs import ParamState, Setting, change
from truestep.impl.tensors import COMPUTE_DTYPE, CPU, compute_dtype, count_dtype, extent, has_memory

_data_ptr = Tensor.data_ptr
_NEW_STATE_IN_A_GRAPH = (
    "A CUDA graph would reset new state at every replay. Take a step before capturing one."
)


@dataclass(frozen=True)
class Traits:
    """What a plan needs to know of its optimizer and of one group."""

    rule: Rule
    counts_steps: bool
    counts_in_ints: bool
    keeps_float64_numbers: bool
    takes_sparse: bool
    state_dtypes: Callable[[torch.dtype, torch.dtype], Mapping[str, torch.dtype]]
    """By the parameter's and the gradient's."""
    converts_state: bool
    """Whether the group has had a format. Otherwise its state keeps whatever dtype it has, as in torch."""
    backend_name: str
    backend_for: Callable[[Tensor, Program], type[Backend]]
    """By the gradient and the program."""
    describe: Callable[[Tensor], str]


def initial_state(
    program: Program,
    param: Tensor,
    options: Mapping[str, Any],
    dtypes: Mapping[str, torch.dtype],
    stored_as: storage.Storage,
) -> ParamState:
    """What `program` needs before a parameter's first step, apart from the step count."""
    state: ParamState = {}
    for key in (*program.numbers, *program.per_tensor_keys, *program.state_keys):
        value: Any = evaluate(program.initial[key], options, {}) if key in program.initial else 0.0
        if key in program.numbers:
            rounds = isinstance(value, Tensor) and not value.requires_grad
            state[key] = value.to(count_dtype(), copy=True) if rounds else value
            continue
        if isinstance(value, Tensor):
            value = value.to(param.device)
        is_filled = isinstance(value, Tensor) or value
        if key in program.per_tensor_keys:
            wide = COMPUTE_DTYPE[param.dtype.to_real()]
            state[key] = torch.zeros((), dtype=wide, device=param.device).add_(value)
        elif stored_as.state_format == "8bit" and not is_filled:
            state |= storage.zeros_in_blocks(param, key)
        else:
            state[key] = torch.zeros_like(param, dtype=stored_as.plain_dtype(param) or dtypes.get(key))
            if is_filled:
                state[key].add_(value * (1 + 1j) if param.is_complex() else value)
            change(state, stored_as.conversions(param, state, [key]))
    return state


class Member:
    """A parameter that has passed every check. It keeps no tensor, and outlives the plan that made it.

    `state` is a copy of the parameter's. It is given the entries that the first step adds, replaces or
    removes, whose keys are `new_keys`. While a CUDA graph is `captured`, there may be none.
    """

    def __init__(
        self, param: Tensor, grad: Tensor, state: ParamState, setting: Setting, traits: Traits, captured: bool
    ) -> None:
        self.mode = mode = setting.mode
        self._backend_name = traits.backend_name
        change(state, notes := storage.without_notes(state))
        self.traced = program = trace(traits.rule, mode.switches, storage.rule_keys(state))
        first = trace(traits.rule, mode.switches, frozenset())
        numbers = [x for x in (*first.numbers, *program.numbers) if x not in program.per_tensor_keys]
        self.numbers = tuple(dict.fromkeys(["step"] * traits.counts_steps + numbers))
        self.absent = tuple(program.absent)
        if mode.storage.state_format == "8bit":  # A tensor under the rule's own key takes the codes' place.
            self.absent = (*program.state_keys, *self.absent, *(codes_and_scales(x)[0] for x in self.absent))
        self.sharded = not mode.tracked and sharding.any_sharded([param, grad, *state.values()])
        if problem := self._problem(param, grad, state, traits):
            raise StepRefused(f"Cannot step {traits.describe(param)}: {problem}.")
        self.new_keys = [*notes, *self._complete(param, grad, state, setting, traits, captured)]
        program, shard = self.program, sharding.shard_of(param) if self.sharded else None

        self._int_keys = [key for key in self.numbers if type(state[key]) is int]
        self.keys = (*program.columns[2:], *(key for key in self.numbers if key not in self._int_keys))
        """Of all tensors in the state that a step writes."""
        self._columns = len(program.columns)
        tensors = self.tensors(param, grad, state)
        param, grad, *held = tensors

        self.lower = traits.backend_for(grad, program)
        dtypes = {x.dtype for x in tensors[: self._columns - len(program.per_tensor_keys)]}
        if len(dtypes) > 1 and not _mixes(self.lower, dtypes, mode.storage):
            self.lower = Loop
        self._densifies = grad.is_sparse and not self.lower.takes_sparse
        self.takes_grad_as_it_is = not (self._densifies or grad.is_conj() or grad.is_neg())
        columns = [param, self.resolved(grad), *tensors[2 : self._columns]]
        self.description = self.lower.describe(program, columns)
        if shard:
            self.description = self.description._replace(shard=shard)
        self.span = overlap.span(param)
        self.places = overlap.places([param, *held])
        """Of the tensors that a step writes."""

        self._sparse = _sparse_kind(grad) if grad.is_sparse else None
        self._guards = None
        if all(map(has_memory, dense := [param, *held] if self._sparse else tensors)):
            self._guards = TensorGuards(*dense, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            self._addresses = list(map(_data_ptr, [param, *held]))
            self._grad_extent = 0 if self._sparse else extent(grad)

        numbers = [state[key] for key in self.numbers]
        self.cells = None if mode.on_device else scalar_state.cells(numbers)
        self.last_count = scalar_state.last_count(state["step"]) if "step" in self.numbers else None
        self.number_places = np.array(scalar_state.float_places(self.cells or ()), np.int64)
        self.suits_native_code = (
            issubclass(self.lower, Fused)
            and self.description.flat
            and self.takes_grad_as_it_is
            and not (self.sharded or mode.on_device or program.per_tensor_keys)
            and len(self.number_places) == 2 * len(numbers)
        )
        self.native_fingerprint: NDArray[np.int64] | None = None
        self.plain = (
            self._guards is not None
            and self.cells is not None
            and self.takes_grad_as_it_is
            and not (self.sharded or self._sparse or mode.tracked)
        )
        """Whether guards and addresses are all there is to check, so that a roster can do it."""

    def tensors(self, param: Tensor, grad: Tensor, state: ParamState) -> list[Any]:
        """Under the program's columns, and then the numbers. Of a sharded tensor, this rank's part."""
        found = [param, grad, *map(state.get, self.keys)]
        return list(map(sharding.local, found)) if self.sharded else found

    def fitting_tensors(self, param: Tensor, grad: Tensor, state: ParamState) -> list[Any] | None:
        """The same, if all are as they were. Only the gradient may have moved.

        torch's guards compare type, dispatch keys, dtype, device, sizes and strides in one call.
        """
        if self._guards is None or (self.sharded and self._sharding_problem(param, grad, state)):
            return None
        for key in self.absent:
            if state.get(key) is not None:
                return None
        for key in self._int_keys:
            if type(state.get(key)) is not int:
                return None
        tensors = self.tensors(param, grad, state)
        if self._sparse:
            placed = [tensors[0], *tensors[2:]]
            if not self._guards.check(*placed) or _sparse_kind(tensors[1]) != self._sparse:
                return None
            return tensors if list(map(_data_ptr, placed)) == self._addresses else None
        if not self._guards.check(*tensors):
            return None
        addresses = list(map(_data_ptr, tensors))
        del addresses[1]
        grad = tensors[1]
        room = grad.untyped_storage().nbytes() - grad.storage_offset() * grad.itemsize
        return tensors if room >= self._grad_extent and addresses == self._addresses else None

    def serves(
        self, param: Tensor, grad: Tensor, state: ParamState, setting: Setting, traits: Traits
    ) -> bool:
        """Whether a new plan can take this member over."""
        if (self.mode, self._backend_name) != (setting.mode, traits.backend_name):
            return False
        if (tensors := self.fitting_tensors(param, grad, state)) is None:
            return False
        if self.last_count is not None and not self._int_keys:
            if not scalar_state.can_stay("step", state["step"], param.device if self.mode.on_device else CPU):
                return False
        elif any(state[key] < 0 for key in self._int_keys):
            return False
        return operands.grad_problem(tensors[0], tensors[1], sparse=True) is None

    def resolved(self, grad: Tensor) -> Tensor:
        """The gradient as the back end takes it."""
        if self.takes_grad_as_it_is:
            return grad
        return grad.to_dense() if self._densifies else grad.resolve_conj().resolve_neg()

    def _problem(self, param: Tensor, grad: Tensor, state: ParamState, traits: Traits) -> str | None:
        program = self.traced
        if self.sharded and (problem := self._sharding_problem(param, grad, state)):
            return problem
        whole, whole_state = param, state
        if self.sharded:
            param, grad = sharding.local(param), sharding.local(grad)
            state = {key: sharding.local(value) for key, value in state.items()}
        others = storage.apart(state, program)
        return (
            operands.param_problem(param)
            or self.mode.storage.param_refusal(param)
            or operands.grad_problem(param, grad, sparse=traits.takes_sparse)
            or operands.state_problem(param, state, self.numbers, program.state_keys, elsewhere=others)
            or storage.problem(whole, whole_state, program, self.mode.storage)
        )

    def _sharding_problem(self, param: Tensor, grad: Tensor, state: ParamState) -> str | None:
        held = {f"its state {key!r}": state.get(key) for key in self.traced.state_keys}
        return sharding.problem(param, {"its gradient": grad, **held})

    def _complete(
        self, param: Tensor, grad: Tensor, state: ParamState, setting: Setting, traits: Traits, captured: bool
    ) -> Sequence[str]:
        """Add the state that is missing, bring it into the group's format, and replace the numbers that
        cannot advance where they are. This sets `program`."""
        on_device, stored_as, traced = setting.mode.on_device, setting.mode.storage, self.traced
        dtypes = traits.state_dtypes(param.dtype, grad.dtype)
        new: ParamState = {}
        keys = [*self.numbers, *traced.per_tensor_keys, *traced.state_keys]
        if keys and keys[0] not in storage.rule_keys(state):
            if captured:
                raise StepRefused(_NEW_STATE_IN_A_GRAPH)
            new = {"step": 0} if traits.counts_steps else {}
            new |= initial_state(traced, param, setting.values, dtypes, stored_as)
            for key in traced.numbers if traits.keeps_float64_numbers else ():
                new[key] = torch.as_tensor(new[key], dtype=torch.float64, device=CPU)
            state |= new
        wanted = dtypes if traits.converts_state else None
        if changes := stored_as.conversions(param, state, traced.state_keys, wanted):
            if captured:
                raise StepRefused(_NEW_STATE_IN_A_GRAPH)
            change(state, changes)
            new |= changes
        self.program = stored_as.applied(traced, param, state)
        if self.program.is_noisy and "step" not in self.numbers:
            self.numbers = ("step", *self.numbers)
            if problem := operands.state_problem(param, state, ["step"], []):
                raise StepRefused(f"Cannot step {traits.describe(param)}: {problem}.")
            state.setdefault("step", 0)
        device, ints = param.device if on_device else CPU, traits.counts_in_ints and not on_device
        for key in self.numbers:
            if (ints and type(state[key]) is int) or scalar_state.can_stay(key, state[key], device):
                continue
            if captured:  # Before any copy from the host, which would break the capture.
                raise StepRefused(
                    f"Cannot capture a step of {traits.describe(param)} in a CUDA graph: its state {key!r} "
                    f"is not a tensor on {device}. Take a step beforehand, with capturable=True, or with "
                    "fused=True and lr as a tensor on that device."
                )
            if problem := scalar_state.sharing_problem(key, state[key], device):
                raise StepRefused(f"Cannot step {traits.describe(param)}: {problem}.")
            state[key] = new[key] = scalar_state.new_number(key, state[key], device)
        return list(new)


def _mixes(backend: type[Backend], dtypes: set[torch.dtype], stored_as: storage.Storage) -> bool:
    """A kernel that mixes dtypes computes in float32, and is built only for a group that has a format."""
    if issubclass(backend, Fused):
        return stored_as != storage.Storage() and compute_dtype(dtypes - {torch.uint8}) == torch.float32
    return backend.mixes_dtypes


def _sparse_kind(grad: Tensor) -> tuple[object, ...]:
    """A sparse gradient's number of entries may change."""
    return grad.layout, grad.shape, grad.dtype, grad.device
