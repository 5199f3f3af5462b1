"""The one way in which truestep replaces a file.

A kill, a full disk or a power cut leaves either the old file or the new one, and never part of one.
"""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

_LONGEST_STEM = 240
"""In bytes. With its dot and suffix, a partial file's name then fits the usual limit of 255."""


@contextlib.contextmanager
def replacing(path: Path, *, sole_writer: bool = False) -> Iterator[Path]:
    """Gives a path to write, which takes the place of `path` when the block ends without an error.

    Concurrent writers each get their own. With `sole_writer` its name is fixed, so that runs which are
    killed while they write a large file leave one partial copy at most.
    """
    target = path.resolve()
    fixed = sole_writer and len(os.fsencode(target.name)) <= _LONGEST_STEM
    partial = target.with_name(f".{target.name if fixed else secrets.token_hex(8)}.partial")
    with naming(path, partial, *target.parents):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            flush(partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def naming(path: Path, *in_place_of: Path) -> Iterator[None]:
    """Puts `path` into an error that names no file, as a failed write's does, or one of `in_place_of`."""
    try:
        yield
    except OSError as error:
        named = {str(x) for x in (error.filename, error.filename2) if x is not None}
        if error.errno is None or (named and named.isdisjoint(map(str, in_place_of))):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


def flush(path: Path) -> None:
    with naming(path), path.open("r+b") as file:
        os.fsync(file.fileno())
