"""Finds and reads `asv.conf.json`, with the gate's own section in it."""

import contextlib
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import json5
from asv.config import Config
from asv.plugin_manager import plugin_manager
from asv.util import UserError

from truestep.bench.gate import settings
from truestep.bench.gate.revisions import git
from truestep.impl.spelling import did_you_mean
from truestep.verify.core.errors import CannotRun

NAMES = ("asv.conf.json", "asv.conf.jsonc")
_MOST_BYTES = 1 << 20
_NEEDED = {"project", "env_dir", "benchmark_dir", "results_dir", "html_dir", "pythons", "plugins", "matrix"}
_NEEDED |= {"install_timeout", "default_benchmark_timeout"}


def load(given: Path | None, thresholds: Iterable[str]) -> tuple[settings.Settings, Any]:
    """The gate's settings, and asv's. `thresholds` override those of the file."""
    path = given or _find()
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
    timeout, preload = float(conf.install_timeout), conf.launch_method != "spawn"
    return settings.Settings(folder, suite, envs / "truestep-gate", parsed, check, timeout, preload), conf


def _find() -> Path:
    """Here, or else the only one in this repository."""
    if here := [Path(name) for name in NAMES if Path(name).exists()]:
        return here[0]
    listed = ""
    with contextlib.suppress(CannotRun):  # There may be no repository.
        anywhere = (f":(top,glob)**/{name}" for name in NAMES)
        listed = git(Path(), "ls-files", "-z", "--cached", "--others", "--exclude-standard", *anywhere)
    found = sorted(set(filter(None, listed.split("\0"))))
    if len(found) > 1:
        raise CannotRun(f"There are several asv configurations: {', '.join(found)}. Choose with --config.")
    if not found:
        raise CannotRun("There is no asv.conf.json here or in this repository. Name one with --config.")
    return Path(found[0])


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
