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
    """Searches a revision's checkout before the same folder of the working tree."""

    def __init__(self, tree: Path, checkout: Path, suite: Path) -> None:
        self._tree, self._checkout, self._suite = tree, checkout, suite
        self._twins: dict[str, list[str]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if path is not None:  # A submodule comes from where its package did.
            return None
        entries = [x for entry in map(str, sys.path) for x in (*self._twin(entry), entry)]
        return PathFinder.find_spec(name, entries, target) if len(entries) > len(sys.path) else None

    def _twin(self, entry: str) -> list[str]:
        if entry not in self._twins:
            folder = Path(entry).resolve()
            around = (folder, *folder.parents)
            inside = self._tree in around and self._suite not in around
            twins = [self._checkout / folder.relative_to(self._tree)] if inside else []
            self._twins[entry] = [str(x) for x in twins if x.is_dir()]
        return self._twins[entry]


def prefer_checkout(tree: Path, checkout: Path, suite: Path) -> None:
    """Benchmarks often put their own repository on `sys.path`. They then get this revision's copy of it."""
    finders: list[Any] = sys.meta_path
    finders.insert(finders.index(PathFinder), _CheckoutFirst(tree, checkout, suite))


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
