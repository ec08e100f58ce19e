"""Batch normalisation, cropping and pooling over regions."""

import math
from collections import deque
from collections.abc import Iterator

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.blocks import block_size, spans
from graphmill_engine.core.calls import host
from graphmill_engine.core.compositions import mean, number
from graphmill_engine.core.elementwise import cast, checked, maximum, select, sqrt
from graphmill_engine.core.footprint import check_shape
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import reshape, slice_axis
from graphmill_engine.core.node import FLOAT32, INT64, Array, Node, show_shape
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.graph.variables import Variable
from graphmill_engine.ops.attributes import BOOLEAN, COUNTS, NUMBER, POSITIVES, REQUIRED, Attribute, choice
from graphmill_engine.ops.declarations import Call, declare
from graphmill_engine.ops.geometry import Placement
from graphmill_engine.ops.gradients import differentiated_as
from graphmill_engine.ops.operands import (
    as_rows,
    floating,
    from_rows,
    outside_loops,
    require_static,
    spread,
    widened,
    widest,
)
from graphmill_engine.support.budget import checkpoint, reserve
from graphmill_engine.support.errors import InputError, ModelError, UnsupportedError


@declare(
    "BatchNormalization",
    "x scale bias mean variance count?",
    "(x - mean) / sqrt(variance + epsilon) * scale + bias. In training, the mean and variance are the batch's.",
    Attribute("spatial", BOOLEAN, False, "Whether the operands have a value for each channel, or for each element."),
    Attribute("epsilon", NUMBER, 1e-5, "Added to the variance."),
    Attribute(
        "blendTimeConstant",
        NUMBER,
        0.0,
        "In training, the stored statistics weigh as much as this many samples beside the batch's.",
    ),
    Attribute("normalizationTimeConstant", NUMBER, 5000.0, "Stored statistics are never updated here.", inert=True),
    Attribute("useCuDNNEngine", BOOLEAN, False, "CNTK's choice of kernel.", inert=True),
    Attribute("disableRegularization", BOOLEAN, False, "A hint to CNTK's learners.", inert=True),
)
def _batch_normalization(call: Call, x: Tensor, *operands: Tensor) -> Tensor:
    node, sample = widened(x), x.sample_shape
    shape = sample[:1] + (1,) * len(sample[1:]) if call["spatial"] else sample
    statistics = []
    for name, operand in zip(("scale", "bias", "mean", "variance"), operands, strict=False):
        count = sizes.product(require_static(operand, name).shape)
        message = f"Expected {{}} values in its {name}, but got {{}}."
        checks = sizes.require_equal([count], [sizes.product(shape)], message, sizes.product(shape), count)
        # With their own count, they stay constant even if the channels are free.
        fixed = (count, *shape[1:]) if call["spatial"] and shape else shape
        statistics.append(reshape(cast(operand.node, node.dtype), fixed))
        node = checked(node, checks=checks)
    scale, bias, centre, variance = statistics
    inverse = 1 / sqrt(variance + call["epsilon"])
    if call.lowering.mode.training and x.batched and (blend := call["blendTimeConstant"]) != math.inf:
        outside_loops(x)
        axes = [0, *range(2, node.rank)] if call["spatial"] else [0]
        own_centre = mean(node, axes)
        own_inverse = 1 / sqrt(mean((node - own_centre) * (node - own_centre), axes) + call["epsilon"])
        if blend > 0:
            share = blend / (blend + number(node.shape[0], node))
            own_centre = own_centre + share * (centre - own_centre)
            own_inverse = own_inverse + share * (inverse - own_inverse)
        centre, inverse = own_centre, own_inverse
    return x.holding(cast((node - centre) * (scale * inverse) + bias, floating(x).dtype))


def _ancestors(call: Call, start: Variable, axis: int) -> Iterator[tuple[Variable, Placement | None]]:
    """The variables that one is computed from, nearest first, and where it lies over each along an image axis."""
    seen = {start}
    pending: deque[tuple[Variable, Placement | None]] = deque([(start, Placement())])
    while pending:
        variable, placement = pending.popleft()
        call.lowering.spend(0.01)
        yield variable, placement
        if (owner := variable.owner) is None:
            continue
        step = call.lowering.notes.get(("placement", owner.uid), [Placement()] * 2)[axis]
        operands = {"Convolution": owner.operands[1:], "Crop": owner.operands[:1], "Unpooling": owner.operands[:1]}
        if owner.op in ("Block", "Combine"):
            operands[owner.op] = [owner.operands[owner.outputs.index(variable)]]
        for operand in operands.get(owner.op, owner.operands):
            if operand and operand not in seen and operand.kind not in ("parameter", "constant"):
                seen.add(operand)
                pending.append((operand, placement and step and placement.then(step)))


