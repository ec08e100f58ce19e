import json
import os

import numpy as np
import pytest
from onnx import TensorProto, helper

import graphmill_engine as gm
import v1_files
from graphmill_engine.formats.json import writing
from graphmill_engine.graph.variables import provenance_of
from json_documents import dense, every_feature


def described(graph):
    variables = {
        v.uid: (v.kind, v.name, v.shape, v.dtype, v.dynamic_axes, v.sparse, v.value is None or v.value.tobytes())
        for v in graph.variables
    }
    nodes = {f.uid: (f.op, [operand.uid for operand in f.operands], f.attributes) for f in graph.functions}
    return graph.name, graph.output_keys, variables, nodes


def saved(graph, folder):
    graph.save(folder / "graph.json")
    return gm.load(folder / "graph.json")


@pytest.mark.parametrize(
    "source",
    [every_feature(), v1_files.recurrent_tagger(9, "float64")[0].content("h"), v1_files.assorted(31).content()],
    ids=["json", "recurrent", "assorted"],
)
def test_a_saved_graph_is_the_same_graph(source, tmp_path):
    graph = gm.load(source)
    assert described(saved(graph, tmp_path)) == described(graph)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("size", [8, 5000])
def test_values_keep_their_bits_and_large_ones_are_binary(dtype, size, tmp_path):
    values = np.frombuffer(np.random.default_rng(size).bytes(size * np.dtype(dtype).itemsize), dtype).copy()
    values[:4] = [-0.0, np.inf, np.nan, np.finfo(dtype).smallest_subnormal]
    graph = gm.Graph(gm.parameter(values, dtype=dtype, name="W"))
    assert saved(graph, tmp_path).find("W").value.tobytes() == values.tobytes()
    if size > 100:
        assert (tmp_path / "graph.json").stat().st_size < values.nbytes * 4 / 3 + 300


def test_the_text_is_strict_json_that_a_person_can_read(tmp_path):
    document = dense()
    document["parameters"][1]["value"] = [0.1, "NaN"]
    document["nodes"].append(
        {"name": "full", "op": "ConstantOp", "inputs": ["z"], "attributes": {"fillValue": "Infinity"}}
    )
    gm.load(document).save(tmp_path / "graph.json")
    written = json.loads((tmp_path / "graph.json").read_text(), parse_constant=pytest.fail)
    assert written["nodes"] == document["nodes"]
    assert written["parameters"][1]["value"] == [0.1, "NaN"]


def test_an_initialiser_stays_one(tmp_path):
    graph = gm.load(every_feature())
    before, after = (provenance_of(each.find("N")).redraw(1) for each in (graph, saved(graph, tmp_path)))
    assert after.tolist() == before.tolist()


def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "graph.json").write_text("the old file")
    monkeypatch.setattr(writing, "_node", fail)
    with pytest.raises(OSError, match=r"No space left on device.*graph\.json"):
        gm.load(dense()).save(path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("graph.json", "the old file")]


@pytest.mark.skipif(os.name != "posix", reason="It needs POSIX modes and pipes.")
def test_a_private_file_stays_private_and_a_pipe_stays_a_pipe(tmp_path):
    graph = gm.load(dense())
    (private := tmp_path / "private").touch(0o600)
    graph.save(private)
    assert private.stat().st_mode & 0o777 == 0o600

    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        graph.save(pipe)
        assert reader.read() == private.read_bytes()


def test_an_attribute_that_json_cannot_hold_is_refused(tmp_path):
    graph = gm.Graph(gm.op("Tanh", gm.input(1), customAttributes={"tags": {"a"}}))
    with pytest.raises(gm.UnsupportedError, match="cannot hold the set"):
        graph.save(tmp_path / "graph.json")
    assert list(tmp_path.iterdir()) == []


def test_an_onnx_value_is_saved_only_if_it_would_load_again(tmp_path):
    stored = [
        helper.make_tensor("f", TensorProto.FLOAT, [1], [3]),
        helper.make_tensor("i", TensorProto.INT64, [1], [3]),
    ]
    outputs = [helper.make_tensor_value_info(tensor.name, tensor.data_type, [1]) for tensor in stored]
    graph = gm.load(helper.make_model(helper.make_graph([], "g", [], outputs, stored)).SerializeToString())
    assert saved(gm.Graph(graph.find("f") * 2), tmp_path).find("f").value.tolist() == [3]
    with pytest.raises(gm.UnsupportedError, match=r"holds floats.*'i': int64"):
        graph.save(tmp_path / "graph.json")


def test_an_onnx_graph_is_refused(tmp_path):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]) for name in "xy")
    model = helper.make_model(helper.make_graph([helper.make_node("Abs", ["x"], ["y"])], "g", [x], [y]))
    with pytest.raises(gm.UnsupportedError, match="CNTK's ops only"):
        gm.load(model.SerializeToString()).save(tmp_path / "graph.json")
    assert list(tmp_path.iterdir()) == []
