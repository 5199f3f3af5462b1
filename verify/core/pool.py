"""Hands tasks to worker processes."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Self

from truestep.impl.runtime import kernel_cache
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.worker import Call, Ended, Limits

_INSIDE = "TRUESTEP_WORKER"
_START = "import sys; sys.path.append({!r}); from truestep.verify.core.worker import main; main({})"


@dataclass
class Job:
    call: Call
    allowance: int = 1
    """It may take this many times the pool's limits of time and memory."""
    warm_up: Callable[[], None] | None = None
    """Runs in the worker before it forks, so that later jobs inherit what it has loaded."""
    after_deaths: Callable[[Sequence[Ended]], Call | None] | None = None
    """Gives the call with which to start again when the last one has died, if there is one."""
    deaths: list[Ended] = field(default_factory=list)
    """Those after which it was started again."""
    told: Any = None
    """The last thing that the task told."""
    ended: Ended | None = None


class Pool:
    """Workers start when they are first needed, and none outlives the `with` block or this process."""

    def __init__(self, jobs: int | None, limits: Limits, device: str = "cpu") -> None:
        if _INSIDE in os.environ:
            raise CannotRun(
                'The target calls truestep as it is imported. Put that under `if __name__ == "__main__":`.'
            )
        self.jobs, self.limits, self._device = jobs or _default_jobs(), limits, device
        self._workers: dict[Connection, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for connection in self._workers:
            connection.close()  # A worker takes this as the order to end its child and itself.
        for process in self._workers.values():
            try:
                process.wait(timeout=1)
            except subprocess.TimeoutExpired:  # Still importing torch, so it has no child.
                process.kill()
                process.wait()

    def start(self, count: int) -> None:
        """Have that many workers, or as many as are allowed."""
        while len(self._workers) < min(count, self.jobs):
            ours, theirs = Pipe()
            variables = {
                _INSIDE: "1",
                "PYTHONHASHSEED": "0",
                "OMP_WAIT_POLICY": "passive",  # Threads that spin would slow the other workers.
                # glibc then keeps the memory of freed arrays, and the next ones cause no page faults.
                "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
                "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
                "HYPOTHESIS_STORAGE_DIRECTORY": str(kernel_cache.directory() / "hypothesis"),
                # The emulator needs compiled kernels, whatever the user's environment says.
                **({"TRITON_INTERPRET": "0"} if self._device == "cpu" else {}),
            }
            code = _START.format(str(Path(__file__).parents[3]), theirs.fileno())
            self._workers[ours] = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                stdin=subprocess.DEVNULL,
                env=os.environ | variables,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for this process to handle.
            )
            theirs.close()
            ours.send(sys.path)

    def run(self, jobs: Sequence[Job], heard: Callable[[Job], None] = lambda job: None) -> None:
        """Fill in the jobs. `heard` is called whenever one has told something or ended."""
        self.start(len(jobs))
        waiting, idle = list(reversed(jobs)), list(self._workers)
        busy: dict[Any, Job] = {}
        while waiting or busy:
            try:
                while waiting and idle:
                    busy[idle[-1]] = job = waiting.pop()
                    limits = Limits(
                        self.limits.seconds * job.allowance, self.limits.memory_bytes * job.allowance
                    )
                    idle.pop().send((job.call, job.warm_up, limits))
                ready: Any = wait(busy)[0]
                message = ready.recv()
            except (EOFError, OSError):
                raise CannotRun("A worker process died. It was killed, or ran out of memory.") from None
            job = busy[ready]
            if isinstance(message, Ended):
                del busy[ready]
                idle.append(ready)
                deaths = [*job.deaths, message]
                if message.death and job.after_deaths and (call := job.after_deaths(deaths)):
                    job.call, job.deaths = call, deaths
                    waiting.append(job)
                else:
                    job.ended = message
            else:
                job.told = message
            heard(job)


def _default_jobs() -> int:
    """One worker a core, up to four: each holds its own copy of torch."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, 4)
