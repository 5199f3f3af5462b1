"""The gate's end of a worker and of its children."""

import contextlib
import json
import os
import signal
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from truestep.bench.gate.builds import Build, Side, ends_of
from truestep.verify.core.errors import CannotRun

_SCRIPT = Path(__file__).with_name("worker.py")
_PATIENCE = 120.0
"""Seconds for what involves none of the project's code."""


class Failed(Exception):
    """The project's code crashed or hung. The message goes after "it"."""

    def __init__(self, side: Side, what: str) -> None:
        super().__init__(what)
        self.side = side


class Skipped(Failed):
    pass


class Clash(Failed):
    """It failed beside the other side's process, and not alone. Both may want one port, lock or file."""


class _Line:
    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._replies = connection, connection.makefile("rb")

    def send(self, **order: Any) -> None:
        with contextlib.suppress(OSError):  # The next reply tells of it.
            self._socket.sendall(json.dumps(order).encode() + b"\n")

    def receive(self, seconds: float) -> dict[str, Any]:
        self._socket.settimeout(seconds)
        with contextlib.suppress(ConnectionError):
            if (text := self._replies.readline()).endswith(b"\n"):
                return dict(json.loads(text))
        raise EOFError

    def close(self) -> None:
        self._replies.close()
        self._socket.close()


class Worker:
    """A fresh interpreter in a build's environment. It starts at once, and imports when it is told."""

    def __init__(self, build: Build, suite: Path) -> None:
        self.side = build.side
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gate")))
            self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            try:
                self._listener.bind(address := str(folder / "s"))
            except OSError as error:
                raise CannotRun(f"Cannot make a socket in {folder}: {error}. Set a shorter TMPDIR.") from None
            self._listener.listen()
            arguments = [str(_SCRIPT), address, str(suite)]
            self._process = stack.enter_context(
                build.python(arguments, folder, return_popen=True, redirect_stderr=True)
            )
            stack.callback(_signal, self._process.pid, signal.SIGKILL)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def load(self, names: Sequence[str]) -> None:
        """Starts to import these benchmarks, so that children need not."""
        self._line = self._stack.enter_context(contextlib.closing(self._accept()))
        self._line.send(names=list(names))

    def forks_safely(self, seconds: float) -> bool:
        """Waits for the imports."""
        try:
            return bool(self._line.receive(seconds)["safe"])
        except (EOFError, TimeoutError):
            return False

    @contextlib.contextmanager
    def child(self, seconds: float, folder: Path, **order: Any) -> Iterator["Child"]:
        """`seconds` is how long any one reply may take."""
        pid = self._ask(folder=str(folder), **order)["pid"]
        child = Child(self, pid, self._accept(), seconds)
        try:
            yield child
        finally:
            child.end()

    def reap(self) -> int:
        """Kills the child if it lives, and gives its exit code."""
        return os.waitstatus_to_exitcode(self._ask()["status"])

    def _ask(self, **order: Any) -> dict[str, Any]:
        self._line.send(**order)
        try:
            return self._line.receive(_PATIENCE)
        except (EOFError, TimeoutError):
            raise CannotRun(f"The {self.side}'s worker died. It was killed, or ran out of memory.") from None

    def _accept(self) -> _Line:
        self._listener.settimeout(0.1)
        end = time.monotonic() + _PATIENCE
        while self._process.poll() is None and time.monotonic() < end:
            with contextlib.suppress(TimeoutError):
                return _Line(self._listener.accept()[0])
        _signal(self._process.pid, signal.SIGKILL)
        output = ends_of(self._process.stdout.read().decode(errors="replace"))
        raise CannotRun(f"A worker did not start in the {self.side}'s environment: {output}")


class Child:
    def __init__(self, worker: Worker, pid: int, line: _Line, seconds: float) -> None:
        self._worker, self._pid, self._line, self._seconds = worker, pid, line, seconds
        self.side = worker.side
        self._status: int | None = None

    def reply(self) -> dict[str, Any]:
        side = self.side
        try:
            reply = self._line.receive(self._seconds)
        except TimeoutError:
            raise Failed(side, f"hangs for more than {self._seconds:g} s") from None
        except EOFError:
            status = self.end()
            how = f"exits with status {status}" if status >= 0 else f"crashes: {signal.strsignal(-status)}"
            raise Failed(side, how) from None
        if reply.get("skipped"):
            raise Skipped(side, "is skipped")
        if "error" in reply:
            raise Failed(side, f"raises {reply['error']}")
        return reply

    def ask(self, **order: Any) -> dict[str, Any]:
        """It runs only until it replies, so that threads that spin on cannot slow the other side."""
        self._line.send(**order)
        _signal(self._pid, signal.SIGCONT)
        reply = self.reply()
        self.pause()
        return reply

    def pause(self) -> None:
        _signal(self._pid, signal.SIGSTOP)

    def core(self) -> int | None:
        """The one that it last ran on, where the system tells."""
        with contextlib.suppress(psutil.Error, AttributeError):
            return psutil.Process(self._pid).cpu_num()
        return None

    def end(self) -> int:
        if self._status is None:
            self._status = 0
            self._line.close()
            _signal(self._pid, signal.SIGKILL)
            self._status = self._worker.reap()
        return self._status


def _signal(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