def _aligning_offset(call: Call, axis: int) -> int:
    x, like, *anchors = (operand for operand in call.function.operands if operand)
    above_like = dict(_ancestors(call, like, axis))
    if len(anchors) == 2:
        # The two given ancestors count as one.
        for anchor, twin in anchors, anchors[::-1]:
            if twin in above_like:
                above_like.setdefault(anchor, above_like[twin])
    for variable, own in _ancestors(call, x, axis):
        if variable in above_like:
            if own is None or (other := above_like[variable]) is None:
                raise UnsupportedError("Its offset depends on a free dimension; give it as the attribute 'offset'.")
            if (
                not own.scale
                or not math.isclose(own.scale, other.scale)
                or not math.isfinite(offset := (other.shift - own.shift) / own.scale)
            ):
                raise ModelError("Its operands lie over their common ancestor at different scales.")
            return int(offset + math.copysign(1e-6, offset))
    raise ModelError("Its operands have no common ancestor to align them by; give the attribute 'offset'.")


@declare(
    "Crop",
    "x like ancestor? otherAncestor?",
    "The part of x that has the last two dimensions of `like`. Without an offset, the two are aligned through the "
    "convolutions and poolings since their common ancestor, or since the two ancestors given.",
    Attribute("offset", COUNTS, None, "Where the part starts: (y, x)."),
    layout_operands=[1, 2, 3],
)
def _crop(call: Call, x: Tensor, like: Tensor, *anchors: Tensor) -> Tensor:
    if min(len(x.sample_shape), len(like.sample_shape)) < 2:
        shapes = f"{show_shape(x.sample_shape)} and {show_shape(like.sample_shape)}"
        raise ModelError(f"Expected images, with at least two axes, but got {shapes}.")
    offsets = call["offset"] or [_aligning_offset(call, axis) for axis in range(2)]
    if len(offsets) != 2:
        raise ModelError(f"Expected an offset of two numbers, (y, x), but got {list(offsets)}.")
    call.lowering.notes["placement", call.function.uid] = [Placement(1, offset) for offset in offsets]
    node = x.node
    for axis, offset in zip((-2, -1), offsets, strict=True):
        node = slice_axis(node, node.rank + axis, offset, like.node.shape[axis])
    return x.holding(node)


_BYTES_PER_EDGE = 256
"""What one bin's start and stop take, as Python lists."""


def _bins(first: Array, last: Array, count: int, size: int) -> Array:
    """For each region, the start and the stop of each bin along one axis."""
    extent = (np.maximum(last - first + 1, 1) / first.dtype.type(count))[..., None]
    edges = np.arange(count + 1, dtype=first.dtype) * extent
    bounds = np.stack([np.floor(edges[..., :-1]), np.ceil(edges[..., 1:])], -1)
    return (bounds + first[..., None, None]).clip(0, size).astype(INT64)


def _rounded(x: Array) -> Array:
    return np.trunc(x + np.copysign(0.5, x))


def _corners(regions: Array, scale: float, relative: bool, height: int, width: int) -> Array:
    """Left, top, right and bottom, on the first axis."""
    wide = np.moveaxis(regions.astype(np.promote_types(regions.dtype, FLOAT32)), -1, 0)
    corners = _rounded(wide * (np.array([width, height] * 2, wide.dtype)[:, None] if relative else scale))
    if relative:
        corners[2:] += corners[:2] - 1
    if not np.isfinite(corners).all():
        raise InputError("The corners of a region must be finite.")
    return corners


