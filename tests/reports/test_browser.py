"""Both pages in Chromium, opened as files on a phone's screen, with no network."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from truestep.reports.run import page as run_page

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")

HOSTILE = "time_</script><img src=x onerror=alert(1)> #&=%+é"
SCRIPT = f'\nimport torch\n\nif 1 < 2:\n\tprint("{HOSTILE} &amp; </code></pre>")  # {"wide " * 40}\n'
WIDTH, HEIGHT = 375, 667
AUDIT = Path(__file__).with_name("audit.js").read_text()


@pytest.fixture(scope="module")
def tab():
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        context = browser.new_context(viewport={"width": WIDTH, "height": HEIGHT}, offline=True)
        context.add_init_script(AUDIT)
        yield context.new_page()
        browser.close()


@pytest.fixture
def visit(tab):
    """Opens a URL afresh. The page may report no error, and fetch nothing."""
    troubles = []

    def note(event):
        if not getattr(event, "url", "").partition("#")[0].endswith("/index.html"):
            troubles.append(event)

    def go(url):
        tab.goto("about:blank")
        tab.goto(url)
        return tab

    events = ("pageerror", "console", "dialog", "request")
    for event in events:
        tab.on(event, note)
    yield go
    for event in events:
        tab.remove_listener(event, note)
    assert troubles == []


@pytest.fixture(scope="module")
def run_url(results, make, tmp_path_factory):
    values = {"input": "x" * 200, "right": "0.5", "seen": HOSTILE, "script": SCRIPT}
    peer = make.subject(make.finding("fault", "layout", "Strides are ignored"), target="torch.optim:SGD")
    found = results({"SGD (loop): oracle, float16": "fault", "SGD (foreach): loop": "untested"}, peers=[peer])
    found["subjects"][0]["findings"][0] |= values
    found["subjects"].append(
        make.subject(make.finding("trait", "runs", "A choice"), target="long." * 20 + "x:A")
    )
    found["subjects"].append(make.subject(target="a:Idle", verdict="untested"))
    path = tmp_path_factory.mktemp("run") / "index.html"
    path.write_text(run_page.render(found), encoding="utf-8")
    return path.as_uri()


@pytest.fixture(scope="module")
def history_url(make, tmp_path_factory):
    history = make.history(tmp_path_factory.mktemp("history"))
    steady = {f"time_steady_{i:02}": [1e-3] * 8 for i in range(44)}
    moved = {"time_rises": [1] * 4 + [1.5] * 4, HOSTILE: [2] * 4 + [1] * 4, "time_" * 30: [1] * 7 + [None]}
    history.series(steady | moved)
    history.series({"time_rises": [9] * 8}, machine="other")
    history.write("cut.json", "{")
    history.report()
    return (history.out / "index.html").as_uri()


@pytest.mark.parametrize("name", ["run_url", "history_url"])
def test_on_a_phone_in_both_colour_schemes(name, visit, request):
    page = visit(request.getfixturevalue(name))
    page.evaluate("openEverything()")
    assert page.evaluate("document.documentElement.scrollWidth") <= WIDTH
    for scheme, background in (("dark", "rgb(18, 21, 26)"), ("light", "rgb(255, 255, 255)")):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == background
        contrasts = page.evaluate("contrasts()")
        assert len(contrasts) > 50
        assert [(text, ratio) for text, ratio in contrasts if ratio < 4.5] == []


@pytest.mark.parametrize(("name", "view"), [("run_url", ""), ("history_url", "#filter=rises")])
def test_the_tab_key_reaches_every_control_and_shows_where_it_is(name, view, visit, request):
    page = visit(request.getfixturevalue(name) + view)
    page.evaluate("openEverything()")
    count = page.evaluate("watchFocus()")
    assert count > 10
    for _ in range(count - 1):
        page.keyboard.press("Tab")
    assert page.evaluate("notYetFocused()") == []


def test_the_first_screen_names_the_fault_and_leads_to_its_reproducer(visit, run_url):
    page = visit(run_url)
    expect(page.locator("h1")).to_have_text("A fault was found in truestep's SGD")
    expect(page.locator("header")).to_be_in_viewport(ratio=1)
    page.locator("header a").first.press("Enter")
    finding = page.locator(":target")
    expect(finding).to_be_in_viewport()
    assert finding.locator("dt").all_inner_texts() == ["input", "expected", "actual"]
    assert finding.locator("dd").all_inner_texts() == ["x" * 200, "0.5", HOSTILE]

    finding.get_by_role("button", name="Copy script").press("Enter")
    expect(finding.get_by_role("status")).to_contain_text("Copied")
    page.evaluate("document.body.appendChild(document.createElement('textarea')).focus()")
    page.keyboard.press("ControlOrMeta+v")
    expect(page.locator("textarea")).to_have_value(SCRIPT)

    page.evaluate("delete Navigator.prototype.clipboard")  # As on a page that is served over plain HTTP.
    finding.get_by_role("button", name="Copy script").press("Enter")
    expect(finding.get_by_role("status")).to_contain_text("The script is selected")
    assert page.evaluate("getSelection().getRangeAt(0).toString()") == SCRIPT


def test_a_phone_cuts_no_figure_and_no_name(visit, results, make, tmp_path):
    target = "schedulefree:AdamWScheduleFree"
    found = results() | {"subjects": [make.subject(make.finding("fault", "runs", "Wrong"), target=target)]}
    (path := tmp_path / "index.html").write_text(run_page.render(found | {"verdict": "fault"}), "utf-8")
    page = visit(path.as_uri())
    page.evaluate("openEverything()")
    hidden = page.locator(".scroll:has(.figures)").evaluate_all(
        "all => all.map(x => x.scrollWidth - x.clientWidth)"
    )
    assert set(hidden) == {0}
    assert page.evaluate("linesOf('h1', 'AdamWScheduleFree')") == 1


def test_the_list_and_a_chart(visit, history_url):
    page = visit(history_url)
    rows = page.locator(".series")
    expect(page.locator("h1")).to_have_text(
        "1 problem in the latest results, and a regression in 1 of 48 series"
    )
    expect(rows).to_have_count(40)
    expect(rows.nth(1)).to_contain_text("+50.0%")
    page.locator("#more").press("Enter")
    expect(rows).to_have_count(48)
    expect(rows.nth(40).locator("summary")).to_be_focused()

    page.get_by_role("link", name="time_rises").press("Enter")
    expect(page.locator(".series[open] summary")).to_be_focused()
    expect(page.locator(".detail li")).to_contain_text("+50.0% in 00030003..00040004")
    expect(page.locator(".readout")).to_contain_text("1.5 s · 000700070007")
    page.locator(".detail svg").press("ArrowLeft")
    expect(page.locator(".readout")).to_contain_text("1.5 s · 000600060006")
    page.locator(".detail svg").hover(position={"x": 58, "y": 100})
    expect(page.locator(".readout")).to_contain_text("1 s · 000000000000")
    page.locator("#clear").press("Enter")
    expect(rows).to_have_count(40)


def view(page):
    """The controls' values, the number of rows, the first of them and those that are open."""
    return page.evaluate(
        """() => {
            const all = (selector) => [...document.querySelectorAll(selector)];
            const names = (selector) => all(`${selector} .name`).map((x) => x.firstChild.data);
            const values = all("#controls :is(input, select)").map((x) => x.value);
            return [values, all(".series").length, names(".series")[0], names(".series[open]")];
        }"""
    )


