"""The script that the gate starts in a build's Python.

The process imports the benchmarks once, and forks a child for each task. Both take orders as JSON over a
socket, and end when it closes. Benchmarks are reached through their source's script, which defines:

preload(suite, addresses, ready)
    Imports what these benchmarks need, and calls `ready`. The children are forked inside that call, which
    returns when the gate is done.
discover(suite, request, announce)
    Returns what it finds, as JSON; an exception in that is sent as `error` and `details`. It tells `announce`
    what it is importing.
shared_setup(suite, address, turns)
    Leaves files in the working directory, for `measure` to find there.
measure(suite, address, turns)
    Sets up, calls `turns.serve`, and tears down. Returns False for a skip.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import importlib.util
import json
import mmap
import os
import random
import re
import signal
import sys
import traceback
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

ADDR_NO_RANDOMIZE = 0x40000
_BALLAST: list[bytes] = []
_HERE = Path(__file__).resolve().parent
MACHINERY = re.compile(
    r"/bench/gate/(worker|sources)/|/(asv_runner|_pytest|pluggy|importlib)/|<frozen importlib"
)


def _load(script: Path) -> Any:
    """Under a name that none of the project's modules has."""
    spec: Any = importlib.util.spec_from_file_location(f"truestep_{script.stem}", script)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _send(connection: Connection, **message: Any) -> None:
    connection.send_bytes(json.dumps(message, default=_described).encode())


def _receive(connection: Connection) -> Any:
    return json.loads(connection.recv_bytes())


def _described(error: Any) -> Any:
    """A traceback leaves out the frames that only lead from here to the project's code."""
    if not isinstance(error, BaseException):
        return repr(error)
    summary = traceback.TracebackException.from_exception(error)
    own = [x for x in summary.stack if not MACHINERY.search(x.filename)]
    summary.stack[:] = own or summary.stack[-1:]
    lines = list(summary.format_exception_only())
    named = next((x for x in lines if not x.startswith(" ")), lines[-1])
    return {"error": " ".join(named.split())[:400], "details": "".join(summary.format())[-20_000:]}


class _Worker:
    def __init__(self, socket: str, script: str, suite: str) -> None:
        self._socket, self._suite = socket, suite
        self._calls = _load(Path(script))
        self._turns, self.imports = (_load(_HERE / name) for name in ("turns.py", "imports.py"))

    def run(self) -> None:
        _redirect(os.devnull, 0, 1, 2)
        self._connection = Client(self._socket, "AF_UNIX")
        gc.disable()  # Collecting is a good part of a large import's time, and touches every page in a child.
        self._calls.preload(self._suite, _receive(self._connection)["addresses"], self._serve)

    def _serve(self) -> None:
        gc.freeze()
        gc.enable()
        connection = self._connection
        _send(connection, safe=_forks_safely())
        while order := _receive(connection):
            if not (pid := os.fork()):
                connection.close()
                self._child(order)
            try:
                with contextlib.suppress(OSError):
                    os.setpgid(pid, pid)
                _send(connection, pid=pid)
                _receive(connection)  # The gate is done with the child, or has died.
            finally:
                with contextlib.suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
            _send(connection, status=os.waitpid(pid, 0)[1])

    def _child(self, order: Any) -> None:
        status = 1
        try:
            os.setpgid(0, 0)
            if order["output"]:
                _keep_output(order["output"])
            connection = Client(self._socket, "AF_UNIX")
            os.chdir(order["folder"])
            try:
                _send(connection, **self._task(connection, order))
                status = 0
            except BaseException as error:
                _send(connection, **_described(error))
        finally:
            os._exit(status)

    def _task(self, connection: Connection, order: Any) -> dict[str, Any]:
        """Carries out a child's order, and gives the last reply."""

        def exchange(**reply: Any) -> Any:
            _send(connection, **reply)
            return _receive(connection)

        def announce(what: str) -> None:
            _send(connection, doing=what)

        if order["task"] == "discover":
            return {"found": self._calls.discover(self._suite, order["request"], announce)}
        if order["task"] == "shared_setup":
            self._calls.shared_setup(self._suite, order["address"], self._turns.Turns(exchange))
            return {}
        turns = self._turns.Turns(exchange, order["heap_offset"], order["profiled"])
        reach = None if order["packages"] is None else self.imports.Reach()
        if not self._calls.measure(self._suite, order["address"], turns):
            return {"skipped": True}
        reply = {"profile": turns.profile()}
        if reach:
            reply.update(loaded=self.imports.loaded(), importable=self.imports.importable(order["packages"]))
            reply.update(reached=reach.found())
        return reply


def _forks_safely() -> bool:
    """A child would hang on threads that the imports have started, such as OpenMP's or CUDA's."""
    if not (pid := os.fork()):  # A library that can be forked, such as OpenBLAS, stops its threads now.
        os._exit(0)
    os.waitpid(pid, 0)
    threads = Path("/proc/self/task")
    return threads.exists() and len(list(threads.iterdir())) == 1


def _redirect(path: str, *descriptors: int) -> None:
    opened = os.open(path, os.O_RDWR | os.O_APPEND)
    for descriptor in descriptors:
        os.dup2(opened, descriptor)
    os.close(opened)


def _keep_output(path: str) -> None:
    """The stack goes into a file beside that, at a crash or when the gate finds it hanging."""
    streams: list[Any] = [sys.__stdout__, sys.__stderr__]
    for stream in streams:
        stream.reconfigure(line_buffering=True)  # This flushes what the imports have printed.
    _redirect(path, 1, 2)
    stack = os.open(f"{path}.stack", os.O_WRONLY)
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack, all_threads=False)


def _shift_addresses(seed: int) -> None:
    """Moves whatever is loaded or allocated from now on. The programs that a benchmark
    starts get the system's own randomisation back."""
    libc = ctypes.CDLL(None)
    libc.personality(libc.personality(0xFFFFFFFF) & ~ADDR_NO_RANDOMIZE)
    size = ctypes.c_size_t(4096 * (1 + seed % 2**18))
    libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, ctypes.c_size_t(0))
    draw = random.Random(seed).randrange
    for _ in range(draw(60)):
        libc.malloc(draw(100_000))
    _BALLAST.extend(
        bytes(size) for size in range(2, 480, 16) for _ in range(draw(300))
    )  # In Python's own pools.


def main(socket: str, script: str, suite: str, checkout: str, tree: str, bytecode: str, seed: str) -> None:
    _shift_addresses(int(seed))
    sys.dont_write_bytecode = True
    sys.path[:] = [x for x in sys.path if Path(x).resolve() != _HERE]
    os.environ["TRUESTEP_OWN_FOLDERS"] = json.dumps([suite, checkout, tree, sys.prefix])  # For parameters.py.
    worker = _Worker(socket, script, suite)  # While an error can still be seen.
    if tree:
        worker.imports.prefer_checkout(Path(tree), Path(checkout), Path(suite))
    if bytecode:
        worker.imports.keep_bytecode(bytecode)
    worker.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
