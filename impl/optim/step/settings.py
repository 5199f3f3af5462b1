"""Keeps each group's checked options from step to step, and reads again only those that have changed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from truestep.impl.optim import options
from truestep.impl.optim.step.inputs import Setting

_Held = tuple[Any, ...]
"""What a group has under each name that a step reads."""


class Settings:
    """Only plain options are kept. A tensor or a list could change in place, so its group is read in full.

    With `on_host`, a rate that is a tensor counts as the number in it, where the step would only read that.
    """

    def __init__(self, kinds: Mapping[str, options.Kind], *, on_host: bool) -> None:
        self._kinds, self._on_host = kinds, on_host
        self._names = (*kinds, "capturable", *options.BACKEND_FLAGS, *options.STEP_OPTIONS)
        self._by_options: dict[_Held, Setting] = {}
        self._by_group: dict[int, tuple[_Held, Setting]] = {}

    def of(self, groups: Sequence[Mapping[str, Any]], read: Callable[[Any], Setting]) -> list[Setting]:
        """`read` reads a group in full, and must depend on nothing else."""
        known, found = self._by_options, []
        if len(known) > 2 * len(groups):  # A scheduler brings new ones at every step.
            known.clear()
        for index, group in enumerate(groups):
            if type(lr := group.get("lr")) is Tensor and self._on_host and _is_only_read(lr, group):
                group = {**group, "lr": lr.item()}
            held = tuple(map(group.get, self._names))
            try:
                setting = known.get(held)
            except TypeError:  # Something in it has no hash.
                found.append(read(group))
                continue
            if setting is None:
                if not (setting := self._amended(index, group, held)):
                    setting = read(group)
                    if not options.are_plain(held):
                        found.append(setting)
                        continue
                known[held] = setting
                self._by_group[index] = held, setting
            found.append(setting)
        return found

    def _amended(self, index: int, group: Mapping[str, Any], held: _Held) -> Setting | None:
        """An earlier setting with new numbers, if nothing else differs and none has become or left zero."""
        if index not in self._by_group:
            return None
        before, setting = self._by_group[index]
        values = setting.values
        changed = {
            name: new for name, old, new in zip(self._names, before, held, strict=True) if old is not new
        }
        if not (changed.keys() <= self._kinds.keys() and options.are_plain(changed.values())):
            return None
        amended = options.read(group, changed, self._kinds, stepping=True)
        for name, value in amended.items():
            if bool(value) != bool(old := values[name]) or (value is None) != (old is None):
                return None
            if type(value) is str:  # Each string has its own program.
                return None
        return Setting({**values, **amended}, setting.mode, setting.max_grad_norm)


def _is_only_read(lr: Tensor, group: Mapping[str, Any]) -> bool:
    return lr.is_cpu and lr.numel() == 1 and not (group.get("capturable") or group.get("differentiable"))
