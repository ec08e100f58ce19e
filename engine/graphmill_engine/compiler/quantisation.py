"""Products and poolings of dequantised values, done on the integers themselves.

A quantised file says `(q - zero) * scale` before each float op. The scales are the same all along a sum, so they can be
applied after it instead. The sums are then exact, and the values stay narrow from one layer to the next.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphmill_engine.compiler.operands import beneath_views, bounds, for_each_column, is_integer, through_views
from graphmill_engine.compiler.products import summed_axes
from graphmill_engine.core.elementwise import CAST, cast, is_float, multiply, subtract
from graphmill_engine.core.movement import PAD, reshape, windows
from graphmill_engine.core.node import FLOAT32, INT8, INT32, UINT8, Node
from graphmill_engine.core.products import convolution, matmul
from graphmill_engine.core.reductions import REDUCE
from graphmill_engine.core.sizes import known_count
from graphmill_engine.core.walk import rewrite

_LARGEST_LEVEL = 255


class Dequantised(NamedTuple):
    """`cast(levels) * scale`."""

    levels: Node
    scale: Node


def dequantised(x: Node) -> Dequantised | None:
    """A weight's rounding to half precision is passed over: without it, the product is only more exact."""
    if (
        x.fixed
        and x.op is CAST
        and (half := x.inputs[0]).op is CAST
        and is_float(half.dtype)
        and half.dtype.itemsize == 2
    ):
        x = half.inputs[0]
    if x.op is not multiply or x.dtype != FLOAT32:
        return None
    for real, scale in x.inputs, x.inputs[::-1]:
        if real.op is CAST and is_integer(real.inputs[0].dtype) and real.shape == x.shape:
            return Dequantised(real.inputs[0], scale) if _largest(real.inputs[0]) <= _LARGEST_LEVEL else None
    return None


def _largest(levels: Node) -> int:
    return max(map(abs, bounds(levels)))


def _split_scale(x: Node, summed: Sequence[int]) -> Dequantised | None:
    """An operand as levels in its own layout, and a scale that does not change along the summed axes."""
    views, source = beneath_views(x)
    if not (found := dequantised(source)):
        return None
    scale = for_each_column(found.scale, found.levels, views, summed)
    return None if scale is None else Dequantised(through_views(cast(found.levels, INT32), views), scale)


def _product_of_levels(node: Node) -> Node | None:
    (left, right), summed = node.inputs, summed_axes(node)
    if not (weights := _split_scale(right, summed)):
        return None
    scale = reshape(weights.scale, weights.scale.shape[-1:]) if node.op is convolution else weights.scale
    activations, depth = _split_scale(left, range(left.rank)), known_count([right.shape[axis] for axis in summed])
    if activations and math.prod([depth or math.inf, _largest(activations.levels), _largest(weights.levels)]) < 2**31:
        exact = {name: value for name, value in node.attributes.items() if name != "precision"}
        return cast(node.op(activations.levels, weights.levels, **exact), FLOAT32) * (activations.scale * scale)
    if not right.fixed:
        return None
    views, levels = beneath_views(weights.levels)
    return node.op(left, through_views(cast(levels, FLOAT32), views), **node.attributes) * scale


def _greatest_level(node: Node) -> Node | None:
    """Dequantising keeps the order of values, so a pooling can choose among the bytes."""
    if node["kind"] != "max" or (patches := node.inputs[0]).op is not windows:
        return None
    padded = patches.inputs[0]
    image = padded.inputs[0] if padded.op is PAD and padded["fill"] == -math.inf else padded
    if not (found := dequantised(image)) or not found.scale.is_constant or found.scale.value.size != 1:
        return None
    widened, *zero_point = found.levels.inputs if found.levels.op is subtract else [found.levels]
    stored = widened.inputs[0] if widened.op is CAST else widened
    is_alike = stored.shape == image.shape and all(set(zero.shape) <= {1} for zero in zero_point)
    if stored.dtype not in (INT8, UINT8) or not is_alike or not 0 < found.scale.value.item() < math.inf:
        return None
    if padded is not image:
        stored = PAD(stored, **{**padded.attributes, "fill": int(np.iinfo(stored.dtype).min)})
    levels = cast(REDUCE(windows(stored, **patches.attributes), **node.attributes), found.levels.dtype)
    return cast(levels - reshape(zero_point[0], ()) if zero_point else levels, FLOAT32) * reshape(found.scale, ())


def work_on_levels(outputs: Sequence[Node]) -> list[Node]:
    def rule(node: Node, original: Node) -> Node | None:
        if node.fixed or node.dtype != FLOAT32:
            return None
        if node.op in (matmul, convolution):
            return _product_of_levels(node)
        return _greatest_level(node) if node.op is REDUCE else None

    return rewrite(outputs, rule)
