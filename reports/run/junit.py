"""The findings as JUnit XML: a suite for each subject, and a test for each property."""

import re
from xml.etree import ElementTree

from truestep.reports.run import findings, tables

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def render(results: tables.Results) -> str:
    root = ElementTree.Element("testsuites", name="truestep")
    for subject in results["subjects"]:
        suite = ElementTree.SubElement(root, "testsuite", name=subject["target"])
        faults = [cause for cause in findings.causes([subject]) if cause.label == "fault"]
        rows = {row["property"]: row["reason"] for row in subject["properties"]}
        rows |= {cause.finding["property"]: None for cause in faults}
        for name, reason in rows.items():
            case = ElementTree.SubElement(suite, "testcase", classname=subject["target"], name=name)
            if own := [cause for cause in faults if cause.finding["property"] == name]:
                failure = ElementTree.SubElement(case, "failure", message=own[0].finding["summary"])
                failure.text = "\n\n".join(map(_entry, own))
            elif subject["verdict"] == "untested" and name == next(iter(rows)):  # Skips alone show as green.
                ElementTree.SubElement(case, "error", message=findings.why_untested(subject))
            elif reason:
                ElementTree.SubElement(case, "skipped", message=reason)
        counted = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
        suite.attrib |= {key: str(len(suite.findall(path))) for key, path in counted.items()}
    ElementTree.indent(root)
    text = ElementTree.tostring(root, encoding="unicode")
    return '<?xml version="1.0" encoding="utf-8"?>\n' + _NOT_XML.sub("\N{REPLACEMENT CHARACTER}", text) + "\n"


def _entry(cause: findings.Cause) -> str:
    values = (f"{label}: {value}" for label, value in findings.details(cause.finding))
    return "\n".join([f"{cause.name}: {cause.finding['summary']}", *values])
