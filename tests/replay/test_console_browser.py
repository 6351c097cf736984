"""Tests `explain`, and the console in headless Chromium, on the example recording."""

import csv
import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.harness.processes import Component, fetch_url, reserve_port
from tests.harness.product import TRIMTAB_EXECUTABLE
from tests.support.browser import launch_browser
from tests.support.cli_runner import run_cli_in_process

RECORDING_PATH = Path(__file__).parents[2] / "examples" / "zone-outage.jsonl.gz"
PAGE_PATHS = ("/", "/workloads", "/workloads/shop/web", "/report", "/drill", "/workloads/shop/missing")


class ReplayServer(Component):
    def open(self):
        listen_address = f"127.0.0.1:{reserve_port()}"
        self.url = f"http://{listen_address}"
        command = [TRIMTAB_EXECUTABLE, "replay", RECORDING_PATH, "--serve", f"--listen={listen_address}"]
        self.add_process("replay", command, readiness_probe=lambda: fetch_url(f"{self.url}/healthz")).start()


@pytest.fixture(scope="module")
def url():
    with ReplayServer() as replay:
        yield replay.url


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as chromium:
        yield chromium


@pytest.fixture(scope="module")
def shared_page(browser, url):
    """One page for all tests, since opening a page takes longer than any test."""
    page, policy_violations = browser.new_page(base_url=url), []
    page.on("request", lambda request: request.url.startswith(url) or policy_violations.append(request.url))
    page.on("console", lambda message: "Security Policy" in message.text and policy_violations.append(message.text))
    return page, policy_violations


@pytest.fixture
def page(shared_page):
    """Fails the test if a page requests another origin or violates its Content-Security-Policy."""
    page, policy_violations = shared_page
    policy_violations.clear()
    page.set_viewport_size({"width": 1280, "height": 720})
    yield page
    assert policy_violations == []


def test_explain_shows_eviction_and_refusal_reasons(url):
    output = " ".join(run_cli_in_process("explain", "shop/web", "--recording", RECORDING_PATH).stdout.split())
    assert "(verified) Reason: Skew on topology.kubernetes.io/zone is 3, over maxSkew 1." in output
    assert "(pdb) Blocked because: PDB web allows no disruption now" in output
    assert " ".join(run_cli_in_process("explain", "shop/web", "--server", url).stdout.split()) == output


def test_explain_shows_resize_reasons(url):
    checkout, search = (
        json.loads(run_cli_in_process("explain", f"shop/{name}", "--server", url, "-o", "json").stdout)
        for name in ("checkout", "search")
    )
    reasons = [event["why"] for event in checkout["timeline"] if event["title"].startswith("Evicted")]
    assert len(reasons) == 2
    assert all("above the upper bound" in reason for reason in reasons)
    assert (checkout["size"]["code"], search["size"]["code"]) == ("right-sized", "no-vpa")


def test_overview_links_to_eviction_and_refusal_reasons(page):
    page.goto("/")
    expect(page.get_by_role("banner")).to_contain_text("Replay")
    expect(page.get_by_role("contentinfo")).to_contain_text("a replay of zone-outage.jsonl.gz")
    expect(page.locator("#at-risk")).to_contain_text("shop/search")
    page.locator("#actions").get_by_role("link", name="shop/web").first.click()

    entries = page.locator("#timeline li")
    evictions = entries.filter(has_text="Evicted web-")
    expect(evictions).to_have_count(2)
    expect(evictions.last).to_contain_text("is 3, over maxSkew 1")
    expect(evictions.last).to_contain_text("predicted placement zone-c")
    expect(entries.filter(has_text="PDB web allows no disruption now").first).to_contain_text("Blocked")
    expect(page.locator("#spread")).to_contain_text("Within maxSkew")
    expect(page.locator("#size")).to_contain_text("it has no update mode")
    expect(page.locator("#zones b")).to_have_text(["2", "2", "2"])


def test_charts_draw_usage_request_and_recommendation(page):
    page.goto("/workloads/shop/checkout")
    chart = page.get_by_role("img", name="CPU of app over time")
    chart_box = chart.bounding_box()
    used, requested, recommended = (
        chart.locator(f"path.{line}").first.bounding_box() for line in ("used", "requested", "recommended")
    )
    assert min(line["width"] for line in (used, requested, recommended)) > 0.8 * chart_box["width"]
    assert (
        chart_box["y"]
        < requested["y"]
        < recommended["y"]
        < used["y"] + used["height"]
        < chart_box["y"] + chart_box["height"]
    )


def test_workload_page_is_reachable_by_keyboard(page):
    def press_tab_until_focused(target):
        for _ in range(30):
            page.keyboard.press("Tab")
            if target.evaluate("element => element === document.activeElement"):
                return expect(target).to_have_css("outline-style", "solid")
        pytest.fail(f"Tab never reaches {target}")

    page.goto("/workloads")
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Skip to content")).to_be_focused()
    page.keyboard.press("Enter")
    press_tab_until_focused(page.get_by_role("searchbox"))
    page.keyboard.type("check\n")
    expect(page.locator("tbody tr")).to_have_count(1)
    press_tab_until_focused(page.get_by_role("link", name="shop/checkout"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("shop/checkout")


def test_column_sort_toggles_and_applies_to_export(page):
    page.goto("/workloads")
    for order, expected_first_row in (("descending", "shop/web"), ("ascending", "shop/checkout")):
        page.get_by_role("link", name="Used CPU").click()
        expect(page.locator("th[aria-sort]")).to_have_attribute("aria-sort", order)
        expect(page.locator("tbody a").first).to_have_text(expected_first_row)
    with page.expect_download() as download:
        page.get_by_role("link", name="Export CSV").click()
    rows = csv.DictReader(Path(download.value.path()).read_text().splitlines())
    assert [row["name"] for row in rows] == ["checkout", "search", "web"]


def test_outage_page_shows_pdb_violation(page):
    page.goto("/")
    page.get_by_role("link", name="Outage simulation").click()
    page.get_by_role("link", name="zone-c").click()
    expect(page.locator("#outcome h2")).to_have_text("If zone-c is lost")
    expect(page.locator("#outcome li").filter(has_text="shop/web")).to_contain_text("violates PDB web")


def test_color_scheme_follows_system_preference(page):
    page.goto("/")
    brightness_script = "name => +getComputedStyle(document.body)[name].match(/\\d+/)[0]"
    for scheme, sign in (("light", 1), ("dark", -1)):
        page.emulate_media(color_scheme=scheme)
        assert (
            sign * (page.evaluate(brightness_script, "backgroundColor") - page.evaluate(brightness_script, "color"))
            > 150
        )


def test_pages_fit_narrow_viewport(page):
    page.set_viewport_size({"width": 340, "height": 700})
    for path in PAGE_PATHS:
        page.goto(path)
        assert page.evaluate("document.documentElement.scrollWidth") <= 340, path
