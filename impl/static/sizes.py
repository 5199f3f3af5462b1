"""Free dimensions: torch's symbolic sizes, on which only torch's own operations may branch."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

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
            ones = dict.fromkeys(self.labels, 1)
            if known is not None and not (by_user and self.replace(orig_expr).xreplace(ones) != known):
                return known
            raise TypeError(
                f"`{self.format_size(orig_expr)}` is needed as a Python value, but depends on a free size, "
                "which is known only when the program runs. Compute with it, or give `data` a fixed size."
            )
        return super().evaluate_expr(orig_expr, *arguments, **options)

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
