import re
from html.parser import HTMLParser

import pytest

from truestep.reports.run import page


class Page(HTMLParser):
    def __init__(self, results):
        super().__init__()
        self.tags, self._parts = [], []
        self.html = page.render(results)
        self.feed(self.html)
        self.text = " ".join(" ".join(self._parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self._parts += [data] * (self.lasttag != "style")


def test_the_page_has_the_matrix_the_speeds_and_the_setup(results):
    found = results({"SGD (foreach): oracle, float16": "fault"})
    text = Page(found).text
    for expected in (
        "A fault was found",
        "float32 float64 float16 bfloat16 complex64 complex128",
        "foreach 0.75 0.75 FAULT 0.75 0.75 0.75 0.50 0.25",
        "fused-triton (interpreted)",
        "they did not run on one",
        "2.50× fused speed-up",
        "torch fused wrong result",
        "seed 4242",
        found["environment"]["cpu"],
        f"torch {found['environment']['torch']}",
    ):
        assert " ".join(expected.split()) in text


def test_bars_are_as_long_as_their_times(results):
    tags = Page(results()).tags
    widths = [
        float(x["width"]) for tag, x in tags if tag == "rect" and x.get("class") in ("truestep", "torch")
    ]
    assert widths == [round(160 * seconds / 1.5, 1) for seconds in (0.010, 0.025, 1.5)]


def test_the_page_fetches_and_runs_nothing_and_a_reason_stays_text(results):
    reason = '<script src="x">alert(1)</script> & "{{ 7 * 7 }}"'
    found = results({"SGD (loop): torch.optim": "fault"}, reason)
    found["environment"]["cpu"] = reason
    shown = Page(found)
    assert shown.text.count(reason) == 4
    assert not {tag for tag, _ in shown.tags} & {"script", "link", "img", "iframe"}
    assert not any({"src", "href"} & attributes.keys() for _, attributes in shown.tags)
    assert not re.search(r"url\(|@import", shown.html)


@pytest.mark.parametrize("left_out", [("checks", "subjects"), ("timings", "cold_start_seconds")])
def test_a_page_of_one_command_has_its_section_only(results, left_out):
    text = Page({key: value for key, value in results().items() if key not in left_out}).text
    assert ("Is it fast?" in text, "Is the step right?" in text) == (
        "checks" in left_out,
        "timings" in left_out,
    )


def test_a_case_with_no_time_at_all_shows_no_number(results):
    found = results(own_timing="fault")
    found["timings"] = [row for row in found["timings"] if row["seconds"] is None]
    shown = Page(found)
    assert "truestep fused-cpu wrong result" in shown.text
    assert not re.search(r"\bnan\b", shown.html, re.IGNORECASE)
