"""Each op against values from numpy, from loops or worked out in the table, and against finite differences."""

import itertools
import math

import numpy as np
import pytest

from cntk_helpers import Given, Network, assert_same, batch, steps
from graphmill_engine.formats.cntk.file_order import OPS

RANDOM = np.random.default_rng(7)
X, Y, CUBE = RANDOM.uniform(0.1, 0.9, (2, 3)), RANDOM.uniform(0.1, 0.9, (2, 3)), RANDOM.normal(size=(2, 2, 3, 4))
W, LONG, SHORT = RANDOM.normal(size=(3, 4)), RANDOM.normal(size=(4, 3)), RANDOM.normal(size=(2, 3))
IMAGES, KERNELS = RANDOM.normal(size=(2, 2, 5, 6)), RANDOM.normal(size=(4, 2, 2, 3))
BOTH, LINE = steps(LONG, SHORT), batch([[[1, 5, 2, 4, 3, 6]]])
COUNTING = steps([1, 2, 3, 4], [5, 6])
CASES = []


def case(op, operands, expected, smooth=True, **attributes):
    """`smooth` lists the operands to differentiate: True for all."""
    which = range(len(operands)) if smooth is True else smooth or ()
    CASES.append(pytest.param(op, operands, attributes, expected, which, id=f"{op}-{len(CASES)}"))


def each(function):
    return steps(function(LONG), function(SHORT))


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def correlate(x, kernels, strides=(1, 1), dilation=(1, 1), padding=((0, 0), (0, 0))):
    x = np.pad(x, ((0, 0), (0, 0), *padding))
    spans = [(size - 1) * step + 1 for size, step in zip(kernels.shape[2:], dilation, strict=True)]
    ys, xs = (range(0, size - span + 1, step) for size, span, step in zip(x.shape[2:], spans, strides, strict=True))
    patches = [[x[:, :, y : y + spans[0] : dilation[0], z : z + spans[1] : dilation[1]] for z in xs] for y in ys]
    return np.einsum("yxbcij,ocij->boyx", np.array(patches), kernels)


UNARY = {
    "Negate": np.negative,
    "Abs": np.abs,
    "Exp": np.exp,
    "Log": np.log,
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Asinh": np.arcsinh,
    "Atanh": np.arctanh,
    "Floor": np.floor,
    "Reciprocal": np.reciprocal,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "StableSigmoid": lambda x: 1 / (1 + np.exp(-x)),
    **dict.fromkeys(("Pass", "NoOp", "LabelsToGraph", "Combine", "Block", "Dropout"), np.copy),
}
BINARY = {
    "Plus": np.add,
    "Minus": np.subtract,
    "ElementTimes": np.multiply,
    "Pow": np.power,
    "LogPlus": np.logaddexp,
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
}
for name, function in UNARY.items():
    case(name, [batch(X)], function(X))
for name, function in BINARY.items():
    case(name, [batch(X), Y[:, :1]], function(X[:, None], Y[:, :1]))
    case(name, [[1, 2, 3], [2, 2, 2]], function([1, 2, 3], 2), smooth=False)
case("Plus", [BOTH, batch(X)], steps(LONG + X[0], SHORT + X[1]))
case("ReLU", [W], np.maximum(W, 0))
case("ELU", [W], np.where(W > 0, W, 2 * np.exp(W) - 2), alpha=2)
case("ELU", [[1000]], [1000])
case("Log", [[0, -1, 1e-38]], [np.float32(-85.1)] * 3, smooth=False)
case("Sqrt", [[-4, 4]], [0, 2])
case("Reciprocal", [[0, 4]], [0, 0.25], smooth=False)
case("Pow", [[0, 0, 0, -2, -2], [-1, 0, 2, 3, 0.5]], [0, 1, 0, -8, math.nan], smooth=False)
case("LogPlus", [[-math.inf, 1000], [-math.inf, 1000]], [-math.inf, 1000 + math.log(2)], smooth=False)
case("StraightThrough", [[-1, 0, 2]], [-1, -1, 1], smooth=False)
case("StopGradient", [X], X, smooth=False)
case("Select", [[0, -1, 2], batch(X), 7], [[7, *X[0, 1:]], [7, *X[1, 1:]]], smooth=[1, 2])
case("Clip", [batch(X), 0.3, 0.6], X.clip(0.3, 0.6), smooth=[0])
case("Cast", [[0.1]], [np.float32(0.1)], smooth=False, newDataType="float32")
case("ConstantOp", [BOTH], each(lambda x: np.full_like(x, 2.5)), fillValue=2.5)

