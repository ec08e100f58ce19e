"""The forms that fuse: products as contractions of views, and other ops as loops with reductions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import cast, checked, equal, is_float, select
from graphmill_engine.core.movement import (
    RESHAPE,
    drop_axes,
    expand_axes,
    move_axis,
    positions,
    reshape,
    swap_last_axes,
    windows,
)
from graphmill_engine.core.node import INT64, Array, Node, Op, Shape, Type
from graphmill_engine.core.products import convolution, matmul
from graphmill_engine.core.reductions import REDUCE, argreduce, reduce
from graphmill_engine.core.walk import rewrite

_LARGE_REDUCTION = 1 << 16


def _compiled_only(xp: Any, *operands: Array, **attributes: Any) -> Array:
    raise AssertionError("This op exists only as a compiled kernel.")


def compiled_op(name: str) -> Op:
    """An op that a back end makes for itself, and that is told its `shape`."""
    return Op(name, lambda first, *rest, shape, **attributes: Type(first.dtype, shape), _compiled_only)


CONTRACT = compiled_op("contract")
"""The sum of `left * right` over their last `depth` axes; the others broadcast to `shape`.

The last axis of `shape` is the column, along which `left` has size 1. `label` names the op that it came from. If
`panel` is not 0, `right` is packed: its column axis counts panels of that many columns, which lie along an extra last
axis. An Access to it then gives, as the column's step, the distance between panels. With several `gates`, the columns
are that many equal ranges, and a panel holds an equal share of each.
"""

COPY = Op("copy", lambda x, key: Type(x.dtype, x.shape), lambda xp, x, key: x.copy())
"""The same value, in a contiguous buffer of its own. Copies with different keys are different buffers."""


def checks_of(node: Node) -> list[Node]:
    return [need for need in node.needs if need.op is sizes.REQUIRE]


def contract(left: Node, right: Node, depth: int, shape: Shape, label: str) -> Node:
    return CONTRACT(left, right, depth=depth, shape=shape, label=label, panel=0, gates=1)


def contract_matrices(left: Node, right: Node, shape: Shape, label: str) -> Node:
    columns = expand_axes(swap_last_axes(right), [right.rank - 2])
    return contract(expand_axes(left, [left.rank - 1]), columns, 1, shape, label)


def _from_matmul(node: Node) -> Node:
    left, right = node.inputs
    return contract_matrices(checked(left, checks=checks_of(node)), right, node.shape, "matmul")


def _from_convolution(node: Node) -> Node:
    x, weights = node.inputs
    groups, (*window, depth, features) = node["groups"], weights.shape
    spatial = len(window)
    geometry = {"axes": range(1, spatial + 1), "window": window, "strides": node["strides"]}
    x = reshape(checked(x, checks=checks_of(node)), (*x.shape[:-1], groups, depth))
    patches = move_axis(windows(x, dilations=node["dilations"], **geometry), spatial + 2, -1)
    kernels = move_axis(weights, -1, 0)
    if depth == 1 and features == groups > 1:  # Depthwise: nothing is summed across channels.
        products = move_axis(drop_axes(patches, [patches.rank - 1]), spatial + 1, -1) * drop_axes(weights, [spatial])
        taps = range(spatial + 1, 2 * spatial + 1)
        return drop_axes(reduce(products, "sum", taps), taps)
    if groups == 1:
        return contract(patches, kernels, spatial + 1, node.shape, "convolution")
    kernels = reshape(kernels, (groups, features // groups, *window, depth))
    shape = (*node.shape[:-1], groups, features // groups)
    return reshape(
        contract(expand_axes(patches, [spatial + 2]), kernels, spatial + 1, shape, "convolution"), node.shape
    )


def _from_argreduce(node: Node) -> Node:
    """The least position that holds the extreme."""
    x, axis = checked(node.inputs[0], checks=checks_of(node)), node["axis"]
    extreme = equal(x, reduce(x, node["kind"], [axis]))
    dtype = np.dtype(np.int32) if isinstance(size := x.shape[axis], int) and size < 2**31 else INT64
    places = select(extreme | ~equal(x, x), cast(positions(x.shape, axis), dtype), np.iinfo(dtype).max)
    return cast(reduce(places, "min", [axis]), INT64)


def _in_two_stages(node: Node) -> Node | None:
    """A reduction to very few values has nothing to share between threads unless its first axis is done last."""
    (x,), (first, *others) = node.inputs, node["axes"]
    kept, rest = sizes.product(node.shape), sizes.product(x.shape[axis] for axis in others)
    if not isinstance(kept, int) or kept > 1 or not isinstance(rest, int) or rest < 256:
        return None
    if isinstance(size := x.shape[first], int) and size * rest < _LARGE_REDUCTION:
        return None
    return reduce(COPY(reduce(x, node["kind"], others), key=0), node["kind"], [first])


def to_fusable_forms(outputs: Sequence[Node], supported: Callable[[Node], bool]) -> list[Node]:
    """Rewrite the nodes that the back end will compile. Fixed ones are left to constant folding."""

    def rule(node: Node, original: Node) -> Node | None:
        if node.fixed or not supported(node):
            return None
        if node.op is matmul and is_float(node.dtype):
            return _from_matmul(node)
        if node.op is convolution and is_float(node.dtype):
            return _from_convolution(node)
        if node.op is argreduce:
            return _from_argreduce(node)
        return _in_two_stages(node) if node.op is REDUCE else None

    return rewrite(outputs, rule)


def buffer_of(node: Node) -> Node:
    """The node whose memory a stored node uses: a reshape moves nothing."""
    while node.op is RESHAPE or node.op is checked:
        node = node.inputs[0]
    return node


def with_own_buffers(outputs: Sequence[Node], computed: Callable[[Node], bool]) -> list[Node]:
    """The outputs, copied where they would otherwise share memory with each other or with something not `computed`."""
    taken: set[Node] = set()
    owned = []
    for number, node in enumerate(outputs, 1):
        buffer = buffer_of(node)
        owned.append(COPY(node, key=number) if buffer in taken or not computed(buffer) else node)
        taken.add(buffer)
    return owned
