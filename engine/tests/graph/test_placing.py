"""A graph that is placed twice in another must give, in each place, what it gives alone."""

import numpy as np
import pytest

import graphmill_engine as gm
from cntk_files import assorted, nested_blocks, running_sum
from graphmill_engine.graph.graph import weight_bytes
from graphmill_engine.graph.placing import place
from json_documents import dense, every_feature
from onnx_models import DEVICES, attention_block, load, loop_with_branch, normal, parse
from pool_helpers import assert_same, node, sequence, weights
from pool_helpers import load as load_json

TRAINING = gm.Options(training=True)


def noisy_lstm():
    nodes = [node("kept", "Dropout", "x", dropoutRate=0.5), node("y", "LSTM", "kept", "W", "U", "b")]
    return load_json([sequence("x", 3)], nodes, [weights("W", 3, 8), weights("U", 2, 8), weights("b", 8)])


def noisy_gru():
    body = "noise = RandomNormalLike(x)  noisy = Add(x, noise)  y = GRU<hidden_size = 2>(noisy, W, R)"
    return load(parse(f"(float[t, n, 3] x) => (float[] y) {{ {body} }}", W=normal(1, 6, 3), R=normal(1, 6, 2)))


def sequences(width):
    return lambda size: {"x": [normal(size, width), normal(2, width, seed=size)]}


def tokens(size):
    return {"ids": np.arange(2 * size).reshape(2, size), "mask": normal(2, size)}


def looped(size):
    return {"x": normal(size).astype(float), "w": normal(size, seed=1).astype(float), "most": np.array(size)}


CASES = {
    "CNTK blocks": (lambda: gm.load(nested_blocks().content()), lambda size: {"x": normal(2, 3, seed=size)}, "z", "b"),
    "CNTK recurrence": (lambda: gm.load(running_sum().content()), sequences(2), "last", "x"),
    "JSON recurrence with dropout": (noisy_lstm, sequences(3), "y", "U"),
    "ONNX attention": (lambda: load(attention_block()), tokens, "y", "weights"),
    "ONNX loop": (lambda: load(loop_with_branch()), looped, "last", "w"),
    "ONNX recurrence with noise": (noisy_gru, lambda size: {"x": normal(size, size - 1, 3)}, "y", "R"),
}
"""Each has a graph, its inputs for a size, a node, and a variable to take that node's gradient for."""


def twice(graph):
    copies = [place(graph.variables, prefix, {}) for prefix in "ab"]
    return gm.Graph(
        [copy[x] for copy in copies for x in graph.outputs], declared=[*copies[0].values(), *copies[1].values()]
    )


