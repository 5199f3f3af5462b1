"""What all the optimizers share: checked options, all-or-nothing steps, and checked loading."""

import abc
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._compile import _disable_dynamo
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import Optimizer, ParamsT, required

from truestep.impl.errors import StepRefused
from truestep.impl.optim import checkpoints, options
from truestep.impl.optim.checkpoints import Layout
from truestep.impl.optim.choice import BackendChoice, check_flags
from truestep.impl.optim.step import operands, overlap, sharding
from truestep.impl.tensors import CPU

Group = dict[str, Any]


class CheckedOptimizer(Optimizer):
    """A class that torch.optim has too lists that as its last base, so `isinstance` and its helpers work.

    Users' subclasses share this namespace, so private names here say in full what they are for.
    """

    _kinds: ClassVar[Mapping[str, options.Kind]] = options.KINDS
    """The options that a step reads. Any others in a group are a subclass's or a scheduler's."""

    _options_added_later: ClassVar[Mapping[str, Any]] = {}
    """What a number was before torch's checkpoints had it. A switch was off."""

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        if self._has_own_options(defaults):
            self._check_defaults(defaults)
        self._past_torchs_class().__init__(params, defaults)

    @abc.abstractmethod
    def _choose_backend(self, group: Group) -> BackendChoice: ...

    @abc.abstractmethod
    def _prepare_and_step(self) -> None:
        """Whatever can be refused is refused before anything changes."""

    @abc.abstractmethod
    def _state_layouts(self, group: Group) -> Callable[[Tensor, torch.dtype], Layout]:
        """By a parameter of the group, and its gradient's dtype."""

    def backend(self, group: int = 0) -> BackendChoice:
        """The back end that steps `param_groups[group]`, and why."""
        if self._overrides_init_group():
            return BackendChoice("torch", "_init_group is overridden, which only torch's own step calls")
        return self._choose_backend(self.param_groups[group])

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and self._has_own_options(
            merged := {**self.defaults, **param_group}
        ):
            self._check_group_options(merged)
        super().add_param_group(param_group)
        try:
            seen = set()
            for param in param_group["params"]:
                if id(param) in seen:
                    raise ValueError(_listed_twice(len(self.param_groups) - 1, param_group, param))
                seen.add(id(param))
                self._check_new_param(param)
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
        if is_dynamo_compiling() or get_eval_frame_callback() is not None:
            self._step_outside_dynamo()
        else:
            self._step_eagerly()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        try:
            with self.register_load_state_dict_pre_hook(_note_checkpoint):  # It runs after the user's hooks.
                super().load_state_dict(state_dict)
        finally:
            vars(self).pop(_LOADING, None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (checkpoint := vars(self).pop(_LOADING, None)) is not None:
            self._adopt_checkpoint(checkpoint, state["param_groups"], state["state"])
        self._past_torchs_class().__setstate__(state)

    def _past_torchs_class(self) -> Any:
        """`super()`, but without torch's class of the same name, which would do this class's work again."""
        ours = (CheckedOptimizer, *(x for x in type(self).__mro__ if _is_torchs(x) and x is not Optimizer))
        return super(ours[-1], self)

    def _overrides_init_group(self) -> bool:
        torchs = getattr(super(), "_init_group", None)
        return torchs is not None and self._init_group != torchs  # type: ignore[attr-defined]

    @_disable_dynamo  # As torch.compiler.disable, but without its seconds of imports up front.
    def _step_outside_dynamo(self) -> None:
        self._step_eagerly()

    def _step_eagerly(self) -> None:
        if self._overrides_init_group():  # It chooses the tensors of torch's step, so that step is taken.
            step = super().step.__func__  # type: ignore[attr-defined]
            inspect.unwrap(step, stop=lambda x: not hasattr(x, "hooked"))(self)  # The hooks are running.
            return
        enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)  # torch.no_grad() would take a tenth of a small step.
        try:
            self._prepare_and_step()
        finally:
            torch._C._set_grad_enabled(enabled)

    def _loss_scale_and_skip(self) -> tuple[Any, Any]:
        """What a GradScaler leaves to the step: the gradients' scale, and whether any overflowed."""
        scale, skip = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if (scale is None and skip is None) or all(group.get("fused") for group in self.param_groups):
            return scale, skip
        if skip is None:  # A scaler sets both, so this is a subclass's own attribute.
            return None, None
        if inspect.unwrap(type(self).step) is not CheckedOptimizer.step:
            raise StepRefused(
                f"{type(self).__name__}.step may already have unscaled the gradients. If it has, set "
                "grad_scale and found_inf to None before calling super().step(). Otherwise set "
                "_step_supports_amp_scaling to False."
            )
        return scale, skip

    def _read_options(self, group: Mapping[str, Any], **how: bool) -> dict[str, Any]:
        return options.read(group, self._kinds, self._kinds, **how)

    def _has_own_options(self, group: Mapping[str, Any]) -> bool:
        """False for a subclass that skipped this class's constructor, with defaults and a step of its own."""
        return all(kind is bool or group.get(x, required) is not required for x, kind in self._kinds.items())

    def _check_defaults(self, defaults: Mapping[str, Any]) -> None:
        self._check_group_options(defaults)

    def _check_group_options(self, group: Mapping[str, Any]) -> None:
        self._read_options(group)
        check_flags(**options.flags(group))

    def _check_new_param(self, param: Tensor) -> None:
        """Raises ValueError for one that could never be stepped."""

    def _refuse_double_writes(self) -> None:
        """Refuse a step that would write a parameter or a tensor of the state twice."""
        owners: dict[int, tuple[int, Tensor, str]] = {}
        stepped = [[x for x in group["params"] if x.grad is not None] for group in self.param_groups]
        seen = set()
        for index, params in enumerate(stepped):
            for param in params:
                if id(param) in seen:
                    raise StepRefused(_listed_twice(index, self.param_groups[index], param))
                seen.add(id(param))
                owners[overlap.place(sharding.local(param))] = index, param, ""
        for index, params in enumerate(stepped):
            layout_of = self._state_layouts(self.param_groups[index])
            for param in params:
                layout, state = layout_of(param, param.dtype), self.state.get(param, {})
                for key in (*layout.numbers, *layout.shapes, *layout.others):
                    if not isinstance(tensor := state.get(key), Tensor):
                        continue
                    own = index, param, f"the state {key!r} of "
                    if (other := owners.setdefault(overlap.place(sharding.local(tensor)), own)) is not own:
                        a, b = (what + describe(i, self.param_groups[i], x) for i, x, what in (own, other))
                        raise StepRefused(f"Cannot step: {a} shares its memory with {b}. Give it a .clone().")

    def _adopt_checkpoint(
        self, checkpoint: Mapping[str, Any], groups: list[Group], states: dict[Tensor, dict[str, Any]]
    ) -> None:
        """Check a checkpoint and fit it to this optimizer, which has not changed yet.

        An option's range is left to the next step: a schedule that has ended may be outside it.
        """
        switches = {name: False for name, kind in self._kinds.items() if kind is bool}
        saved_groups = checkpoint["param_groups"]
        for index, (own, group, saved) in enumerate(
            zip(self.param_groups, groups, saved_groups, strict=True)
        ):
            if not self._has_own_options(own):
                continue
            checkpoints.fit_group(group, own, {**switches, **self._options_added_later})
            self._fit_loaded_group(group, own)
            self._read_options(group, checked=False)
            layout_of = self._state_layouts(group)
            for param, key in zip(group["params"], saved["params"], strict=True):
                if not (saved_state := checkpoint["state"].get(key)):
                    continue
                layout = layout_of(param, (param.is_leaf and param.grad_dtype) or param.dtype)
                numbers_on = param.device if group.get("capturable") else CPU
                checkpoints.fit_state(states[param], saved_state, layout, param, numbers_on)
                if problem := self._fit_loaded_state(group, param, states[param], layout):
                    raise ValueError(
                        f"The checkpoint does not fit {describe(index, group, param)}: {problem}. To start "
                        f'that parameter afresh, delete checkpoint["state"][{key!r}].'
                    )

    def _fit_loaded_group(self, group: Group, own: Group) -> None:
        """`group` is the checkpoint's, and is about to replace `own`."""

    def _fit_loaded_state(
        self, group: Group, param: Tensor, state: dict[str, Any], layout: Layout
    ) -> str | None:
        """Gives what keeps it from fitting, if anything."""
        present = {key: value for key, value in state.items() if value is not None}
        return operands.state_problem(param, present, layout.numbers, [*layout.shapes], layout.shapes)


