"""The gate's end in a project's environment, which has asv_runner but no truestep. Its Python may be 3.8.

The process imports the benchmarks once, and forks a child for each task. Both take orders as lines of JSON
over a socket, and end when it closes.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import itertools
import json
import os
import pickle
import resource
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


class Line:
    def __init__(self, address: str) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(address)
        self.orders: Iterator[Any] = map(json.loads, self.socket.makefile("rb"))

    def say(self, **message: Any) -> None:
        self.socket.sendall(json.dumps(message).encode() + b"\n")


class Stopwatch:
    """Wall time; or the device's, which includes all that it waits for, once torch is using CUDA."""

    def __init__(self) -> None:
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        self.cuda = cuda if cuda is not None and cuda.is_initialized() else None

    def time(self, call: Callable[..., Any], arguments: Any, count: int) -> float:
        calls = itertools.repeat(None, count)
        if self.cuda is None:
            began = time.perf_counter()
            for _ in calls:
                call(*arguments)
            return time.perf_counter() - began
        start, end = (self.cuda.Event(enable_timing=True) for _ in range(2))
        self.cuda.synchronize()
        start.record()
        for _ in calls:
            call(*arguments)
        self.cuda.synchronize()  # An event waits for one stream only.
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000


class Running:
    """A benchmark that has been set up."""

    def __init__(self, benchmark: Any) -> None:
        self.benchmark, self.raw = benchmark, type(benchmark).__name__ == "TimerawBenchmark"
        self.arguments, self.schedule = (), None
        with contextlib.suppress(OSError):
            self.schedule = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        if benchmark.type == "time" and not self.raw:
            benchmark.run = lambda *arguments: arguments  # How asv passes them depends on its version.
            self.arguments = benchmark.do_run()

    def habits(self) -> dict[str, Any]:
        if self.benchmark.type != "time":
            return {}
        number, repeat, warm_up = self.benchmark.number, self.benchmark.repeat, self.benchmark.warmup_time
        counted = warm_up == 0 and isinstance(repeat, int)
        return {"warm_up": warm_up, "most_calls": number * repeat if counted else 0}

    def turn(self, calls: int) -> dict[str, float]:
        benchmark, began = self.benchmark, time.perf_counter()
        one_by_one = self.raw or benchmark.type != "time" or benchmark._setups or benchmark._teardowns
        totals = dict.fromkeys(("value", "cpu", "faults", "own_cpu", "queued"), 0.0)
        for count in [1] * calls if one_by_one else [calls]:
            benchmark.redo_setup()
            before = self._usage()
            value = self._value(count)
            used = {name: now - before[name] for name, now in self._usage().items()}
            # Only time that is surely within the call, and in which nothing else of it went on.
            on_host = benchmark.type == "time" and not self.raw and Stopwatch().cuda is None
            used["queued"] = max(0, min(used["queued"], value - used["own_cpu"])) if on_host else 0
            for name, amount in (("value", value), *used.items()):
                totals[name] += amount
        return {**totals, "elapsed": time.perf_counter() - began}

    def _usage(self) -> dict[str, float]:
        """`own_cpu` is this thread's, and `queued` the time for which it was ready but had no core."""
        own, children = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return {
            "faults": own.ru_minflt + own.ru_majflt + children.ru_minflt + children.ru_majflt,
            "queued": 0 if self.schedule is None else int(os.pread(self.schedule, 99, 0).split()[1]) / 1e9,
            "cpu": time.process_time() + children.ru_utime + children.ru_stime,
            "own_cpu": time.thread_time(),
        }

    def _value(self, count: int) -> float:
        benchmark = self.benchmark
        if benchmark.type != "time":
            return float(benchmark.do_run())
        if self.raw:
            benchmark.repeat, benchmark.min_run_count, benchmark.warmup_time = 1, 1, 0
            return float(benchmark.do_run()["samples"][0])
        collecting = gc.isenabled()
        gc.disable()  # As asv does.
        try:
            return Stopwatch().time(benchmark.func, self.arguments, count)
        finally:
            if collecting:
                gc.enable()


def _move_to(core: int | None) -> None:
    """Both sides start a turn on one core. They are not pinned, so their threads can use the others."""
    if core is not None and hasattr(os, "sched_setaffinity") and core in (allowed := os.sched_getaffinity(0)):
        os.sched_setaffinity(0, {core})
        os.sched_setaffinity(0, allowed)


