"""Pooling, normalisation and softmax."""

from collections.abc import Callable, Sequence
from typing import Any

from graphmill_engine.core import compositions, sizes
from graphmill_engine.core.compositions import flat_argreduce, mean, standardize
from graphmill_engine.core.elementwise import absolute, cast, equal, power, select, sqrt, with_gradient
from graphmill_engine.core.indexing import gather_along, scatter
from graphmill_engine.core.movement import full, iota, pad, pad_axis, reshape, slice_axis, transpose, windows
from graphmill_engine.core.node import INT64, Node, Size
from graphmill_engine.core.reductions import identity_of, reduce
from graphmill_engine.formats.onnx.broadcasting import fitted
from graphmill_engine.formats.onnx.ops.convolution import Geometry
from graphmill_engine.formats.onnx.ops.indexing import flat
from graphmill_engine.formats.onnx.ops.reductions import euclidean_norm
from graphmill_engine.formats.onnx.registry import one_of, op, widened
from graphmill_engine.formats.onnx.scope import Scope
from graphmill_engine.formats.onnx.shapes import axis_in, larger, pick, sizes_of
from graphmill_engine.formats.onnx.tensors import dtype_of


class _Pooling:
    """The windows of a pooling op over an input's spatial axes."""

    def __init__(
        self, x: Node, scope: Scope, kernel_shape: Sequence[int], ceil_mode: int = 0, **attributes: Any
    ) -> None:
        self.geometry = geometry = Geometry.of(kernel_shape, **attributes)
        self.before, self.after = geometry.padding(x.shape[2:])
        self.overhang: list[Size] = [0] * len(kernel_shape)
        """How far beyond the padding the last window reaches."""
        self.axes = range(x.rank, x.rank + len(kernel_shape))
        self.empty_axes: list[int] = []
        if geometry.auto_pad.startswith("SAME"):
            return
        for axis, (size, stride, span) in enumerate(zip(x.shape[2:], geometry.strides, geometry.spans, strict=True)):
            room = size + self.before[axis] + self.after[axis] - span
            if isinstance(room, int) and -2 * stride < room < 0:
                # ONNX Runtime rounds towards zero, which gives one window that is cut short, or else none.
                scope.lowering.is_special_case = True
                self.overhang[axis] = -room
                self.empty_axes += [axis + 2] * (room <= -stride)
            elif ceil_mode:
                last = sizes.ceiling_divide(room, stride) * stride
                # A window must start inside the input or its leading padding.
                self.overhang[axis] = pick(last < size + self.before[axis], last - room, 0)

    @property
    def is_padded(self) -> bool:
        return any(amount != 0 for amount in (*self.before, *self.after, *self.overhang))

    def windows(self, x: Node, fill: float, beyond: float | None = None) -> Node:
        """`fill` is the value of the padding, and `beyond` that of the overhang, if it differs."""
        if beyond is None:
            after = [amount + more for amount, more in zip(self.after, self.overhang, strict=True)]
            x = pad(x, (0, 0, *self.before), (0, 0, *after), fill)
        else:
            x = pad(x, (0, 0, *self.before), (0, 0, *self.after), fill)
            x = pad(x, (0,) * x.rank, (0, 0, *self.overhang), beyond)
        patches = windows(x, **self.geometry.sliding)
        for axis in self.empty_axes:
            patches = slice_axis(patches, axis, 0, 0)
        return patches

    def result(self, reduced: Node) -> Node:
        return reshape(reduced, reduced.shape[: self.axes.start])


@op("MaxPool", widen=True)
def max_pool(x: Node, *, storage_order: int = 0, scope: Scope, **attributes: Any) -> list[Node]:
    pooling = _Pooling(x, scope, **attributes)
    patches = pooling.windows(x, identity_of("max", x.dtype))
    rows = (*patches.shape[: x.rank], sizes.product(patches.shape[x.rank :]))

    def at_first_maximum(of: Node, values: Node) -> Node:
        first = reshape(flat_argreduce(of, "max", pooling.axes), (*rows[:-1], 1))
        return gather_along(reshape(values, rows), first, x.rank)

    top = reduce(patches, "max", pooling.axes)
    y = pooling.result(top)
    if scope.lowering.mode.probed:  # Of equal elements, only the first gets the gradient.
        y = with_gradient(y, pooling.result(at_first_maximum(patches, patches)))
    if not scope.wants(1):
        return [y]
    order = (0, 1, *range(x.rank - 1, 1, -1)) if storage_order else range(x.rank)
    numbered = transpose(reshape(iota(size=sizes.product(x.shape)), [x.shape[axis] for axis in order]), order)
    places = pooling.windows(numbered, -1)
    return [y, pooling.result(at_first_maximum(cast((places >= 0) & ~(patches < top), INT64), places))]


