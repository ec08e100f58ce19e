"""Cutting the work on large arrays into blocks, with a checkpoint before each.

A block of the usual size takes a few milliseconds at most, and its temporaries a few MiB, which need no reserving.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from graphmill_engine.core.node import Array
from graphmill_engine.support.budget import checkpoint

Block = tuple[slice, ...]

_USUAL_SIZE = 1 << 15
_GPU_FACTOR = 1 << 10


def block_size(xp: Any = np) -> int:
    """The elements in a block of the usual size. A GPU needs far larger ones to be kept busy."""
    return _USUAL_SIZE if xp is np else _USUAL_SIZE * _GPU_FACTOR


def tiles(shape: Sequence[int], extents: Sequence[int]) -> Iterator[Block]:
    """The blocks with these extents that cover a shape, in row-major order. An empty shape has none."""
    if 0 in shape:
        return
    counts = [-(-length // extent) for length, extent in zip(shape, extents, strict=True)]
    # Not itertools.product, which would first list every position along each axis.
    for number in range(math.prod(counts)):
        checkpoint()
        block = []
        for axis in reversed(range(len(shape))):
            number, position = divmod(number, counts[axis])
            block.append(slice(position * extents[axis], min((position + 1) * extents[axis], shape[axis])))
        yield tuple(reversed(block))


def block_extents(shape: Sequence[int], size: int) -> list[int]:
    """The extents of the largest run of neighbours, in row-major order, with from 1 to `size` elements."""
    extents = []
    for length in reversed(shape):
        extents.append(max(min(length, size), 1))
        size //= max(length, 1)
    return extents[::-1]


def blocks(shape: Sequence[int], size: int | None = None) -> Iterable[Block]:
    """Blocks of at most `size` elements, or of one, which go through a shape's elements in row-major order."""
    size = block_size() if size is None else size
    if 0 < math.prod(shape) <= size:
        checkpoint()
        return [tuple([slice(0, length) for length in shape])]
    return tiles(shape, block_extents(shape, size))


def spans(length: int, size: int | None = None) -> Iterator[slice]:
    """The blocks of a single axis."""
    size = block_size() if size is None else max(size, 1)
    for start in range(0, length, size):
        checkpoint()
        yield slice(start, min(start + size, length))


def common_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    """What compatible shapes broadcast to. numpy's own function stops at 32 axes."""
    axes = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple([max(lengths) if all(lengths) else 0 for lengths in axes])[::-1]


def map_blocks(xp: Any, function: Callable[..., Array], arrays: Sequence[Array], size: int) -> Array:
    """An elementwise function of arrays that broadcast, on at most `size` elements at a time."""
    at_most = 1
    for array in arrays:
        at_most *= array.size
    if 0 < at_most <= size:
        return function(*arrays)
    shape = common_shape(*(array.shape for array in arrays))
    if 0 < math.prod(shape) <= size:
        return function(*arrays)
    arrays = [xp.broadcast_to(array, shape) for array in arrays]
    nothing = (slice(0, 0),) * len(shape)
    result = xp.empty(shape, function(*(array[nothing] for array in arrays)).dtype)
    for block in blocks(shape, size):
        result[block] = function(*(array[block] for array in arrays))
    return result
