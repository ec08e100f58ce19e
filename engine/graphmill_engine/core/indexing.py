"""Ops whose operands choose the elements. Indices are int64, and one outside its axis is an error."""

from typing import Any

from graphmill_engine.core import sizes
from graphmill_engine.core.blocks import Block, block_size, blocks, spans
from graphmill_engine.core.elementwise import equal, select
from graphmill_engine.core.footprint import possible
from graphmill_engine.core.movement import broadcast, drop_axes, expand_axes, full, positions, replace, reshape
from graphmill_engine.core.node import INT64, Array, Node, Op, Shape, Size, Type, as_node
from graphmill_engine.core.reductions import reduce
from graphmill_engine.support.errors import InputError, ModelError

EMPTY_AXIS = "Cannot index an empty axis."


def index_error(index: int, size: int) -> InputError:
    return InputError(f"Expected an index from 0 to {size - 1}, but got {index}.")


def _check_indices(xp: Any, indices: Array, size: int) -> None:
    for block in blocks(indices.shape, block_size(xp)):
        for index in int(indices[block].min()), int(indices[block].max()):
            if not 0 <= index < size:
                raise index_error(index, size)


def _infer_gather(x: Node, indices: Node, axis: int) -> Type:
    if indices.dtype != INT64 or not 0 <= axis < x.rank:
        raise ModelError(f"Cannot index axis {axis} of {x.rank} with {indices.dtype} values.")
    # Compiled code replaces a bad index with 0 while it reports it, so there must be an element 0.
    checks: tuple[Node, ...] = ()
    if not sizes.known_at_least(x.shape[axis], 1) and x.shape[axis] != sizes.product(indices.shape):
        empty = as_node(x.shape[axis]) < 1
        checks = sizes.require(~(empty & (as_node(sizes.product(indices.shape)) > 0)), EMPTY_AXIS)
    return Type(x.dtype, possible((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])), checks)


def _gather(xp: Any, x: Array, indices: Array, axis: int) -> Array:
    _check_indices(xp, indices, x.shape[axis])
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    # `take` first copies an operand that is not contiguous, and a broadcast may be vast.
    if 0 not in shape and x.flags.c_contiguous and indices.flags.c_contiguous:
        return xp.take(x, indices, axis)
    result = xp.empty(shape, x.dtype)
    for block in blocks(shape, block_size(xp)):
        result[block] = x[_places(block, indices, axis)]
    return result


def _places(block: Block, indices: Array, axis: int) -> tuple[Any, ...]:
    """Where a block of a gather's result comes from."""
    after = axis + indices.ndim
    return (*block[:axis], indices[block[axis:after]], *block[after:])


def _gather_gradient(node: Node, g: Node) -> tuple[Node, None]:
    x, indices = node.inputs
    return scatter(full(x.shape, 0, x.dtype), indices, g, node["axis"]), None


def _simplify_gather(x: Node, indices: Node, axis: int) -> Node | None:
    """What was just put in these places."""
    placed = x.op is SCATTER and x["distinct"] and x["combine"] == "replace"
    return x.inputs[2] if placed and x.inputs[1] is indices and x["axis"] == axis else None


GATHER = Op("gather", _infer_gather, _gather, _gather_gradient, _simplify_gather)


def gather(x: Node, indices: Node, axis: int = 0) -> Node:
    """As numpy's `take`: the axes of `indices` replace `axis`."""
    return GATHER(x, indices, axis=axis)


def _infer_scatter(base: Node, indices: Node, updates: Node, axis: int, combine: str, distinct: bool) -> Type:
    _, expected, indexable = _infer_gather(base, indices, axis)
    message = "Expected updates of shape {}, but got {}."
    checks = [*indexable, *sizes.require(len(expected) == updates.rank, message, expected, updates.shape)]
    for size, other in zip(expected, updates.shape, strict=True):
        sizes.unify(size, other, checks, message, expected, updates.shape)
    if updates.dtype != base.dtype:
        raise ModelError(f"Expected updates of type {base.dtype}, but got {updates.dtype}.")
    return Type(base.dtype, base.shape, tuple(checks))


