"""Copy as curl: the command must give what the page shows."""

import numpy as np
import pytest
from playwright.sync_api import expect

from browsing import (
    box,
    cells,
    choose_file,
    copied_command,
    downloaded,
    drop,
    field,
    negation,
    npy,
    png,
    press,
    run_copied_command,
    visit,
)
from drawn_graphs import graph


def shown_numbers(page, within="#details"):
    return page.locator(f"{within} td").evaluate_all("cells => cells.map((cell) => +cell.title)")


def test_made_up_values_are_the_same_in_the_shell(page, server, tmp_path):
    visit(page, server, "digits", negation([1, 28, 28]))
    (reply,) = run_copied_command(page, tmp_path)
    assert reply["outputs"]["y"]["data"] == shown_numbers(page)
    assert len(set(shown_numbers(page))) > 40


def test_it_asks_for_the_node_on_screen_with_the_present_inputs(page, server, tmp_path):
    visit(page, server, "affine")
    box(page, "Times").click()
    expect(cells(page)).to_have_count(2)
    field(page).fill("[[1, 2, 3]]")
    (reply,) = run_copied_command(page, tmp_path)
    assert list(reply["outputs"]) == ["xW"]
    assert reply["outputs"]["xW"]["data"] == shown_numbers(page) == [4, 5]


def test_it_reaches_the_clipboard_with_further_json(page, server, tmp_path):
    visit(page, server, "affine")
    page.get_by_text("More JSON").click()
    page.fill("#editor", '{"inputs": {"x": [[1, 2, 3]]}, "reductions": [{"name": "it\'s", "of": "z", "op": "Sum"}]}')
    assert run_copied_command(page, tmp_path)[0]["reductions"]["it's"]["data"] == [9]
    expect(page.locator("#status")).to_have_text("Copied")
    command = page.locator("#command").text_content()
    page.fill("#editor", "")
    page.press("#editor", "ControlOrMeta+v")
    expect(page.locator("#editor")).to_have_value(command)


def test_it_says_where_a_chosen_file_must_lie(page, server, tmp_path):
    visit(page, server, "affine")
    (path := tmp_path / "my; it's.npy").write_bytes(npy([[4, 5, 6]]))
    choose_file(page, path)
    assert "Run this in the folder that has my; it" in copied_command(page)
    assert run_copied_command(page, tmp_path)[0]["outputs"]["z"]["data"] == shown_numbers(page) == [10.5, 10.5]


def test_a_picture_that_the_page_converted_can_be_saved_for_it(page, server, tmp_path):
    visit(page, server, "converted", negation([1, 8, 8]))
    drop(page, {"ramp.png": png(np.arange(256).reshape(16, 16))})
    expect(page.locator(".thumbnail")).to_be_visible()
    copied_command(page)
    downloaded(page, "Save inputs-x.npy", tmp_path)
    assert run_copied_command(page, tmp_path)[0]["outputs"]["y"]["data"] == shown_numbers(page)


@pytest.mark.parametrize("width", [3, 60])
def test_before_and_after_with_a_gradient_over_sequences(page, server, tmp_path, width):
    """The wider zeros and weights travel as files."""
    nodes = [{"name": "h", "op": "Negate", "inputs": ["x"]}, {"name": "y", "op": "Exp", "inputs": ["h"]}]
    inputs = [{"name": "x", "shape": [width], "dynamicAxes": ["batch", "sequence"]}]
    visit(page, server, f"steps{width}", graph(nodes, inputs=inputs))
    box(page, "Negate").click()
    press(page, "Gradient here")
    box(page, "Negate").click()
    press(page, "Zero it")
    expect(page.locator(".after .tensor")).to_have_count(2)
    before, after = run_copied_command(page, tmp_path)
    for reply, column in ((before, ".before"), (after, ".after")):
        pages = [
            np.reshape(tensor["data"], (-1, width))[:, :40]
            for tensor in (reply["outputs"]["y"], reply["gradients"]["h"])
        ]
        assert np.ravel(pages).tolist() == shown_numbers(page, column)
    assert set(after["outputs"]["y"]["data"]) == {1}
    assert np.argmax(after["gradients"]["h"]["data"]) == np.argmax(before["outputs"]["y"]["data"])
