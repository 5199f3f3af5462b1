"""What recorded code can reach in Python, as it was when first touched, so that changes show.

That is the attributes of modules, the variables that a forward or a hook closes over or names as globals,
and whatever those lead to. An attribute of another object is followed once code that was reached names it.
"""

import collections
import dataclasses
import dis
import functools
import io
import logging
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.impl.static import generators

ABSENT: Any = object()
INTERNAL = frozenset(vars(nn.Module())) - {"training"}
"""The attributes in which a module keeps its tensors, children and hooks."""
_LIBRARIES = (sysconfig.get_path("stdlib"), nn.__path__[0].removesuffix("nn"), str(Path(__file__).parent))
_OPAQUE = (int, float, str, type(None), Tensor, nn.Module, Optimizer, logging.Logger, io.IOBase)
_MAKERS = ("__init__", "__new__", "__post_init__")


@dataclass(eq=False)
class Place:
    """An entry of a dict or a list. An object's attribute and a global variable are entries of dicts."""

    holder: Any
    key: Any
    label: str
    before: Any = ABSENT
    read: bool = True
    """Whether the recorded code may have seen `before`."""
    external: bool = False
    """Whether it is outside any module."""
    watched: bool = True
    """Whether a change between runs matters."""

    @property
    def id(self) -> tuple[int, Any]:
        return id(self.holder), self.key

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return self.holder.get(self.key, ABSENT)
        return self.holder[self.key] if self.key < len(self.holder) else ABSENT

    def set(self, value: Any) -> None:
        if value is ABSENT:
            self.holder.pop(self.key, None)
        else:
            self.holder[self.key] = value


class _Attribute(Place):
    """One that is in no dict that can be written: a class's, a slot, or the contents of a closure's cell."""

    def get(self) -> Any:
        try:
            return getattr(self.holder, self.key, ABSENT)
        except ValueError:  # An empty cell.
            return ABSENT

    def set(self, value: Any) -> None:
        if value is not ABSENT:
            setattr(self.holder, self.key, value)
        elif self.get() is not ABSENT:
            delattr(self.holder, self.key)


class _Memory(Place):
    """The contents of an array."""

    def get(self) -> bytes:
        return np.asarray(self.holder).tobytes()

    def set(self, value: bytes) -> None:
        array = np.asarray(self.holder)
        array[...] = np.frombuffer(value, array.dtype).reshape(array.shape)


@dataclass(eq=False)
class Container:
    value: Any
    label: str
    before: Any
    kind: str
    """"items", "fields" for an object's attributes, "internal" for a module's own, or "output" for a dict
    that the code only stores into."""
    external: bool

    def place(self, key: Any) -> Place:
        label = f"{self.label}.{key}" if self.kind == "fields" else f"{self.label}[{key!r}]"
        before = self.before.get(key, ABSENT) if isinstance(self.before, dict) else self.before[key]
        return Place(self.value, key, label, before, self.kind != "output", self.external)

    def keys(self) -> list[Any] | None:
        """Of the entries, then and now, or None if it has changed in a way that has no such entries."""
        if isinstance(self.value, dict):
            return list({**self.before, **self.value})
        if isinstance(self.value, set):
            return [] if self.value == set(self.before) else None
        return list(range(len(self.before))) if len(self.before) == len(self.value) else None

    def restore(self) -> None:
        if self.keys() is None:
            self.value.clear()
            (self.value.update if isinstance(self.value, set) else self.value.extend)(self.before)


