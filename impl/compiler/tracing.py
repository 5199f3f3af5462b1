"""Traces a rule into the small graph that every back end lowers.

A rule is called with symbols. Which options are zero or None, what its strings are and which state keys exist
make a pattern, and each pattern is traced on its own. Any other `if` becomes a `where`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, TypeAlias, overload

from truestep.impl.compiler import branches
from truestep.impl.compiler.graph import Node, Operand, in_order, number
from truestep.impl.compiler.program import Program, Switches
from truestep.impl.compiler.symbols import Symbol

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

    def __init__(self, nonzero: Mapping[str, bool | str | None]) -> None:
        self._nodes = {
            name: Symbol("option", name=name, is_on=x) if isinstance(x, bool) else x
            for name, x in nonzero.items()
        }
        self._nodes["step"] = Symbol("option", name="step")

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
        self.starts: dict[str, Node] = {}
        """The keys that are absent and start as a tensor's value."""

    def __len__(self) -> NoReturn:
        raise TypeError(
            'A rule cannot ask whether its state is empty. Write `"key" in state` or `h.step == 1`.'
        )

    def __contains__(self, key: str) -> bool:
        self.tested.add(key)
        return key in self._present

    def __getitem__(self, key: str) -> Node:
        """The tensor under `key`, which starts as zeros."""
        return self.get(key, 0)

    def __setitem__(self, key: str, value: object) -> None:
        raise TypeError(f"A rule cannot assign to state[{key!r}]. Return the new value under that key.")

    @overload
    def get(self, key: str, initial: Operand) -> Node: ...

    @overload
    def get(self, key: str, initial: None = None) -> Node | None: ...

    def get(self, key: str, initial: "Operand | None" = None) -> Node | None:
        """The tensor under `key`, which starts as `initial`. Without that, None if there is none yet."""
        if initial is None:
            return self.get(key, 0) if key in self else None
        if isinstance(initial, Node) and initial.is_elementwise:
            return self[key] if key in self else self.starts.setdefault(key, initial)
        return self._read(key, initial, Symbol("input", name=key, is_tensor=True))

    def scalar(self, key: str, initial: Operand = 0) -> Node:
        """One number for the whole parameter. Unless it depends on a tensor, it is kept as the count is."""
        if isinstance(initial, Node) and initial.per_tensor:
            self._per_tensor |= {key}
            return self.scalar(key, 0) if key in self else self.starts.setdefault(key, initial)
        if key in self._per_tensor:
            return self._read(key, initial, Symbol("input", name=key, is_tensor=True, per_tensor=True))
        return self._read(key, initial, Symbol("option", name=state_scalar_name(key)))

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


class _Way(NamedTuple):
    """One run of a rule."""

    outputs: dict[str, Node]
    unscaled: dict[str, Node]
    """The gradient, if it is unscaled in place."""
    state: State


@functools.cache
def trace(rule: Rule, nonzero: Switches, present: frozenset[str]) -> Program:
    """Trace `rule`, given which options are nonzero and which state keys exist."""
    return trace_afresh(rule, nonzero, present, {})


