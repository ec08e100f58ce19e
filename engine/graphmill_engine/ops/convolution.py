"""Convolution and pooling."""

import math
from collections.abc import Sequence
from typing import Any

from graphmill_engine.core import sizes
from graphmill_engine.core.compositions import mean
from graphmill_engine.core.elementwise import cast, checked, maximum, select
from graphmill_engine.core.indexing import gather, scatter
from graphmill_engine.core.movement import (
    drop_axes,
    full,
    inverse_order,
    iota,
    move_axis,
    pad,
    reshape,
    slice_axis,
    transpose,
    windows,
)
from graphmill_engine.core.node import INT64, Node, Shape, Size, as_node, as_size, show_shape
from graphmill_engine.core.products import convolution, transposed_convolution
from graphmill_engine.core.reductions import reduce
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.ops.attributes import (
    BOOLEAN,
    BOOLEANS,
    COUNT,
    POSITIVE,
    POSITIVES,
    REQUIRED,
    SHAPE,
    Attribute,
    choice,
)
from graphmill_engine.ops.declarations import Call, declare
from graphmill_engine.ops.geometry import Sweep, per_axis, record_placement, sweeps, window_attributes
from graphmill_engine.ops.gradients import differentiated_as
from graphmill_engine.ops.operands import (
    as_rows,
    floating,
    from_rows,
    matching,
    outside_loops,
    packing_of,
    require_static,
    spread,
    static_axis,
    widened,
    widest,
)
from graphmill_engine.ops.reductions import first_maximum
from graphmill_engine.ops.sequences import new_sequence, pack, unpack
from graphmill_engine.support.errors import ModelError, UnsupportedError

_CONVOLUTION = (
    *window_attributes(padded=True),
    Attribute("dilation", POSITIVES, (1,), "The step between a kernel's taps."),
    Attribute("groups", POSITIVE, 1, "The channels are split into this many groups, each with kernels of its own."),
    Attribute(
        "sharing",
        BOOLEANS,
        (True,),
        "Whether all positions along an axis use the same kernels. If not, the weights are "
        "(out, *positions along the unshared axes, in, *kernel).",
    ),
    Attribute(
        "transpose", BOOLEAN, False, "Whether this is the transposed convolution; weights are (in, out, *kernel)."
    ),
    Attribute("outputShape", SHAPE, None, "For `transpose`: the result's shape. By default the smallest that fits."),
    Attribute("sequential", BOOLEAN, False, "Whether the sequence axis is the first spatial axis."),
    Attribute("kernelShape", SHAPE, None, "(in / groups, *kernel), if the weights hold that in another shape."),
    Attribute("maxTempMemSizeInSamples", COUNT, 0, "CNTK's bound on its workspace.", inert=True),
)


