import re
from html.parser import HTMLParser

import pytest

from truestep.reports.run import page, summary


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self._parts = html, [], []
        self.feed(html.replace("<wbr>", ""))
        self.text = " ".join(" ".join(self._parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self._parts += [] if self.cdata_elem in ("style", "script") else [data]

    def part(self, opening, tag):
        return Page(self.html[self.html.index(opening) :].partition(f"</{tag}>")[0])


def shown(results):
    return Page(page.render(results))


@pytest.fixture
def trained():
    """Makes a "convergence" entry in which the named contenders diverge."""

    def make(*diverging):
        runs = []
        for name in ("torch:AdamW loop", "torch:AdamW fused", "Mine loop"):
            wrong = name in diverging
            run = {"contender": name, "counts": name == "Mine loop", "seconds": None}
            run |= {"verdict": "fault" if wrong else "pass", "reason": "it is nan" if wrong else None}
            losses = [3.0, None if wrong else 2.0]
            runs.append(
                run | {"losses": losses, "held_out_losses": losses, "gaps": [0, None if wrong else 0]}
            )
        own = "Mine loop" in diverging
        entry = {
            "target": "m.py:Mine",
            "reference": "torch:AdamW loop",
            "options": {},
            "steps": 2,
            "threads": 1,
        }
        entry |= {"verdict": "fault" if own else "pass", "reason": "Mine loop diverges" if own else None}
        return entry | {"allowed": [1e-6, 1e-5], "runs": runs}

    return make


def test_the_page_has_the_matrix_the_speeds_and_the_setup(results):
    found = results({"SGD (foreach): oracle, float16": "fault"})
    text = shown(found).text
    for expected in (
        "A fault was found in truestep's SGD",
        "30 of 31 checks",
        "SGD 0.75 FAULT 0.75 0.75",
        "float32 float64 float16 bfloat16 complex64 complex128",
        "foreach 0.75 0.75 FAULT 0.75 0.75 0.75 0.25 0.50",
        "fused-triton (emulated)",
        "they did not run on one",
        "2.50× torch's speed",
        "torch fused wrong result",
        "seed 4242",
        found["environment"]["cpu"],
        f"torch {found['environment']['torch']}",
    ):
        assert expected in text


def test_bars_are_as_long_as_their_times(results):
    widths = [x["width"] for _, x in shown(results()).tags if x.get("class") in ("own", "peer")]
    assert widths == [f"{100 * seconds / 1.5:.1f}%" for seconds in (0.010, 0.025, 1.5)]


def test_the_page_fetches_nothing_and_a_reason_stays_text(results):
    reason = '<script src="x">alert(1)</script> & "{{ 7 * 7 }}"'
    found = results({"SGD (loop): torch.optim": "fault"}, reason)
    found["environment"]["cpu"] = found["subjects"][0]["target"] = reason
    found["subjects"][0]["findings"][0] |= dict.fromkeys(("id", "input", "right", "seen", "script"), reason)
    hostile = shown(found)
    assert hostile.part("<article", "article").text.count(reason) == 7
    assert [tag for tag, _ in hostile.tags if tag in ("script", "link", "img", "iframe")] == ["script"]
    assert not any("src" in x or not x.get("href", "#").startswith("#") for _, x in hostile.tags)
    assert not re.search(r"url\(|@import", hostile.html)


@pytest.mark.parametrize("left_out", [("checks", "subjects"), ("timings", "cold_start_seconds")])
def test_a_page_of_one_command_has_its_section_only(results, left_out):
    text = shown({key: value for key, value in results().items() if key not in left_out}).text
    assert ("Is it fast?" in text) == ("checks" in left_out)
    assert ("Is the step right?" in text) == ("timings" in left_out)


def test_a_case_with_no_time_at_all_shows_no_number(results):
    found = results(own_timing="fault")
    found["timings"] = [row for row in found["timings"] if row["seconds"] is None]
    untimed = shown(found)
    assert "truestep fused-cpu wrong result" in untimed.text
    assert not re.search(r"\b(nan|None)\b", untimed.html)


def test_torchs_faults_stand_apart_from_the_verdict(results, make, trained):
    peer = make.subject(make.finding("fault", "layout", "Strides are ignored"), target="torch.optim:SGD")
    whole = shown(results(peers=[peer], convergence=[trained("torch:AdamW fused")]))
    verdict, apart = whole.part("<header", "header"), whole.part('<section class="apart"', "section").text
    assert verdict.tags[0] == ("header", {"class": "verdict pass"})
    assert verdict.text == "No fault was found in truestep Separately, the run found 3 faults in torch ."
    assert "torch.optim:SGD Strides are ignored" in apart
    assert "torch fused gave a wrong result on resnet50, float32, 2 threads: it went astray" in apart
    assert "torch:AdamW fused Its loss diverges" in apart
    assert "truestep run --all-torch" in apart


@pytest.mark.parametrize(
    ("verdict", "heading"), [("pass", "no fault was found"), ("untested", "not everything could be checked")]
)
def test_torch_is_cleared_only_if_it_was_checked(make, verdict, heading):
    peer = make.subject(target="torch.optim:SGD", verdict=verdict)
    whole = shown(make.document("run", subjects=[make.subject()], peers=[peer]))
    assert whole.part("<h2", "h2").text == f"In torch: {heading}"


def test_the_answer_on_training_claims_only_what_happened(make, trained):
    def answer(entry):
        return shown(make.document("converge", convergence=[entry])).part("<nav", "nav").text

    assert "The loss curves agree Each back end trained" in answer(trained())
    assert "It passed Each back end trained" in answer(trained("torch:AdamW fused"))
    never_ran = trained() | {"verdict": "untested", "reason": "It cannot be built", "runs": []}
    assert answer(never_ran).endswith("Not decided")


def test_every_problem_is_named_at_the_top_and_links_to_its_place(make, trained):
    trait, fault = make.finding("trait", "runs", "A choice"), make.finding("fault", "layout", "It differs")
    idle = make.finding("untested", "runs", "Nothing moved")
    subjects = [make.subject(idle, target="a:Idle", verdict="untested"), make.subject(trait, fault)]
    wrong = make.timing("truestep", "foreach", verdict="fault", reason="it is off")
    timed = [wrong, wrong | {"workload": "gpt2"}]
    whole = shown(make.document(subjects=subjects, timings=timed, convergence=[trained("Mine loop")]))
    top = whole.part("<header", "header")
    assert top.text == (
        "3 faults were found in pkg.a:One, truestep's SGD and m.py:Mine fault pkg.a:One It differs "
        "fault truestep's SGD truestep foreach gave a wrong result on resnet50, float32, 2 threads "
        "and 1 other case: it is off fault m.py:Mine Mine loop diverges 1 more untested a:Idle Nothing moved"
    )
    first = next(x["href"] for tag, x in top.tags if tag == "a")
    assert "It differs" in whole.part(f'id="{first[1:]}"', "article").html
    ids = [x["id"] for _, x in whole.tags if "id" in x]
    assert all(ids.count(x["href"][1:]) == 1 for tag, x in whole.tags if tag == "a")


def test_each_class_that_shares_a_finding_has_its_own_reproducer(make):
    findings = {name: make.finding("fault", "half", "It stalls", script=f"step({name})") for name in "AB"}
    found = make.document(subjects=[make.subject(x, target=f"pkg:{name}") for name, x in findings.items()])
    assert re.findall(r"step\(.\)", shown(found).part("<article", "article").text) == ["step(A)", "step(B)"]


@pytest.mark.parametrize(("low", "answer"), [(3, "truestep fused-cpu is fastest"), (1, "No clear winner")])
def test_truesteps_speedup_is_not_credited_to_another_target(make, low, answer):
    rows = [
        make.timing("truestep", "fused-cpu", 1, 0.9, 1.1, 4, 9e9, counts=False),
        make.timing("torch", "fused", 4, low, 5, 1, 2e9, counts=True),
    ]
    assert shown(make.document("bench", timings=rows)).part("<strong", "strong").text == answer


def test_a_lone_contender_is_not_called_the_fastest(make):
    found = make.document("bench", timings=[make.timing("mine", "loop", 1, 1, 1, None, 9e9, counts=True)])
    assert shown(found).part("<strong", "strong").text == "Nothing to compare it with"


def test_a_pass_with_no_reference_says_so_on_the_first_screen(make):
    answers = shown(make.document(subjects=[make.subject(gaps={"half": "refused"})])).part("<nav", "nav")
    assert "3 of 4 properties were tested. It was checked for self-consistency only" in answers.text


@pytest.mark.parametrize(
    ("targets", "keys", "headline"),
    [
        (["/home/me/opt.py:Lion"], {}, "No fault was found in opt.py:Lion"),
        (["a:A", "b:B"], {}, "No fault was found in a:A and b:B"),
        ([f"a:{name}" for name in "ABCDE"], {}, "No fault was found in a:A, B, C and 2 others"),
        (["a:A"], {"interrupted": True}, "The run was interrupted before everything was checked"),
        (["a:A"], {"command": "bench"}, "No fault was found while timing a:A"),
        ([], {}, "Nothing was checked"),
    ],
)
def test_the_headline_claims_only_what_was_checked(make, targets, keys, headline):
    found = make.document(subjects=[make.subject(target=target) for target in targets], **keys)
    assert summary.headline(found) == headline
    assert shown(found).part("<h1", "h1").text == headline
