"""Take the README's picture of the console: python scripts/screenshot_console.py URL docs/console.png

It stores a model on the server at URL, and needs Playwright and Chromium.
"""

import json
import shutil
import sys

import numpy as np
from playwright.sync_api import sync_playwright

import graphmill


def tagger():
    """A small recurrent network with random weights. The slashes in its names make groups."""
    shapes = {"W1": [6, 32], "b1": [32], "W2": [32, 32], "W": [32, 24], "H": [24, 24], "W3": [24, 5], "b3": [5]}
    nodes = {
        "encoder/hidden": ("Dense", "signal", "W1", "b1"),
        "encoder/active": ("ReLU", "encoder/hidden"),
        "encoder/mixed": ("Dense", "encoder/active", "W2"),
        "encoder/features": ("LayerNormalization", "encoder/mixed"),
        "memory/fresh": ("Times", "encoder/features", "W"),
        "memory/previous": ("PastValue", "memory/state", "zero"),
        "memory/kept": ("Times", "memory/previous", "H"),
        "memory/sum": ("Plus", "memory/fresh", "memory/kept"),
        "memory/state": ("Tanh", "memory/sum"),
        "classifier/scores": ("Dense", "memory/state", "W3", "b3"),
        "classifier/tags": ("Softmax", "classifier/scores"),
    }
    return {
        "version": 1,
        "inputs": [{"name": "signal", "shape": [6], "dynamicAxes": ["batch", "sequence"]}],
        "constants": [{"name": "zero", "value": 0}],
        "parameters": [
            {"name": name, "shape": shape, "init": {"type": "uniform", "range": 0.2, "seed": seed}}
            for seed, (name, shape) in enumerate(shapes.items(), 1)
        ],
        "nodes": [{"name": name, "op": op, "inputs": operands} for name, (op, *operands) in nodes.items()],
        "outputs": ["classifier/tags"],
    }


def main(url, picture):
    with graphmill.Client(url) as client:
        client.upload("tagger", tagger())
    steps = np.sin(np.outer(np.arange(1, 17), np.arange(1, 7)) / 9).round(2).tolist()
    rows = ",\n".join(f"  {json.dumps(step)}" for step in steps)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1360, "height": 880}, device_scale_factor=1.5)
        page.goto(f"{url}/#tagger")
        page.locator(".node", has_text="memory").dblclick()
        page.wait_for_selector(".cluster")
        page.fill("#editor", f'{{"inputs": {{"signal": [[\n{rows}]]}}}}')
        page.locator("#editor").evaluate("editor => editor.scrollTo(0, 0)")
        page.click("#fit")
        page.locator(".node", has_text="Tanh").click()
        page.wait_for_selector(".tensor")
        page.screenshot(path=picture)


if __name__ == "__main__":
    main(*sys.argv[1:])
