"""Reads a repository's source without running it, to tell which files may have a benchmark."""

import ast
import contextlib
import fnmatch
import functools
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from truestep.bench.gate.revisions import git
from truestep.bench.gate.settings import matches
from truestep.bench.gate.sources.pytest import config
from truestep.impl.spelling import did_you_mean
from truestep.verify.core.errors import CannotRun

_FIXTURES = frozenset({"benchmark", "benchmark_weave", "codspeed_benchmark"})
_FOREIGN = re.compile(r"\..*|site-packages|node_modules|_?vendor(ed)?|third_party|.*\{\{.*")
_TEST_FILE = re.compile(
    r"tests?([_-].*)?|.*_tests?|.*bench.*|(.*[_-])?(perf|performance|speed)([_-].*)?", re.I
)
TEST_FOLDER = re.compile(
    r"(\w*[_-])?(tests?|bench(es|marks?|marking)?)|(tests?|bench(marks?)?)[_-]\w+|testing|testsuite|perf(ormance)?",
    re.I,
)
_BENCH_FOLDER = re.compile(r"bench(es|marks?|marking)?", re.I)
_DECLARES = re.compile(r"(.*/)?(pyproject\.toml|setup\.(py|cfg)|tox\.ini)|.*requirements.*\.(txt|in)")
_MAKES_NAMES = re.compile(r"\b(globals|locals|exec|setattr)\(|import \*")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class TestFile:
    path: PurePath
    """From the top of the repository."""
    config: PurePath | None
    """pytest's nearest configuration."""
    names: Sequence[str]
    """Its tests' node IDs, without parameters."""
    open_ended: bool
    """Whether it may have tests under other names."""
    ids: str | None
    """Text that has all its parameters' IDs, unless they are computed."""
    by_name: bool
    """Whether its name or folder shows that it is not the project's own code."""


class _Source:
    def __init__(self, path: PurePath, text: str) -> None:
        self.path, self.text = path, text

    @functools.cached_property
    def tree(self) -> ast.Module | None:
        with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(self.text)
        return None

    @functools.cached_property
    def functions(self) -> list[_Function]:
        return [x for x in ast.walk(self.tree) if isinstance(x, _Function)] if self.tree else []

    def mentions(self, names: Iterable[str]) -> bool:
        return any(name in self.text for name in names)


