"""Ops that rearrange elements without looking at them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.blocks import blocks
from graphmill_engine.core.footprint import check_shape, possible
from graphmill_engine.core.node import INT64, OPS, Array, Node, Op, Shape, Size, Type, as_node, as_size, constant
from graphmill_engine.core.sizes import at_least, equal_sizes, require, require_shape, unify
from graphmill_engine.support.budget import reserve
from graphmill_engine.support.buffers import copy_into, has_short_rows
from graphmill_engine.support.errors import ModelError

iota = Op(
    "iota", lambda size: Type(INT64, (size,), require_shape((size,))), lambda xp, size: xp.arange(size, dtype=INT64)
)
"""`iota(size=n)` is 0, 1, ..., n - 1."""


def _infer_reshape(x: Node, shape: Shape) -> Type:
    fits = equal_sizes(sizes.product(x.shape), sizes.product(shape))
    checks = require_shape(shape) + require(fits, "Cannot reshape {} to {}.", x.shape, shape)
    return Type(x.dtype, possible(shape), checks)


def _reshape(xp: Any, x: Array, shape: tuple[int, ...]) -> Array:
    if not x.flags.c_contiguous and [size for size in x.shape if size != 1] != [size for size in shape if size != 1]:
        reserve(x.nbytes, "a copy in another order")
        if isinstance(x, np.ndarray) and has_short_rows(x) and shape[-1] > x.shape[-1]:
            copy_into(copy := np.empty(x.shape, x.dtype), x)
            x = copy
    return xp.reshape(x, shape)


def _simplify_reshape(x: Node, shape: Shape) -> Node | None:
    if x.shape == shape:
        return x
    # The inner reshape's check is implied only if it keeps the count on every run.
    if x.op is RESHAPE and sizes.product(x.shape) == sizes.product(x.inputs[0].shape):
        return reshape(x.inputs[0], shape)
    return None


RESHAPE = Op(
    "reshape",
    _infer_reshape,
    _reshape,
    lambda node, g: [reshape(g, node.inputs[0].shape)],
    _simplify_reshape,
)


def reshape(x: Node, shape: Sequence[Size]) -> Node:
    return RESHAPE(x, shape=shape)


def _infer_transpose(x: Node, order: tuple[int, ...]) -> Type:
    if sorted(order) != list(range(x.rank)):
        raise ModelError(f"Expected a permutation of {x.rank} axes, but got {list(order)}.")
    return Type(x.dtype, tuple(x.shape[axis] for axis in order))


def _simplify_transpose(x: Node, order: tuple[int, ...]) -> Node | None:
    if order == tuple(range(x.rank)):
        return x
    if x.op is TRANSPOSE and sorted(order) == list(range(x.rank)):
        return transpose(x.inputs[0], [x["order"][axis] for axis in order])
    return None


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


TRANSPOSE = Op(
    "transpose",
    _infer_transpose,
    lambda xp, x, order: xp.transpose(x, order),
    lambda node, g: [transpose(g, inverse_order(node["order"]))],
    _simplify_transpose,
)


def transpose(x: Node, order: Sequence[int]) -> Node:
    return TRANSPOSE(x, order=order)


def _infer_broadcast(x: Node, shape: Shape) -> Type:
    message = "Cannot broadcast {} to {}."
    checks = require_shape(shape) + require(x.rank <= len(shape), message, x.shape, shape)
    for size, target in zip(reversed(x.shape), reversed(shape), strict=False):
        options = [equal_sizes(size, target), equal_sizes(size, 1)]
        if not any(option is True for option in options):
            unknown = [option for option in options if isinstance(option, Node)]
            checks += require(unknown[0] | unknown[-1] if unknown else False, message, x.shape, shape)
    return Type(x.dtype, possible(shape), checks)


def _broadcast_gradient(node: Node, g: Node) -> list[Node]:
    (x,) = node.inputs
    for axis, size in enumerate(x.shape, node.rank - x.rank):
        if isinstance(size, Node) and size is not node.shape[axis]:
            # Only the run can tell whether this axis was stretched: fold it into (copies, size) either way.
            before, after = g.shape[:axis], g.shape[axis + 1 :]
            folded = reshape(g, (*before, g.shape[axis] // sizes.larger(size, 1), size, *after))
            g = reshape(OPS["reduce"](folded, kind="sum", axes=(axis,)), (*before, size, *after))
    return [g]


BROADCAST = Op(
    "broadcast",
    _infer_broadcast,
    lambda xp, x, shape: xp.broadcast_to(x, shape),
    _broadcast_gradient,
    lambda x, shape: x if x.shape == shape else None,
)


def broadcast(x: Node, shape: Sequence[Size]) -> Node:
    """As in numpy: unlike an elementwise op, this also stretches a dimension that is 1 only at run time."""
    return BROADCAST(x, shape=shape)


def full(shape: Sequence[Size], value: float, dtype: Any) -> Node:
    return broadcast(constant(value, dtype), shape)


def _infer_slice(x: Node, starts: Shape, steps: tuple[int, ...], shape: Shape) -> Type:
    checks = require_shape(shape)
    for size, start, step, count in zip(x.shape, starts, steps, shape, strict=True):
        if step == 0:
            raise ModelError("A slice's step cannot be 0.")
        low, high = (start, start + (count - 1) * step)[:: 1 if step > 0 else -1]
        empty = equal_sizes(count, 0)
        for inside in at_least(low, 0), at_least(size - 1, high):
            if inside is not True and empty is not True:
                allowed = empty if inside is False else inside if empty is False else inside | empty
                checks += require(allowed, "A slice of shape {} from {} lies outside {}.", shape, starts, x.shape)
    return Type(x.dtype, shape, checks)


def _strided(start: int, step: int, count: int) -> slice:
    stop = start + count * step
    return slice(start, stop if stop >= 0 else None, step) if count else slice(0, 0)


def _slice_gradient(node: Node, g: Node) -> list[Node]:
    (x,) = node.inputs
    for axis, (size, start, step) in enumerate(zip(x.shape, node["starts"], node["steps"], strict=True)):
        count = node.shape[axis]
        if step == 1:
            g = pad_axis(g, axis, start, size - start - count)
        else:
            zeros = full(replace(g.shape, axis, size), 0, g.dtype)
            g = OPS["scatter"](zeros, iota(size=count) * step + start, g, axis=axis, combine="add", distinct=True)
    return [g]


def _simplify_slice(x: Node, starts: Shape, steps: tuple[int, ...], shape: Shape) -> Node | None:
    return x if shape == x.shape and set(starts) <= {0} and set(steps) <= {1} else None


SLICE = Op(
    "slice",
    _infer_slice,
    lambda xp, x, starts, steps, shape: x[(*map(_strided, starts, steps, shape), ...)],
    _slice_gradient,
    _simplify_slice,
)


def replace(values: Sequence[Any], index: int, value: Any) -> tuple[Any, ...]:
    return (*values[:index], value, *values[index + 1 :])


def slice_axis(x: Node, axis: int, start: Size, count: Size, step: int = 1) -> Node:
    """`count` elements along one axis, from `start`. They must all lie inside."""
    starts, steps = replace((0,) * x.rank, axis, start), replace((1,) * x.rank, axis, step)
    return SLICE(x, starts=starts, steps=steps, shape=replace(x.shape, axis, count))


def _infer_pad(x: Node, before: Shape, after: Shape, fill: float) -> Type:
    shape = tuple(sizes.total(parts) for parts in zip(before, x.shape, after, strict=True))
    return Type(x.dtype, possible(shape), require_shape(before) + require_shape(after))


def _pad(xp: Any, x: Array, before: tuple[int, ...], after: tuple[int, ...], fill: float) -> Array:
    padded = xp.full(tuple(map(sum, zip(before, x.shape, after, strict=True))), fill, x.dtype)
    padded[tuple(slice(start, start + size) for start, size in zip(before, x.shape, strict=True))] = x
    return padded


PAD = Op(
    "pad",
    _infer_pad,
    _pad,
    lambda node, g: [SLICE(g, starts=node["before"], steps=(1,) * g.rank, shape=node.inputs[0].shape)],
    lambda x, before, after, fill: x if set(before + after) <= {0} else None,
)


def pad(x: Node, before: Sequence[Size], after: Sequence[Size], fill: float = 0) -> Node:
    """Surround with a constant. A negative amount cuts elements off instead."""
    head, foot = ([sizes.larger(amount, 0) for amount in side] for side in (before, after))
    padded = PAD(x, before=head, after=foot, fill=fill)
    shape = [sizes.total(parts) for parts in zip(before, x.shape, after, strict=True)]
    starts = [added - amount for added, amount in zip(head, before, strict=True)]
    return SLICE(padded, starts=starts, steps=(1,) * x.rank, shape=shape)


def pad_axis(x: Node, axis: int, before: Size, after: Size, fill: float = 0) -> Node:
    none = (0,) * x.rank
    return pad(x, replace(none, axis, before), replace(none, axis, after), fill)


def _infer_concatenate(*parts: Node, axis: int) -> Type:
    first = parts[0]
    checks: list[Node] = []
    shape = list(first.shape)
    message = "Cannot join {} and {}: their other axes differ."
    for part in parts[1:]:
        if part.dtype != first.dtype:
            raise ModelError(f"Cannot join {first.dtype} and {part.dtype}.")
        require(part.rank == first.rank, message, first.shape, part.shape)
        for index, size in enumerate(part.shape):
            if index != axis:
                shape[index] = unify(shape[index], size, checks, message, first.shape, part.shape)
    shape[axis] = sizes.total(part.shape[axis] for part in parts)
    return Type(first.dtype, possible(tuple(shape)), tuple(checks))


def _concatenate_gradient(node: Node, g: Node) -> list[Node]:
    return split(g, node["axis"], [part.shape[node["axis"]] for part in node.inputs])


CONCATENATE = Op(
    "concatenate",
    _infer_concatenate,
    lambda xp, *parts, axis: xp.concatenate(parts, axis),
    _concatenate_gradient,
    lambda *parts, axis: parts[0] if len(parts) == 1 else None,
)


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    return CONCATENATE(*parts, axis=axis)


def split(x: Node, axis: int, counts: Sequence[Size]) -> list[Node]:
    parts = []
    start: Size = 0
    for count in counts:
        parts.append(slice_axis(x, axis, start, count))
        start = start + count
    return parts


def window_count(size: Size, window: int, stride: int, dilation: int) -> tuple[Size, tuple[Node, ...]]:
    """How many windows fit along an axis, and the checks that there is one."""
    if min(window, stride, dilation) < 1:
        raise ModelError(f"Expected a positive window, stride and dilation, but got {window}, {stride}, {dilation}.")
    span = (window - 1) * dilation + 1
    checks = require(at_least(size, span), "A window of {} does not fit in an axis of {}.", span, size)
    return as_size((size - span) // stride + 1), checks


Integers = tuple[int, ...]


def _infer_windows(x: Node, axes: Integers, window: Integers, strides: Integers, dilations: Integers) -> Type:
    shape, checks = list(x.shape), list[Node]()
    for axis, *geometry in zip(axes, window, strides, dilations, strict=True):
        shape[axis], fits = window_count(shape[axis], *geometry)
        checks += fits
    return Type(x.dtype, possible((*shape, *window)), tuple(checks))


def windows_along(size: int, window: int, stride: int, dilation: int) -> int:
    return (size - (window - 1) * dilation - 1) // stride + 1


def windows_view(xp: Any, x: Array, axes: Integers, window: Integers, strides: Integers, dilations: Integers) -> Array:
    shape, steps = list(x.shape), list(x.strides)
    for axis, size, stride, dilation in zip(axes, window, strides, dilations, strict=True):
        shape[axis] = windows_along(x.shape[axis], size, stride, dilation)
        # A step that is never taken may be too long for 64 bits.
        steps[axis] *= stride if shape[axis] > 1 else 1
        steps.append(x.strides[axis] * (dilation if size > 1 else 1))
    check_shape((*shape, *window))
    if x.dtype.kind == "V":  # as_strided cannot describe the dtypes of ml_dtypes.
        return xp.lib.stride_tricks.as_strided(x.view(f"u{x.itemsize}"), (*shape, *window), steps).view(x.dtype)
    return xp.lib.stride_tricks.as_strided(x, (*shape, *window), steps)


windows = Op(
    "windows",
    _infer_windows,
    windows_view,
    lambda node, g: [fold(g, shape=node.inputs[0].shape, **node.attributes)],
)
"""Sliding windows along `axes`: those axes count the windows, and one new last axis for each runs inside them.

