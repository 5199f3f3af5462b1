"""Sorts a group's parameters into batches, and keeps that work from one step to the next."""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.impl.compiler.terms import evaluate
from truestep.impl.compiler.tracing import Program, Rule, trace
from truestep.impl.errors import StepRefused
from truestep.impl.optim.backends.base import Backend, Lists, Scalars
from truestep.impl.optim.step import operands, overlap, scalar_state, sharding
from truestep.impl.optim.step.batch import Batch
from truestep.impl.optim.step.scalar_state import Counts, DeviceScalarState, HostScalarState
from truestep.impl.tensors import CPU, count_dtype

ParamState = dict[str, Any]


class Inputs(NamedTuple):
    """A group as a step finds it."""

    params: Sequence[Tensor]
    """Those that have a gradient."""
    grads: Sequence[Tensor]
    options: Mapping[str, Any]
    state: dict[Tensor, ParamState]
    """The whole optimizer's."""
    state_by_id: Mapping[int, ParamState]
    """The same, by `id(param)`: a Tensor hashes in Python, which is slow."""
    skip: Tensor | None
    """On the device, and nonzero if the step must change nothing."""


class Mode(NamedTuple):
    """What a plan is made for, apart from the tensors. When any of it changes, a new plan is needed."""

    switches: tuple[tuple[str, bool], ...]
    """Which options are nonzero."""
    on_device: bool
    """Whether scalars are worked out as tensors on the parameters' device."""
    sharded: bool
    """Whether the back ends are given this rank's shards."""
    backend_flags: object


@dataclass(frozen=True)
class Traits:
    """What a plan needs to know of its optimizer."""

    rule: Rule
    counts_steps: bool
    counts_in_ints: bool
    takes_sparse: bool
    state_dtypes: Callable[[torch.dtype, torch.dtype], Mapping[str, torch.dtype]]
    """By the parameter's and the gradient's."""
    backend_for: Callable[[Tensor], type[Backend]]
    """By the gradient."""
    describe: Callable[[Tensor], str]


class PreparedStep(NamedTuple):
    """One group's step, past everything that could refuse it."""

    plan: "Plan"
    inputs: Inputs
    calls: Sequence[tuple[Backend, Lists, Scalars]]
    counts: Sequence[Counts]
    """After the step."""
    states: Sequence[ParamState]
    new_state: Mapping[Tensor, ParamState] | None
    """For a plan's first step, whose `states` are copies: what is to be added to the optimizer's."""

    def take(self) -> None:
        plan, inputs, calls, counts, states, new_state = self
        if new_state is not None:
            for param, state in new_state.items():
                inputs.state.setdefault(param, {}).update(state)
            states = [inputs.state.get(param, {}) for param in inputs.params]
        plan.scalar_state.commit(states, counts)
        for backend, lists, scalars in calls:
            backend.step(lists, scalars)
        if plan.mode.sharded:  # A wrapper does not notice that its shard was written.
            torch.autograd.graph.increment_version(inputs.params)


def initial_state(
    program: Program, param: Tensor, options: Mapping[str, Any], dtypes: Mapping[str, torch.dtype]
) -> ParamState:
    """What `program` needs before a parameter's first step, apart from the step count."""
    state: ParamState = {}
    for key in (*program.numbers, *program.state_keys):
        value: Any = evaluate(program.initial[key], options, {}) if key in program.initial else 0.0
        if key in program.numbers:
            rounds = isinstance(value, Tensor) and not value.requires_grad
            state[key] = value.to(count_dtype(), copy=True) if rounds else value
            continue
        state[key] = torch.zeros_like(param, dtype=dtypes.get(key))
        if isinstance(value, Tensor):
            value = value.to(param.device)
        if isinstance(value, Tensor) or value:
            state[key].add_(value * (1 + 1j) if param.is_complex() else value)
    return state