@op("AveragePool", widen=True)
def average_pool(x: Node, *, count_include_pad: int, scope: Scope, **attributes: Any) -> Node:
    pooling = _Pooling(x, scope, **attributes)
    # Does the overhang of ceil_mode count as padding? PyTorch and ONNX Runtime say no, and exported models rely on
    # it. The standard's text is silent; its tests say yes, but only for dilated windows, which PyTorch lacks.
    counts_overhang = set(pooling.overhang) == {0} or set(pooling.geometry.dilations) != {1}
    if not pooling.is_padded or (count_include_pad and counts_overhang):
        return pooling.result(mean(pooling.windows(x, 0), pooling.axes))
    counted = pooling.windows(full((1, 1, *x.shape[2:]), 1, x.dtype), int(count_include_pad != 0), 0)
    return pooling.result(reduce(pooling.windows(x, 0), "sum", pooling.axes) / reduce(counted, "sum", pooling.axes))


def _norm(x: Node, p: int, axes: Sequence[int]) -> Node:
    if p in (1, 2):
        return euclidean_norm(x, axes) if p == 2 else reduce(absolute(x), "sum", axes)
    return power(reduce(power(absolute(x), p), "sum", axes), 1 / p)


@op("LpPool", widen=True)
def norm_pool(x: Node, *, p: int, scope: Scope, **attributes: Any) -> Node:
    pooling = _Pooling(x, scope, **attributes)
    return pooling.result(_norm(pooling.windows(x, 0), p, pooling.axes))


@op("GlobalAveragePool", widen=True)
def global_average_pool(x: Node) -> Node:
    return mean(x, range(2, x.rank))


@op("GlobalMaxPool", widen=True)
def global_max_pool(x: Node) -> Node:
    return reduce(x, "max", range(2, x.rank))


@op("GlobalLpPool", widen=True)
def global_norm_pool(x: Node, *, p: int) -> Node:
    return _norm(x, p, range(2, x.rank))


@op("MaxUnpool")
def max_unpool(x: Node, indices: Node, output_shape: Node | None = None, **attributes: Any) -> Node:
    geometry = Geometry.of(attributes["kernel_shape"], **attributes)
    spatial = zip(x.shape[2:], geometry.strides, geometry.window, *geometry.padding(x.shape[2:]), strict=True)
    shape = [
        *x.shape[:2],
        *((size - 1) * stride + window - head - foot for size, stride, window, head, foot in spatial),
    ]
    shape = shape if output_shape is None else sizes_of(output_shape, "output_shape")
    return reshape(scatter(flat(full(shape, 0, x.dtype)), cast(indices, INT64), x, 0, "replace"), shape)


