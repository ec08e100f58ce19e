"""What a value takes as an array: whether its shape can exist at all, and whose memory it uses."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from graphmill_engine.core.node import Node, Shape, Size, show_shape
from graphmill_engine.support.errors import InputError

_MOST_AXES = 64
_MOST_ELEMENTS = 2**60 - 1
"""numpy multiplies all the sizes but the zeros by an element's bytes, and the product must be below 2 ** 63."""
_VIEWS = ("broadcast", "checked", "slice", "transpose", "windows")


def check_shape(shape: Sequence[Size]) -> None:
    """Refuse a shape that no array can have. The memory limit misses those that are empty, and those of views."""
    if len(shape) > _MOST_AXES:
        raise InputError(f"Computing this takes an array with {len(shape)} axes, but the most is {_MOST_AXES}.")
    if math.prod(size for size in shape if isinstance(size, int) and size > 0) > _MOST_ELEMENTS:
        raise InputError(
            f"No array can have the shape {show_shape(shape)}: its sizes other than 0 multiply to 2^60 or more."
        )


def possible(shape: Shape) -> Shape:
    """A type rule's shape, checked now if it is empty: an op with so few elements may be computed as it is made."""
    if 0 in shape:
        check_shape(shape)
    return shape


def is_view(node: Node) -> bool:
    """Whether its array kernel needs no memory for the result."""
    if node.op.name != "reshape":
        return node.op.name in _VIEWS
    (source,) = node.inputs
    if [size for size in source.shape if size != 1] == [size for size in node.shape if size != 1]:
        return True
    return _unreshaped(source).op.name not in _VIEWS


def freed_after(last_uses: Mapping[Node, int], arrays: Sequence[Node]) -> defaultdict[int, list[Node]]:
    """For each step's number, the nodes whose memory is free after it: a view keeps its source alive.

    `last_uses` gives the last step that needs each node. `arrays` are those that array kernels compute, in order.
    """
    ends = dict(last_uses)
    for node in reversed(arrays):
        if is_view(node) or _unreshaped(node).op.name == "slice":
            ends[node.inputs[0]] = max(ends.get(node.inputs[0], 0), ends[node])
    freed = defaultdict(list)
    for node, end in ends.items():
        freed[end].append(node)
    return freed


def _unreshaped(node: Node) -> Node:
    while node.op.name in ("reshape", "checked"):
        node = node.inputs[0]
    return node
