"""Calls a benchmark that has been set up, a few times at each of the gate's orders, and times it."""

from __future__ import annotations

import contextlib
import cProfile
import ctypes
import gc
import inspect
import itertools
import os
import resource
import sys
import time
import types
from collections.abc import Callable
from typing import Any


class Turns:
    """What a source's script hands a benchmark to, once it is set up."""

    def __init__(self, exchange: Callable[..., Any], heap_offset: int = 0, profiled: bool = False) -> None:
        """`exchange` sends a reply, and returns the next order."""
        self._exchange, self._heap_offset, self._schedule = exchange, heap_offset, None
        self._profiler = cProfile.Profile(builtins=False) if profiled else None
        self._profiled_calls = 0
        self._loop: Any = None
        self._is_async = False
        with contextlib.suppress(OSError):
            self._schedule = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    def align_heap(self) -> None:
        """To be called after a timed benchmark's imports, and before its setup."""
        _align_heap(self._heap_offset)

    def awaited(self, result: Any) -> Any:
        """A coroutine's result, or else the argument. One event loop serves a benchmark and its setup."""
        if type(result) is not types.CoroutineType:
            return result
        if self._loop is None:
            import asyncio

            self._loop = asyncio.new_event_loop()
            asyncio.set_event_loop(self._loop)
        return self._loop.run_until_complete(result)

    def serve(
        self,
        function: Callable[..., Any],
        arguments: Any = (),
        *,
        reset: Callable[[], Any] | None = None,
        timing: dict[str, float] | None = None,
        returns_value: bool = False,
    ) -> None:
        """Calls `function` as often as the gate asks, with `reset` before each call. It awaits a coroutine.

        `timing` has `warm_up` in seconds (negative for the default) and `most_calls` (0 for no limit).
        Without it, a pair has one call. With `returns_value`, the result is judged, and not the time.
        """
        self._is_async = inspect.iscoroutinefunction(function)
        order = self._exchange(timing=timing)
        while order:
            _move_to(order["core"])
            began = time.perf_counter()
            profiler = None if order["warming_up"] or returns_value else self._profiler
            self._profiled_calls += order["calls"] if profiler else 0
            totals = dict.fromkeys(("value", "cpu", "faults", "own_cpu", "queued"), 0.0)
            for count in [1] * order["calls"] if reset or returns_value else [order["calls"]]:
                if reset:
                    reset()
                for name, amount in self._call(function, arguments, count, returns_value, profiler).items():
                    totals[name] += amount
            order = self._exchange(**totals, elapsed=time.perf_counter() - began)

    def profile(self) -> list[tuple[str, int, str, float, float]]:
        """For one call, each function's file, line and name, its own seconds, and those with its callees'."""
        if self._profiler is None or not (calls := self._profiled_calls):
            return []
        return [
            (code.co_filename, code.co_firstlineno, code.co_name, x.inlinetime / calls, x.totaltime / calls)
            for x in self._profiler.getstats()
            if not isinstance(code := x.code, str) and code.co_filename != __file__
        ]

    def _call(
        self, function: Callable[..., Any], arguments: Any, count: int, returns_value: bool, profiler: Any
    ) -> dict[str, float]:
        before = self._usage()
        if returns_value:
            value = float(self.awaited(function(*arguments)))
        else:
            value = self._time(function, arguments, count, profiler)
        used = {name: now - before[name] for name, now in self._usage().items()}
        # Only time that is surely within the call, and in which nothing else of it went on.
        on_host = not returns_value and _cuda_in_use() is None
        queued = max(0, min(used["queued"], value - used["own_cpu"])) if on_host else 0
        return {**used, "value": value, "queued": queued}

    def _time(self, function: Callable[..., Any], arguments: Any, count: int, profiler: Any) -> float:
        calls, collecting = itertools.repeat(None, count), gc.isenabled()
        gc.disable()  # As timeit does.
        try:
            with profiler or contextlib.nullcontext():
                if self._is_async:
                    return float(self.awaited(_time_coroutines(function, arguments, calls)))
                elapsed = _stopwatch()
                if count == 1:  # As a benchmark's first turn is. A wrapper may return a coroutine.
                    result = function(*arguments)
                    self._is_async = type(result) is types.CoroutineType
                    if self._is_async:
                        self.awaited(result)
                    del result
                else:
                    for _ in calls:
                        function(*arguments)
                return elapsed()
        finally:
            if collecting:
                gc.enable()

    def _usage(self) -> dict[str, float]:
        """`own_cpu` is this thread's, and `queued` the time for which it was ready but had no core."""
        own, children = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return {
            "faults": own.ru_minflt + own.ru_majflt + children.ru_minflt + children.ru_majflt,
            "queued": 0 if self._schedule is None else int(os.pread(self._schedule, 99, 0).split()[1]) / 1e9,
            "cpu": time.process_time() + children.ru_utime + children.ru_stime,
            "own_cpu": time.thread_time(),
        }


async def _time_coroutines(function: Callable[..., Any], arguments: Any, calls: Any) -> float:
    elapsed = _stopwatch()
    for _ in calls:
        await function(*arguments)
    return elapsed()


def _stopwatch() -> Callable[[], float]:
    """Wall time; or the device's, which includes all that it waits for, once torch is using CUDA."""
    cuda = _cuda_in_use()
    if cuda is None:
        began = time.perf_counter()
        return lambda: time.perf_counter() - began
    start, end = (cuda.Event(enable_timing=True) for _ in range(2))
    _wait_for_devices(cuda)
    start.record()

    def elapsed() -> float:
        _wait_for_devices(cuda)  # An event waits for one stream of one device only.
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    return elapsed


def _cuda_in_use() -> Any:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def _wait_for_devices(cuda: Any) -> None:
    """Waiting for a device that is not in use would take memory on it."""
    in_use = getattr(getattr(sys.modules["torch"], "_C", None), "_cuda_hasPrimaryContext", None)
    for device in range(cuda.device_count()):
        if in_use is None or in_use(device):
            cuda.synchronize(device)


def _move_to(core: int | None) -> None:
    """Both sides start a turn on one core. They are not pinned, so their threads can use the others."""
    if core is not None and hasattr(os, "sched_setaffinity") and core in (allowed := os.sched_getaffinity(0)):
        os.sched_setaffinity(0, {core})
        os.sched_setaffinity(0, allowed)


def _align_heap(offset: int) -> None:
    """Makes glibc's next block start `offset` bytes into a page, with no gap left before it.

    How a buffer happens to be aligned can change a time by a quarter, and depends on the gaps that imports
    left. So both sides get one random offset, which favours neither and cancels in their ratio.
    """

    class Info(ctypes.Structure):
        _fields_ = (("unused", ctypes.c_size_t * 9), ("top_size", ctypes.c_size_t))

    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallinfo2"):
        return
    libc.mallinfo2.restype = Info
    libc.sbrk.restype = libc.malloc.restype = ctypes.c_size_t
    libc.sbrk.argtypes = libc.malloc.argtypes = (ctypes.c_size_t,)
    top = libc.sbrk(0) - libc.mallinfo2().top_size
    for size in (*(1 << power for power in range(16, 10, -1)), *range(1032, 8, -16)):
        for _ in range(10_000):  # Bounded, since another allocator may have replaced malloc.
            if libc.malloc(size) >= top:
                break
    libc.malloc((offset - libc.malloc(4088)) % 4096 + 4088)
