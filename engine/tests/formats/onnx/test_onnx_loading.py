"""What a model's file becomes, and the files that are refused."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import graphmill_engine as gm
from onnx_models import attention_block, load, normal, parse, run, single

SCALED = "(float[n, 300] x) => (float[n, 300] y) { y = Mul(x, w) }"


def test_values_keep_their_names():
    graph = load(attention_block())
    assert graph.format == "onnx"
    assert [(v.name, v.uid, v.shape, v.dynamic_axes) for v in graph.inputs] == [
        (name, name, (None, None), ()) for name in ("ids", "mask")
    ]
    assert [v.name for v in graph.parameters] == ["table", "weights", "scale"]
    assert (graph.find("places").kind, graph.find("shares").owner.op) == ("constant", "Softmax")


def test_inner_values_reductions_and_gradients_of_parameters():
    x, w = normal(2, 300), normal(300)
    mean = gm.Reduction("mean", "y", "Mean", axis="batch")
    request = gm.Request({"x": x}, [], reductions=[mean], gradients=gm.Gradients("y", ["w"]))
    result = gm.compile(load(parse(SCALED, w=w)), "numpy").evaluate(request)
    np.testing.assert_allclose(result.reductions["mean"], (x * w).mean(0), atol=1e-6)
    np.testing.assert_allclose(result.gradients["w"], x.sum(0), atol=1e-6)


def test_an_initialiser_that_is_an_input_is_its_default():
    text = "(float[1] x, float[1] w) => (float[1] y) { y = Mul(x, w) }"
    model = parse(text, w=np.float32([3]))
    assert [run(model, feeds)[0].item() for feeds in ({"x": [2]}, {"x": [2], "w": [5]})] == [6, 10]
    assert [v.name for v in load(parse(text, 8, ir_version=3, w=np.float32([3]))).parameters] == ["w"]


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", "i8", "u1", "?"])
def test_weights_are_aligned_wherever_they_lie_in_the_file(dtype, tmp_path):
    weights = {
        "w" * length: (normal(length % 5 * 7) > 0.3).astype(dtype) * np.ones(1, dtype) for length in range(1, 20)
    }
    content = parse("(float[1] x) => (float[1] y) { y = Neg(x) }", **weights).SerializeToString()
    (tmp_path / "model").write_bytes(content)
    for graph in gm.load(content), gm.load(tmp_path / "model"):
        for name, expected in weights.items():
            assert graph.find(name).value.flags.aligned
            np.testing.assert_array_equal(graph.find(name).value, expected, strict=True)


def test_sparse_initialiser():
    model = parse(SCALED)
    values, indices = numpy_helper.from_array(np.float32([2, 3]), "w"), numpy_helper.from_array(np.array([1, 299]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [300]))
    assert run(model, {"x": np.ones((1, 300))})[0][0, [0, 1, 299]].tolist() == [0, 2, 3]
    model.graph.sparse_initializer[0].dims[0] = 2**40
    with pytest.raises(gm.LimitError):
        load(model)


@pytest.fixture
def external(tmp_path):
    """The path of a model with external data, and a function that changes where it says that is."""
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "model.onnx"
    onnx.save(parse(SCALED, w=normal(300)), path, save_as_external_data=True, location="weights", size_threshold=0)

    def point(**entries):
        model = onnx.load(path, load_external_data=False)
        for entry in model.graph.initializer[0].external_data:
            entry.value = str(entries.get(entry.key, entry.value))
        path.write_bytes(model.SerializeToString())

    return path, point


def test_external_data_loads_from_a_path_only(external):
    path, _ = external
    np.testing.assert_array_equal(gm.load(path).find("w").value, normal(300))
    with pytest.raises(gm.UnsupportedError, match=r"'weights'.*Send the model as one file"):
        gm.load(path.read_bytes())


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../outside"}, "outside the model's folder"),
        ({"location": "{root}/outside"}, "outside the model's folder"),
        ({"location": "link"}, "outside the model's folder"),
        ({"location": "pipe"}, "not a regular file"),
        ({"location": "."}, "not a regular file"),
        ({"location": "missing"}, "cannot be read"),
        ({"location": "a\0b"}, "cannot be read"),
        ({"offset": 4}, "needs 1200 bytes"),
        ({"offset": -4}, "needs 1200 bytes"),
        ({"length": 2**50}, "needs 1200 bytes"),
        ({"offset": "x"}, "cannot be read"),
    ],
)
def test_external_data_must_be_in_a_regular_file_of_the_folder(external, tmp_path, entries, message):
    path, point = external
    (tmp_path / "outside").write_bytes(bytes(1200))
    (path.parent / "link").symlink_to(tmp_path / "outside")
    os.mkfifo(path.parent / "pipe")
    point(**{key: str(value).format(root=tmp_path) for key, value in entries.items()})
    with pytest.raises(gm.ModelError, match=message):
        gm.load(path)


def test_one_error_lists_every_missing_op():
    model = parse(
        """(float[1] x, bool on) => (float[1] y) {
        a = Unheard(x)  b = local.F(a)  c = DequantizePacked(b, b)
        y = If(on) <then_branch = p () => (float[1] d) { d = other.Inner(c) },
            else_branch = q () => (float[1] e) { e = Neg(c) }>
    } <domain: "local", opset_import: ["": 20]> F (a) => (b) { b = Hidden(a) }""",
        20,
    )
    with pytest.raises(gm.UnsupportedError, match=r"not supported: DequantizePacked, Hidden, Unheard, other\.Inner\.$"):
        load(model)


@pytest.mark.parametrize(("opset", "message"), [(6, r"Add \(in opset 6\).*opset 7 or later"), (1000, "has 1000")])
def test_an_opset_whose_meaning_is_not_known_is_refused(opset, message):
    with pytest.raises(gm.UnsupportedError, match=message):
        load(single("Add", [normal(1), normal(1)], opset=opset)[0])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Add(x, nothing)", "'nothing' is used, but no"),
        ("y = Neg(x)  y = Abs(x)", "'y' is defined twice"),
        ("a = Neg(y)  y = Neg(a)", "cycle"),
        ("y = Add(x)", r"'y' \(Add\): Expected at least 2 inputs"),
        ("y = Add(x, i)", "one data type"),
        ("y = Exp(i)", "Expected float values"),
        ("y = Softmax<axis = 2>(x)", "axis from -2 to 1, but got 2"),
        ("y = Softmax<axis = 1.0>(x)", "'axis' to be INT, but it is FLOAT"),
        ("y = Softmax<axes = [1]>(x)", "no attribute 'axes'"),
        ("y = ReduceMax<keepdims = 2>(x)", "0 or 1"),
        ("y = Concat(x, x)", "'axis' is missing"),
        ("y = MatMul(x, x)", r"\[2, 3\] and \[2, 3\]"),
        ("y = DepthToSpace<blocksize = 2>(x)", r"shapes \[2, 3\]"),
        ("y = Cast<to = 14>(x)", "COMPLEX64 is not supported"),
    ],
)
def test_a_malformed_graph_is_refused_with_its_cause(nodes, message):
    with pytest.raises(gm.ModelError, match=message):
        load(parse(f"(float[2, 3] x, int64[3] i) => (float[2, 3] y) {{ {nodes} }}"))


def test_a_tensor_cannot_claim_more_than_it_holds():
    for tensor in numpy_helper.from_array(normal(3), "w"), helper.make_tensor("w", 1, [3], [1, 2, 3]):
        model = parse(SCALED)
        model.graph.initializer.append(tensor)
        model.graph.initializer[0].dims[0] = 2**40
        with pytest.raises(gm.ModelError, match="'w'"):
            load(model)


def test_every_truncation_is_refused():
    content = parse(SCALED, w=normal(1)).SerializeToString()
    for length in range(content.rindex(b"B\x04\n\x00") + 1):  # Up to the first opset.
        with pytest.raises(gm.ModelError):
            gm.load(content[:length])


def test_other_formats_do_not_pay_for_importing_onnx():
    subprocess.run([sys.executable, "-c", "import sys, graphmill_engine; sys.exit('onnx' in sys.modules)"], check=True)


def test_a_flood_of_empty_messages_is_refused_before_it_is_parsed():
    model = parse(SCALED, w=normal(300))
    for _ in range(5000):
        model.graph.node[0].attribute.add()
    with pytest.raises(gm.LimitError, match="fields"):
        load(model, nodes=100)


def test_a_part_of_a_model_is_still_onnx():
    x = normal(3, 2)
    part = gm.Graph(load(single("Abs", [x])[0]).outputs[0])
    request = gm.Request(
        {part.inputs[0].uid: x}, reductions=[gm.Reduction("top", part.output_keys[0], "Max", axis="batch")]
    )
    assert part.format == "onnx"
    assert gm.compile(part, "numpy").evaluate(request).reductions["top"].tolist() == abs(x).max(0).tolist()


def test_a_flag_that_runtimes_read_differently_is_refused():
    with pytest.raises(gm.ModelError, match="'ceil_mode' to be 0 or 1, but it is 5"):
        load(single("MaxPool", [normal(1, 1, 4)], kernel_shape=[3], ceil_mode=5)[0])