def _scatter(xp: Any, base: Array, indices: Array, updates: Array, axis: int, combine: str, distinct: bool) -> Array:
    _check_indices(xp, indices, base.shape[axis])
    result = base.copy()
    for block in blocks(updates.shape, block_size(xp)):
        if combine == "replace":
            result[_places(block, indices, axis)] = updates[block]
        else:
            getattr(xp, combine).at(result, _places(block, indices, axis), updates[block])
    return result


def _scatter_gradient(node: Node, g: Node) -> tuple[Node, None, Node]:
    base, indices, updates = node.inputs
    axis, combine = node["axis"], node["combine"]
    picked = gather(g, indices, axis)
    if combine == "add":
        return g, None, picked
    if combine == "replace":
        return scatter(g, indices, full(updates.shape, 0, g.dtype), axis, "replace"), None, picked
    result = gather(node, indices, axis)
    if combine == "multiply":
        others = scatter(full(base.shape, 1, g.dtype), indices, updates, axis, "multiply")
        return g * others, None, select(equal(updates, 0), 0, picked * result / updates)
    return select(equal(base, node), g, 0), None, select(equal(updates, result), picked, 0)


SCATTER = Op("scatter", _infer_scatter, _scatter, _scatter_gradient)


def scatter(
    base: Node, indices: Node, updates: Node, axis: int = 0, combine: str = "add", *, distinct: bool = False
) -> Node:
    """`base`, with `updates` combined into the places that `gather` would read.

    `combine` is add, multiply, maximum, minimum or replace. `distinct` promises that no index comes twice.
    """
    assert combine in ("add", "multiply", "maximum", "minimum", "replace")
    return SCATTER(base, indices, updates, axis=axis, combine=combine, distinct=distinct)


def _densify(xp: Any, rows: Array, columns: Array, values: Array, shape: tuple[int, int]) -> Array:
    _check_indices(xp, rows, shape[0])
    _check_indices(xp, columns, shape[1])
    dense = xp.zeros(shape, values.dtype)
    for span in spans(len(values), block_size(xp)):
        xp.add.at(dense, (rows[span], columns[span]), values[span])
    return dense


densify = Op("densify", lambda rows, columns, values, shape: Type(values.dtype, shape), _densify)
"""`densify(rows, columns, values, shape=)` is a sparse matrix. The optimiser turns its products into row lookups."""


def flat_positions(shape: Shape, indices: Node, axis: int) -> Node:
    """Row-major positions in an array of `shape`: `indices` along `axis`, and each index's own place elsewhere.

    The caller makes sure that the indices lie inside that axis, and that their other axes fit.
    """
    flat = indices * sizes.product(shape[axis + 1 :])
    for other, size in enumerate(indices.shape):
        if other != axis and size != 1:
            flat = flat + positions(indices.shape, other) * sizes.product(shape[other + 1 :])
    return flat


def gather_along(x: Node, indices: Node, axis: int) -> Node:
    """As numpy's `take_along_axis`, for indices known to lie inside the axis."""
    indices = broadcast(indices, replace(x.shape, axis, indices.shape[axis]))
    if x.loops or indices.loops:  # A loop's body sees only some of the rows, so it cannot use flat positions.
        chosen = select(one_hot(indices, x.shape[axis], axis + 1), expand_axes(x, [axis]), 0)
        return drop_axes(reduce(chosen, "sum", [axis + 1]), [axis + 1])
    return gather(reshape(x, (sizes.product(x.shape),)), flat_positions(x.shape, indices, axis))


def one_hot(indices: Node, size: Size, axis: int) -> Node:
    """A boolean mask with a new `axis` of this size. An index outside it marks nothing."""
    shape = (*indices.shape[:axis], 1, *indices.shape[axis:])
    return equal(reshape(indices, shape), positions(replace(shape, axis, size), axis))