def _pool_regions(
    images: Array, regions: Array, bins: tuple[int, int], scale: float, relative: bool, locate: bool
) -> Array:
    """Each bin's maximum, or with `locate` its flat position among the images, which is -1 for an empty bin."""
    _, channels, height, width = images.shape
    shape, dtype = (*regions.shape[:2], channels, *bins), INT64 if locate else images.dtype
    check_shape(shape)
    # One image with its channels last, a copy of a band of it, and the edges of one region's bins.
    working = (height + (height if locate else 1)) * width * channels * images.itemsize + _BYTES_PER_EDGE * sum(bins)
    reserve(math.prod(shape) * dtype.itemsize + working, "the pooled regions")
    pooled, pixels = np.full(shape, -1 if locate else 0, dtype), np.empty((height, width, channels), images.dtype)
    for image in range(len(regions)) if pooled.size else ():
        pixels[...] = np.moveaxis(images[image], 0, -1)
        first_position = image * pixels.size if locate else None
        for span in spans(regions.shape[1], block_size() // (4 * sum(bins))):
            left, top, right, bottom = _corners(regions[image, span], scale, relative, height, width)
            rows, columns = _bins(top, bottom, bins[0], height).tolist(), _bins(left, right, bins[1], width).tolist()
            for target, *edges in zip(pooled[image, span], rows, columns, strict=True):
                _pool_region(target, pixels, edges[0], edges[1], first_position)
    return pooled


def _pool_region(
    target: Array, pixels: Array, rows: list[list[int]], columns: list[list[int]], first_position: int | None
) -> None:
    """Fill in the bins that are not empty: with maxima, or with their positions if the image's first is given."""
    height, width, channels = pixels.shape
    filled = [(column, start, stop) for column, (start, stop) in enumerate(columns) if start < stop]
    for row, (above, below) in enumerate(rows):
        if above >= below or not filled:
            continue
        band, leftmost = pixels[above:below], filled[0][1]
        tops = band[:, leftmost : filled[-1][2]].max(0)
        for column, start, stop in filled:
            checkpoint()
            if first_position is None:
                target[:, row, column] = tops[start - leftmost : stop - leftmost].max(0)
            else:
                best = np.ascontiguousarray(band[:, start:stop].transpose(2, 0, 1)).reshape(channels, -1).argmax(1)
                y, x = np.divmod(best, stop - start)
                target[:, row, column] = first_position + (np.arange(channels) * height + above + y) * width + start + x


@declare(
    "ROIPooling",
    "x regions",
    "For images (channels, height, width) and regions (count, 4) of corners (x1, y1, x2, y2), the maximum of each "
    "bin of each region. Both corners are inside, and an empty bin gives 0.",
    Attribute("roiOutputShape", POSITIVES, REQUIRED, "The number of bins: (height, width)."),
    Attribute("spatialScale", NUMBER, 1.0, "The corners are multiplied by this, then rounded."),
    Attribute(
        "relativeRegions",
        BOOLEAN,
        False,
        "Whether regions are (x, y, width, height) as fractions of the image, as before CNTK 2.1.",
    ),
    Attribute("poolingType", choice("max", numbered=True), "max", "CNTK has only this kind.", inert=True),
)
def _roi_pooling(call: Call, x: Tensor, regions: Tensor) -> Tensor:
    outside_loops(x, regions)
    like, bins = widest([x, regions]), call["roiOutputShape"]
    if len(x.sample_shape) != 3 or len(regions.sample_shape) != 2 or regions.sample_shape[1] != 4 or len(bins) != 2:
        shapes = ", ".join(map(show_shape, (x.sample_shape, regions.sample_shape, bins)))
        raise ModelError(f"Expected images [c, h, w], regions [n, 4] and a roiOutputShape [h, w], but got {shapes}.")
    images, corners = (as_rows(spread(operand.holding(floating(operand)), like)) for operand in (x, regions))
    checks = sizes.require_equal(images.shape[:1], corners.shape[:1], "Each image needs one list of regions.")
    images, shape = checked(images, checks=checks), (*corners.shape[:2], images.shape[1], *bins)
    settings = {"bins": bins, "scale": call["spatialScale"], "relative": call["relativeRegions"]}

    def picked() -> Node:
        places = host(_pool_regions, INT64, shape, images, corners, locate=True, **settings)
        return select(places < 0, 0, gather(reshape(images, (sizes.product(images.shape),)), maximum(places, 0)))

    pooled = host(_pool_regions, images.dtype, shape, images, corners, locate=False, **settings)
    return from_rows(like, differentiated_as(call, pooled, picked))
