"""The array kernel of a matrix product. A large one is computed in tiles, none of which takes long."""

import math
from collections.abc import Callable
from typing import Any

from graphmill_engine.core.blocks import block_extents, block_size, common_shape, spans, tiles
from graphmill_engine.core.elementwise import is_float
from graphmill_engine.core.node import FLOAT32, FLOAT64, INT64, Array
from graphmill_engine.support.budget import reservations, reserve

Multiply = Callable[[Any, Array, Array], Array]

_BLAS_TYPES = (FLOAT32, FLOAT64)
_EXACT_UP_TO = {FLOAT32: 2**24, FLOAT64: 2**53}
"""Each holds every integer up to this."""


def tile_size(xp: Any) -> int:
    """The most elements in a tile of an operand or of the result: 512 by 512 on the host."""
    return 8 * block_size(xp)


def multiply_matrices(xp: Any, left: Array, right: Array) -> Array:
    """As numpy's `matmul`. Narrow floats are summed as float32, and integers wrap."""
    if right.ndim == 2 and left.ndim > 2 and (left.size <= tile_size(xp) or left.flags.c_contiguous):
        # One large product, rather than a small one for each leading index.
        rows = left.reshape(math.prod(left.shape[:-1]), left.shape[-1])
        return multiply_matrices(xp, rows, right).reshape(*left.shape[:-1], right.shape[-1])
    if 0 < left.size * right.size <= tile_size(xp) and left.dtype in _BLAS_TYPES:
        return xp.matmul(left, right)
    return _in_tiles(xp, _multiply_tiles, left, right, tile_size(xp))


def _in_tiles(xp: Any, multiply: Multiply, left: Array, right: Array, size: int) -> Array:
    batch, (rows, depth), columns = common_shape(left.shape[:-2], right.shape[:-2]), left.shape[-2:], right.shape[-1]
    shape = (*batch, rows, columns)
    if not (left.size and right.size):
        return xp.zeros(shape, left.dtype)
    if max(left.size, right.size, math.prod(shape)) <= size:
        return multiply(xp, left, right).astype(left.dtype, copy=False)
    # Tiles are square, unless the matrices are so narrow one way that there is room for more the other way.
    side = math.isqrt(size)
    height = min(rows, size // min(side, max(depth, columns)))
    width = min(columns, size // min(side, max(depth, rows)))
    step = min(depth, size // max(height, width))
    together = block_extents(batch, size // max(height * width, height * step, step * width))
    # Three tiles of sums, and a copy of each operand's unless BLAS can read it in place.
    in_place = left.dtype in _BLAS_TYPES and left.flags.c_contiguous and right.flags.c_contiguous
    copies = 0 if in_place else height * step + step * width
    widest = max(left.itemsize, FLOAT32.itemsize) if is_float(left.dtype) else FLOAT64.itemsize
    working = math.prod(together) * (copies + 3 * height * width) * widest
    left, right = xp.broadcast_to(left, (*batch, rows, depth)), xp.broadcast_to(right, (*batch, depth, columns))
    with reservations():
        reserve(math.prod(shape) * left.itemsize + working, "the tiles of a product")
        result = xp.empty(shape, left.dtype)
        for *matrices, down, across in tiles(shape, (*together, height, width)):
            parts = (
                multiply(xp, left[(*matrices, down, inner)], right[(*matrices, inner, across)])
                for inner in spans(depth, step)
            )
            total = next(parts)
            for part in parts:
                total += part
            result[(*matrices, down, across)] = total
    return result


def _multiply_tiles(xp: Any, left: Array, right: Array) -> Array:
    """The product, in the type in which its parts are to be summed."""
    if not is_float(left.dtype):
        return _multiply_integers(xp, left, right)
    summed_as = FLOAT64 if left.dtype == FLOAT64 else FLOAT32
    # BLAS cannot read a broadcast, and numpy's own loop is a hundred times slower.
    return xp.matmul(*(x.astype(summed_as, copy=0 in x.strides[-2:]) for x in (left, right)))


def _multiply_integers(xp: Any, left: Array, right: Array) -> Array:
    """By BLAS, if no sum can be too large for a float to hold exactly."""
    if left.dtype.kind in "iub" and left.size * right.shape[-1] > block_size(xp):
        largest_sum = left.shape[-1] * math.prod(max(-int(x.min()), int(x.max())) for x in (left, right))
        for dtype, largest in _EXACT_UP_TO.items():
            if largest_sum <= largest:
                exact = xp.matmul(left.astype(dtype), right.astype(dtype))
                return exact.astype(INT64).astype(left.dtype, copy=False)
    return _in_tiles(xp, lambda xp, left, right: xp.matmul(left, right), left, right, block_size(xp))
