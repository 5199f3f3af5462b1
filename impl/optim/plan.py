"""Sorts a group's parameters into batches, and keeps that work from one step to the next."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.impl.errors import StepRefused
from truestep.impl.optim import operands
from truestep.impl.optim.backends.base import Backend, Lists
from truestep.impl.optim.batch import Batch
from truestep.impl.optim.counters import Counters
from truestep.impl.optim.graph import Program, Rule, evaluate, trace
from truestep.impl.optim.options import nonzero
from truestep.impl.optim.tensors import extent, has_memory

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


def initial_state(program: Program, param: Tensor, options: Mapping[str, Any]) -> ParamState:
    """The tensors that `program` needs before a parameter's first step."""
    state = {}
    for key in program.state_keys:
        value = evaluate(program.initial[key], options) if key in program.initial else 0.0
        state[key] = torch.zeros_like(param)
        if isinstance(value, Tensor) or value:
            state[key].add_(value * (1 + 1j) if param.is_complex() else value)
    return state


class Plan:
    """How one group is stepped. Nothing in the optimizer changes until a prepared step is called.

    With many small tensors, checking and sorting them costs more than the arithmetic. So a plan is made
    once, and later steps only confirm that it still fits.
    """

    def __init__(
        self,
        inputs: Inputs,
        rule: Rule,
        counts_steps: bool,
        backend_for: Callable[[torch.device], type[Backend]],
        describe: Callable[[Tensor], str],
    ) -> None:
        switches = nonzero(inputs.options)
        counter = ["step"] if counts_steps else []
        state_of: dict[Tensor, ParamState] = {}
        self._new_state: dict[Tensor, ParamState] = {}
        members = defaultdict(list)
        for i, (param, wave) in enumerate(zip(inputs.params, _waves(inputs.params), strict=True)):
            held = inputs.state.get(param, {})
            state = state_of.setdefault(param, {key: x for key, x in held.items() if x is not None})
            program = trace(rule, switches, frozenset(state))
            keys = counter + program.state_keys
            if problem := (
                operands.param_problem(param)
                or operands.grad_problem(param, inputs.grads[i])
                or operands.state_problem(param, state, keys)
            ):
                raise StepRefused(f"Cannot step {describe(param)}: {problem}.")
            if keys and keys[0] not in state:
                self._new_state[param] = dict.fromkeys(counter, 0) | initial_state(
                    program, param, inputs.options
                )
                state |= self._new_state[param]
            members[wave, program, param.device, param.dtype].append(i)

        # A parameter that is listed twice takes two steps in turn, as in torch's loop.
        slot_of = {param: slot for slot, param in enumerate(state_of)}
        self._slots = np.array([slot_of[param] for param in inputs.params])
        self._turns = np.array(_ranks(self._slots.tolist())) + 1.0
        self._advance = np.bincount(self._slots)
        self._stateful = counts_steps or any(program.state_keys for _, program, _, _ in members)
        self._reusable = not self._new_state and len(state_of) == len(inputs.params)

        self.batches: list[Batch] = []
        self._positions: list[list[int]] = []
        self._first_lists: list[Lists] = []
        states = [state_of[param] for param in inputs.params]
        for (_, program, device, _), positions in sorted(members.items(), key=lambda item: item[0][0]):
            lists = _gather(program, positions, inputs, states)
            self.batches.append(Batch(program, lists, backend_for(device)))
            self._positions.append(positions)
            self._first_lists.append(lists)
        fingerprint = self.batches[0].backend.fingerprint
        self._counters = Counters(list(state_of.values()), fingerprint) if counts_steps else None

    def prepare_first(self, inputs: Inputs) -> Callable[[], None]:
        """The step for the inputs that the plan was made from."""
        advance = self._prepare(inputs, self._first_lists)
        new_state, self._new_state, self._first_lists = self._new_state, {}, []

        def step() -> None:
            for param, state in new_state.items():
                inputs.state[param].update(state)
            if self._counters is not None:
                self._counters.install(inputs.state[param] for param in dict.fromkeys(inputs.params))
            advance()

        return step

    def prepare_again(self, inputs: Inputs) -> Callable[[], None] | None:
        """A later step, or None if the plan no longer fits."""
        if not self._reusable or len(inputs.params) != len(self._slots):
            return None
        states: list[Any] = (
            list(map(inputs.state_by_id.get, map(id, inputs.params))) if self._stateful else []
        )
        try:
            if self._counters is not None and not self._counters.are_in(states):
                return None
            all_lists = [
                _gather(batch.backend.program, positions, inputs, states)
                for batch, positions in zip(self.batches, self._positions, strict=True)
            ]
        except (KeyError, TypeError):  # State has been removed or replaced.
            return None
        return self._prepare(inputs, all_lists) if all(map(Batch.fits, self.batches, all_lists)) else None

    def _prepare(self, inputs: Inputs, all_lists: Sequence[Lists]) -> Callable[[], None]:
        counts = self._turns
        if self._counters is not None:
            counts = counts + self._counters.values[self._slots]
        steps = [
            batch.prepare(lists, inputs.options, counts if len(all_lists) == 1 else counts[positions])
            for batch, positions, lists in zip(self.batches, self._positions, all_lists, strict=True)
        ]

        def step() -> None:
            if self._counters is not None:
                self._counters.values += self._advance
            for take in steps:
                take()

        return step


def _gather(program: Program, positions: list[int], inputs: Inputs, states: Sequence[ParamState]) -> Lists:
    def pick(items: Sequence[Any]) -> Sequence[Any]:
        return items if len(positions) == len(items) else [items[i] for i in positions]

    lists = {"param": pick(inputs.params), "grad": pick(inputs.grads)}
    return lists | {key: [state[key] for state in pick(states)] for key in program.state_keys}


def _waves(params: Sequence[Tensor]) -> list[int]:
    """Number the parameters so that those whose memory may overlap are stepped one after another."""
    clusters = [id(param) for param in params]
    spans = [
        (param.get_device(), param.data_ptr(), extent(param), i)
        for i, param in enumerate(params)
        if has_memory(param) and param.numel()
    ]
    cluster, end = 0, (-2, 0)
    for device, address, size, i in sorted(spans):
        if (device, address) >= end:
            cluster = clusters[i]
        clusters[i], end = cluster, max(end, (device, address + size))
    return _ranks(clusters)


def _ranks(keys: Sequence[int]) -> list[int]:
    """For each key, how often it came before."""
    seen: Counter[int] = Counter()
    ranks = []
    for key in keys:
        ranks.append(seen[key])
        seen[key] += 1
    return ranks
