"""Checks all of a batch's members at once, while the same ones have a gradient step after step."""

from collections.abc import Sequence
from itertools import chain
from operator import le
from typing import Any

from torch import Tensor, UntypedStorage
from torch._C._dynamo.guards import TensorGuards

from truestep.impl.optim.step.inputs import Inputs
from truestep.impl.optim.step.member import Member
from truestep.impl.tensors import extent

_data_ptr, _storage_offset = Tensor.data_ptr, Tensor.storage_offset
_storage, _nbytes = Tensor.untyped_storage, UntypedStorage.nbytes


class Roster:
    """What `Member.fitting_tensors` checks, without a Python call for each member. It keeps no tensor.

    The members at `present` are all `plain`, and `entries` are their tensors, which have just been checked.
    """

    def __init__(
        self,
        members: Sequence[Member],
        positions: Sequence[int],
        present: list[int],
        entries: Sequence[Sequence[Tensor]],
    ) -> None:
        self.present = present
        self._positions = [positions[i] for i in present]
        self._idle = sorted({*positions} - {*self._positions})
        own = [members[i] for i in present]
        self._keys, self._absent = own[0].keys, own[0].absent
        self.cells = [member.cells or () for member in own]
        self._cells_by_key = list(zip(*self.cells, strict=True))
        self._last_count = min((x.last_count for x in own if x.last_count is not None), default=None)

        params, grads, *state = zip(*entries, strict=True)
        written = [*params, *chain(*state)]
        self._guards = TensorGuards(*written, *grads, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._addresses = list(map(_data_ptr, written))
        self._grad_extents, self._grad_itemsize = list(map(extent, grads)), grads[0].itemsize

    def columns(self, inputs: Inputs) -> list[list[Any]] | None:
        """The parameters, the gradients and each key's tensors. None if the members need a closer look."""
        all_params, all_grads = inputs.params, inputs.grads
        for position in self._idle:
            if all_grads[position] is not None:
                return None
        params, grads = [all_params[i] for i in self._positions], [all_grads[i] for i in self._positions]
        columns, written = [params, grads], params
        if self._keys or self._absent:
            states: list[Any] = list(map(inputs.states_by_id().get, map(id, params)))
            if not all(states):
                return None
            for key in self._absent:
                if any(state.get(key) is not None for state in states):
                    return None
            columns += [[state.get(key) for state in states] for key in self._keys]
            written = [*params, *chain(*columns[2:])]
        if not self._guards.check(*written, *grads) or list(map(_data_ptr, written)) != self._addresses:
            return None
        return columns if self._are_backed(grads) else None

    def _are_backed(self, grads: list[Tensor]) -> bool:
        """Whether no gradient's storage has been freed or shrunk."""
        needed, offsets = self._grad_extents, list(map(_storage_offset, grads))
        if any(offsets):
            needed = [x + offset * self._grad_itemsize for x, offset in zip(needed, offsets, strict=True)]
        return all(map(le, needed, map(_nbytes, map(_storage, grads))))

    def common_numbers(self) -> list[float] | None:
        """The state's numbers, if all members have the same ones and the count can advance.

        They may be read only after `columns` has found the tensors in their places.
        """
        numbers = []
        for cells in self._cells_by_key:
            if len(values := {cell.value for cell in cells}) > 1:
                return None
            numbers.append(values.pop())
        return numbers if self._last_count is None or 0 <= numbers[0] < self._last_count else None
