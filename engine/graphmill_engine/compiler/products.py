"""Matrix products and convolutions, as contractions of views that keep their operands' own types.

In the core graph a product's operands have the type of its sums. Here each is traced back to the narrowest type that
holds its values, the target says which types its instructions take, and the operands are cast to those. Scales,
biases and activations stay elementwise nodes, which grouping then makes the kernel's epilogue.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from graphmill_engine.compiler.forms import COPY, checks_of, compiled_op
from graphmill_engine.compiler.views import VIEWS, step_along
from graphmill_engine.core.elementwise import CAST, cast, checked, is_float, subtract
from graphmill_engine.core.movement import (
    PAD,
    drop_axes,
    expand_axes,
    move_axis,
    pad_axis,
    reshape,
    swap_last_axes,
    windows,
)
from graphmill_engine.core.node import FLOAT32, INT8, INT16, UINT8, DType, Node, Shape
from graphmill_engine.core.products import convolution, matmul
from graphmill_engine.core.reductions import reduce
from graphmill_engine.core.walk import rewrite

CONTRACT = compiled_op("contract")
"""The sum of `left * right` over their last `depth` axes, in `dtype`. The other axes broadcast to `shape`.

The operands may be narrower than the sums. The last axis of `shape` is the column, along which `left` has size 1.

label    the op that it came from
group    how many neighbours along the last axis one instruction takes; they are neighbours in memory too
gates    into how many equal ranges a recurrent cell cuts the columns (`cells`)
panel    if not 0, `right` is packed: its column axis counts panels of so many columns, which lie along an extra last
         axis, and an Access to it gives the distance between panels as the column's step
"""
_MOST_TRACED = 16


class Product(NamedTuple):
    """What a target is told about a product. `left` and `right` are the narrowest types that hold their values."""

    left: DType
    right: DType
    sums: DType
    precision: DType | None
    """A float type to which both operands may be rounded."""
    has_weights: bool
    """Whether the right operand is fixed."""


class Multiplication(NamedTuple):
    """How a target does a product: the types in which it reads the operands, and the `group` of CONTRACT."""

    left: DType
    right: DType
    group: int = 1


def _beneath_views(x: Node) -> tuple[list[Node], Node]:
    """The views that lead to a node, outermost first, and what they show. Padding counts if it is with zeros."""
    views: list[Node] = []
    while x.op in VIEWS and not (x.op is PAD and x["fill"] != 0) and len(views) < _MOST_TRACED:
        views.append(x)
        x = x.inputs[0]
    return views, x


def _is_widening(x: Node) -> bool:
    """Whether it is a cast that changes no value."""
    return x.op is CAST and is_float(x.dtype) == is_float(x.inputs[0].dtype) and np.can_cast(x.inputs[0].dtype, x.dtype)


def _bounds(x: Node, depth: int = 4) -> tuple[int, int]:
    """The least and the greatest that an integer value's elements, or a zero of its padding, can be."""
    _, x = _beneath_views(x)
    if x.is_constant and x.dtype.kind in "iu":
        return int(x.value.min(initial=0)), int(x.value.max(initial=0))
    if depth and _is_widening(x) and x.inputs[0].dtype.kind in "iu":
        return _bounds(x.inputs[0], depth - 1)
    limits = np.iinfo(x.dtype)
    if depth and x.op is subtract:
        (low, high), (least_taken, most_taken) = (_bounds(operand, depth - 1) for operand in x.inputs)
        if limits.min <= low - most_taken and high - least_taken <= limits.max:
            return low - most_taken, high - least_taken
    return limits.min, limits.max


def narrowest_type(x: Node) -> DType:
    if is_float(x.dtype):
        _, source = _beneath_views(x)
        return source.inputs[0].dtype if _is_widening(source) else x.dtype
    low, high = _bounds(x)
    fitting = (dtype for dtype in (INT8, UINT8, INT16) if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max)
    return next(fitting, x.dtype)


def _narrowed(x: Node, dtype: DType) -> Node:
    """The value in another type. The cast goes beneath the views, where it joins or undoes what made the value."""
    if x.dtype == dtype:
        return x
    views, source = _beneath_views(x)
    x = cast(source.inputs[0] if _is_widening(source) else source, dtype)
    for view in reversed(views):
        x = view.op(x, **view.attributes)
    return x


