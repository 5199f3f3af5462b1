"""Decides which torch calls are recorded.

A call with a Variable is, and in a module's forward so is one with a parameter, a buffer or what was computed
from those. Any other runs at once, so that modules can be built and feeds made inside a guard. `effects` sees
its operations and keeps them on the tape, from which they are recorded once a Variable meets their result.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher
from torch.nn.utils import clip_grad
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from truestep.impl.static import context, functional, margin, recorder, recurrent, tape, tensors
from truestep.impl.static.core import Core
from truestep.impl.static.sizes import SYMBOLIC
from truestep.impl.static.variable import Variable, variable_of

if TYPE_CHECKING:
    from truestep.impl.static.recording import Recording

_NEED_NUMBERS = {"__bool__", "__int__", "__float__", "__index__", "__complex__", "__contains__", "__array__"}
_NEED_NUMBERS |= {"item", "tolist", "numpy", "is_nonzero", "equal", "allclose", "data_ptr"}
_NEED_AUTOGRAD = {"backward", "grad", "register_hook", "retain_grad", "__deepcopy__", "__reduce_ex__"}
_METADATA = {"shape", "size", "dim", "ndim", "dtype", "device", "numel", "stride", "layout", "requires_grad"}
_METADATA |= {"is_floating_point", "is_cuda", "is_nested", "grad_fn", "is_leaf", "_version", "__hash__"}
_BYPASS_OPERATIONS = {"tolist", "numpy", "__array__", "__dlpack__", "__reduce_ex__"}
_CALL_HOOKS = {"_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"}
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}


class Capture(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name(func)
        leaves = pytree.arg_tree_leaves(*args, **kwargs)
        if (recording := context.watcher()) and name not in _METADATA:
            _note_plain_tensors(recording, leaves)
        elif recording and name == "grad_fn" and not recording.running:
            _check_no_node_hook()
        if any(isinstance(x, (Variable, *SYMBOLIC)) for x in leaves):
            return record(func, args, kwargs)
        if name in _METADATA or recording is None:
            return func(*args, **kwargs)
        real = [x for x in leaves if isinstance(x, Tensor) and not nn.parameter.is_lazy(x)]
        origin = tape.joined(map(tape.origin_of, real))
        if name == "grad" and func.__name__ == "__get__" and origin.state:
            _check_grad_is_unused(recording, args[0])
        if (origin.state and recording.modules) or any(_holds_no_value(recording.main, x) for x in real):
            return record(func, args, kwargs)
        if name in ("__repr__", "__format__"):
            with context.watching(False):
                return func(*args, **kwargs)
        # These few calls do their work without an operation that the dispatch mode would see.
        if name in _BYPASS_OPERATIONS or _copies_from_list(name, args):
            listed = real[1:] if name.startswith("new") else real
            recording.effects.check_number(name.strip("_"), tape.joined(map(tape.origin_of, listed)))
        elif (name, func.__name__) == ("data", "__set__"):
            recording.effects.check_new_data(*args)
        elif name == "__deepcopy__":
            return recording.effects.deep_copy(func, *args)
        elif name == "backward" and origin.state and not (recording.running or context.setting_up()):
            raise TypeError("backward would run only once, while recording. Use append_backward or minimize.")
        return func(*args, **kwargs)


def _note_plain_tensors(recording: "Recording", values: Sequence[Any]) -> None:
    with torch._C.DisableTorchFunction():
        for x in values:
            if type(x) is Tensor and not (recording.running or tensors.is_state(x)) and tensors.lasts(x):
                with context.watching(False):
                    recording.read_by_caller(x)


def _check_no_node_hook() -> None:
    """autograd's nodes do not show their hooks, so this looks at the code that asks for a node."""
    caller = next(x for x in context.frames() if x.f_globals is not globals())
    if not {"register_hook", "register_prehook"}.isdisjoint(caller.f_code.co_names) and (
        caller.f_globals.get("__name__", "").partition(".")[0] != "torch"
    ):
        raise NotImplementedError("A hook on a grad_fn cannot be recorded. Register it on a parameter.")


