"""Runs a program: computes what is needed, and then writes and steps."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from truestep.impl.static import context, export, hooks, tensors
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
def unrecorded(core: Core | None) -> Iterator[None]:
    """A program may be run inside a guard. Its dtypes were settled when it was recorded."""
    recording, autocast = context.local.recording, torch._C._is_any_autocast_enabled()
    if not (recording or autocast):
        yield
        return
    if autocast and core and core.graph.nodes and not core.autocast:
        raise RuntimeError(
            "The program was recorded without autocast, which cannot change its dtypes now. Record it under "
            "autocast, or run it outside."
        )
    if recording:
        recording.pause()
    with context.watching(False), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        context.local.recording = None
        try:
            yield
        finally:
            context.local.recording = recording


class Plan:
    """A program cut down to these feeds and fetches. fx's code frees each value after its last use."""

    def __init__(self, core: Core, fed: list[fx.Node], fetched: list[fx.Node], update: bool) -> None:
        self._core, self._fed = core, fed
        self._updates = dict(core.updates) if update else {}
        self._optimizers = dict(core.optimizers) if update else {}
        stepping = [
            x for loss, pairs in self._optimizers.values() for x in (loss, *(grad for _, grad in pairs))
        ]
        self._assignments = [
            x for x in core.assignments.values() if update and (x.carries or _is_fed(core, x.nodes, fed))
        ]
        self._after_step = _AfterStep(core, update)
        self._observers = [x for x in core.observers if update and _is_fed(core, x.nodes, fed)]
        assigned = [x for each in (*self._assignments, *self._observers) for x in each.nodes]
        results = [*fetched, *self._updates.values(), *assigned, *stepping]
        results += self._after_step.earlier
        draws = [x for x in core.draws if update and _is_fed(core, [x], fed)]
        wanted = [*_nodes_in(results), *draws, *self._after_step.state]
        self._nodes, sizes = export.needed(core, [*wanted, *export.checks_of(core, wanted, fed)], fed)
        if missing := [x for x in self._nodes if x.op == "placeholder" and x not in fed]:
            raise ValueError(
                f"The feed {name_of(missing[0])}, {describe(core, missing[0].meta['val'])}, is missing."
            )
        self._state = [node for node in self._nodes if node.op == "get_attr"]
        self._tensors: list[Tensor] = []
        self._replaced = -1
        gradients = [x for x in self._nodes if x.meta.get("gradient_of") is not None]
        self._parameters = [x.meta["gradient_of"] for x in gradients]
        self._hooks = hooks.present(self._parameters)
        hooks.check_not_differentiated(core)
        hooks.check_not_accumulated(core)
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
            if not (isinstance(node, fx.Node) and isinstance(node.meta["val"], Tensor)):
                outputs.append(self._copies.get(node, node))
                continue
            base = export.base_of(node)
            shared = base in bases or base.op != "call_function" or hooks.applies_to(node)
            outputs.append(
                graph.call_function(torch.clone, (self._copies[node],)) if shared else self._copies[node]
            )
            bases.add(base)
        graph.output(outputs)
        _speed_up(graph)
        self._module = fx.GraphModule({}, graph)

    def hooks_differ(self) -> bool:
        """Whether a parameter has got its first hook of some kind, or lost its last one."""
        return hooks.present(self._parameters) != self._hooks

    def __call__(self, feeds: list[Tensor]) -> list[Tensor]:
        self._check(feeds)
        fetched, losses, earlier = self._evaluate(feeds)
        for optimizer in self._optimizers:
            self._step(optimizer, feeds, losses[optimizer])
        if self._after_step.targets:
            self._after_step(earlier)
        return fetched

    def _step(self, optimizer: Any, feeds: list[Tensor], first: Any) -> None:
        unused = [first]

        def evaluate() -> Any:
            """For an optimizer that evaluates the loss again, as LBFGS does."""
            if unused:
                return unused.pop()[0].sum()
            if self._assignments:
                self._core.watch.check()
                self._check(feeds)
            loss, grads = self._evaluate(feeds)[1][optimizer]
            hooks.accumulate(grads)
            return loss.sum()

        hooks.accumulate(first[1])
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure is None or closure.default is not closure.empty:
            optimizer.step()
        else:
            optimizer.step(evaluate)

    def _evaluate(self, feeds: list[Tensor]) -> tuple[list[Tensor], dict[Any, Any], list[Any]]:
        """The fetches, each optimizer's loss and gradients, and what the writes after the steps need."""
        # Not no_grad, under which some kernels, such as LSTM's, keep nothing for their backward pass.
        with torch.enable_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
            results = self._module.forward(*feeds, *self._tensors)
        with torch.no_grad():
            rest, losses = iter(results[self._count :]), {}
            for node, value in zip(self._updates, rest, strict=False):
                node.meta["tensor"].copy_(value)
            for each in (*self._assignments, *self._observers):
                each.apply([next(rest) for _ in each.nodes])
            for optimizer, (_, pairs) in self._optimizers.items():
                loss, grads = next(rest), {id(param): _laid_out(next(rest), param) for param, _ in pairs}
                own = [x for group in optimizer.param_groups for x in group["params"]]
                losses[optimizer] = loss, [(x, grads.get(id(x)) if x.requires_grad else None) for x in own]
        return results[: self._count], losses, list(rest)

    def _check(self, feeds: list[Tensor]) -> None:
        if self._replaced != self._core.replaced:
            self._replaced, self._tensors = self._core.replaced, [x.meta["tensor"] for x in self._state]
        for tensor, version in self._core.relied_on.values():
            if tensor._version != version:
                raise RuntimeError(
                    f"The recorded code read the numbers of {tensors.label(tensor)} in Python, and they have "
                    "changed since. Build the program again."
                )
        for optimizer in self._optimizers:
            if left_out := self._core.left_out[optimizer]:
                _check_not_trained(optimizer, left_out)
        self._waiting = [x for x in self._waiting if not x.meta["facts"].initialized]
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


