"""The drawing: unfolding, finding, names, and the profile."""

import math

import pytest
from playwright.sync_api import expect

from browsing import box, cells, field, find, press, visit
from drawn_graphs import HOSTILE_NAMES, chain, graph, layers


def test_unfold_and_click(page, server):
    visit(page, server, "layers", layers())
    expect(page.locator(".node")).to_have_count(6)
    expect(page.locator(".edge").first).to_contain_text("B\N{MULTIPLICATION SIGN}3")
    field(page).fill("[[0, 0.25, -1]]")
    box(page, "layer0").click()
    expect(cells(page)).to_have_text(["0", f"{math.tanh(0.5):.5g}", f"{math.tanh(-2):.5g}"])
    expect(page.locator(".tensor canvas")).to_be_visible()

    box(page, "layer0").dblclick()
    expect(page.locator(".node")).to_have_count(7)
    box(page, "W 3").click()
    expect(cells(page)).to_have_text(["0", "0.5", "-2"])
    page.locator(".chips button", has_text="W").click()
    expect(cells(page)).to_have_text(list("200020002"))
    page.locator(".cluster text", has_text="layer0").click()
    expect(page.locator(".node")).to_have_count(6)


@pytest.mark.parametrize("text", ["/body/layer1/Times", "layer1/times "])
def test_find_unfolds_the_groups_around_a_node(page, server, text):
    visit(page, server, "folded", layers())
    page.click("#fold")
    expect(page.locator(".node")).to_have_count(4)
    find(page, text)
    expect(page.locator(".tensor b")).to_have_text("/body/layer1/Times")
    expect(page.locator(".node.selected")).to_contain_text("W 3")


def test_a_thousand_nodes_stay_readable(page, server):
    visit(page, server, "long", chain(1000))
    folded = page.locator(".node").count()
    assert folded < 40
    box(page, "Part 2").dblclick()
    expect(page.locator(".cluster")).to_have_count(1)
    assert folded < page.locator(".node").count() < 120
    find(page, "n999")
    expect(page.locator(".node.selected").first).to_be_in_viewport()
    assert page.locator(".node.selected text").first.bounding_box()["height"] >= 11


def test_many_weights_do_not_push_the_values_out_of_view(page, server):
    weights = [{"name": f"a.long.name.for.weight.number.{index}", "value": [1, 2, 3]} for index in range(30)]
    names = ["x", *(f"/group/n{index}" for index in range(30))]
    nodes = [{"name": names[at + 1], "op": "Plus", "inputs": [names[at], weights[at]["name"]]} for at in range(30)]
    visit(page, server, "weighty", graph(nodes, parameters=weights))
    page.click("#fold")
    box(page, "30 nodes").click()
    expect(page.locator(".tensor canvas")).to_be_in_viewport()


def test_names_and_values_stay_text(page, server):
    markup = "main img, aside img, main [href], aside [href]"
    visit(page, server, "hostile", chain(len(HOSTILE_NAMES), HOSTILE_NAMES))
    for index, name in enumerate(HOSTILE_NAMES, 1):
        assert name in page.locator(f"#node{index}").text_content().replace("\N{WORD JOINER}", "")
        page.click(f"#node{index}")
        expect(page.locator(".tensor b")).to_have_text(name)
    page.click("#node1")
    press(page, "Zero it")
    expect(page.locator("#given b")).to_have_text(HOSTILE_NAMES[0])
    expect(page.locator(".comparison")).to_be_visible()
    assert page.locator(markup).count() == 0

    echo = {"version": 1, "inputs": [{"name": "__proto__", "shape": [], "dtype": "string"}], "outputs": ["__proto__"]}
    visit(page, server, "echo", echo | {"nodes": []})
    field(page, "__proto__").fill(HOSTILE_NAMES[0])
    page.click("#send")
    expect(page.locator("blockquote")).to_have_text(HOSTILE_NAMES[0])
    assert page.locator(markup).count() == 0


def test_the_profile_is_shared_out_among_the_boxes(page, server):
    def shares():
        return [float(text.strip("<>%")) for text in page.locator("text.mark").all_text_contents()]

    visit(page, server, "profiled", layers())
    page.click("#profile")
    expect(box(page, "layer1").locator("text.mark")).to_contain_text("%")
    assert sum(shares()) == pytest.approx(100, abs=0.5)
    page.locator(".steps").get_by_role("button", name="/body/layer1/Times").click()
    expect(page.locator(".node.selected text.mark")).to_contain_text("%")
    assert sum(shares()) == pytest.approx(100, abs=0.5)
    field(page).fill("[[1, 2, 3]]")
    expect(page.locator(".mark")).to_have_count(0)
