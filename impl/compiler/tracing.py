"""Traces a rule into the small graph that every back end lowers.

A rule is called once with symbolic values. Only whether an option is zero, and whether a state key exists,
can steer its `if`, and each such pattern is traced on its own.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from truestep.impl.compiler.graph import Node, Operand, in_order, number
from truestep.impl.compiler.program import Program, Switches

GRAD_SCALE = "grad_scale"
"""With this among the options, the gradient is first divided by it, in place."""
GRAD_CLIP = "clip coefficient"
"""With this, the rule is given the gradient times it."""
_TAKEN_KEYS = ("param", "grad", "step")


def item_name(name: str, index: int) -> str:
    """The name of one number in a tuple option: "beta1" for the first of "betas"."""
    return f"{name.removesuffix('s')}{index + 1}"


class Options:
    """A group's options as a rule sees them: `h.lr`, `h.maximize`, and `h.step`, which counts from 1."""

    def __init__(self, nonzero: Mapping[str, bool | None]) -> None:
        self._nodes = {
            name: None if truth is None else Node("option", name=name, nonzero=truth)
            for name, truth in nonzero.items()
        }
        self._nodes["step"] = Node("option", name="step")

    def __getattr__(self, name: str) -> Any:
        if name in self._nodes:
            return self._nodes[name]
        items = itertools.takewhile(self._nodes.__contains__, (item_name(name, i) for i in itertools.count()))
        if found := tuple(self._nodes[item] for item in items):
            return found
        raise AttributeError(f"The rule reads the option {name!r}, which its optimizer does not have.")


class State:
    """A parameter's state as a rule sees it."""

    def __init__(self, present: frozenset[str], per_tensor: frozenset[str]) -> None:
        self._present, self._per_tensor = present, per_tensor
        self.nodes: dict[str, Node] = {}
        self.initial: dict[str, Node] = {}
        self.tested: set[str] = set()

    def __contains__(self, key: str) -> bool:
        self.tested.add(key)
        return key in self._present

    def __getitem__(self, key: str) -> Node:
        """The tensor under `key`, which starts as zeros."""
        return self.get(key, 0)

    def __setitem__(self, key: str, value: object) -> None:
        raise TypeError(f"A rule cannot assign to state[{key!r}]. Return the new value under that key.")

    def get(self, key: str, initial: Operand) -> Node:
        """The tensor under `key`, which starts as `initial`."""
        if isinstance(initial, Node) and initial.is_elementwise:
            return self.get(key, 0) if key in self else initial
        return self._read(key, initial, Node("input", name=key, is_tensor=True))

    def scalar(self, key: str, initial: Operand) -> Node:
        """One number for the whole parameter. Unless it depends on a tensor, it is kept as the count is."""
        if isinstance(initial, Node) and initial.per_tensor:
            self._per_tensor |= {key}
            return self.scalar(key, 0) if key in self else initial
        if key in self._per_tensor:
            return self._read(key, initial, Node("input", name=key, is_tensor=True, per_tensor=True))
        return self._read(key, initial, Node("option", name=state_scalar_name(key)))

    def _read(self, key: str, initial: Operand, node: Node) -> Node:
        if key in _TAKEN_KEYS:
            raise TypeError(f"A rule cannot name its state {key!r}. The step count is h.step.")
        if self.initial.setdefault(key, number(initial)).is_tensor:
            raise TypeError(
                f"The state {key!r} must start as a number, an option or a value of its own shape."
            )
        return self.nodes.setdefault(key, node)


def state_scalar_name(key: str) -> str:
    """The name under which a scalar of the state stands among the options, and cannot be one of them."""
    return f"state[{key!r}]"


Rule: TypeAlias = Callable[[Node, Node, State, Options], Mapping[str, Node]]


@functools.cache
def trace(rule: Rule, nonzero: Switches, present: frozenset[str]) -> Program:
    """Trace `rule`, given which options are nonzero and which state keys exist."""
    per_tensor: frozenset[str] = frozenset()
    while True:  # A scalar of the state turns out to be per tensor only when the rule returns it.
        state = State(present, per_tensor)
        outputs, unscaled = _call(rule, state, nonzero)
        scalars = (key for key, node in state.nodes.items() if not node.is_tensor)
        if not (found := {key for key in scalars if key in outputs and outputs[key].per_tensor}):
            break
        per_tensor |= found
    used = set(in_order(outputs.values()))
    unreturned = frozenset(key for key, node in state.nodes.items() if node in used and key not in outputs)
    numbers = {key: outputs.pop(key, node) for key, node in state.nodes.items() if not node.is_tensor}
    if "param" not in outputs:
        raise TypeError('A rule must return tensors, in a dict under "param" and its state keys.')
    elementwise = {"param", *(key for key, node in state.nodes.items() if node.is_elementwise)}
    if wrong := [
        key for key, node in outputs.items() if not node.is_tensor or (node.per_tensor and key in elementwise)
    ]:
        raise TypeError(
            f"A rule must return tensors, but {wrong[0]!r} is one number. If it is a scalar of the state, "
            "read it under the same key with state.scalar."
        )
    if wrong := [key for key in outputs if key in _TAKEN_KEYS[1:]]:
        raise TypeError(f"A rule cannot change {wrong[0]!r}.")
    scalars = (key for key, node in state.nodes.items() if not node.is_elementwise)
    if wrong := [key for key in scalars if (outputs | numbers).get(key, state.nodes[key]).is_elementwise]:
        raise TypeError(
            f"The state {wrong[0]!r} is a scalar, so it cannot depend on a tensor's elements. Reduce them, "
            "as with .mean() or .norm()."
        )
    absent = frozenset(state.tested - present)
    variant = nonzero, present
    return Program(rule.__name__, outputs | unscaled, numbers, state.initial, absent, unreturned, variant)


def _call(rule: Rule, state: State, nonzero: Switches) -> tuple[dict[str, Node], dict[str, Node]]:
    """What the rule returns, and the gradient if that is unscaled in place."""
    h, switches = Options(dict(nonzero)), dict(nonzero)
    param, grad = (Node("input", name=name, is_tensor=True) for name in ("param", "grad"))
    unscaled = {"grad": grad * (1 / h.grad_scale)} if GRAD_SCALE in switches else {}
    grad = unscaled.get("grad", grad)
    if GRAD_CLIP in switches:
        grad = grad * getattr(h, GRAD_CLIP)
    returned = rule(param, grad, state, h)
    if not isinstance(returned, Mapping):
        returned = {}
    return {key: number(value) for key, value in returned.items()}, unscaled
