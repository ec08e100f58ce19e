"""Ops whose inputs choose the elements."""

import numpy as np

from graphmill_engine.core import indexing as core
from graphmill_engine.core import sizes
from graphmill_engine.core.blocks import block_size, blocks
from graphmill_engine.core.calls import host, host_call, result
from graphmill_engine.core.compositions import nonzero
from graphmill_engine.core.elementwise import cast, checked, is_float, select
from graphmill_engine.core.movement import broadcast, drop_axes, full, pad_axis, positions, replace, reshape, slice_axis
from graphmill_engine.core.node import BOOL, FLOAT64, INT64, Array, Node, Shape, Size, as_node, constant
from graphmill_engine.core.reductions import argreduce, argsort, reduce
from graphmill_engine.core.sequences import per_row
from graphmill_engine.formats.onnx.ops.distinct import find_distinct
from graphmill_engine.formats.onnx.registry import choose, one_of, op, widened
from graphmill_engine.formats.onnx.scope import Scope
from graphmill_engine.formats.onnx.shapes import all_never_negative, axis_in, size_of, wrapped
from graphmill_engine.support.budget import reserve
from graphmill_engine.support.errors import ModelError

_COMBINE = {"none": "replace", "add": "add", "mean": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def flat(x: Node) -> Node:
    return reshape(x, (sizes.product(x.shape),))


def _from_start(indices: Node, size: Size) -> Node:
    indices = cast(indices, INT64)
    return indices if all_never_negative(indices) else select(indices < 0, indices + as_node(size), indices)


def everywhere(condition: Node) -> Node:
    return reshape(reduce(condition, "min", range(condition.rank)), ())


def _inside(indices: Node, size: Size) -> Node:
    """Indices from the start, checked. Once they are flattened, a bad one could pass for a good one."""
    indices = _from_start(indices, size)
    valid = everywhere((indices >= 0) & (indices < as_node(size)))
    return checked(indices, checks=sizes.require(valid, "An index lies outside its axis of {} elements.", size))


def _scatter(table: Node, rows: Node, updates: Node, reduction: str) -> Node:
    combine = choose(_COMBINE, reduction, "reduction")
    if reduction != "mean":
        return core.scatter(table, rows, updates, 0, combine)
    # Each term is divided first, so that no sum overflows. An integer's remainders are summed apart.
    wide = FLOAT64 if is_float(table.dtype) else np.dtype(table.dtype.kind + "8")
    counts = core.scatter(full(table.shape[:1], 1, wide), rows, full(rows.shape, 1, wide))
    counts = per_row(counts, table.rank)
    base, terms, shares = cast(table, wide), cast(updates, wide), core.gather(counts, rows)
    if is_float(wide):
        return cast(core.scatter(base / counts, rows, terms / shares), table.dtype)
    left = core.scatter(base % counts, rows, terms % shares)
    return cast(core.scatter(base // counts, rows, terms // shares) + left // counts, table.dtype)


@op("Gather")
def gather(x: Node, indices: Node, *, axis: int) -> Node:
    axis = axis_in(axis, x.rank)
    if indices.is_constant and not indices.shape:
        return drop_axes(slice_axis(x, axis, wrapped(int(indices.value), x.shape[axis]), 1), [axis])
    return core.gather(x, _from_start(indices, x.shape[axis]), axis)


def _element_places(shape: Shape, indices: Node, axis: int) -> Node:
    axis = axis_in(axis, len(shape))
    message = "Indices of shape {} do not fit data of shape {}."
    checks = sizes.require(indices.rank == len(shape), message, indices.shape, shape)
    for other, size in enumerate(shape):
        if other != axis:
            checks += sizes.require(sizes.at_least(size, indices.shape[other]), message, indices.shape, shape)
    return core.flat_positions(shape, checked(_inside(indices, shape[axis]), checks=checks), axis)


@op("GatherElements")
def gather_elements(x: Node, indices: Node, *, axis: int) -> Node:
    return core.gather(flat(x), _element_places(x.shape, indices, axis))


@op("ScatterElements", "Scatter")
def scatter_elements(x: Node, indices: Node, updates: Node, *, axis: int, reduction: str = "none") -> Node:
    places = _element_places(x.shape, indices, axis)
    return reshape(_scatter(flat(x), places, updates, reduction), x.shape)


def _as_rows(x: Node, indices: Node, batch_axes: int) -> tuple[Node, Node]:
    """`x` with the axes that tuples of indices address as one, and those tuples as indices into it."""
    *shape, depth = indices.shape
    if not isinstance(depth, int) or not 0 <= batch_axes <= min(len(shape), x.rank - depth):
        raise ModelError(f"The indices' last axis must have a fixed size of at most {x.rank - batch_axes}.")
    rows, checks = constant(0, INT64), list[Node]()
    for axis in range(batch_axes):
        message = "The batch axes of {} and {} differ."
        size = sizes.unify(x.shape[axis], shape[axis], checks, message, x.shape, indices.shape)
        rows = rows * as_node(size) + positions(shape, axis)
    for part, size in enumerate(x.shape[batch_axes : batch_axes + depth]):
        rows = rows * as_node(size) + _inside(reshape(slice_axis(indices, len(shape), part, 1), shape), size)
    merged = batch_axes + depth
    table = reshape(x, (sizes.product(x.shape[:merged]), *x.shape[merged:]))
    return table, checked(broadcast(rows, shape), checks=checks)


@op("GatherND")
def gather_slices(x: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    return core.gather(*_as_rows(x, indices, batch_dims))


@op("ScatterND")
def scatter_slices(x: Node, indices: Node, updates: Node, *, reduction: str = "none") -> Node:
    return reshape(_scatter(*_as_rows(x, indices, 0), updates, reduction), x.shape)


@op("TensorScatter")
def update_cache(cache: Node, update: Node, starts: Node | None = None, *, axis: int, mode: str) -> Node:
    one_of(("linear", "circular"), mode, "mode")
    axis = axis_in(axis, cache.rank)
    shape = (*cache.shape[:axis], update.shape[axis])
    places = positions(shape, axis)
    if starts is not None:
        places = places + reshape(cast(starts, INT64), replace((1,) * len(shape), 0, shape[0]))
    if mode == "circular":
        places = places % as_node(cache.shape[axis])
    rows = _element_places(cache.shape[: axis + 1], broadcast(places, shape), axis)
    table = reshape(cache, (sizes.product(cache.shape[: axis + 1]), *cache.shape[axis + 1 :]))
    return reshape(core.scatter(table, rows, update, 0, "replace"), cache.shape)


@op("OneHot")
def one_hot(indices: Node, depth: Node, values: Node, *, axis: int) -> Node:
    size = size_of(depth, "depth")
    values = reshape(values, (2,))
    off, on = (reshape(slice_axis(values, 0, index, 1), ()) for index in (0, 1))
    return select(core.one_hot(_from_start(indices, size), size, axis_in(axis, indices.rank + 1)), on, off)


@op("Hardmax")
def hardmax(x: Node, *, axis: int, scope: Scope) -> Node:
    axis = axis_in(axis, x.rank)
    rows = x if scope.opset >= 13 else reshape(x, (*x.shape[:axis], sizes.product(x.shape[axis:])))
    never_empty = pad_axis(widened(rows), axis, 0, sizes.larger(1 - rows.shape[axis], 0))
    best = drop_axes(argreduce(never_empty, kind="max", axis=axis), [axis])
    return reshape(cast(core.one_hot(best, rows.shape[axis], axis), x.dtype), x.shape)


@op("TopK")
def top(x: Node, k: Node | int, *, axis: int, largest: int = 1, sorted: int = 1) -> list[Node]:
    axis, keys = axis_in(axis, x.rank), widened(x)
    if largest:
        keys = -keys if is_float(x.dtype) else ~keys
    indices = argsort(keys, axis, size_of(k, "K"))
    return [core.gather_along(x, indices, axis), indices]


@op("ReverseSequence")
def reverse_sequences(x: Node, lengths: Node, *, batch_axis: int, time_axis: int) -> Node:
    one_of([(0, 1), (1, 0)], (batch_axis, time_axis), "batch_axis and time_axis")
    shape = x.shape[:2]
    lengths = reshape(cast(lengths, INT64), replace((1, 1), batch_axis, shape[batch_axis]))
    step = positions(shape, time_axis)
    rows = _element_places(shape, select(step < lengths, lengths - 1 - step, step), time_axis)
    return core.gather(reshape(x, (sizes.product(shape), *x.shape[2:])), rows)


def _places_of_true(mask: Array) -> Array:
    """(axes, places), in row-major order."""
    count = sum(np.count_nonzero(mask[block]) for block in blocks(mask.shape, 32 * block_size()))
    reserve(mask.ndim * int(count) * INT64.itemsize, "the places of the elements that are not zero")
    places, done = np.empty((mask.ndim, count), INT64), 0
    for block in blocks(mask.shape, block_size() * 4 // mask.ndim) if places.size else ():
        found = np.nonzero(mask[block])
        for row, positions_in_block, span in zip(places, found, block, strict=True):
            np.add(positions_in_block, span.start, out=row[done : done + len(found[0])])
        done += len(found[0])
    return places


@op("NonZero")
def nonzero_places(x: Node) -> Node:
    return host(_places_of_true, INT64, (x.rank, None), nonzero(widened(x)))


@op("Compress")
def compress(x: Node, condition: Node, *, axis: int | None = None) -> Node:
    chosen = flat(host(_places_of_true, INT64, (1, None), flat(cast(condition, BOOL))))
    return core.gather(flat(x), chosen) if axis is None else core.gather(x, chosen, axis_in(axis, x.rank))


@op("Unique")
def unique(x: Node, *, sorted: int, axis: int | None = None) -> list[Node]:
    x, axis = (flat(x), 0) if axis is None else (x, axis_in(axis, x.rank))
    call = host_call(find_distinct, widened(x), axis=axis, by_value=bool(sorted))
    first = result(call, 0, INT64, (None,))
    inverse, counts = result(call, 1, INT64, (x.shape[axis],)), result(call, 2, INT64, first.shape)
    return [core.gather(x, first, axis), first, inverse, counts]
