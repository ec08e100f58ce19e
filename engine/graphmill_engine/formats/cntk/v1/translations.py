"""For each type of stored node, a function from a builder and the operands to the variable that it stands for."""

import math
from collections.abc import Callable, Sequence
from itertools import dropwhile

import numpy as np

from graphmill_engine.formats.cntk.v1 import windows
from graphmill_engine.formats.cntk.v1.node_builder import ANY_SEQUENCE, NodeBuilder, shape_of, sizes_of
from graphmill_engine.graph.variables import Variable
from graphmill_engine.support.errors import ModelError, UnsupportedError

Translation = Callable[..., Variable]

_SAME_NAME = """
    Abs Acos Asin Asinh Assign Atan Atanh CosDistance CosDistanceWithNegativeSamples Cosh Crop Dropout EditDistanceError
    ElementTimes Equal Exp EyeLikeOp Floor ForwardBackward Greater GreaterEqual Hardmax LabelsToGraph Less LessEqual Log
    LogPlus LogSoftmax Minus Negate NotEqual PackedIndex Pass Plus Pow ROIPooling RandomSample
    RandomSampleInclusionFrequency Reciprocal ReconcileDynamicAxis ReduceElements Sigmoid Sin Sinh Slice Softmax Sqrt
    StableSigmoid StopGradient StraightThrough Tan Tanh ToSequence ToSequenceLike UnpackSequence Where
    LatticeSequenceWithSoftmax
"""
_RENAMED = {
    "Cosine": "Cos",
    "ExponentialLinearUnit": "ELU",
    "If": "Select",
    "RectifiedLinear": "ReLU",
    "RowStack": "Splice",
    "SquareError": "SquaredError",
    "SumElements": "SumAll",
    "ToBatchAxisNode": "ToBatch",
    "Trace": "Pass",
    "TransposeDimensions": "TransposeAxes",
    "UnpackBatchAxis": "UnpackBatch",
}
_REORDERED = {
    "ClassificationError": ("ClassificationError", (1, 0)),
    "Clip": ("Clip", (2, 0, 1)),
    "CrossEntropyWithSoftmax": ("CrossEntropyWithSoftmax", (1, 0)),
    "Gather": ("Gather", (1, 0)),
    "GatherPacked": ("GatherPacked", (1, 0)),
    "LambdaRank": ("LambdaRank", (1, 0)),
    "Logistic": ("Logistic", (1, 0)),
    "NDCG1Eval": ("NDCG", (1, 0)),
    "ScatterPacked": ("ScatterPacked", (2, 1, 0)),
    "TransposeTimes": ("TransposeTimes", (1, 0)),
}
"""The op, and where its first operands are among the node's."""


def _direct(op: str, order: Sequence[int] = ()) -> Translation:
    def translate(builder: NodeBuilder, *operands: Variable) -> Variable:
        first = [operands[index] for index in order if index < len(operands)]
        return builder.result(op, *first, *operands[len(order) :], **builder.node.fields)

    return translate


def _input(builder: NodeBuilder) -> Variable:
    if not all(0 < size < 2**31 for size in builder["shape"]):
        raise ModelError(f"Expected a shape of positive 32-bit sizes, but got {list(builder['shape'])}.")
    axes, sparse = ANY_SEQUENCE[: len(builder["dynamicAxes"])], builder.node.type == "SparseInputValue"
    uid = builder.uid or builder.name
    return Variable("input", uid, builder.name, builder["shape"], builder.node.dtype, axes, sparse)


def _parameter(builder: NodeBuilder) -> Variable:
    return builder.leaf("parameter" if builder["learned"] else "constant", builder["value"])


def _environment(builder: NodeBuilder) -> Variable:
    """Its one property is `isTraining`."""
    return builder.leaf("constant", np.zeros(1, builder.node.dtype))


def _statistic(builder: NodeBuilder, x: Variable) -> Variable:
    shape, value = sizes_of(x), builder["value"]
    if not builder["computed"]:
        raise ModelError("The model was saved before this statistic of the training data was computed.")
    if value.size != math.prod(shape):
        raise ModelError(f"Expected a value for the shape {list(shape)}, but it has {value.size:,} elements.")
    return builder.leaf("constant", value.reshape(shape))