def _check_unguarded_modules() -> None:
    """Outside a guard, only operations on Variables are seen. That is enough for torch's stateless layers."""
    calls = (x for x in context.frames() if x.f_code.co_name == "_call_impl")
    for module in (x for frame in calls if isinstance(x := frame.f_locals.get("self"), nn.Module)):
        hooks = any(hooks for name, hooks in vars(module).items() if name in _CALL_HOOKS)
        if hooks or module._buffers or not context.is_torchs(module):
            raise NotImplementedError(
                f"{type(module).__name__} is called outside program_guard, where its draws, state and hooks "
                "cannot be recorded. Call it inside one, such as program_guard(default_main_program())."
            )


def _check_grad_is_unused(recording: "Recording", parameter: Tensor) -> None:
    """It is None while recording, so that clipping or a step would silently do nothing."""
    steps = any(
        x.f_globals is vars(clip_grad)
        or (x.f_code.co_name == "step" and isinstance(x.f_locals.get("self"), torch.optim.Optimizer))
        for x in context.frames()
    )
    if recording.modules or (steps and not recording.running and id(parameter) in recording.main.lifted):
        raise TypeError(
            f"The .grad of {tensors.label(parameter)} is read while recording, when it has none. Use the "
            "gradients that append_backward returns, or clip in the optimizer's step pre-hook."
        )


