"""What a project's packaging files say, without running them."""

import configparser
import contextlib
import re
import tomllib
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name


def names(folder: Path) -> set[str]:
    """Those that it may be installed under, normalised."""
    data = _pyproject(folder)
    found = [data.get("project", {}).get("name"), data.get("tool", {}).get("poetry", {}).get("name")]
    with contextlib.suppress(configparser.Error):
        parser = configparser.ConfigParser(interpolation=None)
        parser.read_string(_text(folder / "setup.cfg"))
        found.append(parser.get("metadata", "name"))
    found += re.findall(r"""\bname\s*=\s*["']([\w.-]+)["']""", _text(folder / "setup.py"), re.IGNORECASE)
    return {canonicalize_name(str(name)) for name in found if name}


def is_legacy(folder: Path) -> bool:
    """Whether it has a `setup.py` and does not say what that needs, which is then whatever is installed."""
    return (folder / "setup.py").is_file() and "build-system" not in _pyproject(folder)


def build_requirements(folder: Path) -> list[str]:
    stated = list(map(str, _pyproject(folder).get("build-system", {}).get("requires", [])))
    if (folder / "setup.py").is_file():
        stated += [
            "setuptools<80" if "pkg_resources" in _text(folder / "setup.py") else "setuptools",
            "wheel",
        ]
    return stated


def _pyproject(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(tomllib.TOMLDecodeError):  # The build reports it.
        return tomllib.loads(_text(folder / "pyproject.toml"))
    return {}


def _text(path: Path) -> str:
    return path.read_text("utf-8", errors="replace") if path.is_file() else ""
