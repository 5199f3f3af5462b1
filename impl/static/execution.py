"""Runs a program: computes what is needed, and then writes and steps."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from truestep.impl.static import context, export, tensors
from truestep.impl.static.core import Core, name_of
from truestep.impl.static.feeds import check_shapes
from truestep.impl.static.variable import describe

aten = torch.ops.aten
# Python's own bindings of these take a third of the time of a call through torch.ops.
_BINDINGS = {
    **{
        getattr(aten, x).default: getattr(torch, x)
        for x in ("t", "mm", "addmm", "bmm", "relu", "tanh", "reshape", "permute")
    },
    aten.transpose.int: torch.transpose,
    aten.sum.dim_IntList: torch.sum,
}


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """A program may be run inside a guard. Its dtypes were settled when it was recorded."""
    guards = context.local.guards
    context.local.guards = []
    try:
        with (
            torch._C.DisableTorchFunction() if guards else contextlib.nullcontext(),
            torch._C._DisableAutocast(),
        ):
            yield
    finally:
        context.local.guards = guards


@torch.no_grad()
def initialize(core: Core) -> None:
    for _, tensor, start in core.initializers.values():
        start(tensor)
        tensors.facts(tensor).initialized = True


class Plan:
    """A program cut down to these feeds and fetches. fx's code frees each value after its last use."""

    def __init__(self, core: Core, fed: list[fx.Node], fetched: list[fx.Node], update: bool) -> None:
        self._core, self._fed = core, fed
        self._updates = dict(core.updates) if update else {}
        self._optimizers = dict(core.optimizers) if update else {}
        stepping = [
            x for loss, pairs in self._optimizers.values() for x in (loss, *(grad for _, grad in pairs))
        ]
        results = [*fetched, *self._updates.values(), *stepping]
        self._nodes, sizes = export.needed(core, results, fed)
        if missing := [x for x in self._nodes if x.op == "placeholder" and x not in fed]:
            raise ValueError(
                f"The feed {name_of(missing[0])}, {describe(core, missing[0].meta['val'])}, is missing."
            )
        self._state = [node for node in self._nodes if node.op == "get_attr"]
        self._tensors = [node.meta["tensor"] for node in self._state]
        self._recorded = [
            (x.meta["val"].shape, x.meta["val"].dtype, x.meta["val"].device) for x in self._state
        ]
        self._waiting = [node for node in self._state if node.meta["state"]]
        self._checked: set[tuple[torch.Size, ...]] = set()
        self._count = len(fetched)

        graph = fx.Graph()
        self._copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate([*fed, *self._state])}
        export.copied(self._nodes, sizes, graph, self._copies)
        bases, outputs = set[fx.Node](), []
        for node in results:  # No result shares memory with another, with a feed, or with what may change.
            base = export.base_of(node)
            shared = base in bases or base.op != "call_function"
            outputs.append(
                graph.call_function(torch.clone, (self._copies[node],)) if shared else self._copies[node]
            )
            bases.add(base)
        graph.output(outputs)
        _speed_up(graph)
        self._module = fx.GraphModule({}, graph)

    def __call__(self, feeds: list[Tensor]) -> list[Tensor]:
        self._check(feeds)
        fetched, losses = self._evaluate(feeds)
        for optimizer in self._optimizers:
            self._step(optimizer, feeds, losses[optimizer])
        return fetched

    def _step(self, optimizer: Any, feeds: list[Tensor], first: Any) -> None:
        unused = [first]

        def evaluate() -> Any:
            """For an optimizer that evaluates the loss again, as LBFGS does."""
            loss, grads = unused.pop() if unused else self._evaluate(feeds)[1][optimizer]
            for param, grad in grads:
                param.grad = grad
            return loss.sum()

        for param, grad in first[1]:
            param.grad = grad
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure is None or closure.default is not closure.empty:
            optimizer.step()
        else:
            optimizer.step(evaluate)

    def _evaluate(self, feeds: list[Tensor]) -> tuple[list[Tensor], dict[Any, Any]]:
        """The fetches, and each optimizer's loss and gradients."""
        # Not no_grad, under which some kernels, such as LSTM's, keep nothing for their backward pass.
        with torch.enable_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
            results = self._module.forward(*feeds, *self._tensors)
        with torch.no_grad():
            rest, losses = iter(results[self._count :]), {}
            for node, value in zip(self._updates, rest, strict=False):
                node.meta["tensor"].copy_(value)
            for optimizer, (_, pairs) in self._optimizers.items():
                loss, grads = next(rest), {id(param): _laid_out(next(rest), param) for param, _ in pairs}
                own = [x for group in optimizer.param_groups for x in group["params"]]
                losses[optimizer] = loss, [(x, grads.get(id(x)) if x.requires_grad else None) for x in own]
        return results[: self._count], losses

    def _check(self, feeds: list[Tensor]) -> None:
        self._waiting = [x for x in self._waiting if not tensors.facts(x.meta["tensor"]).initialized]
        if self._waiting:
            raise RuntimeError(
                f"{name_of(self._waiting[0])} has not been initialised. Run the startup program first."
            )
        for node, tensor, recorded in zip(self._state, self._tensors, self._recorded, strict=True):
            if (tensor.shape, tensor.dtype, tensor.device) != recorded:
                raise RuntimeError(
                    f"{name_of(node)} was {describe(self._core, node.meta['val'])} on {recorded[2]} when it "
                    f"was recorded, and is now {describe(self._core, tensor)} on {tensor.device}. "
                    "Build the program again."
                )
        if (shapes := tuple(x.shape for x in feeds)) not in self._checked:
            check_shapes(self._core.sizes, dict(zip(self._fed, feeds, strict=True)), self._nodes)
            self._checked.add(shapes)


def _laid_out(grad: Tensor, param: Tensor) -> Tensor:
    """As autograd leaves a `.grad`, which fused optimizers count on."""
    return grad if grad.is_sparse or grad.stride() == param.stride() else torch.empty_like(param).copy_(grad)


def _speed_up(graph: fx.Graph) -> None:
    for node in graph.nodes:
        inner = node.args[0] if node.target is aten.t.default else None
        if isinstance(inner, fx.Node) and inner.target is aten.t.default:
            node.replace_all_uses_with(inner.args[0])
    for node in reversed(graph.nodes):
        if node.target is aten.t.default and not node.users:
            graph.erase_node(node)
        elif node.target is aten.sym_size.int:
            node.op, node.target = "call_method", "size"
        else:
            node.target = _BINDINGS.get(node.target, node.target)
