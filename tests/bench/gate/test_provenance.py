"""Each side's code is traced to its own build."""

import contextlib
import os
from pathlib import Path

import pytest

from truestep.bench.gate.builds import Build
from truestep.bench.gate.provenance import Provenance
from truestep.bench.gate.revisions import SIDES
from truestep.verify.core.errors import CannotRun

SHARED = {
    "src/pkg/__init__.py": "from pkg import core",
    "src/pkg/_version.py": "placeholder",
    "src/space/inner/__init__.py": "",
    "build/lib/pkg/__init__.py": "from pkg import core",
    "sibling/__init__.py": "unchanged",
    "examples/yaml.py": "an example",
    "helper.py": "help",
    "native/setup.py": "",
    "native/fast/__init__.py": "",
    "plugins/backends/numpy.py": "an adapter",
}


class Project:
    def __init__(self, root):
        self.root, builds = root, {}
        for side in SIDES:
            changed = {"src/pkg/core.py": f"the {side}'s", "src/space/inner/part.py": side}
            for name, text in (SHARED | changed).items():
                self.write(f"{side}/checkout/{name}", text)
            tree = root / "tree"
            builds[side] = Build(
                None, root / side / "env", root / side / "checkout", tree / "benchmarks", None, tree
            )
        self.provenance = Provenance(builds)
        self.own = {
            "pkg": self.write("base/env/site-packages/pkg/__init__.py", SHARED["src/pkg/__init__.py"])
        }

    def write(self, name, text):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return str(path)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.parametrize(
    ("module", "file", "text", "source"),
    [
        ("pkg.core", "base/env/site-packages/pkg/core.py", "the base's", "src/pkg/core.py"),
        ("pkg.core", "base/checkout/src/pkg/core.py", "the base's", "src/pkg/core.py"),
        ("pkg.core", "base/env/site-packages/pkg/core.py", "rewritten by the build", "src/pkg/core.py"),
        ("pkg", "base/env/site-packages/pkg/__init__.py", "from pkg import core", "src/pkg/__init__.py"),
        ("pkg._version", "base/env/site-packages/pkg/_version.py", "1.2", "src/pkg/_version.py"),
        ("space.inner.part", "base/env/site-packages/space/inner/part.py", "base", "src/space/inner/part.py"),
        ("sibling", "outer/site-packages/sibling/__init__.py", "a release", None),
        ("yaml", "outer/site-packages/yaml.py", "the real one", None),
        ("numpy.core", "outer/site-packages/numpy/core.py", "the head's", None),
        ("numpy", "outer/site-packages/numpy/__init__.py", "the real one", None),
        ("numpy._core", "outer/site-packages/numpy/_core.so", "the real one", None),
        ("fast._rust", "outer/site-packages/fast/_rust.so", "a release", None),
        ("helper", "tree/helper.py", "help", None),
    ],
)
def test_its_own_files_and_other_peoples_are_accepted(project, module, file, text, source):
    path = project.write(file, text)
    project.provenance.check("base", {**project.own, module: path}, {})
    assert project.provenance.source("base", path) == (source and Path(source))


@pytest.mark.parametrize(
    ("module", "file", "text"),
    [
        ("pkg.core", "outer/site-packages/pkg/core.py", "the head's"),
        ("pkg.core", "outer/site-packages/pkg/core.py", "the base's"),
        ("pkg.core", "outer/site-packages/pkg/core.py", "a release"),
        ("pkg.core", "tree/src/pkg/core.py", "the head's"),
        ("pkg.core", "head/env/site-packages/pkg/core.py", "the head's"),
        ("pkg.core", "base/env/site-packages/pkg/core.py", "the head's"),
        ("space.inner.part", "outer/site-packages/space/inner/part.py", "a release"),
        ("sibling._native", "tree/sibling/_native.so", "compiled in place"),
    ],
)
def test_a_copy_that_is_not_the_revisions_is_refused(project, module, file, text):
    with pytest.raises(CannotRun, match=r"The base imports .*(its own build|another's)"):
        project.provenance.check("base", {**project.own, module: project.write(file, text)}, {})


def test_an_install_from_before_the_checkout_is_refused(project):
    stale = project.write("base/env/site-packages/pkg/core.py", "an earlier commit's")
    later = Path(stale).stat().st_ctime + 5
    os.utime(project.root / "base/checkout/src/pkg/core.py", (later, later))
    with pytest.raises(CannotRun, match="not its revision's src/pkg/core"):
        project.provenance.check("base", {"pkg.core": stale}, {})


def test_a_benchmark_that_imports_in_another_process_is_held_to_what_that_would_find(project):
    assert {"pkg", "sibling"} <= set(project.provenance.packages)
    outer = project.write("outer/site-packages/sibling/__init__.py", "unchanged")
    with pytest.raises(CannotRun, match="imports sibling from"):
        project.provenance.check("head", {}, {"sibling": outer})
    project.provenance.check("base", {}, {**project.own, "sibling": outer})
    assert not project.provenance.proven


@pytest.mark.parametrize(
    ("files", "folders", "refused"),
    [
        (["src/pkg/core.py"], [], True),
        (["build/program"], [], True),
        ([], ["src"], True),
        (["helper.py", "benchmarks/run.py", "untracked.py"], [".", "benchmarks", "examples"], False),
    ],
)
def test_changed_code_may_not_be_run_from_the_working_tree_by_its_path(project, files, folders, refused):
    paths = ([str(project.root / "tree" / x) for x in each] for each in (files, folders))
    with pytest.raises(CannotRun, match="runs code from") if refused else contextlib.nullcontext():
        project.provenance.check_reached("base", *paths)