def contract(left: Node, right: Node, *, depth: int, dtype: DType, shape: Shape, label: str, group: int = 1) -> Node:
    return CONTRACT(left, right, depth=depth, dtype=dtype, shape=shape, label=label, group=group, gates=1, panel=0)


def contract_matrices(left: Node, right: Node, dtype: DType, shape: Shape, label: str, group: int = 1) -> Node:
    rows, columns = expand_axes(left, [left.rank - 1]), expand_axes(swap_last_axes(right), [right.rank - 2])
    return contract(rows, columns, depth=1, dtype=dtype, shape=shape, label=label, group=group)


def _in_whole_groups(left: Node, right: Node, group: int) -> tuple[Node, Node]:
    """Both with zeros added to the axis that is summed: the left one's last, and the right one's last but one."""
    if group == 1:
        return left, right
    missing = (0 - left.shape[-1]) % group
    left, right = pad_axis(left, left.rank - 1, 0, missing), pad_axis(right, right.rank - 2, 0, missing)
    return left if step_along(left, left.rank - 1) == 1 else COPY(left, key=0), right


def _from_matmul(node: Node, left: Node, right: Node, group: int) -> Node:
    return contract_matrices(*_in_whole_groups(left, right, group), node.dtype, node.shape, "matmul", group)


def _patches(node: Node, x: Node) -> Node:
    """From (batch, *image, groups, channels) to (batch, *places, groups, *window, channels)."""
    window = node.inputs[1].shape[:-2]
    geometry = {"axes": range(1, len(window) + 1), "strides": node["strides"], "dilations": node["dilations"]}
    return move_axis(windows(x, window=window, **geometry), len(window) + 2, -1)


def _from_convolution(node: Node, x: Node, weights: Node, group: int) -> Node:
    groups, spatial = node["groups"], weights.rank - 2
    x, weights = _in_whole_groups(reshape(x, (*x.shape[:-1], groups, weights.shape[-2])), weights, group)
    patches, kernels, shape = _patches(node, x), move_axis(weights, -1, 0), node.shape
    if groups > 1:
        shape = (*shape[:-1], groups, shape[-1] // groups)
        patches, kernels = expand_axes(patches, [spatial + 2]), reshape(kernels, (*shape[-2:], *kernels.shape[1:]))
    sums = contract(
        patches, kernels, depth=spatial + 1, dtype=node.dtype, shape=shape, label="convolution", group=group
    )
    return reshape(sums, node.shape)


def _from_depthwise(node: Node, x: Node, weights: Node) -> Node:
    """Nothing is summed across channels, so it is a reduction of elementwise products, with the channels last."""
    spatial = weights.rank - 2
    patches = _patches(node, reshape(x, (*x.shape[:-1], node["groups"], 1)))
    patches = move_axis(drop_axes(patches, [patches.rank - 1]), spatial + 1, -1)
    products = cast(patches, node.dtype) * drop_axes(weights, [spatial])
    taps = range(spatial + 1, 2 * spatial + 1)
    return drop_axes(reduce(products, "sum", taps), taps)


def allow_rounding(outputs: Sequence[Node], precision: DType) -> list[Node]:
    """Let the target round the operands of every float32 product that its model does not already give a precision."""

    def rule(node: Node, original: Node) -> Node | None:
        if node.op not in (matmul, convolution) or node.dtype != FLOAT32 or "precision" in node.attributes:
            return None
        return node.op(*node.inputs, **node.attributes, precision=precision)

    return rewrite(outputs, rule)


def to_contractions(
    outputs: Sequence[Node], can_print: Callable[[Node], bool], choose: Callable[[Product], Multiplication]
) -> list[Node]:
    """Rewrite the products that the target will compile. Fixed ones are left to constant folding."""

    def rule(node: Node, original: Node) -> Node | None:
        if node.op not in (matmul, convolution) or node.fixed or not can_print(node):
            return None
        left, right = checked(node.inputs[0], checks=checks_of(node)), node.inputs[1]
        if node.op is convolution and right.shape[-2] == 1 and right.shape[-1] == node["groups"] > 1:
            return _from_depthwise(node, _narrowed(left, narrowest_type(left)), right)
        precision = node.attributes.get("precision")
        chosen = choose(Product(narrowest_type(left), narrowest_type(right), node.dtype, precision, right.fixed))
        form = _from_matmul if node.op is matmul else _from_convolution
        return form(node, _narrowed(left, chosen.left), _narrowed(right, chosen.right), chosen.group)

    return rewrite(outputs, rule)
