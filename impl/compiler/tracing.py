"""Traces a rule into the small graph that every back end lowers.

A rule is called once with symbolic values. Only whether an option is zero, and whether a state key exists,
can steer its `if`, and each such pattern is traced on its own.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from truestep.impl.compiler.graph import Node, Operand, in_order, number

GRAD_SCALE = "grad_scale"
"""With this among the options, the gradient is first divided by it, in place."""
_TAKEN_KEYS = ("param", "grad", "step")


def item_name(name: str, index: int) -> str:
    """The name of one number in a tuple option: "beta1" for the first of "betas"."""
    return f"{name.removesuffix('s')}{index + 1}"


class Options:
    """A group's options as a rule sees them: `h.lr`, `h.maximize`, and `h.step`, which counts from 1."""

    def __init__(self, nonzero: Mapping[str, bool]) -> None:
        self._nodes = {name: Node("option", name=name, nonzero=truth) for name, truth in nonzero.items()}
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

    def __init__(self, present: frozenset[str]) -> None:
        self._present = present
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
        """The tensor under `key`, which starts filled with `initial`."""
        return self._read(key, initial, Node("input", name=key, is_tensor=True))

    def scalar(self, key: str, initial: Operand) -> Node:
        """One number for the whole parameter, which is kept as the step count is."""
        return self._read(key, initial, Node("option", name=state_scalar_name(key)))

    def _read(self, key: str, initial: Operand, node: Node) -> Node:
        if key in _TAKEN_KEYS:
            raise TypeError(f"A rule cannot name its state {key!r}. The step count is h.step.")
        if self.initial.setdefault(key, number(initial)).is_tensor:
            raise TypeError(
                f"The state {key!r} must start as a number or an option. Test `{key!r} in state`."
            )
        return self.nodes.setdefault(key, node)


def state_scalar_name(key: str) -> str:
    """The name under which a scalar of the state stands among the options, and cannot be one of them."""
    return f"state[{key!r}]"


Rule: TypeAlias = Callable[[Node, Node, State, Options], Mapping[str, Node]]


@dataclass(frozen=True, eq=False)
class Program:
    """One traced variant of a rule."""

    name: str
    outputs: Mapping[str, Node]
    """New tensors, under "param" and the state keys; and under "grad", if it is unscaled."""
    numbers: Mapping[str, Node]
    """The new values of the state's scalars."""
    initial: Mapping[str, Node]
    """For each state key that is read, the scalar that fills it before the first step."""
    absent: frozenset[str] = frozenset()
    """The keys that the rule looked for in the state and did not find."""
    unreturned: frozenset[str] = frozenset()
    """The keys that the results depend on, and that get no new value."""
    variant: tuple[tuple[tuple[str, bool], ...], frozenset[str]] = ((), frozenset())
    """What `trace` was given besides the rule."""

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """The tensor nodes, each after its arguments."""
        return [node for node in in_order(self.outputs.values()) if node.is_tensor]

    @functools.cached_property
    def scalars(self) -> list[Node]:
        """The scalar terms that tensor operations take."""
        return list(dict.fromkeys(arg for node in self.nodes for arg in node.args if not arg.is_tensor))

    @functools.cached_property
    def limits(self) -> set[Node]:
        """The scalar terms that only bound a tensor, and so may be infinite."""
        others = (node for node in self.nodes if node.op not in ("maximum", "minimum"))
        return set(self.scalars) - {arg for node in others for arg in node.args}

    @functools.cached_property
    def dead_after(self) -> dict[Node, list[Node]]:
        """For each tensor node, the arguments that nothing needs once it is computed."""
        kept = set(self.outputs.values())
        last_user = {arg: node for node in self.nodes for arg in node.args if arg not in kept}
        return {node: [arg for arg, user in last_user.items() if user is node] for node in self.nodes}

    @functools.cached_property
    def state_keys(self) -> list[str]:
        """Those of the tensors."""
        return [key for key in {**self.initial, **self.outputs} if key not in (*_TAKEN_KEYS, *self.numbers)]

    @property
    def columns(self) -> list[str]:
        """The names of the tensor lists that a back end is given."""
        return ["param", "grad", *self.state_keys]


@functools.cache
def trace(rule: Rule, nonzero: tuple[tuple[str, bool], ...], present: frozenset[str]) -> Program:
    """Trace `rule`, given which options are nonzero and which state keys exist."""
    state, h = State(present), Options(dict(nonzero))
    param, grad = (Node("input", name=name, is_tensor=True) for name in ("param", "grad"))
    unscaled = {"grad": grad * (1 / h.grad_scale)} if GRAD_SCALE in dict(nonzero) else {}
    returned = rule(param, unscaled.get("grad", grad), state, h)
    if not isinstance(returned, Mapping):
        returned = {}
    outputs = {key: number(value) for key, value in returned.items()}
    used = set(in_order(outputs.values()))
    unreturned = frozenset(key for key, node in state.nodes.items() if node in used and key not in outputs)
    numbers = {key: outputs.pop(key, node) for key, node in state.nodes.items() if not node.is_tensor}
    if "param" not in outputs:
        raise TypeError('A rule must return tensors, in a dict under "param" and its state keys.')
    if wrong := [key for key, node in outputs.items() if not node.is_tensor]:
        raise TypeError(
            f"A rule must return tensors, but {wrong[0]!r} is one number. If it is a scalar of the state, "
            "read it under the same key with state.scalar."
        )
    if wrong := [key for key in outputs if key in _TAKEN_KEYS[1:]]:
        raise TypeError(f"A rule cannot change {wrong[0]!r}.")
    if wrong := [key for key, node in numbers.items() if node.is_tensor]:
        raise TypeError(f"The state {wrong[0]!r} is a scalar, so it cannot depend on a tensor.")
    absent = frozenset(state.tested - present)
    variant = nonzero, present
    return Program(rule.__name__, outputs | unscaled, numbers, state.initial, absent, unreturned, variant)
