"""Finds and reads `asv.conf.json`, with the gate's own section in it."""

import contextlib
import hashlib
import math
import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import json5
import platformdirs
from asv.config import Config
from asv.plugin_manager import plugin_manager
from asv.util import UserError

from truestep.bench.gate import settings
from truestep.bench.gate.revisions import git
from truestep.impl.spelling import did_you_mean
from truestep.verify.core.errors import CannotRun

NAMES = ("asv.conf.json", "asv.conf.jsonc")
_OF_OTHERS = {
    "vendor",
    "vendored",
    "third_party",
    "extern",
    "external",
    "subprojects",
    "examples",
    "templates",
}
_MOST_BYTES = 1 << 20
_NEEDED = {"project", "env_dir", "benchmark_dir", "results_dir", "html_dir", "pythons", "plugins", "matrix"}
_NEEDED |= {"install_timeout", "default_benchmark_timeout", "include", "exclude"}


def load(given: Path | None, thresholds: Iterable[str]) -> tuple[settings.Settings, Any]:
    """The gate's settings, and asv's. `thresholds` override those of the file."""
    path = given or required()
    _refuse_left_out(path, path.parent)
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError("it is larger than 1 MiB")
        data = json5.loads(path.read_text(encoding="utf-8-sig"))
        if not isinstance(data, dict) or data.pop("version", None) != Config.api_version:
            raise ValueError(f'it is not an object with "version": {Config.api_version}')
        conf = Config.from_json(data)
        for key, usual in vars(Config()).items():
            kind = int | float if isinstance(usual, float) else type(usual)
            if key in _NEEDED and not isinstance(getattr(conf, key), kind):
                raise ValueError(f'"{key}" must be like {json5.dumps(usual)}')
        for key in ("install_timeout", "default_benchmark_timeout"):
            if not 0 < getattr(conf, key) < math.inf:
                raise ValueError(f'"{key}" must be a number of seconds above 0')
        for key in ("build_command", "install_command"):
            commands = getattr(conf, key) or []
            if not isinstance(commands, str | list) or not all(isinstance(x, str) for x in commands):
                raise ValueError(f'"{key}" must be a list of commands')
        check, stated = _own_section(data.get("truestep", {}))
    except (OSError, ValueError, RecursionError, UserError) as error:
        raise CannotRun(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    parsed = settings.thresholds([*stated, *thresholds])
    folder = path.absolute().parent.resolve()
    with contextlib.chdir(folder):
        for plugin in conf.plugins:
            try:
                plugin_manager.import_plugin(plugin)
            except ImportError as error:
                raise CannotRun(f"Cannot load the plugin {plugin} that {path} names: {error}") from None
    suite, envs = ((folder / name).resolve() for name in (conf.benchmark_dir, conf.env_dir))
    _refuse_left_out(suite / "__init__.py", suite)
    timeout, preload = float(conf.install_timeout), conf.launch_method != "spawn"
    return settings.Settings(folder, suite, _store(envs, suite), parsed, check, timeout, preload), conf


def _store(envs: Path, suite: Path) -> Path:
    """Inside the suite, the environments' modules would be taken for benchmark files."""
    if not envs.is_relative_to(suite):
        return envs / "truestep-gate"
    return platformdirs.user_cache_path("truestep") / "gate" / hashlib.sha256(bytes(envs)).hexdigest()[:16]


def find() -> Path | None:
    """The one in this folder or the nearest above it, or else the only one in this repository. One under
    another name counts if there is no other. None if there is none at all."""
    if here := [Path(name) for name in NAMES if Path(name).exists()]:
        return here[0]
    listed = ""
    with contextlib.suppress(CannotRun):  # There may be no repository.
        anywhere = (":(top,glob,icase)**/*asv*conf*", ":(top,glob,icase)**/*asv*.json*")
        listed = git(Path(), "ls-files", "-z", "--cached", "--others", "--exclude-standard", *anywhere)
    paths = sorted({Path(name) for name in listed.split("\0") if name})
    named = [x for x in paths if x.name in NAMES and (x.exists() or _is_left_out(x))]
    if above := [x for x in named if {*x.parent.parts} <= {".."}]:
        return min(above, key=lambda x: len(x.parts))
    found = named or list(filter(_looks_like_one, paths))
    found = [x for x in found if not _OF_OTHERS & {*x.parts}] or found
    if len(found) > 1:
        raise CannotRun(
            f"There are several asv configurations: {', '.join(map(str, found))}. "
            f"Choose one, as with --config {shlex.quote(str(found[0]))}."
        )
    return found[0] if found else None


def required() -> Path:
    if path := find():
        return path
    raise CannotRun("There is no asv.conf.json here or in this repository. Name one with --config.")


def _looks_like_one(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if ".json" in path.name.lower() or path.suffix == ".conf":
            return path.stat().st_size <= _MOST_BYTES and bool(re.search(rb'"repo"\s*:', path.read_bytes()))
    return False


def _is_left_out(path: Path) -> bool:
    """Of a sparse checkout."""
    with contextlib.suppress(CannotRun):
        return any(x.startswith("S ") for x in git(Path(), "ls-files", "-t", "--", str(path)).splitlines())
    return False


def _refuse_left_out(path: Path, folder: Path) -> None:
    if not path.exists() and _is_left_out(path):
        name = shlex.quote(os.path.relpath(folder))
        raise CannotRun(f"This sparse checkout leaves out {name}. Run `git sparse-checkout add {name}`.")


def _own_section(section: Any) -> tuple[list[str], list[str]]:
    kinds = {"check": list, "thresholds": dict}
    if not isinstance(section, dict):
        raise ValueError('"truestep" must be an object')
    for key, value in section.items():
        if key not in kinds:
            raise ValueError(f'"truestep" has no setting {key!r}.{did_you_mean(key, kinds)}')
        if not isinstance(value, kinds[key]):
            raise ValueError(f'"truestep": "{key}" must be {"a list" if key == "check" else "an object"}')
    thresholds = [f"{where}={value}" for where, value in section.get("thresholds", {}).items()]
    return list(map(str, section.get("check", []))), thresholds