REDUCTIONS = {"Sum": np.sum, "Mean": np.mean, "Max": np.max, "Min": np.min, "Prod": np.prod, "Argmax": np.argmax}
REDUCTIONS |= {"Argmin": np.argmin, "LogSum": lambda x, axis=None, **rest: np.log(np.exp(x).sum(axis, **rest))}
for name, function in REDUCTIONS.items():
    case("ReduceElements", [batch(CUBE)], function(CUBE, 2, keepdims=True), reductionOpName=name, axis=1)
    case("ReduceElements", [batch(CUBE)], function(CUBE, 0), reductionOpName=name, axis="batch")
    case("ReduceElements", [BOTH], [function(LONG, 0), function(SHORT, 0)], reductionOpName=name, axis="sequence")
    case("ReduceElements", [BOTH], function(np.vstack([LONG, SHORT])), reductionOpName=name, axis="all")
for name, wanted in ("All", [0, 1, 0]), ("Any", [1, 1, 0]):
    flags = batch([[0, -1], [2, 3], [0, 0]])
    case("ReduceElements", [flags], wanted, False, reductionOpName=name, reductionKeepDimensions=False)
case("ReduceElements", [batch(CUBE)], CUBE.sum((0, 3))[..., None], reductionOpName="Sum", axisVec=["batch", -1])
case("SumAll", [BOTH], LONG.sum() + SHORT.sum())
case("Softmax", [batch(CUBE)], softmax(CUBE, (1, 2, 3)))
case("Softmax", [CUBE], softmax(CUBE, -1))
case("Softmax", [batch(CUBE)], softmax(CUBE, 1), axis=0)
case("Softmax", [BOTH], each(lambda x: softmax(x, 0)), axis="sequence")
case("LogSoftmax", [batch(X)], np.log(softmax(X, 1)))
case("Hardmax", [batch([[[1, 3], [3, 2]]])], [[[0, 1], [0, 0]]], smooth=False)
case("Hardmax", [steps([1, 3, 3], [2])], steps([0, 1, 0], [1]), smooth=False, axis="sequence")
case("TopK", [batch(CUBE)], -np.sort(-CUBE, 2)[:, :, :2], numItems=2, axis=1)

case("Reshape", [batch(CUBE)], CUBE.reshape(2, 2, 2, 6), newShape=[2, -1], beginAxis=1)
case("Reshape", [batch(X)], X[..., None], newShape=[1], beginAxis="end")
case("Squeeze", [batch(CUBE[:1, :1, :, :1])], CUBE[:1, 0, :, 0])
case("Squeeze", [CUBE[:1, :1]], CUBE[:1, 0], axis=1)
case("TransposeAxes", [batch(CUBE)], CUBE.swapaxes(1, 2))
case("TransposeAxes", [batch(CUBE)], CUBE.transpose(0, 3, 1, 2), axisVec=[2, 0, 1])
case("Splice", [batch(X), 9], np.hstack([X, [[9], [9]]]))
case("Splice", [batch(X), batch(Y)], np.stack([X, Y], 1), axis=-2)
case("Slice", [batch(CUBE)], CUBE[..., 1:][..., ::-2], axis=-1, beginIndex=1, sliceStrides=-2)
case("Slice", [CUBE], CUBE[:, :1, :, -3:-1], axisVec=[1, 3], beginIndexVec=[0, -3], endIndexVec=[1, -1])
case("Slice", [BOTH], [LONG[-1], SHORT[-1]], axis="sequence", beginIndex=-1)
case("Slice", [BOTH], each(lambda x: x[1:][::-2]), axis="sequence", beginIndex=1, sliceStrides=-2)
for mode in "constant", "reflect", "symmetric":
    case("Pad", [X], np.pad(X, ((1, 0), (2, 5)), mode), paddingHead=[1, 2], paddingFoot=[0, 5], paddingMode=mode)
case("OneHot", [[1.9, -0.5, 3]], [[0, 0, 0], [1, 0, 0], [0, 0, 0]], smooth=False, numClass=3, onehotAxis=0)
case("Gather", [W, batch([[2.7, 0.1]])], [W[[2, 0]]])
case("Gather", [W, batch([[3.5], [1.5]])], [W[:, [3]], W[:, [1]]], axis=1)
case("EyeLikeOp", [batch(X)], np.eye(2, 3))
case("ToBatch", [X], X)
case("UnpackBatch", [batch(X)], X)
case("Crop", [batch(IMAGES), X], IMAGES[..., 1:3, 2:5], offset=[1, 2])

