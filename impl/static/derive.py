"""Appends derivatives to a graph. They come from autograd.

The part of the graph between the inputs and the targets is run again on fake tensors, and differentiated.
Of what that traces, the forward operations are the program's own, and only the rest is appended. So a
backward pass sees the very masks and statistics that its forward pass made.
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

from truestep.impl.static import functional, hooks, recorder
from truestep.impl.static.core import Core, ancestors, is_stopped, maker_of, name_of
from truestep.impl.static.tracer import Tracer
from truestep.impl.static.variable import Variable


def derive(
    core: Core,
    seeds: Mapping[fx.Node, fx.Node | None],
    inputs: Sequence[fx.Node],
    excluded: Collection[fx.Node],
    *,
    differentiable: bool,
    checkpoints: Collection[fx.Node] = (),
) -> list[fx.Node | None]:
    """The gradient for each input. `seeds` has each target's own, where None stands for ones."""
    region = _Region(list(seeds), inputs, excluded)
    reached = [node for node in dict.fromkeys(inputs) if node in region.active]
    if not reached:
        return [None] * len(inputs)
    for node in region.active:
        if node.meta.get("gradient_of") is not None:
            core.put(core.differentiated, node, None)
    hooks.check_not_differentiated(core)
    last = next(iter(reversed(core.graph.nodes)))
    with torch.enable_grad(), torch._C._DisableAutocast(), core.sizes.inside_torch():
        try:
            traced, origins = region.traced(core, seeds, reached, differentiable)
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            raise NotImplementedError(
                f"The derivative of {', '.join(map(name_of, seeds))} cannot be recorded, since torch's "
                f"formula needs numbers for {error.func}."
            ) from None
        forward = _Recomputed(core, checkpoints) if checkpoints else lambda node: node
        found = dict(zip(reached, _spliced(core, traced, origins, forward), strict=True))
    _remove_unused(core, last, set(found.values()))
    return [found.get(node) for node in inputs]


class _Region:
    """The nodes through which a gradient passes from the targets to the inputs."""

    def __init__(
        self, targets: list[fx.Node], inputs: Sequence[fx.Node], excluded: Collection[fx.Node]
    ) -> None:
        self._excluded = excluded
        self.active: dict[fx.Node, None] = {}
        wanted = set(inputs)
        for node in ancestors(filter(self._passes, targets), self._open):
            if node in wanted or any(parent in self.active for parent in self._open(node)):
                self.active[node] = None

    def _passes(self, node: fx.Node) -> bool:
        return not is_stopped(node) and node not in self._excluded

    def _open(self, node: fx.Node) -> list[fx.Node]:
        if "replaces" in node.meta:
            return list(filter(self._passes, [node.meta["replaces"]]))
        parents = [node.meta["origin"]] if "origin" in node.meta else node.all_input_nodes
        return [x for x in parents if self._passes(x) and x not in node.meta.get("cut", ())]

    def traced(
        self, core: Core, seeds: Mapping[fx.Node, fx.Node | None], inputs: list[fx.Node], differentiable: bool
    ) -> tuple[fx.Graph, dict[fx.Node, fx.Node]]:
        """The traced graph, whose output is the gradients, and the program's node for each forward value."""
        links = {node: {x for x in self._open(node) if x in self.active} for node in self.active}
        leaves = [node for node, parents in links.items() if not parents]
        # What lies outside or beyond a cut enters as a tensor of its own, which wants no gradient.
        outside = [x for node, own in links.items() if own for x in node.all_input_nodes if x not in own]
        outside = [x for x in outside if not isinstance(x.meta["val"], tuple | list)]
        outside += filter(None, seeds.values())
        outside, wanted = list(dict.fromkeys(outside)), set(inputs)
        forward: list[tuple[fx.Node, Tensor]] = []

        def differentiate(tracked: list[Tensor], plain: list[Any]) -> Sequence[Tensor | None]:
            values = dict(zip(leaves, tracked, strict=True))
            constants = dict(zip(outside, plain, strict=True))
            for node, own in links.items():
                if own and "origin" in node.meta:
                    values[node] = values[node.meta["origin"]]
                elif own and "replaces" in node.meta:  # What reads the copy will read the node.
                    values[node] = values[node.meta["replaces"]].clone()
                    forward.append((node, values[node]))
                elif own:
                    operands = {x: (values if x in own else constants)[x] for x in node.all_input_nodes}
                    args, kwargs = fx.map_arg((node.args, node.kwargs), operands.__getitem__)
                    value = values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
                    if "items" in node.meta:
                        items = zip(node.meta["items"], value, strict=True)
                        forward.extend((item, tensor) for item, tensor in items if item is not None)
                    elif node.target is not operator.getitem:
                        forward.append((node, value))
                if node in wanted and not values[node].requires_grad:
                    values[node] = values[node].detach().requires_grad_()
            targets = [node for node in seeds if node in values and values[node].requires_grad]
            given = [
                torch.ones_like(values[x]) if (seed := seeds[x]) is None else constants[seed] for x in targets
            ]
            grads: Sequence[Tensor | None] = [None] * len(inputs)
            if targets:
                ends, starts = ([values[x] for x in nodes] for nodes in (targets, inputs))
                grads = torch.autograd.grad(
                    ends, starts, given, create_graph=differentiable, allow_unused=True
                )
            return grads

        tracer = Tracer()
        with core.fakes, torch.autograd.set_multithreading_enabled(False):
            tracked = [core.fakes.another(node.meta["val"]).requires_grad_() for node in leaves]
            plain = [
                core.fakes.another(x) if isinstance(x := node.meta["val"], Tensor) else x for node in outside
            ]
            entering = zip([*leaves, *outside], [*tracked, *plain], strict=True)
            origins = {tracer.input(x): node for node, x in entering if isinstance(x, Tensor)}
            with tracer:
                grads = differentiate(tracked, plain)
        origins |= {tracer.node_of(tensor): node for node, tensor in forward if isinstance(tensor, Tensor)}
        tracer.graph.output([None if grad is None else tracer.node_of(grad) for grad in grads])
        return tracer.graph, origins


