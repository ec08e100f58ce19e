"""The rules for functions that the engine runs on the host. Those that are not here are refused."""

from collections.abc import Callable
from typing import Any

from graphmill_engine.core import sizes
from graphmill_engine.core.calls import HOST
from graphmill_engine.core.compositions import number
from graphmill_engine.core.elementwise import CAST, absolute, cast, ceil, floor, maximum, sign
from graphmill_engine.core.indexing import gather, scatter
from graphmill_engine.core.movement import (
    RESHAPE,
    broadcast,
    concatenate,
    full,
    iota,
    positions,
    reshape,
    slice_axis,
    split,
)
from graphmill_engine.core.node import BOOL, FLOAT32, INT64, Node, Size, as_node, constant
from graphmill_engine.core.reductions import cumulative_sum, reduce
from graphmill_engine.core.sequences import Packing, Recurrence, per_row, state
from graphmill_engine.export.translation import Rules, Translation
from graphmill_engine.export.values import Value


def _repeated(counts: Node, total: Size) -> Node:
    """Each index, as often as its count says."""
    ends = cumulative_sum(counts, axis=0)
    marks = scatter(full((total + 1,), 0, INT64), ends, full(ends.shape, 1, INT64))
    return slice_axis(cumulative_sum(marks, axis=0), 0, 0, total)


def longest(lengths: Node) -> Node:
    return reshape(reduce(lengths, "max", [0]), ())


def _located_rows(onnx: Translation, result: Node, lengths: Node, rows: Size) -> Value | Node:
    """The fields of a Packing."""
    field, packing = ("starts", "owners", "steps", "steps_left")[result["index"]], Packing(lengths, as_node(rows))
    if field == "starts":
        return onnx.apply("CumSum", lengths, onnx[0], exclusive=1)
    if field == "steps_left":
        return gather(lengths - 1, packing.owners) - packing.steps
    places = onnx.apply("NonZero", iota(size=longest(lengths)) < per_row(lengths, 2))
    return onnx.apply("Gather", places, onnx[0 if field == "owners" else 1], axis=0)


def _repeats(condition: Node, packing: Packing) -> Node:
    """How often Where yields each step: by how much it raises the highest running sum so far, rounded up."""
    flags = condition
    while flags.op is RESHAPE:
        flags = flags.inputs[0]
    if flags.op is CAST and flags.inputs[0].dtype == BOOL:
        return cast(condition, INT64)
    total, reached = (state(("where", condition, packing), i, condition.dtype, condition.shape) for i in range(2))
    updates = total + condition, maximum(reached, ceil(total + condition))
    zero = constant(0, condition.dtype)
    recurrence = Recurrence(packing, (total, reached), (zero, zero), updates, (1, 1))
    return cast(recurrence.value(updates[1] - reached), INT64)


def _where(onnx: Translation, result: Node, condition: Node, lengths: Node, single: bool) -> Node:
    packing = Packing(lengths, as_node(condition.shape[0]))
    counts = _repeats(condition, packing)
    if result["index"] == 1:
        return scatter(full(lengths.shape, 0, INT64), packing.owners, counts)
    return gather(packing.steps, _repeated(counts, result.shape[0]))


def _pooled_regions(
    onnx: Translation, result: Node, images: Node, regions: Node, bins: Any, scale: float, relative: bool, locate: bool
) -> Value:
    if images.dtype != FLOAT32:
        return onnx.refuse(f"ONNX Runtime pools regions only in float32, but this is {images.dtype}.")
    corners = cast(regions, FLOAT32)
    if relative:
        extent = [reshape(number(images.shape[axis], corners), (1,)) for axis in (3, 2, 3, 2)]
        pixels = corners * concatenate(extent, 0)
        first, size = split(sign(pixels) * floor(absolute(pixels) + 0.5), 2, [2, 2])
        corners = concatenate([first, first + size - 1], 2)
    owners = broadcast(cast(positions(corners.shape, 0), FLOAT32), (*corners.shape[:2], 1))
    listed = reshape(concatenate([owners, corners], 2), (count := sizes.product(corners.shape[:2]), 5))
    pooled = onnx.apply(
        "MaxRoiPool", images, listed, pooled_shape=bins, spatial_scale=1.0 if relative else float(scale)
    )
    return onnx.reshape(pooled, (count, *result.shape[2:]), result.shape)


_FUNCTIONS: dict[str, Callable[..., Value | Node]] = {
    "locate_rows": _located_rows,
    "_repeat_steps": _where,
    "_pool_regions": _pooled_regions,
}
"""By the host function's name. Each takes the result that is wanted, then that function's own arguments."""

_REASONS = {
    "_run": "ONNX cannot draw the same random numbers.",
    "_lay_out": "It depends on how CNTK lays sequences out in a minibatch, which no ONNX op does.",
}


def _result(onnx: Translation, node: Node) -> Value | Node:
    if (call := node.inputs[0]).op is not HOST:
        return onnx.refuse("The export does not write the branches and loops of an ONNX model.")
    name = getattr(call["function"], "__name__", "")
    if name not in _FUNCTIONS:
        return onnx.refuse(_REASONS.get(name, "It runs an algorithm for which ONNX has no op."))
    return _FUNCTIONS[name](onnx, node, *call.inputs, **dict(call["parameters"]))


def _result_size(onnx: Translation, node: Node) -> Value:
    return onnx.refuse("Its size comes from an algorithm for which ONNX has no op.")


RULES: Rules = {"result": [_result], "result_size": [_result_size]}
