"""The torch.optim.Optimizer that every rule becomes.

A step reads each group's options and hands them to its plan, which prepares the back ends' calls.
"""

import functools
import inspect
import math
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from truestep.impl.compiler.program import Program
from truestep.impl.compiler.tracing import GRAD_CLIP, GRAD_SCALE
from truestep.impl.errors import StepRefused
from truestep.impl.optim import options
from truestep.impl.optim.backends.base import Backend
from truestep.impl.optim.backends.differentiable import Differentiable
from truestep.impl.optim.backends.foreach import Foreach
from truestep.impl.optim.backends.fused_cpu import FusedCpu
from truestep.impl.optim.backends.fused_triton import FusedTriton
from truestep.impl.optim.backends.loop import Loop
from truestep.impl.optim.backends.rows import Rows
from truestep.impl.optim.checked_optimizer import Group, describe
from truestep.impl.optim.choice import FUSED_BY_DEVICE, BackendChoice, choose_backend
from truestep.impl.optim.step.batch import grad_mode
from truestep.impl.optim.step.clipping import Clipping
from truestep.impl.optim.step.inputs import Inputs, Mode, Setting
from truestep.impl.optim.step.member import Traits
from truestep.impl.optim.step.plan import Plan, PlanCache
from truestep.impl.optim.step.settings import Settings
from truestep.impl.optim.stored_optimizer import StoredOptimizer
from truestep.impl.tensors import CPU, capturing

BACKENDS: Mapping[str, type[Backend]] = {
    "loop": Loop,
    "foreach": Foreach,
    "differentiable": Differentiable,
    "fused-cpu": FusedCpu,
    "fused-triton": FusedTriton,
}

_max_grad_norm = attrgetter("max_grad_norm")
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