class _AfterStep:
    def __init__(self, core: Core, update: bool) -> None:
        writes = {node: write for node, write in core.after_step.items() if write and update}
        self.targets = list(writes)
        self.earlier = list({x: None for write in writes.values() for x in write.earlier})
        self.state = list({x: None for write in writes.values() for x in write.tensors.values()})
        if not writes:
            return
        graph, outputs = fx.Graph(), []
        given = {x: graph.placeholder(f"earlier_{i}") for i, x in enumerate(self.earlier)}
        state = {x: graph.placeholder(f"state_{i}") for i, x in enumerate(self.state)}
        for write in writes.values():
            copies = {x: given[x] for x in write.earlier} | {x: state[y] for x, y in write.tensors.items()}
            export.copied(write.nodes, {}, graph, copies)
            value, base = copies[write.value], export.base_of(write.value)
            outputs.append(graph.call_function(torch.clone, (value,)) if base in write.tensors else value)
        graph.output(outputs)
        self._module = fx.GraphModule({}, graph)

    @torch.no_grad()
    def __call__(self, earlier: list[Any]) -> None:
        values = self._module.forward(*earlier, *(x.meta["tensor"] for x in self.state))
        for target, value in zip(self.targets, values, strict=True):
            target.meta["tensor"].copy_(value)


def _nodes_in(values: list[Any]) -> list[fx.Node]:
    return [x for x in values if isinstance(x, fx.Node)]


def _is_fed(core: Core, values: list[Any], fed: list[fx.Node]) -> bool:
    nodes, _ = export.needed(core, _nodes_in(values), fed)
    return all(x in fed for x in nodes if x.op == "placeholder")


def _check_not_trained(optimizer: Any, left_out: dict[int, str]) -> None:
    for param in (x for group in optimizer.param_groups for x in group["params"]):
        if id(param) in left_out and param.requires_grad:
            raise RuntimeError(
                f"{left_out[id(param)]} was frozen or not the optimizer's when minimize was called, so the "
                "program has no gradient for it. Build the program again."
            )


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
