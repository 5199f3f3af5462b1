"""The torch.optim.Optimizer that every rule becomes.

A step reads a group's options once. Its plan hands them, with the step counts, to each batch, which works out
the scalars that its back end is then called with.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from truestep.impl.compiler.tracing import GRAD_SCALE, Program, Rule, trace
from truestep.impl.errors import StepRefused
from truestep.impl.optim import options
from truestep.impl.optim.backends.base import Backend
from truestep.impl.optim.backends.differentiable import Differentiable
from truestep.impl.optim.backends.foreach import Foreach
from truestep.impl.optim.backends.fused import Fused
from truestep.impl.optim.backends.fused_cpu import FusedCpu
from truestep.impl.optim.backends.fused_triton import FusedTriton
from truestep.impl.optim.backends.loop import Loop
from truestep.impl.optim.backends.rows import Rows
from truestep.impl.optim.checked_optimizer import CheckedOptimizer, Group, describe
from truestep.impl.optim.checkpoints import Layout
from truestep.impl.optim.choice import FUSED_BY_DEVICE, BackendChoice, choose_backend
from truestep.impl.optim.step import sharding
from truestep.impl.optim.step.plan import Inputs, Mode, ParamState, Plan, Plans, PreparedStep, Traits
from truestep.impl.tensors import capturing

BACKENDS: Mapping[str, type[Backend]] = {
    "loop": Loop,
    "foreach": Foreach,
    "differentiable": Differentiable,
    "fused-cpu": FusedCpu,
    "fused-triton": FusedTriton,
}

_Class = TypeVar("_Class", bound=type["RuleOptimizer"])


class _UnscalesInStep:
    """Tells GradScaler to leave unscaling and skipping to the step, as `grad_scale` and `found_inf`.

    Unlike a property, it gives way to a value that is assigned.
    """

    def __get__(self, optimizer: "RuleOptimizer | None", owner: type) -> bool:
        if optimizer is None or not optimizer.defaults.get("fused") or optimizer._overrides_init_group():
            return False
        groups = optimizer.param_groups
        grads = (param.grad for group in groups for param in group["params"] if optimizer._takes_sparse)
        return all(x.get("fused") for x in groups) and not any(x is not None and x.is_sparse for x in grads)


class RuleOptimizer(CheckedOptimizer):
    """An optimizer that steps by `_rule` on whichever back end a group's flags choose."""

    _rule: ClassVar[Rule]
    _counts_steps: ClassVar[bool] = True
    _counts_in_ints: ClassVar[bool] = False
    _takes_sparse: ClassVar[bool] = False

    _interpret_triton = False
    """Whether fused=True runs the Triton kernel, interpreted, on CPU tensors. For verification."""

    _step_supports_amp_scaling = _UnscalesInStep()

    @functools.cached_property
    def _plans(self) -> Plans:
        return Plans()

    def _choose_backend(self, group: Group) -> BackendChoice:
        choice = choose_backend({param.device for param in group["params"]}, **options.flags(group))
        if self._interpret_triton and choice.name == "fused-cpu":
            return BackendChoice("fused-triton", "interpreted on the CPU, for verification")
        return choice

    def kernel_source(self, group: int = 0) -> str:
        """The code of the fused kernels that last stepped `param_groups[group]`, or "" if none did."""
        batches = self._plans[group].batches if group in self._plans else []
        fused = [batch.backend for batch in batches if isinstance(batch.backend, Fused)]
        return "\n".join(dict.fromkeys(kernel.source(kernel.program, kernel.dtype) for kernel in fused))

    def _skips_zero_gradients(self, values: Mapping[str, Any]) -> bool:
        """Whether elements that a sparse gradient does not list stay as they are, with these options."""
        return False

    def _state_dtypes(
        self, values: Mapping[str, Any], param: torch.dtype, grad: torch.dtype
    ) -> Mapping[str, torch.dtype]:
        """The state that torch's class makes from the gradient, and not from the parameter."""
        return {}

    def _prepare_and_step(self) -> None:
        scale, skip = self._loss_scale_and_skip()
        if skip is not None:
            names = {self._choose_backend(group).name for group in self.param_groups if group["params"]}
            # Only that kernel can skip without the host's knowing.
            if names != {"fused-triton"} or not isinstance(skip, Tensor):
                if skip:
                    return
                skip = None
        with self._plans.lock:
            state_by_id = dict(zip(map(id, self.state), self.state.values(), strict=True))
            captured = capturing()
            steps, any_new = [], False
            for index, group in enumerate(self.param_groups):
                with _grad_mode(tracked := bool(group.get("differentiable"))):
                    if step := self._prepare_group_step(index, state_by_id, scale, skip, captured):
                        steps.append((index, step, tracked))
                        any_new |= step.new_state is not None
            if any_new:
                plans = self._plans | {index: step.plan for index, step, _ in steps}  # Idle groups' too.
                places = [place for plan in plans.values() for place in plan.places]
                if len(set(places)) < len(places):  # Distinct parameters may share memory, so look closer.
                    self._refuse_double_writes()
                    self._plans.clear()  # That left out the idle groups.
            for index, step, tracked in steps:
                if not captured:  # A graph owns the memory of the plan that it captures.
                    self._plans[index] = step.plan
                with _grad_mode(tracked):
                    step.take()

    def _prepare_group_step(
        self,
        index: int,
        state_by_id: Mapping[int, ParamState],
        scale: Any,
        skip: Tensor | None,
        captured: bool,
    ) -> PreparedStep | None:
        group = self.param_groups[index]
        values, on_device = self._options_for_step(group, captured, may_skip=skip is not None)
        if scale is not None:
            stays = on_device and isinstance(scale, Tensor)
            values[GRAD_SCALE] = scale.reshape(()).double() if stays else float(scale)
        params = group["params"]
        grads = [grad for param in params if (grad := param.grad) is not None]
        if not grads:
            return None
        if len(grads) < len(params):
            params = [param for param in params if param.grad is not None]
        if sharded := not group.get("differentiable") and sharding.any_sharded(params):
            grads = sharding.aligned(params, grads)
        inputs = Inputs(params, grads, values, self.state, state_by_id, skip)
        mode = Mode(
            options.nonzero(values), on_device, sharded, (options.flags(group), self._interpret_triton)
        )
        if index in self._plans and not captured and (step := self._plans[index].prepare_again(inputs, mode)):
            return step

        traits = Traits(
            type(self)._rule,
            self._counts_steps,
            self._counts_in_ints,
            self._takes_sparse,
            functools.partial(self._state_dtypes, values),
            functools.partial(self._backend_for, self._choose_backend(group).name, values),
            functools.partial(describe, index, group),
        )
        plan = Plan(inputs, mode, traits)
        if plan.makes_state and captured:
            raise StepRefused(
                "A CUDA graph would reset new state at every replay. Take a step before capturing one."
            )
        if plan.makes_state and skip is not None and skip.item():  # A skipped step leaves no state.
            return None
        return plan.prepare_first(inputs)

    def _options_for_step(
        self, group: Group, captured: bool, *, may_skip: bool
    ) -> tuple[dict[str, Any], bool]:
        """The group's options, and whether the step works its scalars out as tensors on the device."""
        if captured and self._counts_steps and not group.get("capturable", group.get("fused")):
            raise StepRefused(
                "A CUDA graph would replay this step's count for ever. Build the optimizer with "
                f"{'capturable' if 'capturable' in group else 'fused'}=True, and take a step beforehand."
            )
        on_device = captured or may_skip or bool(group.get("capturable"))
        if group.get("fused") and isinstance(lr := group.get("lr"), Tensor) and not lr.is_cpu:
            on_device = True  # Some classes have no `capturable` argument, and this stands for it.
        values = self._read_options(group, stepping=True, on_device=on_device)
        if not on_device and group.get("differentiable"):
            learned = any(isinstance(x, Tensor) for x in values.values())
            # A scalar of the state may still lead back to an option that was learned earlier.
            on_device = learned or bool(self._first_program(values).numbers)
        return values, on_device

    def _backend_for(self, name: str, values: Mapping[str, Any], grad: Tensor) -> type[Backend]:
        if grad.is_sparse and name != "differentiable" and self._skips_zero_gradients(values):
            return Rows
        return BACKENDS[name if name in BACKENDS else FUSED_BY_DEVICE[grad.device.type]]

    def _first_program(self, values: Mapping[str, Any]) -> Program:
        """The rule as traced with these options, for a parameter that has no state yet."""
        return trace(type(self)._rule, options.nonzero(values), frozenset())

    def _state_layouts(self, group: Group) -> Callable[[Tensor, torch.dtype], Layout]:
        values = self._read_options(group, on_device=capturing(), checked=False)
        program = self._first_program(values)
        numbers = ["step"] * self._counts_steps + [*program.numbers]
        return lambda param, grad_dtype: Layout(
            numbers,
            dict.fromkeys(program.state_keys, tuple(param.shape)),
            self._state_dtypes(values, param.dtype, grad_dtype),
        )


def with_own_options(cls: _Class) -> _Class:
    """Has a class read only the options that its constructor takes, and leave other names to subclasses."""
    cls._kinds = {name: cls._kinds[name] for name in inspect.signature(cls).parameters if name in cls._kinds}
    return cls


def _grad_mode(tracked: bool) -> contextlib.AbstractContextManager[None]:
    """Inside a step, autograd is off already."""
    return torch.enable_grad() if tracked else contextlib.nullcontext()
