"""The gate's end in a project's environment, which has no truestep. Its Python may be 3.8.

The process imports the benchmarks once, and forks a child for each task. Both take orders as JSON over a
socket, and end when it closes. Benchmarks are reached through their source's script, which defines:

    preload(suite, addresses)       Imports what these benchmarks need.
    discover(suite)                 Returns the benchmarks as JSON, and each broken module's error by name.
    shared_setup(suite, address)    Leaves files in the working directory, for `measure` to find there.
    measure(suite, address, turns)  Sets up, calls `turns.serve`, and tears down. Returns False for a skip.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib.util
import itertools
import json
import os
import resource
import signal
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any


def _send(connection: Connection, **message: Any) -> None:
    connection.send_bytes(json.dumps(message).encode())


def _receive(connection: Connection) -> Any:
    return json.loads(connection.recv_bytes())


def _cuda_in_use() -> Any:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def _time(function: Callable[..., Any], arguments: Any, count: int) -> float:
    """Wall time; or the device's, which includes all that it waits for, once torch is using CUDA."""
    calls, cuda, collecting = itertools.repeat(None, count), _cuda_in_use(), gc.isenabled()
    gc.disable()  # As timeit does.
    try:
        if cuda is None:
            began = time.perf_counter()
            for _ in calls:
                function(*arguments)
            return time.perf_counter() - began
        start, end = (cuda.Event(enable_timing=True) for _ in range(2))
        cuda.synchronize()
        start.record()
        for _ in calls:
            function(*arguments)
        cuda.synchronize()  # An event waits for one stream only.
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000
    finally:
        if collecting:
            gc.enable()


class Turns:
    """What a source's script hands a benchmark to, once it is set up."""

    def __init__(self, connection: Connection, heap_offset: int) -> None:
        self._connection, self._heap_offset, self._schedule = connection, heap_offset, None
        with contextlib.suppress(OSError):
            self._schedule = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    def align_heap(self) -> None:
        """To be called after a timed benchmark's imports, and before its setup."""
        _align_heap(self._heap_offset)

    def serve(
        self,
        function: Callable[..., Any],
        arguments: Any = (),
        *,
        reset: Callable[[], Any] | None = None,
        timing: dict[str, float] | None = None,
        returns_value: bool = False,
    ) -> None:
        """Calls `function` as often as the gate asks, with `reset` before each call.

        `timing` has `warm_up` in seconds (negative for the default) and `most_calls` (0 for no limit).
        Without it, a pair has one call. With `returns_value`, the result is judged, and not the time.
        """
        _send(self._connection, timing=timing)
        while order := _receive(self._connection):
            _move_to(order["core"])
            began = time.perf_counter()
            totals = dict.fromkeys(("value", "cpu", "faults", "own_cpu", "queued"), 0.0)
            for count in [1] * order["calls"] if reset or returns_value else [order["calls"]]:
                if reset:
                    reset()
                for name, amount in self._call(function, arguments, count, returns_value).items():
                    totals[name] += amount
            _send(self._connection, **totals, elapsed=time.perf_counter() - began)

    def _call(
        self, function: Callable[..., Any], arguments: Any, count: int, returns_value: bool
    ) -> dict[str, float]:
        before = self._usage()
        value = float(function(*arguments)) if returns_value else _time(function, arguments, count)
        used = {name: now - before[name] for name, now in self._usage().items()}
        # Only time that is surely within the call, and in which nothing else of it went on.
        on_host = not returns_value and _cuda_in_use() is None
        queued = max(0, min(used["queued"], value - used["own_cpu"])) if on_host else 0
        return {**used, "value": value, "queued": queued}

    def _usage(self) -> dict[str, float]:
        """`own_cpu` is this thread's, and `queued` the time for which it was ready but had no core."""
        own, children = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return {
            "faults": own.ru_minflt + own.ru_majflt + children.ru_minflt + children.ru_majflt,
            "queued": 0 if self._schedule is None else int(os.pread(self._schedule, 99, 0).split()[1]) / 1e9,
            "cpu": time.process_time() + children.ru_utime + children.ru_stime,
            "own_cpu": time.thread_time(),
        }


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


def _error_text(error: BaseException) -> str:
    return " ".join(traceback.format_exception_only(type(error), error)[-1].split())[:400]


def _task(connection: Connection, calls: Any, suite: str, order: Any) -> dict[str, Any]:
    """Carries out a child's order, and gives the last reply."""
    if order["task"] == "discover":
        found, broken = calls.discover(suite)
        return {"benchmarks": found, "broken": {name: _error_text(x) for name, x in broken.items()}}
    if order["task"] == "shared_setup":
        calls.shared_setup(suite, order["address"])
        return {}
    if not calls.measure(suite, order["address"], Turns(connection, order["heap_offset"])):
        return {"skipped": True}
    modules = list(sys.modules.values()) if order["list_files"] else []
    files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    # This script may lie in the working tree, if that is truestep's own.
    return {"files": [x for x in files if isinstance(x, str) and x != __file__]}


def _forks_safely(calls: Any, suite: str, addresses: list[Any]) -> bool:
    """Imports the benchmarks. A child would hang on threads that they start, such as OpenMP's or CUDA's."""
    gc.disable()  # Collecting is a good part of a large import's time, and would touch every page in a child.
    calls.preload(suite, addresses)
    gc.freeze()
    gc.enable()
    if not (pid := os.fork()):  # A library that can be forked, such as OpenBLAS, stops its threads now.
        os._exit(0)
    os.waitpid(pid, 0)
    threads = Path("/proc/self/task")
    return threads.exists() and len(list(threads.iterdir())) == 1


def _child(socket: str, calls: Any, suite: str, order: Any) -> None:
    status = 1
    try:
        os.setpgid(0, 0)
        connection = Client(socket, "AF_UNIX")
        os.chdir(order["folder"])
        try:
            _send(connection, **_task(connection, calls, suite, order))
            status = 0
        except BaseException as error:
            _send(connection, error=_error_text(error))
    finally:
        os._exit(status)


def main(socket: str, script: str, suite: str) -> None:
    sys.dont_write_bytecode = True
    sys.path[:] = [x for x in sys.path if Path(x).resolve() != Path(__file__).resolve().parent]
    spec: Any = importlib.util.spec_from_file_location("truestep_calls", script)
    calls = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(calls)  # While an error can still be seen.
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    connection = Client(socket, "AF_UNIX")
    _send(connection, safe=_forks_safely(calls, suite, _receive(connection)["addresses"]))
    while order := _receive(connection):
        if not (pid := os.fork()):
            connection.close()
            _child(socket, calls, suite, order)
        try:
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)
            _send(connection, pid=pid)
            _receive(connection)  # The gate is done with the child, or has died.
        finally:
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        _send(connection, status=os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    main(*sys.argv[1:])
