"""Matrix products and convolution."""

import math
from typing import Any

from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import is_float
from graphmill_engine.core.movement import (
    Integers,
    fold,
    move_axis,
    reshape,
    swap_last_axes,
    transpose,
    window_count,
    windows,
    windows_view,
)
from graphmill_engine.core.node import Array, Node, Op, Shape, Type
from graphmill_engine.errors import ModelError


def _same_dtype(left: Node, right: Node) -> None:
    if left.dtype != right.dtype:
        raise ModelError(f"Expected operands of one data type, but got {left.dtype} and {right.dtype}.")


def _infer_matmul(left: Node, right: Node) -> Type:
    _same_dtype(left, right)
    message = "Cannot multiply matrices of shapes {} and {}."
    checks = list(sizes.require(min(left.rank, right.rank) >= 2, message, left.shape, right.shape))
    sizes.unify(left.shape[-1], right.shape[-2], checks, message, left.shape, right.shape)
    batch = sizes.broadcast_shapes([left.shape[:-2], right.shape[:-2]], checks)
    return Type(left.dtype, (*batch, left.shape[-2], right.shape[-1]), tuple(checks))


def _matmul(xp: Any, left: Array, right: Array) -> Array:
    if is_float(left.dtype) and left.dtype.itemsize < 4:
        return _matmul(xp, left.astype("float32"), right.astype("float32")).astype(left.dtype)
    if right.ndim == 2 and left.ndim > 2:  # One large product, rather than a small one for each leading index.
        rows = left.reshape(math.prod(left.shape[:-1]), left.shape[-1])
        return xp.matmul(rows, right).reshape(*left.shape[:-1], right.shape[-1])
    return xp.matmul(left, right)


def as_matrix(x: Node) -> Node:
    """All axes but the last, as one."""
    return reshape(x, (sizes.product(x.shape[:-1]), x.shape[-1]))


def _matmul_gradient(node: Node, g: Node) -> tuple[Node, Node]:
    left, right = node.inputs
    if right.rank == 2:
        return g @ swap_last_axes(right), swap_last_axes(as_matrix(left)) @ as_matrix(g)
    return g @ swap_last_axes(right), swap_last_axes(left) @ g


matmul = Op("matmul", _infer_matmul, _matmul, _matmul_gradient)
"""As in numpy, for operands with at least two axes."""


def _infer_convolution(x: Node, weights: Node, strides: Integers, dilations: Integers, groups: int) -> Type:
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
    return Type(x.dtype, (x.shape[0], *(count for count, _ in counts), features), checks)


def _convolution(xp: Any, x: Array, weights: Array, strides: Integers, dilations: Integers, groups: int) -> Array:
    *window, depth, features = weights.shape
    spatial = len(window)
    view = windows_view(xp, x, tuple(range(1, spatial + 1)), tuple(window), strides, dilations)
    places, taps = view.shape[: spatial + 1], math.prod(window)
    patches = xp.moveaxis(view, spatial + 1, -1).reshape(math.prod(places), taps, groups, depth)
    patches = patches.transpose(2, 0, 1, 3).reshape(groups, math.prod(places), taps * depth)
    kernels = weights.reshape(taps * depth, groups, features // groups).transpose(1, 0, 2)
    return _matmul(xp, patches, kernels).transpose(1, 0, 2).reshape(*places, features)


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
    return transposed_convolution(g, weights, x.shape, **node.attributes), for_weights


convolution = Op("convolution", _infer_convolution, _convolution, _convolution_gradient)
"""`convolution(x, weights, strides=, dilations=, groups=)`: a cross-correlation with no padding.

Channels come last: x is (batch, *spatial, channels) and the weights (*window, channels / groups, features).
Pad first, and transpose around it; the optimiser cancels the transposes between layers.
"""
