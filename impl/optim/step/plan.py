"""Sorts a group's parameters into batches, and keeps that work from one step to the next."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.impl.compiler.terms import evaluate
from truestep.impl.compiler.tracing import Program, Rule, trace
from truestep.impl.errors import StepRefused
from truestep.impl.optim.backends.base import Backend, Lists
from truestep.impl.optim.options import nonzero
from truestep.impl.optim.step import operands, overlap, sharding
from truestep.impl.optim.step.batch import Batch
from truestep.impl.optim.step.scalar_state import Ledger
from truestep.impl.optim.tensors import count_dtype

ParamState = dict[str, Any]


@dataclass(frozen=True)
class Inputs:
    """A group as a step finds it."""

    params: Sequence[Tensor]
    """Those that have a gradient."""
    grads: Sequence[Tensor]
    options: Mapping[str, Any]
    state: defaultdict[Tensor, ParamState]
    """The whole optimizer's."""
    state_by_id: Mapping[int, ParamState]
    """The same, by `id(param)`: a Tensor hashes in Python, which is slow."""
    sharded: bool = False
    """Whether the back ends are given this rank's shards."""
    skip: Tensor | None = None
    """On the device, and nonzero if the step must change nothing."""


@dataclass(frozen=True)
class Recipe:
    """What a plan needs to know of its optimizer."""

    rule: Rule
    counts_steps: bool
    takes_sparse: bool
    ledger: type[Ledger]
    backend_for: Callable[[Tensor], type[Backend]]
    """By the gradient."""
    describe: Callable[[Tensor], str]


def initial_state(program: Program, param: Tensor, options: Mapping[str, Any]) -> ParamState:
    """What `program` needs before a parameter's first step, but for the step count."""
    state: ParamState = {}
    for key in (*program.numbers, *program.state_keys):
        value: Any = evaluate(program.initial[key], options, {}) if key in program.initial else 0.0
        if key in program.numbers:
            rounds = isinstance(value, Tensor) and not value.requires_grad
            state[key] = value.to(count_dtype(), copy=True) if rounds else value
            continue
        state[key] = torch.zeros_like(param)
        if isinstance(value, Tensor):
            value = value.to(param.device)
        if isinstance(value, Tensor) or value:
            state[key].add_(value * (1 + 1j) if param.is_complex() else value)
    return state


