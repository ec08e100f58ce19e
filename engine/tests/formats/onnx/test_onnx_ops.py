"""Ops against ONNX Runtime, with free dimensions, in forms that the standard's own cases leave out."""

import itertools

import numpy as np
import onnx
import pytest

import graphmill_engine as gm
from onnx_models import DEVICES, assert_agrees, assert_gradients_match_differences, load, normal, parse, run, single

IMAGE = normal(2, 4, 7, 6)
BYTES = np.random.default_rng(0).integers(0, 256, (2, 4, 5, 5), np.uint8)
MATRIX, WEIGHTS = BYTES.reshape(8, 25), (BYTES.reshape(25, 8) // 4).astype(np.int8)
STEP, MIDDLE = np.float32(0.0371), np.uint8(120)
INTEGERS = np.array([-7, -6, -1, 0, 5, 7], np.int32)
BOXES = np.array([[0.5, 1, 4.2, 5], [-1, 2, 9, 3.5], [2, 2, 2.1, 2.1]], np.float32)


def floats(*values):
    return np.array(values, np.float32)


def case(op, inputs, stored=(), **settings):
    return pytest.param(*single(op, inputs, stored, **settings), id=op)


CHANGED_BETWEEN_OPSETS = [
    case("Softmax", [IMAGE], opset=11),
    case("Softmax", [IMAGE], opset=13, axis=1),
    case("LogSoftmax", [IMAGE], opset=7, axis=2),
    case("Hardmax", [IMAGE], opset=11),
    case("Clip", [IMAGE], opset=7, min=-0.5),
    case("Clip", [IMAGE], [None, np.float32(0.5)], opset=11),
    case("Slice", [IMAGE], opset=9, starts=[1, -3], ends=[1000, -1], axes=[1, 3]),
    case("Pad", [IMAGE], opset=7, pads=[0, 0, 1, -1, 0, 0, 2, 1], value=1.5),
    case("Pad", [IMAGE], [[0, 0, 2, 1, 0, 0, 3, 0]], opset=11, mode="reflect"),
    case("Split", [IMAGE], opset=11, split=[1, 3], axis=1, outputs=2),
    case("Split", [IMAGE], opset=18, num_outputs=3, axis=2, outputs=3),
    case("Squeeze", [IMAGE[:1]], opset=11, axes=[0]),
    case("Unsqueeze", [IMAGE], opset=11, axes=[-1, 0]),
    case("ReduceSum", [IMAGE], opset=11, axes=[1, -1], keepdims=0),
    case("TopK", [IMAGE.round()], opset=9, k=3, outputs=2),
    case("Upsample", [IMAGE], opset=7, scales=[1.0, 1.0, 2.0, 1.5]),
    case("Upsample", [IMAGE], [floats(1, 1, 2, 3)], opset=9, mode="linear"),
    case("Resize", [IMAGE], [floats(1, 1, 0.6, 0.5)], opset=10),
    case("Resize", [IMAGE], [floats(1, 1, 0.6, 2.5)], opset=10, mode="linear"),
    case("Resize", [IMAGE], [floats(), floats(), [2, 4, 9, 4]], opset=11, mode="cubic"),
    case("Dropout", [IMAGE], opset=10, ratio=0.3),
    case("BatchNormalization", [IMAGE], [normal(4, 7, 6) ** 2] * 4, opset=7, spatial=0),
    case("GroupNormalization", [IMAGE], [normal(2), normal(2)], opset=18, num_groups=2, free=False),
    case("GroupNormalization", [IMAGE], [normal(4), normal(4)], opset=21, num_groups=2),
    case("RoiAlign", [IMAGE, BOXES, np.array([1, 0, 1])], opset=10, output_height=2, output_width=3),
    case("RoiAlign", [IMAGE, BOXES, np.array([1, 0, 1])], opset=16, output_height=2, sampling_ratio=2),
    case("Affine", [IMAGE], opset=7, alpha=2.0, beta=0.5),
    case("ScaledTanh", [IMAGE], opset=7, alpha=2.0, beta=0.5),
    case("ParametricSoftplus", [IMAGE], opset=7, alpha=2.0, beta=0.5),
    case("ImageScaler", [IMAGE], opset=9, scale=0.5, bias=[1.0, 2.0, 3.0, 4.0]),
    case("Crop", [IMAGE], opset=9, border=[1, 2, 0, 3]),
    case("Crop", [IMAGE], opset=9, border=[1, 2, 0, 0], scale=[2, 3]),
    case("DynamicSlice", [IMAGE], [[1], [-1], [2]], opset=9),
]
OTHERS = [
    case("Div", [INTEGERS[:, None], INTEGERS[INTEGERS != 0]]),
    case("Mod", [INTEGERS[:, None], INTEGERS[INTEGERS != 0]], fmod=1),
    case("ReduceMean", [INTEGERS[:3]]),
    case("Softplus", [floats(-200, 0, 200)]),
    case("LayerNormalization", [IMAGE], [normal(7, 6)], axis=2, outputs=3),
    case("Conv", [IMAGE], [normal(6, 2, 3, 2)], group=2, strides=[2, 3], auto_pad="SAME_LOWER"),
    case("Conv", [IMAGE], [normal(4, 1, 3, 3), normal(4)], group=4, dilations=[2, 1], pads=[2, 0, 1, 1]),
    case("ConvTranspose", [IMAGE], [normal(4, 3, 3, 2), normal(6)], group=2, strides=[2, 3], pads=[1, 0, 0, 1]),
    case("ConvTranspose", [IMAGE], [normal(4, 1, 3, 3)], strides=[2, 2], auto_pad="SAME_LOWER"),
    case("ConvTranspose", [IMAGE], [normal(4, 1, 3, 3)], strides=[2, 2], output_shape=[14, 12]),
    case("MaxPool", [IMAGE.round()], kernel_shape=[3, 2], strides=[2, 3], pads=[1, 1, 0, 1], ceil_mode=1, outputs=2),
    case("AveragePool", [IMAGE], kernel_shape=[2, 3], strides=[2, 2], pads=[0, 1, 0, 1], ceil_mode=1),
    case("AveragePool", [IMAGE], opset=19, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1),
    case("MaxRoiPool", [IMAGE, np.insert(BOXES, 0, [1, 0, 1], 1)], pooled_shape=[2, 3], spatial_scale=0.75),
    case("Einsum", [IMAGE, normal(6, 4), normal(2, 3)], equation="abcd,db,ae->ec"),
    case("Einsum", [normal(3, 4, 4), normal(1, 4, 2)], equation="...ii,...ij"),
    case("MatMul", [normal(3, 1, 2, 4), normal(5, 4, 2)]),
    case("Tile", [IMAGE], [[1, 2, 1, 3]]),
    case("DynamicQuantizeLinear", [np.zeros(3, np.float32)], outputs=3),
    case("MatMulInteger", [np.full((2, 3001), 255, np.uint8)], [np.full((3001, 3), 253, np.uint8)]),
    case("ConvInteger", [BYTES], [BYTES[:, :, :3, :3], MIDDLE, np.uint8(3)], pads=[1, 1, 1, 1]),
]


@pytest.mark.parametrize(("model", "feeds"), CHANGED_BETWEEN_OPSETS + OTHERS)
def test_op_agrees_with_onnx_runtime(model, feeds):
    assert_agrees(model, feeds)


QUANTIZED = [STEP, MIDDLE, STEP * 2, MIDDLE]


@pytest.mark.parametrize(
    ("op", "x", "stored", "attributes"),
    [
        ("QLinearAdd", BYTES, [STEP, MIDDLE, BYTES[0, 0], STEP / 3, np.uint8(0), STEP * 2, MIDDLE], {}),
        ("QLinearMul", BYTES, [STEP, MIDDLE, BYTES[0, 0], *QUANTIZED], {}),
        ("QLinearSigmoid", BYTES, [STEP, MIDDLE, np.float32(1 / 256), np.uint8(0)], {}),
        ("QLinearLeakyRelu", BYTES, QUANTIZED, {"alpha": 0.2}),
        ("QLinearSoftmax", BYTES, [STEP, MIDDLE, np.float32(1 / 256), np.uint8(0)], {"axis": 1, "opset": 13}),
        ("QLinearGlobalAveragePool", BYTES, QUANTIZED, {"channels_last": 1}),
        ("QLinearAveragePool", BYTES, QUANTIZED, {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
        ("QLinearConcat", np.array(STEP), [MIDDLE, BYTES, STEP, np.uint8(9), BYTES, STEP / 3, MIDDLE], {"axis": 1}),
        ("QGemm", MATRIX, [STEP, MIDDLE, WEIGHTS, STEP, np.int8(0), np.arange(8, dtype="i4"), STEP * 9, MIDDLE], {}),
        ("MatMulIntegerToFloat", MATRIX, [WEIGHTS, STEP, normal(8), MIDDLE, np.zeros(8, "i1"), normal(8)], {}),
        ("DynamicQuantizeMatMul", normal(3, 25), [WEIGHTS, STEP, np.int8(2), normal(8)], {}),
    ],
)
def test_quantised_op_of_onnx_runtime(op, x, stored, attributes):
    model, feeds = single(op, [x], stored, domain="com.microsoft")
    model.graph.node[0].attribute.extend(itertools.starmap(onnx.helper.make_attribute, attributes.items()))
    # A value half-way between two steps may round either way.
    assert_agrees(model, feeds, atol=1 if op.startswith("Q") else 1e-3)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transformation", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
def test_resize(mode, transformation):
    settings = {"mode": mode, "coordinate_transformation_mode": transformation}
    for stored in [None, floats(1, 1, 1.5, 0.7)], [None, None, [2, 4, 3, 20]]:
        assert_agrees(*single("Resize", [IMAGE], stored, **settings), atol=2e-5)


def test_slices_of_a_free_axis_follow_python():
    bounds = (-(2**63), -2, 0, 3, 2**63 - 1)
    x = np.arange(5, dtype=np.float32)
    fed = gm.compile(load(single("Slice", [x, *np.zeros((4, 1), int)], free=False)[0]), "numpy")
    for start, end, step in itertools.product(bounds, bounds, (1, 3, -2)):
        program = gm.compile(load(single("Slice", [x], [[start], [end], [0], [step]])[0]), "numpy")
        for size in 0, 1, 5:
            # Unlike Python, ONNX clamps a backward slice's start to the first element.
            expected = x[:size][max(start, -size) : end : step]
            assert program.run({"x0": x[:size]})["y0"].tolist() == expected.tolist()
        feeds = {"x0": x, "x1": [start], "x2": [end], "x3": [-1], "x4": [step]}
        assert fed.run(feeds)["y0"].tolist() == expected.tolist()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("RNN", 1, {"direction": "reverse", "activations": ["LeakyRelu"], "activation_alpha": [0.3]}),
        ("GRU", 3, {"direction": "bidirectional", "clip": 0.8}),
        ("GRU", 3, {"direction": "forward", "linear_before_reset": 1}),
        ("LSTM", 4, {"direction": "bidirectional"}),
        ("LSTM", 4, {"direction": "forward", "input_forget": 1, "clip": 0.9}),
    ],
)
def test_recurrent_op_with_and_without_lengths(op, gates, attributes, device):
    count, states = 1 + (attributes["direction"] == "bidirectional"), 1 + (op == "LSTM")
    weights = [normal(count, gates * 3, 2), normal(count, gates * 3, 3), normal(count, gates * 6)]
    stored = [*weights, None, *(normal(count, 4, 3, seed=s) for s in range(states)), *[normal(count, 9)] * (states - 1)]
    model, feeds = single(op, [normal(5, 4, 2)], stored, hidden_size=3, outputs=1 + states, **attributes)
    assert_agrees(model, feeds, {"x0": normal(1, 4, 2)}, device=device)
    model.graph.node[0].input[4] = "lengths"
    model.graph.input.append(parse("(int32[n] lengths) => () {}").graph.input[0])
    assert_agrees(model, feeds | {"lengths": np.array([2, 5, 0, 3], np.int32)}, device=device)
    with pytest.raises(gm.InputError, match="sequence_lens from 0 to 5"):
        run(model, feeds | {"lengths": [2, 6, 0, 3]}, device)


def doubles(*shape):
    return normal(*shape).astype(np.float64)


@pytest.mark.parametrize(
    ("op", "inputs", "stored", "attributes"),
    [
        ("Softmax", [(3, 4)], [], {"axis": 0}),
        ("LayerNormalization", [(3, 4), (4,), (1,)], [], {}),
        ("Gelu", [(5,)], [], {"opset": 20}),
        ("Conv", [(2, 4, 5, 4), (2, 2, 3, 2), (2,)], [], {"group": 2, "pads": [1, 0, 1, 1], "strides": [2, 1]}),
        ("ConvTranspose", [(2, 2, 3), (2, 3, 3), (3,)], [], {"strides": [2], "pads": [1, 0]}),
        ("MaxPool", [(1, 2, 5, 4)], [], {"kernel_shape": [3, 2], "pads": [1, 1, 1, 0]}),
        ("AveragePool", [(1, 2, 6)], [], {"kernel_shape": [3], "strides": [2], "ceil_mode": 1}),
        ("Resize", [(1, 1, 3, 4)], [None, floats(1, 1, 2, 0.5)], {"mode": "cubic"}),
        (
            "LSTM",
            [(3, 2, 2), (2, 8, 2), (2, 8, 2), (2, 16)],
            [np.array([1, 3], "i4")],
            {"direction": "bidirectional", "outputs": 3},
        ),
        ("GRU", [(3, 2, 2), (1, 6, 2), (1, 6, 2), (1, 12)], [], {"outputs": 2}),
        ("Attention", [(1, 2, 3, 4), (1, 1, 5, 4), (1, 1, 5, 2)], [], {"opset": 23, "is_causal": 1}),
        ("Det", [(2, 3, 3)], [], {}),
        ("DFT", [(2, 5, 2)], [], {"inverse": 1}),
        ("CumProd", [(2, 4)], [1], {"opset": 26, "reverse": 1}),
    ],
)
def test_gradients(op, inputs, stored, attributes):
    model, feeds = single(op, [doubles(*shape) for shape in inputs], stored, free=False, **attributes)
    assert_gradients_match_differences(model, feeds, list(feeds))


def test_max_pooling_sends_the_gradient_to_the_first_of_equals():
    model, feeds = single("MaxPool", [np.ones((1, 1, 4), np.float32)], kernel_shape=[2], strides=[2])
    assert gm.compile(load(model), "numpy").gradients(feeds, "y0", ["x0"])["x0"].ravel().tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("op", "indices"), [("Gather", [3]), ("Gather", [-4]), ("GatherElements", [[0, 3]]), ("GatherND", [[0, 2]])]
)
def test_an_index_outside_its_axis_is_an_error(op, indices, device):
    with pytest.raises(gm.InputError, match=r"y0.*index"):
        run(*single(op, [normal(3, 2), np.array(indices)], free=False), device)


