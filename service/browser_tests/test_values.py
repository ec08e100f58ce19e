"""Answers and values: labels, gradients over pictures and words, plots and tables."""

import io
import shutil
import wave

import numpy as np
import pytest
from playwright.sync_api import expect

from browsing import cells, choose_file, downloaded, drop, field, find, negation, npy, png, press, visit
from console_models import PICTURE_LABELS, SIDE, TEXT_LABELS, picture_classifier, text_classifier
from drawn_graphs import graph


def visit_folder(page, server, folder):
    with open(shutil.make_archive(folder, "zip", folder), "rb") as archive:
        server.client.put(f"/v1/models/{folder.name}", content=archive.read()).raise_for_status()
    visit(page, server, folder.name)


def pixels_of(canvas):
    script = "canvas => [...canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data]"
    return np.reshape(canvas.evaluate(script), (-1, int(canvas.get_attribute("width")), 4))[..., :3]


def test_from_a_picture_to_its_label_and_gradient(page, server, tmp_path):
    def glowing_columns():
        green = pixels_of(page.get_by_label("The gradient over the picture"))[..., 1]
        return np.flatnonzero(green.min(axis=0) > 100).tolist()

    visit_folder(page, server, picture_classifier(tmp_path / "colours"))
    drop(page, {"red.png": png(np.full((40, 40, 3), [255, 0, 0]))})
    expect(page.locator(".thumbnail")).to_have_js_property("naturalWidth", 40)
    page.click("#send")
    expect(page.locator(".ranking .label")).to_have_text(PICTURE_LABELS)
    expect(page.locator(".ranking .score")).to_have_text(["73.1%", "26.9%"])  # The logits are 0.5 and -0.5.
    for label, columns in zip(PICTURE_LABELS, (range(SIDE // 2), range(SIDE // 2, SIDE)), strict=True):
        press(page, f"Gradient of {label}")
        expect(page.get_by_role("heading", name=f"Gradient of “{label}”")).to_be_visible()
        assert glowing_columns() == list(columns)
    assert (pixels_of(page.get_by_label("The picture as the model sees it")) == [255, 0, 0]).all()


def test_from_a_sentence_to_its_label_gradient_and_attention(page, server, tmp_path):
    tokens = ["[CLS]", "the", "dog", "sat", "on", "a", "cat", "[SEP]"]
    visit_folder(page, server, text_classifier(tmp_path / "pets"))
    field(page, "text").fill("The dog sat on a cat")
    field(page, "Gradient").check()
    page.click("#send")
    expect(page.locator(".ranking .label")).to_have_text(TEXT_LABELS)
    expect(page.locator(".ranking .score")).to_have_text(["95.3%", "4.7%"])  # The logits are 4 and 1.
    expect(page.locator(".words span")).to_have_text(tokens)
    expect(page.locator(".words span:not([title='0'])")).to_have_text("cat")
    expect(page.locator(".words [title='4']")).to_have_css("background-color", "rgb(255, 190, 40)")
    press(page, "Gradient of dogs")
    expect(page.locator(".words span:not([title='0'])")).to_have_text("dog")

    find(page, "model/attention")
    expect(page.locator(".map .down span")).to_have_text(tokens)
    expect(page.locator(".map .across span")).to_have_text(tokens)
    lightness = pixels_of(page.get_by_label("A heat map of the values")).sum(axis=-1)
    assert np.unravel_index(lightness.argmin(), lightness.shape) == (tokens.index("cat"),) * 2


def test_a_sound(page, server):
    nodes = [{"name": "samples", "op": "DecodeAudio", "inputs": ["clip"]}]
    visit(page, server, "listener", graph(nodes, inputs=[{"name": "clip", "shape": [], "dtype": "string"}]))
    with wave.open(content := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(np.array([0, 16384, -8192], "<i2").tobytes())
    drop(page, {"clip.wav": content.getvalue()})
    expect(page.locator(".field audio")).to_be_visible()
    page.click("#send")
    expect(cells(page)).to_have_text(["0", "0.5", "-0.25"])


def test_a_wide_table_has_numbers_pages_a_mark_and_a_download(page, server, tmp_path):
    visit(page, server, "wide", negation([384]))
    values = np.arange(2 * 384).reshape(2, 384)
    values[1, 301] = -7
    drop(page, {"x.npy": npy(values)})
    expect(page.locator(".field .file")).to_be_visible()
    page.click("#send")
    expect(page.locator("th[scope=row]")).to_have_text(["0", "1"])
    press(page, "Previous columns")
    expect(page.locator("th[scope=col]")).to_have_text([str(column) for column in range(360, 384)])
    expect(cells(page).last).to_have_text("-767")
    press(page, "largest at [1, 301]")
    expect(page.locator("td.largest")).to_have_text("7")
    expect(page.locator("td.largest")).to_be_in_viewport()
    np.testing.assert_array_equal(
        np.load(downloaded(page, "Download as .npy", tmp_path)), -values.astype("f"), strict=True
    )


@pytest.mark.parametrize(
    ("dtype", "values"), [("int64", [2**63 - 1, -5]), ("bool", [True, False]), ("string", ["två 🐈", ""])]
)
def test_a_download_keeps_other_types_exact(page, server, tmp_path, dtype, values):
    model = {"version": 1, "inputs": [{"name": "x", "shape": [], "dtype": dtype}], "nodes": [], "outputs": ["x"]}
    visit(page, server, f"of-{dtype}", model)
    np.save(tmp_path / "given.npy", values)
    choose_file(page, tmp_path / "given.npy")
    page.click("#input0")
    np.testing.assert_array_equal(
        np.load(downloaded(page, "Download as .npy", tmp_path)), np.array(values), strict=True
    )


def test_feature_maps_and_a_histogram(page, server):
    visit(page, server, "maps", negation([20, 4, 4]))
    drop(page, {"x.npy": npy(np.arange(320).reshape(1, 20, 4, 4) // 16)})
    expect(page.locator(".field .file")).to_be_visible()
    page.click("#send")
    expect(page.locator(".gallery canvas")).to_have_count(16)
    press(page, "Next maps")
    press(page, "Map 18")
    expect(cells(page)).to_have_text(["-18"] * 16)
    press(page, "Histogram")
    expect(page.get_by_label("A histogram of the values")).to_be_visible()
    expect(page.locator(".tensor")).to_contain_text("-19The tallest bar has 16 of 320 values.0")


def test_no_digit_is_rounded_to_zero(page, server):
    visit(page, server, "large", negation([3]))
    field(page).fill("[[-123457.2, -0.000012345678, -99999.94]]")
    page.click("#send")
    expect(cells(page)).to_have_text(["123457.2", "0.000012346", "99999.9"])
