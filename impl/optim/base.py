"""The torch.optim.Optimizer that every rule becomes."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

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
from truestep.impl.optim.checked_optimizer import CheckedOptimizer, Group, Layout, describe, flags
from truestep.impl.optim.choice import FUSED_BY_DEVICE, BackendChoice, choose_backend
from truestep.impl.optim.step import sharding
from truestep.impl.optim.step.plan import Inputs, ParamState, Plan, Recipe
from truestep.impl.optim.step.scalar_state import HostLedger, TensorLedger
from truestep.impl.optim.tensors import capturing

BACKENDS: Mapping[str, type[Backend]] = {
    "loop": Loop,
    "foreach": Foreach,
    "differentiable": Differentiable,
    "fused-cpu": FusedCpu,
    "fused-triton": FusedTriton,
}


class RuleOptimizer(CheckedOptimizer):
    """An optimizer that steps by `_rule` on whichever back end a group's flags choose."""

    _rule: ClassVar[Rule]
    _counts_steps: ClassVar[bool] = True
    _takes_sparse: ClassVar[bool] = False

    _interpret_triton = False
    """Whether fused=True runs the Triton kernel, interpreted, on CPU tensors. For verification."""

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        self._plans: dict[int, tuple[object, Plan]] = {}
        super().__init__(params, defaults)

    def backend(self, group: int = 0) -> BackendChoice:
        """The back end that steps `param_groups[group]`, and why."""
        found = self.param_groups[group]
        choice = choose_backend({param.device for param in found["params"]}, **flags(found))
        if self._interpret_triton and choice.name == "fused-cpu":
            return BackendChoice("fused-triton", "interpreted on the CPU, for verification")
        return choice

    def kernel_source(self, group: int = 0) -> str:
        """The code of the fused kernels that last stepped `param_groups[group]`, or "" if none did."""
        batches = self._plans[group][1].batches if group in self._plans else []
        fused = [batch.backend for batch in batches if isinstance(batch.backend, Fused)]
        return "\n".join(dict.fromkeys(kernel.source(kernel.program, kernel.dtype) for kernel in fused))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._plans = {}

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Tells GradScaler to leave unscaling and skipping to the step, as `grad_scale` and `found_inf`."""
        groups = self.param_groups
        grads = (param.grad for group in groups for param in group["params"] if self._takes_sparse)
        return all(x.get("fused") for x in groups) and not any(x is not None and x.is_sparse for x in grads)

    def _skips_zero_gradients(self, values: Mapping[str, Any]) -> bool:
        """Whether elements that a sparse gradient does not list stay as they are, with these options."""
        return False

    def _prepare_groups(self) -> list[Callable[[], None]]:
        skip = getattr(self, "found_inf", None)
        if skip is not None:
            skip = torch.as_tensor(skip)
            names = {self.backend(i).name for i, group in enumerate(self.param_groups) if group["params"]}
            if names != {"fused-triton"}:  # Only that kernel can skip without the host's knowing.
                if skip.item():
                    return []
                skip = None
        state_by_id = dict(zip(map(id, self.state), self.state.values(), strict=True))
        steps = []
        for index, group in enumerate(self.param_groups):
            with torch.set_grad_enabled(bool(group.get("differentiable"))):
                if step := self._prepare(index, group, state_by_id, skip):
                    steps.append(step)
        return steps

    def _prepare(
        self, index: int, group: Group, state_by_id: Mapping[int, ParamState], skip: Tensor | None
    ) -> Callable[[], None] | None:
        tracked, captured = bool(group.get("differentiable")), capturing()
        on_device = self._stays_on_device(group, captured) or skip is not None
        values = self._read(group, stepping=True, on_device=on_device)
        if (scale := getattr(self, GRAD_SCALE, None)) is not None:
            values[GRAD_SCALE] = scale.reshape(()).double() if on_device else float(scale)
        params = group["params"]
        grads = [grad for param in params if (grad := param.grad) is not None]
        if not grads:
            return None
        if len(grads) < len(params):
            params = [param for param in params if param.grad is not None]
        if sharded := not tracked and sharding.any_sharded(params):
            grads = sharding.aligned(params, grads)
        inputs = Inputs(params, grads, values, self.state, state_by_id, sharded, skip)

        # A scalar of the state may still lead back to an option that was learned earlier.
        learning = tracked and bool(
            any(isinstance(x, Tensor) for x in values.values()) or self._first_program(group).numbers
        )
        ledger = TensorLedger if on_device or learning else HostLedger
        key = (flags(group), options.nonzero(values), self._interpret_triton, ledger, sharded)
        planned_for, kept = self._plans.get(index, (None, None))
        # A graph owns the memory of the plan that it captures, so that one is neither an old one nor kept.
        if kept is not None and planned_for == key and not captured and (take := kept.prepare_again(inputs)):
            plan = kept
        else:
            backend_for = functools.partial(self._backend_for, self.backend(index).name, values)
            name = functools.partial(describe, index, group)
            recipe = Recipe(
                type(self)._rule, self._counts_steps, self._takes_sparse, ledger, backend_for, name
            )
            plan = Plan(inputs, recipe)
            if plan.makes_state and captured:
                raise StepRefused(
                    "A CUDA graph would reset new state at every replay. Take a step before capturing one."
                )
            if plan.makes_state and skip is not None and skip.item():  # A skipped step leaves no state.
                return None
            take = plan.prepare_first(inputs)

        def step() -> None:
            if not captured:
                self._plans[index] = (key, plan)
            with torch.set_grad_enabled(tracked):
                take()

        return step

    def _stays_on_device(self, group: Group, captured: bool) -> bool:
        """Whether the step must read nothing back from a device."""
        if captured and self._counts_steps and not group.get("capturable", group.get("fused")):
            raise StepRefused(
                "A CUDA graph would replay this step's count for ever. Build the optimizer with "
                f"{'capturable' if 'capturable' in group else 'fused'}=True, and take a step beforehand."
            )
        if captured or group.get("capturable"):
            return True
        # Without a `capturable` argument, a tensor learning rate on the device says so.
        return bool(group.get("fused")) and isinstance(group.get("lr"), Tensor) and not group["lr"].is_cpu

    def _backend_for(self, name: str, values: Mapping[str, Any], grad: Tensor) -> type[Backend]:
        if grad.is_sparse and name != "differentiable" and self._skips_zero_gradients(values):
            return Rows
        return BACKENDS[name if name in BACKENDS else FUSED_BY_DEVICE[grad.device.type]]

    def _first_program(self, group: Mapping[str, Any]) -> Program:
        """The rule as traced for a parameter of `group` that has no state yet."""
        return trace(type(self)._rule, options.nonzero(self._read(group, stepping=True)), frozenset())

    def _layout(self, group: Group, param: Tensor) -> Layout:
        program = self._first_program(group)
        numbers = ["step"] * self._counts_steps + [*program.numbers]
        return Layout(numbers, dict.fromkeys(program.state_keys, tuple(param.shape)))