def test_half_precision_is_rounded_where_the_model_says_so_and_not_between_ops():
    model = parse("""(float16[1] x, float[1] wide) => (float16[1] y, float[1] z) <float16[1] one = {15360}> {
        more = Add(x, one)  y = Sub(more, one)  narrow = Cast<to = 10>(wide)  same = Abs(narrow)  z = Cast<to = 1>(same)
    }""")
    y, z = run(model, {"x": [2.0**-13], "wide": [1 + 2.0**-13]})
    assert (y.dtype, y.tolist(), z.tolist()) == (np.float16, [2.0**-13], [1])


def test_random_ops_move_on_between_runs_and_repeat_between_programs():
    model = parse("""(float[1, 3] logits) => (float[4000] a, float[4000] b, int32[1, 4000] c) {
        a = RandomNormal<shape = [4000], mean = 2.0, scale = 3.0>()
        b = RandomUniformLike<low = -1.0, seed = 5.0>(a)
        c = Multinomial<sample_size = 4000>(logits)
    }""")
    program, feeds = gm.compile(load(model), "numpy"), {"logits": np.log([[0.2, 0.3, 0.5]])}
    first, second = program.run(feeds), program.run(feeds)
    np.testing.assert_allclose([first["a"].mean(), first["a"].std(), first["b"].mean()], [2, 3, 0], atol=0.15)
    np.testing.assert_allclose(np.bincount(first["c"][0]) / 4000, [0.2, 0.3, 0.5], atol=0.03)
    assert not np.array_equal(first["a"], second["a"])
    assert np.array_equal(first["a"], run(model, feeds)[0])
