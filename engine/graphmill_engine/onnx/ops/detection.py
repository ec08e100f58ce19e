"""The ops of object detectors. They work box by box, so they run on the host and have no gradient."""

import math
from typing import Any

import numpy as np

from graphmill_engine.core import sizes
from graphmill_engine.core.calls import host
from graphmill_engine.core.movement import full, reshape
from graphmill_engine.core.node import FLOAT32, INT64, Array, Node, constant
from graphmill_engine.errors import InputError
from graphmill_engine.onnx.registry import one_of, op
from graphmill_engine.onnx.shapes import scalar

_MOST_SAMPLES = 1 << 28
"""For one box, over all channels."""


def _suppress(boxes: Array, scores: Array, most: Array, overlap: Array, least: Array, centred: bool) -> Array:
    first, second = boxes[..., :2], boxes[..., 2:]
    if centred:
        first, second = first - second / 2, first + second / 2
    low, high = np.minimum(first, second), np.maximum(first, second)
    areas = (high - low).prod(-1)
    chosen: list[tuple[int, int, int]] = []
    for batch, label in np.argwhere((scores > least).any(-1)):
        ranked = np.argsort(-scores[batch, label], kind="stable")
        left, end = ranked[scores[batch, label, ranked] > least], len(chosen) + int(most)
        while left.size and len(chosen) < end:
            best, left = left[0], left[1:]
            chosen.append((batch, label, best))
            sides = np.minimum(high[batch, left], high[batch, best]) - np.maximum(low[batch, left], low[batch, best])
            shared = sides.clip(0).prod(-1)
            left = left[~(shared / (areas[batch, left] + areas[batch, best] - shared) > overlap)]
    return np.array(chosen, INT64).reshape(-1, 3)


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


def _check_boxes(x: Array, boxes: Array, images: Array) -> None:
    if boxes.size and not (np.isfinite(boxes).all() and x.size and images.min() >= 0 and images.max() < len(x)):
        raise InputError(f"Expected finite boxes, each in one of {len(x)} images that are not empty.")


def _align(
    x: Array, boxes: Array, images: Array, zeros: Array, scale: float, ratio: int, mode: str, shift: float
) -> Array:
    _check_boxes(x, boxes, images)
    pooled, bins = zeros.copy(), zeros.shape[2:]
    for target, box, image in zip(pooled, boxes * scale - shift, images, strict=True):
        starts, extents = box[1::-1], np.maximum(box[:1:-1] - box[1::-1], -np.inf if shift else 1)
        samples = [
            ratio or math.ceil(min(extent / count, _MOST_SAMPLES)) for extent, count in zip(extents, bins, strict=True)
        ]
        if min(samples) < 1 or not target.size:
            continue
        if math.prod(samples) * 4 * target.size > _MOST_SAMPLES:
            raise InputError(f"The box {box.tolist()} needs {samples} samples for each bin, which is too many.")
        (rows, down), (columns, across) = map(_corners, starts, extents, bins, samples, x.shape[2:])
        terms = x[image][:, rows[:, :, None, None], columns] * (down[:, :, None, None] * across).astype(x.dtype)
        target[...] = terms.max((2, 4)) if mode == "max" else terms.sum((2, 4)) / math.prod(samples)
    return pooled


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
    zeros = full((count, channels, size["output_height"], size["output_width"]), 0, x.dtype)
    shift = 0.5 * (coordinate_transformation_mode == "half_pixel")
    settings = {"scale": spatial_scale, "ratio": max(sampling_ratio, 0), "mode": mode, "shift": shift}
    return host(_align, x.dtype, zeros.shape, x, reshape(boxes, (count, 4)), images, zeros, **settings)


def _pool(x: Array, boxes: Array, zeros: Array, scale: float) -> Array:
    _check_boxes(x, boxes * scale, boxes[:, 0])
    pooled = zeros.copy()
    corners = np.trunc(boxes[:, 1:] * scale + np.copysign(0.5, boxes[:, 1:])).clip(-(2**31), 2**31).astype(INT64)
    for target, (left, top, right, bottom), image in zip(pooled, corners, boxes[:, 0].astype(INT64), strict=True):
        spans = []
        for start, end, bins in (top, bottom, zeros.shape[2]), (left, right, zeros.shape[3]):
            edges = np.arange(bins + 1, dtype=FLOAT32) * (np.float32(max(end - start + 1, 1)) / np.float32(bins))
            firsts, lasts = (
                (start + ends).clip(0).astype(INT64) for ends in (np.floor(edges[:-1]), np.ceil(edges[1:]))
            )
            spans.append(list(map(slice, firsts, lasts)))
        for row, column in np.ndindex(*zeros.shape[2:]):
            if (patch := x[image, :, spans[0][row], spans[1][column]]).size:
                target[:, row, column] = patch.max((1, 2))
    return pooled


@op("MaxRoiPool", widen=True)
def pool_regions(x: Node, boxes: Node, *, pooled_shape: tuple[int, ...], spatial_scale: float) -> Node:
    (count, _), (_, channels, _, _), (height, width) = boxes.shape, x.shape, pooled_shape
    zeros = full((count, channels, height, width), 0, x.dtype)
    return host(_pool, x.dtype, zeros.shape, x, reshape(boxes, (count, 5)), zeros, scale=spatial_scale)
