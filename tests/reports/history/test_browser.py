import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

HOSTILE = "time_</script><img src=x onerror=alert(1)>"


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page_in_a_browser(history):
    steady = {f"time_steady_{i:02}": [1e-3] * 20 for i in range(45)}
    history.series({**steady, "time_rises": [1] * 10 + [1.5] * 10, HOSTILE: [2] * 10 + [1] * 10})
    history.series({"time_rises": [9] * 20}, machine="other")
    history.report()
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": 360, "height": 700}, color_scheme="dark", offline=True)
        troubles, requests = [], []
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda trouble: troubles.append(trouble))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((history.out / "index.html").as_uri())

        rows = page.locator(".series")
        expect(page.locator("h1")).to_have_text("A lasting rise in 1 of 48 series")
        expect(rows).to_have_count(40)
        expect(rows.first).to_contain_text("+50.0%")
        page.get_by_text("Show more").click()
        expect(rows).to_have_count(48)
        page.get_by_label("Sort").select_option("best")
        expect(rows.first).to_contain_text(HOSTILE)
        page.get_by_label("Filter by name").fill("RISES")
        expect(rows).to_have_count(2)
        page.get_by_label("Machine and environment").select_option("other · py3.11")
        expect(rows).to_have_count(1)
        expect(rows.first).to_contain_text("9 s")

        page.get_by_role("link", name="time_rises").click()
        expect(page.locator(".detail li")).to_contain_text("+50.0% in 00090009..00100010")
        expect(page.locator(".readout")).to_contain_text("1.5 s · 001900190019")
        page.locator(".detail svg").hover(position={"x": 58, "y": 100})
        expect(page.locator(".readout")).to_contain_text("1 s · 000000000000")

        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 21, 26)"
        assert (troubles, len(requests)) == ([], 1)
        browser.close()