class Plan:
    """How one group is stepped. Nothing in the optimizer changes until a prepared step is called.

    With many small tensors, checking and sorting them costs more than the arithmetic. So a plan is made
    once, and later steps only confirm that it still fits.
    """

    def __init__(self, inputs: Inputs, recipe: Recipe) -> None:
        switches = nonzero(inputs.options)
        counter = ["step"] if recipe.counts_steps else []
        numbers = [*counter, *trace(recipe.rule, switches, frozenset()).numbers]
        state_of: dict[Tensor, ParamState] = {}
        self._new_state: dict[Tensor, ParamState] = {}
        members = defaultdict(list)
        waves = overlap.waves(list(map(sharding.local, inputs.params)) if inputs.sharded else inputs.params)
        for i, (param, grad, wave) in enumerate(zip(inputs.params, inputs.grads, waves, strict=True)):
            held = inputs.state.get(param, {})
            state = state_of.setdefault(param, {key: x for key, x in held.items() if x is not None})
            program = trace(recipe.rule, switches, frozenset(state))
            wanted = [*numbers, *program.numbers]
            if problem := _problem(param, grad, state, wanted, program.state_keys, inputs, recipe):
                raise StepRefused(f"Cannot step {recipe.describe(param)}: {problem}.")
            if (keys := wanted + program.state_keys) and keys[0] not in state:
                new = dict.fromkeys(counter, 0) | initial_state(program, param, inputs.options)
                self._new_state[param] = new
                state |= new
            members[wave, program, param.device, param.dtype, grad.is_sparse].append(i)

        self.makes_state = bool(self._new_state)
        self._size = len(inputs.params)
        self._stateful = bool(numbers) or any(key[1].state_keys for key in members)
        self._reusable = not self._new_state and len(state_of) == len(inputs.params)

        # A parameter that is listed twice takes two steps in turn, as in torch's loop.
        slot_of = {param: slot for slot, param in enumerate(state_of)}
        slots = np.array([slot_of[param] for param in inputs.params])
        self.batches: list[Batch] = []
        self._positions: list[list[int]] = []
        self._first_lists: list[Lists] = []
        self._first_states = list(state_of.values())
        states = [state_of[param] for param in inputs.params]
        for (_, program, *_), positions in sorted(members.items(), key=lambda item: item[0][0]):
            lists = _gather(program, positions, inputs, states)
            self.batches.append(Batch(program, lists, recipe.backend_for(lists["grad"][0])))
            self._positions.append(positions)
            self._first_lists.append(lists)
        self._work = [(batch, slots[x]) for batch, x in zip(self.batches, self._positions, strict=True)]
        self._ledger = recipe.ledger(numbers, self._first_states, self.batches[0].backend.fingerprint)

    def prepare_first(self, inputs: Inputs) -> Callable[[], None]:
        """The step for the inputs that the plan was made from."""
        advance = self._prepare(inputs, self._first_lists, self._first_states)
        new_state, self._new_state, self._first_lists, self._first_states = self._new_state, {}, [], []

        def step() -> None:
            for param, state in new_state.items():
                inputs.state[param].update(state)
            advance([inputs.state.get(param, {}) for param in dict.fromkeys(inputs.params)])

        return step

    def prepare_again(self, inputs: Inputs) -> Callable[[], None] | None:
        """A later step, or None if the plan no longer fits."""
        if not self._reusable or len(inputs.params) != self._size:
            return None
        states: list[Any] = [{}] * self._size
        if self._stateful:
            states = list(map(inputs.state_by_id.get, map(id, inputs.params)))
        try:
            if not self._ledger.fits(states):
                return None
            all_lists = [
                _gather(batch.backend.program, positions, inputs, states)
                for batch, positions in zip(self.batches, self._positions, strict=True)
            ]
        except (KeyError, TypeError):  # State has been removed or replaced.
            return None
        if not all(map(Batch.fits, self.batches, all_lists)):
            return None
        advance = self._prepare(inputs, all_lists, states)
        return lambda: advance(states)

    def _prepare(
        self, inputs: Inputs, all_lists: Sequence[Lists], states: Sequence[ParamState]
    ) -> Callable[[Sequence[ParamState]], None]:
        scalars, commit = self._ledger.prepare(states, self._work, inputs.options, inputs.skip)
        steps = list(map(Batch.prepare, self.batches, all_lists, scalars))

        def step(states: Sequence[ParamState]) -> None:
            commit(states)
            for take in steps:
                take()
            if inputs.sharded:  # A wrapper does not notice that its shard was written.
                torch.autograd.graph.increment_version(inputs.params)

        return step


def _problem(
    param: Tensor,
    grad: Tensor,
    state: ParamState,
    numbers: Sequence[str],
    tensors: Sequence[str],
    inputs: Inputs,
    recipe: Recipe,
) -> str | None:
    if inputs.sharded:
        others = {"its gradient": grad, **{f"its state {key!r}": state.get(key) for key in tensors}}
        if problem := sharding.problem(param, others):
            return problem
        param, grad = sharding.local(param), sharding.local(grad)
        state = {key: sharding.local(value) for key, value in state.items()}
    return (
        operands.param_problem(param)
        or operands.grad_problem(param, grad, sparse=recipe.takes_sparse)
        or operands.state_problem(param, state, numbers, tensors)
    )


def _gather(program: Program, positions: list[int], inputs: Inputs, states: Sequence[ParamState]) -> Lists:
    def pick(items: Sequence[Any]) -> Sequence[Any]:
        return items if len(positions) == len(items) else [items[i] for i in positions]

    lists = {"param": pick(inputs.params), "grad": pick(inputs.grads)}
    lists |= {key: [state[key] for state in pick(states)] for key in program.state_keys}
    if not inputs.sharded:
        return lists
    for param, *others in zip(*lists.values(), strict=True):
        if problem := sharding.problem(param, dict(zip(program.columns[1:], others, strict=True))):
            raise TypeError(problem)
    return {name: list(map(sharding.local, column)) for name, column in lists.items()}
