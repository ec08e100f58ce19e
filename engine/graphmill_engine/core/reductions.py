"""Ops that combine or order the elements along axes. Reduced axes stay, with size 1."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.blocks import Block, block_size, blocks
from graphmill_engine.core.elementwise import cast, equal, is_float, select
from graphmill_engine.core.movement import broadcast, replace, reshape, slice_axis
from graphmill_engine.core.node import BOOL, FLOAT64, INT64, Array, DType, Node, Op, Shape, Size, Type, as_node
from graphmill_engine.core.sorting import ascending
from graphmill_engine.support.errors import ModelError

COMBINERS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
"""For each kind of reduction, the name of the elementwise op that joins two of its values."""


def identity_of(kind: str, dtype: DType) -> float | int | bool:
    """What a reduction gives over no elements."""
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if dtype == BOOL:
        return kind == "min"
    if is_float(dtype):
        return -np.inf if kind == "max" else np.inf
    return np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max


def _infer_reduce(x: Node, kind: str, axes: tuple[int, ...]) -> Type:
    if not all(0 <= axis < x.rank for axis in axes):
        raise ModelError(f"Cannot reduce the axes {list(axes)} of a value with {x.rank} axes.")
    return Type(x.dtype, tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))


def _pass_size(xp: Any) -> int:
    """The elements in a block that is only read."""
    return 32 * block_size(xp)


def reduce_array(xp: Any, x: Array, kind: str, axes: tuple[int, ...]) -> Array:
    """The kernel of `reduce`. `x` may be a broadcast or windows, with far more elements than memory."""
    if 0 < x.size <= block_size(xp):
        return _reduce_at_once(xp, x, kind, axes).astype(x.dtype, copy=False)
    shape = tuple([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    result = xp.full(shape, identity_of(kind, x.dtype), x.dtype)
    summed_as = FLOAT64 if kind == "sum" and is_float(x.dtype) else x.dtype
    combine = getattr(xp, COMBINERS[kind])

    def whole_along_axes(block: Block) -> Block:
        return tuple([slice(None) if axis in axes else span for axis, span in enumerate(block)])

    for kept in blocks(shape, block_size(xp)):
        part, totals = x[whole_along_axes(kept)], result[kept].astype(summed_as)
        for block in blocks(part.shape, _pass_size(xp)):
            place = whole_along_axes(block)
            totals[place] = combine(totals[place], _reduce_at_once(xp, part[block], kind, axes))
        result[kept] = totals
    return result


def _reduce_at_once(xp: Any, x: Array, kind: str, axes: tuple[int, ...]) -> Array:
    if kind == "sum" and is_float(x.dtype):
        return x.sum(axes, FLOAT64, keepdims=True)
    return getattr(x, kind)(axes, keepdims=True).astype(x.dtype, copy=False)


def _reduce_gradient(node: Node, g: Node) -> list[Node]:
    (x,) = node.inputs
    if node["kind"] == "sum":
        return [broadcast(g, x.shape)]
    if node["kind"] != "prod":
        return [select(equal(x, node), g, 0)]  # Every tied element gets it in full.
    zero = equal(x, 0)
    zeros = reduce(cast(zero, x.dtype), "sum", node["axes"])
    rest = reduce(select(zero, 1, x), "prod", node["axes"])
    return [g * select(zero, select(equal(zeros, 1), rest, 0), node / x)]


REDUCE = Op("reduce", _infer_reduce, reduce_array, _reduce_gradient)


def reduce(x: Node, kind: str, axes: Iterable[int]) -> Node:
    """The sum, prod, max or min. NaN propagates."""
    assert kind in ("sum", "prod", "max", "min")
    axes = sorted({axis for axis in axes if not (0 <= axis < x.rank and x.shape[axis] == 1)})
    return REDUCE(x, kind=kind, axes=axes) if axes else x


def sum_to(x: Node, shape: Shape) -> Node:
    """Undo broadcasting from `shape`."""
    if x.shape == shape:
        return x
    aligned = (1,) * (x.rank - len(shape)) + shape
    return reshape(reduce(x, "sum", [axis for axis, size in enumerate(aligned) if size == 1]), shape)


def _infer_argreduce(x: Node, kind: str, axis: int) -> Type:
    shape = replace(x.shape, axis, 1)
    if (possible := sizes.at_least(x.shape[axis], 1)) is not True:
        nothing_to_find = equal(as_node(sizes.product(shape)), 0)
        possible = nothing_to_find if possible is False else possible | nothing_to_find
    return Type(INT64, shape, sizes.require(possible, f"An empty axis has no arg{kind}."))


def _argreduce(xp: Any, x: Array, kind: str, axis: int) -> Array:
    find, size = getattr(xp, "arg" + kind), 4 * block_size(xp)  # numpy copies what it searches.
    if 0 < x.size <= size:
        return find(x, axis, keepdims=True).astype(INT64, copy=False)
    result = xp.empty(replace(x.shape, axis, 1), INT64)
    lines, found = xp.moveaxis(x, axis, -1), xp.moveaxis(result, axis, -1)
    for *block, span in blocks(lines.shape, size):
        chosen, places = lines[(*block, ...)], found[(*block, ...)]
        best = find(chosen[..., span], -1, keepdims=True) + span.start
        # A line that is cut into several blocks is alone in them. Of equals, the earlier stays.
        if not span.start or find(xp.stack([chosen[..., at.item()] for at in (places, best)])):
            places[...] = best
    return result


argreduce = Op("argreduce", _infer_argreduce, _argreduce)
"""`argreduce(x, kind="max" or "min", axis=)` is the index of the first extreme, or of the first NaN."""


def _infer_argsort(x: Node, axis: int, count: Size) -> Type:
    shape, size = replace(x.shape, axis, count), x.shape[axis]
    checks = sizes.require(sizes.at_least(size, count), "Cannot take the top {} of {} elements.", count, size)
    return Type(INT64, shape, sizes.require_shape((count,)) + checks)


def _argsort(xp: Any, x: Array, axis: int, count: int) -> Array:
    return xp.moveaxis(ascending(xp.moveaxis(x, axis, -1), count, xp), -1, axis)


ARGSORT = Op("argsort", _infer_argsort, _argsort)


def argsort(x: Node, axis: int, count: Size | None = None) -> Node:
    """Ascending and stable, with NaN last. With a `count`, only so many of the first."""
    return ARGSORT(x, axis=axis, count=x.shape[axis] if count is None else count)


def flip(x: Node, axis: int) -> Node:
    return slice_axis(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


cumulative_sum: Op = Op(
    "cumulative_sum",
    lambda x, axis: Type(x.dtype, x.shape),
    lambda xp, x, axis: xp.cumsum(x, axis, x.dtype) if x.size else x,
    lambda node, g: [flip(cumulative_sum(flip(g, node["axis"]), axis=node["axis"]), node["axis"])],
)
