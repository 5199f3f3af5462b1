"""Appends ATen operations to a graph. What would be written in place becomes a new value."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.impl.static import context, functional, tensors
from truestep.impl.static.core import Core, can_have_gradient, is_stopped, name_of
from truestep.impl.static.sizes import SYMBOLIC, computed
from truestep.impl.static.variable import Variable, View, describe

aten = torch.ops.aten
_SEEDED = torch.Tag.nondeterministic_seeded


class Recorder(TorchDispatchMode):
    def __init__(self, core: Core) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._core = core

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch(self._core, func, args, kwargs or {})


def dispatch(core: Core, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if op is aten.detach.default and isinstance(args[0], Variable):
        return _detached(core, args[0])
    if op.namespace not in ("aten", "prim", "prims") and not torch._C._is_fwd_grad_enabled():
        # An autograd function has turned that off. Its result may never reach the check in `as_variable`.
        raise NotImplementedError(f"{op} has a custom autograd function, which cannot be recorded.")
    return args[0] if op is aten.lift_fresh.default else append(core, op, args, kwargs)


def _detached(core: Core, variable: Variable) -> Variable:
    """A `detach` inside torch, recorded once it is used. autograd's own, of what it saves, never is."""
    maker = variable._node.target
    arguments = maker._schema.arguments if isinstance(maker, torch._ops.OpOverload) else ()
    if maker is not aten._to_copy.default and any(x.name == "pin_memory" for x in arguments):
        return Variable(core, variable._node, variable._view)  # torch detaches each tensor that it makes.
    return Variable(core, variable._node, View(variable, None, aten.detach.default, (), {}, None))


