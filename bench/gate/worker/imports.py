"""Where a worker's modules come from."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shlex
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

_SOURCES: set[str] = set()
"""The files that have been loaded, also those that are not in `sys.modules`."""


class _CheckoutFirst:
    """Searches a revision's checkout in place of the same folder of the working tree."""

    def __init__(self, tree: Path, checkout: Path, suite: Path) -> None:
        self._tree, self._checkout, self._suite = tree, checkout, suite
        self._twins: dict[str, str] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if path is not None:  # A submodule comes from where its package did.
            return None
        given = list(map(str, sys.path))
        if (entries := [self._twin(x) for x in given]) == given:
            return None
        if (spec := PathFinder.find_spec(name, entries, target)) is None:
            passed_over = PathFinder.find_spec(name, [x for x in given if x not in entries], target)
            if passed_over and passed_over.origin:
                raise ModuleNotFoundError(f"No module named {name!r} in this revision", name=name)
        return spec

    def _twin(self, entry: str) -> str:
        if entry not in self._twins:
            folder = Path(entry).resolve()
            around = (folder, *folder.parents)
            inside = self._tree in around and self._suite not in around
            twins = [self._checkout / folder.relative_to(self._tree)] if inside else []
            self._twins[entry] = next((str(x) for x in twins if x.is_dir()), entry)
        return self._twins[entry]


def prefer_checkout(tree: Path, checkout: Path, suite: Path) -> None:
    """Benchmarks often put their own repository on `sys.path`. They then get this revision's copy of it."""
    finders: list[Any] = sys.meta_path
    finders.insert(finders.index(PathFinder), _CheckoutFirst(tree, checkout, suite))


def keep_bytecode(folder: str) -> None:
    """A module that was installed without bytecode is compiled once in a run, and not in every round."""
    get_code = SourceFileLoader.get_code

    def cached(loader: SourceFileLoader, name: str) -> Any:
        _SOURCES.add(loader.path)
        if os.access(importlib.util.cache_from_source(loader.path), os.R_OK):
            return get_code(loader, name)
        before = sys.pycache_prefix, sys.dont_write_bytecode
        sys.pycache_prefix, sys.dont_write_bytecode = folder, False
        try:
            return get_code(loader, name)
        finally:
            sys.pycache_prefix, sys.dont_write_bytecode = before

    SourceFileLoader.get_code = cached  # type: ignore[assignment]


class Reach:
    """Notes the code that this process runs from now on by its path, itself or in another process."""

    def __init__(self) -> None:
        self._files: set[str] = set()
        self._folders: set[str] = set()
        sys.addaudithook(self._note)

    def found(self) -> dict[str, list[str]]:
        files = {*self._files, *_SOURCES} - {*loaded().values()}
        return {"files": [x for x in files if Path(x).is_file()], "folders": list(self._folders)}

    def _note(self, event: str, arguments: Any) -> None:
        if event not in ("exec", "subprocess.Popen", "os.system", "ctypes.dlopen"):
            return
        with contextlib.suppress(Exception):
            if event == "exec":
                self._files.add(str(Path(arguments[0].co_filename).absolute()))
            elif event == "ctypes.dlopen":
                self._files.add(os.fsdecode(arguments[0]))
            elif event == "os.system":
                self._note_command(["sh", "-c", arguments[0]], None, None)
            else:
                self._note_command(*arguments[1:])

    def _note_command(self, command: Any, folder: Any, variables: Any) -> None:
        words = list(
            map(os.fsdecode, [command] if isinstance(command, (str, bytes, os.PathLike)) else command)
        )
        words = shlex.split(words[2]) if words[0].endswith("sh") and words[1:2] == ["-c"] else words
        here = Path(os.fsdecode(folder or ".")).absolute()
        if os.sep in words[0] and not Path(words[0]).name.startswith("python"):
            self._files.add(str(here / words[0]))
        if Path(words[0]).name.startswith("python"):
            first = next((x for x in words[1:] if x in ("-m", "-c") or x.endswith(".py")), "-c")
            self._folders.add(str((here / first).parent))
            self._files.add(str(here / first))
            listed = (variables or os.environ).get("PYTHONPATH", "").split(os.pathsep)
            self._folders.update(str(here / x) for x in listed if x)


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
