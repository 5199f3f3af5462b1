"""Parameters that one back end steps together."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.impl.compiler.passes import GRAD_SQUARES
from truestep.impl.optim.backends.base import Backend, Lists, Scalars
from truestep.impl.optim.backends.lowering import lower
from truestep.impl.optim.step import scalar_state
from truestep.impl.optim.step.inputs import Inputs, ParamState, PlanOutdated
from truestep.impl.optim.step.member import Member
from truestep.impl.optim.step.roster import Roster
from truestep.impl.optim.step.scalar_terms import scalar_terms

_NO_STATE: ParamState = {}
_AS_IT_IS = contextlib.nullcontext()


def grad_mode(tracked: bool) -> contextlib.AbstractContextManager[None]:
    """Inside a step, autograd is off already."""
    return torch.enable_grad() if tracked else _AS_IT_IS


class Checked(NamedTuple):
    """A part of a step whose tensors have been checked."""

    squares: Callable[[], Tensor]
    """A row with the sum of the squares of each gradient, over all ranks."""
    finish: Callable[[], Callable[[], None]]
    """Works out the scalars, and gives the step, past everything that could refuse it."""


class Batch:
    """Members of one program, device and dtype. A step takes those that have a gradient.

    `positions` and `groups` say where each one is in the optimizer. Only a kernel's batch spans groups.
    """

    def __init__(self, members: Sequence[Member], positions: Sequence[int], groups: Sequence[int]) -> None:
        self.members, self.positions, self.groups = members, positions, groups
        first = members[0]
        self.backend = lower(first.lower, first.program, [member.description for member in members])
        self.terms = scalar_terms(
            first.program, tuple(self.backend.scalars), first.numbers, self.backend.compute_dtype
        )
        self._mode, self._columns = first.mode, first.program.columns
        self._sharded = any(member.sharded for member in members)
        self._resolves = not all(member.takes_grad_as_it_is for member in members)
        self._plain = len(set(groups)) == 1 and all(member.plain for member in members)
        self._last_present: list[int] = []
        self._roster: Roster | None = None

    @functools.cached_property
    def norm_backend(self) -> Backend:
        """The pass that only reads the gradients."""
        described = (member.description for member in self.members)
        entries = [x._replace(dtypes=x.dtypes[:2], addresses=x.addresses[:2]) for x in described]
        return lower(self.members[0].lower, GRAD_SQUARES, entries)

    def check(self, inputs: Inputs, *, trusted: bool) -> Checked | None:
        """None if no member has a gradient.

        With `trusted`, the members have just been checked against these very inputs.
        """
        if (roster := self._roster) and (columns := roster.columns(inputs)) is not None:
            lists = self.backend.prepare(dict(zip(self._columns, columns, strict=False)))
            squares = functools.partial(self._squares, lists, roster.present)
            return Checked(
                squares, functools.partial(self._finish_all_at_once, roster, inputs, lists, columns)
            )
        params, grads, by_id = inputs.params, inputs.grads, inputs.states_by_id()
        present, states, entries = [], [], []
        for i, position in enumerate(self.positions):
            if (grad := grads[position]) is None:
                continue
            member, param = self.members[i], params[position]
            state = by_id.get(id(param)) or _NO_STATE
            tensors = (member.tensors if trusted else member.fitting_tensors)(param, grad, state)
            if tensors is None:
                raise PlanOutdated
            if self._resolves:
                tensors[1] = member.resolved(tensors[1])
            present.append(i)
            states.append(state)
            entries.append(tensors)
        if not present:
            return None
        if present != self._last_present:
            self._last_present, self._roster = present, None
        elif self._plain and not self._roster:
            self._roster = Roster(self.members, self.positions, present, entries)
        with grad_mode(self._mode.tracked):
            lists = self.backend.prepare(dict(zip(self._columns, zip(*entries, strict=False), strict=False)))
        finish = functools.partial(self._finish, inputs, present, states, lists, entries)
        return Checked(functools.partial(self._squares, lists, present), finish)

    def _squares(self, lists: Lists, present: list[int]) -> Tensor:
        pairs = {name: lists[name] for name in GRAD_SQUARES.columns}
        totals = self.norm_backend.reduce(pairs, Scalars([()], [0] * len(present), present))
        if shard := self.members[0].description.shard:
            totals = shard.all_reduce(totals, ["sum"])
        return totals

    def _finish(
        self, inputs: Inputs, present: list[int], states: list[ParamState], lists: Lists, held: object
    ) -> Callable[[], None]:
        work_out = self._on_device if self._mode.on_device else self._on_host
        with grad_mode(self._mode.tracked):
            scalars, commit = work_out(inputs, present, states)
        wrappers = [inputs.params[self.positions[i]] for i in present] if self._sharded else []
        return functools.partial(self._take, commit, lists, scalars, wrappers, held)

    def _finish_all_at_once(
        self, roster: Roster, inputs: Inputs, lists: Lists, columns: object
    ) -> Callable[[], None]:
        if (numbers := roster.common_numbers()) is None:
            scalars, commit = self._on_host(inputs, roster.present, [_NO_STATE] * len(roster.present))
            return functools.partial(self._take, commit, lists, scalars, [], columns)
        result = self.terms.on_host(inputs.settings[self.groups[0]].values, numbers)
        size, which = len(self.backend.scalars), [0] * len(roster.present)
        scalars = Scalars([result[:size]], which, roster.present)
        if not numbers:
            return functools.partial(self.backend.step, lists, scalars)
        keys = self.members[0].numbers
        commit = functools.partial(scalar_state.commit_on_host, keys, roster.cells, [result[size:]], which)
        return functools.partial(self._take, commit, lists, scalars, [], columns)

    def _take(
        self, commit: Callable[[], None], lists: Lists, scalars: Scalars, wrappers: list[Tensor], held: object
    ) -> None:
        """`held` keeps the numbers alive, which `commit` may write through their addresses."""
        with grad_mode(self._mode.tracked):
            commit()
            self.backend.step(lists, scalars)
        if wrappers:  # They do not notice that their shards were written.
            torch.autograd.graph.increment_version(wrappers)

    def _on_host(
        self, inputs: Inputs, present: list[int], states: list[ParamState]
    ) -> tuple[Scalars, Callable[[], None]]:
        """The scalars, and the call that advances the state's numbers."""
        keys, size = self.members[0].numbers, len(self.backend.scalars)
        cases: dict[tuple[float, ...], int] = {}
        results: list[Sequence[float]] = []
        which, all_cells = [], []
        for i, state in zip(present, states, strict=True):
            member, setting = self.members[i], inputs.settings[self.groups[i]]
            if (cells := member.cells) is None:
                param = inputs.params[self.positions[i]]
                cells = [scalar_state.Entry(state[key], inputs.state, param, key) for key in keys]
            numbers = [cell.value for cell in cells]
            if member.last_count is not None and not 0 <= numbers[0] < member.last_count:
                raise PlanOutdated
            case = cases.setdefault((id(setting), *numbers), len(cases))
            if case == len(results):
                results.append(self.terms.on_host(setting.values, numbers))
            which.append(case)
            all_cells.append(cells)
        new = [result[size:] for result in results]
        commit = functools.partial(scalar_state.commit_on_host, keys, all_cells, new, which)
        return Scalars([result[:size] for result in results], which, present), commit

    def _on_device(
        self, inputs: Inputs, present: list[int], states: list[ParamState]
    ) -> tuple[Scalars, Callable[[], None]]:
        """The same as tensors, without reading any."""
        first = self.members[0]
        device, skip = first.description.device, inputs.skip
        numbers: dict[str, list[Any]] = {key: [state[key] for state in states] for key in first.numbers}
        lasts = [self.members[i].last_count for i in present]
        if (before := scalar_state.read_on_device(numbers, lasts)) is None:
            raise PlanOutdated
        if skip is not None:
            skip = skip.to(device).reshape(()) != 0
        options = inputs.settings[self.groups[0]].values
        rows, after = self.terms.on_device(options, before, len(present), device, skip)
        params = [inputs.params[self.positions[i]] for i in present]
        commit = functools.partial(
            scalar_state.commit_on_device, numbers, before, after, inputs.state, params
        )
        return Scalars(rows, range(len(present)), present, skip), commit
