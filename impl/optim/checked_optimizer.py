"""What all the optimizers share: checked options, all-or-nothing steps, and checked loading."""

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import Optimizer, ParamsT

from truestep.impl.optim import options
from truestep.impl.optim.choice import check_flags
from truestep.impl.optim.step import operands
from truestep.impl.tensors import count_dtype

Group = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """The state that a parameter has once it has been stepped."""

    numbers: list[str]
    shapes: Mapping[str, tuple[int, ...]]
    """Of the tensors."""


@dataclass(frozen=True)
class _Unrounded:
    """Hides a number from torch's loading, which would round it to the parameter's dtype."""

    tensor: Tensor


class CheckedOptimizer(Optimizer, abc.ABC):
    _kinds: ClassVar[Mapping[str, options.Kind]] = options.KINDS

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        self.defaults = defaults
        self._check_group(defaults)
        super().__init__(params, defaults)

    @abc.abstractmethod
    def _prepare_groups(self) -> list[Callable[[], None]]:
        """The step, ready to take. Whatever can be refused is refused here, with nothing changed."""

    @abc.abstractmethod
    def _layout(self, group: Group, param: Tensor) -> Layout: ...

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        try:
            for param in param_group["params"]:
                self._check_param(param)
        except ValueError:
            self.param_groups.pop()
            raise

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Step every parameter that has a gradient. A step that is refused has changed nothing."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_groups()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self.register_load_state_dict_pre_hook(_hide_numbers):  # It runs after the user's hooks.
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "defaults" not in state:  # From load_state_dict, and not from pickle.
            self._adopt(state["param_groups"], state["state"])
        super().__setstate__(state)

    @_disable_dynamo  # As torch.compiler.disable, but without its seconds of imports up front.
    def _step_groups(self) -> None:
        with torch.no_grad():
            for take in self._prepare_groups():
                take()

    def _read(self, group: Mapping[str, Any], **how: bool) -> dict[str, Any]:
        return options.read(group, self.defaults, self._kinds, **how)

    def _check_group(self, group: Mapping[str, Any]) -> None:
        self._read(group)
        check_flags(**flags(group))

    def _check_param(self, param: Tensor) -> None:
        """Raises ValueError for one that could never be stepped."""

    def _adopt(self, groups: list[Group], states: dict[Tensor, dict[str, Any]]) -> None:
        """Check a checkpoint and fit it to this optimizer, which has not changed yet."""
        for index, (own, group) in enumerate(zip(self.param_groups, groups, strict=True)):
            # A back end that was asked for overrides the checkpoint's.
            asked = flags(own) != options.BACKEND_FLAGS
            for name in self.defaults.keys() & own.keys():
                if name == "capturable" or (name in options.BACKEND_FLAGS and asked):
                    group[name] = own[name]
                elif name in options.BACKEND_FLAGS or self._kinds.get(name) is bool:
                    group.setdefault(name, options.BACKEND_FLAGS.get(name, False))
            self._read(group, stepping=True)
            for param in group["params"]:
                layout, state = self._layout(group, param), states.get(param, {})
                _fit(state, layout, param, param.device if group.get("capturable") else torch.device("cpu"))
                present = {key: value for key, value in state.items() if value is not None}
                if problem := operands.state_problem(
                    param, present, layout.numbers, [*layout.shapes], layout.shapes
                ):
                    raise ValueError(
                        f"The checkpoint does not fit {describe(index, group, param)}: {problem}."
                    )


def _hide_numbers(optimizer: Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
    owned = {index for group in checkpoint["param_groups"] for index in group["params"]}

    def hidden(value: Any) -> Any:
        return _Unrounded(value) if isinstance(value, Tensor) and value.dim() == 0 else value

    states = {
        index: {key: hidden(value) for key, value in state.items()} if index in owned else state
        for index, state in checkpoint["state"].items()
    }
    return {**checkpoint, "state": states}


def _fit(state: dict[str, Any], layout: Layout, param: Tensor, numbers_on: torch.device) -> None:
    """Make the state copies that are shared with nobody, in the parameter's layout: flat for the kernels."""
    for key, value in state.items():
        if isinstance(value, _Unrounded):
            value = state[key] = value.tensor
        if not isinstance(value, Tensor):
            continue
        if key in layout.numbers:
            dtype = value.dtype if value.dtype == torch.float64 else count_dtype()
            state[key] = value.to(numbers_on, dtype, copy=True)
        elif value.shape == layout.shapes.get(key):
            fresh = torch.empty_like(param) if value.shape == param.shape else torch.empty_like(value)
            state[key] = fresh.copy_(value.to_dense())


def flags(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: group.get(name, unset) for name, unset in options.BACKEND_FLAGS.items()}


def describe(index: int, group: Mapping[str, Any], param: Tensor) -> str:
    position = next(i for i, candidate in enumerate(group["params"]) if candidate is param)
    if "param_names" in group:
        return f"parameter {group['param_names'][position]!r}"
    return f"parameter {position} of group {index}"


def defaults_from(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's options, from its `locals()`."""
    return {name: value for name, value in arguments.items() if name not in ("self", "params", "__class__")}
