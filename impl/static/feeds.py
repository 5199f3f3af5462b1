"""Compares what a run is fed with what the program declared."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode

from truestep.impl.spelling import did_you_mean
from truestep.impl.static import export
from truestep.impl.static.core import Core, name_of
from truestep.impl.static.sizes import Sizes
from truestep.impl.static.variable import Variable

aten = torch.ops.aten


def read(core: Core, given: Mapping[Any, Any]) -> dict[fx.Node, Tensor]:
    if not isinstance(given, Mapping):
        raise TypeError(f"feed must be a dict from the names of data to their values, not {given!r:.60}.")
    found = {}
    for key, value in given.items():
        if isinstance(key, Variable) and key._core is not core:
            raise ValueError(f"The feed {key.name} belongs to another program.")
        name = key.name if isinstance(key, Variable) else key
        if (node := core.names.get(name)) is None or node.op != "placeholder":
            known = [name_of(x) for x in core.graph.find_nodes(op="placeholder")]
            raise ValueError(
                f"The feed {name!r} is not among the program's data, {known}.{did_you_mean(str(name), known)}"
            )
        found[node] = _as_declared(name, value, node.meta["val"])
    return found


def _as_declared(name: str, value: Any, fake: Tensor) -> Tensor:
    if isinstance(value, Variable):
        raise TypeError(f"The feed {name} needs numbers, and {value.name} is a value of a program.")
    if not isinstance(value, Tensor):
        try:
            plain = not isinstance(value, np.ndarray | np.generic) and fake.is_floating_point()
            value = torch.tensor(np.array(value), dtype=fake.dtype if plain else None, device=fake.device)
        except (TypeError, ValueError) as error:
            raise TypeError(f"The feed {name} cannot be made a tensor: {error}") from None
    if (value.dtype, value.device) != (fake.dtype, fake.device):
        raise TypeError(
            f"The feed {name} is {value.dtype} on {value.device}, not {fake.dtype} on {fake.device}."
        )
    return cast(Tensor, value).contiguous()


def check_shapes(sizes: Sizes, fed: Mapping[fx.Node, Tensor], nodes: Sequence[fx.Node]) -> None:
    """Raise unless `nodes`, as they were recorded, can be computed from feeds of these shapes."""
    given: dict[Any, int] = {}
    for node, feed in fed.items():
        declared = node.meta["val"].shape
        wanted = [
            given.setdefault(x.node.expr, size) if isinstance(x, torch.SymInt) else x
            for x, size in zip(declared, feed.shape, strict=False)
        ]
        if wanted != list(feed.shape) or len(declared) != feed.dim():
            tied = [
                f", where {sizes.format_size(x)} is {size}"
                for x, size, found in zip(declared, wanted, feed.shape, strict=False)
                if isinstance(x, torch.SymInt) and size != found
            ]
            raise ValueError(
                f"The feed {name_of(node)} has shape {list(feed.shape)}, but must have "
                f"{sizes.format_shape(declared)}{''.join(tied)}."
            )
    if empty := [x for x in sizes.positive if sizes.replace(x).xreplace(given) == 0]:
        raise ValueError(f"{sizes.labels[empty[0]]} is 0, which the recorded code does not allow.")
    if not sizes.assumptions_hold(given):
        _check_on_fake_tensors(sizes, fed, nodes, given)


def _check_on_fake_tensors(
    sizes: Sizes, fed: Mapping[fx.Node, Tensor], nodes: Sequence[fx.Node], given: Mapping[Any, int]
) -> None:
    """Most of what torch assumes only picks a kernel. The program is valid if every shape is as recorded."""
    about = " and ".join(f"{name_of(node)} of shape {list(x.shape)}" for node, x in fed.items())
    real = {**fed, **{node: node.meta["tensor"] for node in nodes if node.op == "get_attr"}}
    with FakeTensorMode():
        values: dict[fx.Node, Any] = {
            node: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
            for node, x in real.items()
        }
        for node in nodes:
            recorded: Any = node.meta.get("val")
            if node.target is aten.sym_size.int:
                values[node] = given[recorded.node.expr]
            elif node.target is aten.alias.default:  # As in a run. A sparse gradient has no alias.
                values[node] = values[node.all_input_nodes[0]]
            if node in values:
                continue
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            target: Any = aten.reshape.default if node.target in export.VIEWS else node.target
            try:
                value = values[node] = target(*args, **kwargs)
            except (RuntimeError, ValueError, IndexError, ZeroDivisionError) as error:
                raise ValueError(f"With {about}, {name_of(node)} cannot be computed: {error}") from None
            if not isinstance(recorded, Tensor):
                continue
            shape = [
                x.node.expr.xreplace(given) if isinstance(x, torch.SymInt) else x for x in recorded.shape
            ]
            if shape != list(value.shape):
                raise ValueError(
                    f"With {about}, {name_of(node)} would have shape {list(value.shape)}, but it was "
                    f"recorded as {sizes.format_shape(recorded.shape)}. Give `data` this fixed size."
                )
