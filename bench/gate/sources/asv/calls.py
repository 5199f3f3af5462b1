"""Finds, sets up and calls asv benchmarks for `worker.py`, in the project's environment. That has asv_runner
but no truestep, and its Python may be 3.8."""

from __future__ import annotations

import contextlib
import importlib
import pickle
from pathlib import Path
from typing import Any

_discovery, _aux, _setup_cache, _mark = (
    importlib.import_module(f"asv_runner.{name}")
    for name in ("discovery", "_aux", "setup_cache", "benchmarks.mark")
)


def preload(suite: str, addresses: list[Any]) -> None:
    for name in sorted({name for name, _ in addresses}):
        with contextlib.suppress(Exception):  # A child meets the error again, and reports it.
            _discovery.get_benchmark_from_name(suite, name)


def discover(suite: str) -> tuple[Any, dict[str, BaseException]]:
    """Unlike asv's own discovery, a module that cannot be imported spoils only itself."""
    package, broken = Path(suite).name, {}

    def noting_errors(name: str, *more: Any) -> Any:
        try:
            return importlib.import_module(name, *more)
        except BaseException as error:
            if name.partition(".")[0] == package:
                broken[name.partition(".")[2]] = error
            raise

    _aux.update_sys_path(suite)
    vars(_discovery)["importlib"] = type("importlib", (), {"import_module": staticmethod(noting_errors)})
    plain = (str, int, float, list, dict, bool)
    found = [
        {key: x for key, x in vars(benchmark).items() if isinstance(x, plain) and key[0] != "_"}
        for benchmark in _discovery.disc_benchmarks(suite, ignore_import_errors=True)
    ]
    return found, broken


def shared_setup(suite: str, address: Any) -> None:
    _setup_cache._setup_cache((suite, address[0], "{}"))


def measure(suite: str, address: Any, turns: Any) -> bool:
    name, index = address
    benchmark = _discovery.get_benchmark_from_name(suite, name)
    if index is not None:
        benchmark.set_param_idx(index)
    if benchmark.setup_cache_key is not None:
        cached = pickle.loads(Path("cache.pickle").read_bytes())
        if cached is not None:
            getattr(benchmark, "set_cache", benchmark.insert_param)(cached)
    if benchmark.type == "time":
        turns.align_heap()
    try:
        if benchmark.do_setup():
            raise _mark.SkipNotImplemented
        _serve(benchmark, turns)
    except _mark.SkipNotImplemented:
        with contextlib.suppress(Exception):
            benchmark.do_teardown()
        return False
    benchmark.do_teardown()
    return True


def _serve(benchmark: Any, turns: Any) -> None:
    reset = benchmark.redo_setup if benchmark._setups or benchmark._teardowns else None
    if benchmark.type != "time":
        turns.serve(benchmark.do_run, reset=reset, returns_value=True)
    elif type(benchmark).__name__ == "TimerawBenchmark":  # asv times it in a process of its own.
        timing = _timing_settings(benchmark)
        benchmark.repeat, benchmark.min_run_count, benchmark.warmup_time = 1, 1, 0
        turns.serve(lambda: benchmark.do_run()["samples"][0], reset=reset, timing=timing, returns_value=True)
    else:
        benchmark.run = lambda *arguments: arguments  # How asv passes them depends on its version.
        turns.serve(benchmark.func, benchmark.do_run(), reset=reset, timing=_timing_settings(benchmark))


def _timing_settings(benchmark: Any) -> dict[str, float]:
    number, repeat, warm_up = benchmark.number, benchmark.repeat, benchmark.warmup_time
    counted = warm_up == 0 and isinstance(repeat, int)
    return {"warm_up": warm_up, "most_calls": number * repeat if counted else 0}
