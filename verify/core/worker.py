"""A worker process. It imports torch once, and forks a child for each task, which it watches.

A task runs the subject's code, so it may hang, crash, exit or eat memory. The worker itself never runs any.
"""

import contextlib
import gc
import mmap
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, TypeAlias

import psutil

from truestep.impl.errors import KernelUnavailable
from truestep.verify.core.errors import CannotRun, is_full_disk

Call: TypeAlias = Callable[[Callable[[Any], None], Callable[[Any], None]], None]
"""Called with `tell`, whose last value is its result, and `announce`, which names what it is about to try."""

_NOTE_BYTES = 1 << 20
_note: mmap.mmap | None = None
"""In a child, memory that its supervisor reads: the time of its last sign of life, and its announcement."""


@dataclass(frozen=True)
class Limits:
    seconds: float = 60.0
    """From one announcement to the next."""
    memory_bytes: int = 4 << 30


@dataclass(frozen=True)
class Ended:
    """How a task ended. With no field set, it returned."""

    error: str | None = None
    """Why it could not run."""
    bug: str | None = None
    """The traceback of an exception that the task did not expect, or the message of a full disk."""
    death: str | None = None
    """What the subject did, to follow "it"."""
    attempt: Any = None
    """The last announcement before a death."""
    exhausted: bool = False
    """Whether it died for lack of time or memory."""


def main(descriptor: int) -> None:
    parent = Connection(descriptor)
    with contextlib.suppress(EOFError, OSError):
        sys.path[:] = parent.recv()
        gc.disable()  # Imports make many objects, and no garbage.
        try:
            _set_up_torch()
        except OSError as error:  # torch needs a temporary folder in which it can write.
            while parent.recv_bytes():
                parent.send(Ended(error=f"A worker process cannot load torch: {error}. Is the disk full?"))
        gc.freeze()
        gc.enable()
        while True:
            call, warm_up, limits = parent.recv()  # This imports the task's modules, once for all children.
            if warm_up:
                warm_up()
            gc.freeze()  # A child's collector then leaves the inherited objects, and their pages, alone.
            parent.send(supervise(call, limits, parent.send, parent))
    os._exit(0)  # Unloading torch takes a second, and Triton would report the frozen objects as leaks.


def still_alive() -> None:
    """Restarts the clock of whoever watches this process for a hang."""
    if _note is not None:
        _note[:8] = time.monotonic_ns().to_bytes(8)


def _set_up_torch() -> None:
    """What every child would otherwise import for itself. No threaded operation may run before a fork."""
    import torch._dynamo
    import torch._inductor.config

    torch.set_num_threads(1)


def supervise(
    call: Call, limits: Limits, heard: Callable[[Any], None], parent: Connection | None = None
) -> Ended:
    """Runs `call` in a forked child. This process must never have used CUDA or several of torch's threads.

    A task may call this too, with no `parent`. That child is in the task's process group, and ends with it.
    """
    note = mmap.mmap(-1, _NOTE_BYTES)
    reader, writer = Pipe(duplex=False)
    if not (pid := os.fork()):
        if parent:
            parent.close()
            os.setsid()
        _child(call, writer, note)
    writer.close()
    child = psutil.Process(pid)
    stamp, since = note[:8], time.monotonic()
    try:
        while True:
            still_alive()
            ready = wait([reader, parent] if parent else [reader], 0.05)
            if parent in ready:  # It sends nothing during a task, so it has gone.
                raise EOFError
            if reader in ready:
                try:
                    message = reader.recv()
                except (EOFError, OSError):
                    time.sleep(0.05)
                else:
                    if isinstance(message, Ended):
                        return message
                    heard(message)
                    continue
            if note[:8] != stamp:
                stamp, since = note[:8], time.monotonic()
            if death := _death(child, time.monotonic() - since, limits):
                return replace(death, attempt=pickle.loads(note[8:]) if note[8] else None)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)  # With whatever it has started.
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _death(child: psutil.Process, waited: float, limits: Limits) -> Ended | None:
    if ended := os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if ended.si_code == os.CLD_EXITED:
            return Ended(death=f"exits the process, with status {ended.si_status}")
        killed = ended.si_status == signal.SIGKILL  # As the kernel does when memory runs out.
        return Ended(death=f"crashes the process: {signal.strsignal(ended.si_status)}", exhausted=killed)
    if child.memory_info().rss > limits.memory_bytes:
        return Ended(death=f"takes more than {limits.memory_bytes / 2**30:g} GiB of memory", exhausted=True)
    if waited > limits.seconds:
        return Ended(death=f"hangs for more than {limits.seconds:g} s", exhausted=True)
    return None


def _child(call: Call, writer: Connection, note: mmap.mmap) -> None:
    global _note
    _note = note

    def announce(attempt: Any) -> None:
        if len(data := pickle.dumps(attempt)) + 8 <= _NOTE_BYTES:
            note[8 : 8 + len(data)] = data
        still_alive()

    status = 0
    try:
        for descriptor in (1, 2):  # What a subject prints is no part of the report.
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        call(writer.send, announce)
        writer.send(Ended())
    except (CannotRun, KernelUnavailable) as error:
        writer.send(Ended(error=str(error)))
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
    except BaseException as error:
        writer.send(Ended(bug=str(error) if is_full_disk(error) else traceback.format_exc()))
    finally:
        os._exit(status)
