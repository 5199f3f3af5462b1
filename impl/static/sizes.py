"""Free dimensions: torch's symbolic sizes, on which only torch's own operations may branch."""

import ast
import contextlib
import functools
import linecache
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from truestep.impl.static import context

# torch reasons with an example of each size. These are primes that no layer is likely to have. Free sizes
# on one axis share theirs, so that an operation may find them equal.
_EXAMPLES = (1009, 1013, 1019, 1021, 1031, 1033, 1039, 1049)
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Sizes(ShapeEnv):
    def __init__(self) -> None:
        super().__init__(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False)
        self.labels: dict[Any, str] = {}
        self.positive: set[Any] = set()
        """The free sizes that the recorded code has checked not to be 0."""
        self._depth = 0

    def free(self, name: str, axis: int) -> Any:
        example, label = _EXAMPLES[axis % len(_EXAMPLES)], f"{name}.shape[{axis}]"
        source = ConstantSource(f"size{len(self.labels)}")
        symbol = self.create_symbol(example, source, dynamic_dim=DimDynamic.DYNAMIC)
        self.labels[symbol] = label
        return self.create_symintnode(symbol, hint=example, source=source)

    @contextlib.contextmanager
    def inside_torch(self) -> Iterator[None]:
        """What torch assumes here becomes a guard, which a run checks against the sizes that are fed."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def evaluate_expr(self, orig_expr: Any, *arguments: Any, **options: Any) -> Any:
        decides = orig_expr.is_Relational or orig_expr.is_Boolean
        if orig_expr.free_symbols and not (decides and (self._depth or context.in_torchs_module())):
            known, by_user = self._maybe_evaluate_static(orig_expr), torch._C._is_torch_function_enabled()
            # torch reasons that a free size is 2 or more, which a user's `if` must not count on.
            if known is not None and not (by_user and self._differs_at(1, self.replace(orig_expr), known)):
                return known
            error = TypeError(
                f"`{self.format_size(orig_expr)}` is needed as a Python value, but depends on a free size, "
                "which is known only when the program runs. Compute with it, or give `data` a fixed size."
            )
            raise error if self._depth else context.refusal(error)  # torch may have another way.
        return super().evaluate_expr(orig_expr, *arguments, **options)

    def compared(self, relation: str, left: Any, right: Any) -> None:
        """The user's code compares two sizes. torch takes them to be positive, and may already answer."""
        sides = [self.replace(x.node.expr) if isinstance(x, SYMBOLIC) else x for x in (left, right)]
        question = sympy.Rel(*sides, relation, evaluate=False)
        if (known := self._maybe_evaluate_static(sympy.Rel(*sides, relation))) is None:
            return
        if self._differs_at(1, question, known):  # `evaluate_expr` will refuse it.
            return
        positive = {self.replace(x) for x in self.positive}
        for symbol in question.free_symbols - positive:
            if not self._differs_at(0, question, known, [symbol]):
                continue
            if not _caller_only_validates():
                error = TypeError(
                    f"`{self.format_size(question)}` depends on whether {self.labels[symbol]} is 0, which is "
                    f"known only when the program runs. Put `assert {self.labels[symbol]} > 0` before it, or "
                    "give `data` a fixed size."
                )
                raise context.refusal(error)
            self.positive.add(symbol)

    def _differs_at(self, size: int, expression: Any, known: Any, symbols: Any = None) -> bool:
        """Whether it has another value once one of the free sizes is that small, or all of them are."""
        symbols = list(expression.free_symbols) if symbols is None else symbols
        for small in (*([x] for x in symbols), symbols):
            values = {x: sympy.Integer(size if x in small else 2) for x in expression.free_symbols}
            with contextlib.suppress(ZeroDivisionError, TypeError):
                if expression.xreplace(values) != known:
                    return True
        return False

    def format_size(self, size: Any) -> str:
        expression = size.node.expr if isinstance(size, SYMBOLIC) else size
        if not hasattr(expression, "xreplace"):
            return str(size)
        return str(expression.xreplace({x: type(x)(self.labels[x]) for x in expression.free_symbols}))

    def format_shape(self, shape: Sequence[Any]) -> str:
        return f"[{', '.join(map(self.format_size, shape))}]"

    def assumptions_hold(self, given: Mapping[Any, int]) -> bool:
        """Whether sizes are among those that the recording is known to stand for. torch assumes 2 or more."""
        guards = (guard.expr.xreplace(given) for guard in self.guards)
        return min(given.values(), default=2) >= 2 and all(getattr(x, "free_symbols", 0) or x for x in guards)


def _caller_only_validates() -> bool:
    """Whether the comparison is torch's own, or that of an `assert` or of an `if` that only raises."""
    frame = next(x for x in context.frames() if not x.f_globals.get("__name__", "").startswith(__package__))
    if (
        frame.f_globals.get("__name__", "").partition(".")[0] == "torch"
        and frame.f_code.co_name != "__bool__"
    ):
        return True
    frame = frame.f_back if frame.f_code.co_name == "__bool__" and frame.f_back else frame
    return frame.f_lineno in _validating_lines("".join(linecache.getlines(frame.f_code.co_filename)))


@functools.lru_cache(maxsize=16)
def _validating_lines(source: str) -> set[int]:
    lines: set[int] = set()
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Assert) or (
                isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise)
            ):
                lines.update(range(node.lineno, (node.test.end_lineno or node.lineno) + 1))
    return lines


def example(size: Any) -> int:
    return int(size.node.hint) if isinstance(size, torch.SymInt) else int(size)


def computed(expression: Any, known: Mapping[Any, fx.Node], add: Callable[..., fx.Node]) -> Any:
    """The node for an expression of sizes whose own nodes are known. `add` makes the operations."""
    if not expression.free_symbols:
        return int(expression)
    tracer = _Tracer(known[next(iter(expression.free_symbols))].graph, add)
    proxies = {symbol: fx.Proxy(known[symbol], tracer) for symbol in expression.free_symbols}
    return sympy_interp(PythonReferenceAnalysis, proxies, expression).node


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, graph: fx.Graph, add: Callable[..., fx.Node]) -> None:
        super().__init__(graph)
        self._add = add

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> fx.Node:
        if kind == "call_method" and target.startswith("__sym_"):  # A plain number has no such method.
            kind, target = "call_function", getattr(torch, target.strip("_"))
        return self._add(kind, target, args, kwargs)
