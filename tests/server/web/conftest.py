import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.scripted import scripted

expect.set_options(timeout=30_000)

_UNUSED_FEATURES = [
    # The full browser builds parts of each window as web pages, which cost more than the page under test.
    "InitialWebUI",
    "PreloadTopChromeWebUI",
    "SpareRendererForSitePerProcess",
    "WebUIOmniboxAimPopup",
    "WebUIOmniboxPopup",
    "WebUIReloadButton",
    # This list replaces Playwright's own, which has these since they use the network or hold up input.
    "DialMediaRouteProvider",
    "MediaRouter",
    "OptimizationHints",
    "PaintHolding",
    "Translate",
]
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    f"--disable-features={','.join(_UNUSED_FEATURES)}",
]


@pytest.hookimpl(tryfirst=True)  # before -m selects by the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


# Not for the whole session: while Playwright is open, its event loop keeps `asyncio.run` from working.
@pytest.fixture(scope="package")
def browser():
    if not (chromium := shutil.which("chromium-headless-shell") or shutil.which("chromium")):
        pytest.skip("there is no chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_FLAGS)


_NOTE_COPIES = """if (window.Clipboard) {
  const { writeText } = Clipboard.prototype;
  Clipboard.prototype.writeText = function (text) { return (window.lastCopy = writeText.call(this, text)); };
}"""


@pytest.fixture(scope="package")
def actor(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("scripted"), "thinks") as server:
        yield server


@pytest.fixture
def visit(browser):
    """Opens the page. Afterwards it must have asked for nothing outside `url`, and logged no error."""
    contexts = []
    faults = []

    def opened(url, *, failed_requests=False, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.add_init_script(_NOTE_COPIES)

        def logged(message):
            if message.type == "error" and not (failed_requests and "Failed to load" in message.text):
                faults.append(message.text)

        page.on("console", logged)
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.goto(url)
        return page

    yield opened
    for context in contexts:
        context.close()
    assert faults == []
