"""The page around a model: keys, banners, a phone's width, and the API browser."""

from playwright.sync_api import expect

from browsing import find, run_copied_command, scaling, visit
from servers import EXAMPLES, start_server


def test_keys_and_devices(page, tmp_path):
    def enter(key):
        page.fill("#key", key)
        page.press("#key", "Enter")

    (tmp_path / "keys").write_text("evaluate reader-key\n")
    banner = page.locator("#notices .error")
    with start_server(tmp_path, keys=tmp_path / "keys", files=[EXAMPLES / "affine.json"]) as server:
        page.goto(server.url)
        expect(banner).to_contain_text("needs an API key")
        enter("wrong-key")
        expect(banner).to_contain_text("not one of this server's")
        enter("“reader-key”")
        expect(banner).to_contain_text("has the character “")
        enter("reader-key")
        expect(page.locator(".device")).to_contain_text("ready")
        page.wait_for_selector("#canvas svg")
        expect(banner).to_have_count(0)
        assert "z" in run_copied_command(page, tmp_path, GRAPHMILL_KEY="reader-key")[0]["outputs"]
        assert "reader-key" not in page.inner_text("#command")
    expect(banner).to_contain_text("does not answer")


def test_a_banner_goes_with_its_cause(page, server):
    visit(page, server, "affine")
    find(page, "nothing like it")
    expect(page.locator("#notices .error")).to_contain_text("nothing like it")
    page.fill("#find", "x")
    expect(page.locator("#notices .error")).to_have_count(0)


def test_a_phone_shows_the_name_and_needs_no_sideways_scrolling(page, server):
    page.set_viewport_size({"width": 360, "height": 740})
    visit(page, server, "a-model-with-quite-a-long-name", scaling(1))
    expect(page.locator("#summary b")).to_be_in_viewport(ratio=1)
    page.click("#send")
    expect(page.locator(".tensor canvas")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_api_browser(page, server):
    page.goto(f"{server.url}/docs")
    page.click("#operations-server-list_devices")
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text("memoryBudget")
