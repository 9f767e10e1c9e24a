"""Runs Model Explorer in headless Chromium, with external requests blocked."""

import json
import shutil
from contextlib import contextmanager
from urllib.parse import parse_qs, urlsplit

import pytest

from benchmarks.view_export import build_transformer_graphs
from gradsmith.view.readers.dispatch import read_diagram
from gradsmith.view.renderers import explorer_server
from tests.view.helpers import make_module_with_name

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM_PATH = shutil.which("chromium")
pytestmark = pytest.mark.skipif(
    not CHROMIUM_PATH or not explorer_server.find_web_app(),
    reason=f"needs Chromium, and `{explorer_server.INSTALL_COMMAND}`",
)
TIMEOUT_MS = 120_000


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        playwright.expect.set_options(timeout=TIMEOUT_MS)
        browser = driver.chromium.launch(
            executable_path=CHROMIUM_PATH,
            args=[
                "--disable-quic",
                "--enable-unsafe-swiftshader",
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            ],
        )
        yield browser
        browser.close()


@contextmanager
def open_page(browser, graphs):
    """Yield a page that shows `graphs`. Fail on a script error or external request."""
    errors = []

    def block_request(route):
        errors.append(route.request.url)
        route.abort()

    with explorer_server.serve_diagram(read_diagram(graphs)) as page_url:
        page = browser.new_page(viewport={"width": 1200, "height": 750})
        page.set_default_timeout(TIMEOUT_MS)
        page.route(
            lambda url: urlsplit(url).netloc != urlsplit(page_url).netloc, block_request
        )
        page.on("pageerror", errors.append)
        page.goto(page_url)
        playwright.expect(page.locator("info-panel")).to_contain_text("op node count")
        yield page
        page.close()
    assert not errors


def parse_pane_state(page_url):
    page_data = json.loads(parse_qs(urlsplit(page_url).query)["data"][0])
    return page_data["uiState"]["paneStates"][0]


def get_expanded_groups(page_url):
    return parse_pane_state(page_url)["deepestExpandedGroupNodeIds"]


def wait_until_rendered(page, screenshot_path):
    """Wait until two consecutive screenshots are identical."""
    previous = None
    while previous != (previous := page.screenshot(path=screenshot_path)):
        page.wait_for_timeout(500)


def select_by_search(page, query, label, node_id):
    page.locator("search-bar input").fill(query)
    result = page.locator("search-bar").get_by_text(label, exact=True)
    result.first.click(modifiers=["Alt"])
    page.wait_for_url(lambda url: parse_pane_state(url)["selectedNodeId"] == node_id)


def test_backward_group_expands_and_search_selects_node(browser, tmp_path):
    graphs = build_transformer_graphs(layer_count=12)
    gelu_backward = next(
        node
        for node in graphs.backward.graph.nodes
        if "gelu_backward" in str(node.target)
        and node.meta["gradsmith"].module.startswith("layers.7.")
    )
    provenance = gelu_backward.meta["gradsmith"]
    with open_page(browser, graphs) as page:
        panel = page.locator("info-panel")
        playwright.expect(panel).to_contain_text("saved bytes")

        select_by_search(page, "^backward$", "backward", "backward___group___")
        assert get_expanded_groups(page.url) == []
        # The graph is a single canvas. A search centers its result, so click there.
        wait_until_rendered(page, tmp_path / "folded.png")
        page.locator("webgl-renderer").dblclick()
        page.wait_for_url(
            lambda url: get_expanded_groups(url) == ["backward___group___"]
        )

        select_by_search(
            page, f"id:{gelu_backward.name}$", "aten.gelu_backward", gelu_backward.name
        )
        group_id = "/".join(["backward", *provenance.module.split(".")]) + "___group___"
        assert group_id in get_expanded_groups(page.url)
        for expected_text in (
            provenance.rule,
            provenance.forward,
            "{}:{}".format(*provenance.source),
        ):
            playwright.expect(panel).to_contain_text(expected_text)
        wait_until_rendered(page, tmp_path / "search_result.png")


def test_html_in_name_is_displayed_as_text(browser, tmp_path):
    name = "<img src=x>'a/b' 层"
    with open_page(browser, make_module_with_name(name)) as page:
        node_id = read_diagram(make_module_with_name(name)).nodes[1].name
        select_by_search(page, "img src", name, node_id)
        playwright.expect(page.locator("info-panel")).to_contain_text(f"{name}.inner")
        assert page.locator("img[src=x]").count() == 0
        wait_until_rendered(page, tmp_path / "name.png")