class Journal:
    def __init__(
        self, found_generator: Callable[[Any], object], found_tensor: Callable[..., object], in_forward: bool
    ) -> None:
        self.places: dict[tuple[int, Any], Place] = {}
        self.containers: dict[int, Container] = {}
        self._names: set[str] = set()
        """Those that the code uses, which tell what it may read of an object."""
        self._assigned: set[str] = set()
        self._absorbed: set[Any] = set()
        self._seen: dict[int, Any] = {}
        self._pending: list[tuple[Any, str, bool, str]] = []
        self._unnamed: dict[str, list[Place]] = collections.defaultdict(list)
        """The attributes whose names no code has used so far."""
        self._found_generator, self._found_tensor = found_generator, found_tensor
        self._in_forward = in_forward

    def note(self, place: Place) -> None:
        self._note(place)
        self._finish()

    def reached(self, code: types.CodeType) -> None:
        self._use(_uses(code))
        self._finish()

    def walk(self, value: Any, label: str, external: bool, kind: str = "items") -> None:
        self._pending.append((value, label, external, kind))
        self._finish()

    def _note(self, place: Place, kind: str = "items") -> None:
        if (known := self.places.setdefault(place.id, place)) is place:
            place.before = place.get()
        if place.read:
            known.read = True
            self._pending.append((known.before, known.label, known.external, kind))

    def _use(self, uses: "_Uses") -> None:
        self._assigned |= uses.assigned
        for name in uses.names - self._names:
            self._names.add(name)
            for place in self._unnamed.pop(name, ()):
                self._when_named(place)

    def _when_named(self, place: Place) -> None:
        """Python calls special methods without their names."""
        special = place.key.startswith("__") and place.key not in _MAKERS
        value = vars(place.holder)[place.key] if isinstance(place.holder, type) else place.get()
        if place.key not in self._names and not (special and isinstance(value, types.FunctionType)):
            self._unnamed[place.key].append(place)
        elif not isinstance(place.holder, type) or (
            isinstance(value, types.FunctionType) and not _is_installed(place.holder)
        ):
            self._note(place)
        elif hasattr(type(value), "__get__"):
            self._pending.append((value, place.label, True, "items"))
        elif not _is_installed(place.holder):
            self._note(place)

    def _finish(self) -> None:
        while self._pending:
            value, label, external, kind = self._pending.pop()
            if isinstance(value, Tensor) and not external:
                self._found_tensor(value, label)
            if kind == "items" and (known := self.containers.get(id(value))) and known.kind == "output":
                known.kind = kind  # Other code reads it.
                self._pending.append((tuple(known.before.values()), label, external, kind))
            if not (isinstance(value, _OPAQUE) or id(value) in self._seen):
                self._seen[id(value)] = value
                inner = self._visit(value, label, external, kind)
                self._pending += [(x, name, external, "items") for name, x in inner]

    def _visit(self, value: Any, label: str, external: bool, kind: str) -> list[tuple[str, Any]]:
        """Note the places in a value, and return the other values that it leads to."""
        if isinstance(value, generators.KINDS):
            self._found_generator(value)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType | staticmethod | classmethod):
            return [(label, getattr(value, x, None)) for x in ("__func__", "__self__")]
        elif isinstance(value, property):
            return [(label, value.fget), (label, value.fset)]
        elif isinstance(value, functools.partial):
            return [(label, x) for x in (value.func, *value.args, *value.keywords.values())]
        elif isinstance(value, bytearray) or (type(value) is np.ndarray and not value.dtype.hasobject):
            self._note(_Memory(value, None, label, external=external))
        elif isinstance(value, type):
            for cls in value.__mro__[:-1]:
                for name in list(vars(cls)):
                    self._when_named(_Attribute(cls, name, f"{cls.__name__}.{name}", external=True))
        elif isinstance(value, dict | list | set | collections.deque | tuple):
            return self._visit_container(value, label, external, kind)
        elif not (isinstance(value, types.ModuleType) and _is_installed(value)):
            return self._visit_object(value, label, external)
        return []

    def _visit_container(self, value: Any, label: str, external: bool, kind: str) -> list[tuple[str, Any]]:
        if not isinstance(value, tuple):
            before = dict(value) if isinstance(value, dict) else list(value)
            self.containers[id(value)] = Container(value, label, before, kind, external)
        if kind == "fields":
            for name in [x for x in value if isinstance(x, str) and x not in INTERNAL]:
                self._when_named(Place(value, name, f"{label}.{name}", external=external))
        if kind in ("fields", "output"):
            return []
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"{label}.{key}", x) for key, x in items if not isinstance(x, int | float | str)]

    def _visit_object(self, value: Any, label: str, external: bool) -> list[tuple[str, Any]]:
        if isinstance(fields := getattr(value, "__dict__", None), dict):
            self._pending.append((fields, label, external, "fields"))
        elif isinstance(value, Iterator) and self._in_forward:
            raise NotImplementedError(
                f"A forward or a hook uses the iterator {label}, which runs would not advance. Feed its "
                "values, or count in a buffer."
            )
        for cls in [x for x in type(value).__mro__ if "__slots__" in vars(x)]:
            for name in [key for key, x in vars(cls).items() if isinstance(x, types.MemberDescriptorType)]:
                self._when_named(_Attribute(value, name, f"{label}.{name}", external=external))
        return [(label, type(value))]

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        self._use(uses := _uses(code))
        self._pending.append((getattr(function, "__wrapped__", None), code.co_name, True, "items"))
        if is_library(code.co_filename):  # Its variables are caches and registries.
            return
        for place in _variables_of(function):
            use = uses.variables.get(place.label)
            place.read = use != "assigned"
            self._note(place, "output" if use == "output" and isinstance(place.get(), dict) else "items")
        defaults = (function.__defaults__, function.__kwdefaults__)
        self._pending += [
            (defaults, code.co_name, True, "items"),
            (vars(function), code.co_name, True, "fields"),
        ]

    def changed_places(self) -> list[Place]:
        found = {key: x for key, x in self.places.items() if not same(x.get(), x.before)}
        for container in self.containers.values():
            for place in map(container.place, container.keys() or ()):
                if place.id not in self.places and not same(place.get(), place.before):
                    found[place.id] = place
                    place.read &= container.kind != "fields" or place.key not in self._assigned - self._names
        return list(found.values())

    def resized(self) -> list[Container]:
        return [x for x in self.containers.values() if x.keys() is None]

    def is_internal(self, place: Place) -> bool:
        container = self.containers.get(id(place.holder))
        return container is not None and container.kind == "internal"

    def restore(self) -> None:
        for container in self.resized():
            container.restore()
        for place in self.changed_places():
            place.set(place.before)

    def is_absorbed(self, place: Place) -> bool:
        return place.id in self._absorbed or id(place.holder) in self._absorbed

    def absorb(self, later: "Journal") -> None:
        self._absorbed |= {*later.places, *later.containers}
        self.places = later.places | self.places
        self.containers = later.containers | self.containers
        self._assigned |= later._assigned


