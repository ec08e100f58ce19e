"""What a user does on the console's page."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from drawn_graphs import graph


def negation(shape, **more):
    return graph([{"name": "y", "op": "Negate", "inputs": ["x"]}], inputs=[{"name": "x", "shape": shape, **more}])


def scaling(factor):
    nodes = [{"name": "y", "op": "ElementTimes", "inputs": ["x", "factor"]}]
    return graph(nodes, parameters=[{"name": "factor", "value": factor}])


def npy(values):
    np.save(buffer := io.BytesIO(), np.asarray(values, np.float32))
    return buffer.getvalue()


def png(pixels):
    Image.fromarray(np.asarray(pixels, np.uint8)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def store(server, name, model):
    server.client.put(f"/v1/models/{name}", json=model).raise_for_status()


def visit(page, server, name, model=None):
    if model:
        store(server, name, model)
    page.goto(f"{server.url}/#{name}")
    wait_for_model(page, name)


def wait_for_model(page, name):
    expect(page.locator("#summary b")).to_have_text(name)
    page.wait_for_selector("#canvas svg")


def box(page, text):
    return page.locator(".node", has_text=text).first


def field(page, name="x"):
    return page.locator("#form").get_by_label(name, exact=True)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def find(page, text):
    page.fill("#find", text)
    page.press("#find", "Enter")


def cells(page):
    return page.locator("#details td")


def drop(page, files, on="main"):
    """`files` has bytes, or a value for JSON, by name."""
    script = """(target, files) => {
        const dataTransfer = new DataTransfer();
        for (const [name, bytes] of files) dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
        target.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
    }"""
    contents = {name: each if isinstance(each, bytes) else json.dumps(each).encode() for name, each in files.items()}
    page.locator(on).first.evaluate(script, [[name, list(content)] for name, content in contents.items()])


def choose_file(page, path):
    page.locator(".field input[type=file]").last.set_input_files(path)
    expect(page.locator(".field .file")).to_contain_text(path.name)


def downloaded(page, button, folder):
    with page.expect_download() as started:
        press(page, button)
    path = folder / started.value.suggested_filename
    started.value.save_as(path)
    return path


def copied_command(page):
    page.click("#copy")
    expect(page.locator("#command")).to_be_visible()
    return page.locator("#command").text_content()


def run_copied_command(page, folder, **variables):
    """The replies, of which there are two if the page shows a before and an after."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    output = subprocess.check_output(["sh", "-ec", copied_command(page)], cwd=folder, env={"PATH": path, **variables})
    return [json.loads(line) for line in output.splitlines()]
