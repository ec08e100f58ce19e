"""Resizing, and sampling between the points of a grid."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce as fold_left
from typing import Any, NamedTuple

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.blocks import block_size, spans
from graphmill_engine.core.calls import host_call, result
from graphmill_engine.core.compositions import number
from graphmill_engine.core.elementwise import (
    absolute,
    add,
    cast,
    floor,
    is_float,
    maximum,
    minimum,
    rint,
    select,
    stop_gradient,
)
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import drop_axes, iota, move_axis, positions, replace, reshape, slice_axis
from graphmill_engine.core.node import BOOL, FLOAT32, FLOAT64, INT64, Array, Node, Size, as_node, constant
from graphmill_engine.core.reductions import reduce
from graphmill_engine.core.sizes import known_count, product
from graphmill_engine.formats.onnx.ops.convolution import Geometry
from graphmill_engine.formats.onnx.registry import choose, one_of, op, widened
from graphmill_engine.formats.onnx.scope import Scope
from graphmill_engine.formats.onnx.shapes import axes_in, known, size_of, sizes_of
from graphmill_engine.support.budget import reserve
from graphmill_engine.support.errors import InputError, ModelError

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_TRANSFORMATIONS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}


class _Method(NamedTuple):
    """Resize's attributes. The defaults are what Upsample and the Resize of opset 10 do."""

    mode: str
    coordinate_transformation_mode: str = "asymmetric"
    nearest_mode: str = ""
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0


