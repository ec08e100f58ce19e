"""For each type of stored node, a function from its site and its operands to the variable that it stands for."""

import math
from collections.abc import Callable, Sequence
from itertools import dropwhile

import numpy as np

from graphmill_engine.cntk.v1 import windows
from graphmill_engine.cntk.v1.site import ANY_SEQUENCE, Site, shape_of, sizes_of
from graphmill_engine.errors import ModelError, UnsupportedError
from graphmill_engine.graph.variables import Variable

Translation = Callable[..., Variable]

_SAME_NAME = """
    Abs Acos Asin Asinh Assign Atan Atanh CosDistance CosDistanceWithNegativeSamples Cosh Crop Dropout EditDistanceError
    ElementTimes Equal Exp EyeLikeOp Floor ForwardBackward Greater GreaterEqual Hardmax LabelsToGraph Less LessEqual Log
    LogPlus LogSoftmax Minus Negate NotEqual PackedIndex Pass Plus Pow ROIPooling RandomSample
    RandomSampleInclusionFrequency Reciprocal ReconcileDynamicAxis ReduceElements Sigmoid Sin Sinh Slice Softmax Sqrt
    StableSigmoid StopGradient StraightThrough Tan Tanh ToSequence ToSequenceLike UnpackSequence Where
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
    def translate(site: Site, *operands: Variable) -> Variable:
        first = [operands[index] for index in order if index < len(operands)]
        return site.result(op, *first, *operands[len(order) :], **site.node.fields)

    return translate


def _input(site: Site) -> Variable:
    if not all(0 < size < 2**31 for size in site["shape"]):
        raise ModelError(f"Expected a shape of positive 32-bit sizes, but got {list(site['shape'])}.")
    axes, sparse = ANY_SEQUENCE[: len(site["dynamicAxes"])], site.node.type == "SparseInputValue"
    return Variable("input", site.uid or site.name, site.name, site["shape"], site.node.dtype, axes, sparse)


def _parameter(site: Site) -> Variable:
    return site.leaf("parameter" if site["learned"] else "constant", site["value"])


def _environment(site: Site) -> Variable:
    """Its one property is `isTraining`."""
    return site.leaf("constant", np.zeros(1, site.node.dtype))


def _statistic(site: Site, x: Variable) -> Variable:
    shape, value = sizes_of(x), site["value"]
    if not site["computed"]:
        raise ModelError("The model was saved before this statistic of the training data was computed.")
    if value.size != math.prod(shape):
        raise ModelError(f"Expected a value for the shape {list(shape)}, but it has {value.size:,} elements.")
    return site.leaf("constant", value.reshape(shape))


def _like(site: Site, values: Variable, x: Variable) -> Variable:
    """A column of values in the shape of the image that they belong to."""
    have, want = (tuple(dropwhile(lambda size: size == 1, sizes_of(variable))) for variable in (values, x))
    return site.reshaped(values, want) if have != want and math.prod(have) == math.prod(want) else values


def _normalization(site: Site, x: Variable, mean: Variable, inverse_deviation: Variable) -> Variable:
    centred = site.part("Minus", x, _like(site, mean, x))
    return site.result("ElementTimes", centred, _like(site, inverse_deviation, x))


def _denormalization(site: Site, x: Variable, mean: Variable, inverse_deviation: Variable) -> Variable:
    scaled = site.part("ElementTimes", x, site.part("Reciprocal", _like(site, inverse_deviation, x)))
    return site.result("Plus", scaled, _like(site, mean, x))


def _batch_normalization(
    site: Site, x: Variable, scale: Variable, bias: Variable, mean: Variable, spread: Variable, *count: Variable
) -> Variable:
    if site.version < 13:
        # These files hold the inverse of the deviation. CNTK converts it so, though that counts epsilon twice.
        variance = site.part("Reciprocal", site.part("ElementTimes", spread, spread))
        spread = site.part("Plus", variance, site.number(site["epsilon"]))
    return site.result("BatchNormalization", x, scale, bias, mean, spread, *count, **site.node.fields)


def _times(site: Site, weights: Variable, x: Variable) -> Variable:
    if () in (weights.shape, x.shape):
        return site.result("ElementTimes", weights, x)
    if weights.shape and x.shape and all(weights.shape) and all(x.shape):
        matrix, shape = sizes_of(weights), sizes_of(x)
        if len(matrix) == 2 and site["outputRank"] == 1 and matrix[0] != shape[-1]:
            # Old models multiply an image by a flat matrix.
            tails = (shape[start:] for start in reversed(range(len(shape))))
            if tail := next((tail for tail in tails if math.prod(tail) == matrix[0]), None):
                weights = site.reshaped(weights, (*tail, matrix[1]))
    return site.result("Times", x, weights, **site.node.fields)


def _lookup_table(site: Site, table: Variable, x: Variable) -> Variable:
    """A sample may hold several words, one after another."""
    *_, width = shape = sizes_of(table) or (1,)
    vocabulary, size = math.prod(shape) // width, math.prod(sizes_of(x))
    table = site.reshaped(table, (vocabulary, width))
    if size == vocabulary:
        return site.result("Times", site.reshaped(x, (size,)), table)
    return site.result("Reshape", site.part("Times", site.reshaped(x, (-1, vocabulary)), table), newShape=(-1,))


def _diagonal_times(site: Site, diagonal: Variable, x: Variable) -> Variable:
    return site.result("ElementTimes", site.reshaped(diagonal, sizes_of(x)), x)


def _khatri_rao_product(site: Site, inner: Variable, outer: Variable) -> Variable:
    products = site.part("ElementTimes", site.reshaped(inner, (1, -1)), site.reshaped(outer, (-1, 1)))
    return site.result("Reshape", products, newShape=(-1,))


def _diagonal(site: Site, x: Variable) -> Variable:
    kept = site.part("Select", site.part("EyeLikeOp", x), x, site.number(0))
    return site.result("ReduceElements", kept, reductionOpName="Sum", axis=-1)


def _sum_column(site: Site, x: Variable) -> Variable:
    return site.result("ReduceElements", site.reshaped(x, (-1,)), reductionOpName="Sum", axis=0)


def _cross_entropy(site: Site, target: Variable, prediction: Variable) -> Variable:
    return site.result("Negate", site.part("SumAll", site.part("ElementTimes", target, site.part("Log", prediction))))


def _l1_norm(site: Site, x: Variable) -> Variable:
    return site.result("SumAll", site.part("Abs", x))


def _l2_norm(site: Site, x: Variable) -> Variable:
    return site.result("Sqrt", site.part("SumAll", site.part("ElementTimes", x, x)))


def _reshape(site: Site, x: Variable) -> Variable:
    rank = len(shape_of(x))
    begin = max(0, rank - site["end"] + 1) if site["end"] > 0 else 0
    end = max(begin, rank - max(0, site["begin"] - 1))
    return site.result("Reshape", x, newShape=site["newShape"], beginAxis=begin, endAxis=end)


def _legacy_reshape(site: Site, x: Variable) -> Variable:
    rows, image = site["rows"], site["shape"]
    if x.dynamic_axes and rows != math.prod(sizes_of(x)):
        raise UnsupportedError("A LegacyReshape that merges or splits the steps of a sequence is not supported.")
    if image and math.prod(image) == math.prod(sizes_of(x)):
        return site.result("Reshape", x, newShape=image)
    return site.result("Reshape", x, newShape=(rows,) if x.dynamic_axes else (-1, rows))


def _row_repeat(site: Site, x: Variable) -> Variable:
    """Repeats along the first axis, by way of ones: a list of operands would cost memory for each repeat."""
    none = (0,) * len(shape_of(x))
    one = site.reshaped(site.number(1), (1,) * (len(none) + 1))
    ones = site.part("Pad", one, paddingHead=(site["count"] - 1, *none), paddingFoot=(0, *none), paddingConstantValue=1)
    return site.result("Reshape", site.part("ElementTimes", ones, x), newShape=(-1,), endAxis=2 if none else 1)


def _rnn_stack(site: Site, first: Variable, second: Variable) -> Variable:
    operands = (second, first) if site.version >= 14 else (first, second)
    return site.result("OptimizedRNNStack", *operands, **site.node.fields)


def delay(site: Site) -> Variable:
    """A delay, whose operands are filled in once they exist. It stores its own shape, so nothing waits for them."""
    output = site.result(site.node.type, None, site.number(site["initial"]), offset=site["offset"])
    output.shape = site["shape"] if all(0 < size < 2**31 for size in site["shape"]) else None
    output.dtype, output.dynamic_axes = site.node.dtype, ANY_SEQUENCE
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