def _kernels(call: Call, weights: Tensor, rank: int) -> Node:
    """The weights as (kernels, depth, *window), for samples of this rank."""
    node = require_static(weights, "weights")
    if not all(isinstance(size, int) and size for size in node.shape):
        raise ModelError(f"Expected weights of a fixed shape that is not empty, but got {show_shape(node.shape)}.")
    shape = call["kernelShape"] or ()
    if not shape or not all(size and size > 0 for size in shape):
        shape = node.shape[max(node.rank - rank, 0) :]
    if rank < 1 or len(shape) != rank:
        raise ModelError(
            f"Expected weights (out, in, *kernel) for samples (in, *spatial), but got weights {show_shape(node.shape)} "
            f"for samples with {rank} axes."
        )
    return reshape(node, (sizes.product(node.shape) // math.prod(shape), *shape))


def _window(kernels: Node) -> list[int]:
    return [size for size in kernels.shape[2:] if isinstance(size, int)]


def _padding(axes: Sequence[Sweep], shape: Shape, leading: int, trailing: int = 0) -> list[list[Size]]:
    pairs = list(zip(axes, shape, strict=True))
    sides = [axis.before(size) for axis, size in pairs], [axis.after(size) for axis, size in pairs]
    return [[*[0] * leading, *side, *[0] * trailing] for side in sides]


def _steps(axes: Sequence[Sweep]) -> dict[str, Any]:
    return {"strides": [axis.stride for axis in axes], "dilations": [axis.dilation for axis in axes]}


def _windows(x: Node, axes: Sequence[Sweep], fill: float) -> Node:
    """The windows over the last axes."""
    first = x.rank - len(axes)
    before, after = _padding(axes, x.shape[first:], first)
    extent = [axis.window for axis in axes]
    return windows(pad(x, before, after, fill), axes=range(first, x.rank), window=extent, **_steps(axes))


def _forward(call: Call, x: Node, kernels: Node, axes: Sequence[Sweep]) -> Node:
    record_placement(call, axes, x.shape[2:])
    if not all(shared := per_axis(call, "sharing", len(axes))):
        return _unshared(call, x, kernels, axes, shared)
    before, after = _padding(axes, x.shape[2:], 1, 1)
    weights = transpose(kernels, (*range(2, kernels.rank), 1, 0))
    features = convolution(pad(move_axis(x, 1, -1), before, after), weights, groups=call["groups"], **_steps(axes))
    return move_axis(features, -1, 1)


def _unshared(call: Call, x: Node, kernels: Node, axes: Sequence[Sweep], shared: Sequence[bool]) -> Node:
    """One product for each position along the unshared axes."""
    if call["groups"] != 1:
        raise UnsupportedError("A convolution in groups must share its kernels.")
    outside_loops(Tensor(x))
    patches = _windows(x, axes, 0)
    own = [axis + 2 for axis, sharing in enumerate(shared) if not sharing]
    rest = [0, *(axis + 2 for axis, sharing in enumerate(shared) if sharing)]
    own_shape, rest_shape = ([patches.shape[axis] for axis in group] for group in (own, rest))
    places, taps = sizes.product(own_shape), sizes.product(kernels.shape[1:])
    if not isinstance(places, int) or not isinstance(count := kernels.shape[0], int) or count % places:
        raise ModelError(f"Expected kernels for each of {show_shape(own_shape)} positions, but got {kernels.shape[0]}.")
    rows = reshape(
        transpose(patches, [*own, *rest, 1, *range(x.rank, patches.rank)]), (places, sizes.product(rest_shape), taps)
    )
    product = rows @ transpose(reshape(kernels, (count // places, places, taps)), (1, 2, 0))
    order = [*own, *rest, 1]
    return transpose(reshape(product, (*own_shape, *rest_shape, count // places)), inverse_order(order))


def _transposed(call: Call, y: Node, kernels: Node, axes: Sequence[Sweep]) -> Node:
    if not all(per_axis(call, "sharing", len(axes))):
        raise UnsupportedError("A transposed convolution must share its kernels.")
    wanted = call["outputShape"] or (None,) * (len(axes) + 1)
    channels = kernels.shape[1] * call["groups"]
    if len(wanted) != len(axes) + 1 or wanted[0] not in (None, -1, 0, channels):
        raise ModelError(
            f"Expected an outputShape of {channels} channels and {len(axes)} more axes, but got {list(wanted)}."
        )
    if kernels.shape[0] % call["groups"]:
        raise ModelError(f"Cannot split {kernels.shape[0]} channels into {call['groups']} groups.")
    checks: list[Node] = []
    shape = []
    for axis, count, size in zip(axes, y.shape[2:], wanted[1:], strict=True):
        shape.append(size if size and size > 0 else axis.source_size(count))
        if size and size > 0:
            message = "An output of size {} has {} windows, but the input has size {}."
            sizes.unify(axis.count(size), count, checks, message, size, axis.count(size), count)
    record_placement(call, axes, shape, inverse=True)
    before, after = _padding(axes, tuple(shape), 1, 1)
    padded = tuple(map(sizes.total, zip(before, (y.shape[0], *shape, channels), after, strict=True)))
    weights = transpose(kernels, (*range(2, kernels.rank), 1, 0))
    features = move_axis(checked(y, checks=checks), 1, -1)
    whole = transposed_convolution(features, weights, padded, groups=call["groups"], **_steps(axes))
    return move_axis(pad(whole, [as_size(0 - size) for size in before], [as_size(0 - size) for size in after]), -1, 1)


def _lengths_after(call: Call, x: Tensor, axis: Sweep) -> Node:
    lengths = packing_of(x).lengths
    if call["transpose"]:
        return as_node(axis.source_size(lengths))
    counts: Node = axis.count(lengths)
    message = "A sequence is shorter than the convolution's window of {} steps."
    return checked(counts, checks=sizes.require((counts > 0) | (lengths < 1), message, axis.span))


@declare(
    "Convolution",
    "weights x",
    "The cross-correlation of samples (in, *spatial) with weights (out, in / groups, *kernel).",
    *_CONVOLUTION,
)
def _convolution(call: Call, weights: Tensor, x: Tensor) -> Tensor:
    weights, x = matching(weights, x)
    kernels = _kernels(call, weights, len(x.sample_shape) + call["sequential"])
    axes = sweeps(call, _window(kernels))
    rows = move_axis(unpack(x, 0)[0], 1, 2) if call["sequential"] and axes else as_rows(x)
    needed = kernels.shape[0] if call["transpose"] else kernels.shape[1] * call["groups"]
    message = "Weights of shape {} need samples with {} channels first, but got the shape {}."
    checks = sizes.require_equal(rows.shape[1:2], [needed], message, weights.node.shape, needed, x.sample_shape)
    rows = reshape(checked(rows, checks=checks), (rows.shape[0], needed, *rows.shape[2:]))
    features = (_transposed if call["transpose"] else _forward)(call, rows, kernels, axes)
    if call["sequential"] and axes:
        return pack(move_axis(features, 2, 1), new_sequence(call, _lengths_after(call, x, axes[0])))
    return from_rows(x, features)


@declare(
    "ConvolutionSequenceShape",
    "weights x",
    "The length of each sequence after a convolution whose first spatial axis is the sequence axis.",
    *_CONVOLUTION,
    layout_operands=[0, 1],
)
def _convolution_sequence_shape(call: Call, weights: Tensor, x: Tensor) -> Tensor:
    static_axis(x, 0)
    first = sweeps(call, _window(_kernels(call, weights, len(x.sample_shape) + 1)))[0]
    return Tensor(cast(_lengths_after(call, x, first), floating(x).dtype), batched=True)


def _pooling_sweeps(call: Call, x: Tensor, window: Sequence[int]) -> list[Sweep]:
    if len(window) > len(x.sample_shape):
        raise ModelError(f"A window of {list(window)} has more axes than the samples, {show_shape(x.sample_shape)}.")
    return sweeps(call, window)


def _largest(call: Call, cells: Node, inner: Sequence[int]) -> Node:
    return differentiated_as(
        call, reduce(cells, "max", inner), lambda: reduce(select(first_maximum(cells, inner), cells, 0), "sum", inner)
    )


@declare(
    "Pooling",
    "x",
    "The maximum or the average of windows over the last axes. The gradient of a maximum goes to the first.",
    Attribute("poolingType", choice("max", "average", numbered=True), "max", "What is taken of each window."),
    Attribute("poolingWindowShape", POSITIVES, None, "The window. By default, all of every axis but the first."),
    *window_attributes(padded=False),
    Attribute("ceilOutDim", BOOLEAN, False, "Whether a last window that only partly fits counts."),
    Attribute("includePad", BOOLEAN, False, "Whether an average counts the padding, as zeros."),
)
def _pooling(call: Call, x: Tensor) -> Tensor:
    node, largest = floating(x), call["poolingType"] == "max"
    if call["poolingWindowShape"] is None:
        spatial = range(x.batched + 1, node.rank)
        return x.holding(_largest(call, node, spatial) if largest else cast(mean(widened(x), spatial), node.dtype))
    axes = _pooling_sweeps(call, x, call["poolingWindowShape"])
    shape, inner = node.shape[node.rank - len(axes) :], range(node.rank, node.rank + len(axes))
    record_placement(call, axes, shape)
    if largest:
        return x.holding(drop_axes(_largest(call, _windows(node, axes, -math.inf), inner), inner))
    totals = drop_axes(reduce(_windows(widened(x), axes, 0), "sum", inner), inner)
    if call["includePad"] or not any(size != 0 for side in _padding(axes, shape, 0) for size in side):
        return x.holding(cast(totals / float(math.prod(axis.window for axis in axes)), node.dtype))
    inner = range(len(axes), 2 * len(axes))
    counts = drop_axes(reduce(_windows(full(shape, 1, totals.dtype), axes, 0), "sum", inner), inner)
    return x.holding(cast(totals / counts, node.dtype))


@declare(
    "Unpooling",
    "pooled x",
    "Zeros in the shape of x, with each pooled value at the first maximum of its window in x. The last write wins.",
    Attribute("poolingType", choice("max", numbered=True), "max", "CNTK has only this kind.", inert=True),
    Attribute("unpoolingWindowShape", POSITIVES, REQUIRED, "The window of the pooling."),
    *window_attributes(padded=False),
)
def _unpooling(call: Call, pooled: Tensor, x: Tensor) -> Tensor:
    outside_loops(pooled, x)
    like = widest([pooled, x])
    pooled, x = (spread(operand, like) for operand in matching(pooled, x))
    axes = _pooling_sweeps(call, x, call["unpoolingWindowShape"])
    shape, inner = x.node.shape, range(x.node.rank, x.node.rank + len(axes))
    record_placement(call, axes, shape[len(shape) - len(axes) :], inverse=True)
    total, chosen = sizes.product(shape), first_maximum(_windows(x.node, axes, -math.inf), inner)
    # A window whose maximum is padding writes to a spare place after the last.
    cells = _windows(reshape(iota(size=total), shape), axes, -1)
    targets = drop_axes(reduce(select(chosen, cells, -1), "max", inner), inner)
    message, expected = "Expected pooled values of shape {}, but got {}.", targets.shape[x.batched :]
    checks = sizes.require_equal(targets.shape, pooled.node.shape, message, expected, pooled.sample_shape)
    count = sizes.product(targets.shape)
    places = reshape(select(targets < 0, total, targets), (count,))
    writers = slice_axis(scatter(full((total + 1,), -1, INT64), places, iota(size=count), 0, "maximum"), 0, 0, total)
    values = gather(reshape(checked(pooled.node, checks=checks), (count,)), maximum(writers, 0))
    return x.holding(reshape(select(writers < 0, 0, values), shape))
