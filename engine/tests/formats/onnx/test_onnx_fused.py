"""ONNX Runtime's fused normalisations, activations, products and quantised ops."""

import numpy as np
import pytest

import graphmill_engine as gm
from microsoft_models import Case, Fed, integers
from onnx_models import DEVICES, load, normal, parse, run_peer

SIZES = {"batch": 3, "length": 5}, {"batch": 1, "length": 2}
ROWS, IMAGES = Fed("batch", "length", 8), Fed("batch", 4, "length", 6)
GAMMA, BETA, BIAS = (normal(8, seed=seed) for seed in range(3))


def whole_numbers(low, high, *shape, dtype="int32"):
    return Fed(*shape, dtype=dtype, make=lambda shape, _: integers(low, high, *shape))


@pytest.mark.parametrize("bias", [None, BIAS])
@pytest.mark.parametrize("skip", [ROWS, Fed(1, "length", 8), Fed("length", 8)])
def test_skip_normalisations(skip, bias):
    outputs = True, False, False, True
    Case("SkipLayerNormalization", ROWS, skip, GAMMA, BETA, bias, outputs=outputs).check(*SIZES)
    Case("SkipLayerNormalization", ROWS, skip, GAMMA, None, bias, epsilon=0.5).check(*SIZES)
    Case("SkipSimplifiedLayerNormalization", ROWS, skip, GAMMA, bias, epsilon=0.5, outputs=outputs).check(*SIZES)


@pytest.mark.parametrize("op", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_the_statistics_of_skip_normalisations(op):
    Case(op, ROWS, ROWS, GAMMA, outputs=[True] * 4).check(*SIZES, device="cpu")
    half = Fed("batch", 8, dtype="float16")
    Case(op, half, half, GAMMA.astype("float16"), outputs=[True] * 4).check(*SIZES, tolerance=2e-3)


@pytest.mark.parametrize(("axis", "scale"), [(-1, normal(6)), (2, normal(5, 6))])
def test_simplified_normalisation(axis, scale):
    operands = Fed("batch", 4, 5, 6), scale
    Case("SimplifiedLayerNormalization", *operands, domain="", axis=axis, epsilon=0.1, outputs=[True] * 2).check(*SIZES)


def test_layer_normalisation_in_a_model_that_is_older_than_the_op():
    Case("LayerNormalization", ROWS, GAMMA, BETA, domain="", standard_opset=12).check(*SIZES)


IDS, SEGMENTS = whole_numbers(0, 11, "batch", "length"), whole_numbers(0, 2, "batch", "length")


@pytest.mark.parametrize("places", [None, whole_numbers(0, 7, "batch", "length"), whole_numbers(0, 7, 1, "length")])
@pytest.mark.parametrize("mask", [None, SEGMENTS])
@pytest.mark.parametrize(("segments", "table"), [(None, None), (SEGMENTS, normal(2, 8))])
def test_embeddings(segments, table, mask, places):
    operands = IDS, segments, normal(11, 8), normal(7, 8), table, GAMMA, BETA, mask, places
    Case("EmbedLayerNormalization", *operands, outputs=[True] * 3).check(*SIZES)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("words", "length"), [(4, 5), (11, 8)])
def test_a_token_or_a_position_beyond_its_table_is_an_error(words, length, device):
    case = Case("EmbedLayerNormalization", IDS, None, normal(words, 8), normal(7, 8), None, GAMMA, BETA)
    with pytest.raises(gm.InputError, match=r"index|at most 7"):
        case.run(device, batch=3, length=length)


@pytest.mark.parametrize("has_segments", [False, True])
def test_quantised_embeddings(has_segments):
    tables = [integers(0, 256, *shape, dtype="uint8") for shape in [(11, 8), (7, 8), (2, 8), (8,), (8,)]]
    scales, zero_points = list(np.float32([0.1, 0.2, 0.3, 0.01, 0.02])), list(np.uint8([120, 130, 90, 100, 140]))
    if not has_segments:
        tables[2] = scales[2] = zero_points[2] = None
    operands = IDS, SEGMENTS if has_segments else None, *tables, SEGMENTS, *scales, *zero_points
    Case("QEmbedLayerNormalization", *operands, outputs=[True] * 2).check(*SIZES)


