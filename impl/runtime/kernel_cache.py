"""A per-user store of built kernels that survives damage and concurrent writers.

An entry is a folder named for its key. A file in it is named for the digest of the key and its own
bytes, so a cut, altered or misplaced file is seen before the loader maps it (which would crash), and
two writers never need to agree on a second file.
"""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from truestep.impl import files

VARIABLE = "TRUESTEP_CACHE_DIR"


def directory() -> Path:
    """Where kernels are kept."""
    if chosen := os.environ.get(VARIABLE):
        return Path(chosen).expanduser().absolute()
    import platformdirs  # Only here, so that `make gpu-check` runs without it.

    return platformdirs.user_cache_path("truestep").absolute()


def fetch(root: Path, key_parts: Sequence[str], build: Callable[[], bytes]) -> Path:
    """Return an intact file for the key, calling `build` for its bytes if `root` holds none."""
    key = hashlib.sha256("\0".join(key_parts).encode()).hexdigest()[:32]
    if found := _intact_file(root / key):
        return found
    content = build()
    try:
        return _store(root / key, content)
    except OSError as error:
        warnings.warn(
            f"The kernel cache {root} cannot be written ({error.strerror}), so kernels are rebuilt in "
            f"every process. Set {VARIABLE} to a writable folder.",
            stacklevel=2,
        )
        return _store(_scratch() / key, content)


def _file_name(entry: Path, content: bytes) -> str:
    return hashlib.sha256(entry.name.encode() + content).hexdigest()[:32] + ".so"


def _intact_file(entry: Path) -> Path | None:
    with contextlib.suppress(OSError):  # Another user's folder, which cannot be entered, holds nothing.
        for path in entry.glob("*.so"):
            with contextlib.suppress(OSError):
                if path.name == _file_name(entry, path.read_bytes()):
                    return path
    return None


def _store(entry: Path, content: bytes) -> Path:
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if entry.is_file():
        entry.unlink(missing_ok=True)
    entry.mkdir(exist_ok=True)
    path = entry / _file_name(entry, content)
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    with files.replacing(path) as partial:
        partial.write_bytes(content)
    return path


@functools.cache
def _scratch() -> Path:
    path = tempfile.mkdtemp(prefix="truestep-kernels-")
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return Path(path)
