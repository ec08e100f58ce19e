"""Determinants and their gradients, on numpy arrays.

LAPACK cannot be cancelled, so it is given only small matrices. A large one goes through Gaussian elimination here.
"""

import math

import numpy as np

from graphmill_engine.core.blocks import block_size, blocks, tiles
from graphmill_engine.core.node import FLOAT64, Array
from graphmill_engine.support.budget import checkpoint, reservations, reserve

_PURPOSE = "a determinant"
_PANEL = 64
"""Columns are eliminated in panels of this many, so that most of the work is matrix products."""


def determinants(x: Array) -> Array:
    size = x.shape[-1]
    reserve(math.prod(x.shape[:-2]) * x.itemsize, _PURPOSE)
    result = np.empty(x.shape[:-2], x.dtype)
    for block in blocks(result.shape, block_size() // max(size * size, 1)):
        if size * size <= 4 * block_size():
            result[block] = np.linalg.det(x[block])
        else:
            with reservations():
                result[block] = _large_determinant(x[tuple(span.start for span in block)])
    return result


def cofactors(x: Array) -> Array:
    """A singular matrix has them too."""
    size = x.shape[-1]
    reserve(x.nbytes, _PURPOSE)
    result = np.empty(x.shape, x.dtype)
    for block in blocks(x.shape[:-2], block_size() // (size * size)) if size else ():
        if not np.isfinite([x[block].min(), x[block].max()]).all():
            result[...] = np.nan
            break
        if size * size <= block_size():
            result[block] = _small_cofactors(x[block])
        else:
            with reservations():
                result[block] = _large_cofactors(x[tuple(span.start for span in block)])
    return result


def _small_cofactors(x: Array) -> Array:
    """By singular values."""
    left, values, right = np.linalg.svd(x)
    others = np.where(np.eye(x.shape[-1], dtype=bool), 1, values[..., None, :]).prod(-1)
    return (np.linalg.det(left @ right)[..., None, None] * left * others[..., None, :]) @ right


def _workspace(rows: int, columns: int) -> Array:
    reserve(rows * (columns + _PANEL) * FLOAT64.itemsize, _PURPOSE)
    return np.empty((rows, columns))


def _large_determinant(matrix: Array) -> Array:
    work = _workspace(*matrix.shape)
    work[...] = matrix
    return _eliminate(work)


def _large_cofactors(matrix: Array) -> Array:
    """The determinant times the transposed inverse.

    Near a singular matrix both are inexact, but their errors cancel. So a little noise can give it an inverse.
    """
    size = len(matrix)
    work, random = _workspace(size, 2 * size), np.random.default_rng(0)
    left, right = work[:, :size], work[:, size:]
    for noise in 0, (max(-float(matrix.min()), float(matrix.max())) or 1) * 2.0**-48:
        for block in blocks(matrix.shape):
            left[block] = matrix[block] + noise * random.uniform(-1, 1, left[block].shape)
        right[...] = 0
        np.fill_diagonal(right, 1)
        determinant = _eliminate(work)
        _substitute_back(left, right)
        right *= determinant
        if np.isfinite([right.min(), right.max()]).all():
            break
    return right.T


def _eliminate(work: Array) -> Array:
    """Make the leading square upper triangular, by operations on whole rows. Gives the determinant that it had.

    What is left below the diagonal means nothing.
    """
    sign = 1
    for start in range(0, len(work), _PANEL):
        stop = min(start + _PANEL, len(work))
        for column in range(start, stop):
            checkpoint()
            if (pivot := column + int(np.abs(work[column:, column]).argmax())) != column:
                work[[column, pivot]], sign = work[[pivot, column]], -sign
            # This row's part beyond the panel has yet to lose its multiples of the panel's earlier rows.
            work[column, stop:] -= work[column, start:column] @ work[start:column, stop:]
            factors = work[column + 1 :, column]
            factors /= work[column, column] or 1
            work[column + 1 :, column + 1 : stop] -= np.outer(factors, work[column, column + 1 : stop])
        _subtract_product(work[stop:, stop:], work[stop:, start:stop], work[start:stop, stop:])
    pivots = work.diagonal()
    return sign * np.sign(pivots).prod() * np.exp(np.log(np.abs(pivots)).sum())


def _substitute_back(upper: Array, right: Array) -> None:
    """Replace `right` with the solution of `upper @ solution = right`."""
    for stop in range(len(upper), 0, -_PANEL):
        start = max(stop - _PANEL, 0)
        for row in reversed(range(start, stop)):
            checkpoint()
            right[row] = (right[row] - upper[row, row + 1 : stop] @ right[row + 1 : stop]) / upper[row, row]
        _subtract_product(right[:start], upper[:start, start:stop], right[start:stop])


def _subtract_product(target: Array, left: Array, right: Array) -> None:
    side = math.isqrt(4 * block_size())
    for rows, columns in tiles(target.shape, (side, side)):
        target[rows, columns] -= left[rows] @ right[:, columns]
