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


def written_by(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that it writes into."""
    op = declaring_writes(op, args)
    given = _by_name(op, args, kwargs) if op._schema.is_mutable else {}
    return [given.get(x.name) for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]


def declaring_writes(op: Any, args: Sequence[Any]) -> Any:
    """The schema of batch norm does not say that it writes the running statistics. Its other form's does."""
    hides = op is aten.native_batch_norm.default and args[3] is not None and args[5]
    return aten._native_batch_norm_legit.default if hides else op


def overwrites(op: Any) -> bool:
    """Whether what it writes does not depend on what was there."""
    fills = op.overloadpacket in (aten.copy_, aten.fill_, aten.zero_)
    return (
        fills or torch.Tag.nondeterministic_seeded in op.tags or any(x.is_out for x in op._schema.arguments)
    )


def draws(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Some operations have the tag even where they draw nothing, such as attention without dropout."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    given = {x.name: x.default_value for x in op._schema.arguments} | _by_name(op, args, kwargs)
    return given.get("dropout_p") != 0 and given.get("train", given.get("training")) is not False


def generator_of(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return _by_name(op, args, kwargs).get("generator")


def needs_numbers(op: Any, args: Sequence[Any]) -> bool:
    """Whether Python learns something of its operands' numbers, from its result or that one's shape."""
    if op is aten.index.Tensor:
        return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def public_name(op: Any) -> str:
    return "item" if op is aten._local_scalar_dense.default else str(op.overloadpacket.__name__)


def _by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | dict(kwargs)


def as_view(op: Any) -> Any:
    """`unsqueeze` for `unsqueeze_` and its like. A traced graph reads only the result from then on."""
    if torch.Tag.inplace_view not in op.tags:
        return op
    packet = getattr(aten, op.overloadpacket.__name__.removesuffix("_"), None)
    return getattr(packet, op._overloadname, op)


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
