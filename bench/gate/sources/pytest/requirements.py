"""Reads what a project declares that it needs, and chooses from that what its benchmarks need."""

import contextlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from truestep.bench.gate.sources.pytest.config import ini, table, text, toml
from truestep.bench.gate.sources.pytest.outline import Outline

_KINDS = (r"bench|perf|codspeed", r"test", r"dev|default|^$", "")
"""Of groups, by their names. The earlier kind is preferred."""
_NOT_FOR_RUNNING = re.compile(r"doc|lint|typ(e|ing)|mypy|style|format|release|integration|e2e|gpu|cuda|min")
_TOOLS = re.compile(
    r"(pytest-)?(mypy|ruff|flake8|black|pylint|isort|pyright|cov|checkdocs|enabler|sugar|randomly|memray)(-.*)?"
    r"|types-.*|.*-stubs|sphinx.*|mkdocs.*|tox.*|nox|pre-commit.*|twine|build|wheel|pip|codecov|coveralls|coverage"
    r"|ipython|ipdb|jupyter.*|asv|pyperf|check-manifest|bandit|codespell|pytest-benchmark|truestep"
)
_DISTRIBUTIONS = {
    "attr": "attrs",
    "bs4": "beautifulsoup4",
    "bson": "pymongo",
    "cv2": "opencv-python",
    "pil": "pillow",
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    "google": "protobuf",
    "grpc": "grpcio",
    "pkg-resources": "setuptools",
    "factory": "factory-boy",
    "rest-framework": "djangorestframework",
    "crypto": "pycryptodome",
    "git": "gitpython",
    "graphql": "graphql-core",
    "xdist": "pytest-xdist",
}
"""By module, where a distribution's name is not the module's with `py`, `python` or the like added."""
_LOCKS = ("uv.lock", "poetry.lock", "pdm.lock")


