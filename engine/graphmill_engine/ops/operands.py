"""CNTK's rules for combining operands: data types, dynamic axes and broadcasting."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.elementwise import CAST, cast, checked, equal, is_float
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import broadcast, reshape
from graphmill_engine.core.node import FLOAT32, INT64, Node, Shape, show_shape
from graphmill_engine.core.sequences import Packing
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.ops.declarations import Call
from graphmill_engine.support.errors import ModelError, UnsupportedError


def matching(*tensors: Tensor) -> list[Tensor]:
    """The tensors in one float type: the widest, except that constants follow float16 data."""
    if len({tensor.node.dtype for tensor in tensors}) == 1 and is_float(tensors[0].node.dtype):
        return list(tensors)
    floats = [tensor.node for tensor in tensors if is_float(tensor.node.dtype)]
    dtype = max((node.dtype for node in floats), key=lambda dtype: dtype.itemsize, default=FLOAT32)
    if {node.dtype for node in floats if not node.fixed} == {np.dtype(np.float16)}:
        dtype = np.dtype(np.float16)
    return [tensor.holding(cast(tensor.node, dtype)) for tensor in tensors]


def floating(x: Tensor) -> Node:
    return matching(x)[0].node


def widened(x: Tensor) -> Node:
    """In at least float32: float16 overflows in a count or a sum long before its mean does."""
    node = floating(x)
    return cast(node, FLOAT32) if node.dtype.itemsize < FLOAT32.itemsize else node


def as_indices(x: Node) -> Node:
    """CNTK keeps indices in floats. Going back to their source keeps the large ones exact."""
    return x.inputs[0] if x.op is CAST and x.inputs[0].dtype == INT64 else cast(x, INT64)


def static_axis(x: Tensor, axis: int) -> int:
    """The node's axis for an axis of the sample."""
    rank = len(x.sample_shape)
    if not -rank <= axis < rank:
        raise ModelError(f"There is no axis {axis} in a sample of shape {show_shape(x.sample_shape)}.")
    return axis % rank + x.batched


def axes_of(call: Call) -> tuple[Any, ...]:
    """The axes of an op that takes either `axis` or `axisVec`."""
    if call["axis"] is None:
        return call["axisVec"] or ()
    if call["axisVec"] is not None:
        raise ModelError("Expected one of the attributes 'axis' and 'axisVec', but got both.")
    return (call["axis"],)


def sample_axes(x: Tensor) -> range:
    return range(x.batched, x.node.rank)


def reshape_samples(x: Tensor, shape: Shape) -> Node:
    return reshape(x.node, (*x.node.shape[: x.batched], *shape))


def as_rows(x: Tensor) -> Node:
    """With an axis of rows even if there are no dynamic axes: then there is one row."""
    return x.node if x.batched else reshape(x.node, (1, *x.node.shape))


def from_rows(like: Tensor, rows: Node) -> Tensor:
    return like.holding(rows if like.batched else reshape(rows, rows.shape[1:]))


def flat_rows(x: Tensor) -> Node:
    """A matrix with a row for each sample."""
    return reshape(x.node, (x.node.shape[0] if x.batched else 1, sizes.product(x.sample_shape)))


def packing_of(x: Tensor, what: str = "operand") -> Packing:
    if x.sequence is None:
        axes = "only the batch axis" if x.batched else "no dynamic axes"
        raise ModelError(f"Expected its {what} to have a sequence axis, but it has {axes}.")
    return x.sequence.packing


def require_static(x: Tensor, what: str) -> Node:
    if x.batched:
        raise ModelError(f"Expected its {what} to have no dynamic axes, but got {list(x.dynamic_axes)}.")
    return x.node


def outside_loops(*tensors: Tensor) -> None:
    """For an op that looks across samples, which one step of a recurrence cannot."""
    if any(tensor.node.loops for tensor in tensors):
        raise UnsupportedError("It works across steps or across the batch, so it cannot be inside a recurrence.")


def widest(tensors: Sequence[Tensor]) -> Tensor:
    """The one whose dynamic axes the others take."""
    return max(tensors, key=lambda tensor: (bool(tensor.node.loops), len(tensor.dynamic_axes)))


def along(x: Tensor, like: Tensor) -> Tensor:
    """`x` with a row for each of `like`'s, unless it has no dynamic axes."""
    if not x.batched or x.sequence == like.sequence:
        return x
    packing = packing_of(like)
    if x.sequence is None:
        return like.holding(gather(per_entry(x, like), packing.owners))
    outside_loops(x)
    assert like.sequence
    message = f"The sequences along {x.sequence.name!r} and {like.sequence.name!r} must have the same lengths."
    checks = sizes.require(equal(x.sequence.packing.lengths, packing.lengths), message)
    return like.holding(reshape(checked(x.node, checks=checks), (packing.rows, *x.sample_shape)))


def per_entry(x: Tensor, like: Tensor) -> Node:
    """The node of a tensor that has only the batch axis, checked against `like`'s batch."""
    message = "Expected a batch of {}, but got one of {}."
    return checked(x.node, checks=sizes.require_equal([x.batch], [like.batch], message, like.batch, x.batch))


def spread(x: Tensor, like: Tensor) -> Tensor:
    """`x` with exactly `like`'s dynamic axes."""
    if x.batched or not like.batched:
        return along(x, like)
    return like.holding(broadcast(x.node, (like.node.shape[0], *x.sample_shape)))


def align(*tensors: Tensor) -> tuple[Tensor, list[Node]]:
    """Nodes of one type that broadcast as CNTK broadcasts these tensors, and a tensor with the result's axes."""
    if len({(tensor.batched, tensor.sequence, tensor.node.shape) for tensor in tensors}) == 1:
        return tensors[0], [tensor.node for tensor in matching(*tensors)]
    like, shapes = widest(tensors), [tensor.sample_shape for tensor in tensors]
    sizes.broadcast_shapes(shapes, [])  # So that an error shows the samples' shapes, without the rows.
    rank = max(map(len, shapes))
    return like, [
        reshape_samples(along(x, like), (1,) * (rank - len(shape)) + shape) if x.batched else x.node
        for x, shape in zip(matching(*tensors), shapes, strict=True)
    ]
