"""Computing only the last position of a value, such as the logits after a prompt."""

from collections.abc import Container
from functools import cache

from graphmill_engine.core.elementwise import checked
from graphmill_engine.core.movement import RESHAPE, replace, reshape, slice_axis
from graphmill_engine.core.node import Node, made_for
from graphmill_engine.core.products import matmul
from graphmill_engine.core.reductions import REDUCE

_DEEPEST = 100
"""Enough for a model's head and the end of its last layer, and it bounds the recursion."""


def last_position(value: Node, axis: int, computed_anyway: Container[Node]) -> Node:
    """The last slice along an axis, taken before the ops that treat each position by itself rather than after them."""

    @cache
    def last(node: Node, axis: int, depth: int) -> Node:
        if axis < 0 or node.shape[axis] == 1:
            return node
        found = None if depth == _DEEPEST or node in computed_anyway else from_operands(node, axis, depth + 1)
        return slice_axis(node, axis, node.shape[axis] - 1, 1) if found is None else found

    def from_operands(node: Node, axis: int, depth: int) -> Node | None:
        with made_for(node.origin):
            if node.op.elementwise or node.op is checked or (node.op is REDUCE and axis not in node["axes"]):
                return node.op(*(last(x, axis - node.rank + x.rank, depth) for x in node.inputs), **node.attributes)
            if node.op is matmul and node.inputs[1].rank == 2 and axis == node.rank - 2:
                return matmul(last(node.inputs[0], axis, depth), node.inputs[1], **node.attributes)
            if node.op is RESHAPE and set(node.shape[:axis]) <= {1}:
                (source,) = node.inputs
                leading = next((at for at, size in enumerate(source.shape) if size != 1), None)
                if leading is not None and source.shape[leading] == node.shape[axis]:
                    return reshape(last(source, leading, depth), replace(node.shape, axis, 1))
        return None

    return last(value, axis, 0)
