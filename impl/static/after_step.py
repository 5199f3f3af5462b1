"""Writes that are recorded after `minimize`, such as a clipping or a moving average of the weights.

They must see what the step leaves, so they are computed after it, from the real tensors as they are then.
"""

from typing import NamedTuple

from torch import Tensor, fx

from truestep.impl.static import context
from truestep.impl.static.core import Core, ancestors, maker_of


class Write(NamedTuple):
    value: fx.Node
    nodes: list[fx.Node]
    """Those that are computed after the step."""
    tensors: dict[fx.Node, fx.Node]
    """The values that they read from real tensors, each with its tensor's node."""
    earlier: list[fx.Node]
    """The values that they take from before the step."""


def as_write(core: Core, target: fx.Node, value: fx.Node) -> Write | None:
    """None if no step comes into it, or if it is part of a forward pass on the data."""
    if not core.optimizers:
        return None
    stored = {new: node for node, new in core.updates.items()}

    def is_computed_late(node: fx.Node) -> bool:
        maker = maker_of(node)
        if node in stored or node.op != "call_function" or "generator" in maker.meta:
            return False
        is_size = not isinstance(node.meta.get("val"), Tensor | tuple | list)
        return not is_size and (node.meta["time"] > core.step_time or getattr(maker.target, "is_view", False))

    found = ancestors([value], lambda x: x.all_input_nodes if is_computed_late(x) else ())
    starts = [x for x in found if not is_computed_late(x)]
    tensors = {x: stored.get(x, x) for x in starts if x in stored or x.op == "get_attr"}
    earlier = [x for x in starts if x not in tensors]
    stepped = {id(x) for _, pairs in core.optimizers.values() for x, _ in pairs}
    if stepped.isdisjoint(id(x.meta["tensor"]) for x in (target, *tensors.values())):
        return None
    if context.in_forward() and any("generator" not in maker_of(x).meta for x in earlier):
        return None
    return Write(value, list(filter(is_computed_late, found)), tensors, earlier)
