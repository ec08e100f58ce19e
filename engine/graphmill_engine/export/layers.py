"""Compositions of core ops for which ONNX has one op: softmax, batch normalisation, means and dense layers."""

from graphmill_engine.core import sizes
from graphmill_engine.core.compositions import finite_or_zero, mean
from graphmill_engine.core.elementwise import add, divide, exp, log, multiply, select, sqrt, subtract
from graphmill_engine.core.movement import reshape
from graphmill_engine.core.node import FLOAT32, Node, is_scalar
from graphmill_engine.core.products import matmul
from graphmill_engine.core.reductions import REDUCE, reduce
from graphmill_engine.export.translation import Rules, Translation
from graphmill_engine.export.values import Value


def _below_maximum(shifted: Node) -> tuple[Node, tuple[int, ...]] | None:
    """The x and the axes of `x - max(x, axes)`."""
    if shifted.op is subtract:
        x, top = shifted.inputs
        if top.op is REDUCE and top["kind"] == "max" and top.inputs[0] is x:
            return x, top["axes"]
    return None


def _along_axes(onnx: Translation, op: str, x: Node, axes: tuple[int, ...]) -> Value | None:
    """ONNX's op takes one axis, so neighbouring ones are merged."""
    first, last = axes[0], axes[-1] + 1
    if any(x.shape[axis] != 1 for axis in range(first, last) if axis not in axes):
        return None
    merged = (*x.shape[:first], sizes.product(x.shape[first:last]), *x.shape[last:])
    return onnx.reshape(onnx.apply(op, onnx.reshaped(x, merged), axis=first), merged, x.shape)


def _softmax(onnx: Translation, node: Node) -> Value | None:
    raised = node.inputs[0]
    if raised.op is not exp or not (found := _below_maximum(raised.inputs[0])):
        return None
    # Nodes are interned, so building the composition again tells whether this is it.
    return _along_axes(onnx, "Softmax", *found) if node is raised * (1 / reduce(raised, "sum", found[1])) else None


def _log_softmax(onnx: Translation, node: Node) -> Value | None:
    if not (found := _below_maximum(shifted := node.inputs[0])):
        return None
    is_it = node is shifted - log(reduce(exp(shifted), "sum", found[1]))
    return _along_axes(onnx, "LogSoftmax", *found) if is_it else None


def _mean(onnx: Translation, node: Node) -> Value | None:
    total = node.inputs[0]
    if total.op is not REDUCE or node is not mean(total.inputs[0], total["axes"]):
        return None
    return onnx.apply("ReduceMean", total.inputs[0], onnx.vector(total["axes"]))


def _batch_normalization(onnx: Translation, node: Node) -> Value | None:
    """`(x - centre) * (scale * (1 / sqrt(variance + epsilon))) + bias`, with the statistics along axis 1."""
    scaled, bias = node.inputs
    if node.dtype != FLOAT32 or scaled.op is not multiply or [x.op for x in scaled.inputs] != [subtract, multiply]:
        return None
    (x, centre), (scale, inverse) = (part.inputs for part in scaled.inputs)
    if inverse.op is not divide or not is_scalar(inverse.inputs[0], 1) or inverse.inputs[1].op is not sqrt:
        return None
    if (padded := inverse.inputs[1].inputs[0]).op is not add or x.rank < 2 or x.shape != node.shape:
        return None
    variance, epsilon = padded.inputs
    statistics, channels = (scale, bias, centre, variance), sizes.product(scale.shape)
    if not epsilon.is_constant or epsilon.shape or not all(s.fixed and s.shape == scale.shape for s in statistics):
        return None
    if scale.shape == (channels, *[1] * (x.rank - 2)) and x.shape[1] == channels:
        shape = x.shape
    elif scale.shape == x.shape[1:]:
        shape = (x.shape[0], channels)
    else:
        return None
    vectors = (reshape(statistic, (channels,)) for statistic in statistics)
    normalised = onnx.apply("BatchNormalization", onnx.reshaped(x, shape), *vectors, epsilon=float(epsilon.value))
    return onnx.reshape(normalised, shape, x.shape)


def _dense(onnx: Translation, node: Node) -> Value | None:
    for product, bias in node.inputs, node.inputs[::-1]:
        is_layer = product.op is matmul and product.shape == node.shape and len(onnx.users[product]) == 1
        if is_layer and node.dtype == FLOAT32 and bias.fixed and (node.rank, bias.shape) == (2, node.shape[1:]):
            return onnx.apply("Gemm", *product.inputs, bias)
    return None


def _softmax_by_log_sum(onnx: Translation, node: Node) -> Value | None:
    """`exp(x - log_sum_exp(x))`, which is how CNTK writes a softmax along one axis."""
    difference = node.inputs[0]
    if difference.op is not subtract or (total := difference.inputs[1]).op is not add:
        return None
    x, top = difference.inputs[0], total.inputs[1]
    if top.op is not select or (largest := top.inputs[1]).op is not REDUCE:
        return None
    if largest.inputs[0] is not x or top is not finite_or_zero(reduce(x, "max", largest["axes"])):
        return None
    if total is not log(reduce(exp(x - top), "sum", largest["axes"])) + top:
        return None
    return _along_axes(onnx, "Softmax", x, largest["axes"])


RULES: Rules = {
    "add": [_batch_normalization, _dense],
    "subtract": [_log_softmax],
    "multiply": [_softmax],
    "exp": [_softmax_by_log_sum],
    "divide": [_mean],
}
