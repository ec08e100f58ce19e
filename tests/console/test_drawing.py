"""The console's routes, and the drawing behind it and `graphmill inspect --svg`. The page has browser tests."""

import re
import subprocess
from xml.etree import ElementTree

import pytest

import graphmill_engine as gm
from drawn_graphs import HOSTILE_NAMES, chain, layers
from graphmill.console.drawing import Drawing
from servers import COMMAND, EXAMPLES, start_server


def titles(drawing):
    return [box.title for box in drawing.boxes]


def arrows(drawing):
    named = {box.id: box.name or box.title for box in drawing.boxes}
    return {(named[source], named[target]) for source, target in re.findall(r"^(\w+) -> (\w+)", drawing.dot, re.M)}


def test_shapes_are_on_the_arrows_and_weights_in_the_boxes():
    drawing = Drawing(gm.load(EXAMPLES / "affine.json"))
    assert titles(drawing) == ["x", "Times", "Plus", "z"]
    assert arrows(drawing) == {("x", "xW"), ("xW", "z"), ("z", "z")}
    assert all(text.replace("*", "\N{MULTIPLICATION SIGN}") in drawing.dot for text in ("B*3", "B*2", "W 3*2"))


def test_scopes_fold_and_the_one_that_holds_everything_starts_open():
    graph = gm.load(layers())
    drawing = Drawing(graph)
    assert titles(drawing) == ["x", "layer0", "layer1", "layer2", "Negate", "y"]
    assert [variable.name for variable in drawing.boxes[1].results] == ["/body/layer0/Tanh"]
    assert titles(Drawing(graph, ())) == ["x", "body", "Negate", "y"]
    opened = Drawing(graph, {*drawing.opened, drawing.boxes[2].group.number})
    assert titles(opened) == ["x", "layer0", "Times", "Tanh", "layer2", "Negate", "y"]
    assert {("layer0", "/body/layer1/Times"), ("/body/layer1/Tanh", "layer2")} < arrows(opened)


def test_a_block_folds_and_its_own_node_is_not_drawn():
    inner = gm.op("Tanh", gm.op("Exp", gm.input(3, name="x"), name="first"), name="second")
    block = gm.op("Block", inner, name="hidden", blockOpName="Squash")
    graph = gm.Graph(gm.op("Negate", block, name="y"))
    for function in graph.functions[:2]:
        function.blocks = (block.owner,)
    assert titles(Drawing(graph)) == ["x", "Squash", "Negate", "y"]
    assert arrows(Drawing(graph, {1})) == {("x", "first"), ("first", "second"), ("second", "y"), ("y", "y")}


def test_a_long_plain_graph_is_cut_between_its_residual_steps():
    graph = gm.load(chain(1000))
    drawing = Drawing(graph)
    assert 10 < len(drawing.boxes) < 40
    assert sum(box.group.size() for box in drawing.boxes if box.group) == 1000
    assert {len(box.results) for box in drawing.boxes} == {1}


@pytest.mark.slow
def test_names_stay_text_in_the_svg():
    names = [*HOSTILE_NAMES, "\x00\x1b\uffff", "ends in \\"]
    svg = ElementTree.fromstring(Drawing(gm.load(chain(len(names), names)), range(99)).svg())
    assert {each.tag.partition("}")[2] for each in svg.iter()} <= {
        *("svg", "g", "title", "polygon", "path", "text", "style", "a")
    }
    shown = {text.replace("\N{WORD JOINER}", "") for text in svg.itertext()}
    assert {*HOSTILE_NAMES, "ends in \\"} <= shown


@pytest.mark.slow
def test_inspect_draws_svg():
    svg = ElementTree.fromstring(subprocess.check_output([*COMMAND, "inspect", EXAMPLES / "running_sum.json", "--svg"]))
    assert {"PastValue", "before", "Plus", "sum"} <= set(svg.itertext())


@pytest.mark.parametrize("page", ["/", "/docs"])
def test_a_page_and_all_that_it_names_come_from_the_server(client, page):
    reply = client.get(page)
    assert reply.headers["content-security-policy"].startswith("default-src 'self'")
    addresses = re.findall(r'(?:src|href)="([^"]+)"', reply.text)
    assert len(addresses) > 3
    for address in addresses:
        assert "//" not in address and client.get(f"/{address}").status_code == 200


def test_only_the_consoles_files_are_served(client):
    assert client.get("/console/graphviz.wasm").content.startswith(b"\0asm")
    for name in ("absent.js", "..%2Fdrawing.py", "%2E%2E", "%00"):
        assert client.get(f"/console/{name}").status_code == 404


def test_a_drawing_needs_a_key(tmp_path):
    (tmp_path / "keys").write_text("evaluate reader-key\n")
    with start_server(tmp_path, keys=tmp_path / "keys", files=[EXAMPLES / "affine.json"]) as server:
        assert server.client.get("/").status_code == 200
        assert server.client.get("/v1/console/affine").status_code == 401
        server.client.headers["x-api-key"] = "reader-key"
        assert len(server.client.get("/v1/console/affine?opened=7,,99").json()["boxes"]) == 4
        assert server.client.get("/v1/console/affine?opened=x").status_code == 422