case("Times", [BOTH, W], each(lambda x: x @ W))
case("Times", [batch(CUBE), CUBE[0].T[:, :, :1].swapaxes(0, 1)], np.einsum("bxij,ij->bx", CUBE, CUBE[0, 0])[..., None])
case("Times", [batch(X), CUBE[0].swapaxes(0, 1)], np.einsum("bi,jik->bjk", X, CUBE[0]), outputRank=2)
case("Times", [X, batch(CUBE[0])], X @ CUBE[0])
case("Times", [BOTH, W], [LONG.sum(0) @ W, SHORT.sum(0) @ W], inferInputRankToMap=-2)
case("TransposeTimes", [batch(X), LONG], X @ LONG.T)
case("TransposeTimes", [batch(X), batch(Y)], (X * Y).sum(1, keepdims=True))

PLAIN = {"autoPadding": False}
case("Convolution", [KERNELS, batch(IMAGES)], correlate(IMAGES, KERNELS, padding=((0, 1), (1, 1))))
case("Convolution", [KERNELS, batch(IMAGES)], correlate(IMAGES, KERNELS, (2, 3)), strides=[2, 3], **PLAIN)
case("Convolution", [KERNELS, IMAGES[0]], correlate(IMAGES, KERNELS, dilation=(3, 2))[0], dilation=[3, 2], **PLAIN)
PADDED = correlate(IMAGES, KERNELS, padding=((1, 0), (0, 2)))
case("Convolution", [KERNELS, batch(IMAGES)], PADDED, lowerPad=[1, 0], upperPad=[0, 2], **PLAIN)
GROUPS = [correlate(IMAGES[:, [group]], KERNELS[2 * group :][:2, :1]) for group in range(2)]
case("Convolution", [KERNELS[:, :1], batch(IMAGES)], np.hstack(GROUPS), groups=2, **PLAIN)
case("Convolution", [[[[1]]], LINE], [[[5, 3]]], strides=3)  # The windows are centred, so the first element is skipped.
case("Convolution", [[[[1, 10]]], batch([[[1, 2]]])], [[[1, 10, 2, 20]]], transpose=True, strides=2, **PLAIN)
case(
    "Convolution",
    [[[[1, 2, 3]]], batch([[[1, 10]]])],
    [[[2, 13, 20, 30]]],
    transpose=True,
    strides=2,
    outputShape=[1, 4],
)
ONE_CHANNEL = steps([[1], [2], [3]], [[4], [5]])
case("Convolution", [[[[1, 10]]], ONE_CHANNEL], steps([[21], [32]], [[54]]), sequential=True, **PLAIN)
case("ConvolutionSequenceShape", [[[[1, 10]]], ONE_CHANNEL], [2, 1], strides=2)
OWN = RANDOM.normal(size=(3, 4, 2, 2, 3))  # Kernels for each of the four rows of the result.
ROWS = [correlate(IMAGES, OWN[:, row])[:, :, row] for row in range(4)]
case("Convolution", [OWN, batch(IMAGES)], np.stack(ROWS, 2), sharing=[False, True], **PLAIN)
case("Convolution", [[[[[1, 1]], [[0, 2]], [[3, 0]]]], LINE], [[[6, 8, 9]]], sharing=False, strides=2, **PLAIN)
case("Pooling", [LINE], [[[5, 4]]], poolingWindowShape=[3], strides=2)
case("Pooling", [LINE], [[[5, 4, 6]]], poolingWindowShape=[3], strides=2, ceilOutDim=True)
AVERAGE = {"poolingType": "average", "poolingWindowShape": [3], "strides": 2, "autoPadding": True}
case("Pooling", [LINE], [[[3, 11 / 3, 13 / 3]]], **AVERAGE)
case("Pooling", [LINE], [[[2, 11 / 3, 13 / 3]]], includePad=True, **AVERAGE)
case("Pooling", [batch(IMAGES)], IMAGES.mean((2, 3), keepdims=True), poolingType="average")
case("Unpooling", [batch([[[7, 8, 9, 1, 2]]]), LINE], [[[0, 8, 0, 1, 0, 2]]], unpoolingWindowShape=[2])
REGIONS = batch([[[2, 0, 7, 3], [20, 20, 30, 30]]] * 2)
BINS = np.stack([IMAGES[..., :3, 1:3].max((2, 3)), IMAGES[..., :3, 3:5].max((2, 3))], -1)[:, :, None]
case(
    "ROIPooling", [batch(IMAGES), REGIONS], np.stack([BINS, 0 * BINS], 1), [0], roiOutputShape=[1, 2], spatialScale=0.5
)
FRACTIONS = batch([[[1 / 6, 0, 4 / 6, 3 / 5]]] * 2)
case("ROIPooling", [batch(IMAGES), FRACTIONS], BINS[:, None], [0], roiOutputShape=[1, 2], relativeRegions=True)
NORMAL = (X - Y[0]) / np.sqrt(Y[1] + 0.1) * LONG[0] + LONG[1]
case("BatchNormalization", [batch(X), *LONG[:2], *Y], NORMAL, epsilon=0.1)
CHANNELS = np.stack([IMAGES[:, 0] - 1, (IMAGES[:, 1] - 2) * 2 + 1], 1)
case("BatchNormalization", [batch(IMAGES), [2, 6], [0, 1], [1, 2], [4, 9], 0], CHANNELS, spatial=True, epsilon=0)