def record(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = _name(func)
    if name in _METADATA and func.__name__ != "__set__":
        with torch._C.DisableTorchFunction():
            return func(*args, **kwargs)
    core = owner(pytree.arg_tree_leaves(*args, **kwargs))
    if (recording := context.watcher()) and name not in _NEED_NUMBERS:
        recording.resume()
        recording.generators.check_others()
    elif context.local.recording is None:
        _check_unguarded_modules()
    core.autocast |= torch._C._is_any_autocast_enabled()
    with building(core):
        args, kwargs = pytree.tree_map_only(Tensor, functools.partial(as_variable, core), (args, kwargs))
        first = next((x for x in pytree.arg_tree_leaves(*args, **kwargs) if isinstance(x, Variable)), None)
        if first is not None:
            if name in _NEED_NUMBERS or _copies_from_list(name, args):
                error = recorder.needs_numbers("`if`" if name == "__bool__" else name.strip("_"), first.name)
                # Python and torch try `__index__` only to see what kind of argument they have.
                raise error if name == "__index__" else context.refusal(error)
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
            if func is torch.lstm:
                return recurrent.with_plain_states(func(*args, **kwargs))
            if func is nn.functional.multilabel_margin_loss:
                return margin.multilabel_margin_loss(*args, **kwargs)
            return func(*args, **kwargs)


@contextlib.contextmanager
def building(core: Core) -> Iterator[None]:
    """torch's Python dispatcher has the forms of composite operations that take symbolic sizes."""
    with (
        torch._C.DisableTorchFunction(),
        context.watching(False),
        enable_python_dispatcher(),
        core.all_or_nothing(),
    ):
        yield


def owner(values: Sequence[Any]) -> Core:
    """The program being built: the guard's, or outside any, that of the first Variable."""
    first = next((x for x in values if isinstance(x, Variable)), None)
    return context.main() if context.local.recording or first is None else first._core


def as_variable(core: Core, tensor: Tensor) -> Variable:
    if isinstance(tensor, Variable) and tensor._core is not core:
        raise ValueError(f"{tensor.name} belongs to another program. Use it inside that one's program_guard.")
    if problem := tape.unrecordable(tensor):
        raise NotImplementedError(problem)
    if isinstance(tensor, Variable):
        return tensor
    if id(tensor) not in core.lifted:
        base, views = tape.base_of(tensor)
        if views:
            core.put(core.lifted, id(tensor), (tensor, _viewed(as_variable(core, base), views)))
        elif not tensors.is_state(tensor) and (made := tensors.facts(tensor).made_by):
            with _unless_constant(core, made.step):
                core.put(core.lifted, id(tensor), (tensor, _replay(core, made.step)[made.item]))
    return tensors.lift(core, tensor)


def node_for(core: Core, value: Any) -> Any:
    """Of a tensor as it is now, or of a symbolic size."""
    if isinstance(value, Tensor):
        return recorder.current(as_variable(core, value))
    return recorder.size_node(core, value)


def record_draw(core: Core, step: tape.Step) -> None:
    with building(core):
        core.put(core.draws, _replay(core, step)[0]._node, None)


@contextlib.contextmanager
def _unless_constant(core: Core, step: tape.Step) -> Iterator[None]:
    """What comes from plain tensors alone, such as a data set, need not be recordable to be used."""
    recording = context.local.recording
    earlier = recording.refusal if recording else None
    try:
        with core.all_or_nothing():
            yield
    except (TypeError, NotImplementedError):
        if step.origin.varies or not core.lifted.keys().isdisjoint(step.origin.others):
            raise
        tape.rely_on(core, step.origin)
        if recording:
            recording.refusal = earlier


def _replay(core: Core, wanted: tape.Step) -> list[Variable]:
    """Record a step of the tape and those that it needs, each once however often it is used."""
    pending = [wanted]
    while pending:
        step = pending[-1]
        values = (x.value for x in _operands(step) if x.node is None or x.node.graph is not core.graph)
        earlier = (x.step for x in values if isinstance(x, tape.Result))
        if missing := [x for x in earlier if x not in core.recorded_steps]:
            pending += missing
        elif pending.pop() not in core.recorded_steps:
            core.put(core.recorded_steps, step, _record_step(core, step))
            pending += step.checks
    return [variable for variable, _ in core.recorded_steps[wanted]]


def _record_step(core: Core, step: tape.Step) -> list[tuple[Variable, Any]]:
    """The results, each with its node as it is before any later write."""
    if step.problem:
        raise NotImplementedError(step.problem)
    outer, core.replaying = core.replaying, step.time
    try:
        with torch._C._DisableAutocast():  # Its casts are steps of their own.
            bases = {x: _value_of(core, x) for x in _operands(step)}
            with torch.enable_grad():
                bases |= {x: record(torch.clone, [bases[x]], {}) for x in step.written}
            given = {x: _viewed(base, x.views) for x, base in bases.items()}
            args, kwargs = pytree.tree_map_only(tape.Operand, given.__getitem__, (step.args, step.kwargs))
            op = functional.as_view(step.op)
            with torch.set_grad_enabled(step.with_grad), recorder.Recorder(core), core.sizes.inside_torch():
                result = op(*args, **kwargs)
    finally:
        core.replaying = outer
    new = [x for x in pytree.tree_leaves(result) if isinstance(x, Variable)]
    written = [bases[x] for x in step.written] if op is step.op else []
    new = [x for x in new if not any(x is old for old in given.values())]
    return [(x, recorder.current(x)) for x in (*written, *new)]


def _operands(step: tape.Step) -> list[tape.Operand]:
    return [x for x in pytree.tree_leaves((step.args, step.kwargs)) if isinstance(x, tape.Operand)]


def _value_of(core: Core, operand: tape.Operand) -> Variable:
    value, node = operand.value, operand.node
    if node is None or node.graph is not core.graph or node._erased:
        if isinstance(value, tape.Result):
            _replay(core, value.step)
            node = core.recorded_steps[value.step][value.item][1]
        else:
            node = tensors.source(tensors.lift(core, value if isinstance(value, Tensor) else value.tensor))
    return variable_of(core, node)  # type: ignore[arg-type]


def _viewed(variable: Variable, views: Sequence[tape.View]) -> Variable:
    core = variable._core
    for view in views:
        if view.op is torch.ops.aten.detach.default:
            variable = recorder.append(core, view.op, [variable], {})
            continue
        with torch.set_grad_enabled(view.with_grad), recorder.Recorder(core), core.sizes.inside_torch():
            result = functional.as_view(view.op)(variable, *view.args, **view.kwargs)
        variable = pytree.tree_leaves(result)[view.item]
    return variable


def _holds_no_value(core: Core, tensor: Tensor) -> bool:
    """Whether the program has written to a temporary tensor, so that its real numbers mean nothing."""
    base, _ = tape.base_of(tensor)
    if id(base) not in core.lifted or tensors.lasts(base):
        return False
    variable, made = core.lifted[id(base)][1], tensors.facts(base).made_by
    if (first := tensors.source(variable)) is None and made:
        first = core.recorded_steps[made.step][made.item][1]
    return first is not variable._node


def _copies_from_list(name: str, args: Sequence[Any]) -> bool:
    """As `torch.tensor([a, b])` does, which reads the numbers of tensors one by one."""
    lists = [x for x in args if isinstance(x, list | tuple)] if name in _FROM_LISTS else []
    return any(isinstance(x, Tensor) for x in pytree.tree_leaves(lists))


def _name(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return str(func.__self__.__name__ if name in ("__get__", "__set__") else name)