def _spliced(
    core: Core, traced: fx.Graph, origins: Mapping[fx.Node, fx.Node], forward: Callable[[fx.Node], fx.Node]
) -> list[fx.Node | None]:
    """Append what the traced gradients need beyond the forward values."""

    def parents(node: fx.Node) -> list[fx.Node]:
        return [] if node in origins else node.all_input_nodes

    def value(node: fx.Node) -> Any:
        while node.target is torch.ops.aten.detach.default and node not in origins:
            # autograd keeps its results detached. Copied as such, they would hide from the next derivative.
            node = node.args[0]  # type: ignore[assignment]
        if node in origins and node not in values:
            values[node] = Variable(core, forward(origins[node]))
        return values[node]

    output, values = traced.output_node(), dict[fx.Node, Any]()
    writes = [
        x for x in traced.nodes if isinstance(x.target, torch._ops.OpOverload) and x.target._schema.is_mutable
    ]
    for node in ancestors([*output.all_input_nodes, *(x for x in writes if x not in origins)], parents):
        if node in origins or node.target is torch.ops.aten.detach.default:
            continue
        args, kwargs = fx.map_arg((node.args, node.kwargs), value)
        if "constant" in node.meta:
            values[node] = node.meta["constant"]
        elif node.target is operator.getitem:
            values[node] = args[0][args[1]]  # type: ignore[index]
        else:
            values[node] = recorder.append(core, functional.as_view(node.target), args, kwargs)
    grads: Any = output.args[0]
    return [None if grad is None else recorder.current(value(grad)) for grad in grads]


def _has_tensors(node: fx.Node) -> bool:
    return not isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


class _Recomputed:
    """Gives a copy of a forward value, computed from the checkpoints just before it is first needed."""

    def __init__(self, core: Core, checkpoints: Collection[fx.Node]) -> None:
        self._core, self._checkpoints, self._last = core, checkpoints, max(checkpoints)
        self._copies: dict[fx.Node, fx.Node] = {}

    def __call__(self, node: fx.Node) -> fx.Node:
        for each in ancestors([node], lambda x: x.all_input_nodes if self._must_recompute(x) else ()):
            if self._must_recompute(each):
                args, kwargs = fx.map_arg((each.args, each.kwargs), lambda x: self._copies.get(x, x))
                meta = {"val": each.meta["val"], "stopped": False, "origin": each}
                self._copies[each] = self._core.add(each.op, each.target, args, kwargs, **meta)
        return self._copies.get(node, node)

    def _must_recompute(self, node: fx.Node) -> bool:
        """What follows the last checkpoint is needed at once, and a random draw cannot be repeated."""
        maker = maker_of(node)
        repeatable = (
            isinstance(maker.target, torch._ops.OpOverload) and _has_tensors(node) and not _draws(maker)
        )
        return repeatable and node < self._last and node not in self._checkpoints and node not in self._copies


def _draws(node: Any) -> bool:
    return functional.draws(node.target, node.args, node.kwargs)


def _remove_unused(core: Core, after: fx.Node, wanted: Collection[fx.Node | None]) -> None:
    for node in reversed(core.graph.nodes):
        if node is after:
            break
        is_item = node.target is operator.getitem and "origin" not in node.meta
        if not (node.users or node in wanted or is_item) and isinstance(node.meta.get("val"), Tensor):
            core.remove(node)
