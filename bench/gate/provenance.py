"""Shows that the code which a side ran is its revision's, or refuses the run."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from truestep.bench.gate.builds import Build
from truestep.bench.gate.revisions import SIDES, Side
from truestep.verify.core.errors import CannotRun

_ASIDE = set(
    "test tests testing doc docs example examples scripts tools build fixtures vendor vendored third_party "  # noqa: SIM905
    "stubs site-packages bench benchmarks node_modules".split()
)
"""A module in such a folder may have the name of an installed one, and be another."""


class Provenance:
    def __init__(self, builds: Mapping[Side, Build]) -> None:
        self._builds = builds
        self._seen: set[tuple[Side, str]] = set()
        self._found_own: set[Side] = set()
        self._sources: dict[tuple[Side, str], Path] = {}
        self._names: dict[Path, str] = {}
        """What each source has been imported as."""

    @functools.cached_property
    def packages(self) -> list[str]:
        """The names under which the project may be imported."""
        tops = {_top(name) for name, paths in self._modules.items() if any(map(_is_usual, paths))}
        return sorted(x for x in tops - _ASIDE - {"setup", "conftest"} if x.isidentifier())

    @property
    def proven(self) -> bool:
        """Whether each side's Python has found a module of the project in its own build."""
        return len(self._found_own) == len(SIDES)

    def source(self, side: Side, file: str) -> Path | None:
        """The path in the repository of a file that this side has imported, if it is the project's."""
        return self._sources.get((side, file))

    def check(self, side: Side, loaded: Mapping[str, str], importable: Mapping[str, str]) -> None:
        """Each has files by their modules' names. A benchmark that has imported nothing of the project may do
        so in a process of its own, and then what is `importable` counts."""
        self._check(side, loaded)
        if side not in self._found_own:
            self._check(side, importable)

    def _check(self, side: Side, files: Mapping[str, str]) -> None:
        build, shared = self._builds[side], []
        own, suite = (build.prefix.resolve(), build.checkout.resolve()), build.suite.resolve()
        for name, file in files.items():
            if (side, file) in self._seen:
                continue
            self._seen.add((side, file))
            if _top(name) not in self._tops and not self._paths(name):
                continue
            path = Path(file).resolve()
            paths = [
                x for x in self._paths(name) if (x.stem == "__init__") == path.name.startswith("__init__.")
            ]
            if any(path.is_relative_to(folder) for folder in own):
                sources = [self._refuse_stale(side, path, paths)] if paths else []
            elif path.is_relative_to(suite):  # A source may have copied the revision's files into it.
                sources = [x for x in paths if _is_usual(x) and _read(build.checkout / x) == _read(path)]
                sources = [] if build.work_tree and suite.is_relative_to(build.work_tree) else sources
            else:
                sources = []
                shared += (
                    [] if path.is_relative_to(Path(__file__).resolve().parent) else [(name, path, paths)]
                )
            for source in sources[:1]:
                self._sources[side, file], self._names[source] = source, name
                self._found_own.add(side)
        for name, path, paths in shared:
            if self._must_be_own(side, name, path, [x for x in paths if self._names.get(x, name) == name]):
                cure = "Uninstall that copy" if "site-packages" in path.parts else "Keep that off sys.path"
                raise _refusal(
                    f"The {side} imports {name} from {path}", f"{cure}, and have the build install it"
                )

    def check_reached(self, side: Side, files: Iterable[str], folders: Iterable[str]) -> None:
        """A benchmark has run these `files` by their paths, and has started a Python that imports from these
        `folders`. Nothing in which the revisions differ may come from the working tree that way."""
        build = self._builds[side]
        own = [x.resolve() for x in (build.prefix, build.checkout, build.suite)]

        def in_work_tree(paths: Iterable[str]) -> list[Path]:
            tree, found = build.work_tree, (Path(x).resolve() for x in set(paths))
            found = (
                x for x in found if not any(map(x.is_relative_to, own)) and "site-packages" not in x.parts
            )
            return sorted(x.relative_to(tree) for x in found if tree and x.is_relative_to(tree))

        def in_suite(path: Path) -> bool:
            return build.work_tree is not None and (build.work_tree / path).is_relative_to(build.suite)

        reached = [x for x in in_work_tree(files) if x.suffix != ".py" or self._changed([x])]
        # A program that neither revision has was compiled in the working tree.
        reached = [x for x in reached if self._changed([x]) or self._contents(x) == {None}]
        for folder in in_work_tree(folders):
            inside = [x for name, paths in self._modules.items() for x in paths if _root(x, name) == folder]
            inside = [x for x in inside if _is_usual(x.relative_to(folder)) and not in_suite(x)]
            reached += [folder] if self._changed(inside) else []
        for path in reached:
            raise _refusal(
                f"On the {side}, a benchmark runs code from {build.work_tree and build.work_tree / path}",
                "Have it use the installed project, from another folder",
            )

    def _must_be_own(self, side: Side, name: str, path: Path, paths: list[Path]) -> bool:
        """Whether a file that both sides can reach stands in for something in which they may differ."""
        content = _read(path)
        if any(self._changed([x]) and content in self._contents(x) for x in paths if content):
            return True
        top = next(
            (_top(x) for x in _suffixes(name) if set(paths) & set(self._modules.get(x, ()))), _top(name)
        )
        family = [x for each in self._tops.get(top, ()) for x in self._modules[each] if _is_usual(x)]
        is_package = any(x.stem == "__init__" for x in family)
        if not any(map(_is_usual, paths)) and not (is_package and "." in name):
            return False
        if side not in self._found_own or self._changed(family):
            return True
        return path.suffix != ".py" and not (family and self._is_unchanged_project(side, family[0]))

    def _is_unchanged_project(self, side: Side, path: Path) -> bool:
        """Whether it belongs to a project below the repository's top, none of whose files differs."""
        checkouts = [build.checkout for build in self._builds.values()]
        for folder in path.parents[:-1]:
            if any(
                (self._builds[side].checkout / folder / x).exists() for x in ("pyproject.toml", "setup.py")
            ):
                files = {x.relative_to(top) for top in checkouts for x in (top / folder).rglob("*")}
                return not self._changed(files)
        return False

    def _refuse_stale(self, side: Side, path: Path, paths: list[Path]) -> Path:
        """Gives the file's source. A build may rewrite one, as it does to record a version. But then it does
        so after the checkout, and does not arrive at the other revision's."""
        content, checkout = _read(path), self._builds[side].checkout
        paths = sorted(paths, key=lambda x: (not _is_usual(x), len(x.parts)))
        if same := [x for x in paths if _read(checkout / x) == content]:
            return same[0]
        source = paths[0]
        others = [x for x in paths if content and content in self._contents(x)]
        older = (checkout / source).exists() and path.stat().st_ctime < (checkout / source).stat().st_mtime
        if path.suffix == ".py" and (others or (older and "version" not in path.name)):
            raise CannotRun(
                f"The {side} imports {path}, which is not its revision's {source} but another's. Have "
                "the install command replace what is installed, as pip's --force-reinstall does."
            )
        return source

    def _paths(self, name: str) -> list[Path]:
        """In a namespace package, a module's name begins above its files' first `__init__.py`."""
        parts = name.split(".")
        for start, suffix in enumerate(_suffixes(name)):
            found, below = self._modules.get(suffix, []), len(parts) - start
            if found := [x for x in found if _stem(x).parts[-len(parts) : -below] == tuple(parts[:start])]:
                return found
        return []

    def _changed(self, paths: Iterable[Path]) -> bool:
        return any(len(self._contents(path)) > 1 for path in paths)

    def _contents(self, path: Path) -> set[bytes | None]:
        return {_read(build.checkout / path) for build in self._builds.values()}

    @functools.cached_property
    def _tops(self) -> Mapping[str, list[str]]:
        tops = defaultdict(list)
        for name in self._modules:
            tops[_top(name)].append(name)
        return dict(tops)

    @functools.cached_property
    def _modules(self) -> Mapping[str, list[Path]]:
        """The Python files of both revisions, by the names that they would be imported under."""
        modules: dict[str, set[Path]] = defaultdict(set)
        for checkout in (build.checkout for build in self._builds.values()):
            packages: dict[Path, tuple[str, ...]] = {}
            for top, folders, files in os.walk(checkout, followlinks=False):
                folder = Path(top).relative_to(checkout)
                folders[:] = [x for x in folders if not x.startswith(".") and x != "node_modules"]
                above = packages.get(folder.parent, ())
                if folder.name and (above or "__init__.py" in files):
                    packages[folder] = (*above, folder.name)
                for path in (folder / x for x in files if x.endswith(".py")):
                    own = () if path.stem == "__init__" else (path.stem,)
                    modules[".".join((*packages.get(folder, ()), *own))].add(path)
        return {name: sorted(paths) for name, paths in modules.items() if name}


def _refusal(what: str, cure: str) -> CannotRun:
    return CannotRun(f"{what}, and not from its own build, so both sides would run the same code. {cure}.")


def _root(path: Path, name: str) -> Path:
    """The folder from which it is imported under this name."""
    return _stem(path).parents[name.count(".")]


def _top(name: str) -> str:
    return name.partition(".")[0]


def _suffixes(name: str) -> list[str]:
    return [name.split(".", start)[-1] for start in range(name.count(".") + 1)]


def _stem(path: Path) -> Path:
    return path.parent if path.stem == "__init__" else path.with_suffix("")


def _is_usual(path: Path) -> bool:
    return not _ASIDE & {*path.parts[:-1]}


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None