def append(core: Core, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`op`'s result, as Variables."""
    op = functional.declaring_writes(op, args)
    args, kwargs = pytree.tree_map_only(Tensor, lambda x: _variable(core, x), (args, kwargs))
    if not op._schema.is_mutable:
        return _pure(core, op, args, kwargs)
    pure, written = functional.variant(op)
    targets = [kwargs[x] if isinstance(x, str) else args[x] for x in written]
    if op is aten.copy_.default:  # Its other form has no derivative.
        spread = _pure(core, aten.expand.default, (args[1], list(args[0].shape)), {})
        like = {"dtype": args[0].dtype, "device": args[0].device, "memory_format": torch.contiguous_format}
        results = _pure(core, aten._to_copy.default, (spread,), like)
    else:
        options = {key: x for key, x in kwargs.items() if key not in written}
        results = _pure(core, pure, functional.with_defaults(op, args, kwargs), options)
    results = list(results) if isinstance(results, tuple) else [results]
    if pure is aten.rrelu_with_noise_functional.default and functional.with_defaults(op, args, kwargs)[4]:
        # In training, its own derivative reads the slopes from before they were drawn.
        slopes = _pure(core, aten.detach.default, results[1:], {})
        results[0] = _pure(core, aten.mul.Tensor, (args[0], slopes), {})
    for target, new in zip(targets, results[-len(targets) :], strict=True):
        _write(target, new, statistic=len(results) > len(targets))
    returned = results[: -len(targets)] or targets
    return tuple(returned) if len(op._schema.returns) > 1 else returned[0]


def current(variable: Variable) -> fx.Node:
    """Its value now. That of a view is worked out again if its base has been written to."""
    chain = [variable]
    while view := chain[-1]._view:
        chain.append(view.parent)
    for each in reversed(chain):
        if (view := each._view) and view.parent._node is not view.parent_node:
            with torch.enable_grad():
                node = _node(each._core, view.op, (view.parent._node, *view.args), view.kwargs)
            _rebind(each, node if view.item is None else node.meta["items"][view.item])
    return variable._node


def size_node(core: Core, size: Any) -> Any:
    """The node that computes a symbolic number from the shapes of the data, or else the number."""
    expression = size.node.expr
    if not expression.free_symbols:
        return size.node.pytype(expression)
    if not expression.free_symbols <= core.size_nodes.keys() or size.node.shape_env is not core.sizes:
        raise ValueError(f"The size {size.node.shape_env.format_size(size)} belongs to another program.")
    if expression not in core.size_nodes:
        node = computed(expression, core.size_nodes, core.add)
        node.meta.setdefault("val", size)
        core.put(core.size_nodes, expression, node)
    return core.size_nodes[expression]


def _variable(core: Core, tensor: Tensor) -> Variable:
    return tensor if isinstance(tensor, Variable) else tensors.lift(core, tensor)


def _pure(core: Core, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    def operand(x: Any) -> Any:
        return current(x) if isinstance(x, Variable) else size_node(core, x) if isinstance(x, SYMBOLIC) else x

    nodes, options = fx.node.map_aggregate((tuple(args), dict(kwargs)), operand)
    generator = functional.generator_of(op, nodes, options) if _SEEDED in op.tags else None
    if generator is not None:
        nodes, options = fx.node.map_aggregate((nodes, options), lambda x: None if x is generator else x)
    node = _node(core, op, nodes, options)
    if functional.draws(op, nodes, options):
        node.meta["generator"] = generator
        if (recording := context.local.recording) and not recording.running and core.replaying is None:
            recording.generators.recorded(generator, pytree.tree_leaves(node.meta["val"])[0].device)

    def result(of: fx.Node | None, item: int | None = None) -> Variable | None:
        view = View(args[0], nodes[0], op, nodes[1:], options, item) if op.is_view else None
        return None if of is None else Variable(core, of, view)

    if isinstance(value := node.meta["val"], Tensor):
        return result(node)
    if "items" in node.meta:
        items = [result(item, number) for number, item in enumerate(node.meta["items"])]
        return tuple(items) if len(op._schema.returns) > 1 else items
    if value is not None:  # A question about shapes, which has been answered.
        core.remove(node)
    elif not op._schema.returns and node.all_input_nodes:
        core.put(core.checks, node, None)
    return value


def _node(core: Core, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> fx.Node:
    sources: list[fx.Node] = []

    def fake(node: fx.Node) -> Any:
        sources.append(node)
        return node.meta["val"]

    fake_args, fake_kwargs = fx.map_arg((args, kwargs), fake)
    try:
        with core.fakes, core.sizes.inside_torch(), torch._C._DisableAutocast():
            value = op(*fake_args, **fake_kwargs)
    except (RuntimeError, ValueError) as error:
        if op is aten.view.default:  # What was written in place may now have another layout in memory.
            return _node(core, aten.reshape.default, args, kwargs)
        if not isinstance(error, DataDependentOutputException | DynamicOutputShapeException):
            given = [
                f"{name_of(x)}: {describe(core, x.meta['val'])}"
                for x in sources
                if isinstance(x.meta["val"], Tensor)
            ]
            error.add_note(f"This came from recording {op} of {', '.join(given)}.")
            raise
        refusal = needs_numbers(functional.public_name(op), ", ".join(map(name_of, sources)))
        raise context.refusal(refusal) from None
    cut = frozenset(
        x for x in sources if is_stopped(x) or not torch.is_grad_enabled() or op is aten.detach.default
    )

    def stopped(x: Any) -> bool:
        return cut >= set(sources) or not can_have_gradient(x)

    node = core.add("call_function", op, args, dict(kwargs), val=value, cut=cut, stopped=stopped(value))
    if isinstance(value, tuple | list):
        node.meta["stopped"] = cut >= set(sources)
        node.meta["items"] = [
            None
            if x is None
            else core.add("call_function", operator.getitem, (node, i), val=x, stopped=stopped(x))
            for i, x in enumerate(value)
        ]
    return node


def needs_numbers(what: str, name: str) -> TypeError:
    return TypeError(
        f"{what} needs the numbers of {name}, which has none until the program runs. So Python cannot branch "
        "on it, and no shape can depend on it. Use torch.where, or fetch it."
    )


def _write(target: Variable, new: Variable, *, statistic: bool) -> None:
    """Make `new` the value of `target`, and of the part of each base that it shows."""
    core, hidden = target._core, not torch.is_grad_enabled()
    if new.shape != target.shape:
        raise ValueError(
            f"{describe(core, new)} cannot be written into {target.name}: {describe(core, target)}."
        )
    if new.dtype != target.dtype:
        new = _pure(core, aten._to_copy.default, (new,), {"dtype": target.dtype})
    if statistic:
        new._node.meta["stopped"] = True
    written = [(target, new._node)]
    while view := target._view:
        op, args = functional.inverse(view, written[-1][1], [*_sizes(core, view.parent)], target.name)
        written.append((target := view.parent, _node(core, op, args, {})))
    for variable, node in written:
        if hidden and not is_stopped(variable._node):
            node.meta.update(stopped=False, replaces=variable._node)
        hidden |= variable._view is not None and variable._view.op is aten.detach.default
    tensors.written(target, written[-1][1], statistic=statistic)
    for variable, node in reversed(written):
        _rebind(variable, node)


def _sizes(core: Core, variable: Variable) -> list[Any]:
    return [size_node(core, x) if isinstance(x, SYMBOLIC) else x for x in variable._node.meta["val"].shape]


def _rebind(variable: Variable, node: fx.Node) -> None:
    variable._core.put(vars(variable), "_node", node)
    if view := variable._view:
        variable._core.put(vars(variable), "_view", view._replace(parent_node=view.parent._node))
