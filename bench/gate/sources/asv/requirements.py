"""Turns the requirements of a matrix or of a conda environment file into pip's, and installs them."""

import contextlib
import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from truestep.bench.gate import builds, virtualenvs
from truestep.bench.gate.virtualenvs import CommandFailed, Virtualenv
from truestep.verify.core.errors import CannotRun

_ON_PYPI = {
    "pytorch": "torch",
    "pytorch-cpu": "torch",
    "pytorch-gpu": "torch",
    "pytables": "tables",
    "matplotlib-base": "matplotlib",
    "seaborn-base": "seaborn",
    "geopandas-base": "geopandas",
    "dask-core": "dask",
    "pyarrow-core": "pyarrow",
    "opencv": "opencv-python",
    "py-opencv": "opencv-python",
    "py-xgboost": "xgboost",
    "msgpack-python": "msgpack",
    "pyqt": "PyQt5",
    "python-blosc": "blosc",
    "python-build": "build",
    "python-duckdb": "duckdb",
    "python-graphviz": "graphviz",
    "python-xxhash": "xxhash",
}
_NOT_PYTHON = re.compile(
    r"_.*|python(.abi)?|pip|conda.*|(lib|micro)?mamba.*|.*compilers?|(gcc|gxx|gfortran|clang|llvm)([_-].*)?|make"
    r"|pkg-?config|git|rust|nodejs|pandoc|graphviz|ffmpeg|(no)?mkl|(lib)?(open|c)?blas|(lib)?lapack|hdf[45]"
    r"|(lib)?boost.*|eigen|fftw|gsl|geos|proj|mpich|openmpi|openssl|zlib|bzip2|xz|tk|sqlite|readline|ncurses"
    r"|ca-certificates|cpuonly|cuda(toolkit|-version)|pytorch-cuda|lib(gcc|gomp|stdcxx|gfortran|ffi|netcdf|gdal).*"
)
"""conda's names for programs and C libraries. PyPI may have something else under such a name."""
_SHORTFALL = "shortfall.json"


def from_matrix(stated: Mapping[str, str], *, conda: bool) -> list[str]:
    """Each is a requirement, or else pip's arguments as in a shell."""
    found = []
    for key, value in stated.items():
        name, value = key.removeprefix("pip+"), value.strip()
        if conda and name == key:
            found += _from_conda(f"{name}{'=' * value[:1].isdigit()}{value}")
        elif "://" in value and not value.startswith(("-", "@")):
            found.append(value)
        else:
            found.append(f"{name}=={value}" if value[:1].isdigit() else f"{name} {value}".strip())
    return found


def from_environment_file(conf: Any) -> list[str]:
    """The file that asv would give conda. A folder in it is the project, which each side installs itself."""
    path = Path(conf.conda_environment_file or "environment.yml")
    if conf.conda_environment_file == "IGNORE" or not path.is_file():
        return []
    found = []
    try:
        for entry in yaml.safe_load(path.read_text("utf-8")).get("dependencies") or []:
            if not isinstance(entry, dict):
                found += _from_conda(str(entry))
                continue
            for line in map(str, entry.get("pip") or []):
                if file := re.fullmatch(r"(?:-r|--requirement)\s*(?:file:)?(.*)", line):
                    found.append(shlex.join(["-r", str(path.parent / file[1])]))
                elif not re.match(r"(-e\s*|--editable\s*)?(file:)?\.", line):
                    found.append(line)
    except (OSError, ValueError, AttributeError, yaml.YAMLError) as error:
        raise CannotRun(f"Cannot read {path}: {error}") from None
    return found


def _from_conda(text: str) -> list[str]:
    """Such as `conda-forge::numpy=1.26=py312_0`, where 1.26 means any 1.26.x."""
    found = re.match(r"([\w.-]+)\s*([<>=!~]*)\s*([^\s|\[]*)", text.rpartition("::")[2].strip())
    if not found or _NOT_PYTHON.fullmatch(name := found[1].lower()):
        return []
    name, relation, version = _ON_PYPI.get(name, name), found[2], found[3]
    if relation in ("", "=", "=="):
        version = version.partition("=")[0].rstrip(".*")
        return [f"{name}=={version}.*" if version else name]
    return [f"{name}{relation}{version}"]


def parsed(text: str) -> Requirement | None:
    """None for a path, an address, or anything with an option."""
    with contextlib.suppress(InvalidRequirement):
        return Requirement(text)
    return None


def unmet(wanted: Iterable[str], packages: Sequence[str], *, any_version: bool = False) -> list[str]:
    have = virtualenvs.versions(packages)

    def is_met(each: Requirement | None) -> bool:
        if each is None or each.url or each.extras or (name := canonicalize_name(each.name)) not in have:
            return False
        return any_version or each.specifier.contains(have[name], prereleases=True)

    return [text for text in wanted if not is_met(parsed(text))]


def install(env: Virtualenv, needed: Sequence[str], optional: Sequence[str] = ()) -> None:
    """All at once if that works, or else one by one as asv does. An `optional` one may lose its version or be
    left out, and `shortfall` then tells. One that fails for want of a network or of disk space is no such."""
    plain = [x for x in (*needed, *optional) if parsed(x)]
    # A package with options comes first, since those may say where its dependents are to get it from.
    left, notes = [x for x in (*needed, *optional) if not parsed(x)], []
    options = ["--prefer-binary"] if optional else []

    def attempt(arguments: Sequence[str], *, must: bool) -> bool:
        try:
            env.install(*options, *arguments)
        except CommandFailed as error:
            if must or builds.is_the_machines_fault(str(error)):
                raise
            return False
        return True

    for text in left:
        if not attempt(shlex.split(text), must=text in needed):
            notes.append(f"pip cannot install {text}, so that was left out.")
    if plain and not attempt(plain, must=len(plain) == 1 and not optional):
        for text in plain:
            if not attempt([text], must=text in needed):
                name = Requirement(text).name
                other = name != text and attempt([name], must=False)
                instead = "another version was used" if other else "that was left out"
                notes.append(f"pip cannot install {text}, so {instead}.")
    (env.prefix / _SHORTFALL).write_text(json.dumps(notes))


def shortfall(env: Virtualenv) -> list[str]:
    path = env.prefix / _SHORTFALL
    return list(json.loads(path.read_text())) if path.exists() else []
