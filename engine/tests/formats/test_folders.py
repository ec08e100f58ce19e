"""Finding the model in a folder, and the files that it refers to."""

import json

import numpy as np
import onnx
import pytest

import graphmill_engine as gm
from graphmill_engine.hosting import Folder
from onnx_models import normal, parse

WEIGHTS = normal(4, 300)


def write_model(path, location="model.onnx.data"):
    path.parent.mkdir(parents=True, exist_ok=True)
    model = parse("(float[n, 4] x) => (float[] y) { y = MatMul(x, W) }", W=WEIGHTS)
    onnx.save(model, path, save_as_external_data=True, location=location)


def check(graph):
    np.testing.assert_array_equal(gm.compile(graph, "numpy").run({"x": np.eye(4)})["y"], WEIGHTS)


def calling(name):
    nodes = [{"name": "y", "op": "Call", "inputs": ["x"], "attributes": {"model": name}}]
    return json.dumps({"version": 1, "inputs": [{"name": "x", "shape": [4]}], "nodes": nodes, "outputs": ["y"]})


@pytest.mark.parametrize("place", ["model.onnx", "onnx/model.onnx", "no_suffix"])
def test_the_model_is_found_among_other_files(tmp_path, place):
    write_model(tmp_path / place)
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    (tmp_path / "vocab.json").write_text('{"version": 1, "outputs": 2, "nodes": 3}')
    (tmp_path / "README.md").write_text("[a link](elsewhere)")
    (tmp_path / "._model.onnx").write_bytes((tmp_path / place).read_bytes())
    folder = Folder(tmp_path)
    check(gm.load(folder))
    weights = place.rpartition("model.onnx")[0] + "model.onnx.data"
    # Beside a file named as Hugging Face names them, the configuration says what kind of model it is.
    configuration = ["config.json"] if place.endswith(".onnx") else []
    assert sorted(folder.opened) == sorted([place, weights, *configuration])
    check(gm.load(tmp_path))


def test_none_or_several_are_an_error_that_lists_them(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(gm.ModelError, match=r"no CNTK model.*'config\.json'"):
        gm.load(tmp_path)
    write_model(tmp_path / "a.onnx", "a.data")
    write_model(tmp_path / "b.onnx", "b.data")
    with pytest.raises(gm.ModelError, match=r"'a\.onnx', 'b\.onnx'"):
        gm.load(tmp_path)


def test_a_broken_graph_is_reported_as_one(tmp_path):
    (tmp_path / "graph.json").write_text(calling("m")[:-1])
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(gm.ModelError, match="not valid JSON"):
        gm.load(tmp_path)


@pytest.mark.parametrize("location", ["neighbour", "../neighbour", "ABSOLUTE"])
def test_a_listed_folder_reaches_no_file_that_it_does_not_list(tmp_path, location):
    write_model(tmp_path / "model", "neighbour")
    check(gm.load(Folder({"m.onnx": tmp_path / "model", "neighbour": tmp_path / "neighbour"})))
    model = onnx.load(tmp_path / "model", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.replace("ABSOLUTE", str(tmp_path / "neighbour"))
    (tmp_path / "model").write_bytes(model.SerializeToString())
    with pytest.raises(gm.ModelError, match=r"came alone|outside the model's folder"):
        gm.load(Folder({"m.onnx": tmp_path / "model"}))


def test_a_graph_finds_the_models_in_its_folder_first(tmp_path):
    write_model(tmp_path / "calls" / "m" / "model.onnx")
    (tmp_path / "graph.json").write_text(calling("m"))
    check(gm.load(tmp_path, models={"m": gm.Graph(gm.input(4) + 1)}))
    check(gm.load(tmp_path / "graph.json"))
    with pytest.raises(gm.ModelError, match="no model"):
        (tmp_path / "graph.json").write_text(calling("../calls/m"))
        gm.load(tmp_path)


def test_a_folder_that_holds_itself_is_refused(tmp_path):
    (tmp_path / "graph.json").write_text(calling("m"))
    (tmp_path / "calls").mkdir()
    (tmp_path / "calls" / "m").symlink_to(tmp_path)
    with pytest.raises(gm.LimitError, match="depth"):
        gm.load(tmp_path, limits=gm.Limits(nesting=8))
