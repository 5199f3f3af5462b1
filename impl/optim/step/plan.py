"""Sorts an optimizer's parameters into batches, and keeps that work from one step to the next."""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from truestep.impl.errors import StepRefused
from truestep.impl.optim.backends.fused import Fused
from truestep.impl.optim.step import native_batches, overlap
from truestep.impl.optim.step.batch import Batch, grad_mode
from truestep.impl.optim.step.clipping import Clipping
from truestep.impl.optim.step.inputs import Inputs, ParamState, PlanOutdated, change
from truestep.impl.optim.step.member import Member, Traits
from truestep.impl.optim.step.settings import Settings
from truestep.impl.tensors import compute_dtype

Calls = list[Callable[[], None]]
"""A step, past everything that could refuse it. Nothing in the optimizer changes until these are called."""


_mode_of = attrgetter("mode")


class _Seat(NamedTuple):
    position: int
    group: int
    member: Member


class Plan:
    """How all groups are stepped.

    With many small tensors, checking and sorting them costs more than the arithmetic. So a plan is made
    once, and later steps only confirm that it still fits. It covers every parameter that has had a gradient,
    and a step takes those that have one now.
    """

    def __init__(
        self,
        inputs: Inputs,
        traits_of: Callable[[int], Traits],
        earlier: "Plan | None",
        refuse_double_writes: Callable[[], None],
        *,
        captured: bool,
    ) -> None:
        """Members of the `earlier` plan are taken over, unless their tensors are seen to have changed."""
        self._shape = _shape(inputs)
        self._new_state: dict[Tensor, ParamState] = {}
        kept = earlier._members if earlier and earlier._shape[0] == self._shape[0] else {}
        inputs.align_sharded_grads()
        seats = self._seat(inputs, traits_of, kept, captured)
        self.makes_state = bool(self._new_state)

        places = [place for seat in seats for place in seat.member.places]
        repeats = len(set(places)) < len(places)
        if repeats:  # Distinct parameters may share memory, so look closer.
            refuse_double_writes()
        turns = overlap.turns([seat.member.span for seat in seats])
        if repeats or any(turns):  # That look left out the idle ones, and their addresses may be old.
            seats = [seat for seat in seats if inputs.grads[seat.position] is not None]
            turns = overlap.turns([seat.member.span for seat in seats])

        self._members: dict[int, Member] = {id(inputs.params[seat.position]): seat.member for seat in seats}
        self._vacant = sorted(set(range(len(inputs.params))) - {seat.position for seat in seats})
        self._sharded = any(seat.member.sharded for seat in seats)
        self._turns = {seat.position: turn for seat, turn in zip(seats, turns, strict=True)}
        in_c, in_python = _batches(seats, turns)
        self.batches = in_c + in_python
        self.programs = list(dict.fromkeys(batch.members[0].traced for batch in self.batches))
        self._compute_dtype = compute_dtype([torch.float32, *(x.backend.compute_dtype for x in self.batches)])
        self._parts: list[Batch | native_batches.NativeBatches] = [*in_python]
        if in_c:
            clips = any(setting.max_grad_norm for setting in inputs.settings)
            self._parts.insert(0, native_batches.NativeBatches(in_c, inputs.params, clips=clips))

    def prepare_first(self, inputs: Inputs, clipping: Clipping | None) -> Calls:
        """The step for the inputs that the plan was made from."""
        new_state, self._new_state = self._new_state, {}  # A kept plan keeps no tensor.
        if new_state:
            inputs.foresee(new_state)
        try:
            calls = self._prepare(inputs, clipping, trusted=True)
        except PlanOutdated:
            raise StepRefused(
                "A gradient's memory has been freed, or a step count was changed by others during the step. "
                "Compute the gradients and take the step again."
            ) from None
        return [functools.partial(_add_state, inputs.state, new_state), *calls]

    def prepare_again(self, inputs: Inputs, clipping: Clipping | None) -> Calls | None:
        """A later step, or None if the plan no longer fits."""
        if _shape(inputs) != self._shape:
            return None
        for position in self._vacant:
            if inputs.params[position].grad is not None:
                return None
        if self._sharded:
            inputs.align_sharded_grads()
        try:
            return self._prepare(inputs, clipping, trusted=False)
        except PlanOutdated:
            return None

    def _prepare(self, inputs: Inputs, clipping: Clipping | None, *, trusted: bool) -> Calls:
        parts = self._parts
        if self._sharded:  # Ranks may have kept different idle members, which must not order the collectives.
            parts = sorted(parts, key=functools.partial(self._first_in, inputs))
        checked = [found for part in parts if (found := part.check(inputs, trusted=trusted))]
        if clipping:
            clipping.apply(inputs, [part.squares for part in checked], self._compute_dtype)
        return [part.finish() for part in checked]

    def _first_in(self, inputs: Inputs, part: Batch | native_batches.NativeBatches) -> tuple[int, int]:
        """The turn and the position of its first member that has a gradient."""
        positions = part.positions if isinstance(part, Batch) else ()
        return min(((self._turns[i], i) for i in positions if inputs.grads[i] is not None), default=(0, -1))

    def _seat(
        self, inputs: Inputs, traits_of: Callable[[int], Traits], kept: Mapping[int, Member], captured: bool
    ) -> list[_Seat]:
        seats, by_id, ends = [], inputs.states_by_id(), inputs.ends
        for group, (setting, start, end) in enumerate(zip(inputs.settings, [0, *ends], ends, strict=False)):
            traits = None if all(x is None for x in inputs.grads[start:end]) else traits_of(group)
            for position in range(start, end):
                param, grad = inputs.params[position], inputs.grads[position]
                member, state = kept.get(id(param)), by_id.get(id(param)) or {}
                if traits is None or grad is None:
                    if member and member.mode == setting.mode:
                        seats.append(_Seat(position, group, member))
                    continue
                is_dict = isinstance(state, dict)  # C can look into no other mapping.
                if not (member and is_dict and member.serves(param, grad, state, setting, traits)):
                    state = {key: value for key, value in state.items() if value is not None}
                    with grad_mode(setting.mode.tracked):
                        member = Member(param, grad, state, setting, traits, captured)
                    if member.suits_native_code and is_dict:
                        tensors = member.tensors(param, grad, state)
                        member.native_fingerprint = native_batches.fingerprint(tensors)
                    if member.new_keys:
                        self._new_state[param] = {key: state.get(key) for key in member.new_keys}
                seats.append(_Seat(position, group, member))
        return seats


