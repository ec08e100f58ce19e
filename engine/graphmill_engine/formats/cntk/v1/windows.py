"""The translations of convolutions and poolings."""

import math
from typing import Any

from graphmill_engine.formats.cntk.v1.node_builder import NodeBuilder, sizes_of
from graphmill_engine.graph.variables import Variable
from graphmill_engine.support.errors import ModelError, UnsupportedError

_PER_AXIS = {"strides": 1, "autoPadding": False, "lowerPad": 0, "upperPad": 0}


def _per_axis(builder: NodeBuilder, rank: int, skipped: int = 0, **more: Any) -> dict[str, Any]:
    """The lists with an item for each axis but the first `skipped`. A short one repeats for the leading axes."""
    lists = {name: builder.node.fields.get(name) or (default,) for name, default in {**_PER_AXIS, **more}.items()}
    return {name: (items[:1] * rank + items)[len(items) + skipped :] for name, items in lists.items()}


def _image(x: Variable) -> tuple[int, int, int]:
    shape = sizes_of(x)
    if len(shape) != 3:
        raise ModelError(f"Expected an image with three axes, but got the shape {list(shape)}.")
    return shape[0], shape[1], shape[2]


def _to_planes(builder: NodeBuilder, x: Variable) -> Variable:
    """An image in the old channels-last layout as (channels, width, height).

    Its shape says (height, width, channels), but CNTK's kernels took the height for the faster of the two axes.
    """
    height, width, channels = _image(x)
    return builder.part("TransposeAxes", builder.reshaped(x, (width, height, channels)), axisVec=(2, 0, 1))


def _from_planes(builder: NodeBuilder, x: Variable) -> Variable:
    channels, width, height = _image(x)
    moved = builder.part("TransposeAxes", x, axisVec=(1, 2, 0))
    return builder.result("Reshape", moved, newShape=(height, width, channels))


def _channels_last_convolution(builder: NodeBuilder, weights: Variable, x: Variable) -> Variable:
    if not builder["planar"] or builder["transpose"] or len(builder["kernel"]) != 3:
        raise UnsupportedError("In the legacy image layout, only a plain convolution over two axes is supported.")
    planes, lists = _to_planes(builder, x), _per_axis(builder, 3, 1)
    channels, *extents = _image(planes)
    window, strides = builder["kernel"][:0:-1], lists["strides"][::-1]
    lower, upper = [0, 0], [0, 0]
    if lists["autoPadding"][-1] and all(strides):
        lower = [size // 2 for size in window]
        ends = [(extent - 1) // stride * stride - extent for extent, stride in zip(extents, strides, strict=True)]
        upper = [max(0, end + size - before) for end, size, before in zip(ends, window, lower, strict=True)]
    kernels = builder.part("TransposeAxes", builder.reshaped(weights, (channels, *window, -1)), axisVec=(3, 0, 1, 2))
    attributes = {"strides": strides, "autoPadding": False, "lowerPad": lower, "upperPad": upper}
    return _from_planes(builder, builder.part("Convolution", kernels, planes, **attributes))


def convolution(builder: NodeBuilder, weights: Variable, x: Variable) -> Variable:
    if builder["channelsLast"]:
        return _channels_last_convolution(builder, weights, x)
    shape, kernel = sizes_of(x), builder["kernel"]
    rank = len(shape)
    if builder["planar"]:
        kernel = (_image(x)[0], *kernel[-2:])
    elif not builder["transpose"]:
        kernel = (*shape[: max(0, rank - len(kernel))], *kernel)
    if len(kernel) != rank or not rank or not all(kernel):
        raise ModelError(f"The kernel {list(kernel)} does not fit the shape {list(shape)}.")
    if not all(builder.node.fields.get("sharing", ())):
        raise UnsupportedError("Kernels that are not shared cannot be read from a v1 file.")
    if builder["transpose"]:
        target = builder["outputShape"] if all(builder["outputShape"]) else None
        kernels = builder.reshaped(weights, (shape[0], *kernel))
        lists = _per_axis(builder, rank, 1, dilation=1)
        return builder.result("Convolution", kernels, x, transpose=True, outputShape=target or None, **lists)

    maps = math.prod(sizes_of(weights)) // math.prod(kernel)
    lists = _per_axis(builder, rank, dilation=1)
    one_place = kernel[0] == shape[0] and not (lists["autoPadding"][0] and lists["strides"][0] < shape[0])
    # The v2 library's first axis always holds channels. It stores no count of groups, but the kernel's depth tells it.
    if rank > 1 and (builder["planar"] or one_place or (builder.uid and shape[0] % kernel[0] == 0)):
        kernels, groups = builder.reshaped(weights, (maps, *kernel)), shape[0] // kernel[0]
        return builder.result("Convolution", kernels, x, groups=groups, **_per_axis(builder, rank, 1, dilation=1))
    # The kernel moves along every axis, so there are no channels, and each map's result is stacked on the first axis.
    kernels = builder.reshaped(weights, (maps, 1, *kernel))
    stacked = builder.part("Convolution", kernels, builder.reshaped(x, (1, *shape)), **lists)
    return builder.result("Reshape", stacked, newShape=(-1,), beginAxis=0, endAxis=2)


def _pooled_axes(builder: NodeBuilder) -> tuple[tuple[int, ...], dict[str, Any]]:
    """The window and the lists, without the leading axes along which nothing happens."""
    window = builder["kernel"]
    lists = _per_axis(builder, len(window))
    idle = 0
    while idle < len(window) - 1 and window[idle] == lists["strides"][idle] == 1:
        if lists["lowerPad"][idle] or lists["upperPad"][idle]:
            break
        idle += 1
    return window[idle:], _per_axis(builder, len(window), idle)


def pooling(builder: NodeBuilder, x: Variable) -> Variable:
    window, lists = _pooled_axes(builder)
    modes = {name: builder[name] for name in ("poolingType", "ceilOutDim", "includePad")}
    return builder.result("Pooling", x, poolingWindowShape=window, **modes, **lists)


def unpooling(builder: NodeBuilder, pooled: Variable, x: Variable) -> Variable:
    window, lists = _pooled_axes(builder)
    return builder.result("Unpooling", pooled, x, unpoolingWindowShape=window, **lists)


def old_pooling(builder: NodeBuilder, x: Variable) -> Variable:
    kind = "max" if builder.node.type == "MaxPooling" else "average"
    window, strides = builder["window"], builder["strides"]
    if not builder["channelsLast"]:
        return builder.result("Pooling", x, poolingType=kind, poolingWindowShape=window, strides=strides)
    attributes = {"poolingType": kind, "poolingWindowShape": window[::-1], "strides": strides[::-1]}
    return _from_planes(builder, builder.part("Pooling", _to_planes(builder, x), **attributes))
