"""Charges every moment to exactly one activity, on the host's clock or on a device's."""

from collections import defaultdict, deque
from time import perf_counter
from typing import Any, TypeAlias

import torch

Activity: TypeAlias = tuple[str, str]
"""A phase and a section of it."""


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: defaultdict[Activity, float] = defaultdict(float)
        self._current: Activity | None = None
        self._since: Any = None

    def switch(self, activity: Activity | None) -> None:
        now = perf_counter()
        if self._current is not None:
            self.seconds[self._current] += now - self._since
        self._current, self._since = activity, now

    def read(self, *, wait: bool) -> dict[Activity, float]:
        self.switch(self._current)
        return dict(self.seconds)


class CudaStopwatch(Stopwatch):
    """Puts an event in the stream at each switch, and reads only those that the device has passed."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._queued: deque[tuple[Activity, Any, Any]] = deque()

    def switch(self, activity: Activity | None) -> None:
        if torch.cuda.is_current_stream_capturing():  # An event in a graph has no time.
            return
        now = torch.cuda.Event(enable_timing=True)
        now.record(torch.cuda.current_stream(self._device))
        if self._current is not None:
            self._queued.append((self._current, self._since, now))
        self._current, self._since = activity, now
        self._collect(wait=False)

    def read(self, *, wait: bool) -> dict[Activity, float]:
        self.switch(self._current)
        self._collect(wait=wait)
        return dict(self.seconds)

    def _collect(self, *, wait: bool) -> None:
        while self._queued:
            activity, start, end = self._queued[0]
            if wait:
                start.synchronize()
                end.synchronize()
            elif not (end.query() and start.query()):  # They may be in two streams.
                return
            self.seconds[activity] += max(start.elapsed_time(end), 0.0) / 1e3
            self._queued.popleft()


def stopwatch_for(device: torch.device | str | None) -> Stopwatch:
    device = torch.device(device or "cpu")
    return CudaStopwatch(device) if device.type == "cuda" else Stopwatch()
