"""Reads `[tool.truestep]`, and the options that a project gives pytest."""

import configparser
import contextlib
import hashlib
import re
import shlex
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from truestep.bench.gate import settings
from truestep.impl.runtime import kernel_cache
from truestep.impl.spelling import did_you_mean
from truestep.verify.core.errors import CannotRun

PYTEST_FILES = (
    *("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg"),
)
"""In pytest's order of precedence."""
_LISTS = ("check", "requirements", "pytest-args")
_IMPORT_SECONDS, _TIMEOUT = 600.0, 300.0
_HARMFUL = re.compile(
    r"-[cdfkmnsxW].*|--(benchmark|codspeed|cov|no-cov|doctest|strict|typeguard|jaxtyping|beartype|memray|profile"
    r"|numprocesses|dist|tx|looponfail|forked|timeout|pythonwarnings|ignore|deselect|pdb|trace|junit|html|capture"
    r"|assert|basetemp|rootdir|confcutdir|config-file|pyargs|co$|collect-?only|setup-(only|plan)|exitfirst|maxfail"
    r"|lf|last-failed|sw|stepwise|testmon|count|cache-show|debug|mypy|flake8|ruff|black|pylint|blockage).*"
)
"""Options that choose other tests, run them elsewhere, instrument them or only write reports."""


@dataclass(frozen=True)
class Config:
    settings: settings.Settings
    shared: Path
    """For the environments that any project may use."""
    requirements: Sequence[str]
    pytest_args: Sequence[str]
    timeout: float
    """Seconds for a test's setup, and for each of its calls."""


def load(tree: Path, given: Path | None, thresholds: Iterable[str]) -> Config:
    """`thresholds` override those of the file."""
    if given and not given.is_file():
        raise CannotRun(f"Cannot read {given}: there is no such file.")
    folders = (x for x in given.resolve().parents if x.is_relative_to(tree)) if given else [tree]
    path = next((x / "pyproject.toml" for x in folders if (x / "pyproject.toml").is_file()), None)
    try:
        data = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path else {}
        section = _checked(table(data, "tool").get("truestep", {}))
    except (OSError, ValueError, RecursionError) as error:
        raise CannotRun(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    stated = [f"{where}={value}" for where, value in section.get("thresholds", {}).items()]
    shared = kernel_cache.directory() / "gate"
    store = shared / f"{tree.name[:40]}-{hashlib.sha256(bytes(tree)).hexdigest()[:12]}"
    parsed, check = settings.thresholds([*stated, *thresholds]), section.get("check", [])
    check = [x.replace("{project}", str(store / "head" / "suite")) for x in check]
    return Config(
        settings.Settings(tree, tree, store, parsed, check, _IMPORT_SECONDS, preload=True),
        shared,
        section.get("requirements", []),
        section.get("pytest-args", []),
        float(section.get("timeout", _TIMEOUT)),
    )


def _checked(section: Any) -> dict[str, Any]:
    if not isinstance(section, dict):
        raise ValueError("[tool.truestep] must be a table")
    known = (*_LISTS, "thresholds", "timeout")
    for key, value in section.items():
        if key not in known:
            raise ValueError(f"[tool.truestep] has no setting {key!r}.{did_you_mean(key, known)}")
        if key in _LISTS and not (isinstance(value, list) and all(isinstance(x, str) for x in value)):
            raise ValueError(f"{key} in [tool.truestep] must be a list of strings")
        if key == "thresholds" and not isinstance(value, dict):
            raise ValueError("thresholds in [tool.truestep] must be a table, such as { test_parse = 10 }")
        if key == "timeout" and not (type(value) in (int, float) and 0 < value < float("inf")):
            raise ValueError("timeout in [tool.truestep] must be a number of seconds above 0")
    for each in section.get("requirements", []):
        try:
            Requirement(each)
        except InvalidRequirement:
            raise ValueError(f"{each!r} in [tool.truestep] is not a requirement, such as numpy>=2") from None
    return section


def text(path: Path) -> str:
    """What cannot be read is left for pip or pytest to report."""
    with contextlib.suppress(OSError):
        return path.read_text(encoding="utf-8-sig", errors="replace")
    return ""


def toml(path: Path) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        return tomllib.loads(text(path))
    return {}


def ini(path: Path) -> dict[str, dict[str, str]]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    with contextlib.suppress(configparser.Error):
        parser.read_string(text(path))
    return {name: dict(parser[name]) for name in parser.sections()}


def table(data: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}


def pytest_section(path: Path) -> dict[str, Any] | None:
    """None if pytest would not take this file for its configuration."""
    if path.name == "pyproject.toml":
        found = table(toml(path), "tool", "pytest")
        return table(found, "ini_options") if "ini_options" in found else found or None
    if path.suffix == ".toml":
        return table(toml(path), "pytest") if path.is_file() else None
    section = ini(path).get("tool:pytest" if path.suffix == ".cfg" else "pytest")
    return {} if section is None and "pytest" in path.name and path.is_file() else section


def words(value: Any) -> list[str]:
    """Of a setting that is a list in TOML, and like a command line otherwise."""
    if isinstance(value, list):
        return list(map(str, value))
    with contextlib.suppress(ValueError):
        return shlex.split(value) if isinstance(value, str) else []
    return []


def grouped(arguments: Iterable[str]) -> list[list[str]]:
    """Each option with the words that follow it."""
    options: list[list[str]] = []
    for word in arguments:
        if re.fullmatch(r"-p\S+", word):
            options.append(["-p", word[2:]])
        elif word.startswith("-"):
            options.append([word])
        elif options and not (options[-1][0] == "-p" and options[-1][1:]):
            options[-1].append(word)
    return options


def kept_options(addopts: Any) -> list[list[str]]:
    return [
        option
        for option in grouped(words(addopts))
        if not _HARMFUL.fullmatch(option[0])
        and not (option[0] == "-p" and re.fullmatch(r"(no:)?(pytest.)?benchmark(\.plugin)?", option[-1]))
    ]