class Outline:
    def __init__(self, root: Path, given: PurePath | None = None) -> None:
        """`given` is the configuration that the user has named. Only what is below its folder counts, if that
        has a benchmark."""
        self.root = root
        listed = git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
        paths = map(PurePath, sorted(set(filter(None, listed))))
        self.files = [x for x in paths if not any(map(_FOREIGN.fullmatch, x.parts[:-1]))]
        self.given = given
        self.sections: dict[PurePath, dict[str, Any]] = {}
        self._configs: dict[PurePath, PurePath | None] = {}
        self._sources = [_Source(x, config.text(root / x)) for x in self.files if x.suffix == ".py"]
        declaring = (x for x in self.files if _DECLARES.fullmatch(str(x)))
        self.times_marked = any("codspeed" in config.text(root / x) for x in declaring)
        """Whether the `benchmark` mark alone has a whole test timed, as with CodSpeed."""
        self.tests = list(self._tests())
        if given:
            below = [x for x in self.tests if (root / x.path).is_relative_to(root / given.parent)]
            self.tests = below or self.tests

    def _config(self, folder: PurePath) -> PurePath | None:
        if folder not in self._configs:
            named = [self.given] if self.given and self.given.parent == folder else []
            for path in (*named, *(folder / name for name in config.PYTEST_FILES)):
                if (section := config.pytest_section(self.root / path)) is not None:
                    self.sections[path], self._configs[folder] = section, path
                    break
            else:
                self._configs[folder] = self._config(folder.parent) if folder.name else None
        return self._configs[folder]

    def _setting(self, source: _Source, name: str) -> list[str]:
        path = self._config(source.path.parent)
        return config.words(self.sections[path].get(name)) if path else []

    def _tests(self) -> Iterator[TestFile]:
        fixtures, everywhere = self._fixtures()
        users = [x for x in self._sources if x.mentions(fixtures) and self._uses(x, fixtures)]
        # A class may inherit its tests, and a module may import them.
        lent = {
            node.name: x
            for x in users
            for node in (x.tree.body if x.tree else ())
            if isinstance(node, ast.ClassDef | _Function) and _names_any(node, fixtures)
        }
        for source in self._sources:
            path = source.path
            by_name = bool(_TEST_FILE.fullmatch(path.stem) or any(map(_BENCH_FOLDER.fullmatch, path.parts)))
            patterns = [x for x in self._setting(source, "python_files") if path.match(x)]
            by_name |= any(x != "*.py" for x in patterns)
            if path.name in ("conftest.py", "__init__.py") or not (by_name or patterns):
                continue
            borrows = _borrows(source, lent)
            autouse = any(path.is_relative_to(x) for x in everywhere) and "def test" in source.text
            if source in users or borrows or autouse:
                names = [f"{path}::{name}" for name in _names(source.tree.body)] if source.tree else []
                open_ended = borrows or not source.tree or bool(_MAKES_NAMES.search(source.text))
                open_ended |= bool(re.search(r"class \w+\((?!(unittest\.)?TestCase\)|object\))", source.text))
                yield TestFile(path, self._config(path.parent), names, open_ended, self._ids(source), by_name)

    def _fixtures(self) -> tuple[set[str], set[PurePath]]:
        """Those that lead to `benchmark`, and the folders in which a conftest.py gives every test one."""
        found, everywhere, before = set(_FIXTURES), set(), 0
        while len(found) > before:
            before = len(found)
            for source in (x for x in self._sources if "fixture" in x.text and x.mentions(found)):
                for function in source.functions:
                    if (decorator := _fixture(function)) and _asks_for(function, found):
                        renamed = re.search(r"\bname='(\w+)'", decorator)
                        found.add(renamed[1] if renamed else function.name)
                        if "autouse=True" in decorator and source.path.name == "conftest.py":
                            everywhere.add(source.path.parent)
        return found, everywhere

    def _uses(self, source: _Source, fixtures: set[str]) -> bool:
        names = "|".join(map(re.escape, fixtures))
        if re.search(rf"""usefixtures\([^)]*["']({names})["']""", source.text):
            return True
        if self.times_marked and re.search(r"\bmark\.(codspeed_)?benchmark\b", source.text):
            return True
        if source.tree is None:
            return re.search(rf"def \w+\([^)]*\b({names})\b", source.text) is not None
        patterns = self._setting(source, "python_functions") or ["test"]
        for function in (x for x in source.functions if _asks_for(x, fixtures)):
            if decorator := _fixture(function):
                if "autouse=True" in decorator:
                    return True
            elif any(fnmatch.fnmatch(function.name, f"{x}*") for x in patterns) or (
                re.match("bench|time_|perf", function.name)
                and re.search(r"@benchmark\b|\bbenchmark(\.pedantic)?\(", ast.unparse(function))
            ):
                return True
        return False

    def _ids(self, source: _Source) -> str | None:
        around = [x for x in self._sources if x is source or _is_conftest_of(x.path, source.path)]
        computed = r"\bparams\s*=|pytest_generate_tests|pytest_make_parametrize_id|pytest_plugins"
        if source.tree is None or any(re.search(computed, x.text) for x in around):
            return None
        calls = [x for x in ast.walk(source.tree) if isinstance(x, ast.Call)]
        calls = [x for x in calls if ast.unparse(x.func).endswith("parametrize")]
        parts = [node for call in calls for x in (*call.args, *call.keywords) for node in ast.walk(x)]
        if any(isinstance(x, ast.Name | ast.BinOp | ast.Call) for x in parts):
            return None
        others = [x for function in source.functions for x in function.decorator_list]
        if not all("pytest" in ast.unparse(x) or "benchmark" in ast.unparse(x) for x in others):
            return None
        return " ".join(str(x.value) for x in parts if isinstance(x, ast.Constant))

    def matching(self, patterns: Sequence[str]) -> list[TestFile]:
        """The files that any of the patterns may match."""
        found = [x for pattern in patterns for x in self._possible(pattern)]
        return [x for x in self.tests if not patterns or x in found]

    def check_patterns(self, patterns: Sequence[str]) -> list[str]:
        """Refuses a pattern that cannot match. Gives a warning for each that only computed names could."""
        names, found = [name for x in self.tests for name in x.names], []
        for pattern in patterns:
            starts = _starts(pattern)
            texts = [*names, *(f"{x.path} {x.ids}" for x in self.tests)]
            if any(re.search(start, text) for start in starts for text in texts):
                continue
            words = {x for name in names for x in (name, *name.split("::"))}
            hint = did_you_mean(pattern.strip("^$"), sorted(words)[:20_000])
            if not self._possible(pattern):
                raise CannotRun(f"No benchmark matches {pattern!r}.{hint} --list prints the names.")
            found.append(
                f"Looking for {pattern!r} among the names and parameters that the tests compute.{hint}"
            )
        return found

    def _possible(self, pattern: str) -> list[TestFile]:
        found = []
        for start in _starts(pattern):
            plain = start.replace("\\", "")
            about_names = re.search(r"^\^|::|\.py|^test_", plain) is not None
            file = plain.partition("::")[0] if re.search(r"\.py::", plain) else ""
            for each in self.tests:
                written = any(re.search(start, x) for x in (str(each.path), *each.names))
                in_ids = not about_names and (
                    each.ids is None or re.search(start, each.ids) or _is_indexed(plain)
                )
                if written or in_ids or (each.open_ended and matches(file, str(each.path))):
                    found.append(each)
        return found

    @functools.cached_property
    def text(self) -> str:
        """Of the files that may have a benchmark."""
        paths = {x.path for x in self.tests}
        return "\n".join(x.text for x in self._sources if x.path in paths)

    @functools.cached_property
    def own_modules(self) -> set[str]:
        """The top-level names under which the repository's files are likely to be imported."""
        packages = {x.path.parent for x in self._sources if x.path.stem == "__init__"}
        places = {PurePath(), PurePath("src"), *(x.path.parent for x in self.tests)} - packages
        names = {x.name for x in packages if not packages & {*x.parents}}
        return names | {x.path.stem for x in self._sources if x.path.parent in places}

    @functools.cached_property
    def imports(self) -> set[str]:
        """The top-level modules that the benchmark files import anywhere, and that their conftest files and
        helpers import in any case."""
        paths, helpers = {x.path for x in self.tests}, defaultdict(list)
        for source in self._sources:
            if any(map(TEST_FOLDER.fullmatch, (path := source.path).parts[:-1])):
                helpers[path.parent.name if path.stem == "__init__" else path.stem].append(source)
        waiting = [
            x for x in self._sources if x.path in paths or any(_is_conftest_of(x.path, y) for y in paths)
        ]
        seen, found = set(waiting), set(re.findall(r"""importorskip\(\s*["'](\w+)""", self.text))
        for source in waiting:
            if source.tree is None:
                continue
            for node in ast.walk(source.tree) if source.path in paths else source.tree.body:
                if isinstance(node, ast.Import | ast.ImportFrom):
                    names = [x.name for x in node.names]
                    if isinstance(node, ast.ImportFrom):
                        names = [f"{'.' * node.level}{node.module or ''}.{x}" for x in names]
                    found |= {x.partition(".")[0] for x in names}
                    near = {x for name in names for part in name.split(".") for x in helpers[part]} - seen
                    seen |= near
                    waiting += near
        return found - {""}


