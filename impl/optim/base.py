"""The torch.optim.Optimizer that every rule becomes."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import Optimizer, ParamsT

from truestep.impl.errors import StepRefused
from truestep.impl.optim import operands, options
from truestep.impl.optim.backends.base import Backend
from truestep.impl.optim.backends.differentiable import Differentiable
from truestep.impl.optim.backends.foreach import Foreach
from truestep.impl.optim.backends.fused import Fused
from truestep.impl.optim.backends.fused_cpu import FusedCpu
from truestep.impl.optim.backends.fused_triton import FusedTriton
from truestep.impl.optim.backends.loop import Loop
from truestep.impl.optim.choice import FUSED_BY_DEVICE, BackendChoice, check_flags, choose_backend
from truestep.impl.optim.graph import Program, Rule, trace
from truestep.impl.optim.plan import Inputs, ParamState, Plan

BACKENDS: Mapping[str, type[Backend]] = {
    "loop": Loop,
    "foreach": Foreach,
    "differentiable": Differentiable,
    "fused-cpu": FusedCpu,
    "fused-triton": FusedTriton,
}


class RuleOptimizer(Optimizer):
    """An optimizer that steps by `_rule` on whichever back end a group's flags choose."""

    _rule: ClassVar[Rule]
    _counts_steps: ClassVar[bool] = True

    _interpret_triton = False
    """Whether fused=True runs the Triton kernel, interpreted, on CPU tensors. For verification."""

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        self._plans: dict[int, tuple[object, Plan]] = {}
        self.defaults = defaults
        self._check_group(defaults)
        super().__init__(params, defaults)

    def backend(self, group: int = 0) -> BackendChoice:
        """The back end that steps `param_groups[group]`, and why."""
        found = self.param_groups[group]
        choice = choose_backend({param.device for param in found["params"]}, **_flags(found))
        if self._interpret_triton and choice.name == "fused-cpu":
            return BackendChoice("fused-triton", "interpreted on the CPU, for verification")
        return choice

    def kernel_source(self, group: int = 0) -> str:
        """The code of the fused kernels that last stepped `param_groups[group]`, or "" if none did."""
        batches = self._plans[group][1].batches if group in self._plans else []
        fused = [batch.backend for batch in batches if isinstance(batch.backend, Fused)]
        return "\n".join(dict.fromkeys(kernel.source(kernel.program, kernel.dtype) for kernel in fused))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._check_group(self.defaults | param_group)
        super().add_param_group(param_group)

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

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "defaults" not in state:  # From load_state_dict, and not from pickle.
            self._adopt(state["param_groups"], state["state"])
        super().__setstate__(state)
        self._plans = {}

    @_disable_dynamo  # As torch.compiler.disable, but without its seconds of imports up front.
    def _step_groups(self) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise StepRefused(
                "A CUDA graph would replay this step's learning rate and step count for ever. "
                "Call step() outside the capture."
            )
        prepared = []
        state_by_id = dict(zip(map(id, self.state), self.state.values(), strict=True))
        for index, group in enumerate(self.param_groups):
            with torch.set_grad_enabled(bool(group["differentiable"])):
                prepared.append(self._prepare(index, group, state_by_id))
        for index, (group, ready) in enumerate(zip(self.param_groups, prepared, strict=True)):
            if ready is not None:
                self._plans[index], take = ready
                with torch.set_grad_enabled(bool(group["differentiable"])):
                    take()

    def _prepare(
        self, index: int, group: dict[str, Any], state_by_id: Mapping[int, ParamState]
    ) -> tuple[tuple[object, Plan], Callable[[], None]] | None:
        values = options.read(group, self.defaults, stepping=True)
        params = group["params"]
        grads = [grad for param in params if (grad := param.grad) is not None]
        if not grads:
            return None
        if len(grads) < len(params):
            params = [param for param in params if param.grad is not None]
        inputs = Inputs(params, grads, values, self.state, state_by_id)

        key = (_flags(group), options.nonzero(values), self._interpret_triton)
        planned_for, plan = self._plans.get(index, (None, None))
        if plan is not None and planned_for == key and (step := plan.prepare_again(inputs)):
            return (key, plan), step

        name = self.backend(index).name

        def backend_for(device: torch.device) -> type[Backend]:
            return BACKENDS[name if name in BACKENDS else FUSED_BY_DEVICE[device.type]]

        describe = functools.partial(_describe, index, group)
        plan = Plan(inputs, type(self)._rule, self._counts_steps, backend_for, describe)
        return (key, plan), plan.prepare_first(inputs)

    def _first_program(self, group: Mapping[str, Any]) -> Program:
        """The rule as traced for a parameter of `group` that has no state yet."""
        values = options.read(group, self.defaults, stepping=True)
        return trace(type(self)._rule, options.nonzero(values), frozenset())

    def _check_group(self, group: Mapping[str, Any]) -> None:
        options.read(group, self.defaults)
        check_flags(**_flags(group))
        if group.get("capturable"):
            raise ValueError(
                "capturable=True is not supported, since step counts and scalars are kept on the host. "
                "Leave it out, and call step() outside CUDA graph capture."
            )

    def _adopt(self, groups: list[dict[str, Any]], states: dict[Tensor, dict[str, Any]]) -> None:
        """Check a checkpoint and fit it to this optimizer, which has not changed yet."""
        for index, (own, group) in enumerate(zip(self.param_groups, groups, strict=True)):
            # A back end that was asked for outlasts a checkpoint made with another.
            asked = _flags(own) != options.BACKEND_FLAGS
            for name in self.defaults:
                if name == "capturable" or (name in options.BACKEND_FLAGS and asked):
                    group[name] = own[name]
                elif name in options.BACKEND_FLAGS or name in options.SWITCHES:
                    group.setdefault(name, options.BACKEND_FLAGS.get(name, False))
            state_keys = self._first_program(group).state_keys
            for param in group["params"]:
                state = states.get(param, {})
                for key in state_keys:
                    value = state.get(key)
                    if isinstance(value, Tensor) and value.shape == param.shape:
                        # A copy in the parameter's layout: flat for the kernels, and shared with nobody.
                        state[key] = torch.empty_like(param).copy_(value.to_dense())
                if isinstance(state.get("step"), Tensor):
                    state["step"] = state["step"].to("cpu", copy=True)
                held = {key: value for key, value in state.items() if value is not None}
                keys = ["step"] * self._counts_steps + state_keys
                if problem := operands.state_problem(param, held, keys):
                    raise ValueError(
                        f"The checkpoint does not fit {_describe(index, group, param)}: {problem}."
                    )


def _flags(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: group[name] for name in options.BACKEND_FLAGS}


def _describe(index: int, group: Mapping[str, Any], param: Tensor) -> str:
    position = next(i for i, candidate in enumerate(group["params"]) if candidate is param)
    if "param_names" in group:
        return f"parameter {group['param_names'][position]!r}"
    return f"parameter {position} of group {index}"
