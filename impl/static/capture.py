"""Decides which torch calls are recorded.

A call with a Variable is. One on real tensors alone runs at once, so that modules can be built and feeds made
inside a guard. If its result is random or depends on a parameter, how it was made is kept, and is recorded
once a Variable meets it. Inside a module's forward, such calls are recorded at once.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from truestep.impl.static import context, recorder, recurrent, tensors
from truestep.impl.static.core import Core
from truestep.impl.static.sizes import SYMBOLIC
from truestep.impl.static.variable import Variable, variable_of

_NEED_NUMBERS = {"__bool__", "__int__", "__float__", "__index__", "__complex__", "__contains__", "__array__"}
_NEED_NUMBERS |= {"item", "tolist", "numpy", "is_nonzero", "equal", "allclose", "data_ptr"}
_NEED_AUTOGRAD = {"backward", "grad", "register_hook", "retain_grad", "__deepcopy__", "__reduce_ex__"}
_METADATA = {"shape", "size", "dim", "ndim", "dtype", "device", "numel", "stride", "layout", "requires_grad"}
_METADATA |= {"is_floating_point", "is_cuda", "is_nested", "grad_fn", "is_leaf", "_version", "__hash__"}


@dataclass(eq=False)
class _Call:
    func: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    """Among the arguments, a `_Result` stands for an earlier result."""
    with_grad: bool


@dataclass(eq=False)
class _Result:
    call: _Call
    item: int


class Capture(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, core, name = kwargs or {}, context.main(), _name(func)
        leaves = pytree.arg_tree_leaves(*args, **kwargs)
        if any(isinstance(x, (Variable, *SYMBOLIC)) for x in leaves):
            return record(func, args, kwargs)
        if name in _METADATA:
            return func(*args, **kwargs)
        real = [x for x in leaves if isinstance(x, Tensor)]
        varies = _is_random(name) or any(tensors.is_state(x) or tensors.facts(x).made_by for x in real)
        overwritten = any(_overwritten(core, x) and not tensors.is_state(x) for x in real)
        if overwritten or (varies and context.local.modules):
            return record(func, args, kwargs)
        return _run_now(func, args, kwargs, name, varies)


def record(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = _name(func)
    if name in _METADATA and func.__name__ != "__set__":
        with torch._C.DisableTorchFunction():
            return func(*args, **kwargs)
    core = owner(pytree.arg_tree_leaves(*args, **kwargs))
    with building(core):
        args, kwargs = pytree.tree_map_only(Tensor, functools.partial(as_variable, core), (args, kwargs))
        first = next((x for x in pytree.arg_tree_leaves(*args, **kwargs) if isinstance(x, Variable)), None)
        if first is not None:
            if name in _NEED_NUMBERS:
                raise recorder.needs_numbers("`if`" if name == "__bool__" else name.strip("_"), first.name)
            if name in _NEED_AUTOGRAD or (name, func.__name__) == ("data", "__set__"):
                if func.__name__ == "__get__":
                    return None
                raise TypeError(
                    f"{name} cannot be used on {first.name}. Programs have gradients and append_backward."
                )
            if name in ("requires_grad", "requires_grad_"):
                first.stop_gradient = not [*args[1:], *kwargs.values(), True][0]
                return first
            if name in ("detach", "data"):
                return recorder.append(core, torch.ops.aten.detach.default, [first], {})
            if name == "detach_":
                first.stop_gradient = True
                return first
        with recorder.Recorder(core), core.sizes.inside_torch():
            if recurrent.has_dropout(func, args):
                return recurrent.layer_by_layer(func, args)
            return func(*args, **kwargs)


@contextlib.contextmanager
def building(core: Core) -> Iterator[None]:
    """torch's Python dispatcher has the forms of composite operations that take symbolic sizes."""
    with torch._C.DisableTorchFunction(), enable_python_dispatcher(), core.all_or_nothing():
        yield