_LOADING = "_checkpoint_being_loaded"
"""An attribute that tells `__setstate__` that its caller is `load_state_dict`, and not pickle or a user."""


def _note_checkpoint(optimizer: Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
    if len(saved := checkpoint["param_groups"]) == len(optimizer.param_groups):
        sizes = (len(group["params"]) for group in optimizer.param_groups)
        checkpoint = {**checkpoint, "param_groups": list(map(checkpoints.without_repeats, saved, sizes))}
    setattr(optimizer, _LOADING, checkpoint)
    return {**checkpoint, "state": checkpoints.without_encoded(checkpoint["state"])}


def _is_torchs(cls: type) -> bool:
    return f"{cls.__module__}.".startswith("torch.optim.")


def _listed_twice(index: int, group: Mapping[str, Any], param: Tensor) -> str:
    return (
        f"The optimizer lists {describe(index, group, param)} twice, and would step it twice. List it once: "
        "list(dict.fromkeys(params)) drops the duplicate parameters."
    )


def describe(index: int, group: Mapping[str, Any], param: Tensor) -> str:
    position = next(i for i, candidate in enumerate(group["params"]) if candidate is param)
    if position < len(group.get("param_names", ())):
        return f"parameter {group['param_names'][position]!r}"
    return f"parameter {position} of group {index}"


def defaults_from(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's options, from its `locals()`."""
    return {name: value for name, value in arguments.items() if name not in ("self", "params", "__class__")}