case("PastValue", [COUNTING], steps([0, 1, 2, 3], [0, 5]))
case("FutureValue", [COUNTING, batch([8, 9])], steps([4, 8, 8, 8], [9, 9]), offset=3)
case("PastValue", [COUNTING, steps([7, 8, 9], [3, 4], axis="sequence:other")], steps([8, 9, 1, 2], [3, 4]), offset=2)
case("FutureValue", [COUNTING, steps([7, 8, 9], [3, 4], axis="sequence:other")], steps([3, 4, 7, 8], [3, 4]), offset=2)
case("Where", [steps([0, 2, 1], [0.5, 0.5, 0.5])], steps([1, 1, 2], [0, 2]), smooth=False)
case("Where", [steps([0, 1, 0], [1])], [1, 0], smooth=False, newDynamicAxes=["batch"])
case("PackedIndex", [COUNTING, steps([3], [0, 1], axis="sequence:other")], steps([3], [4, 5]), smooth=False)
case("GatherPacked", [COUNTING, batch([3, 4])], [4, 5], smooth=[0])
case("ScatterPacked", [batch([7, 8]), batch([3, 4]), COUNTING], steps([0, 0, 0, 7], [8, 0]), smooth=[0])
case("ReconcileDynamicAxis", [steps([7], [8, 9], axis="sequence:other"), COUNTING], steps([7] * 4, [8, 9]))
case("ReconcileDynamicAxis", [[1, 2], batch(X)], [[1, 2], [1, 2]])
case("UnpackSequence", [COUNTING], [[1, 2, 3, 4], [5, 6, -1, -1]], sequenceUnpackPaddingValue=-1)
case("ToSequence", [batch(X)], steps(*X))
case("ToSequence", [batch(X), batch([1, 2])], steps(X[0, :1], X[1, :2]), smooth=[0])
case("ToSequenceLike", [batch(W[:2]), COUNTING], steps(W[0], W[1, :2]))

HOT, UNIT = np.eye(3)[[2, 0]], LONG / np.linalg.norm(LONG, axis=1, keepdims=True)
ENTROPIES = -np.log(X * HOT + (1 - X) * (1 - HOT))
case("SquaredError", [batch(X), batch(Y)], ((X - Y) ** 2).sum())
case("CrossEntropyWithSoftmax", [batch(X), batch(HOT)], -np.log(softmax(X, 1))[HOT > 0].sum())
case("Logistic", [batch(X), batch(HOT)], ENTROPIES.sum())
case("Logistic", [batch(X), batch(HOT), batch(Y)], (ENTROPIES * Y).sum() / Y.mean())
case("ClassificationError", [batch([[1, 2, 3], [2, 3, 1]]), batch(HOT)], 1, smooth=False)
case("ClassificationError", [batch([[3, 2, 1], [2, 3, 1]]), batch(HOT), 2], 1, smooth=False)
case("CosDistance", [batch(LONG), batch(LONG[::-1])], (UNIT * UNIT[::-1]).sum(1))
NEGATIVES = np.stack([(UNIT * np.roll(UNIT, -shift, 0)).sum(1) for shift in (0, 2, 3)], 1)
case("CosDistanceWithNegativeSamples", [batch(LONG), batch(LONG), 2, 2], NEGATIVES, smooth=[0, 1])
RANKED = [batch([1, 2, 9, 8]), batch([4, 1, 3, 0]), batch([0, 0, 1, 1])]
IDEAL, SWAPPED = 4 / math.log(2) + 1 / math.log(3), 1 / math.log(2) + 4 / math.log(3)
case("NDCG", RANKED, 400 * (1 / 4 + 1) / 2, smooth=False)
case("LambdaRank", RANKED, 400 * (1 - (SWAPPED / IDEAL + 1) / 2), smooth=False)
WORDS = [steps(np.eye(4)[[0, 1, 1, 2, 3]]), steps(np.eye(4)[[1, 2, 2, 3, 0]])]
case("EditDistanceError", WORDS, 3, smooth=False)
case("EditDistanceError", WORDS, 5, smooth=False, DeletionPenalty=5)
case("EditDistanceError", WORDS, 2 * 5 / 3, smooth=False, SquashInputs=True, TokensToIgnore=[3])


