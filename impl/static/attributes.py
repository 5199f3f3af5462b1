"""Python state in a run: attributes that each run assigns, and those that must be as they were recorded."""

import collections
import contextlib
import copy
import operator
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx, nn

from truestep.impl.static import tensors
from truestep.impl.static.core import Core
from truestep.impl.static.journal import ABSENT, Container, Journal, Place, same
from truestep.impl.static.sizes import SYMBOLIC

recorded_modes: weakref.WeakKeyDictionary[nn.Module, set[bool]] = weakref.WeakKeyDictionary()
"""The values of `training` that programs have read of each module."""


@dataclass(eq=False)
class Assignment:
    """A place to which the recorded code assigned, as each run then does."""

    place: Place
    value: Any
    """With Variables in it. The place holds it while the program is being built."""
    real: Any
    """What the place held before that."""
    carries: bool
    """Whether the next run reads what this one leaves."""
    parts: list[Any] = field(default_factory=list)
    nodes: list[Any] = field(default_factory=list)
    """The tensors and sizes in `value`, and their nodes."""
    shared: dict[int, Any] = field(default_factory=dict)

    def apply(self, results: Sequence[Any]) -> None:
        if self.parts and self.value is self.parts[0]:
            self.place.set(results[0])
        elif self.value is ABSENT:
            self.place.set(ABSENT)
        else:
            memo = self.shared | {id(old): new for old, new in zip(self.parts, results, strict=True)}
            self.place.set(copy.deepcopy(self.value, memo))


def contents(value: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """The tensors, symbolic sizes and modules in a value, each once."""
    seen = set() if seen is None else seen
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, (Tensor, nn.Module, *SYMBOLIC)):
        yield value
    elif isinstance(value, dict | list | tuple | set):
        for x in value.values() if isinstance(value, dict) else value:
            yield from contents(x, seen)
    elif isinstance(fields := getattr(value, "__dict__", None), dict) and not hasattr(value, "__name__"):
        yield from contents(fields, seen)


@dataclass(eq=False)
class _Expected:
    place: Place
    value: Any
    nodes: list[fx.Node | None]
    """For each leaf of the value, the node that reads it if another tensor may take its place."""
    module: nn.Module | None


