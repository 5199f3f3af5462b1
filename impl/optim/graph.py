"""Traces a rule into the small graph that every back end lowers.

A rule is called once with symbolic values. Terms made of options alone stay *scalar*: the host works
them out in float64 on every step, so a new learning rate needs no new kernel. Only whether an option
is zero can steer a rule's `if`, and each such pattern is traced on its own.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

Operand: TypeAlias = "Node | float"

SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**"}
OPERATORS: Mapping[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
}
_ON_SCALARS: Mapping[str, Callable[..., Any]] = {**OPERATORS, "pow": operator.pow, "sqrt": lambda x: x**0.5}
_ON_TENSORS = (*OPERATORS, "sqrt", "maximum")


@dataclass(eq=False)
class Node:
    """A value in a rule: a leaf ("input", "option", "constant") or an operation on other nodes."""

    op: str
    args: tuple["Node", ...] = ()
    name: str | None = None
    is_tensor: bool = False
    constant: float = 0.0
    nonzero: bool | None = None

    def __bool__(self) -> bool:
        if self.nonzero is None:
            raise TypeError("A rule can branch only on an option, not on a tensor, a step count or a result.")
        return self.nonzero

    def __add__(self, other: Operand) -> "Node":
        return apply("add", self, other)

    def __radd__(self, other: float) -> "Node":
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> "Node":
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> "Node":
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> "Node":
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> "Node":
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> "Node":
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Node":
        return apply("div", other, self)

    def __pow__(self, other: Operand) -> "Node":
        return apply("pow", self, other)

    def __neg__(self) -> "Node":
        return apply("neg", self)


def sqrt(x: Node) -> Node:
    return apply("sqrt", x)


def maximum(a: Node, b: Operand) -> Node:
    """The larger value, or NaN if either is."""
    return apply("maximum", a, b)


def apply(op: str, *operands: Operand) -> Node:
    args = tuple(x if isinstance(x, Node) else Node("constant", constant=float(x)) for x in operands)
    is_tensor = any(arg.is_tensor for arg in args)
    if op not in (_ON_TENSORS if is_tensor else _ON_SCALARS):
        raise TypeError(f"A rule cannot use {op} on {'a tensor' if is_tensor else 'options alone'}.")
    _name_after_variables(args)
    return Node(op, args, is_tensor=is_tensor)


def _name_after_variables(nodes: Sequence[Node]) -> None:
    """Give nodes the names that the calling rule has for them, so that generated code reads like it."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals is globals():
        frame = frame.f_back
    for name, value in frame.f_locals.items() if frame else ():
        if isinstance(value, Node) and value.name is None and value in nodes:
            value.name = name


class Options:
    """A group's options as a rule sees them: `h.lr`, `h.maximize`, and `h.step`, which counts from 1."""

    def __init__(self, nonzero: Mapping[str, bool]) -> None:
        self._nodes = {name: Node("option", name=name, nonzero=truth) for name, truth in nonzero.items()}
        self._nodes["step"] = Node("option", name="step")

    def __getattr__(self, name: str) -> Node:
        if name not in self._nodes:
            raise AttributeError(f"The rule reads the option {name!r}, which its optimizer does not have.")
        return self._nodes[name]


class State:
    """A parameter's state as a rule sees it."""

    def __init__(self, present: frozenset[str]) -> None:
        self._present = present
        self._nodes: dict[str, Node] = {}
        self.initial: dict[str, Node] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._present

    def __getitem__(self, key: str) -> Node:
        """The tensor under `key`, which starts as zeros."""
        return self.get(key, Node("constant"))

    def get(self, key: str, initial: Node) -> Node:
        """The tensor under `key`, which starts filled with the option `initial`."""
        self.initial.setdefault(key, initial)
        return self._nodes.setdefault(key, Node("input", name=key, is_tensor=True))


Rule: TypeAlias = Callable[[Node, Node, State, Options], Mapping[str, Node]]


@dataclass(frozen=True, eq=False)
class Program:
    """One traced variant of a rule."""

    name: str
    outputs: Mapping[str, Node]
    """New values, under "param" and the state keys."""
    initial: Mapping[str, Node]
    """For each state key that is read, the scalar that fills it before the first step."""

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """The tensor nodes, each after its arguments."""
        return [node for node in in_order(self.outputs.values()) if node.is_tensor]

    @functools.cached_property
    def scalars(self) -> list[Node]:
        """The scalar terms that tensor operations take."""
        return list(dict.fromkeys(arg for node in self.nodes for arg in node.args if not arg.is_tensor))

    @functools.cached_property
    def dead_after(self) -> dict[Node, list[Node]]:
        """For each tensor node, the arguments that nothing needs once it is computed."""
        last_user = {
            arg: node for node in self.nodes for arg in node.args if arg not in self.outputs.values()
        }
        return {node: [arg for arg, user in last_user.items() if user is node] for node in self.nodes}

    @functools.cached_property
    def state_keys(self) -> list[str]:
        return [key for key in {**self.initial, **self.outputs} if key != "param"]

    @property
    def columns(self) -> list[str]:
        """The names of the tensor lists that a back end is given."""
        return ["param", "grad", *self.state_keys]


@functools.cache
def trace(rule: Rule, nonzero: tuple[tuple[str, bool], ...], present: frozenset[str]) -> Program:
    """Trace `rule`, given which options are nonzero and which state keys exist."""
    state = State(present)
    param, grad = (Node("input", name=name, is_tensor=True) for name in ("param", "grad"))
    outputs = dict(rule(param, grad, state, Options(dict(nonzero))))
    if "param" not in outputs or not all(node.is_tensor for node in outputs.values()):
        raise TypeError('A rule must return tensors, under "param" and its state keys.')
    return Program(rule.__name__, outputs, state.initial)


def in_order(roots: Iterable[Node]) -> list[Node]:
    """Everything that `roots` depend on, each node after its arguments."""
    seen: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in seen:
            for arg in node.args:
                visit(arg)
            seen[node] = None

    for root in roots:
        visit(root)
    return list(seen)


def evaluate(node: Node, options: Mapping[str, Any]) -> Any:
    """A scalar node's value. Options may be floats, or float64 tensors that autograd follows."""
    if node.op == "constant":
        return node.constant
    if node.op == "option":
        return options[str(node.name)]
    return _ON_SCALARS[node.op](*(evaluate(arg, options) for arg in node.args))


def formula(node: Node) -> str:
    """A scalar node as Python would spell it."""
    if node.op == "constant":
        return f"{node.constant:g}"
    if node.op == "option":
        return str(node.name)
    if node.op == "sqrt":
        return f"sqrt({formula(node.args[0])})"
    args = [f"({formula(arg)})" if arg.op in SYMBOLS else formula(arg) for arg in node.args]
    return f"-{args[0]}" if node.op == "neg" else f" {SYMBOLS[node.op]} ".join(args)