def _like(builder: NodeBuilder, values: Variable, x: Variable) -> Variable:
    """A column of values in the shape of the image that they belong to."""
    have, want = (tuple(dropwhile(lambda size: size == 1, sizes_of(variable))) for variable in (values, x))
    return builder.reshaped(values, want) if have != want and math.prod(have) == math.prod(want) else values


def _normalization(builder: NodeBuilder, x: Variable, mean: Variable, inverse_deviation: Variable) -> Variable:
    centred = builder.part("Minus", x, _like(builder, mean, x))
    return builder.result("ElementTimes", centred, _like(builder, inverse_deviation, x))


def _denormalization(builder: NodeBuilder, x: Variable, mean: Variable, inverse_deviation: Variable) -> Variable:
    scaled = builder.part("ElementTimes", x, builder.part("Reciprocal", _like(builder, inverse_deviation, x)))
    return builder.result("Plus", scaled, _like(builder, mean, x))


def _batch_normalization(
    builder: NodeBuilder,
    x: Variable,
    scale: Variable,
    bias: Variable,
    mean: Variable,
    spread: Variable,
    *count: Variable,
) -> Variable:
    if builder.version < 13:
        # These files hold the inverse of the deviation. CNTK converts it so, though that counts epsilon twice.
        variance = builder.part("Reciprocal", builder.part("ElementTimes", spread, spread))
        spread = builder.part("Plus", variance, builder.number(builder["epsilon"]))
    return builder.result("BatchNormalization", x, scale, bias, mean, spread, *count, **builder.node.fields)


def _times(builder: NodeBuilder, weights: Variable, x: Variable) -> Variable:
    if () in (weights.shape, x.shape):
        return builder.result("ElementTimes", weights, x)
    if weights.shape and x.shape and all(weights.shape) and all(x.shape):
        matrix, shape = sizes_of(weights), sizes_of(x)
        if len(matrix) == 2 and builder["outputRank"] == 1 and matrix[0] != shape[-1]:
            # Old models multiply an image by a flat matrix.
            tails = (shape[start:] for start in reversed(range(len(shape))))
            if tail := next((tail for tail in tails if math.prod(tail) == matrix[0]), None):
                weights = builder.reshaped(weights, (*tail, matrix[1]))
    return builder.result("Times", x, weights, **builder.node.fields)


def _lookup_table(builder: NodeBuilder, table: Variable, x: Variable) -> Variable:
    """A sample may hold several words, one after another."""
    *_, width = shape = sizes_of(table) or (1,)
    vocabulary, size = math.prod(shape) // width, math.prod(sizes_of(x))
    table = builder.reshaped(table, (vocabulary, width))
    if size == vocabulary:
        return builder.result("Times", builder.reshaped(x, (size,)), table)
    words = builder.part("Times", builder.reshaped(x, (-1, vocabulary)), table)
    return builder.result("Reshape", words, newShape=(-1,))


def _diagonal_times(builder: NodeBuilder, diagonal: Variable, x: Variable) -> Variable:
    return builder.result("ElementTimes", builder.reshaped(diagonal, sizes_of(x)), x)


def _khatri_rao_product(builder: NodeBuilder, inner: Variable, outer: Variable) -> Variable:
    products = builder.part("ElementTimes", builder.reshaped(inner, (1, -1)), builder.reshaped(outer, (-1, 1)))
    return builder.result("Reshape", products, newShape=(-1,))


def _diagonal(builder: NodeBuilder, x: Variable) -> Variable:
    kept = builder.part("Select", builder.part("EyeLikeOp", x), x, builder.number(0))
    return builder.result("ReduceElements", kept, reductionOpName="Sum", axis=-1)


def _sum_column(builder: NodeBuilder, x: Variable) -> Variable:
    return builder.result("ReduceElements", builder.reshaped(x, (-1,)), reductionOpName="Sum", axis=0)


def _cross_entropy(builder: NodeBuilder, target: Variable, prediction: Variable) -> Variable:
    terms = builder.part("ElementTimes", target, builder.part("Log", prediction))
    return builder.result("Negate", builder.part("SumAll", terms))


