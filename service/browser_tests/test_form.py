"""Making a request: fields, files, controls, given values, and keeping all that."""

import numpy as np
import pytest
from playwright.sync_api import expect

from browsing import box, cells, choose_file, drop, field, negation, npy, png, press, scaling, visit, wait_for_model
from drawn_graphs import graph
from graphs import WITH_DEFAULT


def test_an_error_goes_and_a_result_is_marked_when_the_input_changes(page, server):
    visit(page, server, "affine")
    field(page).fill("[[1, 2]]")
    page.click("#send")
    expect(page.locator("#details .error")).to_contain_text("Input 'x'")
    field(page).fill("[[1, 2, 3]]")
    expect(page.locator("#details .error")).to_have_count(0)
    field(page).press("Control+Enter")
    expect(cells(page)).to_have_text(["4.5", "4.5"])
    expect(page.locator("#outdated")).to_be_hidden()

    field(page).fill("[[4, 5, 6]]")
    expect(page.locator("#outdated")).to_be_visible()
    press(page, "Update")
    expect(cells(page)).to_have_text(["10.5", "10.5"])
    expect(page.locator("#outdated")).to_be_hidden()


def test_the_request_is_kept(page, server, tmp_path):
    def still_there():
        wait_for_model(page, "kept")
        expect(field(page, "a")).to_have_value("[[10, 20]]")
        page.click("#send")
        expect(cells(page)).to_have_text(["11", "22"])

    inputs = [{"name": name, "shape": [2]} for name in "ab"]
    model = graph([{"name": "y", "op": "Plus", "inputs": ["a", "b"]}], inputs=inputs)
    visit(page, server, "kept", model)
    field(page, "a").fill("[[10, 20]]")
    (tmp_path / "b.npy").write_bytes(npy([[1, 2]]))
    choose_file(page, tmp_path / "b.npy")

    page.get_by_role("link", name="kept").click()
    still_there()
    page.get_by_role("link", name="affine").click()
    wait_for_model(page, "affine")
    page.get_by_role("link", name="kept").click()
    still_there()
    page.reload()
    still_there()
    page.get_by_role("link", name="API reference").click()
    page.wait_for_selector(".swagger-ui")
    page.goto(f"{server.url}/#kept")
    still_there()
    drop(page, {"kept.json": model})
    page.click("#store")
    expect(page.locator("#summary")).to_contain_text("version 2")
    still_there()

    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#reset")
    expect(page.locator(".field .file")).to_have_count(0)
    expect(field(page, "a")).not_to_have_value("[[10, 20]]")


def test_a_file_that_was_saved_again(page, server, tmp_path):
    visit(page, server, "saved", scaling(2))
    (path := tmp_path / "x.npy").write_bytes(npy([[1, 2, 3]]))
    choose_file(page, path)
    path.unlink()
    path.write_bytes(npy([[4, 5, 6], [7, 8, 9]]))
    page.click("#send")
    expect(cells(page)).to_have_text(["2", "4", "6"])
    if page.context.browser.browser_type.name == "chromium":  # Firefox does not notice a change.
        expect(page.locator(".field .error")).to_contain_text("x.npy has changed on disk")
    choose_file(page, path)
    expect(page.locator("#outdated")).to_be_visible()
    page.click("#send")
    expect(cells(page)).to_have_count(6)
    expect(page.locator(".error")).to_have_count(0)


@pytest.mark.parametrize("target", [".field button", "main"])
def test_a_dropped_array_goes_to_its_input(page, server, target):
    visit(page, server, "affine")
    drop(page, {"mine.npy": npy([[4, 5, 6]])}, on=target)
    expect(page.locator(".field .file")).to_contain_text("mine.npy")
    page.click("#send")
    expect(cells(page)).to_have_text(["10.5", "10.5"])
    expect(page.locator("#upload")).to_be_hidden()


def test_a_picture_where_none_fits_is_refused_in_words(page, server):
    visit(page, server, "affine")
    drop(page, {"cat.png": png(np.zeros((8, 8)))}, on=".field")
    expect(page.locator(".field .error")).to_have_text("x takes an .npy file, but cat.png is a picture.")
    drop(page, {"cat.png": png(np.zeros((8, 8)))})
    expect(page.locator("#notices .error")).to_contain_text("cat.png is a picture, not a model.")


@pytest.mark.parametrize("shape", [[3, 8, 8], [8, 8, 3]])
def test_a_picture_becomes_the_numbers_of_an_input(page, server, shape):
    visit(page, server, f"pixels{shape[0]}", negation(shape))
    pixels = np.arange(192).reshape(8, 8, 3)
    drop(page, {"ramp.png": png(pixels)})
    page.get_by_label("Pixel values").select_option("0 to 255")
    page.click("#send")
    first_matrix = pixels[:, :, 0] if shape[0] == 3 else pixels[0]
    expect(cells(page)).to_have_text([str(-level) for level in first_matrix.flat])


def test_an_input_with_a_default_is_left_at_it(page, server):
    server.client.put("/v1/models/defaulted", content=WITH_DEFAULT).raise_for_status()
    visit(page, server, "defaulted")
    page.click("#copy")
    expect(page.locator("#command")).to_contain_text('{"inputs":{"x":[')
    assert page.locator("#command").text_content().count('":') == 2


@pytest.mark.parametrize("number", ["9007199254740993", "9007199254740993.0", "9.007199254740993e15"])
def test_a_large_number_is_passed_on_as_it_was_written(page, server, number):
    visit(page, server, "affine")
    field(page).fill(f"[[{number}, 2, 3]]")
    page.click("#copy")
    expect(page.locator("#command")).to_contain_text(f"[{number},")


def test_gradients_and_reductions_have_controls(page, server):
    def values(name):
        return page.locator(".tensor", has=page.locator("b").get_by_text(name, exact=True)).locator("td, .single")

    visit(page, server, "controlled", scaling([2, 3, 4]))
    field(page).fill("[[1, 5, 1]]")
    field(page, "Gradient").check()
    page.click("#send")
    expect(values("x")).to_have_text(["0", "3", "0"])
    field(page, "Gradient at").select_option("sum")
    field(page, "With respect to").select_option("factor")
    press(page, "Add a reduction")
    field(page, "Reduction 1").select_option("TopK")
    field(page, "k 1").fill("2")
    press(page, "Add a reduction")
    field(page, "Reduction 2").select_option("Max")
    page.click("#send")
    expect(values("factor")).to_have_text(["1", "5", "1"])
    expect(values("TopK of y.indices")).to_have_text(["1", "2"])
    expect(values("Max of y")).to_have_text("15")
    field(page, "Reduced value 2").select_option("")
    page.click("#send")
    expect(values("Max of the gradient")).to_have_text("5")


def test_a_node_is_zeroed_or_given_a_value(page, server):
    visit(page, server, "affine")
    field(page).fill("[[1, 2, 3]]")
    box(page, "Times").click()
    press(page, "Zero it")
    expect(page.locator(".before td")).to_have_text(["4.5", "4.5"])
    expect(page.locator(".after td")).to_have_text(["0.5", "-0.5"])
    expect(page.locator(".change")).to_have_text("z changes by up to 5")

    press(page, "Restore xW")
    box(page, "Times").click()
    press(page, "Give a value")
    expect(field(page, "xW")).to_have_value("[[4, 5]]")
    field(page, "xW").fill("[[10, 20]]")
    page.click("#send")
    expect(page.locator(".after td")).to_have_text(["10.5", "19.5"])
