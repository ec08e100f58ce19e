"""A graph that calls models must give what running them by hand gives, at the same cost."""

import gc
import json
import tracemalloc

import numpy as np
import pytest

import graphmill_engine as gm
from cntk_files import nested_blocks, running_sum
from graphmill_engine.core.walk import in_order
from graphmill_engine.graph.graph import lowered, weight_bytes
from graphmill_engine.graph.lowering import Mode
from graphmill_engine.pool.batching import plan_merger
from onnx_models import DEVICES, attention_block, load, normal, parse
from pool_helpers import node, sequence, weights

X = {"name": "x", "shape": [4]}


def document(inputs, *nodes, outputs=None, **more):
    return {"version": 1, "inputs": inputs, "nodes": nodes, "outputs": outputs or [nodes[-1]["name"]], **more}


def call(name, model, *operands, **attributes):
    return {"name": name, "op": "Call", "inputs": operands, "attributes": {"model": model, **attributes}}


def encoder(batch="n", width=4):
    text = f"(float[{batch}, {width}] a) => (float[] y, float[] total)"
    body = "hidden = MatMul(a, W)  y = Tanh(hidden)  total = ReduceSum<keepdims = 0>(y)"
    return load(parse(f"{text} {{ {body} }}", W=normal(width, 3)))


def chain():
    models = {"encoder": encoder(), "head": gm.load(nested_blocks().content())}
    nodes = call("features", "encoder", "x"), call("scores", "head", "features")
    return gm.load(document([X], *nodes), models=models), models


@pytest.mark.parametrize("device", DEVICES)
def test_an_onnx_model_feeds_a_cntk_model(device):
    graph, models = chain()
    first, second = (gm.compile(model, "numpy") for model in models.values())
    program, x = gm.compile(graph, device), normal(5, 4)
    inner = first.run({"a": x}, outputs=["hidden", "y", "total"])
    found = program.run({"x": x}, outputs=["scores", "features/hidden", "features:1", "scores/z"])
    expected = second.run({"x": inner["y"]})["z"]
    for value, wanted in zip(found.values(), (expected, inner["hidden"], inner["total"], expected), strict=True):
        np.testing.assert_allclose(value, wanted, atol=1e-5)

    middle = second.gradients({"x": inner["y"]}, of="z", wrt=["x", "W"])
    outer = first.gradients({"a": x}, of="y", wrt=["a", "W"], weights=middle["x"])
    found = program.gradients({"x": x}, of="scores", wrt=["x", "features/W", "scores/W"])
    for value, wanted in zip(found.values(), (outer["a"], outer["W"], middle["W"]), strict=True):
        assert np.abs(wanted).max() > 0.1
        np.testing.assert_allclose(value, wanted, atol=1e-4)


@pytest.mark.parametrize("key", ["features/a", "features/hidden", "features", "scores/x"])
def test_a_value_may_be_given_inside_a_call_or_at_its_edge(key):
    program, x = gm.compile(chain()[0], "numpy"), normal(5, 4)
    whole = program.run({"x": x}, outputs=["scores", key])
    np.testing.assert_array_equal(program.run({key: whole[key]})["scores"], whole["scores"])
    gradients = [program.gradients(inputs, of="scores", wrt=[key]) for inputs in ({"x": x}, {key: whole[key]})]
    np.testing.assert_equal(*gradients)


def test_any_float_node_of_a_called_model_may_be_patched():
    graph = attention_caller(load(attention_block()))
    program, inputs = gm.compile(graph, "numpy"), {"ids": np.arange(10).reshape(2, 5), "mask": normal(2, 5)}
    keys = [variable.uid for variable in graph.variables if variable.uid.startswith("y/") and variable.dtype == "f"]
    values = program.run(inputs, outputs=["y", *keys])
    assert len(keys) > 10
    for key in keys:
        np.testing.assert_allclose(program.run({**inputs, key: values[key]})["y"], values["y"], atol=1e-6)


def test_a_result_has_a_batch_axis_only_where_the_model_kept_it():
    graph, _ = chain()
    types = {key: (graph.find(key).shape, graph.find(key).dynamic_axes) for key in ("features", "features:1")}
    assert types == {"features": ((3,), ("batch",)), "features:1": ((), ())}
    assert (graph.format, [variable.name for variable in graph.inputs]) == ("json", ["x"])


