"""Writes output files whole or not at all."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from truestep.impl import files
from truestep.verify.core.errors import CannotRun


def check_writable(*paths: Path) -> None:
    """Refuse now what `write` would refuse later. This makes their folders."""
    for path in paths:
        if [other.resolve() for other in paths].count(path.resolve()) > 1 and not _is_stream(path):
            raise CannotRun(f"Two outputs would both be written to {path}. Choose another file for one.")
        if path.is_dir():
            raise CannotRun(f"Cannot write {path}: it is a folder. Choose another --out or --json.")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not _is_stream(path):
                tempfile.TemporaryFile(dir=path.resolve().parent).close()
        except OSError as error:
            raise _refusal(path, error) from None


def write(path: Path, text: str) -> None:
    """An earlier file stays as it was until the new one is complete."""
    try:
        if _is_stream(path):
            path.write_text(text, encoding="utf-8")
            return
        with files.replacing(path) as partial:
            partial.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise _refusal(path, error) from None


def write_all(renderers: Mapping[Path, Callable[[], str]]) -> None:
    """Write every file that can be written, and then refuse for the first that could not."""
    refusals = []
    for path, render in renderers.items():
        try:
            write(path, render())
        except CannotRun as refusal:
            refusals.append(refusal)
    if len(refusals) > 1:
        raise CannotRun(f"{refusals[0]} In all, {len(refusals)} of {len(renderers)} files were not written.")
    if refusals:
        raise refusals[0]


def _is_stream(path: Path) -> bool:
    """Such as /dev/null or a pipe, which must be written to and never replaced."""
    return path.exists() and not path.is_file()


def _refusal(path: Path, error: OSError) -> CannotRun:
    cause = "a file is in the way of its folder" if isinstance(error, FileExistsError) else error.strerror
    return CannotRun(f"Cannot write {path}: {cause}. Choose another --out or --json.")