def ctc(logits, labels, latest=None):
    """By listing every path. The blank is class 2, and `latest` is the last frame allowed for class 0."""
    total = 0
    for path in itertools.product(range(3), repeat=len(logits)):
        allowed = latest is None or 0 not in path[latest + 1 :]
        if allowed and [label for label, _ in itertools.groupby(path) if label != 2] == labels:
            total += softmax(logits, 1)[range(len(path)), path].prod()
    return -math.log(total)


FRAMES = steps([[2, 0, 0], [1, 0, 0], [2, 0, 0], [1, 0, 0]], [[0, 2, 0], [0, 1, 0]])
case("ForwardBackward", [FRAMES, BOTH], ctc(LONG, [0, 0]) + ctc(SHORT, [1]), smooth=[1], BlankTokenId=2)
FRAMES = steps([[2, 0, 0], [0, 2, 0], [0, 1, 0], [0, 1, 0]])
case("ForwardBackward", [FRAMES, steps(LONG)], ctc(LONG, [0, 1], 1), smooth=[1], BlankTokenId=2, DelayConstraint=0)


@pytest.mark.parametrize("device", ["numpy", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("op", "operands", "attributes", "expected", "smooth"), CASES)
def test_value_and_gradients(op, operands, attributes, expected, smooth, device):
    network = Network(device)
    output = network(op, *operands, **attributes)
    assert_same(network.value(output), expected)
    network.assert_gradients_match_differences(output, [network.leaves[index] for index in smooth])


@pytest.mark.parametrize(("op", "operands", "attributes", "expected", "smooth"), CASES)
def test_free_dimensions_give_the_same(op, operands, attributes, expected, smooth):
    if op == "Squeeze" and not attributes:
        attributes = {"axisVec": [0, 2]}  # A free dimension is not known to be 1.
    network = Network()
    fixed = op == "Convolution" and "sharing" in attributes
    variables = [
        network.variable(operand, free=not fixed and index < 1 + (op == "Convolution"))
        for index, operand in enumerate(operands)
    ]
    assert_same(network.value(network(op, *variables, **attributes)), expected)


def test_every_op_is_tested():
    elsewhere = {"OptimizedRNNStack", "Assign", "CustomProxyOp", "LatticeSequenceWithSoftmax"}
    elsewhere |= {"RandomDistribution", "RandomSample", "RandomSampleInclusionFrequency"}
    assert {row.values[0] for row in CASES} | elsewhere == set(OPS)
    assert len(OPS) == 98


LAMBDA = (IDEAL - SWAPPED) / IDEAL / (1 + math.exp(-1))


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "expected"),
    [
        ("ReLU", [[-1, 0, 1]], {}, [0, 0, 1]),
        ("Abs", [[-1, 0, 1]], {}, [-1, 0, 1]),
        ("Log", [[0]], {}, [math.exp(np.float32(85.1))]),
        ("Reciprocal", [[0, 2]], {}, [0, -0.25]),
        ("Pow", [[0, -2], 2], {}, [0, -4]),
        ("Clip", [[0, 1, 2, 3], 1, 2], {}, [0, 1, 1, 0]),
        ("StraightThrough", [[-2, -1, 0, 1, 2]], {}, [0, 1, 1, 1, 0]),
        ("StopGradient", [[1]], {}, [0]),
        ("ReduceElements", [[1, 3, 3]], {"reductionOpName": "Max"}, [0, 1, 1]),
        ("ReduceElements", [[0, 2, 3]], {"reductionOpName": "Prod"}, [0, 0, 0]),
        ("Pooling", [[[3, 3, 1, 1]]], {"poolingWindowShape": [2], "strides": 2}, [[1, 0, 1, 0]]),
        ("CrossEntropyWithSoftmax", [batch([[0, 0]]), batch([[2, 0]])], {}, [[-1.5, 0.5]]),
        ("LambdaRank", [batch([1, 2]), batch([4, 1]), batch([0, 0])], {}, [-LAMBDA, LAMBDA]),
    ],
)
def test_gradients_that_are_conventions(op, operands, attributes, expected):
    network = Network()
    assert_same(network.gradient(network(op, *operands, **attributes), network.leaves[0]), expected)