def _is_indexed(word: str) -> bool:
    """Such as `size0`, which is the ID of a parameter that is no number or string."""
    return word[-1:].isdigit() and word[:1].isalpha()


def _is_conftest_of(conftest: PurePath, path: PurePath) -> bool:
    return conftest.name == "conftest.py" and path.is_relative_to(conftest.parent)


def _starts(pattern: str) -> list[str]:
    """Patterns of which one matches wherever this does, and which end before any parameters begin."""
    branches = [pattern] if re.search(r"[(\[].*\|.*[)\]]", pattern) else pattern.split("|")
    if len(branches) == 1 and "|" in pattern:
        return [""]
    starts = (re.match(r"\^?(?:(?:[\w/:]|\\?\.)(?![*+?{]))*", branch) for branch in branches)
    return [start[0] if start else "" for start in starts]


def _fixture(function: _Function) -> str | None:
    """Its decorator, if it is a fixture."""
    decorators = map(ast.unparse, function.decorator_list)
    return next((x for x in decorators if re.match(r"[\w.]*fixture\b", x)), None)


def _asks_for(function: _Function, fixtures: set[str]) -> bool:
    arguments = {x.arg for x in (*function.args.args, *function.args.kwonlyargs)} & fixtures
    for call in (x for x in ast.walk(function) if isinstance(x, ast.Call) and x.args):
        first, name = call.args[0], getattr(call.func, "attr", "")
        if name == "getfixturevalue" and getattr(first, "value", None) in fixtures:
            return True
        if name == "parametrize" and not any(x.arg == "indirect" for x in call.keywords):
            arguments -= set(re.findall(r"\w+", ast.unparse(first)))
    return bool(arguments)


def _names_any(node: ast.AST, fixtures: set[str]) -> bool:
    return any(_asks_for(x, fixtures) for x in ast.walk(node) if isinstance(x, _Function))


def _borrows(source: _Source, lent: Mapping[str, _Source]) -> bool:
    """Whether it imports a test, or inherits from a class that has one."""
    for name, lender in lent.items():
        module = lender.path.parent.name if lender.path.stem == "__init__" else lender.path.stem
        if lender is not source and module in source.text:
            inherited = rf"class \w+\([^)]*\b{name}\b"
            imported = (
                rf"\b{module} import (\*|\(?[\w\s,]*\b{name}\b)" if name[:4].lower() == "test" else inherited
            )
            if re.search(inherited, source.text) or re.search(imported, source.text):
                return True
    return False


def _names(body: Iterable[ast.AST]) -> Iterator[str]:
    for node in body:
        if isinstance(node, _Function):
            yield node.name
        elif isinstance(node, ast.ClassDef):
            yield from (f"{node.name}::{name}" for name in _names(node.body))
        elif isinstance(node, ast.Assign):
            yield from (x.id for x in node.targets if isinstance(x, ast.Name) and x.id.startswith("test"))
        else:
            yield from _names(x for x in ast.iter_child_nodes(node) if not isinstance(x, ast.expr))
