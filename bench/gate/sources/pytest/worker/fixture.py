"""Has pytest-benchmark's fixture hand its target to the gate. All else in that fixture stays its own."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import itertools
import operator
import re
import sys
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_LAST_SECONDS, _LAST_CALLS = 0.002, 200
"""The limits of the calls after the gate's, which give the test its result and its `stats`."""
_MADV_POPULATE_WRITE = 23


class Timer:
    """For the one test that a child runs."""

    def __init__(self, turns: Any, item: Any) -> None:
        self._turns, self._item = turns, item
        self.used = False
        self.error: BaseException | None = None
        kind = sys.modules["pytest_benchmark.fixture"].BenchmarkFixture
        kind._raw, kind._raw_pedantic = self._in_place_of(self._plain), self._in_place_of(self._pedantic)
        turns.align_heap()

    def _in_place_of(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def replacement(fixture: Any, /, *args: Any, **kwargs: Any) -> Any:
            self.used = True
            try:
                with _outside_event_loop():
                    return method(fixture, *args, **kwargs)
            except BaseException as error:
                self.error = error
                raise

        return replacement

    def whole(self, test: Any) -> Any:
        """A test function that has the gate time this one."""
        serve = self._in_place_of(self._serve)

        def plain(**fixtures: Any) -> None:
            serve(functools.partial(test, **fixtures))

        async def in_loop(**fixtures: Any) -> None:
            plain(**fixtures)

        return functools.wraps(test)(in_loop if inspect.iscoroutinefunction(test) else plain)

    def _serve(self, function: Any, args: Any = ()) -> None:
        self._turns.serve(function, args, timing={"warm_up": -1, "most_calls": 0})

    def _plain(self, fixture: Any, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = functools.partial(target, **kwargs) if kwargs else target
        self._serve(function, args)
        stats, spent = fixture._make_stats(1), 0.0
        for _ in range(_LAST_CALLS):
            began = time.perf_counter()
            result = self._finished(function(*args))
            stats.update(seconds := time.perf_counter() - began)
            if (spent := spent + seconds) > _LAST_SECONDS:
                break
        return result()

    def _finished(self, returned: Any) -> Callable[[], Any]:
        """Awaits a coroutine. The test gets one all the same, as it does from pytest-benchmark."""
        result = self._turns.awaited(returned)

        async def again() -> Any:
            return result

        return again if type(returned) is types.CoroutineType else lambda: result

    def _pedantic(
        self,
        fixture: Any,
        target: Any,
        args: Any = (),
        kwargs: Any = None,
        setup: Any = None,
        teardown: Any = None,
        rounds: int = 1,
        warmup_rounds: int = 0,
        iterations: int = 1,
    ) -> Any:
        """The target is never called more often than the test says, since it may not be repeatable."""
        counts = {"iterations": (iterations, 1), "rounds": (rounds, 1), "warmup_rounds": (warmup_rounds, 0)}
        for name, (count, least) in counts.items():
            if not isinstance(count, int) or count < least:
                raise ValueError(f"`{name}` must be a whole number of at least {least}")
        if iterations > 1 and setup:
            raise ValueError("there can be only one iteration with a `setup`")
        run = _Rounds(self._turns, target, args, kwargs or {}, setup, teardown, iterations)
        run.untimed(warmup_rounds * iterations)
        _own_memory()
        run.made, run.seconds = 0, 0.0
        calls = rounds * iterations
        timing = {"warm_up": 0, "most_calls": calls}
        if iterations > 1 and not teardown:  # The target may be so quick that Python around it would show.
            left = itertools.repeat(args, calls)
            function = functools.partial(target, **kwargs) if kwargs else target
            self._turns.serve(itertools.starmap(function, left).__next__, timing=timing)
            calls = operator.length_hint(left)
        else:
            self._turns.serve(run.call, reset=run.prepare if setup or teardown else None, timing=timing)
            calls -= run.made
        # A pair may end early. An assertion may count the calls, so then the rest are made too. After several
        # iterations, pytest-benchmark makes one more call for the result.
        run.untimed((calls if _asserts(self._item) else 0) + (1 if iterations > 1 else 0))
        stats = fixture._make_stats(1)
        for _ in range(rounds):
            stats.update(run.seconds / run.made)
        run.tear_down()
        return run.result()


class _Rounds:
    """The calls of `pedantic`, with `setup` before each round and `teardown` after it."""

    def __init__(
        self, turns: Any, target: Any, args: Any, kwargs: Any, setup: Any, teardown: Any, iterations: int
    ) -> None:
        self._turns, self._target, self._setup, self._teardown = turns, target, setup, teardown
        self._args, self._kwargs, self._has_arguments = args, kwargs, bool(args or kwargs)
        self._iterations, self._is_set_up, self._is_async = iterations, False, False
        self._result: Any = None
        self.made, self.seconds = 0, 0.0

    def prepare(self) -> None:
        if self.made % self._iterations:
            return
        self.tear_down()
        self._result = None  # So that freeing it is not timed.
        if self._setup and (given := self._turns.awaited(self._setup())):
            if self._has_arguments:
                raise TypeError("there can be no `args` or `kwargs` if `setup` returns the arguments")
            self._args, self._kwargs = given
        self._is_set_up = True

    def call(self) -> Any:
        self.made += 1
        began = time.perf_counter()
        self._result = result = self._target(*self._args, **self._kwargs)
        if type(result) is types.CoroutineType:
            return self._finish(result, began)
        self.seconds += time.perf_counter() - began
        return None

    async def _finish(self, coroutine: Any, began: float) -> None:
        self._result, self._is_async = await coroutine, True
        self.seconds += time.perf_counter() - began

    def untimed(self, calls: int) -> None:
        for _ in range(calls):
            self.prepare()
            self._turns.awaited(self.call())

    def tear_down(self) -> None:
        if self._is_set_up and self._teardown:
            self._turns.awaited(self._teardown(*self._args, **self._kwargs))
        self._is_set_up = False

    def result(self) -> Any:
        async def again() -> Any:
            return self._result

        return again() if self._is_async else self._result


def _asserts(item: Any) -> bool:
    try:
        return "assert" in inspect.getsource(item.function)
    except (OSError, TypeError):
        return True


def _own_memory() -> None:
    """A forked process copies each page at its first write. With no warm-up, that would be timed on both
    sides, and make a slowdown look smaller."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
    pattern = r"^(\w+)-(\w+) rw-p .*\n(?:.*\n)*?Anonymous: +(\d+) kB"
    for first, last, used in re.findall(pattern, Path("/proc/self/smaps").read_text(errors="replace"), re.M):
        start, size = int(first, 16), int(last, 16) - int(first, 16)
        if 2048 * int(used) > size:  # Not what is only reserved.
            madvise(start, size, _MADV_POPULATE_WRITE)


@contextlib.contextmanager
def _outside_event_loop() -> Iterator[None]:
    """In an `async def` test, the target's coroutines cannot run in the loop that is running the test."""
    asyncio = sys.modules.get("asyncio")
    loop = asyncio and asyncio._get_running_loop()
    if not (asyncio and loop):
        yield
        return
    task = asyncio.current_task()
    if task:
        asyncio.tasks._leave_task(loop, task)
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio.set_event_loop(loop)
        asyncio._set_running_loop(loop)
        if task:
            asyncio.tasks._enter_task(loop, task)