class Watch:
    """What a program has read in Python. It follows a tensor that is replaced, and refuses other changes."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._places: dict[tuple[int, Any], _Expected] = {}
        self._containers: dict[int, tuple[Container, int]] = {}
        self._prepare()

    def __contains__(self, place: Place) -> bool:
        return place.id in self._places

    def add(self, journal: Journal, modules: dict[int, nn.Module], own: set[tuple[int, Any]]) -> None:
        """Expect what `journal` has read to stay as it is now, but for the places that the guard sets."""
        places = [x for x in journal.places.values() if x.read and x.watched]
        for container in journal.containers.values():
            if container.kind not in ("fields", "output"):
                self._containers[id(container.value)] = container, len(container.value)
                container.before = dict(x) if isinstance(x := container.value, dict) else list(x)
                places += map(container.place, container.keys() or ())
        places += [x.place for x in self._core.assignments.values() if x.carries]
        for place in places:
            assigned = self._core.assignments.get(place.id)
            if (assigned.carries if assigned else place.id not in own) and place not in self:
                module = modules.get(id(place.holder)) if place.key == "training" else None
                self._places[place.id] = _Expected(place, place.get(), [], module)
        for key in own - self._core.assignments.keys():
            self._places.pop(key, None)
        self._find_nodes()

    def check(self) -> None:
        """Called on every run, so the usual case takes a few native loops."""
        try:
            found = map(operator.getitem, self._holders, self._keys)
            if (
                all(map(operator.is_, found, self._values))
                and list(map(len, self._sized)) == self._lengths
                and not any(self._empty)
                and not any(map(operator.contains, self._lacking, self._absent_keys))
            ):
                for expected in self._irregular:
                    self._follow(expected)
                return
        except LookupError:
            pass
        for container, length in self._containers.values():
            if len(container.value) != length:
                raise _changed(container.label, "")
        for expected in self._places.values():
            self._follow(expected)
        self._prepare()

    def follow_tensors(self) -> None:
        """As `check`, but leave the refusals to the next run."""
        for expected in self._places.values():
            if any(expected.nodes):
                with contextlib.suppress(RuntimeError):
                    self._follow(expected)

    def _find_nodes(self) -> None:
        leaves = {x: leaves_of(x.value) for x in self._places.values()}
        counts = collections.Counter(id(x) for own in leaves.values() for x in own)
        for expected, own in leaves.items():
            expected.nodes = [self._source(x) if counts[id(x)] == 1 else None for x in own]
        self._prepare()

    def _source(self, leaf: Any) -> fx.Node | None:
        if id(leaf) not in self._core.lifted or isinstance(leaf, nn.Parameter):
            return None
        return tensors.source(self._core.lifted[id(leaf)][1])

    def _prepare(self) -> None:
        def is_regular(x: _Expected) -> bool:
            plain = type(x.place) is Place and x.value is not ABSENT
            return plain and x.place.id not in self._core.assignments and x.value is x.place.get()

        def is_absent(x: _Expected) -> bool:
            return type(x.place) is Place and x.value is ABSENT and isinstance(x.place.holder, dict)

        regular = [x for x in self._places.values() if is_regular(x)]
        absent = [x.place for x in self._places.values() if is_absent(x)]
        self._irregular = [x for x in self._places.values() if not (is_regular(x) or is_absent(x))]
        self._lacking, self._absent_keys = [x.holder for x in absent], [x.key for x in absent]
        self._holders, self._keys = [x.place.holder for x in regular], [x.place.key for x in regular]
        self._values = [x.value for x in regular]
        self._empty = [x.value for x, length in self._containers.values() if not length]
        self._sized = [x.value for x, length in self._containers.values() if length]
        self._lengths = [length for _, length in self._containers.values() if length]

    def _is_equal_list(self, new: Any, old: Any) -> bool:
        """A recurrent layer makes its lists anew in each `to()`."""
        written = any(x.place.holder is old for x in self._core.assignments.values())
        return type(new) is type(old) is list and same(tuple(new), tuple(old)) and not written

    def _follow(self, expected: _Expected) -> None:
        place, value = expected.place, expected.place.get()
        if same(value, expected.value):
            return
        if self._is_equal_list(value, expected.value):
            return
        if expected.module is not None and value != expected.value:
            if value in recorded_modes.get(expected.module, ()):  # There is a program for each mode.
                return
            raise RuntimeError(
                f"{place.label} was {expected.value} when the program was recorded, and is now {value}. Call "
                f"{'train' if expected.value else 'eval'}() before the run, or record a program in each mode."
            )
        old, new = leaves_of(expected.value), leaves_of(value)
        if len(old) != len(new):
            raise _changed(place.label, "")
        replaced = [x for x in zip(expected.nodes, old, new, strict=True) if not same(x[1], x[2])]
        for node, was, now in replaced:
            if node is None or not isinstance(now, Tensor):
                shown = isinstance(was, int | float | str | None) and isinstance(
                    now, int | float | str | None
                )
                raise _changed(place.label, f", from {was!r} to {now!r}" if shown else "")
        for node, _, now in replaced:
            tensors.replace(self._core, node, now)  # type: ignore[arg-type]
        expected.value = value


def leaves_of(value: Any) -> list[Any]:
    """A list or a dict is one leaf, since its entries are places of their own."""
    return [x for item in value for x in leaves_of(item)] if isinstance(value, tuple) else [value]


def _changed(label: str, how: str) -> RuntimeError:
    return RuntimeError(
        f"{label} has changed since the program was recorded{how}. Undo that, or build the program again. "
        "A number that changes between runs belongs in a buffer or a feed."
    )
