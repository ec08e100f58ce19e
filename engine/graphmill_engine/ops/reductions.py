"""Reductions, and the ops that are built on them."""

from collections.abc import Sequence

from graphmill_engine.core.compositions import flat_argreduce, log_softmax, softmax
from graphmill_engine.core.elementwise import cast, equal, exp, select
from graphmill_engine.core.indexing import gather_along
from graphmill_engine.core.movement import expand_axes, positions
from graphmill_engine.core.node import INT64, Node, constant
from graphmill_engine.core.reductions import argsort
from graphmill_engine.core.sequences import per_row
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.graph.reductions import REDUCTIONS, reduce_tensor
from graphmill_engine.ops.attributes import (
    AXIS,
    BOOLEAN,
    INTEGER,
    POSITIVE,
    REQUIRED,
    Attribute,
    choice,
    either,
    list_of,
)
from graphmill_engine.ops.declarations import Call, declare
from graphmill_engine.ops.gradients import differentiated_as
from graphmill_engine.ops.operands import (
    align,
    along,
    axes_of,
    floating,
    outside_loops,
    packing_of,
    sample_axes,
    static_axis,
    widened,
)

_DYNAMIC = ("batch", "sequence", "all")


def reduce_as_cntk(x: Tensor, op: str, axes: Sequence[int | str], keep: bool) -> Tensor:
    """Only static axes are ever kept, and none if all axes are reduced."""
    if any(axis in _DYNAMIC for axis in axes):
        outside_loops(x)
    reduced = reduce_tensor(x, op, axes, keep=False)
    if not keep or "all" in axes:
        return reduced
    static = range(len(x.sample_shape)) if "static" in axes else [axis for axis in axes if isinstance(axis, int)]
    kept = {static_axis(x, axis) - x.batched for axis in static}
    offset = reduced.node.rank + len(kept) - len(x.sample_shape)
    return reduced.holding(expand_axes(reduced.node, [axis + offset for axis in kept]))


@declare(
    "ReduceElements",
    "x",
    "A reduction over static or dynamic axes. The gradient of Max and Min goes in full to every tied element.",
    Attribute("reductionOpName", choice(*REDUCTIONS), REQUIRED, "The reduction. All and Any give 0 or 1."),
    Attribute("axis", AXIS, None, "The axis to reduce. With neither this nor axisVec, every static axis."),
    Attribute("axisVec", list_of(AXIS), None, "Several axes, in place of axis."),
    Attribute(
        "reductionKeepDimensions",
        BOOLEAN,
        True,
        "Whether reduced static axes stay, with size 1. Dynamic axes never stay, and `all` gives a scalar.",
    ),
)
def _reduce_elements(call: Call, x: Tensor) -> Tensor:
    op = call["reductionOpName"]
    reduced = reduce_as_cntk(x.holding(widened(x)), op, axes_of(call) or ("static",), call["reductionKeepDimensions"])
    value = reduced.node
    if op == "Prod":
        value = differentiated_as(call, value, lambda: select(equal(reduced.node, 0), 0, reduced.node))
    return reduced.holding(cast(value, floating(x).dtype))


@declare("SumAll", "x", "The sum over every axis, dynamic ones included.")
def _sum_all(call: Call, x: Tensor) -> Tensor:
    return reduce_as_cntk(x.holding(floating(x)), "Sum", ["all"], keep=False)


_SPAN = Attribute(
    "axis",
    either(INTEGER, choice("static", "sequence")),
    None,
    "The axis to work along. By default the whole sample, or the last axis if there are no dynamic axes.",
)


def _span(call: Call, x: Tensor) -> Sequence[int]:
    if isinstance(axis := call["axis"], int):
        return [static_axis(x, axis)]
    return sample_axes(x) if x.batched or axis == "static" else sample_axes(x)[-1:]


def _log_softmax_of_steps(x: Tensor) -> Node:
    _, (steps, total) = align(x, reduce_as_cntk(x.holding(floating(x)), "LogSum", ["sequence"], keep=False))
    return steps - total


@declare("Softmax", "x", "exp(x), divided by its sum.", _SPAN)
def _softmax(call: Call, x: Tensor) -> Tensor:
    if call["axis"] == "sequence":
        return x.holding(exp(_log_softmax_of_steps(x)))
    return x.holding(cast(softmax(widened(x), _span(call, x)), floating(x).dtype))


@declare("LogSoftmax", "x", "The logarithm of Softmax.", _SPAN)
def _log_softmax(call: Call, x: Tensor) -> Tensor:
    if call["axis"] == "sequence":
        return x.holding(_log_softmax_of_steps(x))
    return x.holding(cast(log_softmax(widened(x), _span(call, x)), floating(x).dtype))


def first_maximum(x: Node, axes: Sequence[int]) -> Node:
    """A mask of the first maximum over these axes, in row-major order. It broadcasts to x."""
    place = constant(0, INT64)
    for axis in axes:
        place = place * x.shape[axis] + positions(x.shape, axis)
    return equal(flat_argreduce(x, "max", axes), place)


@declare("Hardmax", "x", "1 at the first maximum, else 0.", _SPAN)
def _hardmax(call: Call, x: Tensor) -> Tensor:
    if call["axis"] != "sequence":
        return x.holding(cast(first_maximum(x.node, _span(call, x)), floating(x).dtype))
    packing, best = packing_of(x), reduce_as_cntk(x, "Argmax", ["sequence"], keep=False)
    return x.holding(cast(equal(along(best, x).node, per_row(packing.steps, x.node.rank)), floating(x).dtype))


@declare(
    "TopK",
    "x",
    "The largest elements along an axis, in falling order, and their indices. Ties keep their order.",
    Attribute("numItems", POSITIVE, REQUIRED, "How many."),
    Attribute("axis", INTEGER, -1, "The axis to choose along."),
    outputs="values indices",
)
def _top_k(call: Call, x: Tensor) -> list[Tensor]:
    values, axis, count = floating(x), static_axis(x, call["axis"]), call["numItems"]
    best = argsort(-values, axis, count)
    return [x.holding(gather_along(values, best, axis)), x.holding(cast(best, values.dtype))]
