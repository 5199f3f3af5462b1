"""The state that a rule keeps: its layout, its storage format, and how checkpoints are fitted to both."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.impl.compiler.program import COMPENSATION, Program, codes_and_scales
from truestep.impl.compiler.tracing import Rule, trace
from truestep.impl.optim import options
from truestep.impl.optim.checked_optimizer import CheckedOptimizer, Group
from truestep.impl.optim.checkpoints import Layout
from truestep.impl.optim.options import STEP_OPTIONS
from truestep.impl.optim.step import operands, storage
from truestep.impl.optim.step.inputs import change
from truestep.impl.optim.step.storage import VERSION, VERSION_KEY, Storage
from truestep.impl.tensors import capturing


class StoredOptimizer(CheckedOptimizer):
    _rule: ClassVar[Rule]
    _counts_steps: ClassVar[bool] = True

    _always_in_groups: ClassVar[tuple[str, ...]] = ()
    """Those of `STEP_OPTIONS` for which this class has another default."""
    _given_step_options: tuple[str, ...] = ()
    """Those that the constructor got. A user's subclass may keep its own under the other names."""

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        names = [name for name in STEP_OPTIONS if name in defaults and name not in self._kinds]
        unused = {x for x in names if defaults[x] == STEP_OPTIONS[x] and x not in self._always_in_groups}
        if given := tuple(name for name in names if name not in unused):
            self._given_step_options = given
        super().__init__(params, {name: x for name, x in defaults.items() if name not in unused})

    def __getstate__(self) -> dict[str, Any]:
        given = {"_given_step_options": self._given_step_options} if self._given_step_options else {}
        return super().__getstate__() | given

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self._note_versions([param_group])

    def state_dict(self) -> dict[str, Any]:
        """torch's SGD would take 8-bit momentum for none, and start afresh. It stops at a note instead."""
        checkpoint = super().state_dict()
        if isinstance(self, torch.optim.SGD) and any(VERSION_KEY in group for group in self.param_groups):
            checkpoint["state"] = {key: storage.with_notes(x) for key, x in checkpoint["state"].items()}
        return checkpoint

    def _state_dtypes(
        self, values: Mapping[str, Any], param: torch.dtype, grad: torch.dtype
    ) -> Mapping[str, torch.dtype]:
        """The state that torch's class makes from the gradient, and not from the parameter."""
        return {}

    def _step_options_in(self, group: Mapping[str, Any]) -> dict[str, Any]:
        cls = type(self)
        is_stock = "_rule" in vars(cls) or cls.__module__.startswith("truestep.impl.")
        names = STEP_OPTIONS if is_stock else self._given_step_options
        return {name: group[name] for name in names if name in group and name not in self._kinds}

    def _max_grad_norm_of(self, group: Mapping[str, Any]) -> float | None:
        limit = self._step_options_in(group).get("max_grad_norm")
        return None if limit is None else options.max_grad_norm(limit)

    def _storage_of(self, group: Mapping[str, Any]) -> Storage:
        return Storage.read(self._step_options_in(group))

    def _checked_storage(self, group: Mapping[str, Any], values: Mapping[str, Any]) -> Storage:
        if (found := self._storage_of(group)) != Storage():
            first = self._first_program(values)
            later = trace(type(self)._rule, first.variant[0], frozenset([*first.outputs, *first.numbers]))
            if refusal := found.refusal([first, later], differentiable=bool(group.get("differentiable"))):
                raise ValueError(refusal)
        return found

    def _check_group_options(self, group: Mapping[str, Any]) -> None:
        super()._check_group_options(group)
        self._max_grad_norm_of(group)
        if self._storage_of(group) != Storage():
            self._checked_storage(group, self._read_options(group))
        asked = [name for name, value in self._step_options_in(group).items() if value != STEP_OPTIONS[name]]
        if asked and self._overrides_init_group():
            raise ValueError(
                f"{type(self).__name__} overrides _init_group, so it takes torch's own step, which has no "
                f"{asked[0]}. Leave out one or the other."
            )

    def _check_new_param(self, param: Tensor) -> None:
        if refusal := self._storage_of(self.param_groups[-1]).param_refusal(param):
            raise ValueError(f"{refusal}.")

    def _note_versions(self, groups: Iterable[Group]) -> None:
        for group in groups:
            if self._storage_of(group) != Storage():
                group[VERSION_KEY] = VERSION

    def _converts_state(self, group: Mapping[str, Any]) -> bool:
        """Whether the group has a format, or has had one."""
        return VERSION_KEY in group or self._storage_of(group) != Storage()

    def _first_program(self, values: Mapping[str, Any]) -> Program:
        """The rule as traced with these options, for a parameter that has no state yet."""
        return trace(type(self)._rule, options.nonzero(values), frozenset())

    def _state_layouts(self, group: Group) -> Callable[[Tensor, torch.dtype], Layout]:
        values = self._read_options(group, on_device=capturing(), checked=False)
        program, stored_as = self._first_program(values), self._storage_of(group)
        numbers = ["step"] * self._counts_steps + [*program.numbers]
        others = [*program.per_tensor_keys]
        if self._converts_state(group):
            coded = (name for key in program.state_keys for name in codes_and_scales(key))
            others += [*coded, COMPENSATION]
            if not self._counts_steps:  # Its noise may need a count.
                others.append("step")

        def layout(param: Tensor, grad_dtype: torch.dtype) -> Layout:
            dtypes = self._state_dtypes(values, param.dtype, grad_dtype)
            if dtype := stored_as.plain_dtype(param):
                dtypes = dict.fromkeys(program.state_keys, dtype)
            return Layout(numbers, dict.fromkeys(program.state_keys, tuple(param.shape)), dtypes, others)

        return layout

    def _fit_loaded_group(self, group: Group, own: Group) -> None:
        """A format that was asked for stays, as a back end does. The limit on the norm is the
        checkpoint's."""
        if (version := group.get(VERSION_KEY, VERSION)) != VERSION:
            raise ValueError(
                f"The checkpoint's state has storage_version {version!r}, and this release of truestep reads "
                f"version {VERSION}. Upgrade truestep."
            )
        for name, value in self._step_options_in(own).items():
            group[name] = group.get(name, value) if name == "max_grad_norm" else value
        self._note_versions([group])
        if self._storage_of(group) != Storage():
            self._checked_storage(group, self._read_options(group, checked=False))

    def _fit_loaded_state(
        self, group: Group, param: Tensor, state: dict[str, Any], layout: Layout
    ) -> str | None:
        program = self._first_program(self._read_options(group, checked=False))
        change(state, storage.without_notes(state))
        stored_as, present = self._storage_of(group), {key: x for key, x in state.items() if x is not None}
        problem = (
            stored_as.param_refusal(param)
            or operands.state_problem(
                param, present, layout.numbers, program.state_keys, elsewhere=storage.apart(present, program)
            )
            or storage.problem(param, present, program, stored_as)
            or ("step" in layout.others and operands.state_problem(param, present, ["step"], []))
        )
        if problem:
            return problem
        change(state, stored_as.conversions(param, present, program.state_keys, layout.dtypes))
        return None
