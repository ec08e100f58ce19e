"""Errors about sizes and missing inputs speak of the user's nodes and inputs."""

import numpy as np
import pytest

import graphmill_engine as gm
from cntk_files import ModelFile
from onnx_models import DEVICES, attention_block, normal, parse, run

CONVOLUTION = parse("(float[n, c, h, w] picture) => (float[] y) { y = Conv(picture, k) }", k=normal(4, 3, 3, 3))


def message(model, feeds, device="cpu"):
    with pytest.raises(gm.InputError) as caught:
        run(model, feeds, device)
    return str(caught.value)


@pytest.mark.parametrize("device", DEVICES)
def test_a_picture_with_its_channels_last(device):
    assert message(CONVOLUTION, {"picture": normal(1, 5, 5, 3)}, device) == (
        "Node 'y' (Conv): The kernel expects 3 input channels, but the input has 5. The input 'picture' has the shape "
        "[1, 5, 5, 3], but axis 1 must be 3: put the channels before the other axes."
    )


def test_a_picture_smaller_than_the_window():
    assert message(CONVOLUTION, {"picture": normal(1, 3, 8, 2)}).endswith(
        "[1, 3, 8, 2], but axis 3 must be at least 3."
    )


def test_more_tokens_than_the_table_of_positions_has():
    model = attention_block()
    text = message(model, {value.name: np.ones((1, 17), np.int64) for value in model.graph.input})
    assert "(Add)" in text and "[1, 17], but axis 1 may be at most 16." in text and "reshape" not in text.lower()


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("y = Gemm<transA = 1>(x, w)", "(Gemm): Its attributes and its inputs, of shapes [2, 5], [3, 4], do not fit"),
        ("y = MatMul(x, w)", "(MatMul): Cannot multiply matrices of shapes [2, 5] and [3, 4]."),
        ("y = Reshape(x, shape)", "(Reshape): Cannot reshape [2, 5] to [4, 4]."),
        ("y = Add(x, w)", "(Add): The shapes [2, 5] and [3, 4] do not broadcast together."),
        ("y = Concat<axis = 0>(x, w)", "(Concat): Cannot join [2, 5] and [3, 4]"),
    ],
)
def test_only_shapes_of_the_users_own_are_shown(node, expected):
    model = parse(f"(float[a, b] x) => (float[] y) {{ {node} }}", w=normal(3, 4), shape=[4, 4])
    text = message(model, {"x": normal(2, 5)})
    assert expected in text and "The input 'x' has the shape [2, 5]" in text


def test_a_node_inside_a_branch_is_named():
    model = parse(
        """(float[n, c, h, w] x, bool flag) => (float[] y) { y = If(flag) <
            then_branch = a () => (float[] p) { p = Conv(x, k) },
            else_branch = b () => (float[] q) { q = Neg(x) }> }""",
        k=normal(4, 3, 1, 1),
    )
    assert "in 'p' (Conv): The kernel expects 3" in message(model, {"x": normal(1, 2, 2, 2), "flag": np.array(True)})


def test_a_free_dimension_of_a_json_graph():
    program = gm.compile(gm.Graph(gm.op("Plus", gm.input([None], name="x"), np.ones(3), name="y")))
    with pytest.raises(gm.InputError, match=r"Node 'y' \(Plus\).*'x' has the shape \[2, 4\]"):
        program.run({"x": np.ones((2, 4))})


def test_missing_labels_name_the_outputs_that_need_none():
    file = ModelFile()
    x, labels = file.input("x", 2), file.input("labels", 2)
    z = file.add("Tanh", "Tanh1", x, name="z")
    inner = file.add("Exp", "Exp2", file.placeholder("Scores", 2), name="inner")
    file.add("ElementTimes", "Times3", inner, file.placeholder("Truth", 2))
    file.block("Block4", "Times3", {"Scores": z, "Truth": labels}, name="loss")
    with pytest.raises(gm.InputError, match=r"Without 'labels', you can ask for the outputs 'z'\.$"):
        gm.compile(gm.load(file.content())).run({"x": [[1, 2]]})
