"""Moving transposes towards the outputs, where neighbours cancel.

A convolution is channels-last between two transposes. Once the one after it has sunk through the normalisation,
activation, pooling and residual sum, it meets the one before the next convolution, and the whole network runs
channels-last.
"""

from collections.abc import Sequence
from typing import Any

from graphmill_engine.core.elementwise import checked
from graphmill_engine.core.movement import (
    CONCATENATE,
    PAD,
    RESHAPE,
    SLICE,
    TRANSPOSE,
    inverse_order,
    reshape,
    transpose,
    windows,
)
from graphmill_engine.core.node import Node
from graphmill_engine.core.reductions import REDUCE, argreduce, reduce
from graphmill_engine.core.walk import rewrite

_PER_AXIS = ("before", "after", "starts", "steps", "shape")


def _without_ones(shape: Sequence[Any]) -> list[Any]:
    return [size for size in shape if size != 1]


def _undo(node: Node, order: Sequence[int]) -> Node:
    """What gives the node, once broadcast to that rank, when it is transposed by `order`."""
    return transpose(reshape(node, (1,) * (len(order) - node.rank) + node.shape), inverse_order(order))


def _through_reshape(node: Node) -> Node | None:
    """A reshape that only adds or drops dimensions of 1."""
    (moved,) = node.inputs
    if _without_ones(node.shape) != _without_ones(moved.shape):
        return None
    sources = [axis for axis, size in zip(moved["order"], moved.shape, strict=True) if size != 1]
    if sources == sorted(sources):
        return reshape(moved.inputs[0], node.shape)
    # Dimensions of 1 stay where they are, and the others change places as before.
    places = [axis for axis, size in enumerate(node.shape) if size != 1]
    taken = dict(zip(places, (places[sorted(sources).index(axis)] for axis in sources), strict=True))
    order = [taken.get(axis, axis) for axis in range(node.rank)]
    return transpose(reshape(moved.inputs[0], [node.shape[axis] for axis in inverse_order(order)]), order)


def _sink(node: Node, original: Node) -> Node | None:
    moved = [x for x in node.inputs if x.op is TRANSPOSE and not x.fixed]
    if node.op is RESHAPE:
        return _through_reshape(node) if moved else None
    if node.op is not windows:
        moved = [x for x in moved if x.rank == node.rank]
    if not moved:
        return _before_reshape(node)
    largest = max(moved, key=lambda x: len(_without_ones(x.shape)))
    order, first = largest["order"], node.inputs[0]
    if node.op.elementwise or node.op is checked:
        if len(_without_ones(largest.shape)) < len(_without_ones(node.shape)):
            return None
        return transpose(node.op(*(_undo(x, order) for x in node.inputs), **node.attributes), order)
    if node.op in (PAD, SLICE):
        back = inverse_order(order)
        attributes = {
            name: [value[axis] for axis in back] if name in _PER_AXIS else value
            for name, value in node.attributes.items()
        }
        return transpose(node.op(first.inputs[0], **attributes), order)
    if node.op in (CONCATENATE, argreduce):
        attributes = {**node.attributes, "axis": order[node["axis"]]}
        return transpose(node.op(*(_undo(x, order) for x in node.inputs), **attributes), order)
    if node.op is REDUCE:
        return transpose(reduce(first.inputs[0], node["kind"], [order[axis] for axis in node["axes"]]), order)
    if node.op is windows:
        inner = windows(first.inputs[0], **{**node.attributes, "axes": [order[axis] for axis in node["axes"]]})
        return transpose(inner, (*order, *range(first.rank, node.rank)))
    return None


def _before_reshape(node: Node) -> Node | None:
    """Scale a value before it is reshaped, so that the scaling can join the kernel that makes it."""
    large = [x for x in node.inputs if _without_ones(x.shape)]
    if not node.op.elementwise or node.fixed or len(large) != 1 or large[0].op is not RESHAPE:
        return None
    operands = [x.inputs[0] if x is large[0] else reshape(x, ()) for x in node.inputs]
    inner = node.op(*operands, **node.attributes)
    sunk = _sink(inner, inner) if large[0].inputs[0].op is TRANSPOSE else None
    return reshape(inner if sunk is None else sunk, node.shape)


def sink_transposes(outputs: Sequence[Node]) -> list[Node]:
    return rewrite(outputs, _sink)