def name_of(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


def project_name(folder: Path) -> str | None:
    data = toml(folder / "pyproject.toml")
    stated = [table(data, "project").get("name"), table(data, "tool", "poetry").get("name")]
    stated.append(table(ini(folder / "setup.cfg"), "metadata").get("name"))
    stated += re.findall(r"""\bname\s*=\s*["']([\w.-]+)["']""", text(folder / "setup.py"))
    return next((canonicalize_name(x) for x in stated if isinstance(x, str)), None)


def for_running(folder: Path) -> list[str]:
    """What a project needs that cannot be installed, and runs from its checkout."""
    data = toml(folder / "pyproject.toml")
    stated = [*_strings(table(data, "project").get("dependencies"))]
    stated += _from_poetry(table(data, "tool", "poetry", "dependencies"))
    return sorted(set(_valid(stated or _from_file(folder / "requirements.txt", set()))))


class Declared:
    """The working tree's groups of requirements: extras, dependency groups, tools' environments and files."""

    def __init__(self, outline: Outline, projects: Sequence[PurePath]) -> None:
        self._outline = outline
        self._groups: dict[str, list[str]] = defaultdict(list)
        self._extras: dict[tuple[str, str], list[str]] = {}
        self._projects = {project_name(outline.root / x) for x in projects}
        near = {PurePath(), *projects, *(x for test in outline.tests for x in test.path.parents)}
        for folder in sorted(near):
            self._read_folder(outline.root / folder, "" if folder in projects else folder.name)
        for path in outline.files:
            label = f"{path.parent.name} {path.stem}"
            if path.suffix in (".txt", ".in") and re.search(r"requirements|\breqs?\b", label):
                if path.suffix == ".txt" and path.with_suffix(".in") in outline.files:
                    continue  # It was compiled from that, for one version of Python.
                is_near = path.parent in near or path.parent.parent in near
                self._add(
                    re.sub(r"requirements|\W", "", label) if is_near else "other",
                    _from_file(outline.root / path, set()),
                )
        scripts = [outline.root / x for x in ("noxfile.py", "Makefile", "justfile", "Justfile")]
        for script in (*scripts, *sorted(outline.root.glob(".github/workflows/*"))):
            for line in re.findall(r"(?:pip install|session\.install\()(.*)", text(script)):
                self._add("other", re.findall(r"""(?<![^\s"'])[A-Za-z][\w-]*(?![^\s"'<>=~\[])""", line))

    def _read_folder(self, folder: Path, label: str) -> None:
        data, setup = toml(folder / "pyproject.toml"), ini(folder / "setup.cfg")
        project, tool = project_name(folder) or "", table(data, "tool")
        extras = table(data, "project", "optional-dependencies") | table(setup, "options.extras_require")
        self.add_extras(project, {name: _strings(x) for name, x in extras.items()})
        if label:  # Such as benchmarks/pyproject.toml.
            self._add(label, _strings(table(data, "project").get("dependencies")))
        groups = table(data, "dependency-groups") | table(tool, "pdm", "dev-dependencies")
        for name in groups:
            self._add(name, _included(groups, name, set()))
        for name in table(tool, "poetry", "group"):
            self._add(name, _from_poetry(table(tool, "poetry", "group", name, "dependencies")))
        self._add("dev", _from_poetry(table(tool, "poetry", "dev-dependencies")))
        self._add("dev", (x for y in ("uv", "rye") for x in _strings(table(tool, y).get("dev-dependencies"))))
        self._add("test", _strings(table(setup, "options").get("tests_require")))
        environments = [
            *table(tool, "hatch", "envs").items(),
            *table(toml(folder / "hatch.toml"), "envs").items(),
        ]
        for tox in (table(tool, "tox"), toml(folder / "tox.toml")):
            environments += [("test", table(tox, "env_run_base")), *table(tox, "env").items()]
        for name, section in ini(folder / "tox.ini").items():
            if name.startswith("testenv"):
                environments.append((name.partition(":")[2] or "test", section))
        for name, stated in environments:
            each = table(stated)
            lines = [
                x for key in ("dependencies", "extra-dependencies", "deps") for x in _strings(each.get(key))
            ]
            self._add(name, _from_lines((x.replace("{toxinidir}", ".") for x in lines), folder, set()))
            self._add("other", (x.partition(": ")[2] for x in lines))  # tox's, for some environments.
            named = [x for key in ("extras", "features") for x in _strings(each.get(key))]
            self._add(name, (f"{project}[{x}]" for x in named if project))
        self._add(
            "other", (table(x).get("name", "") for y in _LOCKS for x in toml(folder / y).get("package", ()))
        )

    def add_extras(self, project: str, extras: Mapping[str, Iterable[str]]) -> None:
        for name, requirements in extras.items():
            if (key := (project, canonicalize_name(name))) not in self._extras:
                self._extras[key] = list(_valid(requirements))
                self._add(name, self._extras[key])

    def _add(self, group: str, requirements: Iterable[str]) -> None:
        self._groups[group.lower()] += _valid(requirements)

    def _of_kind(self, kind: str) -> list[str]:
        names = [x for x in self._groups if re.search(kind, x) and not (kind and _NOT_FOR_RUNNING.search(x))]
        names = [x for x in names if self._groups[x]]
        # Of `test`, `test-extra` and `test-all`, the first.
        plain = [x for x in names if re.fullmatch(r"(tests?|testing)+|bench(es|marks?|marking)?", x)]
        waiting, found = [x for name in (kind and plain) or names for x in self._groups[name]], []
        for each in waiting:
            if (name := name_of(each)) not in self._projects:
                found.append(each)
                continue
            for extra in Requirement(each).extras:
                waiting += [
                    x for x in self._extras.get((name, canonicalize_name(extra)), ()) if x not in waiting
                ]
        return list(dict.fromkeys(found))

    def providing(self, modules: Iterable[str]) -> list[str]:
        """For each module, the requirement that is named like it, if there is one."""
        kinds, found = [self._of_kind(kind) for kind in _KINDS], []
        known = self._outline.own_modules | sys.stdlib_module_names | {"pytest_benchmark"}
        for module in sorted(x for x in set(modules) if x.partition(".")[0] not in known):
            name = canonicalize_name(module.partition(".")[0])
            exact = {name, _DISTRIBUTIONS.get(name), canonicalize_name(module)}
            alike = rf"(py|python-|django-)?{re.escape(name)}(-?py(thon)?|\d|-binary)?"
            offers = [[x for x in each if name_of(x) in exact] for each in kinds]
            offers += [[x for x in each if re.fullmatch(alike, name_of(x))] for each in kinds]
            found += next(filter(None, offers), [])
        return found

    def needed(self) -> list[str]:
        """What the benchmark files show that they need."""
        weaves = re.search(r"benchmark(_weave|\.weave|\.patch)\b", self._outline.text)
        return [*self.providing(self._outline.imports), *(["aspectlib"] if weaves else [])]

    def choices(self) -> list[list[str]]:
        """What the benchmarks are likely to need, and then less and less, in case pip cannot install it."""
        bench, test, dev = (self._of_kind(kind) for kind in _KINDS[:3])
        preferred, needed = {*map(name_of, [*bench, *test])}, self.needed()
        plugins = [*bench, *test, *(x for x in dev if name_of(x) not in preferred)]
        plugins = [x for x in plugins if re.match(r"pytest(-|$)", name_of(x))]
        # The project may import an optional dependency only when a benchmark asks for it by name.
        words = {*map(canonicalize_name, re.findall(r"\w+", self._outline.text))}
        optional = [
            x
            for (_, extra), each in self._extras.items()
            for x in each
            if extra in words and extra in name_of(x) and name_of(x) not in self._projects
        ]
        likely = [*bench, *test, *plugins, *optional]
        likely, plugins = (
            [x for x in each if not _TOOLS.fullmatch(name_of(x))] for each in (likely, plugins)
        )
        levels = [[*likely, *needed], [*plugins, *needed], [*map(name_of, [*plugins, *needed])], []]
        distinct = dict.fromkeys(tuple(sorted(set(level))) for level in levels)
        return list(map(list, distinct))


def _strings(value: Any) -> list[str]:
    """Of a list in TOML, or of the lines of a value in an INI file."""
    values = value.splitlines() if isinstance(value, str) else value if isinstance(value, list) else []
    return [x.strip() for x in values if isinstance(x, str) and x.strip()]


def _included(groups: Mapping[str, Any], name: str, seen: set[str]) -> Iterator[str]:
    seen.add(name)
    for each in groups[name] if isinstance(groups.get(name), list) else ():
        if isinstance(each, str):
            yield each
        elif (other := str(table(each).get("include-group"))) not in seen:
            yield from _included(groups, other, seen)


def _from_poetry(dependencies: Mapping[str, Any]) -> Iterator[str]:
    """Versions that depend on the Python, and those that pip cannot read, are left to pip."""
    for name, stated in dependencies.items():
        if name == "python" or {"git", "url", "path"} & {*table(stated)}:
            continue
        version = stated if isinstance(stated, str) else table(stated).get("version", "")
        version = "" if "python" in table(stated) else str(version).strip()
        if caret := re.fullmatch(r"\^((?:0\.)*)(\d+)[\w.]*", version):
            version = f">={version[1:]},<{caret[1]}{int(caret[2]) + 1}"
        version = re.sub(r"^~(\d+\.\d+)([\w.]*)$", r">=\1\2,==\1.*", re.sub(r"^(?=\d)", "==", version))
        extras = ",".join(_strings(table(stated).get("extras")))
        yield next(_valid([f"{name}[{extras}]{version}"]), name)


def _from_file(path: Path, seen: set[Path]) -> Iterator[str]:
    if path.resolve() not in seen:
        seen.add(path.resolve())
        yield from _from_lines(text(path).replace("\\\n", " ").splitlines(), path.parent, seen)


def _from_lines(lines: Iterable[str], folder: Path, seen: set[Path]) -> Iterator[str]:
    for line in (re.sub(r"(^|\s)(#|--hash).*", "", x).strip() for x in lines):
        if included := re.fullmatch(r"(?:-r|--requirement)[\s=]*(.+)", line):
            yield from _from_file(folder / included[1], seen)
        elif (own := re.fullmatch(r"(?:-e\s*)?\.(\[.*\])", line)) and (name := project_name(folder)):
            yield name + own[1]
        else:
            yield line


def _valid(texts: Iterable[str]) -> Iterator[str]:
    """A path is left out: it would lead into the working tree."""
    for each in texts:
        with contextlib.suppress(InvalidRequirement):
            requirement = Requirement(each)
            if not requirement.url or re.match(r"(\w+\+)?(https?|ssh)://", requirement.url):
                yield str(requirement)