def owner(values: Sequence[Any]) -> Core:
    """The program being built: the guard's, or outside any, that of the first Variable."""
    first = next((x for x in values if isinstance(x, Variable)), None)
    return context.main() if context.local.guards or first is None else first._core


def as_variable(core: Core, tensor: Tensor) -> Variable:
    if isinstance(tensor, Variable) and tensor._core is not core:
        raise ValueError(f"{tensor.name} belongs to another program. Use it inside that one's program_guard.")
    if isinstance(tensor.grad_fn, BackwardCFunction):
        raise NotImplementedError(
            f"{tensor.name or 'A tensor'} comes from a custom autograd function, whose "
            f"{type(tensor.grad_fn).__name__} cannot be recorded. Write it with torch operations."
        )
    if isinstance(tensor, Variable):
        return tensor
    if (
        id(tensor) not in core.lifted
        and not tensors.is_state(tensor)
        and (made := tensors.facts(tensor).made_by)
    ):
        core.put(core.lifted, id(tensor), (tensor, _record_calls(core, made)))
    return tensors.lift(core, tensor)


def _record_calls(core: Core, wanted: _Result) -> Variable:
    """Record the calls that made a real tensor, each once however often it is used."""
    pending = [wanted.call]
    while pending:
        call = pending[-1]
        earlier = (x.call for x in pytree.tree_leaves((call.args, call.kwargs)) if isinstance(x, _Result))
        if missing := [x for x in earlier if x not in core.recorded_calls]:
            pending += missing
        elif pending.pop() not in core.recorded_calls:
            given = (call.args, call.kwargs)
            args, kwargs = pytree.tree_map_only(_Result, lambda x: core.recorded_calls[x.call][x.item], given)
            if _writes(_name(call.func)):
                args = (record(torch.clone, args[:1], {}), *args[1:])
            with torch.set_grad_enabled(call.with_grad):
                result = record(call.func, args, kwargs)
            core.put(core.recorded_calls, call, pytree.tree_leaves(args[0] if result is None else result))
    return core.recorded_calls[wanted.call][wanted.item]  # type: ignore[no-any-return]


def _run_now(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], name: str, varies: bool) -> Any:
    def kept(x: Tensor) -> Any:
        if not tensors.is_state(x):
            return tensors.facts(x).made_by or (x.detach().clone() if x is target else x)
        if _overwritten(core := context.main(), x):  # The call reads what the program has written so far.
            with building(core):
                return variable_of(core, tensors.lift(core, x)._node)
        return x

    target = args[0] if args and isinstance(args[0], Tensor) and _writes(name) else None
    if target is not None and tensors.is_state(target):  # It is being initialised.
        return func(*args, **kwargs)
    given = pytree.tree_map_only(Tensor, kept, (args, kwargs)) if varies else None
    result = func(*args, **kwargs)
    call = given and _Call(func, given[0], given[1], torch.is_grad_enabled())
    inputs = {id(x) for x in pytree.arg_tree_leaves(*args, **kwargs)}
    for item, x in enumerate(pytree.tree_leaves(result if target is None else target)):
        if isinstance(x, Tensor) and (x is target or id(x) not in inputs) and name != "grad":
            known = tensors.facts(x)
            known.temporary |= x is not target
            known.made_by = call and _Result(call, item)
    return result


def _overwritten(core: Core, tensor: Tensor) -> bool:
    """Whether the program has written to it, so that its real numbers are no longer its value."""
    variable = core.lifted.get(id(tensor), (None, None))[1]
    return variable is not None and tensors.source(variable) not in (None, variable._node)


def _name(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return str(func.__self__.__name__ if name in ("__get__", "__set__") else name)


def _writes(name: str) -> bool:
    augmented = name.startswith("__i") and name not in ("__int__", "__index__", "__invert__", "__iter__")
    return augmented or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


@functools.cache
def _is_random(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() and name[0] != "_" else None
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else []
    return any(torch.Tag.nondeterministic_seeded in getattr(packet, x).tags for x in overloads)
