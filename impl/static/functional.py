"""The out-of-place form of an ATen operation, and the way back from a view to its base."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from truestep.impl.static.variable import View

aten = torch.ops.aten
_RESHAPES = ("view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach")


@functools.cache
def variant(op: Any) -> tuple[Any, list[int | str]]:
    """The operation whose last results are what `op` writes, and those arguments' positions or names."""

    def kinds(of: Any) -> list[str]:
        return [str(argument.type) for argument in of._schema.arguments if not argument.is_out]

    name = op.overloadpacket.__name__
    base = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    arguments = enumerate(op._schema.arguments)
    written = {
        x.name if x.is_out else i: str(x.type) for i, x in arguments if x.alias_info and x.alias_info.is_write
    }
    if torch.Tag.inplace_view not in op.tags and set(written.values()) == {"Tensor"}:
        for packet in filter(None, (getattr(aten, x, None) for x in (f"{base}_functional", base))):
            for other in (getattr(packet, overload) for overload in packet.overloads()):
                if kinds(other) == kinds(op) and not other._schema.is_mutable:
                    return other, list(written)
    raise NotImplementedError(f"{op} cannot be recorded, since it writes in a way that has no other form.")


def as_view(op: Any) -> Any:
    """`unsqueeze` for `unsqueeze_` and its like. A traced graph reads only the result from then on."""
    if torch.Tag.inplace_view not in op.tags:
        return op
    return getattr(getattr(aten, op.overloadpacket.__name__.removesuffix("_")), op._overloadname)


def with_defaults(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """All the positional arguments, since the other form may have other defaults, or none."""
    rest = [x for x in op._schema.arguments[len(args) :] if not x.kwarg_only and x.name not in kwargs]
    return [*args, *(x.default_value for x in rest)]


def inverse(view: View, new: fx.Node, shape: Sequence[Any], name: str) -> tuple[Any, tuple[Any, ...]]:
    """The operation that gives the view's parent with `new` in the view's place, and its arguments."""
    kind = view.op.overloadpacket.__name__
    if kind in _RESHAPES and view.op is not aten.view.dtype:
        return aten.reshape.default, (new, list(shape))
    if kind in ("select", "slice", "diagonal"):
        return getattr(aten, f"{kind}_scatter").default, (view.parent._node, new, *view.args)
    if kind in ("t", "transpose"):
        return view.op, (new, *view.args)
    if kind == "permute":
        order = [axis % len(shape) for axis in view.args[0]]
        return view.op, (new, [order.index(axis) for axis in range(len(shape))])
    raise NotImplementedError(
        f"Writing into {name}, a view made by {kind}, cannot be recorded. Clone it first."
    )
