"""Ends whatever the gate has started, however the gate itself ends. As a script, it is what outlives the
gate."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import psutil

_MARK = "TRUESTEP_GATE_RUN_"


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Processes that start in this block inherit a variable by which they are found, though their parent has
    died. Its temporary files are removed too."""
    mark, before = _MARK + secrets.token_hex(8), tempfile.tempdir
    tempfile.tempdir = scratch = tempfile.mkdtemp(prefix="gate")
    try:
        command = [sys.executable, "-P", __file__, mark, scratch]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
        ):
            os.environ[mark] = "1"
            yield
    finally:
        os.environ.pop(mark, None)
        tempfile.tempdir = before


def _kill_marked(mark: str) -> bool:
    """Whether there were any. A build that clears its environment is found as a child of one that has not."""
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if mark in process.environ():
                found |= {process, *process.children(recursive=True)}
    for process in found:
        with contextlib.suppress(psutil.Error):
            process.kill()
    return bool(found)


def _main(mark: str, scratch: str) -> None:
    sys.stdin.buffer.read()
    for _ in range(100):  # One may start another just before it is killed.
        if not _kill_marked(mark):
            break
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