def _cubic(distance: Any, a: float) -> tuple[Any, Any]:
    """The cubic kernel's value at a distance below 1, and at one from 1 to 2."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1, (
        ((distance - 5) * distance + 8) * distance - 4
    ) * a


def _sources(targets: Array, count: int, size: int, scale: float, start: float, end: float, mode: str) -> Array:
    """Where some of the `count` resized elements lie in the original."""
    last = count - 1
    match mode:
        case "asymmetric":
            return targets / scale
        case "tf_half_pixel_for_nn":
            return (targets + 0.5) / scale
        case "align_corners":
            return targets * (size - 1) / last if last else 0.0 * targets
        case "tf_crop_and_resize" if not last:
            return 0.0 * targets + (start + end) * (size - 1) / 2
        case "tf_crop_and_resize":
            return start * (size - 1) + targets * (end - start) * (size - 1) / last
        case "pytorch_half_pixel" if not last:
            return 0.0 * targets
        case "half_pixel_symmetric":
            return size / 2 * (1 - count / (size * scale)) + (targets + 0.5) / scale - 0.5
    return (targets + 0.5) / scale - 0.5


def _taps(targets: Array, scale: Array, start: Array, end: Array, size: int, method: _Method) -> Any:
    """For each resized element: the original ones that it reads, their weights, and whether it lies outside."""
    if not targets.size:
        return np.zeros((0, _TAPS[method.mode])), np.zeros((0, _TAPS[method.mode])), np.zeros(0)
    if not (size and scale > 0 and np.isfinite([scale, start, end]).all()):
        raise InputError(f"Cannot resize an axis of {size} elements by {scale}, over the region {start} to {end}.")
    squeeze = min(max(float(scale), 0.5 / size), 1) if method.antialias else 1
    reach = math.ceil(_TAPS[method.mode] / 2 / squeeze)
    count, taps = len(targets), 1 if method.mode == "nearest" else 2 * reach
    # Two results, and the temporaries for one element's taps, of which antialiasing can make many.
    reserve((2 * count + 8) * taps * FLOAT64.itemsize + count, "the weights of a Resize")
    indices, weights, outside = np.empty((count, taps), INT64), np.ones((count, taps)), np.empty(count, BOOL)
    transformation = method.coordinate_transformation_mode
    for span in spans(count, block_size() // taps):
        sources = _sources(targets[span], count, size, float(scale), float(start), float(end), transformation)
        outside[span] = (sources < 0) | (sources > size - 1)
        if method.mode == "nearest":
            indices[span, 0] = _nearest(sources, float(scale), method).clip(0, size - 1)
        else:
            indices[span], weights[span] = _interpolating(sources, size, reach, squeeze, method)
    return indices, weights, outside


def _nearest(sources: Array, scale: float, method: _Method) -> Array:
    rounding = _ROUNDINGS[method.nearest_mode or ("ceil" if scale < 1 else "floor")]
    # A tie must stay one, although the scale is only a float32.
    halves = np.rint(2 * sources) / 2
    return rounding(np.where(np.abs(sources - halves) <= 1e-7 * (np.abs(sources) + 1), halves, sources))


def _interpolating(sources: Array, size: int, reach: int, squeeze: float, method: _Method) -> tuple[Array, Array]:
    """The `reach` elements on each side of each source, and their weights."""
    indices = np.floor(sources)[:, None] + np.arange(1 - reach, reach + 1)
    distances = np.abs(indices - sources[:, None]) * squeeze
    if method.mode == "linear":
        weights = np.maximum(1 - distances, 0)
    else:
        weights = np.select([distances <= 1, distances < 2], _cubic(distances, method.cubic_coeff_a))
    if method.exclude_outside:
        weights[(indices < 0) | (indices >= size)] = 0
    totals = weights.sum(1, keepdims=True)
    return indices.clip(0, size - 1), weights / np.where(totals == 0, 1, totals)


def _resize_axis(
    x: Node, axis: int, size: Size, scale: Node, region: Sequence[Node], method: _Method
) -> tuple[Node, Node]:
    """The resized value, and which of its elements lie outside the original."""
    # The nearest element does not move with the geometry. Interpolation does, so that gradient is refused.
    geometry = [stop_gradient(part) if method.mode == "nearest" else part for part in (scale, *region)]
    call = host_call(_taps, iota(size=size), *geometry, size=x.shape[axis], method=method)
    count = None if method.antialias and method.mode != "nearest" else _TAPS[method.mode]
    indices = result(call, 0, INT64, (size, count))
    weights, along = result(call, 1, x.dtype, indices.shape), replace((1,) * x.rank, axis, size)
    outside = reshape(result(call, 2, BOOL, (size,)), along)
    if count is None:
        terms = gather(x, indices, axis) * reshape(weights, (*indices.shape, *along[axis + 1 :]))
        return drop_axes(reduce(terms, "sum", [axis + 1]), [axis + 1]), outside
    taken = [gather(x, reshape(slice_axis(indices, 1, tap, 1), (size,)), axis) for tap in range(count)]
    if count == 1:
        return taken[0], outside
    return fold_left(
        add, [part * reshape(slice_axis(weights, 1, tap, 1), along) for tap, part in enumerate(taken)]
    ), outside


def _scalars(vector: Node, count: int, name: str) -> list[Node]:
    sizes.require(
        known_count(vector.shape) in (count, None), f"Expected {count} values for {name}, but got {{}}.", vector.shape
    )
    if (value := known(vector)) is not None:
        return [constant(item, FLOAT64) for item in value.astype(FLOAT64).ravel()]
    return [reshape(slice_axis(reshape(cast(vector, FLOAT64), (count,)), 0, index, 1), ()) for index in range(count)]


def _scaled(size: Size, scale: Node) -> Size:
    if scale.is_constant and float(scale.value).is_integer() and 0 < scale.value < 2**31:
        return size * int(scale.value)
    return size_of(floor(cast(as_node(size), FLOAT32) * cast(scale, FLOAT32)), "scales")


def _resize(
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    new_sizes: Node | None = None,
    *,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    extrapolation_value: float = 0,
    **attributes: Any,
) -> Node:
    method = _Method(**attributes)
    one_of(list(_TAPS), method.mode, "mode")
    one_of(_TRANSFORMATIONS, method.coordinate_transformation_mode, "coordinate_transformation_mode")
    one_of(list(_ROUNDINGS), method.nearest_mode or "floor", "nearest_mode")
    axes = axes_in(axes or range(x.rank), x.rank)
    old = [x.shape[axis] for axis in axes]
    roi, scales, new_sizes = (None if v is None or known_count(v.shape) == 0 else v for v in (roi, scales, new_sizes))
    if new_sizes is not None:
        new = sizes_of(new_sizes, "sizes")
        factors = [cast(as_node(to), FLOAT64) / cast(as_node(size), FLOAT64) for to, size in zip(new, old, strict=True)]
        policies = {"stretch": None, "not_larger": minimum, "not_smaller": maximum}
        if combine := choose(policies, keep_aspect_ratio_policy, "keep_aspect_ratio_policy"):
            factors = [fold_left(combine, factors)] * len(axes)
            new = [size_of(floor(factors[0] * number(size, factors[0]) + 0.5), "sizes") for size in old]
    elif scales is not None:
        factors = _scalars(scales, len(axes), "scales")
        new = [_scaled(size, factor) for size, factor in zip(old, factors, strict=True)]
    else:
        raise ModelError("Expected scales or sizes, but got neither.")
    exact = new_sizes is not None and keep_aspect_ratio_policy == "stretch"
    crops = method.coordinate_transformation_mode == "tf_crop_and_resize"
    region = [constant(0.0)] * len(axes) + [constant(1.0)] * len(axes)
    if crops and roi is not None:
        region = _scalars(roi, 2 * len(axes), "roi")
    y = x if method.mode == "nearest" else widened(x) if is_float(x.dtype) else cast(x, FLOAT32)
    masks = []
    for index, (axis, size, factor) in enumerate(zip(axes, new, factors, strict=True)):
        if crops or size != old[index] or not (exact or known(factor) == 1):
            y, outside = _resize_axis(y, axis, size, factor, region[index :: len(axes)], method)
            masks.append(outside)
    for outside in masks if crops else ():
        y = select(outside, cast(constant(extrapolation_value), y.dtype), y)
    if is_float(y.dtype) and not is_float(x.dtype):
        y = minimum(maximum(rint(y), np.iinfo(x.dtype).min), np.iinfo(x.dtype).max)
    return cast(y, x.dtype)


@op("Resize")
def resize(x: Node, *operands: Node | None, scope: Scope, **attributes: Any) -> Node:
    return _resize(x, *([None] * (scope.opset < 11)), *operands, **attributes)


@op("Upsample")
def upsample(x: Node, scales: Node | Sequence[float], *, mode: str) -> Node:
    factors = scales if isinstance(scales, Node) else constant(scales, FLOAT32)
    return _resize(x, None, factors, mode="linear" if mode == "bilinear" else mode)


def _reflected(point: Node, size: Size, corners: bool) -> Node:
    low, span = (0, number(size - 1, point)) if corners else (-0.5, number(size, point))
    folded = absolute(point - low) % select(span > 0, span + span, 1)
    return select(span > 0, minimum(folded, span + span - folded) + low, 0)


def _neighbours(point: Node, size: Size, mode: str, padding: str, corners: bool) -> list[tuple[Node, Node]]:
    """The indices that a coordinate reads along one axis, and their weights."""
    last = number(size - 1, point)
    if padding != "zeros" and mode != "cubic":
        point = minimum(maximum(_reflected(point, size, corners) if padding == "reflection" else point, 0), last)
    below = floor(point)
    part = point - below
    if mode == "nearest":
        taps = [(rint(point), constant(1, point.dtype))]
    elif mode == "linear":
        taps = [(below, 1 - part), (below + 1, part)]
    else:
        taps = [
            (below + step, _cubic(part - step if step < 1 else step - part, -0.75)[step in (-1, 2)])
            for step in range(-1, 3)
        ]
    found = []
    for place, weight in taps:
        if padding == "zeros":
            weight = select((place >= 0) & (place <= last), weight, 0)
        elif padding == "reflection" and mode == "cubic":
            place = _reflected(place, size, corners)
        found.append((cast(select(place > 0, minimum(place, last), 0), INT64), weight))
    return found


def _sample(x: Node, points: Sequence[Node], mode: str, padding: str = "zeros", corners: bool = False) -> Node:
    """`x` is (batch, *spatial, channels), and each coordinate (batch, ...). The result is (batch, ..., channels)."""
    spatial = x.shape[1:-1]
    sizes.require(_TAPS[mode] ** len(spatial) <= 256, "Cannot sample along {} axes.", len(spatial))
    table = reshape(x, (product(x.shape[:-1]), x.shape[-1]))
    axes = [_neighbours(point, size, mode, padding, corners) for point, size in zip(points, spatial, strict=True)]
    terms = []
    for corner in itertools.product(*axes):
        row, weight = positions(points[0].shape, 0), constant(1, x.dtype)
        for (index, factor), size in zip(corner, spatial, strict=True):
            row, weight = row * as_node(size) + index, weight * cast(factor, x.dtype)
        terms.append(gather(table, row) * reshape(weight, (*weight.shape, 1)))
    return fold_left(add, terms)


@op("GridSample", widen=True)
def sample_grid(x: Node, grid: Node, *, align_corners: int, mode: str, padding_mode: str) -> Node:
    one_of(list(_TAPS), mode := mode.removeprefix("bi"), "mode")
    one_of(("zeros", "border", "reflection"), padding_mode, "padding_mode")
    rank = x.rank - 2
    sizes.require(rank > 0 and grid.rank == x.rank, "A grid of shape {} does not fit {}.", grid.shape, x.shape)
    grid = reshape(grid, (x.shape[0], *grid.shape[1:-1], rank))
    points = []
    for axis, size in enumerate(x.shape[2:]):
        unit = drop_axes(slice_axis(grid, rank + 1, rank - 1 - axis, 1), [rank + 1]) + 1
        points.append(unit / 2 * number(size - 1, unit) if align_corners else (unit * number(size, unit) - 1) / 2)
    values = move_axis(x if is_float(x.dtype) else cast(x, FLOAT64), 1, -1)
    return cast(move_axis(_sample(values, points, mode, padding_mode, bool(align_corners)), -1, 1), x.dtype)


@op("DeformConv", widen=True)
def convolve_deformed(
    x: Node,
    weights: Node,
    offsets: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **attributes: Any,
) -> Node:
    geometry = Geometry.of(weights.shape[2:], **attributes)
    (batch, channels, *spatial), places, taps = x.shape, offsets.shape[2:], math.prod(geometry.window)
    before, rank, sets = geometry.padding(tuple(spatial))[0], len(spatial), batch * offset_group
    offsets, shape = reshape(offsets, (sets, taps, rank, *places)), (sets, *geometry.window, *places)
    points = []
    for axis, (stride, dilation) in enumerate(zip(geometry.strides, geometry.dilations, strict=True)):
        regular = positions(shape, 1 + axis) * dilation + positions(shape, 1 + rank + axis) * stride - before[axis]
        points.append(reshape(slice_axis(offsets, 2, axis, 1), shape) + cast(regular, x.dtype))
    patches = _sample(move_axis(reshape(x, (sets, channels // offset_group, *spatial)), 1, -1), points, "linear")
    if mask is not None:
        patches = patches * reshape(mask, (*shape, 1))
    columns = reshape(move_axis(patches, -1, 1), (batch, group, channels // group * taps, product(places)))
    features = weights.shape[0]
    y = reshape(reshape(weights, (group, features // group, columns.shape[2])) @ columns, (batch, features, *places))
    return y if bias is None else y + reshape(bias, (features, *[1] * rank))