@op("Col2Im", widen=True)
def columns_to_image(x: Node, image_shape: Node, block_shape: Node, **attributes: Any) -> Node:
    image, block = sizes_of(image_shape, "image_shape"), sizes_of(block_shape, "block_shape")
    geometry = Geometry.of([1] * len(block), **attributes)
    before, after = geometry.padding(tuple(image))
    padded = [sizes.total(parts) for parts in zip(before, image, after, strict=True)]
    # The block's shape may be known only at run time, so this is a scatter and not the core's fold.
    rank, places, counts = len(image), iota(size=1), []
    for axis, (size, window) in enumerate(zip(padded, block, strict=True)):
        stride, dilation = geometry.strides[axis], geometry.dilations[axis]
        counts.append(larger((size - (window - 1) * dilation - 1) // stride + 1, 0))
        within = reshape(iota(size=window), (window, *[1] * (2 * rank - axis - 1))) * dilation
        places = (
            places * size + within + reshape(iota(size=counts[-1]), (counts[-1], *[1] * (rank - axis - 1))) * stride
        )
    batch, depth, _ = x.shape
    leading = (batch, depth // sizes.product(block))
    zeros = full((*leading, sizes.product(padded)), 0, x.dtype)
    summed = reshape(scatter(zeros, places, reshape(x, (*leading, *block, *counts)), 2), (*leading, *padded))
    return pad(summed, (0, 0, *(0 - amount for amount in before)), (0, 0, *(0 - amount for amount in after)))


def _per_channel(values: Node, x: Node) -> Node:
    return fitted(reshape(cast(values, x.dtype), values.shape + (1,) * (x.rank - 1 - values.rank)), x.shape)


@op("BatchNormalization")
def batch_normalization(
    x: Node,
    scale: Node,
    bias: Node,
    average: Node,
    variance: Node,
    *,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Node]:
    wide = widened(x) if x.rank > 1 else reshape(widened(x), (*x.shape, 1))
    centre, spread = _per_channel(average, wide), _per_channel(variance, wide)
    running = []
    if training_mode:
        axes = (0, *range(2, wide.rank))
        seen = mean(wide, axes)
        statistics = seen, mean((wide - seen) * (wide - seen), axes)
        for old, new, like in zip((centre, spread), statistics, (average, variance), strict=True):
            running.append(cast(reshape(old * momentum + new * (1 - momentum), like.shape), like.dtype))
        centre, spread = statistics
    factor = _per_channel(scale, wide) / sqrt(spread + epsilon)
    y = wide * factor + (_per_channel(bias, wide) - centre * factor)
    return [cast(reshape(y, x.shape), x.dtype), *running]


@op("InstanceNormalization", widen=True)
def instance_normalization(x: Node, scale: Node, bias: Node, *, epsilon: float) -> Node:
    return standardize(x, range(2, x.rank), epsilon) * _per_channel(scale, x) + _per_channel(bias, x)


@op("LayerNormalization")
def layer_normalization(
    x: Node, scale: Node, bias: Node | None = None, *, axis: int, epsilon: float, stash_type: int
) -> list[Node]:
    """The standard's function takes the variance as a difference of squares, which cancels badly."""
    wide, axes = widened(x), range(axis_in(axis, x.rank), x.rank)
    y = standardize(wide, axes, epsilon) * fitted(widened(scale), x.shape)
    if bias is not None:
        y = y + fitted(widened(bias), x.shape)
    centred = wide - mean(wide, axes)
    statistics = mean(wide, axes), 1 / sqrt(mean(centred * centred, axes) + epsilon)
    return [cast(y, x.dtype), *(cast(statistic, dtype_of(stash_type)) for statistic in statistics)]


@op("GroupNormalization", widen=True)
def group_normalization(
    x: Node, scale: Node, bias: Node, *, num_groups: int, epsilon: float, stash_type: int = 1, scope: Scope
) -> Node:
    groups = reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups * sizes.product(x.shape[2:])))
    y = standardize(groups, [2], epsilon)
    if scope.opset >= 21:  # Until then, the scale and bias were for each group.
        y = reshape(y, x.shape)
    return reshape(y * _per_channel(scale, y) + _per_channel(bias, y), x.shape)


@op("LpNormalization", widen=True)
def norm_normalization(x: Node, *, axis: int, p: int) -> Node:
    one_of((1, 2), p, "p")
    total = reduce(absolute(x) if p == 1 else x * x, "sum", [axis_in(axis, x.rank)])
    total = select(equal(total, 0), 1, total)
    return x / (total if p == 1 else sqrt(total))


@op("LRN", widen=True)
def local_response_normalization(x: Node, *, size: int, alpha: float, beta: float, bias: float) -> Node:
    squares = pad_axis(x * x, axis_in(1, x.rank), (size - 1) // 2, size // 2)
    near = reduce(windows(squares, axes=[1], window=[size], strides=[1], dilations=[1]), "sum", [x.rank])
    base = reshape(near, x.shape) * (alpha / size) + bias
    return x / (sqrt(base * sqrt(base)) if beta == 0.75 else power(base, beta))


def _register_softmax(name: str, function: Callable[[Node, Sequence[int]], Node]) -> None:
    @op(name, widen=True)
    def lower(x: Node, *, axis: int, scope: Scope) -> Node:
        axis = axis_in(axis, x.rank)
        return function(x, [axis] if scope.opset >= 13 else range(axis, x.rank))


_register_softmax("Softmax", compositions.softmax)
_register_softmax("LogSoftmax", compositions.log_softmax)
