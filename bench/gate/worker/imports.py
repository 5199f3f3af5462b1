"""Where a worker's modules come from."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any


class _CheckoutFirst:
    """Finds a module in a revision's checkout, or else in the same folder of the working tree."""

    def __init__(self, folders: list[Path]) -> None:
        self._finders = [_finder(str(folder)) for folder in folders]

    def find_spec(self, name: str, target: Any = None) -> Any:
        return next(filter(None, (x.find_spec(name, target) for x in self._finders)), None)

    def invalidate_caches(self) -> None:
        for finder in self._finders:
            finder.invalidate_caches()


def _finder(folder: str) -> Any:
    return next(x for x in reversed(sys.path_hooks) if "FileFinder" in x.__qualname__)(folder)


def prefer_checkout(tree: Path, checkout: Path, suite: Path) -> None:
    """Benchmarks often put their own repository on `sys.path`. They then get this revision's copy of it."""

    def hook(entry: str) -> _CheckoutFirst:
        folder = Path(entry).resolve()
        if entry in sys.path and tree in (folder, *folder.parents) and suite not in (folder, *folder.parents):
            twin = checkout / folder.relative_to(tree)
            if folder.is_dir() and twin.is_dir():
                return _CheckoutFirst([twin, folder])
        raise ImportError(entry)

    sys.path_hooks.insert(0, hook)
    PathFinder.invalidate_caches()
    sys.path_importer_cache.clear()


def keep_bytecode(folder: str) -> None:
    """A module that was installed without bytecode is compiled once in a run, and not in every round."""
    get_code = SourceFileLoader.get_code

    def cached(loader: SourceFileLoader, name: str) -> Any:
        if os.access(importlib.util.cache_from_source(loader.path), os.R_OK):
            return get_code(loader, name)
        before = sys.pycache_prefix, sys.dont_write_bytecode
        sys.pycache_prefix, sys.dont_write_bytecode = folder, False
        try:
            return get_code(loader, name)
        finally:
            sys.pycache_prefix, sys.dont_write_bytecode = before

    SourceFileLoader.get_code = cached  # type: ignore[assignment]


def loaded() -> dict[str, str]:
    """The file of each module that has been imported, but for the standard library's."""
    standard, files = f"{Path(os.__file__).parent}{os.sep}", {}
    for name, module in list(sys.modules.items()):
        with contextlib.suppress(AttributeError, TypeError):  # Without waking a module that loads lazily.
            file = object.__getattribute__(module, "__dict__").get("__file__")
            if isinstance(file, str) and ("-packages" in file or not file.startswith(standard)):
                files[name] = file
    return files


def importable(names: list[str]) -> dict[str, str]:
    """The file that each of these top-level modules would come from."""
    specs = {}
    for name in names:
        with contextlib.suppress(ImportError, ValueError):
            specs[name] = importlib.util.find_spec(name)
    standard = Path(os.__file__).parent
    files = {name: str(spec.origin) for name, spec in specs.items() if spec and spec.has_location}
    return {name: x for name, x in files.items() if standard not in Path(x).parents or "-packages" in x}
