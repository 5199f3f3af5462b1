"""Runs every check of some optimizers on worker processes, so that a crashing kernel is reported."""

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

import torch
from hypothesis.configuration import set_hypothesis_home_dir

from truestep.impl.runtime import kernel_cache
from truestep.verify import runner
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.progress import Progress, silent
from truestep.verify.optim.checks import Check, checks_for
from truestep.verify.optim.registry import ENTRIES, Entry
from truestep.verify.optim.results import Outcome

Result = TypeVar("Result")


def default_jobs() -> int:
    """One worker a core, up to four: each holds its own copy of torch."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, 4)


def sweep(
    entries: Sequence[Entry],
    outcomes: list[Outcome],
    *,
    device: str = "cpu",
    seed: int = 0,
    depth: str = "usual",
    jobs: int = 1,
    progress: Progress = silent,
) -> None:
    """Add to `outcomes` as they come, in the order of `checks_for`. They do not depend on `jobs`."""
    tasks = [
        (f"the check {check.claim}", functools.partial(_run, device, depth, seed, entry.name, index))
        for entry in entries
        for index, check in enumerate(_checks(entry.name, device, depth))
    ]
    in_workers(tasks, outcomes, jobs, progress)


def in_workers(
    tasks: Sequence[tuple[str, Callable[[], Result]]], results: list[Result], jobs: int, progress: Progress
) -> None:
    """Call each named task in a worker, and add what it returns to `results`, in order."""
    if not tasks:
        return
    progress("starting", 0, len(tasks))
    pool, done = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), initializer=_start_worker), 0
    try:
        with _interrupts_held():
            futures = [pool.submit(task) for _, task in tasks]
        for done, future in enumerate(futures):
            results.append(future.result())
            progress(tasks[done][0], done + 1, len(tasks))
    except BrokenProcessPool:
        raise CannotRun(
            f"A worker process died at or near {tasks[done][0]}. "
            "It was killed, ran out of memory, or crashed in a kernel. --jobs 1 names the exact check."
        ) from None
    except BaseException:
        for worker in pool._processes.values():  # A task may take a minute, and nobody waits for it.
            worker.kill()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


@functools.cache
def _checks(name: str, device: str, depth: str) -> list[Check]:
    (entry,) = (entry for entry in ENTRIES if entry.name == name)
    return list(checks_for(entry, device, depth))


def _run(device: str, depth: str, seed: int, name: str, index: int) -> Outcome:
    return runner.run(_checks(name, device, depth)[index], seed)


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """Ctrl-C is for the parent to handle. Workers started here never see it, even while importing torch."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_worker() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    set_hypothesis_home_dir(kernel_cache.directory() / "hypothesis")  # Not the user's working directory.
    torch.set_num_threads(1)  # Idle threads spin, and would slow the other workers.


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
