"""The rules for convolution and pooling. The core has the channels last and pads first; ONNX does neither.

ONNX Runtime has these ops for float32 and float16 only, so in float64 they are written as the windows that they are.
"""

from typing import Any, NamedTuple

from graphmill_engine.core import sizes
from graphmill_engine.core.movement import (
    PAD,
    RESHAPE,
    SLICE,
    TRANSPOSE,
    drop_axes,
    full,
    move_axis,
    pad,
    reshape,
    transpose,
    windows,
    windows_along,
)
from graphmill_engine.core.node import FLOAT16, FLOAT32, Node, is_scalar
from graphmill_engine.core.products import matmul
from graphmill_engine.core.reductions import REDUCE, identity_of, reduce
from graphmill_engine.export.translation import Rules, Translation
from graphmill_engine.export.values import Value

_NATIVE = (FLOAT32, FLOAT16)


class _Padded(NamedTuple):
    """A value, and how much is added before and after it along each axis. A negative amount is cut off."""

    source: Node
    before: tuple[int, ...]
    after: tuple[int, ...]

    def without_cuts(self, first: int, geometry: list[tuple[int, int, int]]) -> "_Padded":
        """The same windows, which start at axis `first`, with no negative amount."""
        before, after = list(self.before), list(self.after)
        for axis, steps in enumerate(geometry, first):
            if isinstance(size := self.source.shape[axis], int) and after[axis] < 0:
                size += before[axis]
                if windows_along(size, *steps) == windows_along(size + after[axis], *steps):
                    after[axis] = 0  # No window reaches what is cut off.
        cuts = ([min(amount, 0) for amount in side] for side in (before, after))
        source = pad(self.source, next(cuts), next(cuts))
        return _Padded(source, tuple(max(amount, 0) for amount in before), tuple(max(amount, 0) for amount in after))

    def pads(self, first: int) -> list[int]:
        return [*self.before[first:], *self.after[first:]]


def _unpadded(x: Node, fill: float, padded_axes: range) -> _Padded:
    """Undo `pad`, if its amounts are fixed and lie on these axes."""
    source = x
    before: list[Any] = [0] * x.rank
    if source.op is SLICE and set(source["steps"]) == {1}:
        source, before = source.inputs[0], [0 - start for start in source["starts"]]
    if source.op is PAD and source["fill"] == fill:
        source, before = source.inputs[0], [sizes.total(pair) for pair in zip(before, source["before"], strict=True)]
    after: list[Any] = [sizes.total([x.shape[a], 0 - source.shape[a], 0 - before[a]]) for a in range(x.rank)]
    amounts = [(axis, amount) for side in (before, after) for axis, amount in enumerate(side)]
    is_plain = all(isinstance(amount, int) and (not amount or axis in padded_axes) for axis, amount in amounts)
    # A slice may also lie wholly in the padding.
    if is_plain and all(
        sizes.at_least(source.shape[axis], 1 - amount) is True for axis, amount in amounts if amount < 0
    ):
        return _Padded(source, tuple(before), tuple(after))
    return _Padded(x, (0,) * x.rank, (0,) * x.rank)


def _channels_first(x: Node) -> Node:
    """Moved below any padding, where it cancels the transposition that put them last."""
    if x.op in (PAD, SLICE) and (x.op is PAD or x.inputs[0].op is not SLICE) and x.inputs[0].op in (PAD, TRANSPOSE):
        moved = {name: (v[0], v[-1], *v[1:-1]) if isinstance(v, tuple) else v for name, v in x.attributes.items()}
        inner = _channels_first(x.inputs[0]) if x.op is SLICE else move_axis(x.inputs[0], -1, 1)
        return x.op(inner, **moved)
    return move_axis(x, -1, 1)


def _channels_last(onnx: Translation, value: Value, rank: int) -> Value:
    return onnx.transpose(value, [0, *range(2, rank), 1])


def _convolution(onnx: Translation, node: Node) -> Value | None:
    x, weights = node.inputs
    if node.dtype not in _NATIVE or node.rank < 3:
        return None
    steps = {"strides": node["strides"], "dilations": node["dilations"]}
    geometry: list[Any] = list(zip(weights.shape[:-2], *steps.values(), strict=True))
    padded = _unpadded(_channels_first(x), 0, range(2, x.rank)).without_cuts(2, geometry)
    kernels = transpose(weights, (node.rank - 1, node.rank - 2, *range(node.rank - 2)))
    attributes = {"kernel_shape": weights.shape[:-2], "pads": padded.pads(2), "group": node["groups"], **steps}
    return _channels_last(onnx, onnx.apply("Conv", padded.source, kernels, **attributes), node.rank)


