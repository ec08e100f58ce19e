"""Matrix products and convolution."""

import math
from typing import Any

from graphmill_engine.core import sizes
from graphmill_engine.core.blocks import blocks
from graphmill_engine.core.footprint import possible
from graphmill_engine.core.movement import (
    Integers,
    fold,
    move_axis,
    reshape,
    swap_last_axes,
    transpose,
    window_count,
    windows,
    windows_along,
    windows_view,
)
from graphmill_engine.core.multiplying import multiply_matrices, tile_size
from graphmill_engine.core.node import Array, DType, Node, Op, Shape, Type
from graphmill_engine.support.budget import reserve
from graphmill_engine.support.errors import ModelError


def _same_dtype(left: Node, right: Node) -> None:
    if left.dtype != right.dtype:
        raise ModelError(f"Expected operands of one data type, but got {left.dtype} and {right.dtype}.")


def _infer_matmul(left: Node, right: Node, precision: DType | None = None) -> Type:
    _same_dtype(left, right)
    message = "Cannot multiply matrices of shapes {} and {}."
    checks = list(sizes.require(min(left.rank, right.rank) >= 2, message, left.shape, right.shape))
    sizes.unify(left.shape[-1], right.shape[-2], checks, message, left.shape, right.shape)
    batch = sizes.broadcast_shapes([left.shape[:-2], right.shape[:-2]], checks)
    return Type(left.dtype, possible((*batch, left.shape[-2], right.shape[-1])), tuple(checks))


def as_matrix(x: Node) -> Node:
    """All axes but the last, as one."""
    return reshape(x, (sizes.product(x.shape[:-1]), x.shape[-1]))


def _matmul_gradient(node: Node, g: Node) -> tuple[Node, Node]:
    left, right = node.inputs
    if right.rank == 2:
        return g @ swap_last_axes(right), swap_last_axes(as_matrix(left)) @ as_matrix(g)
    return g @ swap_last_axes(right), swap_last_axes(left) @ g


matmul = Op("matmul", _infer_matmul, lambda xp, *operands, **_: multiply_matrices(xp, *operands), _matmul_gradient)
"""As in numpy, for operands with at least two axes. Their dtype is that of the sums, so narrow values are cast to it.

The compiler sees through those casts. The optional attribute `precision` is a narrower float type, to which a target
may round both operands.
"""


def _infer_convolution(x: Node, weights: Node, strides: Integers, dilations: Integers, groups: int, **_: DType) -> Type:
    _same_dtype(x, weights)
    *window, depth, features = weights.shape
    if not all(isinstance(size, int) for size in weights.shape):
        raise ModelError("A convolution's weights must have a fixed shape.")
    if x.rank != weights.rank or groups < 1 or features % groups:
        raise ModelError(f"Weights with {weights.rank} axes in {groups} groups do not fit an input with {x.rank} axes.")
    message = "The kernel expects {} input channels, but the input has {}."
    checks = sizes.require(sizes.equal_sizes(x.shape[-1], depth * groups), message, depth * groups, x.shape[-1])
    counts = [window_count(*axis) for axis in zip(x.shape[1:-1], window, strides, dilations, strict=True)]  # type: ignore[arg-type]
    checks += tuple(check for _, fits in counts for check in fits)
    return Type(x.dtype, possible((x.shape[0], *(count for count, _ in counts), features)), checks)


def _convolution(
    xp: Any, x: Array, weights: Array, strides: Integers, dilations: Integers, groups: int, **_: DType
) -> Array:
    """A product of the weights with the windows, which are copied out for a block of places at a time."""
    *window, depth, features = weights.shape
    spatial, taps = len(window), math.prod(window)
    places = (len(x), *map(windows_along, x.shape[1:-1], window, strides, dilations))
    if not (x.size and weights.size):
        return xp.zeros((*places, features), x.dtype)
    by_group = x.reshape(*x.shape[:-1], groups, depth)
    view = windows_view(xp, by_group, tuple(range(1, spatial + 1)), tuple(window), strides, dilations)
    view = xp.moveaxis(view, (spatial + 1, spatial + 2), (0, -1))  # (groups, *places, *window, depth)
    each_place = taps * groups * depth + features
    together = min(max(tile_size(xp) // each_place, 1), math.prod(places))
    copied_weights = 0 if weights.flags.c_contiguous else weights.size
    reserve((math.prod(places) * features + together * each_place + copied_weights) * x.itemsize, "a convolution")
    kernels = weights.reshape(taps * depth, groups, features // groups).transpose(1, 0, 2)
    result = xp.empty((*places, features), x.dtype)
    for block in blocks(places, together):
        sums = multiply_matrices(xp, view[(slice(None), *block)].reshape(groups, -1, taps * depth), kernels)
        result[block] = sums.transpose(1, 0, 2).reshape(result[block].shape)
    return result


def _geometry(weights: Node, strides: Integers, dilations: Integers) -> dict[str, Any]:
    return {
        "axes": range(1, weights.rank - 1),
        "window": weights.shape[:-2],
        "strides": strides,
        "dilations": dilations,
    }


def _by_group(x: Node, groups: int) -> Node:
    """(..., groups * n) as (groups, rows, n)."""
    return move_axis(reshape(x, (sizes.product(x.shape[:-1]), groups, x.shape[-1] // groups)), 1, 0)


def transposed_convolution(
    y: Node, weights: Node, shape: Shape, *, strides: Integers, dilations: Integers, groups: int = 1
) -> Node:
    """The gradient, given `y`, of `convolution(x, weights)` for an `x` of this shape."""
    *window, depth, features = weights.shape
    taps = sizes.product(window)
    kernels = transpose(reshape(weights, (taps, depth, groups, features // groups)), (2, 3, 0, 1))
    patches = _by_group(y, groups) @ reshape(kernels, (groups, features // groups, taps * depth))
    # The channels stay last in memory, so that folding adds whole vectors of them.
    patches = reshape(patches, (groups, *y.shape[:-1], *window, depth))
    patches = move_axis(move_axis(patches, 0, y.rank - 1), -1, y.rank)
    folded = fold(patches, shape=(*shape[:-1], groups, depth), **_geometry(weights, strides, dilations))
    return reshape(folded, shape)


def _convolution_gradient(node: Node, g: Node) -> tuple[Node, Node]:
    x, weights = node.inputs
    groups, (*window, depth, features) = node["groups"], weights.shape
    taps = sizes.product(window)
    patches = windows(x, **_geometry(weights, node["strides"], node["dilations"]))
    patches = _by_group(reshape(patches, (*g.shape[:-1], groups * depth * taps)), groups)
    kernels = reshape(swap_last_axes(patches) @ _by_group(g, groups), (groups, depth, taps, features // groups))
    for_weights = reshape(transpose(kernels, (2, 1, 0, 3)), weights.shape)
    for_x = transposed_convolution(
        g, weights, x.shape, strides=node["strides"], dilations=node["dilations"], groups=groups
    )
    return for_x, for_weights


convolution = Op("convolution", _infer_convolution, _convolution, _convolution_gradient)
"""`convolution(x, weights, strides=, dilations=, groups=)`: a cross-correlation with no padding.

Channels come last: x is (batch, *spatial, channels) and the weights (*window, channels / groups, features).
Pad first, and transpose around it; the optimiser cancels the transposes between layers.
Types and `precision` are as for `matmul`.
"""
