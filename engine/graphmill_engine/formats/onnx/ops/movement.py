"""Shapes, generated tensors, and ops that rearrange elements."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphmill_engine.core import movement as core
from graphmill_engine.core import sizes
from graphmill_engine.core.calls import host
from graphmill_engine.core.elementwise import cast, ceil, checked, equal, is_float, maximum, minimum, select
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import iota, positions, reshape, slice_axis, transpose, vector_of
from graphmill_engine.core.node import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    STRING,
    Array,
    Node,
    Shape,
    Size,
    as_node,
    as_size,
    constant,
)
from graphmill_engine.formats.onnx.broadcasting import broadcast_shape, fitted
from graphmill_engine.formats.onnx.registry import Value, one_of, op
from graphmill_engine.formats.onnx.scope import Scope
from graphmill_engine.formats.onnx.shapes import (
    Integers,
    axes_in,
    axis_in,
    is_static,
    known,
    larger,
    never_negative,
    note_dimensions,
    pick,
    scalar,
    size_of,
    sizes_of,
    smaller,
    wrapped,
)
from graphmill_engine.formats.onnx.tensors import dtype_of
from graphmill_engine.support.errors import InputError, ModelError, listing

_FAR = 2**31 - 1
"""Exporters write the largest int32 or int64 for the end of an axis."""


@op("Identity")
def identity(x: Value) -> Value:
    return x


@op("Constant")
def literal(**attributes: Any) -> Node:
    if len(attributes) != 1:
        raise ModelError(f"Expected one attribute, with the value, but got {listing(attributes)}.")
    ((name, value),) = attributes.items()
    if "string" in name:
        return constant(value, STRING)
    return constant(value, FLOAT32 if "float" in name else INT64 if "int" in name else None)


@op("ConstantOfShape")
def filled(shape: Node, *, value: Array = None) -> Node:
    fill = constant(np.float32(0) if value is None else value.reshape(()))
    return core.broadcast(fill, sizes_of(shape, "input"))


@op("EyeLike")
def eye_like(x: Node, *, k: int, dtype: int = 0) -> Node:
    _, _ = x.shape
    diagonal = equal(positions(x.shape, 1) - positions(x.shape, 0), k)
    return cast(diagonal, dtype_of(dtype) if dtype else x.dtype)


@op("Range", widen=True)
def progression(start: Node, limit: Node, delta: Node, *, stash_type: int = 1) -> Node:
    start, limit, delta = scalar(start, "start"), scalar(limit, "limit"), scalar(delta, "delta")
    checks = sizes.require(~equal(delta, 0), "A range's delta cannot be 0.")
    if is_float(start.dtype):
        steps = ceil(cast(limit - start, FLOAT64) / cast(delta, FLOAT64))
        count = size_of(select(steps > 0, minimum(steps, 2.0**62), 0), "limit")
        offsets = cast(iota(size=count), start.dtype) * delta + start
    else:
        first, last, step = size_of(start, "start"), size_of(limit, "limit"), size_of(delta, "delta")
        offsets = iota(size=larger(last - first if step == 1 else 0 - (first - last) // step, 0))
        offsets = offsets if step == 1 else offsets * as_node(step)
        offsets = cast(offsets if first == 0 else offsets + as_node(first), start.dtype)
    return checked(offsets, checks=checks)


@op("Shape")
def shape_of(x: Node, *, start: int = 0, end: int | None = None) -> Node:
    note_dimensions(x.shape)
    return vector_of(x.shape[start:end])


@op("Size")
def element_count(x: Node) -> Node:
    note_dimensions(x.shape)
    return as_node(sizes.product(x.shape))


def _remaining(shape: Shape, taken: Sequence[Size]) -> Size:
    """The size of the one dimension that is left to be inferred."""
    have, given = Counter(shape), Counter(taken)
    common = Counter({size: count for size, count in (have & given).items() if size != 0})
    total, divisor = sizes.product((have - common).elements()), sizes.product((given - common).elements())
    return 0 if divisor == 0 else as_size(total // divisor)


@op("Reshape")
def reshape_to(x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    target = sizes_of(shape, "shape")
    note_dimensions(x.shape)
    unsure = [axis for axis, size in enumerate(target) if isinstance(size, Node) and not never_negative(size)]
    for axis, size in enumerate(target):
        if not allowzero and (size == 0 or (axis in unsure and axis < x.rank)):
            target[axis] = pick(sizes.equal_sizes(size, 0), x.shape[axis], size)
    if -1 in target:
        axis = target.index(-1)
        target[axis] = _remaining(x.shape, target[:axis] + target[axis + 1 :])
    elif unsure:
        rest = sizes.product(x.shape) // maximum(as_node(0 - sizes.product(target)), 1)
        for axis in unsure:
            target[axis] = pick(sizes.equal_sizes(target[axis], -1), rest, target[axis])
    return reshape(x, target)


@op("Flatten")
def flatten(x: Node, *, axis: int) -> Node:
    axis = axis if axis == x.rank else axis_in(axis, x.rank)
    return reshape(x, (sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])))


def _axis_mask(axes: Array, rank: int) -> Array:
    mask = np.zeros(rank, bool)
    if ((axes < -rank) | (axes >= rank)).any():
        raise InputError(f"Expected axes from {-rank} to {rank - 1}, but got {axes.tolist()}.")
    mask[axes] = True
    if mask.sum() != axes.size:
        raise InputError(f"The axes {axes.tolist()} name one axis twice.")
    return mask


def axis_mask(axes: Sequence[Size], rank: int) -> list[Node]:
    """For each axis, whether it is among axes that are known only at run time."""
    mask = host(_axis_mask, BOOL, (rank,), vector_of(axes), rank=rank)
    return [reshape(slice_axis(mask, 0, axis, 1), ()) for axis in range(rank)]


def _without_ones(shape: Array, axes: Array) -> Array:
    mask = _axis_mask(axes, len(shape))
    if (shape[mask] != 1).any():
        raise InputError(f"Cannot drop the axes {axes.tolist()} of {shape.tolist()}: their sizes are not all 1.")
    return shape[~mask]


def _with_ones(shape: Array, axes: Array) -> Array:
    result = np.ones(len(shape) + len(axes), np.int64)
    result[~_axis_mask(axes, len(result))] = shape
    return result


def _reshape_on_host(x: Node, function: Any, axes: Sequence[Size], rank: int) -> Node:
    sizes.require(rank >= 0, "Cannot drop {} axes of {}.", len(axes), x.shape)
    return reshape(x, sizes_of(host(function, INT64, (rank,), vector_of(x.shape), vector_of(axes)), "axes"))


def drop_axes(x: Node, axes: Sequence[Size]) -> Node:
    if not is_static(axes):
        return _reshape_on_host(x, _without_ones, axes, x.rank - len(axes))
    dropped = axes_in(axes, x.rank)
    for axis in dropped:
        sizes.require(sizes.equal_sizes(x.shape[axis], 1), "Cannot drop axis {} of {}.", axis, x.shape)
    return core.drop_axes(x, dropped)


@op("Squeeze")
def squeeze(x: Node, axes: Integers | None = None, *, scope: Scope) -> Node:
    if axes is not None and (listed := sizes_of(axes, "axes")):
        return drop_axes(x, listed)
    # A free dimension stays, unless the model declares that none does. One that turns out to be 1 gets another plan.
    scope.lowering.is_special_case |= 1 in x.shape
    free = [size for size in x.shape if isinstance(size, Node)]
    fixed = [size for size in x.shape if isinstance(size, int) and size != 1]
    declared = scope.declared.get(scope.operation.outputs[0])
    if declared and declared.shape is not None and len(declared.shape) == len(fixed):
        return reshape(x, fixed)
    message = "Squeeze without axes cannot drop a dimension of {} that depends on the values of the inputs."
    checks = [check for size in free for check in sizes.require(~equal(size, 1), message, x.shape)]
    return checked(reshape(x, [size for size in x.shape if size != 1]), checks=checks)


@op("Unsqueeze")
def unsqueeze(x: Node, axes: Integers) -> Node:
    listed = sizes_of(axes, "axes")
    if is_static(listed):
        return core.expand_axes(x, axes_in(listed, x.rank + len(listed)))
    return _reshape_on_host(x, _with_ones, listed, x.rank + len(listed))


@op("Transpose")
def permute(x: Node, *, perm: Sequence[int] | None = None) -> Node:
    return transpose(x, range(x.rank)[::-1] if perm is None else perm)


@op("Expand")
def expand(x: Node, shape: Node) -> Node:
    target = broadcast_shape([x.shape, tuple(sizes_of(shape, "shape"))])
    return core.broadcast(fitted(x, target), target)


@op("Tile")
def tile(x: Node, repeats: Node) -> Node:
    pairs = list(zip(sizes_of(repeats, "repeats"), x.shape, strict=True))
    spaced = reshape(x, [part for count, size in pairs for part in (1, size)[count == 1 :]])
    copies = core.broadcast(spaced, [part for count, size in pairs for part in (count, size)[count == 1 :]])
    return reshape(copies, [count * size for count, size in pairs])


@op("Concat")
def join(*parts: Node, axis: int) -> Node:
    axis = axis_in(axis, parts[0].rank)
    kept = [part for part in parts if part.rank != parts[0].rank or part.shape[axis] != 0]
    return core.concatenate(kept or parts, axis)


@op("Split")
def divide(x: Node, split: Integers | None = None, *, axis: int, num_outputs: int = 0, scope: Scope) -> list[Node]:
    axis, count = axis_in(axis, x.rank), len(scope.operation.outputs)
    size = x.shape[axis]
    if split is None:
        each = size // count if sizes.exact_quotient(size, count) is not None else sizes.ceiling_divide(size, count)
        counts = [each] * (count - 1) + [size - each * (count - 1)]
    else:
        counts = lengths_of(split)
    if len(counts) != count or num_outputs not in (0, count):
        raise ModelError(f"It has {count} outputs, but splits into {num_outputs or len(counts)} parts.")
    return split_exactly(x, axis, counts)


def lengths_of(split: Integers) -> list[Size]:
    """As `sizes_of`, but a constant list may be long."""
    value = known(split) if isinstance(split, Node) else np.array(split)
    return sizes_of(split, "split") if value is None else list(value.ravel().tolist())


def split_exactly(x: Node, axis: int, counts: Sequence[Size]) -> list[Node]:
    total = sizes.total(counts)
    message = "The parts add up to {}, but the axis has {} elements."
    checks = sizes.require(sizes.equal_sizes(total, x.shape[axis]), message, total, x.shape[axis])
    return core.split(checked(x, checks=checks), axis, counts)


def _per_axis(values: Sequence[Size], axes: Integers | None, rank: int, default: int) -> list[Size]:
    """A value for every axis, from values for some."""
    listed: Sequence[Size] = range(len(values)) if axes is None else sizes_of(axes, "axes")
    result: list[Size] = [default] * rank
    if is_static(listed):
        for axis, value in zip(axes_in(listed, rank), values, strict=True):
            result[axis] = value
        return result
    for axis, named in enumerate(axis_mask(listed, rank)):
        for given, value in zip(listed, values, strict=True):
            result[axis] = pick(named & equal(as_node(given) % rank, axis), value, result[axis])
    return result


def _bound(index: Size, size: Size, low: Size, high: Size) -> Size:
    if isinstance(index, int) and abs(index) >= _FAR:
        return high if index > 0 else smaller(low, high)
    if isinstance(index, Node) and not never_negative(index):
        index = maximum(minimum(index, 2**62), -(2**62))  # So that adding the size cannot overflow.
    position = larger(wrapped(index, size), low)
    return position if isinstance(index, int) and index < 0 and high is size else smaller(position, high)


@op("Slice")
def cut(x: Node, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Node | None = None) -> Node:
    note_dimensions(x.shape)
    firsts = _per_axis(sizes_of(starts, "starts"), axes, x.rank, 0)
    lasts = _per_axis(sizes_of(ends, "ends"), axes, x.rank, _FAR)
    strides = [1] * x.rank if steps is None else _per_axis(sizes_of(steps, "steps"), axes, x.rank, 1)
    for axis, (size, first, last, step) in enumerate(zip(x.shape, firsts, lasts, strides, strict=True)):
        if (first, last, step) == (0, _FAR, 1):
            continue
        checks = sizes.require(step != 0 if isinstance(step, int) else ~equal(step, 0), "A step cannot be 0.")
        step = max(-_FAR, min(step, _FAR)) if isinstance(step, int) else step
        top = pick(step > 0, size, size - 1)
        start, stop = _bound(first, size, 0, top), _bound(last, size, pick(step > 0, 0, -1), top)
        count = larger(stop - start if step == 1 else 0 - (start - stop) // step, 0)
        if isinstance(step, int):
            x = slice_axis(x, axis, start, count, step)
        else:
            x = checked(gather(x, iota(size=count) * step + as_node(start), axis), checks=checks)
    return x


def _padding_source(index: Node, size: Size, mode: str) -> Node:
    if mode == "edge":
        return minimum(maximum(index, 0), size - 1)
    if mode == "wrap":
        return index % size
    period = larger(2 * size - 2, 1)
    return minimum(index % period, period - index % period)


@op("Pad")
def surround(
    x: Node, pads: Integers, value: Node | float | None = None, axes: Node | None = None, *, mode: str
) -> Node:
    one_of(("constant", "edge", "reflect", "wrap"), mode, "mode")
    amounts = sizes_of(pads, "pads")
    if len(amounts) % 2 or (axes is None and len(amounts) != 2 * x.rank):
        raise ModelError(f"Expected two pads for each axis, but got {len(amounts)} for {x.rank} axes.")
    half = len(amounts) // 2
    before, after = _per_axis(amounts[:half], axes, x.rank, 0), _per_axis(amounts[half:], axes, x.rank, 0)
    if mode != "constant":
        x = core.pad(x, [smaller(amount, 0) for amount in before], [smaller(amount, 0) for amount in after])
        for axis, size in enumerate(x.shape):
            head, foot = larger(before[axis], 0), larger(after[axis], 0)
            if (head, foot) != (0, 0):
                x = gather(x, _padding_source(iota(size=head + size + foot) - head, size, mode), axis)
        return x
    if not isinstance(value, Node):
        return core.pad(x, before, after, value or 0)
    if value.dtype == x.dtype and (fill := scalar(value, "constant_value")).fixed and (now := known(fill)) is not None:
        return core.pad(x, before, after, now.item())
    inside = core.pad(core.full(x.shape, True, BOOL), before, after, False)
    return select(inside, core.pad(x, before, after), scalar(value, "constant_value"))


@op("DepthToSpace")
def depth_to_space(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    one_of(("DCR", "CRD"), mode, "mode")
    batch, channels, height, width = x.shape
    depth = channels // (blocksize * blocksize)
    if mode == "DCR":
        x = transpose(reshape(x, (batch, blocksize, blocksize, depth, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        x = transpose(reshape(x, (batch, depth, blocksize, blocksize, height, width)), (0, 1, 4, 2, 5, 3))
    return reshape(x, (batch, depth, height * blocksize, width * blocksize))


@op("SpaceToDepth")
def space_to_depth(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    one_of(("DCR", "CRD"), mode, "mode")
    batch, channels, height, width = x.shape
    height, width = height // blocksize, width // blocksize
    x = reshape(x, (batch, channels, height, blocksize, width, blocksize))
    x = transpose(x, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return reshape(x, (batch, channels * blocksize * blocksize, height, width))


@op("Trilu")
def triangle(x: Node, k: Node | None = None, *, upper: int) -> Node:
    matrix, diagonal = (x.shape[-2], x.shape[-1]), as_node(0 if k is None else size_of(k, "k"))
    offset = positions(matrix, 1) - positions(matrix, 0)
    return select(offset >= diagonal if upper else offset <= diagonal, x, constant(0, x.dtype))