def test_requests_are_merged_where_the_proof_allows():
    graph, _ = chain()
    inputs = {"x": normal(2, 4)}
    assert plan_merger(graph, gm.Request(inputs, outputs=["scores"]))
    assert not plan_merger(graph, gm.Request(inputs, outputs=["features:1"]))


def test_a_model_with_a_fixed_batch_takes_only_that():
    graph = gm.load(document([X], call("y", "m", "x")), models={"m": encoder(batch=1)})
    assert graph.outputs[0].dynamic_axes == ("batch",)
    assert gm.compile(graph).run({"x": normal(1, 4)})["y"].shape == (1, 3)
    assert not plan_merger(graph, gm.Request({"x": normal(1, 4)}))
    with pytest.raises(gm.InputError, match=r"\[2, 4\], but axis 0 must be 1"):
        gm.compile(graph).run({"x": normal(2, 4)})


def attention_caller(model):
    inputs = [{"name": "ids", "shape": [None], "dtype": "int64"}, {"name": "mask", "shape": [None]}]
    return gm.load(document(inputs, call("y", "m", "ids", "mask")), models={"m": model})


def test_a_call_has_the_plan_of_the_model_alone():
    model = load(attention_block())
    caller, inputs = attention_caller(model), {"ids": np.arange(10).reshape(2, 5), "mask": normal(2, 5)}
    alone, called = (gm.compile(graph) for graph in (model, caller))
    np.testing.assert_array_equal(called.run(inputs)["y"], alone.run(inputs)["y"])
    steps = [[(step.op, step.backend, step.fused) for step in program.explain()] for program in (alone, called)]
    assert steps[0] == steps[1]
    cores = [in_order([lowered(graph, Mode()).tensor(graph.find("y")).node]) for graph in (model, caller)]
    assert [node.op for node in cores[0]] == [node.op for node in cores[1]]


def test_dimensions_that_a_model_names_alike_may_still_differ():
    model = load(parse("(float[n, k] a, float[n, k] b) => (float[] y) { y = Concat<axis = 1>(a, b) }"))
    inputs = [{"name": name, "shape": [None]} for name in "ab"]
    program = gm.compile(gm.load(document(inputs, call("y", "m", "a", "b")), models={"m": model}))
    for width in 2, 3:
        assert program.run({"a": normal(4, 2), "b": normal(4, width)})["y"].shape == (4, 2 + width)


def test_callers_share_the_weights_and_their_packed_form():
    model = load(parse("(float[n, 512] a) => (float[] y) { y = MatMul(a, W) }", W=normal(512, 1024)))
    programs, growth, x = [], [], normal(8, 512)
    tracemalloc.start()
    try:
        for op in "Tanh", "Sigmoid":
            before = tracemalloc.get_traced_memory()[0]
            nodes = call("y", "m", "x"), call("again", "m", "x"), node("z", op, "y")
            graph = gm.load(document([{"name": "x", "shape": [512]}], *nodes), models={"m": model})
            programs.append(gm.compile(graph))
            programs[-1].run({"x": x})
            gc.collect()
            growth.append(tracemalloc.get_traced_memory()[0] - before)
    finally:
        tracemalloc.stop()
    assert weight_bytes(graph) == weight_bytes(model)
    assert growth[0] > weight_bytes(model) > 2 * growth[1]


def test_an_operand_may_stand_for_an_inner_node_or_a_parameter():
    inputs = [{"name": "h", "shape": [3]}, X]
    nodes = [
        call("tail", "m", "h", inputs=["hidden"], outputs=["y"]),
        call("other", "m", "x", "V", inputs=["a", "W"], outputs=["hidden"]),
    ]
    value = {"name": "V", "value": np.eye(4, 3).tolist()}
    graph = gm.load(document(inputs, *nodes, outputs=["tail", "other"], parameters=[value]), models={"m": encoder()})
    h, x = normal(2, 3), normal(2, 4)
    np.testing.assert_allclose(gm.compile(graph).run({"h": h}, outputs=["tail"])["tail"], np.tanh(h), atol=1e-6)
    found = gm.compile(graph).run({"x": x}, outputs=["other/y"])["other/y"]
    np.testing.assert_allclose(found, np.tanh(x[:, :3]), atol=1e-6)
    assert [variable.name for variable in graph.parameters] == ["V"]


