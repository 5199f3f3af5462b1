import contextlib
import functools
import sys
from unittest import mock

import pytest

from truestep.verify.core import discovery
from truestep.verify.core.baseline import Baseline
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.results import Finding
from truestep.verify.core.targets import Target

STRIDES = Finding("fault", "layout", "wrong", ("fused", "grad-strides"))
EMPTY = Finding("fault", "runs", "raises", ("empty",))
FORMAT_1 = "format 1\n# Reported.\n\npkg.a:One layout/fused+grad-strides  # see #12\n"


@pytest.fixture
def read(tmp_path):
    def run(content):
        (path := tmp_path / "accepted.txt").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return Baseline.read(path)

    return run


@pytest.mark.parametrize(
    "text",
    [
        FORMAT_1,
        "\ufeff" + FORMAT_1.replace("\n", "\r\n"),
        FORMAT_1.replace("\n", "\r").rstrip(),
        "  pkg.a:One\tlayout/grad-strides+fused\t#see #12  ",
    ],
)
def test_only_a_new_fault_fails(text, read, subject):
    baseline = read(text)
    known = baseline.applied_to(subject(STRIDES))
    assert (known.verdict, known.findings[0].kind, known.findings[0].accepted) == ("pass", "fault", "see #12")
    assert baseline.applied_to(subject(STRIDES, EMPTY)).verdict == "fault"
    assert baseline.applied_to(subject(STRIDES, target="pkg.a:Two")).verdict == "fault"


def test_an_accepted_crash_is_no_pass(read, subject):
    died = subject(Finding("fault", "runs", "It hangs", ("fatal",)), finished=False)
    assert read("pkg.a:One runs/fatal # known").applied_to(died).verdict == "untested"


def test_stale_entries_are_named(read, subject):
    baseline = read(
        "pkg.a:One layout/fused+grad-stride # typo\npkg.a:Tow runs # typo\npkg.a:Three runs # elsewhere"
    )
    first, second = baseline.stale([subject(STRIDES)], ["pkg.a:One", "pkg.a:Two", "pkg.a:Three"])
    assert first.endswith(
        "line 1: pkg.a:One no longer has layout/fused+grad-stride. Did you mean " + STRIDES.id + "?"
    )
    assert second.endswith("line 2: pkg.a:Tow is not among the targets. Did you mean pkg.a:Two?")


class InThisProcess:
    """A pool."""

    def run(self, jobs):
        for job in jobs:
            with contextlib.suppress(CannotRun):
                job.call(functools.partial(setattr, job, "told"), None)


@pytest.mark.parametrize(
    ("spelling", "same"),
    [
        ("spelt/rules.py:One", True),
        ("./spelt/../spelt/rules.py:One", True),
        ("{folder}/spelt/rules.py:One", True),
        ("spelt:One", True),
        ("spelt:Renamed", True),
        ("spelt.rules:Two", False),
        ("twin.py:One", False),
        ("missing:One", False),
    ],
)
def test_two_spellings_of_a_class_match(spelling, same, read, subject, tmp_path, monkeypatch):
    rules = "def make():\n    class Made: pass\n    return Made\nOne, Two = make(), make()"
    (tmp_path / "spelt").mkdir()
    (tmp_path / "spelt/__init__.py").write_text("from spelt.rules import One, One as Renamed")
    (tmp_path / "spelt/rules.py").write_text(rules)
    (tmp_path / "twin.py").write_text(rules)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    baseline = read(f"{spelling.format(folder=tmp_path)} runs/empty # known")
    with mock.patch.dict(sys.modules):
        baseline = discovery.with_spellings(InThisProcess(), baseline, [Target("spelt.rules", "One")])
    found = subject(EMPTY, target="spelt.rules:One")
    assert baseline.applied_to(found).verdict == ("pass" if same else "fault")
    assert len(baseline.stale([found], [found.target])) == (0 if same else 1)


def test_accepting_keeps_what_is_there_and_reads_back(read, subject):
    subjects = [subject(STRIDES, EMPTY), subject(EMPTY, target="my dir #1/it's.py:Two")]
    text = read(FORMAT_1).accepting(subjects, "two\nlines").text
    assert text.startswith(FORMAT_1)
    assert [(x.target, x.id, x.reason) for x in read(text).entries[1:]] == [
        ("pkg.a:One", "runs/empty", "two lines"),
        ("my dir #1/it's.py:Two", "runs/empty", "two lines"),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"pkg:One layuot/fused # why", "no property 'layuot'. Did you mean layout"),
        (b"pkg:One layout/fused", "needs a reason"),
        (b"pkg:One # why", "expected `module:Class ID"),
        (b"'pkg:One layout # why", "quotation"),
        (b"format 2", "Upgrade truestep"),
        (b"pkg:One runs # caf\xe9", "not UTF-8"),
    ],
)
def test_a_bad_line_is_refused_by_number(line, message, read):
    with pytest.raises(CannotRun, match=f"accepted.txt, line 2: .*{message}"):
        read(b"# Fine.\r\n" + line)
