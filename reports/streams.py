"""Standard output and error that cannot fail, so that a closed pipe or a full log changes no status."""

import contextlib
import io
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

_RUNNER_COMMAND = re.compile(r"(?:^|[\r\n])\s*:(?=:)|##(?=\[|vso\[)")
"""How a line begins that GitHub's or Azure's runner would obey. Much of what is printed is other people's
text."""


class _Lossy:
    """A stream that drops what it cannot write, and gives a CI runner no command."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            self._stream.write(_RUNNER_COMMAND.sub(r"\g<0> ", text))
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()


@contextlib.contextmanager
def lossy(name: str) -> Iterator[None]:
    """In this block, writing to `sys.stdout` or `sys.stderr`, whichever is named, raises no error."""
    stream = getattr(sys, name)
    if stream is None:  # It was closed, as by `2>&-`. No pipe, here or in a worker, may take its descriptor.
        stream = Path(os.devnull).open("w")  # noqa: SIM115
        os.set_inheritable(stream.fileno(), True)
    if isinstance(stream, io.TextIOWrapper):  # A verdict must not be lost to an ASCII locale.
        stream.reconfigure(errors="backslashreplace")
    setattr(sys, name, _Lossy(stream))
    try:
        yield
    finally:
        setattr(sys, name, stream)
        try:
            stream.flush()
        except OSError:  # Python would try again as it exits, and then exit with status 120.
            with contextlib.suppress(OSError):
                stream.close()
