"""The nested sections that a run is in, for the stopwatch and for torch.profiler."""

from typing import Any

import torch
from torch.autograd import _profiler_enabled  # type: ignore[attr-defined]

from truestep.impl.training.stopwatch import Activity, Stopwatch

OTHER = "other"
"""The time in a phase that is in none of its sections."""


class Sections:
    def __init__(self, stopwatch: Stopwatch) -> None:
        self.stopwatch = stopwatch
        self._open: list[tuple[Activity, Any]] = []

    def enter(self, phase: str, section: str) -> int:
        """Returns what `leave` takes."""
        span = None
        if _profiler_enabled():  # A span costs more than all the rest of a step's tracking.
            span = torch.profiler.record_function(phase if section == OTHER else f"{phase}/{section}")
            span.__enter__()
        self._open.append((activity := (phase, section), span))
        self.stopwatch.switch(activity)
        return len(self._open) - 1

    def leave(self, depth: int) -> None:
        """This also ends any inner section that an exception has left open."""
        while len(self._open) > depth:
            if (span := self._open.pop()[1]) is not None:
                span.__exit__(None, None, None)
        self.stopwatch.switch(self._open[-1][0] if self._open else None)

    def innermost_is(self, section: str) -> bool:
        return bool(self._open) and self._open[-1][0][1] == section


class Timed:
    __slots__ = ("_depth", "_phase", "_section", "_sections")

    def __init__(self, sections: Sections, phase: str, section: str) -> None:
        self._sections, self._phase, self._section = sections, phase, section

    def __enter__(self) -> None:
        self._depth = self._sections.enter(self._phase, self._section)

    def __exit__(self, *_: object) -> None:
        self._sections.leave(self._depth)
