"""An optimizer as one step finds it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from truestep.impl.compiler.program import Switches
from truestep.impl.optim.step import sharding
from truestep.impl.optim.step.storage import Storage

ParamState = dict[str, Any]


def change(state: ParamState, changes: Mapping[str, Any]) -> None:
    """A key whose new value is None is removed."""
    for key, value in changes.items():
        if value is None:
            state.pop(key, None)
        else:
            state[key] = value


class PlanOutdated(Exception):
    """Something is no longer as the plan has it. Nothing has changed, and a new plan is made."""


class Mode(NamedTuple):
    """What a group's options decide of a plan. When any of it changes, a new plan is needed."""

    switches: Switches
    on_device: bool
    """Whether scalars are worked out as tensors on the parameters' device."""
    tracked: bool
    """Whether autograd follows the step."""
    backend_flags: object
    storage: Storage


class Setting(NamedTuple):
    """A group's options, read and checked. Groups with equal options have the same one."""

    values: Mapping[str, Any]
    mode: Mode
    max_grad_norm: float | None = None


class Inputs:
    """`params` are those of all groups in a row, and a parameter's position is its index there."""

    def __init__(
        self,
        groups: Sequence[dict[str, Any]],
        settings: list[Setting],
        state: dict[Tensor, ParamState],
        skip: Tensor | None,
    ) -> None:
        self.groups, self.settings = groups, settings
        self.params: list[Tensor] = []
        self.ends: list[int] = []
        """For each group, the position after its last parameter."""
        for group in groups:
            self.params += group["params"]
            self.ends.append(len(self.params))
        self.state = state
        """The optimizer's own, which only a step that is taken may change."""
        self.states = state if isinstance(state, dict) else dict(state)
        """What the step reads: the same, or a copy with the entries that a new plan is about to add."""
        self.skip = skip
        """On the device, and nonzero if the step must change nothing."""
        self._by_id: dict[int, ParamState] | None = None
        self._grads: list[Any] | None = None
        self._aligned = False

    @property
    def grads(self) -> list[Any]:
        """A step that is all in native code reads them there."""
        if self._grads is None:
            self._grads = [param.grad for param in self.params]
        return self._grads

    def states_by_id(self) -> Mapping[int, ParamState]:
        """By `id(param)`: a Tensor hashes in Python, which is slow."""
        if self._by_id is None:
            self._by_id = dict(zip(map(id, self.states), self.states.values(), strict=True))
        return self._by_id

    def foresee(self, states: Mapping[Tensor, ParamState]) -> None:
        """Have the step read these entries as if the optimizer had them."""
        merged = {param: dict(self.states.get(param, {})) for param in states}
        for param, changes in states.items():
            change(merged[param], changes)
        self.states, self._by_id = {**self.states, **merged}, None

    def align_sharded_grads(self) -> None:
        """This may communicate. So it happens once in a step, whether or not this rank makes a new plan."""
        if not self._aligned and sharding.any_sharded(self.params):
            for setting, start, end in zip(self.settings, [0, *self.ends], self.ends, strict=False):
                if not setting.mode.tracked:
                    self.grads[start:end] = sharding.aligned(self.params[start:end], self.grads[start:end])
        self._aligned = True
