"""Turns a user's rule into an optimizer class."""

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

from truestep.impl.compiler.graph import Node
from truestep.impl.compiler.program import Program, Switches
from truestep.impl.compiler.staleness import is_stale
from truestep.impl.compiler.tracing import GRAD_SCALE, Options, Rule, State, item_name, trace
from truestep.impl.errors import StepRefused
from truestep.impl.optim import options
from truestep.impl.optim.base import RuleOptimizer
from truestep.impl.optim.checked_optimizer import defaults_from
from truestep.impl.optim.step.plan import Plan

_FLAGS = {"maximize": False, **options.BACKEND_FLAGS, "capturable": False, "triton": False}
_TAKEN = (*_FLAGS, "self", "params", "param_names", "step", GRAD_SCALE)
_NEVER_NEGATIVE = ("lr", "eps", "weight_decay", "momentum")


class _FromRule(RuleOptimizer):
    @property
    def _interpret_triton(self) -> bool:  # type: ignore[override]
        return bool(self.defaults["triton"])

    def _check_plan(self, plan: Plan) -> None:
        for program in plan.programs:
            if is_stale(program, type(self)._rule):
                raise StepRefused(
                    f"{program.name} no longer computes what it did when it was traced: it reads a variable "
                    "that has changed, or draws a random number. Make that value an option, and set it in "
                    "param_groups."
                )


def from_rule(**defaults: float | tuple[float, ...]) -> Callable[[Rule], type[Any]]:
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
            return rule(param, -grad if h.maximize else grad, state, h)

        trace(descending, options.nonzero(values), frozenset())  # A mistake shows where the rule is defined.
        _check_state_keys(descending, options.nonzero(values))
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


def _check_state_keys(rule: Rule, switches: Switches) -> None:
    """Refuse state that would keep its first value for ever, as after a slip in the spelling of its key.

    A rule may leave a key alone under some options, or on some steps, if it returns it under others, and does
    not return another in its place.
    """
    variants = []
    # With the defaults, with any one or two options switched, and with all of them on.
    names = [name for name, _ in switches]
    few = [x for count in range(3) for x in itertools.combinations(names, count)]
    for switched in [*few, [name for name, on in switches if not on]]:
        with contextlib.suppress(Exception):  # It is raised again if a step has these options.
            variants.append(
                _over_steps(rule, tuple((x, not on if x in switched else on) for x, on in switches))
            )
    read = {key for variant in variants for x in variant for key in (*x.initial, *x.absent)}
    returned = list(map(_returned, variants))
    for variant, own in zip(variants, returned, strict=True):
        for key in sorted({key for x in variant for key in x.unreturned | x.absent} - own):
            elsewhere = [keys for keys in returned if key in keys]
            instead = ", ".join(map(repr, sorted(own.difference(read, *elsewhere))))
            if instead or not elsewhere:
                raise TypeError(
                    f"{rule.__name__} uses the state {key!r} but does not return it, so it never changes."
                    + (f" It returns {instead}, which it never reads." if instead else "")
                    + f" Return its new value under {key!r}, or its old one if it is meant to stay."
                )


def _over_steps(rule: Rule, switches: Switches) -> list[Program]:
    """The rule with no state, and then with all that it made or looked for."""
    first = trace(rule, switches, frozenset())
    return [
        first,
        trace(
            rule,
            switches,
            frozenset([*first.state_keys, *first.per_tensor_keys, *first.numbers, *first.absent]),
        ),
    ]


def _returned(programs: list[Program]) -> set[str]:
    return {key for x in programs for key in (*x.outputs, *x.numbers) if key not in (*x.unreturned, "param")}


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
    any_number = options.Range(f"{name} value", low=-math.inf)
    if isinstance(default, float | int):
        return options.KINDS[name] if name in _NEVER_NEGATIVE else any_number
    if isinstance(default, tuple) and default:
        item = options.Range("beta", high=1) if name == "betas" else any_number
        return {item_name(name, i): item for i in range(len(default))}
    raise TypeError(
        f"The default of {name} is {default!r}. It must be a bool, a number or a tuple of numbers."
    )
