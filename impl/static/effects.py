"""The dispatch mode that sees every operation on real tensors while a guard is open.

An operation's schema and tags say whether it makes a view, writes, draws at random or turns a tensor into a
Python number. That decides whether it is run, run and kept on the tape, recorded, or refused.
"""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.impl.static import capture, context, functional, tape, tensors
from truestep.impl.static.variable import Variable

if TYPE_CHECKING:
    from truestep.impl.static.recording import Recording

aten = torch.ops.aten


class Effects(TorchDispatchMode):
    def __init__(self, recording: "Recording") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recording = recording
        self._overwritten: set[int] = set()
        """The parameters from before the guard whose initialisation has begun."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if context.watcher() is not self._recording:
            return func(*args, **kwargs)
        with context.watching(False), torch._C.DisableTorchFunction():
            real = _tensors_in((args, kwargs))
            if any(isinstance(x, Variable) for x in real):  # From TorchScript or an extension.
                return capture.record(func, args, kwargs)
            if func is aten.lift_fresh.default:
                self._made(args[0], temporary=not context.setting_up())
                return args[0]
            if func.is_view:
                return self._view(func, args, kwargs)
            if functional.as_view(func).is_view and (view := tensors.facts(args[0]).view):
                return self._reshape(view, func, args, kwargs)
            written = _tensors_in(functional.written_by(func, args, kwargs))
            if context.setting_up() or self._initialises(func, written, real):
                return self._set_up(func, args, kwargs, written)
            if any(self._must_record_write(func, x, real) for x in written):
                return self._record_write(func, args, kwargs, written)
            return self._run(func, args, kwargs, real, written)

    def check_number(self, what: str, origin: tape.Origin) -> None:
        """Python is about to get a number, which would be the same on every run."""
        if not any(origin) or context.setting_up() or tensors.being_initialised():
            return
        if not origin.varies:
            if not self._recording.running:
                tape.rely_on(self._recording.main, origin)
            return
        source = "a random draw" if origin.random else "a parameter or a buffer"
        error = TypeError(
            f"{what} gives Python the numbers of {source}, which every run would then reuse. Compute with "
            "the tensor, using torch.where for a branch, or read it outside program_guard."
        )
        if not self._recording.running:
            raise context.refusal(error)
        if origin.state:
            self._recording.objection = error

    def check_new_data(self, tensor: Tensor, data: Tensor) -> None:
        """`tensor.data = data` is no operation, so it can only ever happen once."""
        origin, used = tape.origin_of(data), self._recording.main.lifted
        new = self._is_new(tensor) or (isinstance(tensor, nn.Parameter) and id(tensor) not in origin.state)
        first = new and tensors.lasts(tensor) and used.keys().isdisjoint({id(tensor), *origin.state})
        constant = not (tensors.lasts(tensor) or id(tensor) in used or any(tape.origin_of(tensor) + origin))
        if not (context.setting_up() or self._recording.running or constant) and (
            context.in_forward() or not first
        ):
            raise NotImplementedError(
                f"Assigning to the .data of {tensors.label(tensor)} cannot be recorded. Use .data.copy_(...)."
            )
        tape.before_write(tensor)

    def deep_copy(self, func: Any, tensor: Tensor, memo: dict[int, Any]) -> Tensor:
        """torch copies the storage, which would look like a write into memory of unknown origin."""
        origin = tape.origin_of(tensor)
        with context.watching(False):
            result: Tensor = func(tensor, memo)
        temporary = not context.setting_up()
        self._made(result, temporary=temporary)
        if temporary and any(origin):
            step = tape.step(self._recording.main, aten.clone.default, (tensor,), {}, origin, ())
            step.with_grad = False
            tensors.note_result(result, tape.Result(step, 0))
        return result

    def _view(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        for item, x in enumerate(_tensors_in(result)):
            if x is not args[0]:
                view = tape.View(args[0], op, args[1:], kwargs, item, torch.is_grad_enabled())
                tensors.facts(x).view = view
        return result

    def _initialises(self, op: Any, written: Sequence[Tensor], real: Sequence[Tensor]) -> bool:
        """Whether it gives first values to tensors that outlive runs, before the program has used them."""
        bases = [tape.base_of(x)[0] for x in written]
        if not bases or context.in_forward() or not all(map(tensors.lasts, bases)):
            return False
        if self._recording.running:
            return True
        if self._reads_used(real):
            return False
        for x, base in zip(written, bases, strict=True):
            sources = tape.joined(tape.origin_of(other) for other in real if other is not x).state
            whole = functional.overwrites(op) and x.numel() == base.numel() and id(base) not in sources
            if isinstance(base, nn.Parameter) and (whole or tensors.being_initialised()):
                self._overwritten.add(id(base))
        return all(self._is_new(x) or id(x) in self._overwritten for x in bases)

    def _must_record_write(self, op: Any, target: Tensor, real: Sequence[Tensor]) -> bool:
        base, _ = tape.base_of(target)
        used = id(base) in self._recording.main.lifted
        if not tensors.lasts(base):
            return used and not (self._recording.running and not tensors.facts(base).made_by)
        from_used = self._reads_used([x for x in real if x is not target])
        if context.in_forward() or (
            (used and from_used) if functional.overwrites(op) else (used or from_used)
        ):
            return True
        raise NotImplementedError(
            f"{op.overloadpacket.__name__} writes into {tensors.label(base)}, and could be meant to happen "
            "once or on every run. For once, do it outside program_guard. For every run, do it in a "
            "module's forward, and call that module in the guard."
        )

    def _record_write(self, op: Any, args: Any, kwargs: Any, written: Sequence[Tensor]) -> Any:
        """The real tensors keep their numbers. Whatever reads them from now on gets the program's."""
        result = capture.record(op, args, kwargs)
        if not op._schema.returns or op._schema.returns[0].alias_info is None:
            return result
        return tuple(written) if len(op._schema.returns) > 1 else written[0]

    def _set_up(self, op: Any, args: Any, kwargs: Any, written: Sequence[Tensor]) -> Any:
        for x in written:
            tape.before_write(tape.base_of(x)[0])
        generators = self._recording.generators
        generators.accept_others()
        with generators.setting_up() if functional.draws(op, args, kwargs) else contextlib.nullcontext():
            result = op(*args, **kwargs)
        for x in () if written else _tensors_in(result):
            self._made(x, temporary=False)
        return result

    def _run(self, op: Any, args: Any, kwargs: Any, real: Sequence[Tensor], written: Sequence[Tensor]) -> Any:
        drew = functional.draws(op, args, kwargs)
        origin = tape.joined([tape.Origin(random=drew), *map(tape.origin_of, real)])
        if functional.needs_numbers(op, args):
            name = functional.public_name(op)
            if not (name == "item" and _is_never_drawn(args[0])):
                self.check_number(name, origin)
        bases = [tape.base_of(x)[0] for x in written]
        step = tape.step(self._recording.main, op, args, kwargs, origin, written) if any(origin) else None
        for base in bases:
            tape.before_write(base)
        if step and drew:
            device = kwargs.get("device") or (real[0].device if real else torch.device("cpu"))
            with self._recording.generators.drawing(functional.generator_of(op, args, kwargs), device, step):
                result = op(*args, **kwargs)
        else:
            result = op(*args, **kwargs)
        new = [x for x in _tensors_in(result) if not any(x is old for old in real)]
        for x in new:
            self._made(x, temporary=True)
        for item, x in enumerate([*bases, *new] if step else ()):
            tensors.note_result(x, tape.Result(step, item))  # type: ignore[arg-type]
        if step and real and not (op._schema.returns or written) and (made := tensors.facts(real[0]).made_by):
            made.step.checks.append(step)
        if step and drew and context.in_forward():
            capture.record_draw(self._recording.main, step)
        return result

    def _reshape(self, view: tape.View, op: Any, args: Any, kwargs: Any) -> Any:
        """A view that is reshaped in place, as by `squeeze_`, becomes a view of what it was."""
        earlier = torch.empty(0)
        tensors.facts(earlier).view = view
        tensors.facts(args[0]).view = tape.View(earlier, op, args[1:], kwargs, 0, torch.is_grad_enabled())
        return op(*args, **kwargs)

    def _reads_used(self, real: Sequence[Tensor]) -> bool:
        """Whether they depend on a tensor that outlives runs, and that the program has used."""
        origin = tape.joined(map(tape.origin_of, real))
        return not self._recording.main.lifted.keys().isdisjoint(origin.state | origin.others)

    def _made(self, tensor: Tensor, *, temporary: bool) -> None:
        tensors.facts(tensor).temporary = temporary
        if tensor.layout == torch.strided:
            self._recording.storages.add(tensor.untyped_storage())

    def _is_new(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._recording.storages


def _tensors_in(values: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(values) if isinstance(x, Tensor)]


def _is_never_drawn(condition: Tensor) -> bool:
    """`torch.rand(()) < 0`, which is how LayerDrop is turned off, is false on every run."""
    made = tensors.facts(condition).made_by
    if not made or made.step.op is not aten.lt.Scalar or made.step.args[1] > 0:
        return False
    drawn = made.step.args[0].value
    return isinstance(drawn, tape.Result) and drawn.step.op.overloadpacket is aten.rand
