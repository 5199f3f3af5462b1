"""One pytest test for each property of an optimizer. This loads in every pytest run, so it imports no torch.

    @pytest.mark.truestep(target="my_opt:Lion")
    def test_lion(check_property):
        check_property()

The marker takes the arguments of `truestep.check`.
"""

import contextlib
import hashlib
import inspect
import os
import pickle
from collections.abc import Callable
from pathlib import Path

import pytest

from truestep.api import check
from truestep.impl import files, spelling
from truestep.verify.core import outputs
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.result_file import reproducer_path
from truestep.verify.core.results import PROPERTIES, Result


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "truestep(target, ...): what the check_property fixture verifies")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "check_property" in metafunc.fixturenames:
        metafunc.parametrize("truestep_property", PROPERTIES)


@pytest.fixture
def check_property(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory, truestep_property: str
) -> Callable[[], None]:
    """A function that fails the test on a fault, and skips it if the property could not be tested."""
    marker = request.node.get_closest_marker("truestep")
    if marker is None:
        pytest.fail('check_property needs @pytest.mark.truestep(target="module:Class").', pytrace=False)
    folder = tmp_path_factory.getbasetemp()
    folder = (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "truestep"

    def run() -> None:
        if mistake := _mistake(marker):
            pytest.fail(f"@pytest.mark.truestep: {mistake}", pytrace=False)
        subjects = _verified_once(marker, folder)
        if isinstance(subjects, CannotRun):
            pytest.fail(str(subjects), pytrace=False)
        if problems := [
            line for subject in subjects for line in _problems(subject, truestep_property, folder)
        ]:
            pytest.fail("\n".join(problems), pytrace=False)
        verdicts = [x.verdict_on(name) for x in subjects for name in _covered(x, truestep_property)]
        if all(verdict == "untested" for verdict, _ in verdicts):
            pytest.skip(str(verdicts[0][1]) if verdicts else "it does not apply")

    return run


def _mistake(marker: pytest.Mark) -> str | None:
    """Why `check` would not take the marker's arguments."""
    signature = inspect.signature(check)
    for name in marker.kwargs:
        if name not in signature.parameters:
            return f"there is no argument {name!r}.{spelling.did_you_mean(name, signature.parameters)}"
    try:
        signature.bind(*marker.args, **marker.kwargs)
    except TypeError as error:
        return f"{error}."
    return None


def _verified_once(marker: pytest.Mark, folder: Path) -> list[Result] | CannotRun:
    """All properties are checked at once, so that one cause fails one test. xdist's workers share it."""
    import filelock

    folder.mkdir(exist_ok=True)
    path = folder / hashlib.sha256(repr((marker.args, marker.kwargs)).encode()).hexdigest()[:16]
    with filelock.FileLock(path.with_suffix(".lock")):
        if path.exists():
            found: list[Result] | CannotRun = pickle.loads(path.read_bytes())
            return found
        try:
            found = check(*marker.args, **marker.kwargs)
        except CannotRun as error:
            found = error
        # On a full disk the next test verifies again, and this one still shows its findings.
        with contextlib.suppress(OSError), files.replacing(path) as partial:
            partial.write_bytes(pickle.dumps(found))
    return found


def _covered(subject: Result, name: str) -> list[str]:
    """The subject's properties that a test stands for. `reference` has those of built-in subjects alone."""
    return [x for x in subject.properties if x == name or (name == "reference" and x not in PROPERTIES)]


def _problems(subject: Result, name: str, folder: Path) -> list[str]:
    lines = []
    for finding in subject.findings:
        if finding.counts and finding.property in _covered(subject, name):
            lines.append(f"{subject.target} {finding.id}: {finding.summary}")
            details = {"input": finding.input, "expected": finding.right, "actual": finding.seen}
            if path := reproducer_path(subject.target, finding, folder):
                try:
                    outputs.write(path, str(finding.script))
                    details["reproducer"] = str(path)
                except CannotRun as error:
                    details["reproducer"] = str(error)
            lines += [f"  {key}: {value}" for key, value in details.items() if value]
    if name == "runs" and subject.verdict == "untested":  # Skips alone would show as green.
        lines.append(f"{subject.target} could not be verified.")
        lines += [f"  {finding.summary}" for finding in subject.findings if finding.kind == "untested"]
    return lines
