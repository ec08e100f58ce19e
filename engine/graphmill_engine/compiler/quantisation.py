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
from graphmill_engine.core.elementwise import CAST, add, cast, is_float, maximum, minimum, multiply, rint, subtract
from graphmill_engine.core.movement import PAD, reshape, windows
from graphmill_engine.core.node import FLOAT32, INT8, INT32, UINT8, Node
from graphmill_engine.core.products import convolution, matmul
from graphmill_engine.core.reductions import REDUCE
from graphmill_engine.core.sizes import known_count
from graphmill_engine.core.walk import evaluate, in_order, rewrite, users_of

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


def _as_number(x: Node) -> float | None:
    return float(evaluate(x).item()) if x.fixed and set(x.shape) <= {1} else None


def _centred_while_float(node: Node) -> Node | None:
    """For `cast(cast(clamp(rint(x) + zero), bytes) - zero, float32)`, the same numbers with no conversions."""
    levels = node.inputs[0]
    widened, zero = (levels.inputs[0], _as_number(levels.inputs[1])) if levels.op is subtract else (levels, 0.0)
    stored = widened.inputs[0] if widened.op is CAST and widened.dtype == INT32 else None
    if zero is None or stored is None or stored.op is not CAST or stored.dtype not in (INT8, UINT8):
        return None
    if (at_most := stored.inputs[0]).op is not minimum or (at_least := at_most.inputs[0]).op is not maximum:
        return None
    whole, limits = at_least.inputs[0], np.iinfo(stored.dtype)
    if zero and whole.op is add and _as_number(whole.inputs[1]) == zero:
        whole = whole.inputs[0]
    elif zero:
        return None
    is_clamped = (_as_number(at_least.inputs[1]), _as_number(at_most.inputs[1])) == (limits.min, limits.max)
    if whole.op is not rint or not is_clamped or (whole.dtype, whole.shape) != (node.dtype, node.shape):
        return None
    return minimum(maximum(whole, limits.min - zero), limits.max - zero)


def skip_unused_bytes(outputs: Sequence[Node]) -> list[Node]:
    """A value that is quantised only to be dequantised at once, as before a residual sum, never becomes bytes."""
    users = users_of(in_order(outputs))
    for output in outputs:
        users[output].append(output)

    def is_alone(node: Node) -> bool:
        """Whether nothing else uses the integers that it is made from."""
        while (node := node.inputs[0]).dtype.kind in "iu" and node.op in (CAST, subtract):
            if len(users[node]) > 1:
                return False
        return len(users[node]) == 1

    def rule(node: Node, original: Node) -> Node | None:
        is_candidate = node.op is CAST and node.dtype == FLOAT32 and not node.fixed and original.op is CAST
        return _centred_while_float(node) if is_candidate and is_alone(original) else None

    return rewrite(outputs, rule)


def work_on_levels(outputs: Sequence[Node]) -> list[Node]:
    def rule(node: Node, original: Node) -> Node | None:
        if node.fixed or node.dtype != FLOAT32:
            return None
        if node.op in (matmul, convolution):
            return _product_of_levels(node)
        return _greatest_level(node) if node.op is REDUCE else None

    return rewrite(outputs, rule)
