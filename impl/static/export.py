"""Cuts the part that some results need out of a program's graph."""

import keyword
import operator
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from truestep.impl.static import hooks
from truestep.impl.static.attributes import leaves_of
from truestep.impl.static.core import Core, ancestors, maker_of, name_of
from truestep.impl.static.sizes import computed

aten = torch.ops.aten
VIEWS = (aten.view.default, aten._unsafe_view.default)
_BY_SIZE = (aten.slice, aten.squeeze, aten.split, aten.unsafe_split)
"""Those whose result's shape follows another rule at some sizes."""


def needed(
    core: Core, results: Sequence[fx.Node], fed: Collection[fx.Node] = ()
) -> tuple[list[fx.Node], dict[fx.Node, fx.Node]]:
    """The nodes in order, and for each size the node that reads it from data which is at hand anyway."""

    def is_size(node: fx.Node) -> bool:
        return node.target is aten.sym_size.int

    nodes = ancestors(results, lambda node: () if is_size(node) else node.all_input_nodes)
    at_hand = {*fed, *(node for node in nodes if node.op == "placeholder")}
    measured = [x for x in core.size_nodes.values() if is_size(x) and x.args[0] in at_hand]
    by_symbol = {node.meta["val"].node.expr: node for node in measured}
    sizes = {node: by_symbol.get(node.meta["val"].node.expr, node) for node in nodes if is_size(node)}
    found = sorted({*nodes, *(node.all_input_nodes[0] for node in sizes.values())})
    return sorted(found, key=lambda x: x.meta["time"] if x.op == "call_function" else -1), sizes


def checks_of(core: Core, results: Sequence[fx.Node], fed: Collection[fx.Node] = ()) -> list[fx.Node]:
    """The checks of the operations that the results need, and the assertions whose data is at hand."""
    nodes = {*needed(core, results, fed)[0], *fed} if core.checks else set()

    def applies(check: fx.Node) -> bool:
        if (maker := maker_of(subject := check.all_input_nodes[0])) is not subject:  # Its error code.
            return maker in nodes
        return all(x in nodes for x in needed(core, [check], fed)[0] if x.op == "placeholder")

    return list(filter(applies, core.checks))


def copied(
    nodes: Sequence[fx.Node], sizes: dict[fx.Node, fx.Node], graph: fx.Graph, copies: dict[fx.Node, Any]
) -> None:
    """Add the operations to `graph`, where `copies` already has what they start from."""
    for node in nodes:
        if node.target is aten.alias.default:
            copies[node] = copies[node.all_input_nodes[0]]
            if hooks.applies_to(node):
                copies[node] = graph.call_function(hooks.caller(node.meta["gradient_of"]), (copies[node],))
        elif node not in copies:
            like = sizes.get(node, node)
            args, kwargs = fx.map_arg((like.args, like.kwargs), copies.__getitem__)
            # A real kernel may lay its result out differently from the fake one. Nothing is written in place.
            target = aten.reshape.default if like.target in VIEWS else like.target
            if (generator := node.meta.get("generator")) is not None:
                target = _drawing_from(generator, target)
            copies[node] = graph.create_node(like.op, target, args, kwargs, name=node.name)


def _drawing_from(generator: torch.Generator, op: Any) -> Any:
    names = [x.name for x in op._schema.arguments]

    def draw(*args: Any, **kwargs: Any) -> Any:
        return op(**dict(zip(names, args, strict=False)) | kwargs | {"generator": generator})

    return draw