def _l1_norm(builder: NodeBuilder, x: Variable) -> Variable:
    return builder.result("SumAll", builder.part("Abs", x))


def _l2_norm(builder: NodeBuilder, x: Variable) -> Variable:
    return builder.result("Sqrt", builder.part("SumAll", builder.part("ElementTimes", x, x)))


def _reshape(builder: NodeBuilder, x: Variable) -> Variable:
    rank = len(shape_of(x))
    begin = max(0, rank - builder["end"] + 1) if builder["end"] > 0 else 0
    end = max(begin, rank - max(0, builder["begin"] - 1))
    return builder.result("Reshape", x, newShape=builder["newShape"], beginAxis=begin, endAxis=end)


def _legacy_reshape(builder: NodeBuilder, x: Variable) -> Variable:
    rows, image = builder["rows"], builder["shape"]
    if x.dynamic_axes and rows != math.prod(sizes_of(x)):
        raise UnsupportedError("A LegacyReshape that merges or splits the steps of a sequence is not supported.")
    if image and math.prod(image) == math.prod(sizes_of(x)):
        return builder.result("Reshape", x, newShape=image)
    return builder.result("Reshape", x, newShape=(rows,) if x.dynamic_axes else (-1, rows))


def _row_repeat(builder: NodeBuilder, x: Variable) -> Variable:
    """Repeats along the first axis, by way of ones: a list of operands would cost memory for each repeat."""
    none = (0,) * len(shape_of(x))
    one = builder.reshaped(builder.number(1), (1,) * (len(none) + 1))
    head = (builder["count"] - 1, *none)
    ones = builder.part("Pad", one, paddingHead=head, paddingFoot=(0, *none), paddingConstantValue=1)
    return builder.result("Reshape", builder.part("ElementTimes", ones, x), newShape=(-1,), endAxis=2 if none else 1)


def _rnn_stack(builder: NodeBuilder, first: Variable, second: Variable) -> Variable:
    operands = (second, first) if builder.version >= 14 else (first, second)
    return builder.result("OptimizedRNNStack", *operands, **builder.node.fields)


def delay(builder: NodeBuilder) -> Variable:
    """A delay, whose operands are filled in once they exist. It stores its own shape, so nothing waits for them."""
    output = builder.result(builder.node.type, None, builder.number(builder["initial"]), offset=builder["offset"])
    output.shape = builder["shape"] if all(0 < size < 2**31 for size in builder["shape"]) else None
    output.dtype, output.dynamic_axes = builder.node.dtype, ANY_SEQUENCE
    return output


TRANSLATIONS: dict[str, Translation] = {
    **{name: _direct(name) for name in _SAME_NAME.split()},
    **{name: _direct(op) for name, op in _RENAMED.items()},
    **{name: _direct(op, order) for name, (op, order) in _REORDERED.items()},
    "AveragePooling": windows.old_pooling,
    "BatchNormalization": _batch_normalization,
    "Convolution": windows.convolution,
    "CrossEntropy": _cross_entropy,
    "DiagTimes": _diagonal_times,
    "Diagonal": _diagonal,
    "EnvironmentInput": _environment,
    "FutureValue": delay,
    "InputValue": _input,
    "InvStdDev": _statistic,
    "KhatriRaoProduct": _khatri_rao_product,
    "LearnableParameter": _parameter,
    "LegacyReshape": _legacy_reshape,
    "LookupTable": _lookup_table,
    "MatrixL1Reg": _l1_norm,
    "MatrixL2Reg": _l2_norm,
    "MaxPooling": windows.old_pooling,
    "MaxUnpooling": windows.unpooling,
    "Mean": _statistic,
    "OptimizedRNNStack": _rnn_stack,
    "PastValue": delay,
    "PerDimMeanVarDeNormalization": _denormalization,
    "PerDimMeanVarNormalization": _normalization,
    "Pooling": windows.pooling,
    "Reshape": _reshape,
    "RowRepeat": _row_repeat,
    "SparseInputValue": _input,
    "SumColumnElements": _sum_column,
    "Times": _times,
}
