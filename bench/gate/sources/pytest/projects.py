"""Tells which folders of a repository are to be installed for its benchmarks."""

from pathlib import Path, PurePath

from packaging.utils import canonicalize_name

from truestep.bench.gate.sources.pytest import requirements
from truestep.bench.gate.sources.pytest.config import ini, table, toml
from truestep.bench.gate.sources.pytest.outline import TEST_FOLDER, Outline

_METADATA = ("pyproject.toml", "setup.py", "setup.cfg")
_ASIDE = {"doc", "docs", "example", "examples", "scripts", "tools"}


def must_build(folder: Path) -> bool:
    """Whether it says that it is a package. Many an application has a `[project]` that cannot be built."""
    data = toml(folder / "pyproject.toml")
    is_package = table(data, "tool", "poetry").get("package-mode", table(data, "tool", "uv").get("package"))
    return is_package is not False and ("build-system" in data or (folder / "setup.py").is_file())


def has_metadata(folder: Path) -> bool:
    data = toml(folder / "pyproject.toml")
    described = "project" in data or table(data, "tool", "poetry") or "options" in ini(folder / "setup.cfg")
    return must_build(folder) or bool(described)


def find(outline: Outline) -> list[PurePath]:
    """Those that hold the benchmarks, those that the benchmarks import, and those that these depend on. The
    top of the repository stands for a project without metadata."""
    root, offered = outline.root, []
    for folder in sorted({x.parent for x in outline.files if x.name in _METADATA}):
        around = any(x.path.is_relative_to(folder) for x in outline.tests)
        for_tests = any(map(TEST_FOLDER.fullmatch, folder.parts)) and not (root / folder / "src").is_dir()
        in_package = folder.name and (root / folder / "__init__.py").is_file()  # A module called setup.py.
        if not (for_tests or in_package) and (around or not _ASIDE & {*folder.parts}):
            offered += [folder] if has_metadata(root / folder) else []
    named = {requirements.project_name(root / x): x for x in reversed(offered)}
    nearest = (next((x for x in test.path.parents if x in offered), None) for test in outline.tests)
    chosen = list(dict.fromkeys(x for x in nearest if x is not None))
    chosen += [
        x for name in sorted(outline.imports) if (x := named.get(canonicalize_name(name))) and x not in chosen
    ]
    chosen = chosen or (offered if len(offered) == 1 else [PurePath()])
    for folder in chosen:
        needed: list[str] = [*map(requirements.name_of, requirements.for_running(root / folder))]
        needed += map(
            canonicalize_name, table(toml(root / folder / "pyproject.toml"), "tool", "poetry", "dependencies")
        )
        chosen += dict.fromkeys(named[x] for x in needed if x in named and named[x] not in chosen)
    return chosen
