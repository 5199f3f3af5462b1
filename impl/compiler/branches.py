"""Turns a rule's `if` into `where`, when only a step can tell which way it goes.

The rule is run once for each way, and the results are merged. A condition is the same for a whole tensor,
so where both ways do alike, the choice moves down to the numbers in which they differ.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from truestep.impl.compiler.graph import COMPARISONS, UNARY_FUNCTIONS, Node, apply, in_order
from truestep.impl.compiler.terms import formula

MOST_WAYS = 128
NEVER_NEGATIVE = ("eps", "weight_decay", "momentum")
"""A schedule can take lr just below zero, so that is not among them."""

_MAY_FAIL = {
    **dict.fromkeys(("div", "mod", "floordiv"), (1,)),
    **dict.fromkeys(("sqrt", *UNARY_FUNCTIONS), (0,)),
    "pow": (0, 1),
}
"""The places of the arguments for which an operation may have no value, or no derivative."""

Result = TypeVar("Result")
Outputs: TypeAlias = Mapping[str, Node]


class Copies:
    """Copies symbols as plain nodes. With `shared`, those that compute the same become one."""

    def __init__(self, *, shared: bool) -> None:
        self._shared = shared
        self._by_id: dict[int, tuple[Node, Node]] = {}
        self._by_structure: dict[object, Node] = {}

    def __call__(self, node: Node) -> Node:
        if id(node) not in self._by_id:
            args = tuple(map(self, node.args))
            copy = Node(**{**vars(node), "args": args})
            if self._shared:
                leaf = node.constant.hex() if node.op == "constant" else node.name
                key = node.op, node.per_tensor, tuple(map(id, args)) or leaf
                copy = self._by_structure.setdefault(key, copy)
            self._by_id |= {id(node): (node, copy), id(copy): (copy, copy)}
        copy = self._by_id[id(node)][1]
        copy.name = copy.name or node.name
        return copy


class Fork(NamedTuple, Generic[Result]):
    condition: Node
    if_true: "Fork[Result] | Result"
    if_false: "Fork[Result] | Result"


class _Run(NamedTuple):
    copies: Copies
    answers: dict[Node, bool]
    asked: dict[str, None]


_running: ContextVar[_Run] = ContextVar("running")


def decide(value: Node) -> bool:
    """The truth of a value that is not elementwise, in the run that is under way."""
    if (run := _running.get(None)) is None:
        raise TypeError("A value of a rule has no truth outside that rule.")
    condition = value if value.op in COMPARISONS else apply("ne", value, 0)
    if (known := _from_options(condition, run.asked)) is not None:
        return known
    negated = condition.op == "ne"
    condition = run.copies(apply("eq", *condition.args) if negated else condition)
    if len(run.answers) > MOST_WAYS:
        raise _too_many()
    return run.answers.setdefault(condition, True) != negated


def _from_options(condition: Node, asked: dict[str, None]) -> bool | None:
    """The answer, if it follows from which options are nonzero."""
    if not any(x.op == "constant" for x in condition.args):
        return None
    values, with_zero = [], any(x.op == "constant" and not x.constant for x in condition.args)
    for x in condition.args:
        has_sign = condition.op in ("eq", "ne") or x.name in NEVER_NEGATIVE
        if x.op == "constant":
            values.append(x.constant)
        elif x.is_on is False or (x.is_on and with_zero and has_sign):
            asked[str(x.name)] = None
            values.append(float(x.is_on))
        else:
            return None
    return bool(getattr(operator, condition.op)(*values))


def _too_many() -> TypeError:
    return TypeError(
        f"A rule can go at most {MOST_WAYS} ways on the step count, on results and on the sizes of options, "
        "and cannot loop on them. Write some of its conditions with torch.where."
    )


def explore(rule: Callable[[], Result], asked: dict[str, None]) -> tuple["Fork[Result] | Result", Copies]:
    """What `rule` gives for each way. `asked` gets the options that it tested for being nonzero."""
    copies, runs = Copies(shared=True), iter(range(MOST_WAYS))

    def ways(given: dict[Node, bool]) -> Fork[Result] | Result:
        if next(runs, None) is None:
            raise _too_many()
        answers = dict(given)
        token = _running.set(_Run(copies, answers, asked))
        try:
            found: Fork[Result] | Result = rule()
        except Exception as error:
            if 0 < len(answers) <= MOST_WAYS:
                way = " and ".join(f"{formula(x)} is {answer}" for x, answer in answers.items())
                error.add_note(f"Every way through a rule is traced beforehand. On this one, {way}.")
            raise
        finally:
            _running.reset(token)
        while len(answers) > len(given):
            condition, _ = answers.popitem()
            found = Fork(condition, found, ways({**answers, condition: False}))
        return found

    tree = ways({})
    return tree, copies if isinstance(tree, Fork) else Copies(shared=False)


def leaves(tree: "Fork[Any] | Any") -> Iterator[Any]:
    if isinstance(tree, Fork):
        yield from leaves(tree.if_true)
        yield from leaves(tree.if_false)
    else:
        yield tree


def merged(tree: "Fork[Any] | Any", outputs: Callable[[Any], Outputs], copies: Copies) -> Outputs:
    """Every leaf must have the same keys."""
    if not isinstance(tree, Fork):
        return {key: copies(node) for key, node in outputs(tree).items()}
    if_true, if_false = (merged(side, outputs, copies) for side in (tree.if_true, tree.if_false))
    common = set(in_order(if_true.values())) & set(in_order(if_false.values()))
    merger = _Merger(tree.condition, common | set(in_order([tree.condition])), copies)
    return {
        key: merger.either(merger.guarded(node, True), merger.guarded(if_false[key], False))
        for key, node in if_true.items()
    }


class _Merger:
    """`common` has the nodes that are computed whichever way `condition` goes."""

    def __init__(self, condition: Node, common: set[Node], copies: Copies) -> None:
        self._condition, self._common, self._copies = condition, common, copies
        self._guarded: dict[tuple[int, bool], Node] = {}
        self._chosen: dict[tuple[int, int], Node] = {}

    def guarded(self, node: Node, side: bool) -> Node:
        """The same on its own side. On the other it takes roots of 1 and divides by 1, so it cannot fail."""
        if node in self._common or not node.args:
            return node
        if (id(node), side) not in self._guarded:
            args = [self.guarded(arg, side) for arg in node.args]
            for i in _MAY_FAIL.get(node.op, ()):
                if not args[i].is_elementwise and args[i].op != "constant":
                    one = Node("constant", constant=1.0)
                    args[i] = self._where(args[i], one) if side else self._where(one, args[i])
            self._guarded[id(node), side] = self._like(node, args)
        return self._guarded[id(node), side]

    def either(self, a: Node, b: Node) -> Node:
        if a is b:
            return a
        if (id(a), id(b)) not in self._chosen:
            alike = a.op == b.op and a.args and self._common.isdisjoint([a, b])
            if a.op == "where" and alike:  # A choice between two comparisons would not be one.
                alike = a.args[0] is b.args[0]
            # A reduction must not come to wait for another.
            waits = self._condition.is_tensor and not (a.is_elementwise and b.is_elementwise)
            if alike and a.is_tensor and b.is_tensor and a.per_tensor == b.per_tensor and not waits:
                chosen = self._like(a, list(map(self.either, a.args, b.args)))
            else:
                chosen = self._where(a, b)
            self._chosen[id(a), id(b)] = chosen
        return self._chosen[id(a), id(b)]

    def _where(self, a: Node, b: Node) -> Node:
        a, b = (
            x.args[place] if x.op == "where" and x.args[0] is self._condition else x
            for place, x in ((1, a), (2, b))
        )
        return self._copies(apply("where", self._condition, a, b))

    def _like(self, node: Node, args: list[Node]) -> Node:
        new = apply(node.op, *args)
        new.name = node.name
        return self._copies(new)
