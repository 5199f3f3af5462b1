"""One optimizer for a whole model: Muon on its hidden matrices, and AdamW on the rest."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from truestep.impl.compiler.graph import Node
from truestep.impl.compiler.program import Program
from truestep.impl.compiler.tracing import Options, State
from truestep.impl.errors import StepRefused
from truestep.impl.optim import hidden_matrices, muon, options, rules
from truestep.impl.optim.backends.base import Backend
from truestep.impl.optim.backends.stacked import Entry, Stacked
from truestep.impl.optim.base import RuleOptimizer, with_scale
from truestep.impl.optim.checked_optimizer import Group, defaults_from, describe
from truestep.impl.optim.checkpoints import Layout
from truestep.impl.optim.choice import FUSED_BY_DEVICE, BackendChoice, choose_backend
from truestep.impl.optim.options import KINDS, Range
from truestep.impl.optim.step.inputs import Inputs, Setting
from truestep.impl.optim.step.member import Traits

POSITIONS = "muon_positions"
"""In a group without `use_muon`, the places in "params" of those that Muon steps."""


def muon_adamw(param: Node, grad: Node, state: State, h: Options) -> Mapping[str, Node]:
    """Muon's branch only names its tensors. `_MuonLoop` steps them, since a rule has no matrix products."""
    if not h.use_muon:
        return rules.adam(param, grad, state, h)
    buffer = state["momentum_buffer"].lerp(grad, 1 - h.momentum)
    return {"momentum_buffer": buffer, "param": param - h.lr * buffer}


class _MuonLoop(Stacked):
    def update(self, stack: Entry, h: Mapping[str, Any]) -> None:
        grad = -stack["grad"] if h["maximize"] else stack["grad"]
        muon.step_matrices({**stack, "grad": grad}, {**h, "eps": h["ns_eps"]})


class _MuonForeach(_MuonLoop):
    joins_tensors = True


