"""The ops of object detectors. They work box by box, so they run on the host and have no gradient."""

import math
from typing import Any

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.blocks import block_size, blocks, spans
from graphmill_engine.core.calls import host
from graphmill_engine.core.footprint import check_shape
from graphmill_engine.core.movement import reshape
from graphmill_engine.core.node import FLOAT32, INT64, Array, Node, constant
from graphmill_engine.core.reductions import reduce_array
from graphmill_engine.core.sorting import ascending
from graphmill_engine.formats.onnx.registry import one_of, op
from graphmill_engine.formats.onnx.shapes import scalar
from graphmill_engine.support.budget import ARRAY_OVERHEAD, checkpoint, require_room, reservations, reserve
from graphmill_engine.support.errors import InputError

_MOST_SAMPLES = 1 << 28
"""For one box, over all channels."""
_BYTES_PER_SAMPLE = 72
"""What `_corners` needs."""


def _suppress(boxes: Array, scores: Array, most: Array, overlap: Array, least: Array, centred: bool) -> Array:
    chosen = [np.empty((0, 3), INT64)]
    reserve(scores.shape[2], "the boxes of one class")
    for images, labels in blocks(scores.shape[:2], block_size() // scores.shape[2]) if scores.size and most > 0 else ():
        candidates = (scores[images, labels] > least).sum(-1)
        for image, label in np.argwhere(candidates):
            place = images.start + image, labels.start + label
            with reservations():
                reserve(scores[place].nbytes, "the boxes of one class")
                ranked = ascending(-scores[place], int(candidates[image, label]))
                count = _keep_best(ranked, _extents(boxes[place[0]], ranked, centred), int(most), overlap)
                reserve(count * 3 * INT64.itemsize, "the boxes that are chosen")
                chosen.append(np.empty((count, 3), INT64))
                chosen[-1][:, :2], chosen[-1][:, 2] = place, ranked[:count]
                del ranked
            reserve(2 * chosen[-1].nbytes + ARRAY_OVERHEAD, "the boxes that are chosen")  # Joining copies them.
    return np.concatenate(chosen)


def _extents(boxes: Array, ranked: Array, centred: bool) -> Array:
    """A column for each ranked box: its two low sides, its two high sides, and its area."""
    reserve(5 * len(ranked) * boxes.itemsize, "the boxes of one class")
    extents = np.empty((5, len(ranked)), boxes.dtype)
    for span in spans(len(ranked)):
        first, second = boxes[ranked[span]].T.reshape(2, 2, -1)
        if centred:
            first, second = first - second / 2, first + second / 2
        low, high = np.minimum(first, second), np.maximum(first, second)
        extents[:, span] = *low, *high, (high - low).prod(0)
    return extents


def _keep_best(ranked: Array, extents: Array, most: int, overlap: Array) -> int:
    """Move the boxes that are chosen to the front of `ranked`, and count them."""
    chosen, end = 0, len(ranked)
    while chosen < min(end, most):
        best, chosen = extents[:, chosen, None], chosen + 1
        others, their_extents, end = ranked[chosen:end], extents[:, chosen:end], chosen
        for span in spans(len(others)):
            part = their_extents[:, span]
            shared = (np.minimum(part[2:4], best[2:4]) - np.maximum(part[:2], best[:2])).clip(0).prod(0)
            (kept,) = np.nonzero(~(shared / (part[4] + best[4] - shared) > overlap))
            ranked[end : end + len(kept)], extents[:, end : end + len(kept)] = others[span][kept], part.take(kept, 1)
            end += len(kept)
    return chosen


@op("NonMaxSuppression")
def suppress_overlaps(boxes: Node, scores: Node, *given: Node | None, center_point_box: int) -> Node:
    batch, _, count = scores.shape
    defaults = constant(0, INT64), constant(0, FLOAT32), constant(-np.inf, FLOAT32)
    limits = [
        default if x is None else scalar(x, "a limit")
        for default, x in zip(defaults, (*given, None, None, None), strict=False)
    ]
    sizes.require(boxes.rank == 3, "Expected boxes with three axes, but got {}.", boxes.shape)
    return host(
        _suppress, INT64, (None, 3), reshape(boxes, (batch, count, 4)), scores, *limits, centred=bool(center_point_box)
    )


def _corners(start: float, extent: float, bins: int, samples: int, size: int) -> tuple[Array, Array]:
    """Along one axis, the two neighbours of each sample of each bin, and their weights: (bins, samples * 2)."""
    points = start + (np.arange(bins * samples) + 0.5) * extent / (bins * samples)
    inside = (points >= -1) & (points <= size)
    points = points.clip(0, size - 1)
    below = points.astype(INT64)
    weights = np.stack([1 - (points - below), points - below], -1) * inside[:, None]
    return np.stack([below, np.minimum(below + 1, size - 1)], -1).reshape(bins, -1), weights.reshape(bins, -1)


def _start_pooling(x: Array, boxes: Array, images: Array, bins: tuple[int, int], scale: float = 1) -> Array:
    """Zeros for the result, once the boxes have been checked."""
    shape = (len(boxes), x.shape[1], *bins)
    check_shape(shape)
    reserve(math.prod(shape) * x.itemsize, "the pooled regions")
    for span in spans(len(boxes)):
        inside = x.size and images[span].min() >= 0 and images[span].max() < len(x)
        if not (inside and np.isfinite(boxes[span] * scale).all()):
            raise InputError(f"Expected finite boxes, each in one of {len(x)} images that are not empty.")
    return np.zeros(shape, x.dtype)


def _align(
    x: Array, boxes: Array, images: Array, bins: tuple[int, int], scale: float, ratio: int, mode: str, shift: float
) -> Array:
    pooled = _start_pooling(x, boxes, images, bins)
    for target, given, image in zip(pooled, boxes, images, strict=True):
        checkpoint()
        box = given * scale - shift
        starts, extents = box[1::-1], np.maximum(box[:1:-1] - box[1::-1], -np.inf if shift else 1)
        samples = [
            ratio or math.ceil(min(extent / count, _MOST_SAMPLES)) for extent, count in zip(extents, bins, strict=True)
        ]
        if min(samples) < 1:
            continue
        if math.prod(samples) * 4 * target.size > _MOST_SAMPLES:
            raise InputError(f"The box {box.tolist()} needs {samples} samples for each bin, which is too many.")
        require_room(_BYTES_PER_SAMPLE * (bins[0] * samples[0] + bins[1] * samples[1]), "the samples of a region")
        _combine_samples(target, x[image], list(map(_corners, starts, extents, bins, samples, x.shape[2:])), mode)
        if mode == "avg":
            target /= math.prod(samples)
    return pooled


def _combine_samples(target: Array, image: Array, corners: list[tuple[Array, Array]], mode: str) -> None:
    """Fill each bin with the sum or the maximum of its weighted pixels. `corners` has those of both axes."""
    (rows, row_weights), (columns, column_weights) = corners
    combine, target[...] = (np.maximum, -np.inf) if mode == "max" else (np.add, 0)
    for channels, *block in blocks((len(image), *rows.shape, *columns.shape), 4 * block_size()):
        vertical, horizontal = (*block[:2], None, None), tuple(block[2:])
        weights = (row_weights[vertical] * column_weights[horizontal]).astype(image.dtype)
        terms = image[channels][:, rows[vertical], columns[horizontal]] * weights
        totals = target[channels, block[0], block[2]]
        combine(totals, combine.reduce(terms, (2, 4)), out=totals)


@op("RoiAlign", widen=True)
def align_regions(
    x: Node,
    boxes: Node,
    images: Node,
    *,
    mode: str,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
    **size: Any,
) -> Node:
    one_of(("avg", "max"), mode, "mode")
    one_of(("half_pixel", "output_half_pixel"), coordinate_transformation_mode, "coordinate_transformation_mode")
    sizes.require(
        math.isfinite(spatial_scale) and min(size.values()) > 0, "Expected a finite scale and a positive size."
    )
    (count,), (_, channels, _, _) = images.shape, x.shape
    bins = size["output_height"], size["output_width"]
    shift = 0.5 * (coordinate_transformation_mode == "half_pixel")
    settings = {"bins": bins, "scale": spatial_scale, "ratio": max(sampling_ratio, 0), "mode": mode, "shift": shift}
    return host(_align, x.dtype, (count, channels, *bins), x, reshape(boxes, (count, 4)), images, **settings)


def _bin_edges(start: int, end: int, bins: int) -> tuple[Array, Array]:
    """Along one axis, where each bin starts and stops."""
    edges = np.arange(bins + 1, dtype=FLOAT32) * (np.float32(max(end - start + 1, 1)) / np.float32(bins))
    firsts, stops = ((start + ends).clip(0).astype(INT64) for ends in (np.floor(edges[:-1]), np.ceil(edges[1:])))
    return firsts, stops


def _pool(x: Array, boxes: Array, bins: tuple[int, int], scale: float) -> Array:
    pooled = _start_pooling(x, boxes, boxes[:, 0], bins, scale)
    reserve(sum(bins) * 6 * INT64.itemsize, "the edges of a region's bins")
    for target, box in zip(pooled, boxes, strict=True) if pooled.size else ():
        corners = np.trunc(box[1:] * scale + np.copysign(0.5, box[1:])).clip(-(2**31), 2**31)
        image, (left, top, right, bottom) = x[int(box[0])], corners.astype(INT64)
        rows, columns = _bin_edges(top, bottom, bins[0]), _bin_edges(left, right, bins[1])
        for row, (above, below) in enumerate(zip(*rows, strict=True)):
            for column, (start, stop) in enumerate(zip(*columns, strict=True)):
                checkpoint()
                if (patch := image[:, above:below, start:stop]).size:
                    target[:, row, column] = reduce_array(np, patch, "max", (1, 2))[:, 0, 0]
    return pooled


@op("MaxRoiPool", widen=True)
def pool_regions(x: Node, boxes: Node, *, pooled_shape: tuple[int, ...], spatial_scale: float) -> Node:
    (count, _), (_, channels, _, _), (height, width) = boxes.shape, x.shape, pooled_shape
    shape = (count, channels, height, width)
    sizes.require_shape((height, width))
    return host(_pool, x.dtype, shape, x, reshape(boxes, (count, 5)), bins=(height, width), scale=spatial_scale)