class RuleOptimizer(StoredOptimizer):
    """An optimizer that steps by `_rule` on whichever back end a group's flags choose."""

    grad_norm: Tensor | None = None
    """With `max_grad_norm`, the norm of the last step's gradients before clipping. If it is not finite, that
    step changed nothing."""

    _clipping_eps: ClassVar[float] = 1e-6
    """What is added to the norm, as in `torch.nn.utils.clip_grad_norm_`."""
    _counts_in_ints: ClassVar[bool] = False
    _keeps_float64_numbers: ClassVar[bool] = False
    _takes_sparse: ClassVar[bool] = False

    _interpret_triton = False
    """Whether fused=True runs the Triton kernel on CPU tensors: emulated in the verifier, and interpreted
    elsewhere. Set before the first step."""

    _step_supports_amp_scaling = _UnscalesInStep()

    @functools.cached_property
    def _plans(self) -> PlanCache:
        return PlanCache()

    def _choose_backend(self, group: Group) -> BackendChoice:
        choice = choose_backend({param.device for param in group["params"]}, **options.flags(group))
        if self._interpret_triton and choice.name == "fused-cpu":
            return BackendChoice("fused-triton", "run on the CPU, for verification")
        return choice

    def kernel_source(self, group: int = 0) -> str:
        """The code of the fused kernels that last stepped `param_groups[group]`, or "" if none did."""
        batches = [x for x in plan.batches if group in x.groups] if (plan := self._plans.plan) else []
        sources = (source() for batch in batches for source in batch.backend.kernels)
        return "\n".join(dict.fromkeys(sources))

    def _skips_zero_gradients(self, values: Mapping[str, Any]) -> bool:
        """Whether elements that a sparse gradient does not list stay as they are, with these options."""
        return False

    def _prepare_and_step(self) -> None:
        scale, skip = self._loss_scale_and_skip()
        if skip is not None and not (isinstance(skip, Tensor) and self._skips_on_device()):
            if skip:
                if any(self._max_grad_norm_of(group) for group in self.param_groups):
                    self.grad_norm = torch.full((), math.inf, dtype=torch.float32, device=CPU)
                return
            skip = None
        cache = self._plans
        with cache.lock:
            captured = capturing()
            inputs = Inputs(self._groups_to_plan(), self._settings(scale, skip, captured), self.state, skip)
            clipping = Clipping(self._clipping_eps) if any(map(_max_grad_norm, inputs.settings)) else None
            plan = None if captured else cache.plan  # A graph owns the memory of the plan that it captures.
            makes_state = False
            if plan is None or (calls := plan.prepare_again(inputs, clipping)) is None:
                traits_of = functools.partial(self._traits, inputs)
                plan = Plan(inputs, traits_of, plan, self._refuse_double_writes, captured=captured)
                calls, makes_state = plan.prepare_first(inputs, clipping), plan.makes_state
            if clipping:
                self.grad_norm = clipping.norm
                if clipping.skips:
                    return
            if makes_state and inputs.skip is not None and inputs.skip.item():  # It must leave no state.
                return
            self._check_plan(plan)
            if plan is not cache.plan:
                self._note_versions(self.param_groups)  # A format may have been set since the last step.
            if not captured:
                cache.plan = plan
            for call in calls:
                call()

    def _groups_to_plan(self) -> list[Group]:
        """A class may cut its groups into parts. `_settings` then has an entry for each part."""
        return self.param_groups

    def _skips_on_device(self) -> bool:
        """Only the Triton kernel can skip a step without the host's knowing."""
        groups = [group for group in self.param_groups if group["params"]]
        if not groups or (groups[0]["params"][0].is_cpu and not self._interpret_triton):
            return False
        return all(self._choose_backend(group).name == "fused-triton" for group in groups)

    def _check_plan(self, plan: Plan) -> None:
        """A subclass's last chance to refuse the step."""

    def _settings(self, scale: Any, skip: Tensor | None, captured: bool) -> list[Setting]:
        if skip is not None or captured:
            read = functools.partial(self._read_setting, skip=skip, captured=captured)
            settings = Settings(self._kinds, on_host=False).of(self.param_groups, read)
        else:
            cache = self._plans
            cache.settings = cache.settings or Settings(self._kinds, on_host=True)
            settings = cache.settings.of(self.param_groups, self._read_setting)
        if scale is None:
            return settings
        scaled = {key: with_scale(x, scale) for key, x in {id(x): x for x in settings}.items()}
        return [scaled[id(setting)] for setting in settings]

    def _read_setting(self, group: Group, skip: Tensor | None = None, captured: bool = False) -> Setting:
        with grad_mode(tracked := bool(group.get("differentiable"))):
            values, on_device = self._options_for_step(group, captured, may_skip=skip is not None)
        flags = group.get("foreach"), group.get("fused")
        if limit := self._max_grad_norm_of(group):
            values[GRAD_CLIP] = 1.0  # Until the norm is known.
            on_device |= tracked
        mode = Mode(options.nonzero(values), on_device, tracked, flags, self._checked_storage(group, values))
        return Setting(values, mode, limit)

    def _traits(self, inputs: Inputs, index: int) -> Traits:
        group, values = inputs.groups[index], inputs.settings[index].values
        name = self._choose_backend(group).name
        return Traits(
            type(self)._rule,
            self._counts_steps,
            self._counts_in_ints,
            self._keeps_float64_numbers,
            self._takes_sparse,
            functools.partial(self._state_dtypes, values),
            self._converts_state(group),
            name,
            functools.partial(self._backend_for, name, values),
            functools.partial(describe, index, group),
        )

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

    def _backend_for(
        self, name: str, values: Mapping[str, Any], grad: Tensor, program: Program
    ) -> type[Backend]:
        by_rows = grad.is_sparse and name != "differentiable" and "8bit" not in program.encodings.values()
        if by_rows and self._skips_zero_gradients(values):
            return Rows
        return BACKENDS[name if name in BACKENDS else FUSED_BY_DEVICE[grad.device.type]]


def with_scale(setting: Setting, scale: Any) -> Setting:
    values, mode, limit = setting
    stays = mode.on_device and isinstance(scale, Tensor)
    added = {GRAD_SCALE: scale.reshape(()).double() if stays else float(scale)}
    return Setting({**values, **added}, mode._replace(switches=mode.switches + options.nonzero(added)), limit)


def with_own_options(cls: _Class) -> _Class:
    """Has a class read only the options that its constructor takes, and leave other names to subclasses."""
    cls._kinds = {name: cls._kinds[name] for name in inspect.signature(cls).parameters if name in cls._kinds}
    return cls