def test_a_float16_mean_does_not_overflow():
    network = Network()
    x = network("Cast", batch(np.full((1, 70_000), 3)), newDataType="float16")
    found = network.value(network("ReduceElements", x, reductionOpName="Mean"))
    np.testing.assert_array_equal(found, np.float16([[3]]), strict=True)


def test_second_outputs():
    network = Network()
    assert_same(network.value(network.node("TopK", batch([[1, 3, 3, 2]]), numItems=3).outputs[1]), [[1, 2, 3]])
    assert_same(network.value(network.node("UnpackSequence", COUNTING).outputs[1]), [[1, 1, 1, 1], [1, 1, 0, 0]])


def test_one_hot_times_a_table_is_a_lookup():
    network = Network()
    output = network("Times", network("OneHot", batch([2, 7, 0]), numClass=3), W)
    assert_same(network.value(output), [W[2], 0 * W[0], W[0]])
    assert "matmul" not in [step.op for step in network.program(output).explain()]


def test_crop_aligns_through_convolutions():
    network = Network()
    x = network.variable(batch(IMAGES))
    centre = np.pad(np.eye(2)[..., None, None], ((0, 0), (0, 0), (1, 1), (2, 2)))
    inner = network("Convolution", centre, x, autoPadding=False)
    assert_same(network.value(network("Crop", x, network("Tanh", inner))), IMAGES[..., 1:-1, 2:-2])


@pytest.mark.parametrize(("blend", "share"), [(0, 0), (6, 0.75), ("Infinity", 1)])
def test_batch_normalization_in_training_uses_the_batch(blend, share):
    network = Network()
    output = network(
        "BatchNormalization",
        batch(IMAGES),
        [1, 1],
        [0, 0],
        [1, 1],
        [4, 4],
        spatial=True,
        epsilon=0,
        blendTimeConstant=blend,
    )
    mean = share + (1 - share) * IMAGES.mean((0, 2, 3), keepdims=True)
    scale = share / 2 + (1 - share) / IMAGES.std((0, 2, 3), keepdims=True)
    assert_same(network.value(output, training=True), (IMAGES - mean) * scale)
    network.assert_gradients_match_differences(output, training=True)


ACROSS_SAMPLES = {
    *("SquaredError", "CrossEntropyWithSoftmax", "Logistic", "ClassificationError", "NDCG", "LambdaRank"),
    *("CosDistanceWithNegativeSamples", "UnpackBatch", "EyeLikeOp", "ToSequence", "ToSequenceLike", "ScatterPacked"),
    *("Unpooling", "ROIPooling"),
}


def works_on_each_sample(op, operands, attributes, *_):
    dynamic = {operand.axes for operand in operands if isinstance(operand, Given)}
    plain = "batch" not in str(attributes) and "sharing" not in attributes
    return plain and dynamic == {("batch",)} and op not in ACROSS_SAMPLES


@pytest.mark.slow
@pytest.mark.parametrize("device", ["numpy", "cpu"])
@pytest.mark.parametrize(
    ("op", "operands", "attributes", "expected", "smooth"), [row for row in CASES if works_on_each_sample(*row.values)]
)
def test_inside_a_recurrence(op, operands, attributes, expected, smooth, device):
    """The batch becomes sequences, and the op's operands are made to depend on its last result."""
    network = Network(device)
    before = network("PastValue", None)
    nothing = network("ElementTimes", before, 0)
    sequences = [steps(x.value, x.value[:1]) if isinstance(x, Given) else x for x in operands]
    leaves = list(map(network.variable, sequences))
    output = network(op, *(network("Plus", x, nothing) if x.dynamic_axes else x for x in leaves), **attributes)
    before.owner.operands[0] = network("ReduceElements", output, reductionOpName="Sum", reductionKeepDimensions=False)
    assert_same(network.value(output), steps(expected, expected[:1]))
    network.assert_gradients_match_differences(output, [leaves[index] for index in smooth])
