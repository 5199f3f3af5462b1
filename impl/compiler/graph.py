"""The graph that a rule is traced to, and its basic operations. symbols.py has what a rule is called with.

Terms made of options alone are *scalar*: they are worked out in float64 on every step, so a new learning
rate needs no new kernel. A reduction, and what is made of reductions and scalars, is *per tensor*. All else
has a value for each element.
"""

import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

Operand: TypeAlias = "Node | float"

COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%", "floordiv": "//", "pow": "**"}
SYMBOLS |= COMPARISONS
ROUNDINGS = ("floor", "ceil", "trunc", "round")
UNARY_FUNCTIONS = ("exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tanh", "sigmoid")
REDUCTIONS = ("sum_over_row", "mean_over_row")
"""Only the embeddings' rules use these."""
TENSOR_REDUCTIONS = ("sum", "sum_of_squares", "amax")
"""Over a whole tensor, in float64."""


def _method(op: str, *, reflected: bool = False) -> Callable[..., "Node"]:
    return lambda *operands: apply(op, *(operands[::-1] if reflected else operands))


@dataclass(eq=False, repr=False)
class Node:
    """A value in a rule: a leaf ("input", "option", "constant") or an operation on other nodes.

    `==` builds a node too, so nodes are kept in sets and dicts, and never searched for in a list.
    """

    op: str
    args: tuple["Node", ...] = ()
    name: str | None = None
    is_tensor: bool = False
    constant: float = 0.0
    is_on: bool | None = None
    """For an option, whether it is nonzero wherever this trace is used."""
    per_tensor: bool = False
    """For a tensor node, whether it has one value for the whole parameter."""

    __add__, __radd__ = _method("add"), _method("add", reflected=True)
    __sub__, __rsub__ = _method("sub"), _method("sub", reflected=True)
    __mul__, __rmul__ = _method("mul"), _method("mul", reflected=True)
    __truediv__, __rtruediv__ = _method("div"), _method("div", reflected=True)
    __mod__, __rmod__ = _method("mod"), _method("mod", reflected=True)
    __neg__, __abs__, __rpow__ = _method("neg"), _method("abs"), _method("pow", reflected=True)
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __hash__ = object.__hash__
    abs, sign, sqrt = _method("abs"), _method("sign"), _method("sqrt")
    exp, log, tanh = _method("exp"), _method("log"), _method("tanh")
    maximum, minimum = _method("maximum"), _method("minimum")

    def __eq__(self, other: Operand) -> "Node":  # type: ignore[override]
        return apply("eq", self, other)

    def __ne__(self, other: Operand) -> "Node":  # type: ignore[override]
        return apply("ne", self, other)

    def __pow__(self, other: Operand) -> "Node":
        if self.is_tensor and isinstance(other, float | int) and other in (2, 0.5):
            return self * self if other == 2 else self.sqrt()
        return apply("pow", self, other)

    pow = __pow__

    def square(self) -> "Node":
        return self * self

    def rsqrt(self) -> "Node":
        return 1 / self.sqrt()

    def lerp(self, end: Operand, weight: Operand) -> "Node":
        return self + weight * (end - self)

    def clamp(self, min: "Operand | None" = None, max: "Operand | None" = None) -> "Node":
        above = self if min is None else self.maximum(min)
        return above if max is None else above.minimum(max)

    def numel(self) -> "Node | float":
        return apply("numel", self) if self.is_elementwise else 1

    def sum(self) -> "Node":
        return apply("sum", self) if self.is_elementwise else self

    def mean(self) -> "Node":
        return self.sum() / self.numel()

    def amax(self) -> "Node":
        return apply("amax", self) if self.is_elementwise else self

    def amin(self) -> "Node":
        return -(-self).amax()

    def norm(self) -> "Node":
        return apply("sum_of_squares", self).sqrt() if self.is_elementwise else abs(self)

    @property
    def is_elementwise(self) -> bool:
        return self.is_tensor and not self.per_tensor

    def __bool__(self) -> bool:
        raise TypeError("A traced value has no truth. Compare nodes with `is`.")

    def __repr__(self) -> str:
        return f"<{self.name or (self.constant if self.op == 'constant' else self.op)}>"

    @staticmethod
    def _note_use(args: Sequence["Node"]) -> None:
        """For a subclass: these are about to be the arguments of a new node of its kind."""


def sqrt(x: Node) -> Node:
    return apply("sqrt", x)


def maximum(a: Node, b: Operand) -> Node:
    """The larger value, or NaN if either is."""
    return apply("maximum", a, b)


def where(condition: Node, a: Operand, b: Operand) -> Node:
    return apply("where", condition if condition.op in COMPARISONS else condition != 0, a, b)


def stored(x: Node) -> Node:
    """A scalar, rounded as it would be in the state."""
    return apply("stored", x)


def apply(op: str, *operands: Operand) -> Node:
    """A comparison can only be the condition of a `where`. Anywhere else it becomes 1 or 0.

    If an operand is of a subclass of Node, so is the result.
    """
    first = op == "where"
    args = (*map(as_node, operands[:first]), *map(number, operands[first:]))
    kind = next((type(arg) for arg in args if type(arg) is not Node), Node)
    kind._note_use(args)
    node = kind(op, args, is_tensor=any(arg.is_tensor for arg in args))
    reduces = op in (*TENSOR_REDUCTIONS, "numel")
    node.per_tensor = node.is_tensor and (reduces or not any(arg.is_elementwise for arg in args))
    return node


def number(x: Operand) -> Node:
    node = as_node(x)
    return where(node, 1, 0) if node.op in COMPARISONS else node


def as_node(x: object) -> Node:
    if isinstance(x, Node):
        return x
    if isinstance(x, numbers.Real) or (isinstance(x, Tensor) and x.numel() == 1 and not x.requires_grad):
        return Node("constant", constant=float(x))
    raise TypeError(
        f"A rule cannot use a {type(x).__name__}. Use its arguments and plain numbers, and keep any other "
        "tensor in the state."
    )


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
