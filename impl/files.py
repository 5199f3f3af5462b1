"""The one way in which truestep replaces a file.

A kill, a full disk or a power cut leaves either the old file or the new one, and never part of one.
"""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path, *, sole_writer: bool = False) -> Iterator[Path]:
    """Gives a path to write, which takes the place of `path` when the block ends without an error.

    Concurrent writers each get their own. With `sole_writer` its name is fixed, so that runs which are
    killed while they write a large file leave one partial copy at most.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name if sole_writer else secrets.token_hex(8)}.partial")
    try:
        yield partial
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())