def test_the_view_survives_a_reload_a_shared_link_and_going_back(visit, history_url):
    page = visit(history_url)
    views = [view(page)]
    for act in (
        lambda: page.get_by_label("Sort").select_option("best"),
        lambda: page.locator(".series summary").first.press("Enter"),
        lambda: page.get_by_label("Filter by name").press_sequentially("RISES"),
        lambda: page.get_by_label("Machine and environment").select_option("other · py3.11"),
    ):
        act()
        views.append(view(page))
        if len(views) == 3:
            link = page.url
    assert views[1:] == [
        [["", "", "", "best"], 40, HOSTILE, []],
        [["", "", "", "best"], 40, HOSTILE, [HOSTILE]],
        [["RISES", "", "", "best"], 2, "time_rises", []],
        [["RISES", "other · py3.11", "", "best"], 1, "time_rises", ["time_rises"]],
    ]
    page.reload()
    assert view(page) == views[-1]
    expect(page.locator(".readout")).to_contain_text("9 s")
    for earlier in reversed(views[:-1]):
        page.go_back()
        assert view(page) == earlier
    page.go_forward()
    assert view(page) == views[1]
    assert view(visit(link)) == views[2]
    expect(page.locator(".detail svg")).to_be_in_viewport()


def test_a_link_opens_a_series_far_down_and_says_which_it_cannot_find(visit, history_url):
    page = visit(f"{history_url}#sort=constructor&open=time_steady_43|box · py3.11|seconds&open=gone")
    assert view(page) == [["", "", "", "worst"], 41, "time_" * 30, ["time_steady_43"]]
    expect(page.locator(".detail svg")).to_be_in_viewport()
    expect(page.locator("#count")).to_contain_text("this report does not have: gone")


def test_a_chart_shows_a_gradual_rise_and_a_change_of_environment_under_an_earlier_link(visit, history):
    for number in range(30):
        python = "py3.12.3" if number < 20 else "py3.12.4"
        history.add(number, {"time_creeps": [[1.03**number]]}, env=python)
    history.report()
    link = "#setting=box · py3.12.3&open=time_creeps|box · py3.12.3|seconds"
    page = visit((history.out / "index.html").as_uri() + link)
    assert view(page) == [["", "box · py3.12", "", "worst"], 1, "time_creeps", ["time_creeps"]]
    assert page.locator(".detail li").all_inner_texts() == [
        "2.36× in 00000000..00290029, gradually over 29 results; "
        "the environment changed meanwhile: py3.12.3 to py3.12.4",
        "▼ The environment changes at 00200020: py3.12.3 to py3.12.4",
    ]
    expect(page.locator("path.shift")).to_have_count(0)
    chart, stretch, mark = (
        page.locator(f".detail {x}").bounding_box() for x in ("svg", "path.stretch", "path.environment")
    )
    assert stretch["width"] > 0.7 * chart["width"]
    assert (mark["x"] - stretch["x"]) / stretch["width"] == pytest.approx(2 / 3, abs=0.05)
