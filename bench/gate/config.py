"""Finds and reads `asv.conf.json`, with the gate's own section in it."""

import contextlib
import math
import re
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import json5
from asv.config import Config
from asv.plugin_manager import plugin_manager
from asv.util import UserError

from truestep.impl.spelling import did_you_mean
from truestep.verify.core.errors import CannotRun

NAMES = ("asv.conf.json", "asv.conf.jsonc")
DEFAULT_PERCENT = 5.0
_MOST_BYTES = 1 << 20
_NEEDED = {"project", "env_dir", "benchmark_dir", "results_dir", "html_dir", "pythons", "plugins", "matrix"}
_NEEDED |= {"install_timeout", "default_benchmark_timeout"}


@dataclass(frozen=True)
class Project:
    folder: Path
    """Where the configuration lies. asv takes its paths from the working directory, so work here."""
    conf: Any
    thresholds: Sequence[tuple[re.Pattern[str], float]]
    check: Sequence[str]
    """Arguments for the head's Python, which exits 1 if the head is wrong."""

    @property
    def suite(self) -> Path:
        return (self.folder / str(self.conf.benchmark_dir)).resolve()

    @property
    def store(self) -> Path:
        """What the gate keeps between runs."""
        return (self.folder / str(self.conf.env_dir)).resolve() / "truestep-gate"

    def threshold(self, case: str) -> float:
        """As a share. The last pattern that matches counts."""
        found = [percent for pattern, percent in self.thresholds if matches(pattern, case)]
        return (found or [DEFAULT_PERCENT])[-1] / 100


def load(given: Path | None, thresholds: Iterable[str]) -> Project:
    """`thresholds` are `PCT` or `PATTERN=PCT`. One with a pattern overrides one without."""
    path = given or _find()
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError("it is larger than 1 MiB")
        data = json5.loads(path.read_text(encoding="utf-8-sig"))
        if not isinstance(data, dict) or data.pop("version", None) != Config.api_version:
            raise ValueError(f'it is no object with "version": {Config.api_version}')
        conf = Config.from_json(data)
        for key, usual in vars(Config()).items():
            kind = int | float if isinstance(usual, float) else type(usual)
            if key in _NEEDED and not isinstance(getattr(conf, key), kind):
                raise ValueError(f'"{key}" must be like {json5.dumps(usual)}')
        check, stated = _own_section(data.get("truestep", {}))
    except (OSError, ValueError, RecursionError, UserError) as error:
        raise CannotRun(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    stated += [text.rpartition("=")[::2] for text in thresholds]
    parsed = [(pattern(where), _percent(value)) for where, value in sorted(stated, key=lambda x: bool(x[0]))]
    folder = path.absolute().parent.resolve()
    with contextlib.chdir(folder):
        for plugin in conf.plugins:
            try:
                plugin_manager.import_plugin(plugin)
            except ImportError as error:
                raise CannotRun(f"Cannot load the plugin {plugin} that {path} names: {error}") from None
    return Project(folder, conf, parsed, check)


def pattern(text: str) -> re.Pattern[str]:
    """What is no regular expression is taken as it stands."""
    try:
        return re.compile(text)
    except re.error:
        return re.compile(re.escape(text))


def matches(wanted: re.Pattern[str], case: str) -> bool:
    """A name that is pasted whole matches too, although its brackets mean something else in a pattern."""
    return wanted.pattern == case or wanted.search(case) is not None


def _find() -> Path:
    """Here, or else the only one in this repository."""
    if here := [Path(name) for name in NAMES if Path(name).exists()]:
        return here[0]
    listed = ""
    with contextlib.suppress(OSError):
        command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        command += [f":(top,glob)**/{name}" for name in NAMES]
        listed = subprocess.run(command, capture_output=True, text=True, errors="surrogateescape").stdout
    found = sorted(set(filter(None, listed.split("\0"))))
    if len(found) > 1:
        raise CannotRun(f"There are several asv configurations: {', '.join(found)}. Choose with --config.")
    if not found:
        raise CannotRun("There is no asv.conf.json here or in this repository. Name one with --config.")
    return Path(found[0])


def _own_section(section: Any) -> tuple[list[str], list[tuple[str, str]]]:
    kinds = {"check": list, "thresholds": dict}
    if not isinstance(section, dict):
        raise ValueError('"truestep" must be an object')
    for key, value in section.items():
        if key not in kinds:
            raise ValueError(f'"truestep" has no setting {key!r}.{did_you_mean(key, kinds)}')
        if not isinstance(value, kinds[key]):
            raise ValueError(f'"truestep": "{key}" must be {"a list" if key == "check" else "an object"}')
    thresholds = [(where, str(value)) for where, value in section.get("thresholds", {}).items()]
    return list(map(str, section.get("check", []))), thresholds


def _percent(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (value := float(text.strip().removesuffix("%"))) < math.inf:
            return value
    raise CannotRun(f"The threshold {text!r} is no percentage above 0, such as 5 or 2.5.")