@pytest.mark.parametrize(
    "case",
    [
        Case("Gelu", ROWS),
        Case("BiasGelu", ROWS, BIAS),
        Case("FastGelu", ROWS),
        Case("FastGelu", ROWS, BIAS),
        Case("QuickGelu", ROWS),
        Case("QuickGelu", ROWS, alpha=1.0),
    ],
)
def test_the_gelu_family(case):
    case.check(*SIZES)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("HardSwish", None),
        ("LeakyRelu", [0.2]),
        ("Clip", [-0.5, 2.0]),
        ("HardSigmoid", [0.3, 0.4]),
        (None, None),
    ],
)
def test_fused_convolutions(activation, parameters):
    fused = {"activation": activation, "activation_params": parameters}
    Case("FusedConv", IMAGES, normal(4, 2, 3, 3), normal(4), IMAGES, group=2, pads=[1] * 4, **fused).check(*SIZES)
    Case("FusedConv", IMAGES, normal(3, 4, 1, 2), strides=[2, 1], dilations=[1, 2], **fused).check(*SIZES)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, {}) for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")),
        *((name, {"activation_alpha": 0.3}) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")),
        *(
            (name, {"activation_alpha": 0.3, "activation_beta": 0.6})
            for name in ("HardSigmoid", "ParametricSoftplus", "ScaledTanh")
        ),
        ("Selu", {"activation_alpha": 1.5, "activation_gamma": 1.1}),
    ],
)
def test_fused_general_products(activation, parameters):
    Case("FusedGemm", Fed("batch", 5), normal(5, 8), activation=activation, **parameters).check(*SIZES)
    scaled = {"alpha": 0.5, "beta": 2.0, "transA": 1, "transB": 1}
    Case("FusedGemm", Fed(5, "batch"), normal(8, 5), BIAS, activation=activation, **scaled, **parameters).check(*SIZES)


