import re
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from truestep.reports.run import findings, junit, markdown, page, terminal

HOSTILE = "<b>x</b> | [a](b) *c* `d` ]]> & $e$ ~~f~~ \\ https://g.h \x1b"


def test_a_cause_that_a_package_shares_is_shown_once_and_faults_first(make):
    trait, fault = make.finding("trait", "runs", "It loses attributes"), make.finding("fault", "layout", "No")
    subjects = [
        make.subject(trait),
        make.subject(trait, fault, target="pkg.b:Two"),
        make.subject(trait, target="other:One"),
    ]
    assert [(cause.label, cause.who) for cause in findings.causes(subjects)] == [
        ("fault", "pkg.b:Two"),
        ("trait", "pkg.a:One, Two"),
        ("trait", "other:One"),
    ]
    assert page.render(make.document(subjects=subjects)).count("It loses attributes") == 2


def test_junit(make):
    new, old = (
        make.finding("fault", "layout", HOSTILE),
        make.finding("fault", "half", "Old", accepted="known"),
    )
    faulty = make.subject(new, old, gaps={"paths": "it has one back end"})
    idle = make.subject(
        make.finding("untested", "runs", "Nothing moved"), target="a:Idle", verdict="untested"
    )
    first, second = ElementTree.fromstring(junit.render(make.document(subjects=[faulty, idle])).encode())
    assert [first.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["4", "1", "0", "1"]
    assert first.find("*[@name='layout']/failure").get("message") == HOSTILE.replace("\x1b", "\ufffd")
    assert second.find("*/error").get("message") == "Nothing moved"


def test_text_stays_text_in_markdown(make):
    subject = make.subject(make.finding("fault", "layout", HOSTILE), target=f"{HOSTILE}.py:One")
    text = markdown.render(make.document(subjects=[subject]))
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(text)
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "strong_open", "strong_close"}
    assert sum(child.content.count(HOSTILE) for child in inline) == 3
    assert sum(token.type == "td_open" for token in tokens) == 8


def test_a_pass_by_self_consistency_says_what_it_cannot_show(make):
    assert "Add --spec or --against" in markdown.render(make.document(subjects=[make.subject()]))
    with_oracle = make.subject(evidence="the adamw oracle")
    assert "--against" not in markdown.render(make.document(subjects=[with_oracle]))


def test_the_headline_does_not_hide_accepted_faults(make):
    accepted = make.subject(make.finding("fault", "half", "Old", accepted="known"))
    assert "the baseline accepts 1" in markdown.render(make.document(subjects=[accepted]))


def test_every_output_labels_the_values_alike_and_leaves_out_what_is_empty(make, capsys):
    full = make.finding("fault", "layout", "It differs", input="lr=0.1", right="0.5", seen="0.25")
    found = make.document(subjects=[make.subject(full, make.finding("fault", "runs", "It hangs", input=""))])
    terminal.show(found, brief=False)
    for text in (capsys.readouterr().out, markdown.render(found), junit.render(found)):
        pairs = re.findall(r"(input|expected|actual|reproducer): +([\w=.]*)", text)
        assert pairs == [("input", "lr=0.1"), ("expected", "0.5"), ("actual", "0.25")]


def test_the_markdown_explains_a_fault_that_only_the_timing_found(results):
    text = markdown.render(results(own_timing="fault"))
    assert "**fault** in truestep's SGD: truestep fused-cpu gave a wrong result on resnet50" in text


@pytest.mark.parametrize(("other", "said"), [("oracle", False), ("runs", True)])
def test_a_subject_with_an_oracle_lacks_no_reference(other, said, make):
    rows = [
        {"property": other, "reason": None},
        {"property": "reference", "reason": "no reference was given"},
    ]
    lines = findings.caveats([make.subject(properties=rows)])
    assert ("Not tested in pkg.a:One: reference (no reference was given)." in lines) == said


def test_the_oracle_that_it_steps_as_comes_before_the_findings(make, capsys):
    said = "It steps as adam does, but without bias correction"
    subject = make.subject(make.finding("fault", "layout", "It differs"), matches=[], likeness=said)
    found = make.document(subjects=[subject])
    terminal.show(found, brief=False)
    assert capsys.readouterr().out.startswith(f"pkg.a:One: {said}.")
    for text in (markdown.render(found), page.render(found)):
        assert text.index(said) < text.index("It differs")