class MuonAdamW(RuleOptimizer):
    """Jordan et al. 2024. Muon's steps get AdamW's size (arXiv:2502.16982), so one `lr` serves both.

    `params` may be a module, named parameters, bare ones, or groups. Embeddings and the output head belong
    with AdamW, but only a module or names show which they are: of bare parameters, Muon takes every matrix.
    A group's `use_muon` overrules the choice, and `uses_muon(param)` tells what was chosen.

    State: momentum_buffer for Muon; step, exp_avg and exp_avg_sq for AdamW.
    """

    _rule = muon_adamw
    _kinds = {  # noqa: RUF012
        **muon.MUON_KINDS,
        **{name: KINDS[name] for name in ("lr", "betas", "eps", "weight_decay", "maximize")},
        "ns_eps": Range("ns_eps value"),
    }

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
        *,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        ns_eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = "match_rms_adamw",
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        state_format: str | None = None,
        rounding: str = "nearest",
        max_grad_norm: float | None = None,
    ) -> None:
        defaults = defaults_from(locals())
        listed: Any = params
        hidden = None
        if isinstance(params, nn.Module):
            listed, hidden = params.parameters(), hidden_matrices.in_module(params)
        elif not isinstance(params, Tensor):  # That is refused in torch's words.
            listed = list(params)
            if listed and all(isinstance(x, tuple) and isinstance(x[-1], Tensor) for x in listed):
                hidden = hidden_matrices.in_named(listed)
        super().__init__(listed, defaults)
        if hidden is not None:
            (group,) = self.param_groups
            group[POSITIONS] = tuple(i for i, param in enumerate(group["params"]) if param in hidden)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        params, names = param_group["params"], param_group.get("param_names")
        param_group[POSITIONS] = tuple(
            i
            for i, param in enumerate(params)
            if hidden_matrices.by_shape(param) and (not names or hidden_matrices.by_name(names[i]))
        )

    def uses_muon(self, param: Tensor) -> bool:
        """Whether Muon steps this parameter, and not AdamW."""
        for group in self.param_groups:
            if any(x is param for x in group["params"]):
                return any(x is param for x in _parts(group)[0]["params"])
        raise ValueError("The parameter is in none of this optimizer's groups.")

    def backend(self, group: int = 0) -> BackendChoice:
        """The back end of `param_groups[group]`, and why. If it has both kinds of parameter, AdamW's."""
        matrices, rest = _parts(self.param_groups[group])
        if not (matrices["params"] and rest["params"]):
            return self._choose_backend(matrices if matrices["params"] else rest)
        name, reason = dataclasses.astuple(self._choose_backend(rest))
        return BackendChoice(name, f"{reason}; Muon's matrices take {self._choose_backend(matrices).name}")

    def kernel_source(self, group: int = 0) -> str:
        return super().kernel_source(2 * range(len(self.param_groups))[group] + 1)

    def _choose_backend(self, group: Group) -> BackendChoice:
        """For one of a group's parts."""
        devices, flags = {param.device for param in group["params"]}, options.flags(group)
        if group["use_muon"] and flags["fused"]:
            return BackendChoice("foreach", "fused=True was given, and Muon has no fused kernel")
        if group["use_muon"]:
            return choose_backend(devices, **flags)
        if flags != options.BACKEND_FLAGS or any(x.type not in FUSED_BY_DEVICE for x in devices):
            return super()._choose_backend(group)
        name = super()._choose_backend({**group, "fused": True}).name
        return BackendChoice(name, "no flag was given, and AdamW has a kernel for every parameter's device")

    def _read_options(self, group: Mapping[str, Any], **how: bool) -> dict[str, Any]:
        values = super()._read_options(group, **how)
        values |= muon.read_lr_scale(group, values) if how.get("checked", True) else {}
        return values | {"use_muon": bool(_asked(group)), "decoupled_weight_decay": True, "amsgrad": False}

    def _check_group_options(self, group: Mapping[str, Any]) -> None:
        if _asked(group) not in (None, True, False):
            raise ValueError(f"Invalid use_muon: {group['use_muon']!r}. Pass True, False or None.")
        for name in ("differentiable", "capturable", "amsgrad"):
            if group.get(name):
                raise ValueError(f"MuonAdamW has no {name} option. Leave it out of the group.")
        super()._check_group_options(group)

    def _check_new_param(self, param: Tensor) -> None:
        super()._check_new_param(param)
        if _asked(self.param_groups[-1]) and (problem := _muon_problem(param)):
            raise ValueError(f"A group has use_muon=True and a parameter that Muon cannot step: {problem}.")

    def _groups_to_plan(self) -> list[Group]:
        """Each group's matrices, and then the rest of it."""
        parts = [part for group in self.param_groups for part in _parts(group)]
        for index, matrices in enumerate(parts[::2]):
            for param in matrices["params"]:
                if param.grad is not None and (problem := _muon_problem(param)):
                    name = describe(index, self.param_groups[index], param)
                    raise StepRefused(f"Cannot step {name} with Muon: {problem}.")
        return parts

    def _settings(self, scale: Any, skip: Tensor | None, captured: bool) -> list[Setting]:
        if captured:
            raise StepRefused("A CUDA graph cannot capture MuonAdamW. Use Muon and AdamW(capturable=True).")
        parts = (_part(group, [], use_muon) for group in self.param_groups for use_muon in (True, False))
        return [x if scale is None else with_scale(x, scale) for x in map(self._read_setting, parts)]

    def _options_for_step(
        self, group: Group, captured: bool, *, may_skip: bool
    ) -> tuple[dict[str, Any], bool]:
        return self._read_options(group, stepping=True), False

    def _skips_on_device(self) -> bool:
        return False

    def _traits(self, inputs: Inputs, index: int) -> Traits:
        return dataclasses.replace(
            super()._traits(inputs, index),
            counts_steps=not inputs.groups[index]["use_muon"],
            describe=functools.partial(describe, index // 2, self.param_groups[index // 2]),
        )

    def _backend_for(
        self, name: str, values: Mapping[str, Any], grad: Tensor, program: Program
    ) -> type[Backend]:
        if values["use_muon"]:
            return _MuonForeach if name == "foreach" else _MuonLoop
        return super()._backend_for(name, values, grad, program)

    def _state_dtypes(
        self, values: Mapping[str, Any], param: torch.dtype, grad: torch.dtype
    ) -> Mapping[str, torch.dtype]:
        return {"momentum_buffer": grad}

    def _state_layouts(self, group: Group) -> Callable[[Tensor, torch.dtype], Layout]:
        matrices, rest = _parts(group)
        of_matrix, of_other = super()._state_layouts(matrices), super()._state_layouts(rest)
        for_muon = set(matrices["params"])

        def layout(param: Tensor, grad_dtype: torch.dtype) -> Layout:
            if param not in for_muon:
                return of_other(param, grad_dtype)
            found = of_matrix(param, grad_dtype)  # It has a count only if its rounding needs one.
            return dataclasses.replace(found, numbers=[], others=[*found.others, "step"])

        return layout

    def _fit_loaded_group(self, group: Group, own: Group) -> None:
        if POSITIONS not in group:
            raise ValueError(
                f"The checkpoint is not MuonAdamW's: a group has no {POSITIONS!r}, so nothing says which "
                "parameters its state is Muon's for."
            )
        super()._fit_loaded_group(group, own)

    def _fit_loaded_state(
        self, group: Group, param: Tensor, state: dict[str, Any], layout: Layout
    ) -> str | None:
        return super()._fit_loaded_state(
            _part(group, [], "momentum_buffer" in layout.shapes), param, state, layout
        )


def _asked(group: Mapping[str, Any]) -> Any:
    """Whether the group asks for Muon, or None. `use_fallback` is timm's word for the opposite."""
    return False if group.get("use_fallback") else group.get("use_muon")


def _part(group: Group, params: list[Tensor], use_muon: bool) -> Group:
    return {**group, "params": params, "use_muon": use_muon, "use_fallback": False}


def _parts(group: Group) -> tuple[Group, Group]:
    """Muon's and AdamW's."""
    params, asked = group["params"], _asked(group)
    chosen = set(group.get(POSITIONS, ()) if asked is None else range(len(params) if asked else 0))
    return (
        _part(group, [x for i, x in enumerate(params) if i in chosen], True),
        _part(group, [x for i, x in enumerate(params) if i not in chosen], False),
    )


def _muon_problem(param: Tensor) -> str | None:
    if param.dim() < 2:
        return (
            f"its shape is {tuple(param.shape)}, and Muon takes matrices. Put it in a group without use_muon"
        )
    return "it is complex. Put it in a group with use_muon=False" if param.is_complex() else None