def _level_heap(offset: int) -> None:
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


def _asv(name: str) -> Any:
    return importlib.import_module(f"asv_runner.{name}")


def _last_words() -> str:
    return " ".join(traceback.format_exception_only(*sys.exc_info()[:2])[-1].split())[:400]


def discover(line: Line, suite: str, order: Any) -> None:
    """Unlike asv's own discovery, a module that cannot be imported spoils only itself."""
    discovery, package, broken = _asv("discovery"), Path(suite).name, {}
    load = importlib.import_module

    def noting(name: str, *more: Any) -> Any:
        try:
            return load(name, *more)
        except BaseException:
            if name.partition(".")[0] == package:
                broken[name.partition(".")[2]] = _last_words()
            raise

    _asv("_aux").update_sys_path(suite)
    discovery.importlib = type("importlib", (), {"import_module": staticmethod(noting)})
    plain = (str, int, float, list, dict, bool)
    found = [
        {key: x for key, x in vars(benchmark).items() if isinstance(x, plain) and key[0] != "_"}
        for benchmark in discovery.disc_benchmarks(suite, ignore_import_errors=True)
    ]
    line.say(benchmarks=found, broken=broken)


def cache(line: Line, suite: str, order: Any) -> None:
    _asv("setup_cache")._setup_cache((suite, order["name"], "{}"))
    line.say()


def measure(line: Line, suite: str, order: Any) -> None:
    benchmark = _asv("discovery").get_benchmark_from_name(suite, order["name"])
    if order["index"] is not None:
        benchmark.set_param_idx(order["index"])
    if benchmark.setup_cache_key is not None:
        cached = pickle.loads(Path("cache.pickle").read_bytes())
        if cached is not None:
            getattr(benchmark, "set_cache", benchmark.insert_param)(cached)
    if benchmark.type == "time":
        _level_heap(order["offset"])
    try:
        if benchmark.do_setup():
            raise _asv("benchmarks.mark").SkipNotImplemented
        running = Running(benchmark)
        line.say(**running.habits())
        for turn in line.orders:
            if not turn:
                break
            _move_to(turn["core"])
            line.say(**running.turn(turn["calls"]))
    except _asv("benchmarks.mark").SkipNotImplemented:
        with contextlib.suppress(Exception):
            benchmark.do_teardown()
        line.say(skipped=True)
        return
    benchmark.do_teardown()
    modules = list(sys.modules.values()) if order["tell_files"] else []
    files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    line.say(files=[x for x in files if isinstance(x, str)])


def _forks_safely(suite: str, names: list[str]) -> bool:
    """Imports the benchmarks. A child would hang on threads that they start, such as OpenMP's or CUDA's."""
    gc.disable()  # Collecting is a good part of a large import's time, and would touch every page in a child.
    for name in names:
        with contextlib.suppress(Exception):
            _asv("discovery").get_benchmark_from_name(suite, name)
    gc.freeze()
    gc.enable()
    if not (pid := os.fork()):  # A library that can be forked, such as OpenBLAS, stops its threads now.
        os._exit(0)
    os.waitpid(pid, 0)
    threads = Path("/proc/self/task")
    return threads.exists() and len(list(threads.iterdir())) == 1


def _child(address: str, suite: str, order: Any) -> None:
    status = 1
    try:
        os.setpgid(0, 0)
        line = Line(address)
        os.chdir(order["folder"])
        try:
            {"discover": discover, "cache": cache, "measure": measure}[order["task"]](line, suite, order)
            status = 0
        except BaseException:
            line.say(error=_last_words())
    finally:
        os._exit(status)


def main(address: str, suite: str) -> None:
    sys.dont_write_bytecode = True
    sys.path[:] = [x for x in sys.path if Path(x).resolve() != Path(__file__).resolve().parent]
    _asv("discovery")  # While an error can still be seen.
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    line = Line(address)
    line.say(safe=_forks_safely(suite, next(line.orders)["names"]))
    for order in line.orders:
        if not (pid := os.fork()):
            os.close(line.socket.fileno())
            _child(address, suite, order)
        try:
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)
            line.say(pid=pid)
            next(line.orders, None)
        finally:
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        line.say(status=os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    main(*sys.argv[1:])
