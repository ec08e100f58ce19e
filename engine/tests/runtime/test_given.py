"""Values that a request gives in place of nodes, parameters and constants."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphmill_engine as gm
import onnx_models
from onnx_models import DEVICES, normal, parse, run_peer
from pool_helpers import assert_same, dense, load, node, random, recurrence, run_together, sequence, weights


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


def two_layers(width=5):
    nodes = [node("xW", "Times", "x", "W"), node("h", "Tanh", "xW"), node("z", "Times", "h", "V")]
    graph = load([{"name": "x", "shape": [3]}], nodes, [weights("W", 3, width), weights("V", width, width)])
    return graph, graph.find("W").value, graph.find("V").value


def attention():
    """As exporters write it: every Reshape takes its sizes from the ids, and the mask joins in after the scores."""
    return parse(
        """(int64[batch, steps] ids, float[batch, steps] mask) => (float[batch, steps, 8] y) {
            x = Gather(table, ids)  sizes = Shape(ids)
            by_head = Concat<axis = 0>(sizes, heads)  whole = Concat<axis = 0>(sizes, width)
            projected = MatMul(x, W)  split = Reshape(projected, by_head)
            q = Transpose<perm = [0, 2, 1, 3]>(split)  k = Transpose<perm = [0, 2, 3, 1]>(split)
            scores = MatMul(q, k)  bias = Unsqueeze(mask, middle)  masked = Add(scores, bias)
            chances = Softmax(masked)  mixed = MatMul(chances, q)
            back = Transpose<perm = [0, 2, 1, 3]>(mixed)  joined = Reshape(back, whole)  y = Add(joined, x) }""",
        table=normal(20, 8),
        W=normal(8, 8),
        heads=[2, 4],
        width=[8],
        middle=[1, 2],
    )


def cut_at(model, name):
    """The model with a float32 input in the place of a node."""
    cut = onnx.ModelProto.FromString(model.SerializeToString())
    cut.graph.node.remove(next(each for each in cut.graph.node if name in each.output))
    cut.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    return cut


def tokens(batch, steps):
    return {"ids": np.arange(batch * steps).reshape(batch, steps) % 20, "mask": normal(batch, steps)}


def test_a_tail_runs_alone_and_has_gradients(device):
    graph, _, v = two_layers()
    program, x, h = gm.compile(graph, device), random(0, 2, 3), random(1, 4, 5)
    for inputs in {"h": h}, {"x": x, "h": h}:
        assert_allclose(program.run(inputs)["z"], h @ v, atol=1e-6)
    found = program.gradients({"h": h}, "z", ["h", "V", "W"])
    assert_allclose(found["h"], np.ones((4, 5)) @ v.T, atol=1e-6)
    assert_allclose(found["V"], h.T @ np.ones((4, 5)), atol=1e-6)
    assert not found["W"].any()
    assert_array_equal(program.run({"h": h}, ["h"])["h"], h)


def test_what_fed_only_a_given_node_does_not_run(device):
    nodes = [node("picked", "Gather", "table", "x"), node("z", "Negate", "picked")]
    program = gm.compile(load([{"name": "x", "shape": []}], nodes, [weights("table", 4, 2)]), device)
    with pytest.raises(gm.InputError, match="index"):
        program.run({"x": [9]})
    assert program.run({"x": [9], "picked": [[1, 2]]})["z"].tolist() == [[-1, -2]]


def test_a_given_parameter_is_seen_by_one_call_only(device):
    graph, w, v = two_layers()
    program, x = gm.compile(graph, device), random(0, 2, 3)
    for other in None, random(1, 3, 5), random(2, 3, 5), None, random(3, 3, 5):
        found = program.run({"x": x} if other is None else {"x": x, "W": other})["z"]
        assert_allclose(found, np.tanh(x @ (w if other is None else other)) @ v, atol=1e-5)
    assert_array_equal(graph.find("W").value, two_layers()[1])


def test_a_given_parameter_leaves_the_other_weights_packed_once():
    graph, w, v = two_layers(width=512)
    program, x = gm.compile(graph), random(0, 2, 3)
    program.run({"x": x})
    before = program.memory
    assert before > 2 * v.nbytes
    program.run({"x": x, "W": w})
    assert program.memory - before < v.nbytes / 4


def test_a_given_target_of_assign_is_not_kept(device):
    nodes = [node("more", "Plus", "count", "count"), node("z", "Assign", "count", "more")]
    program = gm.compile(load([], nodes, [{"name": "count", "value": [1]}]), device)
    assert [program.run(inputs)["z"].item() for inputs in ({}, {"count": [50]}, {})] == [2, 100, 4]


@pytest.mark.parametrize(("batch", "steps", "patched"), [(2, 5, 2), (3, 4, 3), (3, 4, 1)])
def test_a_patched_attention_matches_the_peer_on_a_cut_model(device, batch, steps, patched):
    model = attention()
    feeds = {**tokens(batch, steps), "chances": normal(patched, 2, steps, steps)}
    (expected,) = run_peer(cut_at(model, "chances"), feeds)
    program = gm.compile(onnx_models.load(model), device)
    assert_allclose(program.run(feeds)["y"], expected, atol=1e-4)
    del feeds["mask"]
    assert_allclose(program.run(feeds)["y"], expected, atol=1e-4)


def test_a_tail_finds_the_sizes_of_cut_off_inputs_in_the_given_value(device):
    program = gm.compile(onnx_models.load(attention()), device)
    for feeds in tokens(2, 5), tokens(3, 2):
        whole = program.run(feeds, ["x", "mixed", "y"])
        assert_allclose(program.run({"x": whole["x"], "mask": feeds["mask"]})["y"], whole["y"], atol=1e-5)
        assert_allclose(program.run({"x": whole["x"], "mixed": whole["mixed"]})["y"], whole["y"], atol=1e-5)
    with pytest.raises(gm.InputError, match="Missing the input 'mask', which"):
        program.run({"x": whole["x"]})


def test_an_input_is_needed_for_sizes_that_no_given_value_has(device):
    text = "(float[a, b] x) => (float[a, b] y) { flat = Reshape(x, rest)  sizes = Shape(x)  y = Reshape(flat, sizes) }"
    program = gm.compile(onnx_models.load(parse(text, rest=[-1])), device)
    flat = np.arange(6, dtype=np.float32)
    with pytest.raises(gm.InputError, match="Missing the input 'x'"):
        program.run({"flat": flat})
    assert_array_equal(program.run({"flat": flat, "x": normal(2, 3)})["y"], flat.reshape(2, 3))
    with pytest.raises(gm.InputError, match=r"Node 'y' \(Reshape\)"):
        program.run({"flat": flat, "x": normal(2, 2)})


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("y = Reshape(x, c)", np.int64([[4, 3], [2, 6], [-1, 1]])),
        ("y = ReduceSum(x, c)", np.int64([[0], [1], [0]])),
        ("y = Unsqueeze(x, c)", np.int64([[0], [2], [1]])),
        ("q = QuantizeLinear(x, step, c)  y = DequantizeLinear(q, step, c)", np.uint8([128, 3, 250])),
        ("y = Pow(x, c)", np.float32([2, 3, 1])),
    ],
)
def test_constants_that_lowering_looks_into(device, text, values):
    def model(c):
        return parse(f"(float[n, 4] x) => (float[] y) {{ {text} }}", c=c, step=np.float32(0.02))

    program, x = gm.compile(onnx_models.load(model(values[0])), device), normal(3, 4)
    for c in map(np.asarray, [*values, *values]):
        assert_allclose(
            program.run({"x": x, "c": c})["y"], gm.compile(onnx_models.load(model(c))).run({"x": x})["y"], 1e-5
        )
    assert program.run({"x": x})["y"].shape == program.run({"x": x, "c": values[0]})["y"].shape


def test_a_node_behind_an_input_without_a_rank():
    model = parse("(float[] x) => (float[] y) { h = Relu(x)  y = Neg(h) }")
    assert gm.compile(onnx_models.load(model), "numpy").run({"h": [[1, -2]]})["y"].tolist() == [[-1, 2]]


def test_sequences_before_and_after_a_recurrence(device):
    nodes, parameters = recurrence()
    last = node("last", "Slice", "h", axis="sequence", beginIndex=-2, endIndex=0)
    program = gm.compile(load([sequence("x", 3)], [*nodes, last, node("z", "Negate", "last")], parameters), device)
    whole = program.run({"x": [random(0, 4, 3), random(1, 2, 3)]}, ["xW", "h", "last", "z"])
    for name in "xW", "h", "last":
        assert_same(program.run({name: whole[name]}), {"z": whole["z"]})
    first = program.evaluate(gm.Request({"xW": [whole["xW"][0][:3]]}, ["h"], state={"recurrent": {}}))
    rest = program.evaluate(gm.Request({"xW": [whole["xW"][0][3:]]}, ["h"], state=first.state))
    assert_same(rest.outputs, {"h": [whole["h"][0][3:]]})
    for name in "before", "sum":
        with pytest.raises(gm.InputError, match=f"'{name}' cannot be given here: it is inside a recurrence"):
            program.run({"x": [random(0, 4, 3)], name: [random(0, 4, 4)]})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"h": random(0, 2, 4)}, r"'h': Expected shape \[batch, 5\], but got \[2, 4\]"),
        ({"x": random(0, 2, 3), "W": random(0, 5, 3)}, r"'W': Expected shape \[3, 5\], but got \[5, 3\]"),
        ({"W": random(0, 3, 5)}, "Missing the input 'x'"),
        ({"hh": random(0, 2, 5)}, "no variable 'hh'"),
    ],
)
def test_values_that_do_not_fit(inputs, message):
    with pytest.raises(gm.InputError, match=message):
        gm.compile(two_layers()[0], "numpy").run(inputs)


def test_a_list_of_tensors_cannot_be_given():
    model = parse("(float[2] x) => (float[] y) { s = SequenceConstruct(x, x)  y = ConcatFromSequence<axis = 0>(s) }")
    with pytest.raises(gm.InputError, match="'s' cannot be given: it is a list of tensors"):
        gm.compile(onnx_models.load(model), "numpy").run({"s": normal(2)})


def test_requests_share_a_run_only_where_the_given_values_have_a_batch():
    requests = [gm.Request({"x": random(n, 3, 3), "W": random(n, 3, 4)}) for n in (1, 2)]
    requests += [gm.Request({"x": random(n, 3, 3)}) for n in (3, 4)]
    requests += [gm.Request({"xW": random(n, n, 4)}) for n in (1, 2, 3)]
    outcomes = [future.result() for future in run_together(dense(), requests)]
    assert [outcome.batch_size for outcome in outcomes] == [1, 1, 2, 2, 3, 3, 3]
    for request, outcome in zip(requests, outcomes, strict=True):
        assert_same(outcome.result.outputs, gm.compile(dense(), "numpy").run(request.inputs))
