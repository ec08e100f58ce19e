"""The console in a headless browser, against a real server. `.ci/console` installs what this needs.

The browser is Chromium, or Firefox with CONSOLE_BROWSER=firefox.
"""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from servers import EXAMPLES, start_server

expect.set_options(timeout=30_000)
# Without these, Chromium calls its maker's servers.
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("console"), files=[EXAMPLES / "affine.json"]) as running:
        yield running


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        if os.environ.get("CONSOLE_BROWSER") == "firefox":
            # This channel drives an ordinary Firefox, over WebDriver BiDi.
            path = shutil.which("firefox-esr") or shutil.which("firefox")
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=path)
        else:
            yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser):
    """A page that must not throw, break its security policy, or ask anything of another host."""
    faults = []
    own = ("http://127.0.0.1:", "blob:http://127.0.0.1:", "data:")
    with browser.new_context(viewport={"width": 1360, "height": 860}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: "Content Security" in said.text.replace("-", " ") and faults.append(said.text))
        page.on("request", lambda sent: sent.url.startswith(own) or faults.append(sent.url))
        yield page
    assert not faults