def test_a_result_needs_only_the_operands_that_feed_it():
    model = load(parse("(float[n, 4] a, float[n, 4] b) => (float[] p, float[] q) { p = Neg(a)  q = Abs(b) }"))
    graph = gm.load(document([X, {**X, "name": "u"}], call("y", "m", "x", "u")), models={"m": model})
    assert gm.compile(graph).run({"u": -np.ones((1, 4))}, outputs=["y:1"])["y:1"].tolist() == [[1] * 4]
    graph = gm.load(document([X], call("y", "m", "x", outputs=["q"])), models={"m": model})
    assert gm.compile(graph).run({"x": -np.ones((1, 4))})["y"].tolist() == [[1] * 4]


def test_sequences_go_to_a_cntk_model_whole_and_to_an_onnx_model_step_by_step():
    squash = load(parse("(float[n, 2] a) => (float[] y) { y = Tanh(a) }"))
    nodes = call("steps", "squash", "x"), call("sums", "sum", "steps", outputs=["last"])
    graph = gm.load(
        document([sequence("x", 2)], *nodes), models={"squash": squash, "sum": gm.load(running_sum().content())}
    )
    x = [normal(3, 2), normal(5, 2)]
    found = gm.compile(graph).run({"x": x})["sums"]
    np.testing.assert_allclose(found, [10 + np.tanh(steps).sum(0) for steps in x], atol=1e-5)


def test_a_call_may_be_the_cell_of_a_recurrence():
    cell = gm.load(
        document([X], node("xW", "Times", "x", "W"), node("y", "Tanh", "xW"), parameters=[weights("W", 4, 4)])
    )
    nodes = node("before", "PastValue", "h"), node("sum", "Plus", "before", "x"), call("h", "cell", "sum")
    graph = gm.load(document([sequence("x", 4)], *nodes), models={"cell": cell})
    x, state = normal(3, 4), np.zeros(4)
    expected = [state := np.tanh((state + step) @ cell.parameters[0].value) for step in x]
    np.testing.assert_allclose(gm.compile(graph).run({"x": [x]})["h"][0], expected, atol=1e-5)


def test_an_onnx_model_cannot_be_the_cell_of_a_recurrence():
    cell = load(parse("(float[n, 4] a, float[n, 4] s) => (float[] y) { y = Add(s, a) }"))
    nodes = node("before", "PastValue", "h"), call("h", "cell", "x", "before")
    with pytest.raises(gm.ModelError, match="'h' lies on a cycle, but 'h/s' has no dynamic axes"):
        gm.load(document([sequence("x", 4)], *nodes), models={"cell": cell})


def test_a_cell_may_take_the_state_as_an_operand():
    cell = gm.load(document([X, {**X, "name": "s"}], node("y", "Plus", "x", "s")))
    nodes = {**node("before", "PastValue", "h"), "shape": [4]}, call("h", "cell", "x", "before")
    graph, x = gm.load(document([sequence("x", 4)], *nodes), models={"cell": cell}), normal(3, 4)
    np.testing.assert_allclose(gm.compile(graph).run({"x": [x]})["h"][0], x.cumsum(0), atol=1e-5)


def test_floats_become_integers_only_if_they_are_whole():
    model = load(parse("(int64[n, 4] a) => (int64[] y) { y = Add(a, a) }"))
    program = gm.compile(gm.load(document([X], call("y", "m", "x")), models={"m": model}))
    assert program.run({"x": [[1, 2, 3, 4]]})["y"].tolist() == [[2, 4, 6, 8]]
    with pytest.raises(gm.InputError, match="expects int64"):
        program.run({"x": [[1, 2, 3, 4.5]]})


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8", "bool"])
def test_an_input_may_hold_integers_or_truth_values(dtype):
    model = load(parse("(float[n, 4] a) => (float[] y) { y = Neg(a) }"))
    graph = gm.load(document([{**X, "dtype": dtype}], call("y", "m", "x")), models={"m": model})
    assert graph.inputs[0].dtype == dtype
    assert gm.compile(graph).run({"x": np.array([[1, 0, 1, 1]], dtype)})["y"].tolist() == [[-1, 0, -1, -1]]


