"""Finds, sets up and calls asv benchmarks for the worker, in the project's environment. That has asv_runner
but no truestep, and its Python may be 3.8."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import pickle
import pkgutil
import runpy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_discovery, _aux, _mark = (
    importlib.import_module(f"asv_runner.{name}") for name in ("discovery", "_aux", "benchmarks.mark")
)
_parameters = runpy.run_path(str(Path(__file__).parents[1] / "parameters.py"))


def preload(suite: str, addresses: list[Any], ready: Callable[[], None]) -> None:
    _aux.update_sys_path(suite)
    for name in sorted({address[2]["module"] for address in addresses}):
        with contextlib.suppress(Exception, SystemExit):  # A child meets the error again, and reports it.
            _import(suite, name)
    ready()


def discover(suite: str, left_out: list[str], announce: Callable[[str], None]) -> dict[str, Any]:
    """Unlike asv's own discovery, a module that cannot be imported spoils only itself."""
    found, broken, waiting = [], {}, [""]
    while waiting:
        if (name := waiting.pop(0)) in left_out:
            continue
        announce(f"importing {name or Path(suite).name}")
        try:
            module = _import(suite, name)
            found += [_describe(name, *each) for each in _benchmarks(module)]
        except BaseException as error:
            broken[name] = error
        else:
            inside = pkgutil.iter_modules(getattr(module, "__path__", []), f"{name}." if name else "")
            waiting += [x.name for x in inside]
    return {"benchmarks": found, "broken": broken}


def _import(suite: str, name: str) -> Any:
    return importlib.import_module(f"{Path(suite).name}.{name}".rstrip("."))


def _benchmarks(module: Any) -> Iterator[tuple[list[str], Any]]:
    """Each after the attributes that lead to it from the module."""
    for name, member in list(vars(module).items()):
        paths = []
        if inspect.isclass(member) and not inspect.isabstract(member):
            members = inspect.getmembers(member)
            paths = [[name, key] for key, x in members if inspect.isfunction(x) or inspect.ismethod(x)]
        elif inspect.isfunction(member):
            paths = [[name]]
        for path in [] if name.startswith("_") else paths:
            if (benchmark := _benchmark(module, path)) is not None:
                yield path, benchmark


def _benchmark(module: Any, path: list[str]) -> Any:
    owner = getattr(module, path[0]) if len(path) > 1 else None
    return _discovery._get_benchmark(path[-1], module, owner, getattr(owner or module, path[-1]))


def _describe(module: str, path: list[str], benchmark: Any) -> dict[str, Any]:
    plain = (str, int, float, list, dict, bool)
    stated = (getattr(source, "higher_is_better", None) for source in benchmark._attr_sources)
    direction = next((bool(x) for x in stated if x is not None), None)
    record = {key: x for key, x in vars(benchmark).items() if isinstance(x, plain) and key[0] != "_"}
    if direction is not None and type(benchmark).__name__ == "TrackBenchmark":
        record["higher_is_better"] = direction
    else:
        record.pop("higher_is_better", None)
    values = list(map(_parameters["describe"], benchmark._params))
    return {"module": module, "path": path, "values": values, "record": record}


def _load(suite: str, address: Any, turns: Any) -> Any:
    """A benchmark whose setups and teardowns are awaited, if they are coroutines."""
    benchmark = _benchmark(_import(suite, address[2]["module"]), address[2]["path"])
    if inspect.isgeneratorfunction(benchmark.func) or inspect.isasyncgenfunction(benchmark.func):
        raise TypeError("the benchmark is a generator, so a call would run none of it")
    for name in ("_setups", "_teardowns"):
        hooks = getattr(benchmark, name)
        hooks[:] = [_awaiting(x, turns) if inspect.iscoroutinefunction(x) else x for x in hooks]
    return benchmark


def _awaiting(function: Callable[..., Any], turns: Any) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return turns.awaited(function(*arguments))

    return call


def shared_setup(suite: str, address: Any, turns: Any) -> None:
    cached = turns.awaited(_load(suite, address, turns).do_setup_cache())
    Path("cache.pickle").write_bytes(pickle.dumps(cached))


def measure(suite: str, address: Any, turns: Any) -> bool:
    benchmark, index = _load(suite, address, turns), 0
    for wanted, values in zip(address[2]["values"], benchmark._params):  # noqa: B905
        if (place := _parameters["find"](wanted, _parameters["describe"](values))) is None:
            raise LookupError(f"it has no parameter {wanted['name']} in this process, so its `params` vary")
        index = index * len(values) + place
    if benchmark._params:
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
        benchmark.func = _awaiting(benchmark.func, turns)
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
