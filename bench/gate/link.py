"""The gate's end of a worker and of its children."""

import contextlib
import ctypes
import json
import os
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import psutil

from truestep.bench.gate.builds import Build, shortened
from truestep.bench.gate.revisions import Side
from truestep.bench.gate.worker.main import ADDR_NO_RANDOMIZE, MACHINERY
from truestep.verify.core.errors import CannotRun

_SCRIPT = Path(__file__).parent / "worker" / "main.py"
_OWN_TIMEOUT = 120.0
"""Seconds for what involves none of the project's code."""
_LONGEST_TIMEOUT = 1e6
"""The system's poll() takes no more than 24 days."""
_GLANCE = 0.5
"""Seconds between looks at a child that has not replied."""
_MOST_OUTPUT = 20_000
"""Bytes, from the end."""


class Failed(Exception):
    """The project's code raised, crashed or hung. The message goes after "it"."""

    def __init__(self, side: Side, what: str, traceback: str = "", output: str = "") -> None:
        super().__init__(what)
        self.side, self.traceback, self.output = side, traceback, output


class Skipped(Failed):
    pass


class Clash(Failed):
    """It failed beside the other side's process, and not alone. Both may want one port, lock or file."""


class Worker:
    """A fresh interpreter in a build's environment. It starts at once, and imports when it is told."""

    def __init__(
        self,
        build: Build,
        side: Side,
        seed: int,
        suite: Path | None = None,
        bytecode: Path | None = None,
    ) -> None:
        """Two with one `seed` have the same hashes and addresses. `suite` takes the place of the build's.
        `bytecode` is a folder that this build's workers share."""
        self.side = side
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gate")))
            self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            try:
                self._listener.bind(address := str(folder / "s"))
            except OSError as error:
                raise CannotRun(f"Cannot make a socket in {folder}: {error}. Set a shorter TMPDIR.") from None
            self._listener.listen()
            self._folder = folder
            places = (build.calls, suite or build.suite, build.checkout, build.work_tree, bytecode)
            arguments = [str(x or "") for x in (_SCRIPT, address, *places)]
            # The environment lies on the stack, so its length moves that.
            variables = {"PYTHONHASHSEED": str(seed), "TRUESTEP_STACK_OFFSET": "-" * (seed % 8191)}
            with _addresses_not_randomised():
                process = build.python([*arguments, str(seed)], folder, variables)
            self._process = stack.enter_context(process)
            stack.callback(_signal, self._process.pid, signal.SIGKILL)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def preload(self, addresses: Sequence[Any]) -> None:
        """Starts to import these benchmarks, so that children need not."""
        self._connection = self._stack.enter_context(self._accept())
        _send(self._connection, addresses=list(addresses))

    def forks_safely(self, seconds: float) -> bool:
        """Waits for the imports."""
        try:
            return bool(_receive(self._connection, seconds)["safe"])
        except (EOFError, TimeoutError):
            return False

    @contextlib.contextmanager
    def child(
        self, seconds: float, folder: Path, keep_output: bool = False, **order: Any
    ) -> Iterator["Child"]:
        """`seconds` is how long any one reply may take."""
        output = self._folder / "output" if keep_output else None
        for path in (output, output.with_suffix(".stack")) if output else ():
            path.write_bytes(b"")
        pid = self._ask(folder=str(folder), output=output and str(output), **order)["pid"]
        child = Child(self, pid, self._accept(), seconds, output)
        try:
            yield child
        finally:
            child.end()

    def reap(self) -> int:
        """Kills the child if it lives, and gives its exit code."""
        return os.waitstatus_to_exitcode(self._ask()["status"])

    def _ask(self, **order: Any) -> dict[str, Any]:
        _send(self._connection, **order)
        try:
            return _receive(self._connection, _OWN_TIMEOUT)
        except (EOFError, TimeoutError):
            raise CannotRun(f"The {self.side}'s worker died. It was killed, or ran out of memory.") from None

    def _accept(self) -> Connection:
        self._listener.settimeout(0.1)
        end = time.monotonic() + _OWN_TIMEOUT
        while self._process.poll() is None and time.monotonic() < end:
            with contextlib.suppress(TimeoutError):
                return Connection(self._listener.accept()[0].detach())
        _signal(self._process.pid, signal.SIGKILL)
        output = shortened(self._process.communicate()[0].decode(errors="backslashreplace"))
        raise CannotRun(f"A worker did not start in the {self.side}'s environment: {output}")