Pooling is a reduction of this; targets read it in place.
"""


def _infer_fold(x: Node, shape: Shape, **geometry: Integers) -> Type:
    expected = _infer_windows(full(shape, 0, x.dtype), **geometry)
    checks = list(expected.checks + require_shape(shape))
    message = "Windows of shape {} do not fold into {}."
    require(x.rank == len(expected.shape), message, x.shape, shape)
    for size, other in zip(x.shape, expected.shape, strict=True):
        unify(size, other, checks, message, x.shape, shape)
    return Type(x.dtype, shape, tuple(checks))


def _fold(
    xp: Any, x: Array, shape: Integers, axes: Integers, window: Integers, strides: Integers, dilations: Integers
) -> Array:
    result = xp.zeros(shape, x.dtype)
    for tap in blocks(window, 1) if x.size else ():
        position = [span.start for span in tap]
        where = [slice(None)] * len(shape)
        for axis, offset, stride, dilation in zip(axes, position, strides, dilations, strict=True):
            where[axis] = _strided(offset * dilation, stride, x.shape[axis])
        result[tuple(where)] += x[(..., *position)]
    return result


fold: Op = Op(
    "fold",
    _infer_fold,
    _fold,
    lambda node, g: [windows(g, **{name: value for name, value in node.attributes.items() if name != "shape"})],
)
"""The transpose of `windows`: adds each window back into zeros of `shape`."""


def expand_axes(x: Node, axes: Sequence[int]) -> Node:
    """Insert dimensions of 1, at these positions of the result."""
    rest = iter(x.shape)
    return reshape(x, [1 if axis in axes else next(rest) for axis in range(x.rank + len(axes))])


def drop_axes(x: Node, axes: Sequence[int]) -> Node:
    """Remove dimensions of 1."""
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def move_axis(x: Node, source: int, destination: int) -> Node:
    order = [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(destination % x.rank, source % x.rank)
    return transpose(x, order)


def swap_last_axes(x: Node) -> Node:
    return move_axis(x, -1, -2)


def positions(shape: Sequence[Size], axis: int) -> Node:
    """Each element's index along `axis`, in a form that broadcasts to `shape`."""
    return reshape(iota(size=shape[axis]), replace((1,) * len(shape), axis, shape[axis]))


def vector_of(items: Sequence[Size]) -> Node:
    """Sizes as an int64 vector."""
    if all(isinstance(item, int) for item in items):
        return constant(np.array(items, INT64))
    return concatenate([reshape(as_node(item), (1,)) for item in items], 0)