def _variables_of(function: types.FunctionType) -> list[Place]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    shared = [_Attribute(cell, "cell_contents", name, external=True) for name, cell in cells]
    names = _uses(function.__code__).globals
    return [*shared, *(Place(function.__globals__, name, name, external=True) for name in names)]


def places_of(tensor: Tensor, owner: Any, name: str) -> list[Place]:
    """The entries or attributes of `owner` that hold the tensor, or the variables that a function assigns."""
    kind = type(owner)
    if kind is types.FunctionType:
        assigned = (x for x in _variables_of(owner) if x.label in _uses(owner.__code__).assigned)
        return [dataclasses.replace(x, watched=False) for x in assigned if x.get() is tensor]
    if issubclass(kind, dict | list):
        holder, label = owner, "{}[{!r}]"
    elif kind.__dictoffset__ and not issubclass(kind, Tensor | nn.Module | type | types.ModuleType):
        holder, label = getattr(owner, "__dict__", {}), "{}.{}"
    else:
        return []
    items = holder.items() if isinstance(holder, dict) else enumerate(holder)
    keys = [key for key, x in items if x is tensor]
    return [Place(holder, x, label.format(name, x), external=True, watched=False) for x in keys]


def is_library(path: str) -> bool:
    return path.startswith((*_LIBRARIES, "<frozen")) or "-packages" in path


def _is_installed(value: type | types.ModuleType) -> bool:
    name = value.__module__ if isinstance(value, type) else value.__name__
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name.partition(".")[0] in sys.stdlib_module_names or is_library(file)


def same(first: Any, second: Any) -> bool:
    """Whether they are one object, or equal numbers, strings or tuples of such."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(same, first, second))
    return isinstance(first, int | float | complex | str | bytes) and first == second


class _Uses(NamedTuple):
    names: set[str]
    """The strings in some code, and the attributes that it reads."""
    assigned: set[str]
    """The attributes and variables that it assigns."""
    variables: dict[str, str]
    """Its global and shared variables, each "read", only "assigned", or an "output" as in `x[key] = ...`."""
    globals: set[str]


@functools.lru_cache(maxsize=4096)
def _uses(code: types.CodeType) -> _Uses:
    uses = _Uses(set(), set(), {}, set())
    for each in _with_inner(code):
        uses.names.update(x for x in each.co_consts if isinstance(x, str))
        steps = list(dis.get_instructions(each))
        for at, step in enumerate(steps):
            action, _, target = step.opname.partition("_")
            if target in ("ATTR", "METHOD", "SUPER_ATTR"):
                (uses.assigned if action == "STORE" else uses.names).add(step.argval)
            elif target in ("GLOBAL", "DEREF"):
                stores = [x.opname for x in steps[at + 2 : at + 3]] == ["STORE_SUBSCR"]
                use = "assigned" if action == "STORE" else "output" if stores else "read"
                if uses.variables.setdefault(step.argval, use) != use:
                    uses.variables[step.argval] = "read"
                if action == "STORE":
                    uses.assigned.add(step.argval)
                if target == "GLOBAL":
                    uses.globals.add(step.argval)
    return uses


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)
