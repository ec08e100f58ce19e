"""A request's reductions, in core ops: those of a graph's nodes, and also masks and TopK."""

from collections.abc import Sequence

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.compositions import nonzero
from graphmill_engine.core.elementwise import cast, checked, equal, is_float, select
from graphmill_engine.core.indexing import gather, gather_along, one_hot
from graphmill_engine.core.movement import broadcast, drop_axes, expand_axes, positions, reshape
from graphmill_engine.core.node import BOOL, FLOAT32, INT32, Node
from graphmill_engine.core.reductions import argsort, identity_of, reduce
from graphmill_engine.core.sequences import Packing, per_row
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.graph.reductions import REQUEST_REDUCTIONS, reduce_tensor, select_axes
from graphmill_engine.runtime.request import Reduction
from graphmill_engine.support.errors import InputError, listing, suggestion

_FEW = 16


def check_reduction(reduction: Reduction) -> None:
    """What can be checked without a graph."""
    subject, op, k = f"Reduction {reduction.name!r}", reduction.op, reduction.k
    if op not in REQUEST_REDUCTIONS:
        hint = suggestion(str(op), REQUEST_REDUCTIONS)
        raise InputError(f"{subject}: Expected one of {listing(REQUEST_REDUCTIONS)}, but got {op!r:.80}.{hint}")
    if op != "TopK" and k is not None:
        raise InputError(f"{subject}: Only TopK takes 'k', but its op is {op}.")
    if op == "TopK" and (isinstance(k, bool) or not isinstance(k, int | np.integer) or not 1 <= k < 1 << 31):
        raise InputError(f"{subject}: TopK needs 'k', an integer from 1 to {(1 << 31) - 1}, but got {k!r:.40}.")


def keys_of(reduction: Reduction) -> list[str]:
    """Those that it has in a result."""
    return [reduction.name, f"{reduction.name}.indices"] if reduction.op == "TopK" else [reduction.name]


def reduced(tensor: Tensor, reduction: Reduction, axes: Sequence[int | str], mask: Tensor | None) -> list[Tensor]:
    """A tensor for each of the reduction's keys."""
    kept = None if mask is None else _kept_elements(mask, tensor)
    if reduction.k is not None:
        return _top(tensor, int(reduction.k), axes, kept)
    return [reduce_tensor(tensor, reduction.op, axes, reduction.keep_dimensions, kept)]


def _kept_elements(mask: Tensor, tensor: Tensor) -> Node:
    """Booleans of the tensor's rank, with size 1 on the axes that the mask lacks."""
    if mask.node.dtype.kind in "OSUT":
        raise InputError("Expected numbers as the mask, but got strings.")
    node, shape = nonzero(mask.node), tensor.node.shape
    if mask.sequence and not tensor.sequence:
        raise InputError("The mask has a sequence axis, but the value has none.")
    if mask.sequence and tensor.sequence and mask.sequence != tensor.sequence:
        same = equal(mask.sequence.packing.lengths, tensor.sequence.packing.lengths)
        node = checked(node, checks=sizes.require(same, "The mask has other sequence lengths than the value."))
    elif tensor.sequence and mask.batched and not mask.sequence:
        node = gather(node, tensor.sequence.packing.owners)
    elif tensor.batched and not mask.batched:
        node = expand_axes(node, [0])
    message = "The mask's axes must be the leading axes of the value, but their shapes are {} and {}."
    checks = sizes.require(node.rank <= len(shape), message, node.shape, shape)
    leading = [1 if size == 1 else wanted for size, wanted in zip(node.shape, shape, strict=False)]
    checks += sizes.require_equal(node.shape, leading, message, node.shape, shape)
    return reshape(checked(node, checks=checks), (*leading, *[1] * (len(shape) - node.rank)))


def _top(tensor: Tensor, k: int, axes: Sequence[int | str], kept: Node | None) -> list[Tensor]:
    static, batch, sequence = select_axes(tensor, axes)
    if (count := len(static) + batch + sequence) != 1:
        raise InputError(f"TopK works along one axis, but {list(axes)} stands for {count}. Give one, such as -1.")
    if batch and tensor.sequence:
        raise InputError("TopK cannot work along the batch axis of sequences.")
    if sequence and tensor.sequence:
        padded, kept = _padded(tensor.node, kept, tensor.sequence.packing, k)
        return [Tensor(node, batched=True) for node in _largest(padded, 1, k, kept)]
    if batch:
        return [Tensor(node) for node in _largest(tensor.node, 0, k, kept)]
    return [tensor.holding(node) for node in _largest(tensor.node, static[0], k, kept)]


def _padded(x: Node, kept: Node | None, packing: Packing, least: int) -> tuple[Node, Node]:
    """Packed rows as (batch, steps, ...), with at least so many steps, and which elements count."""
    longest = sizes.larger(reshape(reduce(packing.lengths, "max", [0]), ()), least)
    steps = positions((packing.batch, longest), 1)
    inside = steps < per_row(packing.lengths, 2)
    rows = select(inside, per_row(packing.starts, 2) + steps, 0)
    inside = reshape(inside, (*inside.shape, *[1] * (x.rank - 1)))
    return gather(x, rows), inside if kept is None else inside & gather(broadcast(kept, x.shape), rows)


def _largest(x: Node, axis: int, k: int, kept: Node | None) -> tuple[Node, Node]:
    """The values and their indices. Where fewer than `k` are kept, the rest have the index -1."""
    if x.dtype.kind in "cOSUT":
        raise InputError(f"TopK needs real numbers, but the value is {x.dtype}.")
    dtype, floating = x.dtype, is_float(x.dtype)
    x = cast(x, FLOAT32 if floating else INT32) if dtype.itemsize < 4 else x
    keys = -x if floating else ~x  # Inverting the bits reverses the order of integers without overflowing.
    if kept is None:
        indices = argsort(keys, axis, k)
        return cast(_picked(x, indices, axis, k), dtype), indices
    flags = broadcast(cast(kept, INT32), x.shape)
    if floating:
        indices = argsort(select(kept, keys, np.nan), axis, k)
    else:  # No integer sorts after all others, so those that are kept move to the front in a second, stable sort.
        order = argsort(keys, axis)
        indices = gather_along(order, argsort(-gather_along(flags, order, axis), axis, k), axis)
    found = _picked(flags, indices, axis, k) > 0
    lowest = 0 if dtype == BOOL else identity_of("max", dtype)
    return cast(select(found, _picked(x, indices, axis, k), lowest), dtype), select(found, indices, -1)


def _picked(x: Node, indices: Node, axis: int, k: int) -> Node:
    if k > _FEW:
        return gather_along(x, indices, axis)
    # Flat positions would hide from the proof for batching that each row stays by itself.
    chosen = select(one_hot(indices, x.shape[axis], axis + 1), expand_axes(x, [axis]), identity_of("max", x.dtype))
    return drop_axes(reduce(chosen, "max", [axis + 1]), [axis + 1])
