"""Watches which of the subject's lines run.

This uses `sys.settrace`, since a search for new inputs needs each run's own branches and the values in its
frames, which coverage.py does not give, and Python 3.11 has no `sys.monitoring`.
"""

import contextlib
import dis
import inspect
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Self, TypeAlias

from torch.optim import Optimizer, lr_scheduler

Positions: TypeAlias = set[tuple[int, int]]
"""Each is the ID of a function's code, and a line or an offset in it."""
_Trace: TypeAlias = Callable[[FrameType, str, Any], Any]

_SHARED_PACKAGES = ("torch", "truestep")
"""Every step runs code of these. Only the folder of a class in them is the subject's own."""
_TORCHS_OWN = (inspect.getfile(Optimizer), inspect.getfile(lr_scheduler))
_TRUESTEP = Path(__file__).parents[3]
_STEP_METHODS = ("step", "first_step", "second_step")


@dataclass
class Visited:
    """What steps have run. The instructions tell apart the branches within one line."""

    lines: Positions = field(default_factory=set)
    instructions: Positions = field(default_factory=set)
    count: int = 0
    """Of lines, each as often as it ran. This stands for the time, and is the same in every run."""

    def __ior__(self, other: "Visited") -> Self:
        self.lines |= other.lines
        self.instructions |= other.instructions
        return self


class LineTracer:
    def __init__(self) -> None:
        self.lines: defaultdict[str, set[int]] = defaultdict(set)
        """Those that have run, by file."""
        self.in_step: dict[int, tuple[CodeType, dict[str, Any]]] = {}
        """The code that has run during a step, with its globals. By its ID, since hashing code is slow."""
        self._places: list[Path] = []
        self._owned: dict[str, bool] = {}
        self._unseen: dict[int, set[int]] = {}
        self._on_call: _Trace = self._count_lines

    def follow(self, cls: type) -> None:
        """From now on, watch the packages of the class and of its bases, but not torch's base class."""
        for owner in cls.__mro__:
            module = sys.modules.get(owner.__module__)
            if owner is Optimizer or not (file := getattr(module, "__file__", None)):
                continue
            package = sys.modules.get(name := owner.__module__.partition(".")[0])
            if name in sys.stdlib_module_names:
                continue
            if name not in _SHARED_PACKAGES and hasattr(package, "__path__"):
                self._places += map(Path, package.__path__)  # type: ignore[union-attr]
            elif Path(file).parent.name in ("site-packages", "dist-packages"):
                self._places.append(Path(file))
            else:
                self._places.append(Path(file).parent)
        self._owned.clear()

    def owns(self, filename: str) -> bool:
        if filename not in self._owned:
            path = Path(filename)
            self._owned[filename] = filename not in _TORCHS_OWN and any(
                # A virtual environment or a checkout of truestep may lie inside the subject's folder.
                path.is_relative_to(place)
                and "site-packages" not in path.relative_to(place).parts
                and (place.is_relative_to(_TRUESTEP) or not path.is_relative_to(_TRUESTEP))
                for place in self._places
            )
        return self._owned[filename]

    def has_untaken_branch(self, new: Positions, covered: Positions) -> bool:
        """Whether one of the new instructions is a conditional jump that has only ever gone one way."""
        for key in {key for key, _ in new}:
            listing = (x for x in dis.get_instructions(self.in_step[key][0]) if x.opname != "EXTENDED_ARG")
            for jump, following in itertools.pairwise(listing):
                ways = {(key, jump.argval), (key, following.offset)}
                if "_IF_" in jump.opname and (key, jump.offset) in new and not ways <= covered:
                    return True
        return False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before = sys.gettrace()
        sys.settrace(self._on_call if self._places else before)
        try:
            yield
        finally:
            sys.settrace(before)

    @contextlib.contextmanager
    def in_detail(self, on_line: Callable[[FrameType], None] | None = None) -> Iterator[Visited]:
        """Gives what runs meanwhile. `on_line` is called before each line, also those of the constructor."""
        visited = Visited()
        add_instruction = visited.instructions.add

        def on_event(frame: FrameType, event: str, argument: Any) -> _Trace:
            if event == "opcode":
                add_instruction((id(frame.f_code), frame.f_lasti))
            elif event == "line":
                visited.count += 1
                if frame.f_trace_opcodes:
                    visited.lines.add((id(frame.f_code), frame.f_lineno))
                    self.lines[frame.f_code.co_filename].add(frame.f_lineno)
                if on_line:
                    on_line(frame)
            return on_event

        def on_call(frame: FrameType, event: str, argument: Any) -> _Trace | None:
            if not self.owns(frame.f_code.co_filename):
                return None
            frame.f_trace = on_event
            frame.f_trace_opcodes = self._enters_step(frame)
            return on_event

        self._on_call = on_call
        try:
            yield visited
        finally:
            self._on_call = self._count_lines

    def _count_lines(self, frame: FrameType, event: str, argument: Any) -> _Trace | None:
        """This is called for every Python function that runs, so it returns as early as it can."""
        code = frame.f_code
        if self._owned.get(code.co_filename) is False:
            return None
        if (unseen := self._unseen.get(id(code))) is None:
            if not (self.owns(code.co_filename) and self._enters_step(frame)):
                return None
            numbers = {number for _, _, number in code.co_lines() if number}
            unseen = self._unseen[id(code)] = numbers - {code.co_firstlineno} or numbers
        if not unseen:
            return None
        lines = self.lines[code.co_filename]

        def on_event(frame: FrameType, event: str, argument: Any) -> _Trace:
            if frame.f_lineno in unseen:
                unseen.remove(frame.f_lineno)
                lines.add(frame.f_lineno)
            return on_event

        return on_event

    def _enters_step(self, frame: FrameType) -> bool:
        if id(frame.f_code) in self.in_step:
            return True
        caller: FrameType | None = frame
        while caller and not caller.f_code.co_filename.startswith("<experiment"):
            if caller.f_code.co_name == "<module>":  # An import during a step is no part of it.
                return False
            if caller.f_code.co_name in _STEP_METHODS and self.owns(caller.f_code.co_filename):
                self.in_step[id(frame.f_code)] = frame.f_code, frame.f_globals
                return True
            caller = caller.f_back
        return False
