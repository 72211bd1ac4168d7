"""The page, in headless Chromium with no network."""

import shutil
from contextlib import suppress

import pytest
from matrices import create_positive_definite
from test_report_graphs import CHOLESKY, MARKUP_NAME, load_tree_with_markup

import lambdapack as lp

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium")


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def open_page(browser, tmp_path):
    page, errors = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda request: request.url.startswith("http") and errors.append(request))

    def open_page(report, *tabs):
        """Draw `tabs`, and then select the first tab."""
        report.save(tmp_path / "page.html")
        page.goto((tmp_path / "page.html").as_uri())
        for tab in *tabs, 0:
            page.get_by_role("tab").nth(tab).dispatch_event("click")
            page.wait_for_selector(".drawn:not([hidden]) svg")
        return page

    yield open_page
    page.close()
    assert not errors


def repeat_until(page, action, condition):
    """Plotly drops mouse events during a redraw, and has no signal for its end."""
    for _ in range(30):
        action()
        with suppress(playwright.TimeoutError):
            return page.wait_for_function(f"() => {condition}", timeout=1000)
    pytest.fail(f"never true: {condition}")


def click_and_read_details(page, locator):
    """Plotly attributes a click to the hovered point, so hover first."""

    def hover_and_click():
        box = locator.bounding_box()
        page.mouse.move(0, 0)
        page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        with suppress(playwright.TimeoutError):
            page.wait_for_selector(".drawn:not([hidden]) .hovertext", timeout=1000)
            page.mouse.down()
            page.mouse.up()

    repeat_until(page, hover_and_click, "document.querySelector('#details h2')")
    return page.inner_text("#details")


def test_a_click_shows_a_task_and_the_wheel_zooms(open_page):
    page = open_page(CHOLESKY.graph(A=(4, 4)))
    traces = page.locator("main > div").first.locator(".scatterlayer .trace")
    assert [trace.locator(".point").count() for trace in traces.all()] == [4, 6, 6, 4, 10]
    details = click_and_read_details(page, traces.nth(3).locator(".point").last)
    for text in "A[i, j] = gemm(", "k = 1, i = 3, j = 2", "L[3, 1]", "parents (3)", "children (1)":
        assert text in details
    page.get_by_role("button", name="trsm(k=2, i=3)").click()
    assert page.inner_text("#details h2") == "trsm(k=2, i=3)"

    width = "document.querySelector('.drawn').layout.xaxis.range.reduce((a, b) => b - a)"
    before = page.evaluate(width)
    page.mouse.move(400, 400)
    repeat_until(page, lambda: page.mouse.wheel(0, -300), f"{width} < {before}")


def test_names_and_source_are_escaped(open_page):
    page = open_page(load_tree_with_markup().graph(A=(4, 1)), 1, 2)
    details = click_and_read_details(page, page.locator(".scatterlayer .point").first)
    assert MARKUP_NAME in details and "<img src=x" in details
    assert page.locator(".legendtext").first.text_content() == MARKUP_NAME
    assert MARKUP_NAME in page.locator("main pre").text_content()
    assert page.locator("img, b").count() == 0


def test_plans_and_traces_show_timelines(open_page):
    options = {"tile": 1024, "rates": lp.Rates(gflops=50)}
    page = open_page(CHOLESKY.plan((4096, 4096), workers=4, **options), 1)
    assert page.get_by_role("tab").all_inner_texts() == ["Parallelism", "Time by workers"]
    page = open_page(CHOLESKY.plan((4096, 4096), threads=4, **options), 1, 2, 3)
    assert "Simulated timeline" in page.inner_text("nav")
    with lp.trace() as trace:
        CHOLESKY(create_positive_definite(600), tile=300, recipe=[])
    page = open_page(trace)
    bars = page.locator(".barlayer .point")
    assert bars.count() == 4
    widest = max(bars.all(), key=lambda bar: bar.bounding_box()["width"])
    assert "ran from" in click_and_read_details(page, widest)
