"""The rules for ops that move, pick or reduce elements."""

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import cast, select
from graphmill_engine.core.indexing import gather, scatter
from graphmill_engine.core.movement import broadcast, drop_axes, full, iota, move_axis, replace, reshape
from graphmill_engine.core.node import BOOL, INT32, INT64, Node, Size, as_node, as_size, constant
from graphmill_engine.core.reductions import REDUCE
from graphmill_engine.export.translation import Rules, Translation, untransposed
from graphmill_engine.export.values import Applied, Picked, Value

_BEFORE_THE_FIRST = int(np.iinfo(INT64).min)
_REDUCTIONS = {"sum": "ReduceSum", "prod": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}
_COMBINATIONS = {"add": "add", "multiply": "mul", "maximum": "max", "minimum": "min", "replace": "none"}


def _transpose(onnx: Translation, node: Node) -> Value:
    return onnx.transpose(onnx[node.inputs[0]], node["order"])


def _end(start: Size, step: int, count: Size) -> Size:
    """To ONNX, an end of -1 is the last element."""
    end = as_size(start + count * step)
    if step > 0:
        return end
    return as_size(select(as_node(end) < 0, as_node(_BEFORE_THE_FIRST), as_node(end)))


def _slice(onnx: Translation, node: Node) -> Value | Node:
    (x,) = node.inputs
    if 0 in node.shape:
        return full(node.shape, 0, node.dtype)
    spans = zip(range(x.rank), node["starts"], node["steps"], node.shape, strict=True)
    cuts = [
        (start, _end(start, step, count), axis, step)
        for axis, start, step, count in spans
        if (start, step, count) != (0, 1, x.shape[axis])
    ]
    starts, ends, axes, steps = zip(*cuts, strict=True)
    # Cutting before a transposition lets that cancel the next one, as after a transposed convolution.
    source, order = untransposed(onnx[x], x.rank)
    bounds = starts, ends, [order[axis] for axis in axes], steps
    return onnx.transpose(onnx.apply("Slice", source, *map(onnx.vector, bounds)), order)


def _pad(onnx: Translation, node: Node) -> Value:
    fill = constant(node["fill"], node.dtype)
    return onnx.apply("Pad", *node.inputs, onnx.vector(node["before"] + node["after"]), fill)


def _taps(count: Size, window: int, stride: int, dilation: int) -> Node:
    """For each window along an axis, the places that it covers."""
    return reshape(iota(size=count) * stride, (count, 1)) + iota(size=window) * dilation


def _geometry(node: Node) -> list[tuple[int, int, int, int]]:
    return list(zip(node["axes"], node["window"], node["strides"], node["dilations"], strict=True))


def _windows(onnx: Translation, node: Node) -> Node:
    (x,) = node.inputs
    for axis, *geometry in _geometry(node):
        x = move_axis(gather(x, _taps(node.shape[axis], *geometry), axis), axis + 1, -1)
    return x


def _fold(onnx: Translation, node: Node) -> Node:
    (x,) = node.inputs
    for axis, *geometry in reversed(_geometry(node)):
        zeros = full(replace(x.shape[:-1], axis, node.shape[axis]), 0, x.dtype)
        x = scatter(zeros, _taps(x.shape[axis], *geometry), move_axis(x, -1, axis + 1), axis)
    return x


def _scatter(onnx: Translation, node: Node) -> Value:
    """Not ScatterND, whose threads in ONNX Runtime race for an index that comes twice."""
    (base, indices, updates), axis = node.inputs, node["axis"]
    count = sizes.product(indices.shape)
    updates = reshape(updates, replace(base.shape, axis, count))
    places = broadcast(reshape(indices, replace((1,) * base.rank, axis, count)), updates.shape)
    return onnx.apply("ScatterElements", base, places, updates, axis=axis, reduction=_COMBINATIONS[node["combine"]])


def _reduce(onnx: Translation, node: Node) -> Value | Node:
    (x,) = node.inputs
    if x.dtype == BOOL:
        return cast(node.op(cast(x, INT32), **node.attributes), BOOL)
    return onnx.apply(_REDUCTIONS[node["kind"]], x, onnx.vector(node["axes"]))


def _reduce_and_drop(onnx: Translation, node: Node) -> Value | None:
    (kept,) = node.inputs
    if kept.op is not REDUCE or node is not drop_axes(kept, kept["axes"]):
        return None
    if isinstance(value := onnx[kept], Applied) and value.op in _REDUCTIONS.values():
        return onnx.apply(value.op, *value.operands, keepdims=0)
    return None


def _argreduce(onnx: Translation, node: Node) -> Value:
    (x,) = node.inputs
    op = "ArgMax" if node["kind"] == "max" else "ArgMin"
    return onnx.apply(op, cast(x, INT32) if x.dtype == BOOL else x, axis=node["axis"])


def _argsort(onnx: Translation, node: Node) -> Value:
    found = onnx.apply("TopK", *node.inputs, onnx.vector([node["count"]]), axis=node["axis"], largest=0, outputs=2)
    return Picked(onnx.origin, found, 1)


RULES: Rules = {
    "iota": [lambda onnx, node: onnx.apply("Range", onnx[0], onnx[node["size"]], onnx[1])],
    "reshape": [_reduce_and_drop, lambda onnx, node: onnx.reshaped(node.inputs[0], node.shape)],
    "transpose": [_transpose],
    "broadcast": [lambda onnx, node: onnx.apply("Expand", *node.inputs, onnx.vector(node.shape))],
    "slice": [_slice],
    "pad": [_pad],
    "concatenate": [lambda onnx, node: onnx.apply("Concat", *node.inputs, axis=node["axis"])],
    "windows": [_windows],
    "fold": [_fold],
    "gather": [lambda onnx, node: onnx.apply("Gather", *node.inputs, axis=node["axis"])],
    "scatter": [_scatter],
    "reduce": [_reduce],
    "argreduce": [_argreduce],
    "argsort": [_argsort],
    "cumulative_sum": [lambda onnx, node: onnx.apply("CumSum", *node.inputs, onnx[node["axis"]])],
    "matmul": [lambda onnx, node: onnx.apply("MatMul", *node.inputs)],
}