def module(core: Core, fetched: Sequence[fx.Node], update: bool) -> fx.GraphModule:
    late = {node: write.value for node, write in core.after_step.items() if write}
    updates = core.updates | late | _carried(core) if update else {}
    wanted = [*fetched, *updates, *updates.values()]
    nodes, sizes = needed(core, [*wanted, *checks_of(core, wanted)])
    hooks.check_not_differentiated(core)
    graph, root, copies = fx.Graph(), nn.Module(), {}
    taken = {*dir(fx.GraphModule), *dir(root), "torch", "self"}
    for node in sorted((x for x in nodes if x.op != "call_function"), key=lambda x: x.op != "placeholder"):
        name = re.sub(r"\W|^(?=\d)", "_", name_of(node), flags=re.ASCII)
        while name in taken or keyword.iskeyword(name):
            name += "_"
        taken.add(name)
        if isinstance(tensor := node.meta.get("tensor"), nn.Parameter):
            root.register_parameter(name, tensor)
        elif tensor is not None:
            root.register_buffer(name, tensor)
        copies[node] = graph.create_node(node.op, name)
    # The program has its own backward pass and its own cuts, of which autograd would know nothing.
    copies = {node: graph.call_function(aten.detach.default, (x,)) for node, x in copies.items()}
    data, known = [x for x in nodes if x.op == "placeholder"], dict[Any, fx.Node]()
    for node in data:
        for axis, size in enumerate(node.meta["val"].shape):
            if isinstance(size, torch.SymInt) and size.node.expr not in known:
                known[size.node.expr] = graph.call_method("size", (copies[node], axis))
    for node in data:
        _add_check(core, node, copies[node], known)
    for symbol in core.sizes.positive:
        if (size := known.get(core.sizes.replace(symbol))) is not None:
            holds = graph.call_function(operator.gt, (size, 0))
            graph.call_function(torch._assert, (holds, f"{core.sizes.labels[symbol]} must not be 0."))
    copied(nodes, sizes, graph, copies)
    for node in filter(_shape_may_differ, nodes):
        _add_check(core, node, copies[node], known)

    def kept(node: fx.Node) -> fx.Node:
        """A result may be a view of what is about to be written."""
        shared = base_of(node) in updates
        return graph.call_function(aten.clone.default, (copies[node],)) if shared else copies[node]

    results = list(map(kept, fetched))
    new = {node: kept(value) for node, value in updates.items()}
    for node, value in new.items():
        graph.call_function(aten.copy_.default, (copies[node], value))
    graph.output(tuple(results))
    return fx.GraphModule(root, graph)


def _carried(core: Core) -> dict[fx.Node, fx.Node]:
    """An export has no module to assign to, so it writes into the tensors that the attributes hold."""
    found = {}
    for each in (x for x in core.assignments.values() if x.carries):
        nodes = dict(zip(map(id, each.parts), each.nodes, strict=True))
        for old, new in zip(leaves_of(each.place.get()), leaves_of(each.value), strict=True):
            if isinstance(old, Tensor):
                found[core.lifted[id(old)][1]._source] = nodes[id(new)]
    return found


def _add_check(core: Core, node: fx.Node, copy: fx.Node, sizes: Mapping[Any, fx.Node]) -> None:
    """Make the copy's graph raise unless it has the shape that the node was recorded with."""
    graph, recorded = copy.graph, node.meta["val"].shape
    shape = [
        computed(x.node.expr, sizes, graph.create_node) if isinstance(x, torch.SymInt) else x
        for x in recorded
    ]
    holds = graph.call_function(operator.eq, (graph.call_method("size", (copy,)), tuple(shape)))
    message = f"{name_of(node)} must have the shape {core.sizes.format_shape(recorded)}, as was recorded."
    graph.call_function(torch._assert, (holds, message))


def _shape_may_differ(node: fx.Node) -> bool:
    maker = maker_of(node)
    return (
        getattr(maker.target, "overloadpacket", None) in _BY_SIZE
        and isinstance(node.meta["val"], Tensor)
        and any(isinstance(x, torch.SymInt) for x in maker.all_input_nodes[0].meta["val"].shape)
    )


def base_of(node: fx.Node) -> fx.Node:
    """The node whose memory this one may be a view of."""
    while node.target in VIEWS or getattr(maker_of(node).target, "is_view", False):
        node = node.all_input_nodes[0]
    return node