class PlanCache:
    """An optimizer's plan. It describes that optimizer's own tensors, so a copy or a pickle has none."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held during a step, since a plan's tables hold the addresses of that step's gradients."""
        self.clear()

    def clear(self) -> None:
        self.plan: Plan | None = None
        self.settings: Settings | None = None

    def __reduce__(self) -> tuple[type["PlanCache"], tuple[()]]:
        return PlanCache, ()


def _shape(inputs: Inputs) -> tuple[object, ...]:
    return torch.is_inference_mode_enabled(), inputs.ends, list(map(_mode_of, inputs.settings))


def _batches(seats: list[_Seat], turns: list[int]) -> tuple[list[Batch], list[Batch]]:
    """Those that native code can prepare, which come first, and the others in their order."""
    alike: dict[tuple[object, ...], list[_Seat]] = defaultdict(list)
    for seat, turn in zip(seats, turns, strict=True):
        member, description = seat.member, seat.member.description
        in_c = not turn and member.native_fingerprint is not None
        # Each row of a kernel's table has its own scalars, so groups share a launch whatever their options.
        shares = issubclass(member.lower, Fused) and not member.mode.on_device
        kind = _kind_of_step(member), member.lower, description.device, description.dtypes
        alike[turn, in_c, None if shares else seat.group, *kind].append(seat)
    batches: dict[object, list[Batch]] = {True: [], False: []}
    for key in sorted(alike, key=lambda key: key[:1]):
        positions, groups, members = zip(*alike[key], strict=True)
        batches[key[1]].append(Batch(members, positions, groups))
    return batches[True], batches[False]


def _kind_of_step(member: Member) -> object:
    """One collective serves a batch, so all ranks must sort their shards alike.

    A rank that has checked a parameter again has traced its rule again, to an equal program that is another
    object.
    """
    program = member.program
    if (shard := member.description.shard) is None:
        return program
    traced = program.variant[0], program.absent, *program.columns, *program.encodings.items()
    return traced, shard.mesh, shard.placements, shard.whole_blocks or not program.encodings


def _add_state(state: dict[Tensor, ParamState], new_state: Mapping[Tensor, ParamState]) -> None:
    for param, entries in new_state.items():
        change(state.setdefault(param, {}), entries)