def trace_afresh(rule: Rule, nonzero: Switches, present: frozenset[str], asked: dict[str, None]) -> Program:
    """`asked` gets the options that the rule tested for being nonzero, even if it then raised an error."""
    per_tensor: frozenset[str] = frozenset()
    while True:  # A scalar of the state turns out to be per tensor only when the rule returns it.
        tree, copies = branches.explore(functools.partial(_call, rule, nonzero, present, per_tensor), asked)
        ways = list(branches.leaves(tree))
        _keep_what_is_not_returned(ways, present)
        outputs = dict(branches.merged(tree, lambda way: way.outputs, copies))
        nodes = {key: copies(node) for way in ways for key, node in way.state.nodes.items()}
        scalars = (key for way in ways for key, node in way.state.nodes.items() if not node.is_tensor)
        if not (found := {key for key in scalars if key in outputs and outputs[key].per_tensor}):
            break
        per_tensor |= found
    used = set(in_order(outputs.values()))
    if any(math.isnan(node.constant) for node in used):
        raise TypeError("A rule cannot use NaN as a number. To find one, write x.isnan().")
    unreturned = frozenset(key for key, node in nodes.items() if node in used and key not in outputs)
    numbers = {key: outputs.pop(key, node) for key, node in nodes.items() if not node.is_tensor}
    elementwise = {"param", *(key for key, node in nodes.items() if node.is_elementwise)}
    if wrong := [
        key for key, node in outputs.items() if not node.is_tensor or (node.per_tensor and key in elementwise)
    ]:
        raise TypeError(
            f"A rule must return tensors, but {wrong[0]!r} is one number. If it is a scalar of the state, "
            "read it under the same key with state.scalar."
        )
    if wrong := [key for key in outputs if key in _TAKEN_KEYS[1:]]:
        raise TypeError(f"A rule cannot change {wrong[0]!r}.")
    scalars = (key for key, node in nodes.items() if not node.is_elementwise)
    if wrong := [key for key in scalars if (outputs | numbers).get(key, nodes[key]).is_elementwise]:
        raise TypeError(
            f"The state {wrong[0]!r} is a scalar, so it cannot depend on a tensor's elements. Reduce them, "
            "as with .mean() or .norm()."
        )
    absent = frozenset(key for way in ways for key in way.state.tested - present)
    outputs |= {key: copies(node) for key, node in ways[0].unscaled.items()}
    initial = _initial(ways, copies)
    return Program(rule.__name__, outputs, numbers, initial, absent, unreturned, (nonzero, present))


def _call(rule: Rule, nonzero: Switches, present: frozenset[str], per_tensor: frozenset[str]) -> _Way:
    h, switches, state = Options(dict(nonzero)), dict(nonzero), State(present, per_tensor)
    param: Node = Symbol("input", name="param", is_tensor=True)
    grad: Node = Symbol("input", name="grad", is_tensor=True)
    unscaled = {"grad": grad * (1 / h.grad_scale)} if GRAD_SCALE in switches else {}
    grad = unscaled.get("grad", grad)
    if GRAD_CLIP in switches:
        grad = grad * getattr(h, GRAD_CLIP)
    returned = rule(param, grad, state, h)
    if not isinstance(returned, Mapping) or "param" not in returned:
        raise TypeError('A rule must return tensors, in a dict under "param" and its state keys.')
    return _Way({key: number(value) for key, value in returned.items()}, unscaled, state)


def _keep_what_is_not_returned(ways: list[_Way], present: frozenset[str]) -> None:
    """State that only some ways through the rule return stays as it is on the others."""
    returned = {key: node for way in ways for key, node in way.outputs.items()}
    initial = {key: node for way in ways for key, node in way.state.initial.items()}
    looked_for = {key for way in ways for key in way.state.tested - present}
    for outputs, _, state in ways:
        for key in (key for key in returned if key not in outputs):
            if key in state.starts:
                outputs[key] = number(state.starts[key])
            elif key in looked_for:
                raise TypeError(
                    f"The rule asks whether the state has {key!r}, but makes it on some steps only. Read it "
                    f"before any `if` with state.get({key!r}, start), or return it on every step."
                )
            else:
                read = state.get if returned[key].is_elementwise else state.scalar
                outputs[key] = read(key, initial.get(key, 0))


def _initial(ways: list[_Way], copies: branches.Copies) -> dict[str, Node]:
    found: dict[str, Node] = {}
    for key, node in (item for way in ways for item in way.state.initial.items()):
        leaves = [str(x.name) for x in in_order([copies(node)]) if x.op == "option"]
        changes = any(name == "step" or name.startswith("state[") for name in leaves)
        if found.setdefault(key, copies(node)) is not copies(node) or changes:
            raise TypeError(
                f"The start of the state {key!r} cannot depend on the step count, on other scalars of the "
                f"state or on a branch. Write `value if {key!r} in state else start`."
            )
    return found