@pytest.mark.parametrize(("transposed_b", "batched_b"), [(0, 0), (1, 0), (0, 1), (1, 1)])
@pytest.mark.parametrize(("transposed_a", "batched_a"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_products_that_transpose(transposed_a, batched_a, transposed_b, batched_b):
    def operand(matrix, transposed, batched):
        rows, columns = matrix[::-1] if transposed else matrix
        return Fed(rows, "batch", 2, columns) if batched else Fed("batch", 2, rows, columns)

    operands = operand(("length", 4), transposed_a, batched_a), operand((4, 6), transposed_b, batched_b)
    flags = {"transA": transposed_a, "transB": transposed_b, "transBatchA": batched_a, "transBatchB": batched_b}
    Case("FusedMatMul", *operands, alpha=0.5, **flags).check(*SIZES)


def test_a_vector_is_not_transposed():
    Case("FusedMatMul", ROWS, BIAS, transB=1).check(*SIZES)


GROUPS = """t = Transpose<perm = [0, 3, 1, 2]>(s)  n = GroupNormalization<num_groups = 2>(t, x1, x2)
    z = Transpose<perm = [0, 2, 3, 1]>(n)"""
PIXELS = Fed("batch", "length", 3, 8)


@pytest.mark.parametrize(
    ("case", "meaning"),
    [
        (Case("BiasAdd", ROWS, BIAS, ROWS), "y = Sum(x0, x1, x2)"),
        (
            Case("BiasSplitGelu", ROWS, BIAS),
            "s = Add(x0, x1)  a, b = Split<axis = -1, num_outputs = 2>(s)  g = Gelu(b)  y = Mul(a, g)",
        ),
        (
            Case("GemmFastGelu", ROWS, normal(8, 8), BIAS),
            'p = MatMul(x0, x1)  s = Add(p, x2)  y = Gelu<approximate = "tanh">(s)',
        ),
        (
            Case("GroupNorm", PIXELS, GAMMA, BETA, groups=2, activation=1),
            f"s = Identity(x0)  {GROUPS}  g = Sigmoid(z)  y = Mul(z, g)",
        ),
        (
            Case("GroupNorm", Fed("batch", 8, "length", 3), GAMMA, BETA, groups=2, activation=0, channels_last=0),
            "y = GroupNormalization<num_groups = 2>(x0, x1, x2)",
        ),
        (
            Case("SkipGroupNorm", PIXELS, GAMMA, BETA, PIXELS, BIAS, groups=2, activation=0),
            f"s = Sum(x0, x3, x4)  {GROUPS}  y = Identity(z)",
        ),
        (
            Case("SkipGroupNorm", PIXELS, GAMMA, BETA, Fed("batch", 8), groups=2, activation=0, outputs=[False, True]),
            "axes = Constant<value_ints = [1, 2]>()  skip = Unsqueeze(x3, axes)  y = Add(x0, skip)",
        ),
        (
            Case("NhwcConv", PIXELS, normal(8, 2, 3, 4), BIAS, group=2, pads=[1, 0, 0, 1]),
            """x = Transpose<perm = [0, 3, 1, 2]>(x0)  w = Transpose<perm = [0, 3, 1, 2]>(x1)
            c = Conv<group = 2, pads = [1, 0, 0, 1]>(x, w, x2)  y = Transpose<perm = [0, 2, 3, 1]>(c)""",
        ),
    ],
)
def test_ops_that_onnx_runtime_runs_only_on_a_gpu(case, meaning):
    """So it is given the same in the standard's ops."""
    plain = parse(f"() => (float[] y) {{ {meaning} }}", opset=21)
    plain.graph.input.extend(case.model.graph.input)
    plain.graph.initializer.extend(case.model.graph.initializer)
    np.testing.assert_allclose(case.run(**SIZES[0]), run_peer(plain, case.feeds(**SIZES[0])), atol=1e-5)


def levels(*shape):
    return whole_numbers(0, 256, *shape, dtype="uint8")


def test_quantised_choice():
    x, y = (levels("batch", 8), np.float32(0.11), np.uint8(100)), (levels(8), np.float32(0.07), np.uint8(130))
    condition = whole_numbers(0, 2, "batch", 8, dtype="bool")
    Case("QLinearWhere", condition, *x, *y, np.float32(0.093), np.uint8(128)).check(*SIZES)


@pytest.mark.parametrize(
    ("channels_last", "x"), [(0, levels("batch", 4, "length", 6)), (1, levels("batch", "length", 6, 4))]
)
def test_quantised_convolutions_in_either_order(channels_last, x):
    weights = integers(-60, 60, 6, 2, 3, 3, dtype="int8"), np.abs(normal(6)) / 50, np.zeros(6, "int8")
    operands = x, np.float32(0.02), np.uint8(120), *weights, np.float32(0.11), np.uint8(128), integers(-900, 900, 6)
    Case("QLinearConv", *operands, group=2, pads=[1] * 4, channels_last=channels_last).check(*SIZES)


def ops_on_levels(dtype, with_zero):
    """ONNX Runtime lets only two of them omit their zero points."""
    low = np.iinfo(dtype).min
    x, other = (whole_numbers(low, low + 256, *shape, dtype=dtype) for shape in (IMAGES.shape, [6]))
    zero, step = np.array(low + 117, dtype), np.float32(0.0371)
    given, result = (step, zero if with_zero else None), (np.float32(0.0613), zero if with_zero else None)
    shares = np.float32(1 / 256), np.array(low, dtype)
    yield Case("QLinearAdd", x, step, zero, other, result[0], zero, result[0], zero)
    yield Case("QLinearMul", x, step, zero, other, step, zero, result[0], zero)
    yield Case("QLinearSigmoid", x, *given, *shares)
    yield Case("QLinearLeakyRelu", x, *given, *result)
    yield Case("QLinearConcat", result[0], zero, x, step, zero, x, result[0], zero, axis=-2)
    for channels_last in 0, 1:
        yield Case("QLinearGlobalAveragePool", x, step, zero, result[0], zero, channels_last=channels_last)
        geometry = {"kernel_shape": [2, 3], "strides": [2, 2], "pads": [1, 1, 0, 1], "count_include_pad": channels_last}
        yield Case("QLinearAveragePool", x, step, zero, result[0], zero, channels_last=channels_last, **geometry)
    for opset in 11, 13:
        yield Case("QLinearSoftmax", x, step, zero, *shares, axis=1, opset=opset)


@pytest.mark.parametrize("with_zero", [False, True])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_ops_from_levels_to_levels(dtype, with_zero):
    for case in ops_on_levels(dtype, with_zero):
        case.check(*SIZES)


@pytest.mark.parametrize("columns", [(), (6,)])
@pytest.mark.parametrize(("dtype", "low"), [("int8", -60), ("uint8", 0)])
def test_integer_products_that_scale_their_sums(dtype, low, columns):
    weights, zero = integers(low, low + 120, 8, 6, dtype=dtype), integers(low + 50, low + 70, *columns, dtype=dtype)
    scale, given = np.abs(normal(*columns)) / 50, (np.float32(0.0371), np.uint8(117))
    for optional in (), (zero, normal(6)):
        Case("DynamicQuantizeMatMul", ROWS, weights, scale, *optional).check(*SIZES)
        operands = levels("batch", "length", 8), weights, given[0], scale, given[1], *optional
        Case("MatMulIntegerToFloat", *operands).check(*SIZES)
    for result in (), (np.float32(0.0613), np.uint8(128)):
        operands = levels(8, "batch"), *given, weights.T, scale, zero, integers(-900, 900, 6), *result
        Case("QGemm", *operands, transA=1, transB=1, alpha=0.5).check(*SIZES)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int16"])
def test_quantising_in_the_domain(dtype):
    scaling = np.abs(normal(5)) / 50, integers(0, 9, 5, dtype=dtype)
    Case("QuantizeLinear", Fed("batch", 5, "length"), *scaling, axis=1).check(*SIZES)
    Case("DequantizeLinear", whole_numbers(0, 100, "batch", 5, dtype=dtype), *scaling, axis=-1).check(*SIZES)


def test_pooling_with_the_channels_last():
    geometry = {"kernel_shape": [2, 3], "strides": [2, 2], "pads": [1, 0, 0, 1], "ceil_mode": 1}
    Case("NhwcMaxPool", levels("batch", "length", 7, 4), **geometry).check(*SIZES)


def quantised_recurrence(direction="forward", per_column=False, dtype="int8", extras=False, lengths=None, **attributes):
    count, low = 1 + (direction == "bidirectional"), -60 if dtype == "int8" else 0
    each = (count, 16) if per_column else (count,)
    matrices = [integers(low, low + 120, count, depth, 16, dtype=dtype) for depth in (6, 4)]
    scaling = [np.abs(normal(*each)) / 100, np.full(each, low + 60, dtype)]
    state = Fed(count, "batch", 4)
    optional = [normal(count, 32), lengths, state, state, normal(count, 12)] if extras else [None, lengths, *[None] * 3]
    operands = Fed("length", "batch", 6), *matrices, *optional, *scaling, *scaling
    return Case("DynamicQuantizeLSTM", *operands, direction=direction, hidden_size=4, outputs=[True] * 3, **attributes)


ALONE = {"batch": 1, "length": 6}, {"batch": 1, "length": 1}


@pytest.mark.parametrize(("per_column", "dtype"), [(False, "int8"), (True, "int8"), (False, "uint8")])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_a_quantised_recurrence_over_one_sequence(direction, per_column, dtype):
    quantised_recurrence(direction, per_column, dtype).check(*ALONE)
    quantised_recurrence(direction, per_column, dtype, extras=True, input_forget=1, clip=1.0).check(*ALONE)


@pytest.mark.parametrize("device", DEVICES)
def test_steps_that_no_sequence_reaches_do_not_change_the_scale(device):
    case = quantised_recurrence(lengths=np.int32([2]), activations=["Sigmoid", "Relu", "Softsign"])
    case.check({"batch": 1, "length": 20}, device=device)


def test_a_batch_differs_from_onnx_runtime_by_the_rounding_of_its_states():
    """Each sequence's state has its own scale here. One level of a state in (-1, 1) is at most 2 / 255."""
    case = quantised_recurrence("bidirectional", extras=True, lengths=np.int32([5, 2, 4]))
    case.check(SIZES[0], tolerance=2 / 255)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("FusedGemm", Fed(2, 8), normal(8, 8), activation="Mish"), "Expected activation to be one of"),
        (Case("FusedGemm", Fed(2, 8), normal(8, 8), activation="Elu"), r"Expected the parameters \['alpha'\]"),
        (Case("FusedConv", IMAGES, normal(4, 4, 1, 1), activation="Clip"), "Expected 2 activation_params"),
        (Case("BiasGelu", ROWS, normal(7)), "Expected bias to have the shape"),
        (Case("Gelu", IDS), "Expected float values"),
        (Case("SkipLayerNormalization", ROWS, ROWS, GAMMA, outputs=[True] * 5), "no output for 'y4'"),
        (Case("EmbedLayerNormalization", IDS, IDS, normal(11, 8), normal(7, 8), None, GAMMA, BETA), "both segment_ids"),
        (Case("MoE", ROWS), r"not supported: com\.microsoft\.MoE"),
        (Case("ReorderInput", IMAGES, domain="com.microsoft.nchwc"), r"nchwc\.ReorderInput.*ORT_ENABLE_EXTENDED"),
    ],
)
def test_what_is_refused(case, message):
    with pytest.raises(gm.ModelError, match=message):
        load(case.model)