def under(prefix, values):
    return {f"{prefix}/{key}": value for key, value in values.items()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_each_copy_has_the_values_and_gradients_of_the_original(name, device):
    make, inputs_of, of, wrt = CASES[name]
    graph, inputs = make(), {"a": inputs_of(3), "b": inputs_of(5)}
    program = gm.compile(twice(graph), device, options=TRAINING)
    alone = {prefix: gm.compile(graph, "numpy", options=TRAINING) for prefix in inputs}
    both = under("a", inputs["a"]) | under("b", inputs["b"])
    # The first copy runs once more than the second, so its random numbers are further on.
    assert_same(program.run(both, [f"a/{of}"]), under("a", alone["a"].run(inputs["a"], [of])))
    expected = under("a", alone["a"].run(inputs["a"], [of])) | under("b", alone["b"].run(inputs["b"], [of]))
    assert_same(program.run(both, list(expected)), expected)
    for prefix in inputs:
        found = program.gradients(both, f"{prefix}/{of}", [f"{prefix}/{wrt}"])
        assert_same(found, under(prefix, alone[prefix].gradients(inputs[prefix], of, [wrt])))


@pytest.mark.parametrize("device", DEVICES)
def test_formats_feed_each_other_and_a_gradient_passes_through_all(device):
    onnx = load(parse("(float[n, 3] x) => (float[] y) { p = MatMul(x, W)  y = Tanh(p) }", W=normal(3, 3)))
    stages = [(onnx, "y"), (onnx, "y"), (gm.load(nested_blocks().content()), "z")]
    value = x = gm.input(3, name="x")
    for number, (graph, output) in enumerate(stages):
        value = place(graph.outputs, f"stage{number}", {graph.find("x"): value})[graph.find(output)]
    whole = gm.Graph(value)
    assert whole.inputs == (x,)
    values = [normal(4, 3)]
    for graph, output in stages:
        values.append(gm.compile(graph, "numpy").run({"x": values[-1]})[output])
    gradient = None
    for (graph, output), given in reversed(list(zip(stages, values, strict=False))):
        gradient = gm.compile(graph, "numpy").gradients({"x": given}, output, ["x"], gradient)["x"]
    program = gm.compile(whole, device)
    assert_same(program.run({"x": values[0]}, ["stage1/y", "stage2/z"]), {"stage1/y": values[2], "stage2/z": values[3]})
    assert gradient.any()
    assert_same(program.gradients({"x": values[0]}, "stage2/z", ["x"]), {"x": gradient})


def test_the_weights_are_shared_but_their_gradients_are_not():
    graph, x = load(attention_block()), gm.input(3, name="x")
    assert twice(graph).find("b/table").value is graph.find("table").value
    assert weight_bytes(twice(graph)) == weight_bytes(graph)
    graph = gm.load(dense())
    a, b = (place(graph.outputs, prefix, {graph.find("x"): x})[graph.find("z")] for prefix in "ab")
    program = gm.compile(gm.Graph(gm.op("Plus", a, b * 3, name="sum")), "numpy")
    found = program.gradients({"x": [[1, 2, 3]]}, "sum", ["a/b", "b/b"])
    assert {key: value.tolist() for key, value in found.items()} == {"a/b": [1, 1], "b/b": [3, 3]}


def test_what_fed_only_a_replaced_node_is_left_behind():
    graph, given = gm.load(dense()), gm.input(2, name="given")
    tail = gm.Graph(place(graph.outputs, "tail", {graph.find("xW"): given})[graph.find("z")])
    assert sorted(variable.name for variable in tail.variables) == ["given", "tail/b", "tail/z"]
    assert gm.compile(tail, "numpy").run({"given": [[1, 2]]})["tail/z"].tolist() == [[1.5, 1.5]]


def test_a_placed_graph_can_be_the_step_of_a_recurrence():
    cell = gm.Graph(gm.op("Plus", gm.input(1, name="state") * 2, gm.input(1, name="step"), name="next"))
    x, before = gm.input(1, name="x", dynamic_axes=("batch", "sequence")), gm.placeholder(1)
    after = place(cell.outputs, "cell", {cell.find("state"): before, cell.find("step"): x})[cell.find("next")]
    gm.Graph(after)
    gm.bind(before, gm.op("PastValue", after))
    (found,) = gm.compile(gm.Graph(after), "numpy").run({"x": [[[1], [1], [1]]]})["cell/next"]
    assert found.tolist() == [[1], [3], [7]]


def test_each_copy_has_its_own_axes_dimensions_and_blocks():
    both = twice(gm.load(every_feature()))
    assert [both.find(key).dynamic_axes[1] for key in ("a/running", "b/labels")] == ["sequence:a/", "sequence:b/labels"]
    assert twice(gm.load(assorted().content())).find("b/steps").dynamic_axes == ("batch", "sequence:b/own")
    assert twice(load(attention_block())).find("b/ids").dimension_names == ("b/batch", "b/length")
    nested = twice(twice(gm.load(nested_blocks().content())))
    assert [block.name for block in nested.find("b/a/Times1").owner.blocks] == ["b/a/z", "b/a/dense"]


def test_each_copy_takes_its_own_branch_where_that_decides_a_rank():
    model = parse("""(float[n, t] x) => (float[] y) <int64[1] last = {-1}, int64[1] one = {1}> {
        shape = Shape(x)  size = Gather(shape, last)  single = Equal(size, one)
        y = If(single) <then_branch = a () => (float[] p) { p = Squeeze(x, last) },
            else_branch = b () => (float[] q) { q = Identity(x) }> }""")
    found = gm.compile(twice(load(model)), "numpy").run({"a/x": normal(2, 1), "b/x": normal(2, 3)})
    assert_same(found, {"a/y": normal(2, 1)[:, 0], "b/y": normal(2, 3)})


def test_each_copy_streams_with_its_own_state():
    graph, whole = noisy_lstm(), {"a/x": normal(5, 3), "b/x": normal(6, 3)}
    program = gm.compile(twice(graph), "numpy")
    first = program.evaluate(gm.Request({key: [x[:2]] for key, x in whole.items()}, state={"recurrent": {}}))
    rest = program.evaluate(gm.Request({key: [x[2:]] for key, x in whole.items()}, state=first.state))
    for prefix in "ab":
        (expected,) = gm.compile(graph, "numpy").run({"x": [whole[f"{prefix}/x"]]})["y"]
        np.testing.assert_allclose(rest.outputs[f"{prefix}/y"][0], expected[2:], atol=1e-6)


def test_an_assignment_changes_only_its_own_copy():
    count = gm.parameter(0, name="count")
    program = gm.compile(twice(gm.Graph(gm.op("Assign", count, count + 1, name="next"))), "numpy")
    program.run({}, ["a/next"])
    assert program.run({}) == {"a/next": 2, "b/next": 1}


def test_saved_copies_draw_the_same_numbers(tmp_path):
    graph, inputs = noisy_lstm(), sequences(3)(4)
    twice(graph).save(tmp_path / "both.json")
    found = gm.compile(gm.load(tmp_path / "both.json"), "numpy", options=TRAINING).run(under("b", inputs), ["b/y"])
    assert_same(found, under("b", gm.compile(graph, "numpy", options=TRAINING).run(inputs)))
