"""Ops that combine or order the elements along axes. Reduced axes stay, with size 1."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import cast, equal, is_float, select
from graphmill_engine.core.movement import broadcast, replace, reshape, slice_axis
from graphmill_engine.core.node import BOOL, INT64, Array, DType, Node, Op, Shape, Size, Type
from graphmill_engine.errors import ModelError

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


def _reduce(xp: Any, x: Array, kind: str, axes: tuple[int, ...]) -> Array:
    if not x.size:
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return xp.full(shape, identity_of(kind, x.dtype), x.dtype)
    if kind == "sum" and is_float(x.dtype):
        return xp.sum(x, axes, "float64", keepdims=True).astype(x.dtype)
    return getattr(xp, kind)(x, axes, keepdims=True).astype(x.dtype, copy=False)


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


REDUCE = Op("reduce", _infer_reduce, _reduce, _reduce_gradient)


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
    checks = sizes.require(sizes.at_least(x.shape[axis], 1), f"An empty axis has no arg{kind}.")
    return Type(INT64, replace(x.shape, axis, 1), checks)


argreduce = Op(
    "argreduce",
    _infer_argreduce,
    lambda xp, x, kind, axis: getattr(xp, "arg" + kind)(x, axis, keepdims=True).astype(INT64, copy=False),
)
"""`argreduce(x, kind="max" or "min", axis=)` is the index of the first extreme, or of the first NaN."""


def _infer_argsort(x: Node, axis: int, count: Size) -> Type:
    shape, size = replace(x.shape, axis, count), x.shape[axis]
    checks = sizes.require(sizes.at_least(size, count), "Cannot take the top {} of {} elements.", count, size)
    return Type(INT64, shape, sizes.require_shape((count,)) + checks)


def _argsort(xp: Any, x: Array, axis: int, count: int) -> Array:
    x, size = xp.moveaxis(x, axis, -1), x.shape[axis]
    if xp is not np or x.dtype.kind not in "fiu" or not 0 < 16 * count <= size:
        return xp.moveaxis(xp.argsort(x, -1, kind="stable")[..., :count].astype(INT64, copy=False), -1, axis)
    # Only what is not above a row's `count`-th value needs sorting.
    rows = x.reshape(-1, size)
    bounds = np.partition(rows, count - 1)[:, count - 1 : count]
    owners, places = np.divmod(np.flatnonzero(~(rows > bounds)), size)
    places = places[np.lexsort((rows[owners, places], owners))]
    chosen = places[owners.searchsorted(np.arange(len(rows)))[:, None] + np.arange(count)]
    return np.moveaxis(chosen.reshape(*x.shape[:-1], count), -1, axis)


ARGSORT = Op("argsort", _infer_argsort, _argsort)


def argsort(x: Node, axis: int, count: Size | None = None) -> Node:
    """Ascending and stable, with NaN last. With a `count`, only so many of the first."""
    return ARGSORT(x, axis=axis, count=x.shape[axis] if count is None else count)


def flip(x: Node, axis: int) -> Node:
    return slice_axis(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


cumulative_sum: Op = Op(
    "cumulative_sum",
    lambda x, axis: Type(x.dtype, x.shape),
    lambda xp, x, axis: xp.cumsum(x, axis, x.dtype),
    lambda node, g: [flip(cumulative_sum(flip(g, node["axis"]), axis=node["axis"]), node["axis"])],
)
