"""The console in headless Chromium, against a real server. `.ci/console` installs what this needs."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from drawn_graphs import HOSTILE_NAMES, chain, graph, layers
from graphs import WITH_DEFAULT
from servers import EXAMPLES, start_server

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("console"), files=[EXAMPLES / "affine.json"]) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])


@pytest.fixture
def page(browser):
    """A page that must not throw, break its security policy, or ask anything of another host."""
    faults = []
    with browser.new_context(viewport={"width": 1360, "height": 860}) as context:
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda sent: sent.url.startswith(("http://127.0.0.1:", "data:")) or faults.append(sent.url))
        yield page
    assert not faults


def visit(page, server, name, model=None):
    if model:
        server.client.put(f"/v1/models/{name}", json=model).raise_for_status()
    page.goto(f"{server.url}/#{name}")
    page.wait_for_selector("#canvas svg")


def box(page, text):
    return page.locator(".node", has_text=text).first


def drop(page, name, content):
    script = (
        "([name, text]) => { const held = new DataTransfer(); held.items.add(new File([text], name)); return held }"
    )
    page.dispatch_event("main", "drop", {"dataTransfer": page.evaluate_handle(script, [name, content])})


def run_copied_command(page, folder, **variables):
    page.click("#copy")
    expect(page.locator("#status")).to_have_text("Copied")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = page.evaluate("navigator.clipboard.readText()")
    return json.loads(subprocess.check_output(["sh", "-ec", command], cwd=folder, env={"PATH": path, **variables}))


def test_drop_unfold_and_click(page, server):
    visit(page, server, "affine")
    drop(page, "three layers.json", json.dumps(layers()))
    expect(page.locator("#summary b")).to_have_text("three_layers")
    expect(page.locator(".node")).to_have_count(6)
    expect(page.locator(".edge").first).to_contain_text("B\N{MULTIPLICATION SIGN}3")
    page.fill("#editor", '{"inputs": {"x": [[0, 0.25, -1]]}}')
    box(page, "layer0").click()
    expect(page.locator("td")).to_have_text(["0", f"{math.tanh(0.5):.5g}", f"{math.tanh(-2):.5g}"])
    expect(page.locator(".tensor canvas")).to_be_visible()

    box(page, "layer0").dblclick()
    expect(page.locator(".node")).to_have_count(7)
    box(page, "W 3").click()
    expect(page.locator("td")).to_have_text(["0", "0.5", "-2"])
    page.locator(".chips button", has_text="W").click()
    expect(page.locator("td")).to_have_text(list("200020002"))
    page.locator(".cluster text", has_text="layer0").click()
    expect(page.locator(".node")).to_have_count(6)


def test_a_drop_neither_replaces_a_model_unasked_nor_hides_an_error(page, server):
    visit(page, server, "kept", layers())
    with page.expect_event("dialog") as asked:
        page.once("dialog", lambda dialog: dialog.dismiss())
        drop(page, "kept.json", json.dumps(chain(2)))
    assert "next version of kept" in asked.value.message
    drop(page, "notes.txt", "not a model")
    expect(page.locator("#notice.error")).to_be_visible()
    assert server.client.get("/v1/models/kept").json()["version"] == 1


def test_edit_send_and_copy(page, server, tmp_path):
    visit(page, server, "affine")
    page.fill("#editor", '{"inputs": {"x": [[1, 2]]}}')
    page.click("#send")
    expect(page.locator("#details .error")).to_contain_text("Input 'x'")
    page.fill("#editor", '{"inputs": {"x": [[1, 2, 3]]}, "reductions": [{"name": "it\'s", "of": "z", "op": "Sum"}]}')
    page.press("#editor", "Control+Enter")
    expect(page.locator("td")).to_have_text(["4.5", "4.5", "9"])
    assert run_copied_command(page, tmp_path)["reductions"]["it's"]["data"] == [9]


def test_an_input_with_a_default_is_left_at_it(page, server):
    server.client.put("/v1/models/defaulted", content=WITH_DEFAULT).raise_for_status()
    visit(page, server, "defaulted")
    assert list(json.loads(page.input_value("#editor"))["inputs"]) == ["x"]


@pytest.mark.parametrize("number", ["9007199254740993", "9007199254740993.0", "9.007199254740993e15"])
def test_a_large_number_is_passed_on_as_it_was_written(page, server, number):
    visit(page, server, "affine")
    page.fill("#editor", f'{{"inputs": {{"x": [[{number}, 2, 3]]}}}}')
    with page.expect_request("**/evaluate?*") as sent:
        box(page, "Times").click()
    assert f"[{number}," in sent.value.post_data


def test_a_large_input_travels_as_a_file(page, server, tmp_path):
    model = graph([{"name": "y", "op": "Negate", "inputs": ["x"]}], inputs=[{"name": "x", "shape": [2, 32, 32]}])
    visit(page, server, "image", model)
    page.click("#send")
    expect(page.locator(".tensor")).to_contain_text("[1, 2, 32, 32]")
    assert set(run_copied_command(page, tmp_path)["outputs"]["y"]["data"]) == {-1}
    np.save(tmp_path / "mine.npy", np.arange(2048, dtype=np.float32).reshape(1, 2, 32, 32))
    page.set_input_files("#attachments input", tmp_path / "mine.npy")
    page.click("#send")
    page.fill(".tensor input", "1")
    expect(page.locator("td").first).to_have_text("-1024")


def test_names_stay_text(page, server):
    visit(page, server, "hostile", chain(len(HOSTILE_NAMES), HOSTILE_NAMES))
    for index, name in enumerate(HOSTILE_NAMES, 2):
        assert name in page.locator(f"#node{index - 1}").text_content().replace("\N{WORD JOINER}", "")
        page.click(f"#node{index - 1}")
        expect(page.locator(".tensor b")).to_have_text(name)
    assert page.locator("main img, aside img, main [href], aside [href]").count() == 0


def test_a_thousand_nodes_stay_readable(page, server):
    visit(page, server, "long", chain(1000))
    folded = page.locator(".node").count()
    assert folded < 40
    box(page, "Part 2").dblclick()
    expect(page.locator(".cluster")).to_have_count(1)
    assert folded < page.locator(".node").count() < 120
    page.fill("#find", "n999")
    page.press("#find", "Enter")
    expect(page.locator(".node.selected")).to_be_in_viewport()
    assert page.locator(".node.selected text").first.bounding_box()["height"] >= 11


def test_many_weights_do_not_push_the_values_out_of_view(page, server):
    weights = [{"name": f"a.long.name.for.weight.number.{index}", "value": [1, 2, 3]} for index in range(30)]
    names = ["x", *(f"/group/n{index}" for index in range(30))]
    nodes = [{"name": names[at + 1], "op": "Plus", "inputs": [names[at], weights[at]["name"]]} for at in range(30)]
    visit(page, server, "weighty", graph(nodes, parameters=weights))
    page.click("#fold")
    box(page, "30 nodes").click()
    expect(page.locator(".tensor canvas")).to_be_in_viewport()


def test_keys_and_devices(page, tmp_path):
    (tmp_path / "keys").write_text("evaluate reader-key\n")
    with start_server(tmp_path, keys=tmp_path / "keys", files=[EXAMPLES / "affine.json"]) as server:
        page.goto(server.url)
        expect(page.locator("#devices")).to_contain_text("needs an API key")
        page.fill("#key", "reader-key")
        page.press("#key", "Enter")
        expect(page.locator(".device")).to_contain_text("ready")
        page.wait_for_selector("#canvas svg")
        assert "z" in run_copied_command(page, tmp_path, GRAPHMILL_KEY="reader-key")["outputs"]
        assert "reader-key" not in page.inner_text("#command")
    expect(page.locator("#devices")).to_contain_text("does not answer")


def test_the_api_browser(page, server):
    page.goto(f"{server.url}/docs")
    page.click("#operations-server-list_devices")
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text("memoryBudget")
