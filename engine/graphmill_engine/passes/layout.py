"""Moving transposes towards the outputs, where neighbours cancel.

A convolution is channels-last between two transposes. Once the one after it has sunk through the normalisation,
activation, pooling and residual sum, it meets the one before the next convolution, and the whole network runs
channels-last.
"""

from collections.abc import Sequence
from typing import Any

from graphmill_engine.core.elementwise import checked
from graphmill_engine.core.movement import (
    BROADCAST,
    CONCATENATE,
    PAD,
    RESHAPE,
    SLICE,
    TRANSPOSE,
    broadcast,
    inverse_order,
    reshape,
    transpose,
    windows,
)
from graphmill_engine.core.node import Node, Shape
from graphmill_engine.core.reductions import REDUCE, argreduce, reduce
from graphmill_engine.core.sizes import exact_quotient, product
from graphmill_engine.core.walk import rewrite

_PER_AXIS = ("before", "after", "starts", "steps", "shape")


def _without_ones(shape: Sequence[Any]) -> list[Any]:
    return [size for size in shape if size != 1]


def _undo(node: Node, order: Sequence[int]) -> Node:
    """What gives the node, once broadcast to that rank, when it is transposed by `order`."""
    if not _without_ones(node.shape) and (not node.shape or node.is_constant):
        return node
    return transpose(reshape(node, (1,) * (len(order) - node.rank) + node.shape), inverse_order(order))


def _through_reshape(node: Node) -> Node | None:
    """First, a reshape that only adds or drops dimensions of 1."""
    (moved,) = node.inputs
    if _without_ones(node.shape) != _without_ones(moved.shape):
        return _through_regrouping(node)
    sources = [axis for axis, size in zip(moved["order"], moved.shape, strict=True) if size != 1]
    if sources == sorted(sources):
        return reshape(moved.inputs[0], node.shape)
    # Dimensions of 1 stay where they are, and the others change places as before.
    places = [axis for axis, size in enumerate(node.shape) if size != 1]
    taken = dict(zip(places, (places[sorted(sources).index(axis)] for axis in sources), strict=True))
    order = [taken.get(axis, axis) for axis in range(node.rank)]
    return transpose(reshape(moved.inputs[0], [node.shape[axis] for axis in inverse_order(order)]), order)


def _matching_runs(first: Shape, second: Shape) -> list[tuple[list[int], list[int]]] | None:
    """The shortest runs of axes, in two shapes of one size, that hold the same number of elements."""
    runs: list[tuple[list[int], list[int]]] = []
    left, right = ([axis for axis, size in enumerate(shape) if size != 1][::-1] for shape in (first, second))
    while left and right:
        old, new = [left.pop()], [right.pop()]
        while (held := product(first[axis] for axis in old)) != (wanted := product(second[axis] for axis in new)):
            shorter, rest = (old, left) if exact_quotient(wanted, held) is not None else (new, right)
            if not rest:
                return None
            shorter.append(rest.pop())
        runs.append((old, new))
    return None if left or right else runs


def _through_regrouping(node: Node) -> Node | None:
    """A reshape that splits axes, or merges those that are neighbours in memory too, as a channel shuffle does."""
    (moved,) = node.inputs
    (x,), order = moved.inputs, moved["order"]
    if 0 in x.shape or product(x.shape) != product(node.shape) or not (runs := _matching_runs(moved.shape, node.shape)):
        return None
    in_memory = sorted(runs, key=lambda run: order[run[0][0]])
    sources = [order[axis] for old, _ in in_memory for axis in old]
    if in_memory == runs or sorted(sources) != [axis for old, _ in in_memory for axis in sorted(order[n] for n in old)]:
        return None
    regrouped = transpose(x, _placed(sources, x.rank))
    targets = _placed([axis for _, new in in_memory for axis in new], node.rank)
    return transpose(reshape(regrouped, [node.shape[axis] for axis in targets]), inverse_order(targets))


def _placed(axes: Sequence[int], rank: int) -> list[int]:
    """An order of all the axes, in which those that are not listed stay where they are."""
    listed = iter(axes)
    return [next(listed) if axis in axes else axis for axis in range(rank)]


def _sink(node: Node, original: Node) -> Node | None:
    moved = [x for x in node.inputs if x.op is TRANSPOSE and not x.fixed]
    if node.op.elementwise and (narrow := _before_broadcast(node)) is not None:
        return narrow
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
        inner = node.op(*(_undo(x, order) for x in node.inputs), **node.attributes)
        scaled_early = _before_reshape(inner)
        return transpose(inner if scaled_early is None else scaled_early, order)
    if node.op in (PAD, SLICE):
        back = inverse_order(order)
        attributes = {
            name: [value[axis] for axis in back] if name in _PER_AXIS else value
            for name, value in node.attributes.items()
        }
        return transpose(node.op(first.inputs[0], **attributes), order)
    if node.op is CONCATENATE and order[-1] == node.rank - 1 and len(moved) < len(node.inputs):
        return None  # Joining copies whole rows in any order for free, and a cache stays as its caller holds it.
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


def _before_broadcast(node: Node) -> Node | None:
    """Work on a value before it is repeated, as a transformer's mask of padding is for every query."""
    large = [x for x in node.inputs if _without_ones(x.shape)]
    if not large or any(x.op is not BROADCAST or x.shape != node.shape for x in large):
        return None
    if len({x.inputs[0].shape for x in large}) > 1:
        return None
    operands = [x.inputs[0] if x in large else reshape(x, ()) for x in node.inputs]
    return broadcast(node.op(*operands, **node.attributes), node.shape)


def sink_transposes(outputs: Sequence[Node]) -> list[Node]:
    return rewrite(outputs, _sink)