class Plan:
    """How one group is stepped. Nothing in the optimizer changes until a prepared step is taken.

    With many small tensors, checking and sorting them costs more than the arithmetic. So a plan is made
    once, and later steps only confirm that it still fits.
    """

    def __init__(self, inputs: Inputs, mode: Mode, traits: Traits) -> None:
        self.mode = mode
        counter = ["step"] if traits.counts_steps else []
        numbers = [*counter, *trace(traits.rule, mode.switches, frozenset()).numbers]
        ints = traits.counts_in_ints and not mode.on_device
        states: list[ParamState] = []
        self._new_state: dict[Tensor, ParamState] = {}
        members = defaultdict(list)
        turns = overlap.turns(list(map(sharding.local, inputs.params)) if mode.sharded else inputs.params)
        for i, (param, grad, turn) in enumerate(zip(inputs.params, inputs.grads, turns, strict=True)):
            state = {key: x for key, x in inputs.state.get(param, {}).items() if x is not None}
            program = trace(traits.rule, mode.switches, frozenset(state))
            wanted, device = [*numbers, *program.numbers], param.device if mode.on_device else CPU
            if problem := _problem(param, grad, state, wanted, program.state_keys, mode, traits):
                raise StepRefused(f"Cannot step {traits.describe(param)}: {problem}.")
            new: ParamState = {}
            if (keys := wanted + program.state_keys) and keys[0] not in state:
                dtypes = traits.state_dtypes(param.dtype, grad.dtype)
                new = dict.fromkeys(counter, 0) | initial_state(program, param, inputs.options, dtypes)
                state |= new
            for key in numbers:
                if not ((ints and type(state[key]) is int) or scalar_state.can_stay(key, state[key], device)):
                    if problem := scalar_state.sharing_problem(key, state[key], device):
                        raise StepRefused(f"Cannot step {traits.describe(param)}: {problem}.")
                    state[key] = new[key] = scalar_state.new_number(key, state[key], device)
            if new:
                self._new_state[param] = new
            states.append(state)
            formats = (param.dtype, grad.dtype, grad.is_sparse, *[state[x].dtype for x in program.state_keys])
            members[turn, program, param.device, formats].append(i)

        self.makes_state = bool(self._new_state)
        self._size = len(inputs.params)
        self._awaited = {key for _, program, *_ in members for key in program.absent}
        self._stateful = bool(numbers or self._awaited) or any(key[1].state_keys for key in members)

        self.batches: list[Batch] = []
        self._positions: list[list[int]] = []
        self._first_lists: list[Lists] = []
        self._first_states = states
        written = [state[key] for key in numbers for state in states if type(state[key]) is not int]
        for (_, program, *_), positions in sorted(members.items(), key=lambda item: item[0][0]):
            lists = self._gather(program, positions, inputs, states)
            self.batches.append(Batch(program, lists, traits.backend_for(lists["grad"][0])))
            self._positions.append(positions)
            self._first_lists.append(lists)
            written += [tensor for name, column in lists.items() if name != "grad" for tensor in column]
        self.places = overlap.places(written)
        """Of the tensors that a step writes."""

        self.scalar_state = (
            DeviceScalarState(numbers, self._positions, states, [batch.device for batch in self.batches])
            if mode.on_device
            else HostScalarState(numbers, self._positions, states, self.batches[0].backend.fingerprint, ints)
        )

    def prepare_first(self, inputs: Inputs) -> PreparedStep:
        """The step for the inputs that the plan was made from."""
        all_lists, states, new_state = self._first_lists, self._first_states, self._new_state
        self._first_lists, self._first_states, self._new_state = [], [], {}  # A kept plan keeps no gradient.
        counts = self.scalar_state.read(states)
        if counts is None:
            raise StepRefused("A step count was changed by others during the step. Take the step again.")
        return PreparedStep(self, inputs, *self._calls(inputs, all_lists, counts), states, new_state)

    def prepare_again(self, inputs: Inputs, mode: Mode) -> PreparedStep | None:
        """A later step, or None if the plan no longer fits."""
        if self.makes_state or mode != self.mode or len(inputs.params) != self._size:
            return None
        states: list[Any] = [{}] * self._size
        if self._stateful:
            states = list(map(inputs.state_by_id.get, map(id, inputs.params)))
        if self._awaited and any(not self._awaited.isdisjoint(state or ()) for state in states):
            return None
        try:
            if not self.scalar_state.fits(states) or (counts := self.scalar_state.read(states)) is None:
                return None
            all_lists = [
                self._gather(batch.backend.program, positions, inputs, states)
                for batch, positions in zip(self.batches, self._positions, strict=True)
            ]
        except (KeyError, TypeError):  # State has been removed or replaced.
            return None
        if not all(map(Batch.fits, self.batches, all_lists)):
            return None
        return PreparedStep(self, inputs, *self._calls(inputs, all_lists, counts), states, None)

    def _calls(
        self, inputs: Inputs, all_lists: Sequence[Lists], counts: Sequence[Counts]
    ) -> tuple[list[tuple[Backend, Lists, Scalars]], list[Counts]]:
        """What each back end is called with, and each batch's counts after the step."""
        calls, after = [], []
        for batch, lists, before in zip(self.batches, all_lists, counts, strict=True):
            if self.mode.on_device:
                scalars, new = batch.scalars_on_device(inputs.options, before, inputs.skip)
            else:
                scalars, new = batch.scalars_on_host(inputs.options, before)
            calls.append((batch.backend, batch.prepare(lists), scalars))
            after.append(new)
        return calls, after

    def _gather(
        self, program: Program, positions: list[int], inputs: Inputs, states: Sequence[ParamState]
    ) -> Lists:
        params, grads = inputs.params, inputs.grads
        if len(positions) < len(params):
            params, grads = [params[i] for i in positions], [grads[i] for i in positions]
            states = [states[i] for i in positions]
        lists = {"param": params, "grad": grads}
        lists |= {key: list(map(itemgetter(key), states)) for key in program.state_keys}
        if not self.mode.sharded:
            return lists
        for param, *others in zip(*lists.values(), strict=True):
            if problem := sharding.problem(param, dict(zip(program.columns[1:], others, strict=True))):
                raise TypeError(problem)
        return {name: list(map(sharding.local, column)) for name, column in lists.items()}


class Plans(dict[int, Plan]):
    """An optimizer's plans, by group. They describe its own tensors, so a copy or a pickle has none."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held during a step, since a plan's tables hold the addresses of that step's gradients."""

    def __reduce__(self) -> tuple[type["Plans"], tuple[()]]:
        return Plans, ()


def _problem(
    param: Tensor,
    grad: Tensor,
    state: ParamState,
    numbers: Sequence[str],
    tensors: Sequence[str],
    mode: Mode,
    traits: Traits,
) -> str | None:
    if mode.sharded:
        others = {"its gradient": grad, **{f"its state {key!r}": state.get(key) for key in tensors}}
        if problem := sharding.problem(param, others):
            return problem
        param, grad = sharding.local(param), sharding.local(grad)
        state = {key: sharding.local(value) for key, value in state.items()}
    return (
        operands.param_problem(param)
        or operands.grad_problem(param, grad, sparse=traits.takes_sparse)
        or operands.state_problem(param, state, numbers, tensors)
    )
