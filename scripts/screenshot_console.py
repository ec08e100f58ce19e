"""Take the README's picture of the console: python scripts/screenshot_console.py URL docs/console.png

The server at URL must have microsoft/resnet-50, exported as a folder, under the name resnet. The picture that it is
asked about is drawn here. This needs Playwright and Chromium.
"""

import io
import shutil
import sys

from PIL import Image, ImageDraw
from playwright.sync_api import expect, sync_playwright

SIDE, SMOOTHING = 256, 4
# Without these, Chromium calls its maker's servers.
FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


def clock():
    """A PNG file of a clock on a wall."""
    side = SIDE * SMOOTHING
    face = Image.new("RGBA", (side, side))

    def ray(degrees, start, end, width, colour="#20242c"):
        layer = Image.new("RGBA", face.size)
        ImageDraw.Draw(layer).line([(side / 2, side * (0.5 - reach)) for reach in (start, end)], colour, width)
        face.alpha_composite(layer.rotate(-degrees))

    ImageDraw.Draw(face).ellipse([side * 0.17] * 2 + [side * 0.83] * 2, "#fbf8f0", "#5a3a22", width=36)
    for minute in range(60):
        ray(6 * minute, *((0.265, 0.28, 4) if minute % 5 else (0.23, 0.28, 14)))
    ray(305, -0.03, 0.15, 22)
    ray(60, -0.03, 0.23, 14)
    ray(200, -0.05, 0.25, 6, "#c0392b")
    picture = Image.alpha_composite(Image.new("RGBA", face.size, "#9fb8c8"), face)
    picture.convert("RGB").resize((SIDE, SIDE), Image.Resampling.LANCZOS).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def main(url, path):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        page = browser.new_page(viewport={"width": 1360, "height": 880}, device_scale_factor=1.5)
        page.goto(f"{url}/#resnet")
        page.wait_for_selector("#canvas svg")
        page.set_input_files(".field input", {"name": "clock.png", "mimeType": "image/png", "buffer": clock()})
        page.wait_for_selector(".thumbnail")
        page.get_by_label("Gradient", exact=True).check()
        # The first request compiles the gradient.
        for _ in range(2):
            page.click("#send")
            expect(page.locator(".pair")).to_be_visible(timeout=120_000)
        page.locator(".node", has_text="stages.1").evaluate("box => box.scrollIntoView({block: 'center'})")
        page.screenshot(path=path)


if __name__ == "__main__":
    main(*sys.argv[1:])
