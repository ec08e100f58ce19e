"""The forms that fuse. Core ops go in, and what comes out is elementwise ops, views, reductions and copies.

Products have a module of their own, `products`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import CAST, cast, checked, equal, select
from graphmill_engine.core.movement import (
    RESHAPE,
    positions,
)
from graphmill_engine.core.node import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT64, Array, Node, Op, Type
from graphmill_engine.core.products import convolution, matmul
from graphmill_engine.core.reductions import REDUCE, argreduce, reduce
from graphmill_engine.core.walk import rewrite

_HALVES = {FLOAT16, BFLOAT16}
_LARGE_REDUCTION = 1 << 16
_COMBINING = (REDUCE, argreduce, convolution, matmul)


def _compiled_only(xp: Any, *operands: Array, **attributes: Any) -> Array:
    raise AssertionError("This op exists only as a compiled kernel.")


def compiled_op(name: str) -> Op:
    """An op that exists only while compiling, and that is told its `dtype` and `shape`."""
    return Op(name, lambda *operands, dtype, shape, **attributes: Type(dtype, shape), _compiled_only)


COPY = Op("copy", lambda x, key: Type(x.dtype, x.shape), lambda xp, x, key: x.copy())
"""The same value, in a contiguous buffer of its own. Copies with different keys are different buffers."""


def checks_of(node: Node) -> list[Node]:
    return [need for need in node.needs if need.op is sizes.REQUIRE]


def widen_narrow_floats(outputs: Sequence[Node]) -> list[Node]:
    """Arithmetic on float16 and bfloat16 is done in float32 and rounded after each op, as numpy does it."""

    def rule(node: Node, original: Node) -> Node | None:
        if node.fixed or not node.inputs:
            return None
        if node.op is CAST:
            dtypes = {node.dtype, node.inputs[0].dtype}
            is_indirect = dtypes & _HALVES and FLOAT32 not in dtypes and node.inputs[0].dtype != FLOAT64
            return cast(cast(node.inputs[0], FLOAT32), node.dtype) if is_indirect else None
        computes = node.op in _COMBINING or (node.op.elementwise and node.op is not select)
        if not computes or node.inputs[-1].dtype not in _HALVES:
            return None
        return cast(node.op(*(cast(x, FLOAT32) for x in node.inputs), **node.attributes), node.dtype)

    return rewrite(outputs, rule)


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
    """Rewrite the nodes that the target will compile. Fixed ones are left to constant folding."""

    def rule(node: Node, original: Node) -> Node | None:
        if node.fixed or not supported(node):
            return None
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
