"""A program as text, with a line for each operation."""

from operator import getitem
from typing import Any

from torch import Tensor, fx

from truestep.impl.static.core import Core, is_stopped, name_of
from truestep.impl.static.tensors import is_parameter
from truestep.impl.static.variable import describe


def listing(core: Core) -> str:
    def text_of(x: Any) -> str:
        if isinstance(x, fx.Node):
            return name_of(x) if isinstance(x.meta["val"], Tensor) else core.sizes.format_size(x.meta["val"])
        return f"[{', '.join(map(text_of, x))}]" if isinstance(x, list | tuple) else repr(x)

    def typed(node: fx.Node) -> str:
        return f"{name_of(node)}: {describe(core, node.meta['val'])}"

    lines = [f"initialise {x.name}: {describe(core, x.tensor)}" for x in core.initializers.values()]
    for node in core.graph.nodes:
        value: Any = node.meta.get("val")
        if node.op != "call_function":
            stopped = is_stopped(node) and _kind(node) in ("data", "parameter")
            lines.append(f"{_kind(node)} {typed(node)}{'  # stop_gradient' if stopped else ''}")
        elif isinstance(value, Tensor | tuple | list) and node.target is not getitem:
            items = [node] if isinstance(value, Tensor) else [x for x in node.users if x.target is getitem]
            arguments = [*map(text_of, node.args), *(f"{key}={text_of(x)}" for key, x in node.kwargs.items())]
            again = f"  # {name_of(node.meta['origin'])} again" if "origin" in node.meta else ""
            name = str(node.target).removeprefix("aten.").removesuffix(".default")
            lines.append(f"{', '.join(map(typed, items))} = {name}({', '.join(arguments)}){again}")
    lines += [f"write {name_of(new)} to {name_of(node)}" for node, new in core.updates.items()]
    for each in core.assignments.values():
        lines.append(f"assign {', '.join(map(text_of, each.nodes)) or 'a constant'} to {each.place.label}")
    lines += [f"call {x.label} with {', '.join(map(text_of, x.nodes))}" for x in core.observers]
    for optimizer, (_, pairs) in core.optimizers.items():
        lines.append(f"step {type(optimizer).__name__} with {', '.join(name_of(grad) for _, grad in pairs)}")
    lines += [f"write {name_of(x.value)} to {name_of(node)}" for node, x in core.after_step.items() if x]
    return "\n".join(lines)


def _kind(node: fx.Node) -> str:
    if (tensor := node.meta.get("tensor")) is None:
        return "data"
    if is_parameter(tensor):
        return "parameter"
    return "buffer" if node.meta["state"] else "constant"
