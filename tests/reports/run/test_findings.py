from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from truestep.bench.measure import environment
from truestep.reports.run import findings, junit, markdown, page
from truestep.verify.core.reproducers import to_json
from truestep.verify.core.results import Finding, Tally

HOSTILE = "<b>x</b> | [a](b) *c* `d` ]]> & $e$ ~~f~~ \\ https://g.h \x1b"


@pytest.fixture
def document(tmp_path):
    def make(*subjects):
        return {
            "environment": environment.describe("cpu", 0),
            "subjects": [to_json(x, tmp_path) for x in subjects],
        }

    return make


def test_a_cause_that_a_package_shares_is_shown_once_and_faults_first(document, subject):
    trait, fault = (
        Finding("trait", "runs", "It loses attributes"),
        Finding("fault", "layout", "Wrong", script=""),
    )
    found = document(
        subject(trait), subject(trait, fault, target="pkg.b:Two"), subject(trait, target="other:One")
    )
    assert [(cause.label, cause.who) for cause in findings.causes(found["subjects"])] == [
        ("fault", "pkg.b:Two"),
        ("trait", "pkg.a:One, Two"),
        ("trait", "other:One"),
    ]
    assert page.render(found).count("It loses attributes") == 2


def test_junit(document, subject):
    faulty = subject(Finding("fault", "layout", HOSTILE), Finding("fault", "half", "Old", accepted="known"))
    faulty.tallies["paths"] = Tally(inapplicable="it has one path")
    idle = subject(
        Finding("untested", "runs", "Nothing moved"), target="pkg:Idle", tallies={}, finished=False
    )
    first, second = ElementTree.fromstring(junit.render(document(faulty, idle)).encode())
    assert [first.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["18", "1", "0", "1"]
    assert first.find("*[@name='layout']/failure").get("message") == HOSTILE.replace("\x1b", "\ufffd")
    assert second.find("*/error").get("message") == "Nothing moved"


def test_text_stays_text_in_markdown(document, subject):
    text = markdown.render(document(subject(Finding("fault", "layout", HOSTILE), target=f"{HOSTILE}.py:One")))
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(text)
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "strong_open", "strong_close"}
    assert sum(child.content.count(HOSTILE) for child in inline) == 3
    assert sum(token.type == "td_open" for token in tokens) == 7


def test_a_pass_by_self_consistency_says_what_it_cannot_show(document, subject):
    assert "Add --spec or --against" in markdown.render(document(subject()))
    assert "--against" not in markdown.render(document(subject(evidence="the adamw oracle")))


def test_the_headline_does_not_hide_accepted_faults(document, subject):
    accepted = subject(Finding("fault", "half", "Old", accepted="known"))
    assert "No new fault was found; the baseline accepts 1" in markdown.render(document(accepted))
