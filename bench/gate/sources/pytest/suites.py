"""Lays out the folder in which a side runs pytest.

It looks like the repository. The tests are copies of the working tree's. Every other file comes from the
side's build: the installed file if there is one, and else the checkout's. So a side gets its own
revision's code however pytest, a conftest.py or a test arranges `sys.path`.
"""

import filecmp
import importlib.metadata
import json
import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from packaging.utils import canonicalize_name

from truestep.bench.gate.sources.pytest import config
from truestep.bench.gate.sources.pytest.outline import TEST_FOLDER, Outline

_CODE = (".py", ".pyx", ".c", ".cc", ".cpp", ".cu", ".rs")
_PLAINLY_TESTS = ("tests", "test", "testsuite", "benchmarks")
_NOT_COPIED = re.compile(r"\.git|__pycache__|\.(benchmarks|hypothesis|tox|nox|\w+_cache)|node_modules")


@dataclass(frozen=True)
class Tests:
    """The files that are not the project's own code, and that both sides take from one place."""

    root: Path
    folders: Collection[PurePath]
    """Each takes the place of the revision's."""
    files: Collection[PurePath]
    """So does each of these, or its absence."""

    def listed(self) -> list[PurePath]:
        inside = (x for folder in self.folders for x in _walk(self.root, folder))
        return sorted({*inside, *(x for x in self.files if (self.root / x).is_file())})

    def has(self, path: PurePath) -> bool:
        return path in self.files or any(x in self.folders for x in path.parents)

    def code(self, benchmarks: str) -> dict[PurePath, object]:
        """What decides which benchmarks there are, and what they do. An ordinary test file does not, unless
        their text names it."""
        return {
            x: config.text(self.root / x) if x.suffix == ".py" else config.pytest_section(self.root / x)
            for x in self.listed()
            if x.suffix == ".py" or x.name in config.PYTEST_FILES
            if x in self.files or not x.name.startswith("test_") or x.stem in benchmarks
        }


def tests_of(outline: Outline, packages: Collection[str]) -> Tests:
    """`packages` are the project's names. A mistake must be on the side of leaving a file its revision's,
    because a change in one that both sides share goes unseen."""
    folders, files = set(), {x.path for x in outline.tests if x.by_name}
    for test in outline.tests:
        above = list(reversed(test.path.parents))
        files |= {x / name for x in above for name in ("conftest.py", *config.PYTEST_FILES)}
        # A package may have a name such as ab_test, so a folder that is plainly for tests counts first.
        plain = [x for x in above[1:] if x.name in _PLAINLY_TESTS]
        for folder in [*plain[:1], *above[1:]]:
            if _is_for_tests(outline.root, folder, test.path, packages):
                folders.add(folder)
                # Benchmarks often borrow from the ordinary tests beside them.
                folders |= {x for x in [folder.with_name("tests")] if (outline.root / x).is_dir()}
                break
    found = Tests(outline.root, folders, files)
    code = (x for x in outline.files if x.suffix in _CODE and x.name != "setup.py")
    # If no code is left, then what is measured lies among the tests.
    return Tests(outline.root, (), files) if all(map(found.has, code)) else found


def _is_for_tests(root: Path, folder: PurePath, test: PurePath, packages: Collection[str]) -> bool:
    if not TEST_FOLDER.fullmatch(folder.name) or (root / folder / "src").is_dir():
        return False
    if folder.name in ("tests", "testsuite"):
        return True
    if folder.parent.name and (root / folder.parent / "__init__.py").is_file():  # Such as numpy.testing.
        return folder == test.parent and folder.name in ("test", "_tests", "benchmarks")
    return canonicalize_name(folder.name) not in packages and folder.parent.name != "src"


def only_packages(packages: Path) -> set[str]:
    """The names of the installed packages, if all of them look like folders of tests. Then none is one."""
    names = {x.name for x in packages.iterdir() if x.suffix in ("", ".py") and x.name != "__pycache__"}
    return {*map(canonicalize_name, names)} if all(map(TEST_FOLDER.fullmatch, names)) else set()


def installed_files(checkout: Path, packages: Path) -> tuple[dict[PurePath, Path], list[PurePath]]:
    """The files in a side's own site-packages, each by the place that it has in the repository or would have.
    Also the folders from which they are imported there."""
    by_name, tops = defaultdict(list), defaultdict(list)
    for path in _walk(checkout, PurePath()):
        by_name[path.name].append(path)
    for distribution in importlib.metadata.distributions(path=[str(packages)]):
        for file in map(PurePath, distribution.files or ()):
            if not (file.parts[0].endswith((".dist-info", "..")) or "__pycache__" in file.parts):
                tops[distribution.name, file.parts[0]].append(file)
    roots: dict[tuple[str, str], PurePath] = {}
    for key, files in tops.items():
        votes = Counter(
            twin.parents[len(file.parts) - 1]
            for file in files
            for twin in by_name[file.name]
            if twin.parts[-len(file.parts) :] == file.parts and file.suffix == ".py"
            if (checkout / twin).is_file() and filecmp.cmp(checkout / twin, packages / file, shallow=False)
        )
        if votes:
            roots[key] = min(votes, key=lambda x: (-votes[x], len(x.parts)))
    # What has no source of its name, such as a bundled library, is looked for beside the rest.
    beside = {name: root for (name, _), root in roots.items()}
    links = {
        roots.get(key, beside[key[0]]) / file: packages / file
        for key, files in tops.items()
        if key[0] in beside
        for file in files
    }
    return links, sorted(set(roots.values()))


def lay_out(
    suite: Path,
    checkout: Path,
    installed: Mapping[PurePath, Path],
    tests: Tests,
    paths: Sequence[PurePath],
) -> None:
    """In place of what is at `suite`, so that nothing that a test has written lasts. `paths` go on
    `sys.path`."""
    if suite.exists():
        shutil.rmtree(suite)
    suite.mkdir(parents=True)
    own = {x: checkout / x for x in _walk(checkout, PurePath())}
    links = {x: target for x, target in {**own, **installed}.items() if not tests.has(x) or x not in own}
    copies = {x: tests.root / x for x in tests.listed()}
    # A link to a folder is made last, if its place is still free, so that no file is written through it.
    everything = sorted({**links, **copies}.items(), key=lambda item: item[1].is_dir())
    for folder in sorted({(suite / path).parent for path, _ in everything}):
        folder.mkdir(parents=True, exist_ok=True)
    for path, source in everything:
        if (place := suite / path).is_dir():
            continue
        root = tests.root if path in copies else checkout
        if source.is_symlink():
            target = Path(os.path.realpath(source))
            inside = target.is_relative_to(root.resolve())
            place.symlink_to(suite / target.relative_to(root.resolve()) if inside else target)
        elif path in copies or path.suffix == ".py":  # A module finds its data from its resolved path.
            shutil.copy(source, place)
        else:
            place.symlink_to(source)
    (suite / ".truestep.json").write_text(json.dumps({"paths": list(map(str, paths))}))


def _walk(root: Path, folder: PurePath) -> Iterator[PurePath]:
    """Files and links, but for caches and virtualenvs."""
    if (root / folder).is_dir() and not (root / folder / "pyvenv.cfg").exists():
        for entry in os.scandir(root / folder):
            if _NOT_COPIED.fullmatch(entry.name):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(root, folder / entry.name)
            elif entry.is_symlink() or entry.is_file():
                yield folder / entry.name