class Child:
    def __init__(
        self, worker: Worker, pid: int, connection: Connection, seconds: float, output: Path | None
    ) -> None:
        self._worker, self._pid, self._connection, self._seconds = worker, pid, connection, seconds
        self.side = worker.side
        self._output, self._printed = output, b""
        self._status: int | None = None

    def reply(self, waiting: Callable[[str], None] | None = None) -> dict[str, Any]:
        """`waiting` is told now and then what the child says that it is doing."""
        try:
            reply = self._wait(waiting)
        except TimeoutError:
            if self._output:  # It writes down where it is.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._pid, signal.SIGUSR1)
                time.sleep(_GLANCE)
            raise self._failure(f"hangs for more than {self._seconds:g} s") from None
        except EOFError:
            status = self.end()
            how = f"exits with status {status}" if status >= 0 else f"crashes: {signal.strsignal(-status)}"
            raise self._failure(how) from None
        if reply.get("skipped"):
            raise Skipped(self.side, "is skipped")
        if "error" in reply:
            raise self._failure(f"raises {reply['error']}", reply["details"])
        return reply

    def _wait(self, waiting: Callable[[str], None] | None) -> dict[str, Any]:
        end, doing = time.monotonic() + self._seconds, ""
        while True:
            try:
                reply = _receive(self._connection, _GLANCE)
                if "doing" not in reply:
                    return reply
                end, doing = time.monotonic() + self._seconds, reply["doing"]
            except TimeoutError:
                if time.monotonic() > end:
                    raise
            self._take_output()  # So that one that prints without end fills no disk.
            if waiting:
                waiting(doing)

    def _take_output(self) -> None:
        if self._output:
            with self._output.open("r+b") as file:
                file.seek(max(0, self._output.stat().st_size - _MOST_OUTPUT))
                self._printed = (self._printed + file.read(_MOST_OUTPUT))[-_MOST_OUTPUT:]
                file.truncate(0)

    def _failure(self, what: str, traceback: str = "") -> Failed:
        self._take_output()
        printed = self._printed.decode(errors="backslashreplace")
        if self._output and not traceback:
            lines = self._output.with_suffix(".stack").read_text("ascii").splitlines()
            traceback = "\n".join([x for x in lines if not MACHINERY.search(x)][:40])
        return Failed(self.side, what, shortened(traceback, 40), shortened(printed, 40))

    def ask(self, **order: Any) -> dict[str, Any]:
        """It runs only until it replies, so that threads that spin on cannot slow the other side."""
        _send(self._connection, **order)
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

    def waiting_share(self) -> float:
        """Of the time that its threads have wanted a core, the share for which they had none."""
        ran = waited = 0
        for path in Path(f"/proc/{self._pid}/task").glob("*/schedstat"):
            with contextlib.suppress(OSError):
                running, waiting, _ = map(int, path.read_text().split())
                ran, waited = ran + running, waited + waiting
        return waited / (ran + waited) if waited else 0.0

    def end(self) -> int:
        if self._status is None:
            self._status = 0
            self._connection.close()
            _signal(self._pid, signal.SIGKILL)
            self._status = self._worker.reap()
        return self._status


@contextlib.contextmanager
def _addresses_not_randomised() -> Iterator[None]:
    """For the programs that this thread starts, as under `setarch -R`. A container may not allow it.

    Where its libraries happen to lie changes a process's speed by a few percent. A worker shifts them by its
    seed, so that they still vary from round to round, but alike on both sides.
    """
    personality = ctypes.CDLL(None).personality
    before = personality(0xFFFFFFFF)
    personality(before | ADDR_NO_RANDOMIZE)
    try:
        yield
    finally:
        personality(before)


def _send(connection: Connection, **order: Any) -> None:
    with contextlib.suppress(OSError):  # The missing reply tells of it.
        connection.send_bytes(json.dumps(order).encode())


def _receive(connection: Connection, seconds: float) -> dict[str, Any]:
    if not connection.poll(min(seconds, _LONGEST_TIMEOUT)):
        raise TimeoutError
    try:
        return dict(json.loads(connection.recv_bytes()))
    except OSError:  # The other end died with a message half sent, or unread.
        raise EOFError from None


def _signal(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