def _convolution_as_product(onnx: Translation, node: Node) -> Node:
    (x, weights), groups = node.inputs, node["groups"]
    *window, depth, features = weights.shape
    steps = {"strides": node["strides"], "dilations": node["dilations"]}
    patches = windows(x, axes=range(1, x.rank - 1), window=window, **steps)
    taps = sizes.product(window)
    rows = move_axis(reshape(patches, (sizes.product(node.shape[:-1]), groups, depth * taps)), 1, 0)
    kernels = transpose(reshape(weights, (taps, depth, groups, features // groups)), (2, 1, 0, 3))
    return reshape(move_axis(rows @ reshape(kernels, (groups, depth * taps, features // groups)), 0, 1), node.shape)


def _transposed_convolution(onnx: Translation, node: Node) -> Value | None:
    """The fold that ends the core's `transposed_convolution`."""
    (patches,) = node.inputs
    spatial, product = len(node["axes"]), patches
    while product.op in (RESHAPE, TRANSPOSE):
        product = product.inputs[0]
    if node.dtype not in _NATIVE or not spatial or node["axes"] != tuple(range(1, node.rank - 2)):
        return None
    places, (groups, depth), window = patches.shape[: spatial + 1], node.shape[-2:], node["window"]
    if product.op is not matmul or product.shape != (groups, sizes.product(places), sizes.product((*window, depth))):
        return None
    left, right = product.inputs
    expected = move_axis(reshape(product, (groups, *places, *window, depth)), 0, spatial + 1)
    if patches is not move_axis(expected, -1, spatial + 2) or left.shape[:-2] != right.shape[:-2]:
        return None
    steps = {"strides": node["strides"], "dilations": node["dilations"]}
    spare = [
        sizes.total([size, 0 - (count - 1) * stride, -(taps - 1) * dilation - 1])
        for size, count, taps, stride, dilation in zip(
            node.shape[1:-2], places[1:], window, *steps.values(), strict=True
        )
    ]
    channels = groups * left.shape[-1]
    if not all(isinstance(size, int) for size in (*spare, groups, channels)):
        return None
    y = move_axis(reshape(move_axis(left, 0, 1), (*places, channels)), -1, 1)
    kernels = move_axis(reshape(right, (channels, *window, depth)), -1, 1)
    whole = onnx.apply("ConvTranspose", y, kernels, kernel_shape=window, group=groups, output_padding=spare, **steps)
    return onnx.reshape(_channels_last(onnx, whole, y.rank), (*node.shape[:-2], groups * depth), node.shape)


def _pooled_windows(node: Node, kind: str) -> Node | None:
    """The windows, if the node is this reduction of windows that lie over the last axes."""
    if node.op is not REDUCE or node["kind"] != kind or (view := node.inputs[0]).op is not windows:
        return None
    rank, count = view.inputs[0].rank, len(view["axes"])
    is_pooling = view["axes"] == tuple(range(rank - count, rank)) and set(view["dilations"]) == {1}
    return view if is_pooling and node is reduce(view, kind, range(rank, rank + count)) else None


def _pool(onnx: Translation, node: Node, view: Node, kind: str, counts_padding: bool = True) -> Value | None:
    """Pooling of these windows, in the node's shape."""
    (x,), geometry = view.inputs, list(zip(view["window"], view["strides"], view["dilations"], strict=True))
    while geometry and geometry[0] == (1, 1, 1):
        del geometry[0]
    first = x.rank - len(geometry)
    padded = _unpadded(x, identity_of(kind, x.dtype), range(first, x.rank)).without_cuts(first, geometry)
    window, strides = [steps[0] for steps in geometry], [steps[1] for steps in geometry]
    if any(amount >= size for amount, size in zip(padded.pads(first), window * 2, strict=True)):
        return None  # ONNX does not say what a window of padding alone gives.
    if node.dtype not in _NATIVE or not 1 <= len(geometry) <= 3 or (not counts_padding and padded.source is x):
        return None
    leading = x.shape[:2] if first == 2 else (sizes.product(x.shape[:first]), 1)
    images = onnx.reshaped(padded.source, (*leading, *padded.source.shape[first:]))
    attributes: dict[str, Any] = {"kernel_shape": window, "strides": strides, "pads": padded.pads(first)}
    if kind == "max":
        pooled = onnx.apply("MaxPool", images, **attributes)
    else:
        pooled = onnx.apply("AveragePool", images, count_include_pad=int(counts_padding), **attributes)
    return onnx.reshape(pooled, (*leading, *view.shape[first : x.rank]), node.shape)


def _max_pooling(onnx: Translation, node: Node) -> Value | None:
    return None if (view := _pooled_windows(node, "max")) is None else _pool(onnx, node, view, "max")


def _summed_windows(node: Node) -> Node | None:
    return _pooled_windows(node.inputs[0] if node.op is RESHAPE else node, "sum")


def _average_pooling(onnx: Translation, node: Node) -> Value | None:
    """Sums of windows, divided by the size of a window or by how many of its cells are not padding."""
    totals, divisor = node.inputs
    if (view := _summed_windows(totals)) is None or not totals.shape == node.shape == view.shape[: node.rank]:
        return None
    if is_scalar(divisor, sizes.known_count(view["window"]) or 0):
        return _pool(onnx, node, view, "sum")
    count = len(view["axes"])
    first = view.inputs[0].rank - count
    source, before, after = _unpadded(view.inputs[0], 0, range(first, first + count))
    ones = pad(full(source.shape[first:], 1, node.dtype), before[first:], after[first:])
    inner = range(count, 2 * count)
    counts = drop_axes(reduce(windows(ones, **{**view.attributes, "axes": range(count)}), "sum", inner), inner)
    return _pool(onnx, node, view, "sum", counts_padding=False) if divisor is counts else None


RULES: Rules = {
    "convolution": [_convolution, _convolution_as_product],
    "fold": [_transposed_convolution],
    "reduce": [_max_pooling],
    "divide": [_average_pooling],
}
