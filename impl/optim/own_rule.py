"""Turns a user's rule into an optimizer class."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from truestep.impl.compiler import branches, patterns
from truestep.impl.compiler.graph import Node
from truestep.impl.compiler.interception import adapted
from truestep.impl.compiler.staleness import is_stale
from truestep.impl.compiler.tracing import GRAD_SCALE, Options, Rule, State, item_name
from truestep.impl.errors import StepRefused
from truestep.impl.optim import options
from truestep.impl.optim.base import RuleOptimizer
from truestep.impl.optim.checked_optimizer import defaults_from
from truestep.impl.optim.step.plan import Plan

_FLAGS = {"maximize": False, **options.BACKEND_FLAGS, "capturable": False, "triton": False}
_TAKEN = (*_FLAGS, "self", "params", "param_names", "step", GRAD_SCALE)
_NEVER_NEGATIVE = ("lr", *branches.NEVER_NEGATIVE)


class _FromRule(RuleOptimizer):
    @property
    def _interpret_triton(self) -> bool:  # type: ignore[override]
        return bool(self.defaults["triton"])

    def _check_plan(self, plan: Plan) -> None:
        rule = type(self)._rule
        for program in plan.programs:
            if is_stale(program, rule, getattr(rule, "__wrapped__", rule)):
                raise StepRefused(
                    f"{program.name} no longer computes what it did when it was traced: it reads a variable "
                    "that has changed, or draws a random number. Make that value an option, and set it in "
                    "param_groups."
                )


class _OwnOptions:
    """Switches are Python's own, so that `h.nesterov is True` holds, and `h.betas` leaves out a `beta3`."""

    def __init__(self, given: Options, kinds: Mapping[str, options.Kind]) -> None:
        self._given, self._kinds = given, kinds

    def __getattr__(self, name: str) -> Any:
        if isinstance(kind := self._kinds.get(name), Mapping):
            return tuple(getattr(self._given, item) for item in kind)
        value = getattr(self._given, name)
        return bool(value) if kind is bool else value

    __getitem__ = __getattr__


def from_rule(**defaults: float | tuple[float, ...] | str | None) -> Callable[[Rule], type[Any]]:
    """Decorates `rule(param, grad, state, h)`, which then names an optimizer class with these options.

    The class also takes `maximize`, `capturable`, the back ends' flags, and `triton`, which is `fused` but
    with the GPU's kernel interpreted on CPU tensors.
    """
    kinds = {name: _kind(name, default) for name, default in defaults.items()} | {"maximize": bool}
    values = options.read(defaults, kinds, kinds)
    if len(values) < sum(len(kind) if isinstance(kind, Mapping) else 1 for kind in kinds.values()):
        raise ValueError("An option's name clashes with an item of a tuple, as beta1 would with betas.")

    def decorate(rule: Rule) -> type[Any]:
        @functools.wraps(rule)
        def descending(param: Node, grad: Node, state: State, h: Options) -> Mapping[str, Node]:
            own: Any = _OwnOptions(h, kinds)
            run: Rule = adapted(rule)
            return run(param, -grad if h.maximize else grad, state, own)

        patterns.check(descending, options.nonzero(values))  # A mistake shows where the rule is defined.
        signature = _signature(defaults)

        def initialise(self: _FromRule, /, *args: Any, **kwargs: Any) -> None:
            bound = signature.bind(self, *args, **kwargs)
            bound.apply_defaults()
            given = defaults_from(bound.arguments)
            fused = {"fused": True} if given["triton"] else {}
            _FromRule.__init__(self, bound.arguments["params"], given | fused)

        initialise.__signature__ = signature  # type: ignore[attr-defined]
        members = {name: getattr(rule, name) for name in ("__module__", "__qualname__", "__doc__")}
        members |= {"__init__": initialise, "_rule": descending, "_kinds": kinds}
        return type(rule.__name__, (_FromRule,), members)

    return decorate


def _signature(defaults: Mapping[str, Any]) -> inspect.Signature:
    kind = inspect.Parameter
    return inspect.Signature(
        [
            *(kind(name, kind.POSITIONAL_OR_KEYWORD) for name in ("self", "params")),
            *(kind(name, kind.POSITIONAL_OR_KEYWORD, default=x) for name, x in defaults.items()),
            *(kind(name, kind.KEYWORD_ONLY, default=x) for name, x in _FLAGS.items()),
            *(
                kind(name, kind.KEYWORD_ONLY, default=x)
                for name, x in options.STEP_OPTIONS.items()
                if name not in defaults  # A rule's own option of that name stands in its place.
            ),
        ]
    )


def _kind(name: str, default: object) -> options.Kind:
    if name in _TAKEN or name.startswith("_"):
        raise ValueError(
            f"A rule cannot have an option named {name!r}. These are taken: {', '.join(_TAKEN)}."
        )
    if isinstance(default, bool):
        return bool
    if isinstance(default, str) and name not in (*_NEVER_NEGATIVE, "betas"):
        return str
    any_number = options.Range(f"{name} value", low=-math.inf)
    if isinstance(default, float | int | None):
        allowed = options.KINDS[name] if name in _NEVER_NEGATIVE else any_number
        assert isinstance(allowed, options.Range)
        return dataclasses.replace(allowed, optional=default is None)
    if isinstance(default, tuple) and default:
        item = options.Range("beta", high=1) if name == "betas" else any_number
        return {item_name(name, i): item for i in range(len(default))}
    kinds = "a number or None" if name in _NEVER_NEGATIVE else "a bool, a number, None, a string or a tuple"
    raise TypeError(f"The default of {name} is {default!r}. It must be {kinds}.")