def test_an_op_on_integers_computes_in_floats():
    graph = gm.load(document([{**X, "dtype": "int64"}], node("y", "HardSigmoid", "x")))
    np.testing.assert_allclose(gm.compile(graph, "numpy").run({"x": [[0, 1, 2, 3]]})["y"], [[0.5, 0.7, 0.9, 1]], 1e-6)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (call("y", "encodr", "x"), "Node 'y'.*no model 'encodr'.*'encoder'"),
        (call("y", "encoder", "x", "x"), "one operand for each of the model's 'a', but got 2"),
        (call("y", "encoder", "x", outputs=["hiden"]), "no variable 'hiden'.*'hidden'"),
        (call("y", "encoder", "x", outputs=[]), "at least one name"),
        (call("y", "encoder", "x", inputs=["W"]), "need the model's 'a'"),
        (call("y", "encoder", "x", "x", inputs=["a", "a"]), "different variables"),
        (call("y", "wide", "x"), r"\[\?, 5\] for the model's 'a', but the operand has \[\?, 4\]"),
        (call("y", "encoder", "y"), "cycle with no delay"),
    ],
)
def test_a_bad_call_is_explained(wrong, message):
    with pytest.raises(gm.ModelError, match=message):
        gm.load(document([X], wrong), models={"encoder": encoder(), "wide": encoder(width=5)})


def test_depth_and_size_are_limited():
    def wrapped(graph, count, **limits):
        calls = [call(f"y{index}", "m", "x") for index in range(count)]
        return gm.load(document([X], *calls), models={"m": graph}, limits=gm.Limits(**limits))

    graph = encoder()
    for _ in range(6):
        graph = wrapped(graph, 1, nesting=6)
    assert graph.find("y0/" * 6 + "hidden").shape == (None, 3)
    with pytest.raises(gm.LimitError, match="depth of calls within calls is 7"):
        wrapped(graph, 1, nesting=6)
    with pytest.raises(gm.LimitError, match="nodes in the models that are called"):
        wrapped(graph, 10, nodes=100)


def test_a_graph_with_calls_is_saved_alone_or_with_its_models(tmp_path):
    graph, models = chain()
    inputs, outputs = {"x": normal(2, 4)}, ["scores", "features/hidden", "features:1"]
    expected = gm.compile(graph, "numpy").run(inputs, outputs=outputs)
    graph.save(tmp_path / "alone.json")
    graph.save(tmp_path / "whole")
    assert [each["op"] for each in json.loads((tmp_path / "alone.json").read_text())["nodes"]] == ["Call", "Call"]
    for again in gm.load(tmp_path / "alone.json", models=models), gm.load(tmp_path / "whole"):
        np.testing.assert_equal(gm.compile(again, "numpy").run(inputs, outputs=outputs), expected)


def test_what_is_built_on_an_onnx_model_is_saved_as_a_folder(tmp_path):
    (tmp_path / "model.onnx").write_bytes(attention_block().SerializeToString())
    model = gm.load(tmp_path / "model.onnx")
    (tmp_path / "model.onnx").unlink()
    graph = gm.Graph([gm.op("Tanh", model.find("y") * 2, name="z"), model.find("y")])
    inputs = {"ids": np.arange(10).reshape(2, 5), "mask": normal(2, 5)}
    for _ in range(2):
        graph.save(tmp_path / "saved")
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]
    again = gm.load(tmp_path / "saved")
    np.testing.assert_equal(gm.compile(again, "numpy").run(inputs), gm.compile(graph, "numpy").run(inputs))

    (tmp_path / "saved" / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError):
        graph.save(tmp_path / "saved")
    with pytest.raises(gm.UnsupportedError, match="as a folder"):
        graph.save(tmp_path / "saved.json")
