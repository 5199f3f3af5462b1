"""One guard's work on the Python side: what the recorded code reads and assigns, and undoing a refusal."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from truestep.impl.static import attributes, capture, context, generators, observers, startup, tensors
from truestep.impl.static.attributes import Assignment, leaves_of
from truestep.impl.static.core import Core
from truestep.impl.static.effects import Effects
from truestep.impl.static.journal import ABSENT, INTERNAL, Journal, Place, is_library, places_of, same
from truestep.impl.static.sizes import SYMBOLIC
from truestep.impl.static.variable import Variable

_GLOBAL_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")


class Recording:
    def __init__(self, main: Core, startup: Core) -> None:
        self.main, self.startup = main, startup
        self.callers = set(context.frames())
        self.effects = Effects(self)
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        """Those that were allocated in the guard."""
        self.modules: list[nn.Module] = []
        """Those whose forward is in progress."""
        self.running = True
        """Whether a program has run since anything was last recorded. Real tensors are then just that."""
        self.objection: Exception | None = None
        """Raised if anything more is recorded."""
        self.refusal: TypeError | None = None
        """One that was raised in the forward in progress, where an `except` must not hide it."""
        self._met: dict[int, nn.Module] = {}
        """By the id of each dict in which they keep attributes."""
        self._own: set[tuple[int, Any]] = set()
        """The places that the guard's own code sets, so that their later values do not matter."""
        self._older = {id(x): x for x in _variables_of(self.callers) if not issubclass(type(x), Tensor)}
        """What the guard's callers held when it began, and which therefore outlives a run."""
        self._looked_for: set[tuple[int, CodeType]] = set()
        self._touched: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._passing: dict[int, nn.Module] = {}
        """The modules that the forward in progress has made, as a slice of a `ModuleList` is."""
        self._journals: list[Journal] = []
        """The guard's, and that of the forward in progress."""

    def resume(self) -> None:
        """Start recording, or go on with it after a run."""
        if self.objection:
            raise self.objection
        if not self.running:
            return
        with context.watching(False), context.unobserved():
            if self.main.watch is None:
                self.main.watch = attributes.Watch(self.main)
            self.main.watch.follow_tensors()
            self.generators = generators.Generators(self.main)
            variables = _variables_of(self.callers)
            self._looked_for.clear()
            self.generators.add(x for x in variables if issubclass(type(x), generators.KINDS))
            self.running, self._journals, self._own = False, [self._journal(in_forward=False)], set()
            for each in self.main.assignments.values():
                each.real = each.place.get()
                each.place.set(each.value)

    def pause(self) -> None:
        """Leave the modules real, and the program ready to run."""
        if self.running or self.modules:
            return
        (journal,), self.running = self._journals, True
        with context.watching(False), torch._C.DisableTorchFunction():
            try:
                with self.main.all_or_nothing():
                    self._settle(journal, in_forward=False)
                    self._finish_assignments()
                    tensors.check_reads_are_constant(self.main)
            except BaseException:
                self._undo(journal)
                raise
            self._hide_variables()
            self.main.watch.add(journal, self._met, self._own)
            startup.follow_checkpoints(
                self.startup, self.main, [*self.main.module_paths, *self._touched.values()]
            )
            self.generators.give_back()

    def close(self, error: BaseException | None) -> None:
        if self.running:
            return
        if isinstance(error, TypeError | NotImplementedError):  # A refusal.
            self.running = True
            self._undo(self._journals[0])
        elif error is not None:
            with contextlib.suppress(TypeError, NotImplementedError):
                self.pause()
        else:
            self.pause()

    @contextlib.contextmanager
    def forward(self, module: nn.Module, arguments: Sequence[Any]) -> Iterator[None]:
        """Around a call of a module, hooks included. The outermost one is all or nothing."""
        with contextlib.ExitStack() as stack:
            if not self.modules:
                self.resume()
                self.generators.check_others()
                stack.enter_context(self.main.all_or_nothing())
                stack.enter_context(self._outermost(module, arguments))
            self.modules.append(module)
            stack.callback(self.modules.pop)
            stack.enter_context(observers.found_among_hooks(module, self._journals[-1]))
            yield

    @contextlib.contextmanager
    def _outermost(self, module: nn.Module, arguments: Sequence[Any]) -> Iterator[None]:
        self._journals.append(journal := self._journal(in_forward=True))
        try:
            with context.watching(False), torch._C.DisableTorchFunction():
                tensors.name_all(self.main, module)
                for name in _GLOBAL_HOOKS:
                    hooks = getattr(torch_module, f"_global_{name}")
                    journal.walk(hooks, f"The set of global {name.replace('_', ' ')}", True, kind="internal")
                for x in [x for x in arguments if id(x) in self._older]:
                    journal.walk(x, f"The {type(x).__name__} that is given to {type(module).__name__}", True)
            with self.generators.in_forward():
                yield
                if self.refusal:
                    self.refusal.add_note("The forward caught this, and so went on as it would not eagerly.")
                    raise self.refusal
                with context.watching(False), torch._C.DisableTorchFunction():
                    self._settle(journal, in_forward=True)
        except BaseException:
            journal.restore()
            raise
        finally:
            self._journals.pop()
            self._passing.clear()
            self.refusal = None
        self._journals[0].absorb(journal)

    def touched(self, module: nn.Module, name: str, reader: CodeType, *, read: bool) -> None:
        """Called before an attribute is read, assigned or deleted, while nothing else is watched."""
        fields, by_user = vars(module), not is_library(reader.co_filename)
        if "_modules" not in fields and self.modules:
            self._passing[id(module)] = module
        if self.running or "_modules" not in fields or id(module) in self._passing:
            return
        self._touched[id(module)] = module
        if name in INTERNAL and (
            "state_dict" in name or not (self.modules or (by_user and name == "_buffers"))
        ):
            return
        if name.startswith("__") and not (name == "__dict__" and by_user):
            return
        holder = next(
            (fields[x] for x in ("_parameters", "_buffers", "_modules") if name in fields[x]), fields
        )
        journal, key = self._journals[-1], (id(holder), name)
        if read and name == "training":
            attributes.recorded_modes.setdefault(module, set()).add(bool(fields[name]))
        if not (read or self.modules or (key in journal.places and journal.places[key].read)):
            self._own.add(key)
        if key in journal.places or context.setting_up():
            return
        journal.reached(reader)
        self._met[id(holder)] = module
        label = self.main.module_paths.get(module, type(module).__name__.lower())
        if name == "__dict__":
            journal.walk(fields, label, False, kind="fields")
            return
        if read and name not in holder and hasattr(type(module), name):
            found = getattr(type(module), name)
            if not is_library(reader.co_filename) or name == "forward":
                journal.walk(type(module), label, True)
            if found is not getattr(nn.Module, name, None):
                journal.walk(found, f"{label}.{name}", True)
            # An attribute can come to hide a method, as when a library wraps one module's forward.
            if isinstance(found, property) or (callable(found) and found is getattr(nn.Module, name, None)):
                return
        if name in INTERNAL:
            self._met[id(fields[name])] = module
            journal.walk(fields[name], f"{label}.{name}", name.endswith("hooks"), kind="internal")
            return
        if holder is fields["_buffers"] and holder[name] is not None:
            tensors.hold(holder[name], f"{label}.{name}")
        journal.note(Place(holder, name, f"{label}.{name}", read=read))

    def read_by_caller(self, tensor: Tensor) -> None:
        """A plain tensor is used. The code that does so may keep it in an object that is no module."""
        frame = next((x for x in context.frames() if not is_library(x.f_code.co_filename)), None)
        if frame is None or (id(tensor), frame.f_code) in self._looked_for:
            return
        self._looked_for.add((id(tensor), frame.f_code))
        owners = [(name, x) for name, x in frame.f_locals.items() if name == "self" or id(x) in self._older]
        owners = [(name, x) for name, x in owners if type(x) is not FunctionType]
        owners += [
            ("", x) for x in self._older.values() if type(x) is FunctionType and x.__code__ is frame.f_code
        ]
        for name, owner in owners:
            for place in places_of(tensor, owner, name):
                self._journals[-1].note(place)

    def _journal(self, *, in_forward: bool) -> Journal:
        return Journal(lambda x: self.generators.add([x]), tensors.hold_if_lasting, in_forward)

    def _settle(self, journal: Journal, *, in_forward: bool) -> None:
        """Make each change an assignment that runs repeat, or refuse it."""
        for container in journal.resized():
            if container.kind != "internal" and (in_forward or container.value):
                raise NotImplementedError(
                    f"{container.label} grows or shrinks while recording, which runs would not repeat. "
                    "Return the values and fetch them, or assign them to an attribute or a key of a dict."
                )
        for place in journal.changed_places():
            value, earlier = place.get(), self.main.assignments.get(place.id)
            if earlier and value is earlier.value:
                continue
            parts = list(attributes.contents(value))
            symbolic = any(isinstance(x, (Variable, *SYMBOLIC)) for x in parts)
            if isinstance(value, Variable) and value is self.main.lifted.get(id(place.before), (0, 0))[1]:
                place.set(place.before)  # As after `self.count += 1`, which has been recorded as a write.
            elif not (in_forward or symbolic or earlier) and self._configures(journal, place):
                self._own.add(place.id)
            else:
                self._assign(journal, place, value, earlier)

    def _configures(self, journal: Journal, place: Place) -> bool:
        """Whether a change outside any forward would be the same if it were made again before each run."""
        shared = place.external and (journal.is_absorbed(place) or not place.watched)  # The guard's variable.
        structure = journal.is_internal(place) or isinstance(place.get(), nn.Module | nn.Parameter)
        return structure or place.key == "training" or shared or not place.read

    def _assign(self, journal: Journal, place: Place, value: Any, earlier: Assignment | None) -> None:
        module = self._met.get(id(place.holder))
        if module is not None and not any(place.holder is x for x in (vars(module), module._buffers)):
            raise NotImplementedError(
                f"{place.label} is made or replaced in forward, which runs would not repeat. Make "
                "parameters, modules and hooks before program_guard."
            )
        known = self._journals[0].places.get(place.id, place)
        real = earlier.real if earlier else known.before
        read = (place.read or known.read or place in self.main.watch) and place.id not in self._own
        carries = earlier.carries if earlier else read
        if carries and not _can_carry(real, value):
            how = "" if isinstance(real, bytes) else f", from {_described(real)} to {_described(value)}"
            raise NotImplementedError(
                f"{place.label} is read and then changed while recording{how}, which runs would not "
                "repeat. If only the first call changes it, call the module once before program_guard. "
                "Otherwise keep it in a tensor of one shape and dtype."
            )
        self.main.put(self.main.assignments, place.id, Assignment(known, value, real, carries))

    def _finish_assignments(self) -> None:
        core = self.main
        with capture.building(core):
            for each in core.assignments.values():
                found = list(attributes.contents(each.value))
                each.shared = {id(x): x for x in found if isinstance(x, nn.Module | nn.Parameter)}
                each.parts = [x for x in found if id(x) not in each.shared]
                nodes = [capture.node_for(core, x) for x in each.parts]
                if nodes != each.nodes:
                    core.put(vars(each), "nodes", nodes)
                for x in leaves_of(each.real) if each.carries else ():
                    if isinstance(x, Tensor):
                        self._check_held_once(x, each.place)
                        tensors.lift(core, x)

    def _check_held_once(self, tensor: Tensor, place: Place) -> None:
        journal = self._journals[0]
        lists = (x for x in journal.containers.values() if x.kind == "items")
        for other in (*journal.places.values(), *(x.place(key) for x in lists for key in x.keys() or ())):
            if other.read and sum(x is tensor for x in leaves_of(other.before)) > (other.id == place.id):
                raise NotImplementedError(
                    f"{place.label} is assigned while recording, but starts as the same tensor as "
                    f"{other.label}. Give each its own, with clone()."
                )

    def _hide_variables(self) -> None:
        for each in self.main.assignments.values():
            if each.carries or not each.place.external:  # The user may want to fetch what a hook has kept.
                each.place.set(each.real)

    def _undo(self, journal: Journal) -> None:
        with context.watching(False), context.unobserved():
            for container in journal.resized():
                if container.kind != "internal":
                    container.restore()
            for place in journal.changed_places():
                if isinstance(place.get(), Variable) or not self._configures(journal, place):
                    place.set(place.before)
            for each in self.main.assignments.values():
                each.place.set(each.real)
            self.generators.restore()


def _variables_of(frames: Any) -> list[Any]:
    spaces = {id(x): x for frame in frames for x in (frame.f_locals, frame.f_globals)}
    return [x for space in spaces.values() for x in list(space.values())]


def _can_carry(old: Any, new: Any) -> bool:
    def alike(x: Any, y: Any) -> bool:
        if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
            return same(x, y)
        fixed = all(isinstance(size, int) for size in y.shape)
        plain = not isinstance(x, nn.Parameter) and x.grad_fn is None
        return plain and fixed and (x.shape, x.dtype, x.device) == (y.shape, y.dtype, y.device)

    before, after = leaves_of(old), leaves_of(new)
    return len(before) == len(after) and all(map(alike, before, after))


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    if isinstance(value, int | float | str | None):
        return repr(value)
    return "nothing" if value is ABSENT else f"a {type(value).__name__}"
