"""Turns a program into few `torch._foreach_*` calls that allocate little.

Sums of products become add, addcmul, addcdiv or lerp. A call then works in place whenever its first
operand is dead afterwards and is either a temporary or the tensor in which the result has to end up.
"""

import functools
from collections import Counter
from dataclasses import dataclass

from truestep.impl.compiler.graph import COMPARISONS, Node, apply
from truestep.impl.compiler.program import Program

_NOT_IN_FOREACH = ("where", "atan2", "copysign", *COMPARISONS)


@dataclass(frozen=True, eq=False)
class Call:
    """`result = torch._foreach_<op>(*operands, scalar)`, on lists known by name."""

    op: str
    result: str
    operands: tuple[str, ...]
    scalar: Node | None = None
    frees: tuple[str, ...] = ()
    """Temporaries that are dead after the call."""
    each: Node | None = None
    """An operation that foreach lacks, which is done tensor by tensor and never in place."""

    @property
    def terms(self) -> list[Node]:
        return [] if self.scalar is None else [self.scalar]

    @property
    def in_place(self) -> bool:
        return self.result == self.operands[0]


@dataclass(eq=False)
class _Value:
    op: str
    operands: list["_Value"]
    scalar: Node | None = None
    place: str | None = None
    each: Node | None = None

    def first_choices(self) -> list["_Value"]:
        """The operands that could come first, and so be overwritten."""
        if self.each is not None:
            return []
        commutes = self.op in ("add", "mul", "maximum", "minimum") and self.scalar is None
        return self.operands if commutes else self.operands[:1]


class _Matcher:
    """Rewrites the graph in the operations that foreach has."""

    def __init__(self, program: Program) -> None:
        self.uses = Counter(
            [*(arg for node in program.nodes for arg in node.args), *program.outputs.values()]
        )
        self.values: dict[Node, _Value] = {}

    def value(self, node: Node) -> _Value:
        if node not in self.values:
            self.values[node] = self._match(node)
        return self.values[node]

    def _match(self, node: Node) -> _Value:
        if node.op == "input":
            return _Value("input", [], place=node.name)
        if node.op in ("add", "sub") and all(arg.is_tensor for arg in node.args):
            return self._sum(node)
        tensors = [self.value(arg) for arg in node.args if arg.is_tensor]
        scalar = next((arg for arg in node.args if not arg.is_tensor), None)
        if node.op in _NOT_IN_FOREACH or (scalar is node.args[0] and node.op == "pow"):
            return _Value(node.op, tensors, each=node)
        if scalar is node.args[0] and node.op == "sub":
            return _Value("add", [_Value("neg", tensors)], scalar)
        if scalar is node.args[0] and node.op == "div":
            return _Value("mul", [_Value("reciprocal", tensors)], scalar)
        return _Value(node.op, tensors, scalar)

    def _sum(self, node: Node) -> _Value:
        left, right = node.args
        scale, term = self._unscale(right)
        op, factors = "add", [term]
        if term.op in ("mul", "div") and self.uses[term] == 1 and all(arg.is_tensor for arg in term.args):
            op, factors = f"addc{term.op}", list(term.args)
            if scale is None:
                scale, factors[0] = self._unscale(factors[0])
        if node.op == "sub":
            scale = Node("constant", constant=-1.0) if scale is None else apply("neg", scale)
        elif op == "add" and scale is not None:
            keep, start = self._unscale(left)
            if scale.op == "sub" and _is_one(scale.args[0]) and scale.args[1] is keep:
                op, left = "lerp", start
            elif (
                term.op == "sub" and term.args[1] is left and term.args[0].is_tensor and self.uses[term] == 1
            ):
                op, factors = "lerp", [term.args[0]]
        return _Value(op, [self.value(x) for x in (left, *factors)], scale)

    def _unscale(self, node: Node) -> tuple[Node | None, Node]:
        """Split `scalar * tensor`, unless something else needs the product."""
        if node.op == "mul" and self.uses[node] == 1:
            a, b = node.args
            if a.is_tensor != b.is_tensor:
                return (b, a) if a.is_tensor else (a, b)
        return None, node


def _is_one(node: Node) -> bool:
    return node.op == "constant" and node.constant == 1


@functools.cache
def schedule(program: Program) -> list[Call]:
    """The calls that carry out `program` on lists named as its columns."""
    matcher = _Matcher(program)
    outputs = {name: matcher.value(node) for name, node in program.outputs.items()}
    order: dict[_Value, None] = {}

    def visit(value: _Value) -> None:
        if value.operands and value not in order:
            # The first operand comes last, by when the others have read what it would overwrite.
            for operand in reversed(value.operands):
                visit(operand)
            order[value] = None

    def leads_from(value: _Value, name: str) -> bool:
        """Whether in-place calls alone could turn the input `name` into `value`; if so, mark them."""
        if not value.operands:
            return value.place == name
        if value not in bound_for and any(leads_from(x, name) for x in value.first_choices()):
            bound_for[value] = name
        return bound_for.get(value) == name

    bound_for: dict[_Value, str] = {}
    for name, value in outputs.items():
        visit(value)
        leads_from(value, name)

    uses_left = Counter([*(x for value in order for x in value.operands), *outputs.values()])
    temporaries: set[str | None] = set()
    calls = []
    for value in order:
        uses_left.subtract(value.operands)
        dead = [x for x in value.operands if not uses_left[x]]
        reusable = [x for x in value.first_choices() if x in dead]
        first = next((x for x in reusable if x.place == bound_for.get(value)), None)
        first = first or next((x for x in reusable if x.place in temporaries), None)
        if first is None:
            value.place = f"temporary {len(temporaries)}"
            temporaries.add(value.place)
        else:
            value.place = first.place
            value.operands.insert(0, value.operands.pop(value.operands.index(first)))
        frees = {str(x.place) for x in dead if x.place in temporaries and x.place != value.place}
        operands = tuple(str(x.place) for x in value.operands)
        calls.append(
            Call(value.op, str(value.place), operands, value.scalar, tuple(sorted(frees)), value.each)
        )

    moves = {name: str(value.place) for name, value in outputs.items() if value.place != name}
    for name, place in moves.items():
        if place in moves:  # The source is about to be overwritten too.
            moves[name] = f"saved {name}"
            calls.append(Call("mul", moves[name], (place,), Node("constant", constant=1.0)))
    return calls + [Call("copy", name, (name, place)) for name, place in moves.items()]
