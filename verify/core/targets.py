"""Turns a TARGET into the code that imports it, and finds the optimizers in a module."""

import contextlib
import importlib.util
import inspect
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.utils._device
from torch.optim import Optimizer

from truestep.impl.spelling import did_you_mean
from truestep.verify.core.errors import CannotRun

_RESET_DEFAULTS = "import torch\ntorch.set_default_device(None)\ntorch.set_default_dtype(torch.float32)"
_setting_defaults: set[str] = set()
"""The sources whose import has been seen to change torch's default device or dtype."""


@dataclass(frozen=True)
class Target:
    source: str
    """A module's name or a file's path, as the user gave it."""
    name: str = ""
    """Empty for the module itself."""

    @classmethod
    def parse(cls, text: str) -> "Target":
        source, colon, name = text.rpartition(":")
        target = cls(source, name) if colon and not text.endswith(".py") else cls(text)
        dotted = all(part.isidentifier() for part in target.source.split("."))
        if not (dotted or target.is_file) or (target.source != text and not name.isidentifier()):
            raise CannotRun(f"{text!r} is no target. Write module:Class, path/to/file.py:Class or a module.")
        return target

    def __str__(self) -> str:
        return f"{self.source}:{self.name}" if self.name else self.source

    @property
    def is_file(self) -> bool:
        return self.source.endswith(".py")

    def import_code(self, alias: str) -> str:
        """Code that binds the target to `alias`, wherever it is run from, and leaves torch's defaults."""
        code = self._binding_code(alias)
        return f"{code}\n{_RESET_DEFAULTS}" if self.source in _setting_defaults else code

    def _binding_code(self, alias: str) -> str:
        lines, module = [], self.source
        if self.is_file:
            path = Path(self.source).expanduser().resolve()
            root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
            module = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
            lines = ["sys.dont_write_bytecode = True", f"sys.path.insert(0, {str(root)!r})"]
            if root == path.parent:
                # By location, since a file's name need be neither an identifier nor unique.
                module = re.sub(r"\W", "_", f"{path.stem}_{alias}", flags=re.ASCII)
                return "\n".join(
                    [
                        *lines,
                        f"spec = importlib.util.spec_from_file_location({module!r}, {str(path)!r})",
                        "module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)",
                        "spec.loader.exec_module(module)",
                        f"{alias} = module" + f".{self.name}" * bool(self.name),
                    ]
                )
        elif _is_in_working_directory(module.partition(".")[0]):
            lines = [f"sys.path.append({str(Path.cwd())!r})"]
        if not self.name:
            return "\n".join([*lines, f"{alias} = importlib.import_module({module!r})"])
        return "\n".join(
            [*lines, f"from {module} import {self.name}" + f" as {alias}" * (alias != self.name)]
        )


def _is_in_working_directory(package: str) -> bool:
    return Path(f"{package}.py").is_file() or Path(package).is_dir()


def expand(target: Target) -> list[Target]:
    """The target itself, or every optimizer in it if it is a module. This runs its code."""
    module = load(target)
    if target.name:
        if not callable(getattr(module, target.name, None)):
            names = [x.name for x in _optimizers(module, target.source)] or [
                name for name, value in vars(module).items() if callable(value) and name[0] != "_"
            ]
            raise CannotRun(
                f"{target.source} has no class {target.name!r}.{did_you_mean(target.name, names)}"
            )
        return [target]
    found = _optimizers(module, target.source)
    if not found and hasattr(module, "__path__"):
        for info in pkgutil.walk_packages(module.__path__, f"{module.__name__}.", onerror=lambda name: None):
            if "._" not in info.name:
                try:
                    with _keeping_defaults(info.name):
                        found += _optimizers(importlib.import_module(info.name), info.name, own_only=True)
                except Exception:
                    found.append(Target(info.name))  # To be reported as untested, with the cause.
    if not found:
        raise CannotRun(
            f"{target.source} defines no torch.optim.Optimizer. Name one as {target.source}:Class."
        )
    return found


def _optimizers(module: ModuleType, source: str, *, own_only: bool = False) -> list[Target]:
    """Those that belong to the module's package, each under one name."""
    package = module.__name__.partition(".")[0]
    names: dict[type, str] = {}
    for name, value in sorted(vars(module).items()):
        if not (inspect.isclass(value) and issubclass(value, Optimizer)) or name[0] == "_":
            continue
        belongs = value.__module__ == module.__name__ or (
            not own_only and value.__module__.partition(".")[0] == package
        )
        steps = (value.step is not Optimizer.step or phases(value)) and not inspect.isabstract(value)
        if belongs and steps and (value not in names or name == value.__name__):
            names[value] = name
    return [Target(source, name) for name in names.values()]


def home(module: ModuleType, name: str) -> str:
    """The file that defines what a module calls `name`, and its name there. All its spellings share this."""
    found = getattr(module, name)
    for place in (sys.modules.get(getattr(found, "__module__", "")), module):
        names = sorted(key for key, value in vars(place).items() if value is found) if place else []
        if place and names:
            module, name = place, names[0]
            break
    file = getattr(module, "__file__", None)
    return f"{Path(file).resolve() if file else module.__name__}:{name}"


def phases(cls: object) -> tuple[str, str] | None:
    """The two methods of a step that needs new gradients halfway, as sharpness-aware ones do."""
    pairs = (("first_step", "second_step"), ("ascent_step", "descent_step"))
    return next((pair for pair in pairs if all(hasattr(cls, name) for name in pair)), None)


def load(target: Target) -> ModuleType:
    if target.is_file and not (path := Path(target.source).expanduser()).is_file():
        nearby = [str(file) for file in path.parent.glob("*.py")]
        raise CannotRun(f"There is no file {target.source}.{did_you_mean(target.source, nearby)}")
    namespace: dict[str, Any] = {"sys": sys, "importlib": importlib}
    try:
        with _keeping_defaults(target.source):
            exec(Target(target.source)._binding_code("found"), namespace)
    except BaseException as error:
        if isinstance(error, ModuleNotFoundError) and f"{target.source}.".startswith(f"{error.name}."):
            raise CannotRun(_no_module(str(error.name))) from None
        frames = [x for x in traceback.extract_tb(error.__traceback__)[1:] if not x.filename.startswith("<")]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        place *= not isinstance(error, SyntaxError)
        raise CannotRun(f"Importing {target.source} failed: {type(error).__name__}: {error}{place}") from None
    module: ModuleType = namespace["found"]
    return module


@contextlib.contextmanager
def _keeping_defaults(source: str) -> Iterator[None]:
    """A training script may set these at its top, and they would apply to truestep's own tensors."""

    def defaults() -> tuple[torch.device | None, torch.dtype]:
        # torch.get_default_device would make a tensor there, even if this machine has no such device.
        return torch.utils._device.CURRENT_DEVICE, torch.get_default_dtype()

    device, dtype = defaults()
    try:
        yield
    finally:
        if defaults() != (device, dtype):
            _setting_defaults.add(source)
            torch.set_default_device(device)
            torch.set_default_dtype(dtype)


def _no_module(name: str) -> str:
    parent, _, last = name.rpartition(".")
    if parent and callable(getattr(sys.modules[parent], last, None)):
        return f"There is no module {name}. Did you mean {parent}:{last}?"
    places = getattr(sys.modules[parent], "__path__", []) if parent else [*sys.path, "."]
    names = [f"{parent}.{info.name}".lstrip(".") for info in pkgutil.iter_modules(places)]
    return (
        f"There is no module {name}.{did_you_mean(name, names) or ' Install it, or give the path of a file.'}"
    )
